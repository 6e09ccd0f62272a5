"""How readings of separate calls and ranks add up to the figure of the joined tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import truediv
from typing import Any, Generic, TypeVar

import numpy as np

from hooklog.stats import estimates, summary
from hooklog.stats.readings import Data, Drawn, Norm, RowFigures, ScaledNorm, Units, Values, host, unpacked
from hooklog.stats.summary import Array, Summary

Figure = TypeVar("Figure")


@dataclass(frozen=True)
class Accumulator(Generic[Figure]):
    """How one kind of reading becomes a figure, and how the figures of pieces, calls and ranks pool."""

    figures: Callable[[Sequence[Any]], list[Figure]]
    """Gives a figure for each reading that has reached the host. A figure serves as a reading too."""
    pool: Callable[[Sequence[Figure], int | None], Figure]
    """Gives the figure of the joined tensors, with at most so many drawn values."""
    divided: Callable[[Figure, float], Figure] = lambda figure, _: figure
    """Gives the figure as if the tensor had been divided by a loss scale."""
    thinned: Callable[[Figure, int], Figure] = lambda figure, _: figure
    """Gives the figure with at most so many drawn values, to be sent to rank 0."""


def norms_of(readings: Sequence[Norm]) -> list[float]:
    if set(map(type, readings)) <= {float}:
        return list(readings)  # type: ignore[arg-type]
    plain = [item.product() if isinstance(item, ScaledNorm) else item for item in readings]
    found = iter(summary.norms([host(item) for item in plain if not isinstance(item, float)]))
    return [item if isinstance(item, float) else next(found) for item in plain]


def is_zero(norm: Sequence[Norm]) -> bool:
    return not any(norms_of(norm))


def pool_norms(norms: Sequence[float], most: int | None = None) -> float:
    # hypot lets inf win over NaN.
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def _units_on(readings: Sequence[Units | bytes | Array]) -> list[Array]:
    """For each reading, which of its units are on."""
    found = iter(_compare_units([reading for reading in readings if isinstance(reading, Units)]))
    return [next(found) if isinstance(reading, Units) else np.frombuffer(reading, bool) for reading in readings]


def _compare_units(readings: Sequence[Units]) -> list[Array]:
    highs = [host(units.high) for units in readings]
    found: list[Any] = [None] * len(readings)
    for positions in summary.batches(highs, [units.axis for units in readings]):
        shape, axis = highs[positions[0]].shape, readings[positions[0]].axis
        others = tuple(other + 1 for other in range(len(shape)) if other != axis % len(shape))
        on: Any = ~(np.array([highs[position] for position in positions]) <= 0).all(axis=others)
        for position, own, are_all_on in zip(positions, on, on.all(axis=1).tolist()):
            units = readings[position]
            if not are_all_on and units.low is not None:
                own |= ~(host(units.low)[None] >= units.floor).all(axis=others).reshape(-1)
            found[position] = own
    return found


def is_surely_all_on(units: Units | bytes) -> bool:
    """Whether every unit is on, as far as a hook can tell with no sync and next to no work."""
    if isinstance(units, bytes):
        return 0 not in units
    return isinstance(units.high, np.ndarray) and units.high.ndim == 1 and bool(units.high.min() > 0)


def _pool_units(parts: Sequence[Array], most: int | None) -> Array:
    """A unit is on if it was in any part. Parts of different widths have no units in common: none come back."""
    if len({part.size for part in parts}) > 1:
        return np.zeros(0, dtype=bool)
    return parts[0] if len(parts) == 1 else np.any(parts, axis=0)


def _summarize(readings: Sequence[Drawn]) -> list[Summary]:
    whole = [host(item.draw).ravel() for item in readings if isinstance(item, Values) and item.figures is None]
    described = iter(summary.describe_all(whole))
    summaries = []
    for item in readings:
        if isinstance(item, bytes):
            summaries.append(unpacked(item))
        elif isinstance(item, Summary):
            summaries.append(item)
        elif item.figures is None:
            summaries.append(next(described))
        elif isinstance(item.figures, RowFigures):
            summaries.append(estimates.from_rows(item.size, host(item.draw), *map(host, item.figures)))
        else:
            summaries.append(_from_kernel(item.size, host(item.draw), *host(item.figures).tolist()))
    return summaries


def _from_kernel(
    size: int, draw: Array, low: float, high: float, mean: float, std: float, nonfinite: float, poisoned: float
) -> Summary:
    if nonfinite == size:
        low = high = mean = std = math.nan
    elif low == high:
        mean, std = low, 0.0
    return Summary(size, draw, low, high, mean, std, int(nonfinite), poisoned > 0)


def _thinned(values: Summary, most: int) -> Summary:
    return values if values.draw.size <= most else replace(values, draw=summary.redraw([values], most))


def arrays_of(readings: Sequence[Data]) -> list[Array]:
    return [host(reading).astype(np.float64) for reading in readings]


def _stacked(parts: Sequence[Array]) -> Array:
    """The parts are padded with zeros, since one module may run attentions or routers of several sizes."""
    stacked = np.zeros((len(parts), *np.max([part.shape for part in parts], axis=0)))
    for padded, part in zip(stacked, parts):
        padded[..., : part.shape[-1]] = part
    return stacked


def _pool_heads(parts: Sequence[Array], most: int | None) -> Array:
    """Each has rows of the greatest logit, the sum of entropies and the number of queries, and a column for a head."""
    peaks, sums, queries = _stacked(parts).swapaxes(0, 1)
    return np.stack([peaks.max(0, initial=-np.inf, where=queries > 0), sums.sum(0), queries.sum(0)])


HEADS: Accumulator[Array] = Accumulator(arrays_of, _pool_heads)
TOTALS: Accumulator[Array] = Accumulator(arrays_of, lambda parts, _: _stacked(parts).sum(0))
VALUES: Accumulator[Summary] = Accumulator(_summarize, summary.pool, Summary.divided, _thinned)
NORM: Accumulator[float] = Accumulator(norms_of, pool_norms, truediv)
UNITS: Accumulator[Array] = Accumulator(_units_on, _pool_units)
LEAST_NORM: Accumulator[float] = Accumulator(norms_of, lambda norms, _: min(norms))
FIRST: Accumulator[Array] = Accumulator(arrays_of, lambda arrays, _: arrays[0])
SIDE_BY_SIDE: Accumulator[Array] = Accumulator(arrays_of, lambda arrays, _: np.stack(arrays))
