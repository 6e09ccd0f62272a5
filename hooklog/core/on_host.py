"""Statistics and norms of tensors on the CPU.

There a read is free, so fast float32 sums run first, and the careful path only when they cannot be trusted.
"""

import ctypes
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hooklog.figures import summary
from hooklog.figures.readings import Raw, Units
from hooklog.figures.summary import Array, Summary

# For each thread. A float32 sum of this many equal squares is off by up to 0.05%.
_VALUES_IN_A_SUM = 2**19
# About how many of each unit's values are looked at first.
_SLIVER = 32
_MOST_LOOKED_UP = 2**19
_VALUES_IN_A_CACHE_LINE = 16
# One type for all sizes, since ctypes never frees a type. It is never read past the tensor's end.
_Memory: Any = ctypes.c_char * 2**62


def _memory_of(dense: Tensor) -> Any:
    """None unless it is plain float32. `.numpy()` would forbid resizing the storage, which FSDP does."""
    is_plain = dense.dtype is torch.float32 and dense.is_cpu and type(dense) is Tensor and not dense.is_neg()
    address = dense.data_ptr() if is_plain and dense.is_contiguous() else 0
    return _Memory.from_address(address) if address else None


def copy(dense: Tensor) -> Raw | None:
    memory = _memory_of(dense)
    return None if memory is None else Raw(memory[: dense.nbytes], dense.shape)


def borrow(dense: Tensor) -> Array | None:
    """The tensor's own memory, to be read at once and never kept."""
    memory = _memory_of(dense)
    return None if memory is None else np.ndarray(dense.shape, np.float32, memory)


def small_norm(values: Array) -> float:
    """Squares of float32 values neither overflow nor vanish in float64."""
    wide = values.ravel().astype(np.float64)
    return math.sqrt(wide.dot(wide))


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
    squares = _squares(flat)
    if 1e-24 < squares < math.inf:
        return math.sqrt(squares)
    low, high = _bounds(flat)
    peak = max(high, -low)
    if not 0 < peak < math.inf:
        return abs(peak)
    return summary.norms([_values_of(flat)])[0]


def _values_of(flat: Tensor) -> Array:
    """Scratch copies are made in numpy. PyTorch's aligned ones fragment the heap until it holds them all."""
    return np.from_dlpack(flat)


def units(values: Array, axis: int, floor: float | None) -> Units | None:
    """In a healthy layer a sliver already shows nearly every unit on. None where too many are left to look up."""
    by_unit = values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
    run = by_unit.shape[2]
    sliver = by_unit[: -(-_SLIVER // run), :, : 8 * _SLIVER]
    high = sliver.max(axis=(0, 2))
    if high.min() > 0:
        return Units(high)
    low = None if floor is None else sliver.min(axis=(0, 2))
    off = np.flatnonzero(high <= 0 if low is None else (high <= 0) & (low >= floor))
    if len(by_unit) * len(off) * max(run, _VALUES_IN_A_CACHE_LINE) > min(values.size // 2, _MOST_LOOKED_UP):
        return None
    if len(off):
        rest = by_unit[:, off]
        high[off] = rest.max(axis=(0, 2))
        if low is not None:
            low[off] = rest.min(axis=(0, 2))
    return Units(high, low=low, floor=floor or 0.0)


def _bounds(flat: Tensor) -> tuple[float, float]:
    low, high = torch.aminmax(flat)
    return low.item(), high.item()


def _squares(flat: Tensor) -> float:
    most = _VALUES_IN_A_SUM * torch.get_num_threads()
    if flat.numel() <= most:
        return flat.dot(flat).item()
    return sum(piece.dot(piece).item() for piece in flat.split(most))
