"""The checks' results as lines for a terminal, and as fields for JSON."""

from collections.abc import Mapping

from hooklog.check.results import FOUND, KIND_OF, Result
from hooklog.view import text


def of_checks(results: Mapping[str, Result]) -> list[str]:
    """A finding's message is printed with the findings, so here it has only its layer."""
    width = max(map(len, KIND_OF))
    details = {name: f"in {one.layer}" if one.status == FOUND else one.detail for name, one in results.items()}
    lines = []
    for name, result in results.items():
        head = f"  {result.status:<12} {name:<{width}}  "
        wrapped = text.wrapped(details[name], " " * len(head)) or [""]
        lines += [(head + wrapped[0].lstrip()).rstrip(), *wrapped[1:]]
    return lines


def of_batch(preview: list[str]) -> list[str]:
    return ["", "The first batch", *(f"  {line}".rstrip() for line in preview)] if preview else []


def as_fields(results: Mapping[str, Result]) -> list[dict[str, str]]:
    return [{"name": name, "kind": KIND_OF[name], **result._asdict()} for name, result in results.items()]
