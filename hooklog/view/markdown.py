"""Pieces of Markdown in which the user's text stays text."""

import re
from collections.abc import Iterable, Sequence

from hooklog.schema.names import printable


def plain(words: str) -> str:
    """An underscore inside a word is no emphasis, and stays. GitHub would take `@` for a mention."""
    escaped = re.sub(r"[\\`*\[\]<>&|~#!$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(words))
    return escaped.replace("@", "@<!---->")


def code(name: str) -> str:
    fence, name = _fence_for(name, least=1), printable(name)
    return f"{fence} {name} {fence}" if "`" in name else f"`{name or ' '}`"


def block(lines: Iterable[str]) -> str:
    body = "\n".join(lines)
    fence = _fence_for(body, least=3)
    return f"{fence}\n{body}\n{fence}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    heading, *others = ([plain(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *others))


def _fence_for(content: str, least: int) -> str:
    return "`" * max([least, *(len(ticks) + 1 for ticks in re.findall("`+", content))])
