"""Which of a run's layers a filter keeps, and what was probably meant by one that keeps none."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from hooklog import patterns
from hooklog.errors import RunError
from hooklog.problems import listed
from hooklog.view.catalog import RunCatalog

# What a class's name may end in where it is a repeated block.
_BLOCKS = ("block", "layer", "bottleneck")


def matching(catalog: RunCatalog, pattern: str) -> dict[str, Any]:
    """The `layers` and `parameters` that the pattern keeps. Failing that, those of the pattern `meant`, or a `hint`."""
    found: dict[str, Any] = _selected(catalog, pattern)
    if any(found.values()):
        return found
    wanted = patterns.class_wanted(pattern)
    for meant in _globs_like(pattern) if wanted is None else _patterns_for_a_class(catalog, wanted):
        if any((near := _selected(catalog, meant)).values()):
            reason = f"As include reads it, {pattern} matches nothing."
            if wanted is not None:
                reason = f"No recorded layer has the class {wanted}, and a run knows no other module's class."
            return {**near, "meant": meant, "hint": f"{reason} These rows match {meant}"}
    if wanted is not None:
        classes = Counter(layer.class_name for layer in catalog.layers.values() if layer.class_name)
        known = listed((name for name, _ in classes.most_common()), 8)
        found["hint"] = f"A run knows the classes of its recorded layers alone: {known}. Filter a block by its name."
    return found


def _globs_like(pattern: str) -> Iterator[str]:
    """In a glob `*` stays within one dotted segment and the whole name must match, which few expect."""
    if not pattern.startswith("re:"):
        yield f"**.{pattern.lstrip('.')}"
        pieces = (re.escape(piece).replace(r"\?", ".") for piece in re.split(r"\*+", pattern.strip("*")))
        yield f"re:(?i){'.*'.join(pieces)}"


def _patterns_for_a_class(catalog: RunCatalog, wanted: str) -> Iterator[str]:
    """A recorded class of much the same name, or the blocks whose name abbreviates it, as `attn` does GPT2Attention."""
    classes = sorted({layer.class_name for layer in catalog.layers.values() if layer.class_name}, key=len)
    yield from (f"type:{name}" for name in classes if wanted and wanted.lower() in name.lower())
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", wanted)
    word = words[-1].lower() if words else ""
    paths = [name.partition(":")[0].split(".") for name in catalog.layers]
    if word in _BLOCKS:
        lists = Counter(".".join(path[:at]) for path in paths for at in range(1, len(path)) if path[at].isdecimal())
        yield from (f"{path}.*" for path, _ in lists.most_common(1))
    for segment, _ in Counter(segment for path in paths for segment in path[:-1]).most_common():
        short = segment.rpartition("_")[2].lower()
        if len(short) > 2 and re.match(".*".join(map(re.escape, short)), word):
            yield f"**.{segment}"


def _selected(catalog: RunCatalog, pattern: str) -> dict[str, list[str]]:
    """The layers and parameters that `include=pattern` selects.

    A module that matches and whose own output was not recorded, such as an attention, stands for the layers inside it.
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

    with_output = {path for path, layer in modules.items() if layer.shape is not None}
    kept = {
        path
        for path, layer in modules.items()
        if matches(path, layer.prefix)
        or any(outer not in with_output and matches(outer, layer.prefix) for outer in enclosing(path))
    }
    return {
        "layers": [name for name in catalog.layers if name.partition(":")[0] in kept],
        "parameters": [
            name
            for name, parameter in catalog.parameters.items()
            if any(matches(path, parameter.prefix) for path in (name, parameter.layer, *enclosing(name)))
        ],
    }
