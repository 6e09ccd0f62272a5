"""Statistics and norms of flat chunks on the CPU that the C kernels do not read.

On a CPU a read is free, so fast float32 sums run first, and the careful path only when they cannot be trusted.
"""

import math

import numpy as np
import torch
from torch import Tensor

from hooklog.stats import summary
from hooklog.stats.summary import Array, Summary

# Each thread sums at most this many values. A float32 sum of so many equal squares is off by up to 0.05%.
_VALUES_IN_A_SUM = 2**19
_FEW = 8192


def summarize(flat: Tensor, places: Tensor) -> Summary:
    """`places` are those of the values to draw."""
    size = flat.numel()
    low, high = _bounds(flat)
    draw = flat.index_select(0, places).numpy()
    if low == high and math.isfinite(low):
        return Summary(size, draw, low, high, low, 0.0)
    if low > -1e15 and high < 1e15 and high - low > 1e-14:
        mean = flat.sum().item() / size
        variance = _squares(flat) / size - mean * mean
        if variance < mean * mean / 3:
            # The mean has swallowed the spread's digits. Take it out first.
            values = _values_of(flat)
            shift = values.dtype.type(mean)
            centred = torch.from_numpy(values - shift)
            rest = centred.sum().item() / size
            mean, variance = shift.item() + rest, _squares(centred) / size - rest * rest
            variance = variance if variance > 0.1 * rest * rest else 0.0
        if variance > 1e-32:
            return Summary(size, draw, low, high, mean, math.sqrt(variance))
    careful = summary.describe(_values_of(flat))
    careful.draw = draw
    return careful


def norm(flat: Tensor) -> float:
    if flat.dtype is torch.float32 and flat.numel() <= _FEW:
        # Squares of float32 values neither overflow nor vanish in float64.
        return float(torch.linalg.vector_norm(flat, dtype=torch.float64))
    squares = _squares(flat)
    if 1e-24 < squares < math.inf:
        return math.sqrt(squares)
    low, high = _bounds(flat)
    peak = max(high, -low)
    if not 0 < peak < math.inf:
        return abs(peak)
    return summary.norms([_values_of(flat)])[0]


def _values_of(flat: Tensor) -> Array:
    """Scratch copies are made in numpy. PyTorch's aligned ones fragment the heap until it holds them all.

    `.numpy()` would forbid resizing the storage, which FSDP does.
    """
    return np.from_dlpack(flat)


def _bounds(flat: Tensor) -> tuple[float, float]:
    low, high = torch.aminmax(flat)
    return low.item(), high.item()


def _squares(flat: Tensor) -> float:
    most = _VALUES_IN_A_SUM * torch.get_num_threads()
    if flat.numel() <= most:
        return flat.dot(flat).item()
    return sum(piece.dot(piece).item() for piece in flat.split(most))
