"""A tensor's summary from what PyTorch's operations found on a device.

A device cannot choose a careful path without a sync. Where its sums cannot be trusted, the draw stands in.
"""

import math

import numpy as np

from hooklog.stats import summary
from hooklog.stats.summary import Array, Summary


def from_rows(size: int, draw: Array, extremes: Array, moments: Array) -> Summary:
    """The last two are those of `readings.RowFigures`."""
    means, variances, counts = moments.astype(np.float64).reshape(3, -1)
    nonfinite = int(counts.sum())
    if nonfinite == size:
        return Summary(size, draw, math.nan, math.nan, math.nan, math.nan, size, not extremes.max() < math.inf)
    low, high = float(extremes.min()), float(extremes.max())
    poisoned = nonfinite > 0 and not high < math.inf
    if not (math.isfinite(low) and math.isfinite(high)):
        known = summary.describe(np.concatenate([extremes, draw]))
        low, high = known.low, known.high
    elif low == high:
        return Summary(size, draw, low, high, low, 0.0)

    is_summed = (counts == 0) & np.isfinite(means) & np.isfinite(variances)
    parts = []
    if is_summed.any():
        with np.errstate(all="ignore"):
            mean = float(means[is_summed].mean())
            variance = float(variances[is_summed].mean() + means[is_summed].var())
        if max(1e-30, 1e-8 * mean * mean) < variance < math.inf:
            count = int(is_summed.sum()) * (size // len(means))
            parts.append(Summary(count, draw, low, high, mean, math.sqrt(variance)))
        else:
            is_summed[:] = False
    if not is_summed.all():
        # The draw has one value from each of its equal stretches, in order.
        rows = (2 * np.arange(draw.size) + 1) * len(means) // (2 * draw.size)
        rest = summary.describe(draw[~is_summed[rows]])
        rest.size, rest.nonfinite = size - sum(part.size for part in parts), nonfinite
        parts += [rest] if rest.has_statistics else []
    if len(parts) == 2:
        mean, std = summary.pooled_moments(parts, max(-low, high))
    else:
        mean, std = (parts[0].mean, parts[0].std) if parts else (math.nan, math.nan)
    return Summary(size, draw, low, high, mean, std, nonfinite, poisoned)
