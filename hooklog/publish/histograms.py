"""Fit histograms to drawn values, many layers at once.

Edges are part uniform, which draws the shape, and part quantiles, which keep the cumulative share right wherever
the values crowd. A value that repeats gets a bucket of next to no width, so a ReLU's zeros stay a spike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hooklog.figures.summary import Array, Summary, batches

# The bulk is what lies inside these shares of either end. A tail is folded when it is this many times as wide:
# all steps of a chart share one axis, so one far outlier would make every step a needle.
_TAIL_SHARE = 0.005
_FAR = 6


class Histogram(NamedTuple):
    """Bucket `i` holds the values above `limits[i - 1]`, up to and including `limits[i]`."""

    low: float
    limits: list[float]
    counts: list[float]


def fit_all(summaries: Sequence[Summary], bins: int, fold: bool) -> list[Histogram | None]:
    """None where there is no finite value to show."""
    fitted: list[Histogram | None] = [None] * len(summaries)
    spread, draws = [], []
    for position, summary in enumerate(summaries):
        if not summary.has_statistics:
            continue
        if summary.low == summary.high:
            fitted[position] = Histogram(summary.low, [summary.low], [float(summary.size - summary.nonfinite)])
            continue
        draw = summary.draw[np.isfinite(summary.draw)] if summary.nonfinite else summary.draw
        spread.append(position)
        draws.append(draw if draw.size > 1 else np.array([summary.low, summary.high]))
    for batch in batches(draws):
        rows = np.array([draws[index] for index in batch])
        rows.sort(axis=1)
        members = [summaries[spread[index]] for index in batch]
        with np.errstate(all="ignore"):
            for index, histogram in zip(batch, _fit_sorted(rows, members, bins, fold)):
                fitted[spread[index]] = histogram
    return fitted


def _fit_sorted(rows: Array, summaries: Sequence[Summary], bins: int, fold: bool) -> list[Histogram]:
    size = rows.shape[1]
    # A draw seldom holds the true extremes. With them in, the span is true and no end bucket is empty.
    rows[:, 0] = [summary.low for summary in summaries]
    rows[:, -1] = [summary.high for summary in summaries]
    low, high = _span(rows, fold)
    edges = np.clip(np.concatenate([_inner_edges(rows, low, high, bins), high], axis=1), low, high)
    edges.sort(axis=1)
    edges = _without_repeats(edges, high)
    below = np.array([row.searchsorted(limits, side="right") for row, limits in zip(rows, edges)])
    below[edges == high] = size
    _widen_gaps(edges, below, rows)
    _thin(edges, below, bins)
    below = below * np.array([[(summary.size - summary.nonfinite) / size] for summary in summaries])
    distinct = np.ones(edges.shape, dtype=bool)
    distinct[:, 1:] = edges[:, 1:] != edges[:, :-1]
    below[:, 1:] = np.diff(below, axis=1)
    limits, counts, ends = (
        edges[distinct].tolist(),
        below[distinct].tolist(),
        distinct.sum(axis=1).cumsum().tolist(),
    )
    return [
        Histogram(first, limits[start:end], counts[start:end])
        for first, start, end in zip(low[:, 0].tolist(), [0, *ends], ends)
    ]


def _span(rows: Array, fold: bool) -> tuple[Array, Array]:
    """The outer edges, as columns."""
    size = rows.shape[1]
    tail = max(1, int(size * _TAIL_SHARE)) if fold and size >= 64 else 0
    low, bulk_low, bulk_high, high = rows[:, [0, tail, size - 1 - tail, size - 1]].astype(np.float64).T[:, :, None]
    width = bulk_high - bulk_low
    return (
        np.where((width > 0) & (bulk_low - low > _FAR * width), bulk_low - width / 2, low),
        np.where((width > 0) & (high - bulk_high > _FAR * width), bulk_high + width / 2, high),
    )


def _inner_edges(rows: Array, low: Array, high: Array, bins: int) -> Array:
    size = rows.shape[1]
    quantiles = max(1, bins * 11 // 16 - 1)
    at = np.minimum(np.arange(1, quantiles + 1) * size // (quantiles + 1), size - 1)
    at = np.maximum(at - 1, 0)
    reach = max(1, size // 200)
    value, following = (
        rows[:, at].astype(np.float64),
        rows[:, np.minimum(at + 1, size - 1)].astype(np.float64),
    )
    repeats = (value == rows[:, np.minimum(at + reach, size - 1)]) | (
        (value == rows[:, np.maximum(at - reach, 0)]) & (at > 0)
    )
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


def _widen_gaps(edges: Array, below: Array, rows: Array) -> None:
    """Move the edges of an empty bucket out to the values beside it, so that a full neighbour is not smeared."""
    counts = np.diff(below, axis=1, prepend=0)
    is_gap = (counts == 0) & (below < rows.shape[1])
    is_full = counts > max(4, rows.shape[1] // 100)
    row, at = np.nonzero(is_full[:, :-1] & is_gap[:, 1:])
    edges[row, at] = np.minimum(edges[row, at], np.nextafter(rows[row, below[row, at] - 1].astype(np.float64), np.inf))
    row, at = np.nonzero(is_gap[:, :-1] & is_full[:, 1:])
    edges[row, at] = np.maximum(edges[row, at], np.nextafter(rows[row, below[row, at]].astype(np.float64), -np.inf))


def _thin(edges: Array, below: Array, bins: int) -> None:
    """Many spikes can take more edges than there are. The lightest neighbours then merge, many in each round."""
    places = np.arange(edges.shape[1] - 1)
    # Among equal weights every other edge goes first, so that no merged bucket grows out of turn.
    tie_break = (places % 2 + places / len(places)) / 2
    while (excess := (edges < edges[:, -1:]).sum(axis=1) + 1 - bins).max() > 0:
        weights = below[:, 1:] + tie_break
        weights[:, 1:] -= below[:, :-2]
        weights[edges[:, :-1] == edges[:, -1:]] = np.inf
        heaviest = np.take_along_axis(np.sort(weights), np.maximum(excess - 1, 0)[:, None], axis=1)
        goes = (weights <= heaviest) & (excess > 0)[:, None]
        goes[:, 1:] &= weights[:, 1:] < weights[:, :-1]
        goes[:, :-1] &= weights[:, :-1] < weights[:, 1:]
        for table in (edges, below):
            np.copyto(table[:, :-1], table[:, -1:], where=goes)
            table.sort(axis=1)
