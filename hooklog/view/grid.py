"""One metric as a table of layers by steps: the numbers behind both heatmaps."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hooklog.schema import metrics
from hooklog.schema.metrics import Metric
from hooklog.view.catalog import RunCatalog
from hooklog.view.figures import NO_POINTS, Figures, Mask, Points, Steps, Values, points_by_name

# Bits of a cell's state; a missing cell has none. static/api.js has the same.
PRESENT = 1
NONFINITE = 2
BORROWED = 4  # TensorBoard dropped this point, and the cell shows a neighbour's
FAR_OFF = 8  # from the same layer of other blocks; only the tab's grids are marked so


@dataclass(frozen=True)
class Grid:
    """One metric's heatmap: a row for each layer or parameter, and a column for each step."""

    names: list[str]
    steps: Steps
    values: Values
    states: NDArray[np.uint8]


def build_grid(figures: Figures, metric: Metric, names: list[str] | None = None) -> Grid:
    catalog, thinned_at = figures.catalog, figures.thinned_at
    names = catalog.rows(metric) if names is None else names

    def series(group: str | None) -> list[Points]:
        found = points_by_name(figures, group, names)
        return [found.get(name, NO_POINTS) for name in names]

    own = series(metric.name)
    is_count = metric.base == metrics.ACTIVATION_NONFINITE
    counts = own if is_count else series(metric.nonfinite_counts)
    # A count is written only when above zero, so it is zero wherever the layer was sampled without one.
    zeros = series(metric.sibling(metrics.ACTIVATION_STD) if is_count else None)

    steps = _columns(own + zeros, counts, catalog, most=2 * thinned_at if thinned_at else None)
    values, is_recorded = _as_table(steps, own)
    # Where the counts themselves were thinned, the lack of one says nothing.
    in_doubt = np.zeros(values.shape, bool)
    for row, (at, _) in enumerate(counts):
        if thinned_at and len(at) >= thinned_at:
            in_doubt[row] = (steps >= at[0]) & (steps <= at[-1])
    is_clean = _as_table(steps, zeros)[1] & ~in_doubt & ~is_recorded
    values[is_clean] = 0
    states = np.where(np.isfinite(values), np.uint8(PRESENT), np.uint8(PRESENT | NONFINITE)) * (is_recorded | is_clean)
    if not is_count:
        states[in_doubt] = PRESENT | NONFINITE | BORROWED
        states[_as_table(steps, counts)[1]] = PRESENT | NONFINITE
    for row, (points, zero) in enumerate(zip(own, zeros)):
        if thinned_at and max(len(points[0]), len(zero[0])) >= thinned_at:
            _fill_thinned(values[row], states[row])
    return Grid(names, steps, values, states)


def _columns(series: list[Points], counts: list[Points], catalog: RunCatalog, most: int | None) -> Steps:
    """Every step that has a point; if those are too many, the troubled ones and then the fullest."""
    steps, fullness = np.unique(np.concatenate([at for at, _ in [NO_POINTS, *series, *counts]]), return_counts=True)
    if most is None or len(steps) <= most:
        return steps
    troubled = [np.array([finding.step for finding in catalog.findings] + [steps[0], steps[-1]], np.int64)]
    troubled += [at[:1] for at, _ in counts] + [at[~np.isfinite(values)][:1] for at, values in series]
    priority = np.where(np.isin(steps, np.concatenate(troubled)), np.inf, fullness)
    # Ties are broken by a fixed shuffle, so that what is kept spreads over the whole run.
    shuffle = np.random.default_rng(0).permutation(len(steps))
    return np.sort(steps[np.lexsort((shuffle, -priority))[:most]])


def _as_table(columns: Steps, series: list[Points]) -> tuple[Values, Mask]:
    """A row for each series, and which of its cells have a point."""
    steps, values = map(np.concatenate, zip(NO_POINTS, *series))
    rows = np.repeat(np.arange(len(series)), [len(at) for at, _ in series])
    places = np.searchsorted(columns, steps).clip(max=len(columns) - 1)
    kept = columns[places] == steps
    table, has = np.full((len(series), len(columns)), np.nan), np.zeros((len(series), len(columns)), bool)
    table[rows[kept], places[kept]], has[rows[kept], places[kept]] = values[kept], True
    return table, has


def _fill_thinned(values: Values, states: NDArray[np.uint8]) -> None:
    """Each tag keeps its own random subset of steps, and the gaps between those are not missing data."""
    present, gaps = np.flatnonzero(states), np.flatnonzero(states == 0)
    if len(present) == 0:
        return
    gaps = gaps[(gaps > present[0]) & (gaps < present[-1])]
    following = np.searchsorted(present, gaps)
    before, after = present[following - 1], present[following]
    # A lone NaN must not be smeared over the steps around it.
    source = np.where(states[before] & NONFINITE, after, before)
    values[gaps] = values[source]
    states[gaps] = states[source] | BORROWED
