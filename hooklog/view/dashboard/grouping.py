"""Which of a run's layers a filter keeps, and which network each one belongs to."""

import re
from collections import Counter
from collections.abc import Callable

from hooklog import patterns
from hooklog.errors import RunError
from hooklog.view.catalog import RunCatalog


def matching(catalog: RunCatalog, pattern: str) -> dict[str, list[str]]:
    """The layers and parameters that `include=pattern` selects.

    A module that matches and was not recorded itself, such as a block, stands for the layers inside it.
    """
    modules = {name.partition(":")[0]: layer for name, layer in catalog.layers.items()}
    if (wanted := patterns.class_wanted(pattern)) is not None:
        typed = {path for path, layer in modules.items() if layer.class_name == wanted}
        test: Callable[[str], object] = typed.__contains__
    else:
        try:
            test = patterns.name_test(pattern)
        except re.error as error:
            raise RunError(f"The filter is no regular expression: {error}.") from error

    def matches(path: str, prefix: str) -> bool:
        """`include` sees a name without its watcher's prefix, and the tab shows it with."""
        return bool(test(path) or (wanted is None and len(path) > len(prefix) > 0 and test(path.removeprefix(prefix))))

    def enclosing(path: str) -> list[str]:
        return [path[: dot.start()] for dot in re.finditer(r"\.", path)]

    kept = {
        path
        for path, layer in modules.items()
        if matches(path, layer.prefix)
        or any(outer not in modules and matches(outer, layer.prefix) for outer in enclosing(path))
    }
    return {
        "layers": [name for name in catalog.layers if name.partition(":")[0] in kept],
        "parameters": [
            name
            for name, parameter in catalog.parameters.items()
            if any(matches(path, parameter.prefix) for path in (name, parameter.layer, *enclosing(name)))
        ],
    }


def networks(catalog: RunCatalog) -> dict[str, str]:
    """The network of each layer and parameter: its watcher's prefix, or the child that an optimizer has to itself."""
    prefixes = {name: entry.prefix for table in (catalog.layers, catalog.parameters) for name, entry in table.items()}
    if len(set(prefixes.values())) != 1:
        return {name: prefix.rstrip("._-/") for name, prefix in prefixes.items()}

    def child(name: str) -> str:
        return name.removeprefix(prefixes[name]).partition(".")[0].partition(":")[0]

    # Optimizers are stored with only the number of their parameters.
    sizes: Counter[str] = Counter()
    for setting, value in catalog.settings.items():
        if (found := re.search(r"(optimizer\d*)(\.group\d+)?\.parameters$", setting)) and isinstance(value, int):
            sizes[found[1]] += value
    children = Counter(map(child, catalog.parameters))
    is_split = len(sizes) > 1 and sorted(sizes.values()) == sorted(children.values())
    return {name: child(name) if is_split and child(name) in children else "" for name in prefixes}
