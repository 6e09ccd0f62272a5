"""What is known of one tensor's values, and how several tensors pool as if they had been joined."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Batches stay in cache, and numpy lets go of the GIL between them.
_BATCH_VALUES = 2**16


@dataclass(slots=True)
class Summary:
    """A tensor's statistics and drawn values. The four statistics cover finite values, and are NaN if none is known."""

    size: int
    draw: Array
    """Values that each stand for `size / len(draw)` others, non-finite ones among them."""
    low: float
    high: float
    mean: float
    std: float
    nonfinite: int = 0
    poisoned: bool = False
    """Holds NaN or +inf. A mask holds only -inf."""
    zeros: float | None = None
    """`share_of_zeros`, where it came free with the draw."""
    counts: Array | None = None
    """How many values equal 0, 1, 2 and so on, where they are no others. Each number then has its own bucket."""

    @property
    def has_statistics(self) -> bool:
        return not math.isnan(self.mean)

    @property
    def nbytes(self) -> int:
        return self.draw.nbytes

    @property
    def peak(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)

    def share_of_zeros(self) -> float:
        """The share of the drawn values that are exactly 0."""
        return int(np.count_nonzero(self.draw == 0)) / self.draw.size if self.zeros is None else self.zeros

    def divided(self, by: float) -> "Summary":
        return replace(
            self,
            draw=self.draw.astype(np.float64) / by,
            low=self.low / by,
            high=self.high / by,
            mean=self.mean / by,
            std=self.std / by,
        )


def describe(values: Array) -> Summary:
    """Summarize every value, in a way that is right at any magnitude and offset, and past any non-finite value."""
    is_finite = np.isfinite(values)
    nonfinite = values.size - int(np.count_nonzero(is_finite))
    finite = (values[is_finite] if nonfinite else values).astype(np.float64)
    poisoned = nonfinite > 0 and nonfinite > int(np.count_nonzero(values == -math.inf))
    if not finite.size:
        return Summary(values.size, values, math.nan, math.nan, math.nan, math.nan, nonfinite, poisoned)
    low, high = float(finite.min()), float(finite.max())
    if low == high:
        return Summary(values.size, values, low, high, low, 0.0, nonfinite, poisoned)
    # A power of two scales without rounding.
    exponent = math.frexp(max(-low, high))[1]
    np.ldexp(finite, -exponent, out=finite)
    mean, std = math.ldexp(finite.mean(), exponent), math.ldexp(finite.std(), exponent)
    return Summary(values.size, values, low, high, mean, std, nonfinite, poisoned)


def of_counts(counts: Array) -> Summary:
    numbers, size = np.arange(len(counts)), int(counts.sum())
    drawn = min(size, _BATCH_VALUES // 8)
    draw = counts.cumsum().searchsorted((np.arange(drawn) + 0.5) * size / drawn).astype(np.float32)
    mean, used = float(numbers @ counts) / size, np.flatnonzero(counts)
    std = math.sqrt((numbers - mean) ** 2 @ counts / size)
    return Summary(size, draw, float(used[0]), float(used[-1]), mean, std, counts=counts)


def describe_all(arrays: Sequence[Array]) -> list[Summary]:
    """`describe` for many flat arrays, with one numpy call for all those of a size."""
    summaries: dict[int, Summary] = {}
    for positions in batches(arrays):
        rows = np.array([arrays[position] for position in positions], dtype=np.float64)
        with np.errstate(all="ignore"):
            lows, highs, means = rows.min(axis=1), rows.max(axis=1), rows.mean(axis=1)
            rows -= means[:, None]
            stds = np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
        for position, low, high, mean, std in zip(
            positions, lows.tolist(), highs.tolist(), means.tolist(), stds.tolist()
        ):
            values = arrays[position]
            plain = low < high and 1e-140 < std < 1e140
            summaries[position] = Summary(values.size, values, low, high, mean, std) if plain else describe(values)
    return [summaries[position] for position in range(len(arrays))]


def batches(arrays: Sequence[Array], kinds: Sequence[Hashable] = ()) -> Iterator[list[int]]:
    """Positions of arrays that can be stacked, and are of one kind."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for position, (values, kind) in enumerate(zip_longest(arrays, kinds)):
        alike[values.shape, values.dtype, kind].append(position)
    for positions in alike.values():
        step = max(1, _BATCH_VALUES // max(arrays[positions[0]].size, 1))
        for start in range(0, len(positions), step):
            yield positions[start : start + step]


def pool(parts: Sequence[Summary], most: int | None) -> Summary:
    """The summary of the joined tensors, with a draw of at most `most` values."""
    if len(parts) == 1:
        return parts[0]
    size = sum(part.size for part in parts)
    low = high = mean = std = math.nan
    known = [part for part in parts if part.has_statistics]
    if known:
        low, high = min(part.low for part in known), max(part.high for part in known)
        mean, std = (low, 0.0) if low == high else pooled_moments(known, max(-low, high))
    nonfinite, poisoned = sum(part.nonfinite for part in parts), any(part.poisoned for part in parts)
    draw = redraw(parts, size if most is None else min(size, most)) if size else np.zeros(0)
    return Summary(size, draw, low, high, mean, std, nonfinite, poisoned)


def pooled_moments(parts: Sequence[Summary], peak: float) -> tuple[float, float]:
    weights = np.array([part.size - part.nonfinite for part in parts], dtype=np.float64)
    weights /= weights.sum()
    exponent = math.frexp(peak)[1]
    means, stds = np.ldexp([(part.mean, part.std) for part in parts], -exponent).T
    mean = float(weights @ means)
    variance = float(weights @ (stds**2 + (means - mean) ** 2))
    return math.ldexp(mean, exponent), math.ldexp(math.sqrt(variance), exponent)


def redraw(parts: Sequence[Summary], count: int) -> Array:
    """`count` values, each part giving its share of them by the size that it stands for."""
    values = np.concatenate([part.draw for part in parts])
    sizes = np.array([part.size for part in parts], dtype=np.float64)
    total = int(sizes.sum())
    if values.size == count == total:
        return values
    # One value at a random place in each of `count` equal strata. The seed keeps runs repeatable.
    places = (np.arange(count) + np.random.default_rng(total).random(count)) * (total / count)
    ends = np.cumsum([0, *(part.draw.size for part in parts)])
    chosen = np.interp(places, np.cumsum([0, *sizes]), ends).astype(np.int64)
    drawn: Array = values.take(chosen, mode="clip")
    return drawn


def norms(arrays: Sequence[Array]) -> list[float]:
    """The L2 norm of each, right at any magnitude."""
    found = np.zeros(len(arrays))
    for positions in batches(arrays):
        rows = np.array([arrays[position] for position in positions], dtype=np.float64).reshape(len(positions), -1)
        peaks = np.ones(len(positions))
        with np.errstate(all="ignore"):
            if arrays[positions[0]].dtype == np.float64:
                peaks = np.abs(rows).max(axis=1)
                peaks[(peaks == 0) | ~np.isfinite(peaks)] = 1
                rows /= peaks[:, None]
            found[positions] = peaks * np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return found.tolist()
