"""What the report, the diff and the tab ask of a run, whether its files or TensorBoard answer."""

from collections.abc import Collection
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hooklog.schema import metrics, tags
from hooklog.schema.metrics import Metric
from hooklog.view.catalog import Catalog
from hooklog.view.events import Events, parse_histogram
from hooklog.view.grid import Points

# For a run without hooklog's own loss. These are the names under which Trainers and tutorials log it.
_USERS_LOSSES = ("train/loss", "train_loss", "train_loss_step", "loss/train", "Loss/train", "loss")


class Figures(Protocol):
    catalog: Catalog
    scalar_tags: Collection[str]
    thinned_at: int | None
    """A series of this many points may have lost others."""

    def points(self, wanted: Collection[str]) -> dict[str, Points]:
        """Those of these scalar tags that have any."""

    def buckets(self, tag: str) -> dict[int, NDArray[np.float64]]:
        """A histogram's rows of left edge, right edge and count, by step."""


class StoredFigures:
    """All that a run's event files hold."""

    def __init__(self, path: str, events: Events) -> None:
        self._events = events
        texts = [(tag, fields) for tag, series in events.texts.items() for fields in series.values]
        self.catalog = Catalog(path, texts, events.owned)
        self.scalar_tags: Collection[str] = events.scalars.keys()
        self.thinned_at: int | None = None

    def points(self, wanted: Collection[str]) -> dict[str, Points]:
        scalars = self._events.scalars
        return {
            tag: (np.asarray(scalars[tag].steps, np.int64), np.asarray(scalars[tag].values, np.float64))
            for tag in wanted
            if tag in scalars
        }

    def buckets(self, tag: str) -> dict[int, NDArray[np.float64]]:
        series = self._events.histograms.get(tag)
        found = {} if series is None else dict(zip(series.steps, map(parse_histogram, series.values)))
        return {step: np.stack([one.edges[:-1], one.edges[1:], one.counts], axis=1) for step, one in found.items()}


def points_by_name(figures: Figures, metric: Metric) -> dict[str, Points]:
    """Of each layer or parameter that has any, in execution order."""
    names = {tags.tag(metric.name, name): name for name in figures.catalog.rows(metric)}
    found = figures.points(names)
    return {name: found[tag] for tag, name in names.items() if tag in found}


def value_at(points: Points | None, step: int) -> float | None:
    if points is None or (at := int(points[0].searchsorted(step))) == len(points[0]) or points[0][at] != step:
        return None
    return float(points[1][at])


def loss_tags(figures: Figures) -> list[str]:
    """One for each model that has a loss, or else the user's own."""
    own = [tag for tag, owner in figures.catalog.overview.items() if owner.metric.base == metrics.LOSS]
    return own or [tag for tag in _USERS_LOSSES if tag in figures.scalar_tags][:1]
