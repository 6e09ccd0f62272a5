"""Every heatmap of a run, in few bytes, and with fewer samples where it must be."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hooklog.schema.metrics import Metric
from hooklog.view.blocks import levels_of
from hooklog.view.dashboard import answers
from hooklog.view.events import StoredRun
from hooklog.view.figures import Steps, Values
from hooklog.view.grid import NONFINITE, Grid, build_grid

# More than a screen has pixels.
_MOST_COLUMNS = 2000
# A value is a whole number that counts up through all numbers of three digits. embedded.js has the same constants.
_INFINITE, _NAN, _FIRST_FINITE, _LEAST_EXPONENT = 1, 2, 3, -330
_MANTISSAS = 900


@dataclass(frozen=True)
class _Coded:
    """A `Grid` whose values are whole numbers, each standing for three digits."""

    metric: Metric
    names: list[str]
    steps: Steps
    codes: NDArray[np.int32]
    states: NDArray[np.uint8]
    amounts: dict[str, str]


class PackedGrids:
    """All of a run's heatmaps, ready to be thinned to fit a page.

    Metrics that are written at the same steps keep the same ones, so that a selection holds across them.
    """

    LEAST_COLUMNS = 8

    def __init__(self, grids: list[_Coded], surprises: dict[tuple[str, str], dict[int, float]]) -> None:
        self._grids, self._surprises = grids, surprises
        self.far_off = list(dict.fromkeys(name for grid in grids for name in grid.amounts))

    def columns_to_try(self, most_bytes: int) -> int:
        """A cell seldom takes less than half a byte."""
        rows, steps = sum(len(grid.names) for grid in self._grids), max(map(len, self._surprises.values()), default=0)
        return max(self.LEAST_COLUMNS, min(steps, _MOST_COLUMNS, 2 * most_bytes // max(1, rows)))

    def with_at_most(self, columns: int) -> tuple[list[dict[str, Any]], bytes, str]:
        """Each grid's header, all their cells, and words for what was left out."""
        chosen = {kind: _chosen(surprises, columns) for kind, surprises in self._surprises.items()}
        headers, cells = [], []
        for grid in self._grids:
            kept = np.isin(grid.steps, chosen[_kind_of(grid.metric)])
            fields = {"metric": grid.metric.name, "names": grid.names, "steps": grid.steps[kept].tolist()}
            headers.append(fields | {"amounts": list(grid.amounts.items()), "indices": grid.metric.kind == "index"})
            # Neighbours in a row are close, so their differences have upper bytes of 0. The lowest bit is the sign.
            moves = np.diff(grid.codes[:, kept].ravel(), prepend=0).astype("<i4")
            planes = ((moves << 1) ^ (moves >> 31)).astype("<u4").view(np.uint8).reshape(-1, 4).T[:3]
            cells += [planes.tobytes(), grid.states[:, kept].tobytes()]
        most = max(map(len, self._surprises.values()), default=0)
        held = max(map(len, chosen.values()), default=0)
        note = f"{held:,} of {most:,} samples: those of findings, the most unusual ones, and an even choice of the rest"
        return headers, b"".join(cells), note * (most > columns)


def pack_grids(run: StoredRun, marked: list[int]) -> PackedGrids:
    """The samples at or just after the `marked` steps are kept before any other."""
    grids, surprises = [], dict[tuple[str, str], dict[int, float]]()
    for metric in (metric for metric in run.catalog.metrics.values() if metric.kind != "histogram"):
        grid, amounts = answers.with_far_off(build_grid(run, metric), metric, run.catalog)
        # An index would be wrong to three digits, and is its own code.
        codes = np.nan_to_num(grid.values).astype(np.int32) if metric.kind == "index" else _codes(grid.values)
        grids.append(_Coded(metric, grid.names, grid.steps, codes, grid.states, amounts))
        own, known = _surprises(grid, metric), surprises.setdefault(_kind_of(metric), {})
        own[grid.steps.searchsorted(marked).clip(max=len(own) - 1)] = np.inf
        for step, surprise in zip(grid.steps.tolist(), own.tolist()):
            known[step] = max(known.get(step, 0), surprise)
    return PackedGrids(grids, surprises)


def _kind_of(metric: Metric) -> tuple[str, str]:
    return metric.when, metric.label


def _surprises(grid: Grid, metric: Metric) -> Values:
    """For each step, how far any cell stands out from both its neighbours, against the usual moves of its row."""
    found = np.zeros(len(grid.steps))
    if len(grid.steps) > 2 and metric.kind != "index":
        with np.errstate(invalid="ignore"):
            moves = np.nan_to_num(np.diff(levels_of(grid.values, metric)), nan=0, posinf=1, neginf=-1)
        peaks = np.minimum(abs(moves[:, :-1]), abs(moves[:, 1:])) * (moves[:, :-1] * moves[:, 1:] < 0)
        found[1:-1] = (peaks / (np.quantile(abs(moves), 0.9, axis=1, keepdims=True) + 0.02)).max(axis=0, initial=0)
    is_broken = (grid.states & NONFINITE).astype(bool)
    found[is_broken.argmax(axis=1)[is_broken.any(axis=1)]] = np.finfo(float).max
    return found


def _chosen(surprises: dict[int, float], most: int) -> list[int]:
    steps = sorted(surprises)
    if len(steps) <= most:
        return steps
    unusual = set(sorted(steps, key=lambda step: -surprises[step])[: most // 3])
    others = [step for step in steps if step not in unusual]
    even = np.linspace(0, len(others) - 1, most - len(unusual)).round().astype(int)
    return sorted(unusual.union(others[at] for at in even))


def _codes(values: Values) -> NDArray[np.int32]:
    """Each value to three digits, which is what the page shows of it."""
    is_plain = np.isfinite(values) & (abs(values) > 1e-300)
    sizes = np.where(is_plain, abs(values), 1)
    exponents = np.floor(np.log10(sizes)) - 2
    # A mantissa that rounds up to 1000 gives the next exponent's first code, as it should.
    finite = _FIRST_FINITE + (exponents - _LEAST_EXPONENT) * _MANTISSAS + np.round(sizes / 10.0**exponents) - 100
    codes = np.select([is_plain, np.isinf(values), np.isnan(values)], [finite, _INFINITE, _NAN], 0)
    return np.where(values < 0, -codes, codes).astype(np.int32)
