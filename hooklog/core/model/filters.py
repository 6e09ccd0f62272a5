"""The `include` and `exclude` filters."""

from collections.abc import Callable

from torch import nn

from hooklog import patterns
from hooklog.config import Filter


class Matcher:
    """One filter. A name filter sees only the name, so it can judge a tap as well."""

    def __init__(self, source: Filter) -> None:
        self.source = source
        self.by_name: Callable[[str], object] | None = None
        if isinstance(source, str) and patterns.class_wanted(source) is None:
            self.by_name = patterns.name_test(source)

    def __call__(self, name: str, module: nn.Module) -> bool:
        if self.by_name is not None:
            return bool(name and self.by_name(name))
        if isinstance(self.source, str):
            wanted = patterns.class_wanted(self.source)
            return any(kind.__name__ == wanted for kind in type(module).__mro__)
        if isinstance(self.source, type):
            return isinstance(module, self.source)
        return bool(self.source(name, module))

    def __str__(self) -> str:
        return repr(self.source) if isinstance(self.source, str) else getattr(self.source, "__name__", "a function")
