"""Fit histograms to drawn values, many layers at once.

Edges are part uniform, which draws the shape, and part quantiles, which keep the cumulative share right wherever
the values crowd. A value that repeats gets a bucket of next to no width, so a ReLU's zeros stay a spike.

Float32 draws go to a twin of `_fit` in _histograms.c, where that is built. A change to the method belongs in both.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hooklog.stats.summary import Array, Summary

try:
    from hooklog.sinks import _histograms
except ImportError:
    USES_KERNEL = False
else:
    USES_KERNEL = True

# The bulk is what lies inside these shares of either end. A tail is folded when it is this many times as wide:
# all steps of a chart share one axis, so one far outlier would make every step a needle.
_TAIL_SHARE = 0.005
_FAR = 6
_GROUP_VALUES = 2**19
_FLOAT32 = np.dtype(np.float32)


class Buckets(NamedTuple):
    """Bucket `i` holds the values above `limits[i - 1]`, up to and including `limits[i]`."""

    low: float
    high: float
    limits: bytes
    counts: bytes
    """Both hold little-endian doubles."""


class _Draws:
    """Draws of any sizes, sorted and laid end to end, so that one numpy call serves all. A table has a row for each."""

    def __init__(self, summaries: Sequence[Summary], draws: Sequence[Array]) -> None:
        self._values = np.concatenate(draws)
        self.sizes = np.array([[draw.size] for draw in draws])
        ends = self.sizes.cumsum()
        self._starts = ends[:, None] - self.sizes
        self._rows = [self._values[start:end] for start, end in pairwise([0, *ends.tolist()])]
        for row in self._rows:
            row.sort()
        # A draw seldom holds the true extremes. With them in, the span is true and no end bucket is empty.
        self._values[self._starts[:, 0]] = [summary.low for summary in summaries]
        self._values[ends - 1] = [summary.high for summary in summaries]

    def at(self, places: Array, rows: Any = slice(None)) -> Array:
        places = np.minimum(np.maximum(places, 0), self.sizes[rows] - 1)
        return np.asarray(self._values.take(self._starts[rows] + places), np.float64)

    def count_up_to(self, edges: Array) -> Array:
        # Rounded down to the values' own type, or each search would convert its whole row.
        narrow = edges.astype(self._values.dtype)
        narrow = np.where(narrow > edges, np.nextafter(narrow, -np.inf), narrow)
        return np.array([row.searchsorted(limits, "right") for row, limits in zip(self._rows, narrow)])


def fit_all(summaries: Sequence[Summary], bins: int, fold: bool) -> list[Buckets | None]:
    """None where there is no finite value to show."""
    fitted: list[Buckets | None] = [None] * len(summaries)
    groups: dict[tuple[Any, int], dict[int, Array]] = defaultdict(dict)
    total = 0
    for position, summary in enumerate(summaries):
        if not summary.has_statistics:
            continue
        if summary.counts is not None:
            rights = np.arange(len(summary.counts)) + 0.5
            fitted[position] = Buckets(-0.5, rights[-1], _packed(rights), _packed(summary.counts))
            continue
        if summary.low == summary.high:
            limits, counts = map(_packed, (summary.low, summary.size - summary.nonfinite))
            fitted[position] = Buckets(summary.low, summary.high, limits, counts)
            continue
        draw = summary.draw[np.isfinite(summary.draw)] if summary.nonfinite else summary.draw
        draw = draw if draw.size > 1 else np.array([summary.low, summary.high])
        if USES_KERNEL and draw.dtype == _FLOAT32:
            fitted[position] = _fit_in_c(draw, summary, bins, fold)
            continue
        total += max(draw.size, 16 * bins)
        groups[draw.dtype, total // _GROUP_VALUES][position] = draw
    for group in groups.values():
        members = [summaries[position] for position in group]
        with np.errstate(all="ignore"):
            for position, histogram in zip(group, _fit(_Draws(members, list(group.values())), members, bins, fold)):
                fitted[position] = histogram
    return fitted


def _fit_in_c(draw: Array, summary: Summary, bins: int, fold: bool) -> Buckets:
    ordered, finite = draw.copy(), summary.size - summary.nonfinite
    ordered.sort()
    return Buckets(*_histograms.fit(ordered, summary.low, summary.high, finite, bins, fold, _TAIL_SHARE, _FAR))


def _fit(draws: _Draws, summaries: Sequence[Summary], bins: int, fold: bool) -> list[Buckets]:
    low, high = _span(draws, fold)
    edges = np.clip(np.concatenate([_inner_edges(draws, low, high, bins), high], axis=1), low, high)
    edges.sort(axis=1)
    edges = _without_repeats(edges, high) + 0.0  # which turns -0.0 into 0.0
    below = np.where(edges == high, draws.sizes, draws.count_up_to(edges))
    _widen_gaps(edges, below, draws)
    _thin(edges, below, bins)
    below = below * (np.array([[summary.size - summary.nonfinite] for summary in summaries]) / draws.sizes)
    distinct = np.ones(edges.shape, dtype=bool)
    distinct[:, 1:] = edges[:, 1:] != edges[:, :-1]
    below[:, 1:] = np.diff(below, axis=1)
    limits, counts = _packed(edges[distinct]), _packed(below[distinct])
    ends = (8 * distinct.sum(axis=1).cumsum()).tolist()
    return [
        Buckets(first, last, limits[start:end], counts[start:end])
        for first, last, start, end in zip(low[:, 0].tolist(), edges[:, -1].tolist(), [0, *ends], ends)
    ]


def _packed(numbers: Array | float) -> bytes:
    return np.asarray(numbers, "<f8").tobytes()


def _span(draws: _Draws, fold: bool) -> tuple[Array, Array]:
    """The outer edges, as columns."""
    last = draws.sizes - 1
    tail = np.maximum(1, (draws.sizes * _TAIL_SHARE).astype(int)) * (fold & (draws.sizes >= 64))
    low, bulk_low, bulk_high, high = draws.at(np.hstack([0 * last, tail, last - tail, last])).T[:, :, None]
    width = bulk_high - bulk_low
    return (
        np.where((width > 0) & (bulk_low - low > _FAR * width), bulk_low - width / 2, low),
        np.where((width > 0) & (high - bulk_high > _FAR * width), bulk_high + width / 2, high),
    )


def _inner_edges(draws: _Draws, low: Array, high: Array, bins: int) -> Array:
    quantiles = max(1, bins * 11 // 16 - 1)
    at = np.maximum(np.arange(1, quantiles + 1) * draws.sizes // (quantiles + 1) - 1, 0)
    reach = np.maximum(1, draws.sizes // 200)
    value, following = draws.at(at), draws.at(at + 1)
    repeats = (value == draws.at(at + reach)) | ((value == draws.at(at - reach)) & (at > 0))
    # Between two values an edge means the same to a reader whose buckets are closed on the other side.
    right = np.where(repeats, value, value / 2 + following / 2)
    left = np.where(repeats, np.nextafter(value - (high * 1e-12 - low * 1e-12), -np.inf), right)
    shares = np.linspace(0, 1, max(0, bins - quantiles - 3) + 2)[1:-1]
    return np.concatenate([left, right, low * (1 - shares) + high * shares], axis=1)


def _without_repeats(edges: Array, high: Array) -> Array:
    """Each row's distinct edges, padded with its last."""
    edges[:, 1:] = np.where(edges[:, 1:] == edges[:, :-1], high, edges[:, 1:])
    edges.sort(axis=1)
    return edges[:, : (edges < high).sum(axis=1).max() + 1]


def _widen_gaps(edges: Array, below: Array, draws: _Draws) -> None:
    """Move the edges of an empty bucket out to the values beside it, so that a full neighbour is not smeared."""
    counts = np.diff(below, axis=1, prepend=0)
    is_gap = (counts == 0) & (below < draws.sizes)
    is_full = counts > np.maximum(4, draws.sizes // 100)
    row, at = np.nonzero(is_full[:, :-1] & is_gap[:, 1:])
    before = draws.at(below[row, at, None] - 1, row)[:, 0]
    edges[row, at] = np.minimum(edges[row, at], np.nextafter(before, np.inf))
    row, at = np.nonzero(is_gap[:, :-1] & is_full[:, 1:])
    after = draws.at(below[row, at, None], row)[:, 0]
    edges[row, at] = np.maximum(edges[row, at], np.nextafter(after, -np.inf))


def _thin(edges: Array, below: Array, bins: int) -> None:
    """Many spikes can take more edges than there are. The lightest neighbours then merge, many in each round."""
    places = np.arange(edges.shape[1] - 1)
    # Among equal weights every other edge goes first, so that no merged bucket grows out of turn.
    tie_break = (places % 2 + places / (2 * bins)) / 2
    while (excess := (edges < edges[:, -1:]).sum(axis=1) + 1 - bins).max() > 0:
        weights = below[:, 1:] + tie_break
        weights[:, 1:] -= below[:, :-2]
        weights[edges[:, :-1] == edges[:, -1:]] = np.inf
        goes = weights <= np.maximum(2 * weights.min(axis=1, keepdims=True), 2 * below[:, -1:] / bins)
        goes[:, 1:] &= weights[:, 1:] < weights[:, :-1]
        goes[:, :-1] &= weights[:, :-1] < weights[:, 1:]
        weights[~goes] = np.inf
        heaviest = np.take_along_axis(np.sort(weights), np.maximum(excess - 1, 0)[:, None], axis=1)
        goes &= (weights <= heaviest) & (excess > 0)[:, None]
        for table in (edges, below):
            np.copyto(table[:, :-1], table[:, -1:], where=goes)
            table.sort(axis=1)
