"""What the report, the diff and the tab ask of a run, whether its files or TensorBoard answer."""

from collections.abc import Collection
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hooklog.schema import tags
from hooklog.view.catalog import RunCatalog

Steps = NDArray[np.int64]
Values = NDArray[np.float64]
Mask = NDArray[np.bool_]
Points = tuple[Steps, Values]

NO_POINTS: Points = (np.empty(0, np.int64), np.empty(0))


class Figures(Protocol):
    """A run's catalog and points, as the views read them."""

    catalog: RunCatalog
    thinned_at: int | None
    """A series of this many points may have lost others."""

    is_thinned: bool
    """Samples may be missing."""
    steps: list[int]
    """The sampled steps, rising."""

    def points(self, wanted: Collection[str]) -> dict[str, Points]:
        """The points of each of these scalar tags that has any."""

    def curve(self, tag: str) -> tuple[Points, bool]:
        """One scalar with all its points if they can be had, and whether some may be missing."""

    def buckets(self, tag: str) -> dict[int, Values]:
        """A histogram's rows of left edge, right edge and count, by step."""


def points_by_name(figures: Figures, metric: str | None, names: Collection[str] | None = None) -> dict[str, Points]:
    """The points of each layer or parameter that has any, in execution order, or of those in `names`."""
    catalog = figures.catalog
    if metric is None or metric not in catalog.metrics:
        return {}
    names = catalog.parts(catalog.metrics[metric]) if names is None else names
    wanted = {tags.tag(metric, name): name for name in names if name in catalog.recorded[metric]}
    found = figures.points(wanted)
    return {name: found[tag] for tag, name in wanted.items() if tag in found}


def value_at(points: Points | None, step: int) -> float | None:
    if points is None or (at := int(points[0].searchsorted(step))) == len(points[0]) or points[0][at] != step:
        return None
    return float(points[1][at])
