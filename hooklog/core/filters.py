"""The `include` and `exclude` filters."""

import fnmatch
import re
from collections.abc import Callable, Sequence

from torch import nn

from hooklog.config import Filter


class Matcher:
    """One filter. A name filter sees only the name, so it can judge a tap as well."""

    def __init__(self, source: Filter) -> None:
        self.source = source
        self.by_name: Callable[[str], object] | None = None
        if isinstance(source, str) and source.startswith("re:"):
            self.by_name = re.compile(source[3:].strip()).search
        elif isinstance(source, str) and not source.startswith("type:"):
            segments = source.split(".")
            is_glob = any(mark in source for mark in "*?[")
            self.by_name = lambda name: name == source or (is_glob and _glob(segments, name.split(".")))

    def __call__(self, name: str, module: nn.Module) -> bool:
        if self.by_name is not None:
            return bool(name and self.by_name(name))
        if isinstance(self.source, str):
            wanted = self.source.removeprefix("type:").strip().rpartition(".")[2]
            return any(kind.__name__ == wanted for kind in type(module).__mro__)
        if isinstance(self.source, type):
            return isinstance(module, self.source)
        return bool(self.source(name, module))

    def __str__(self) -> str:
        return repr(self.source) if isinstance(self.source, str) else getattr(self.source, "__name__", "a function")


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
