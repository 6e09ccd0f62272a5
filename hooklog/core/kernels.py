"""The C kernels, which measure a plain float32 tensor on the CPU in one read.

They are built at install where there is a compiler. Without them PyTorch's operations give the same figures, more
slowly.
"""

import math

import numpy as np
import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.draws import Draws
from hooklog.core.layouts import ORDINARY_TYPES
from hooklog.figures.readings import Norm, Values
from hooklog.figures.summary import Summary

try:
    from hooklog.core import _kernels
except ImportError:
    ARE_BUILT = False
else:
    ARE_BUILT = True
    _kernels.share_threads(internals.address_of_parallel_for())

_FLOAT32, _STRIDED, _CPU = torch.float32, torch.strided, torch.device("cpu")
_DRAWN = np.dtype(np.float32)


def address_of(tensor: Tensor) -> int:
    """0 unless the kernels can read it: its memory must hold exactly its values, in order, and there must be some."""
    is_plain = (
        ARE_BUILT
        and type(tensor) in ORDINARY_TYPES
        and tensor.is_cpu
        and tensor.dtype is _FLOAT32
        and tensor.layout is _STRIDED
        and not tensor.is_nested
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )
    return tensor.data_ptr() if is_plain else 0


def norm(address: int, size: int) -> float:
    return _kernels.norm(address, size)


def summarize(address: int, size: int, places: Tensor | None) -> Summary:
    """`places` are those of the values to draw, as `Draws` gives them. None draws all."""
    if places is None:
        draw, figures = _kernels.describe(address, size, 0, size)
    else:
        draw, figures = _kernels.describe(address, size, places.data_ptr(), places.numel())
    return Summary(size, np.frombuffer(draw, _DRAWN), *figures)


class KernelReader:
    __slots__ = ("_address", "_draws", "_most", "_size", "_tensor", "shape")

    def __init__(self, tensor: Tensor, address: int, draws: Draws, most: int | None) -> None:
        self._tensor = tensor  # keeps the memory alive
        self._address, self._size = address, tensor.numel()
        self._draws, self._most = draws, most
        self.shape: tuple[int, ...] = tensor.shape

    def values(self) -> list[Values | Summary]:
        size, most = self._size, self._most
        places = None if most is None or size <= most else self._draws.places(size, _CPU, most)
        return [summarize(self._address, size, places)]

    def norm(self) -> list[Norm]:
        return [_kernels.norm(self._address, self._size)]

    def units(self, axis: int, floor: float | None) -> bytes:
        run = 1 if axis == -1 else math.prod(self.shape[axis:][1:])
        lowest = -math.inf if floor is None else floor
        return _kernels.units_on(self._address, self._size, self.shape[axis], run, lowest)
