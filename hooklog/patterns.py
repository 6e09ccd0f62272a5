"""The text forms of a layer filter, which `include`, `exclude` and the Layers tab share."""

import fnmatch
import re
from collections.abc import Callable, Sequence


def class_wanted(pattern: str) -> str | None:
    """The class that a `type:` pattern names."""
    return pattern.removeprefix("type:").strip().rpartition(".")[2] if pattern.startswith("type:") else None


def name_test(pattern: str) -> Callable[[str], object]:
    """For a dotted name, a glob or a `re:` pattern."""
    if pattern.startswith("re:"):
        return re.compile(pattern[3:].strip()).search
    segments = pattern.split(".")
    is_glob = any(mark in pattern for mark in "*?[")
    return lambda name: name == pattern or (is_glob and _glob(segments, name.split(".")))


def _glob(pattern: Sequence[str], name: Sequence[str]) -> bool:
    """`*` stays within one dotted segment, and `**` spans any number of them."""
    consumed = {0}
    for segment in pattern:
        if segment == "**":
            consumed = set(range(min(consumed), len(name) + 1))
        else:
            consumed = {at + 1 for at in consumed if at < len(name) and fnmatch.fnmatchcase(name[at], segment)}
        if not consumed:
            return False
    return len(name) in consumed
