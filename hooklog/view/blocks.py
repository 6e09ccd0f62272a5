"""Which layers are the same layer of repeated blocks, and which of those are far from the others.

The report and the tab fold by these answers, so that both fold the same blocks and name the same layer.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hooklog.schema import metrics
from hooklog.schema.metrics import Metric, Phase
from hooklog.view.catalog import RunCatalog
from hooklog.view.figures import Mask, Values

LEAST_KIN = 3
_FAR_SHARE = 0.3
# A model's first block reads the embeddings, and is unlike the others even when all is well. This is about 30 times.
_FAR_IN_THE_FIRST_BLOCK = 1.5

_EXTREMES = (metrics.ACTIVATION_MIN, metrics.ACTIVATION_MAX)

Rows = NDArray[np.intp]


class Role(NamedTuple):
    """What a layer or parameter shares with its kin, the same part of the other blocks."""

    pattern: str
    """The part's name, with `*` for the number of each repeated block around it."""
    structures: tuple[int, ...]
    """The structure of each of those blocks, since one list may hold several kinds."""


class Place(NamedTuple):
    """Where a layer or parameter stands among the model's repeated blocks."""

    role: Role
    block: str
    """The innermost repeated block around it. Empty if there is none."""


@dataclass
class _Module:
    """A node of the tree of modules, as rebuilt from a run's names."""

    facts: set[Hashable] = field(default_factory=set)
    children: dict[str, "_Module"] = field(default_factory=lambda: defaultdict(_Module))
    pattern: str | None = None
    """The module's own name with a `*`, if it is repeated."""
    structure: int = 0


@lru_cache(maxsize=4)
def places_of(catalog: RunCatalog, loosely: bool = False) -> dict[str, Place]:
    """The place of each layer and parameter. `loosely` also takes single layers, as `fc1` and `fc2`, for repeats."""
    paths = {name: name.partition(":")[0].split(".") for name in catalog.layers}
    facts: dict[str, Hashable] = {
        name: (name.partition(":")[2], layer.class_name, _width(layer.shape)) for name, layer in catalog.layers.items()
    }
    for name, parameter in catalog.parameters.items():
        for owner in (parameter.layer, name):
            paths.setdefault(owner, parameter.layer.split("."))
        facts[name] = (name.removeprefix(parameter.layer), tuple(parameter.shape or ()))
    root = _Module()
    for name, fact in facts.items():
        module = root
        for segment in paths[name]:
            module = module.children[segment]
        module.facts.add(fact)
    _find_repeats(root, {}, loosely)

    places = {}
    for name, path in paths.items():
        module, pattern, structures, block = root, [], [], ""
        for depth, segment in enumerate(path):
            module = module.children[segment]
            pattern.append(module.pattern or segment)
            if module.pattern:
                structures.append(module.structure)
                block = ".".join(path[: depth + 1])
        places[name] = Place(Role(".".join(pattern) + name.removeprefix(".".join(path)), tuple(structures)), block)
    return places


def _width(shape: Sequence[int] | None) -> int | None:
    """The number of features or channels. The other sizes change with the batch, and between experts."""
    return None if not shape or len(shape) < 2 else shape[-1] if len(shape) < 4 else shape[1]


def _find_repeats(module: _Module, structures: dict[Hashable, int], loosely: bool) -> None:
    families = defaultdict(list)
    for name, child in module.children.items():
        _find_repeats(child, structures, loosely)
        # Single layers such as ln_1 and ln_2 may be built alike, and have jobs of their own.
        if re.search(r"\d", name) and (child.children or name.isdecimal() or loosely):
            families[re.sub(r"\d+", "*", name), child.structure].append(child)
    for (pattern, _), members in families.items():
        if len(members) >= (2 if members[0].children or loosely else LEAST_KIN):
            for member in members:
                member.pattern = pattern
    # A set, because an expert that got no token is not listed, and its block is still like the others.
    inside = frozenset((child.pattern or name, child.structure) for name, child in module.children.items())
    module.structure = structures.setdefault((frozenset(module.facts), inside), len(structures))


def repeated(places: Mapping[str, Place]) -> set[str]:
    """The layers and parameters that have kin."""
    sizes = Counter(place.role for place in places.values())
    return {name for name, place in places.items() if sizes[place.role] > 1}


def far_off(names: Sequence[str], values: Values, metric: Metric, places: Mapping[str, Place]) -> tuple[Mask, Rows]:
    """Which cells are far from the same layer of the blocks before them, and the row that each is held against.

    `values` has a row for each name, in execution order, with NaN for no value. Blocks are taken in the order of
    computing. A median over all blocks would not do: a fault changes every block after it, which may be most of them.
    """
    kin = defaultdict(list)
    for row in range(len(names))[:: -1 if metric.phase is Phase.BACKWARD else 1]:
        kin[places[names[row]].role].append(row)
    is_far, against = np.zeros(values.shape, bool), np.arange(len(names))
    if not values.size or metric.kind == "index":
        return is_far, against
    levels = levels_of(values, metric)
    with np.errstate(invalid="ignore"):
        if pairs := [rows for rows in kin.values() if len(rows) == 2]:
            # Of two that lie far apart, the odd one is the one that has moved since the start.
            rows, twins = np.array(pairs).ravel(), np.array(pairs)[:, ::-1].ravel()
            moves = abs(levels[rows] - levels[rows, :1]) - abs(levels[twins] - levels[twins, :1])
            is_far[rows], against[rows] = (abs(levels[rows] - levels[twins]) >= 1) & (moves >= 1), twins
        if families := [rows for rows in kin.values() if len(rows) >= LEAST_KIN]:
            blocks = np.unique([places[name].block for name in names], return_inverse=True)[1]
            rows, near, found = _far_among(families, levels, blocks)
            is_far[rows], against[rows] = found, near
    return is_far, against


def _far_among(families: list[list[int]], levels: Values, blocks: Rows) -> tuple[Rows, Rows, Mask]:
    """The rows of all families, the neighbour that each was held against, and which of their cells are far off."""
    neighbours = [
        (row, own[at - 1 if at else 1], own[at - 2 if at > 1 else 2], own[min(at + 1, len(own) - 1)])
        for own in families
        for at, row in enumerate(own)
    ]
    rows, near, further, following = map(np.array, zip(*neighbours))
    leads = np.isin(rows, [own[0] for own in families])
    least = np.where(np.isin(rows, [min(own) for own in families]), _FAR_IN_THE_FIRST_BLOCK, 1)[:, None]
    own = levels[rows]
    apart, also = own - levels[near], own - levels[further]
    leaps = (np.minimum(apart, also) >= least) | (np.maximum(apart, also) <= -least)
    if not leaps.any():
        return rows, near, leaps
    returns = (own - levels[following]) * np.sign(apart) >= 1
    troubled = np.zeros((blocks.max() + 1, levels.shape[1]), bool)
    for at in np.flatnonzero(leaps.any(axis=1) & ~leads):
        troubled[blocks[rows[at]]] |= leaps[at]
    # Beside a troubled block a lasting change is that block's doing. The leading block is held against later ones.
    return rows, near, leaps & (~troubled[blocks[near]] | (returns & ~leads[:, None]))


def levels_of(values: Values, metric: Metric) -> Values:
    """On this scale, figures that lie 1 apart are far from each other. For all but shares that is a factor of 10."""
    if metric.kind == "share":
        return values / _FAR_SHARE
    sizes = abs(values)
    if metric.kind == "signed":
        # A mean or the like near zero may be a hundred times its neighbour's and mean nothing.
        known = sizes[np.isfinite(sizes)]
        sizes = sizes + (np.quantile(known, 0.1 if metric.base in _EXTREMES else 0.9) if known.size else 0)
    with np.errstate(divide="ignore"):
        return np.asarray(np.log10(sizes))
