"""Reduce a tensor on the spot to a few figures and a small draw, keeping no reference to it.

On a device nothing may be read: each figure stays a tensor until `Transfer` carries it over. A small tensor that
the C kernels cannot read is just copied, and the background thread reduces many at once.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hooklog.core import internals, kernels, layouts, on_host
from hooklog.core.draws import Draws
from hooklog.core.transfer import Transfer
from hooklog.figures.readings import Data, Norm, Units, Values, host
from hooklog.figures.summary import Summary

SMALL = 8192
# About how many of each unit's values are looked at first.
_SLIVER = 32


class Reader(Protocol):
    """Measures one tensor, and must not outlive the hook that made it."""

    shape: tuple[int, ...]
    """Empty unless it is a dense tensor of floats, the only kind that has units."""

    def values(self) -> list[Values | Summary]: ...

    def norm(self) -> list[Norm]:
        """Ask for this last: it may come free with the others."""

    def units(self, axis: int, floor: float | None) -> Units | bytes:
        """Which units along `axis` rise above 0, or fall below `floor` where there is one."""


class Measure:
    """Every tensor given here is local. All but `reader` take it detached."""

    def __init__(self, transfer: Transfer, histogram_values: int | None) -> None:
        self._transfer = transfer
        self._most = histogram_values
        self._small = min(SMALL, histogram_values or SMALL)
        self._draws = Draws()
        self._scratch = layouts.Scratch()
        self._kernel = kernels.reader
        most = min(histogram_values or sys.maxsize, sys.maxsize)
        self.kernel_reader = partial(self._kernel, most, partial(self._draws.on_host, most, 0))
        """Gives a tensor's reader where the C kernels can read it as it is, else None."""

    def reader(self, tensor: Tensor) -> Reader:
        return self.kernel_reader(tensor) or _TorchReader(self, tensor.detach() if tensor.requires_grad else tensor)

    def copy(self, dense: Tensor) -> Data:
        """Its values and shape, safe from later changes in place."""
        values = dense if dense.dtype is torch.float32 else layouts.real(dense)
        values = values.clone(memory_format=torch.contiguous_format)
        return values.numpy() if values.is_cpu else self._transfer.later(values)

    def is_small(self, tensor: Tensor) -> bool:
        return layouts.is_dense(tensor) and 0 < tensor.numel() <= self._small

    def values(self, tensor: Tensor) -> list[Values | Summary]:
        if layouts.is_one_chunk(tensor) and self._most is not None and tensor.numel() > self._most:
            return [self._reduce(self._scratch.flat(tensor), self._most, salt=0)]
        parts, zeros = layouts.dense_parts(tensor)
        if zeros < 0:
            raise ValueError("a sparse tensor with more entries than places cannot be counted without a sync")
        size = sum(part.numel() for part in parts) + zeros
        readings: list[Values | Summary] = []
        for part in parts:
            for chunk in layouts.chunks(part):
                count = chunk.numel()
                quota = count if self._most is None else -(-self._most * count // size)
                if quota >= count:
                    readings.append(Values(count, self.copy(chunk)))
                else:
                    readings.append(self._reduce(self._scratch.flat(chunk), quota, salt=len(readings)))
        if zeros:
            readings.append(Summary(zeros, np.zeros(1, np.float32), 0.0, 0.0, 0.0, 0.0))
        return readings

    def _reduce(self, flat: Tensor, quota: int, salt: int) -> Values | Summary:
        if reader := self._kernel(quota, partial(self._draws.on_host, quota, salt), flat):
            return reader.values()[0]
        places = self._draws.places(flat.numel(), flat.device, quota, salt, self._transfer.stream_of(flat))
        if flat.is_cpu:
            return on_host.summarize(flat, places)
        draw = flat.index_select(0, places)
        low, high = torch.aminmax(flat)
        variance, mean = torch.var_mean(flat, correction=0)
        # Zero times a value is zero unless it is NaN or inf. A chunk's count is exact in float32.
        nonfinite = torch.linalg.vector_norm(flat * 0, ord=0)
        later = self._transfer.later
        return Values(flat.numel(), later(draw), later(low, high, mean, variance, nonfinite))

    def norms(self, tensors: Iterable[Tensor]) -> list[list[Norm]]:
        """For each tensor, readings that pool to its L2 norm. One batched call serves each device and dtype."""
        readings: list[list[Norm]] = []
        batches: dict[tuple[torch.device, torch.dtype], list[tuple[list[Norm], Tensor]]] = defaultdict(list)
        for tensor in tensors:
            if reader := self.kernel_reader(tensor):
                readings.append(reader.norm())
                continue
            layouts.require_storage(tensor)
            own: list[Norm] = []
            readings.append(own)
            for chunk in _chunks_of(tensor):
                if chunk.is_cpu:
                    flat = self._scratch.flat(chunk)
                    own += reader.norm() if (reader := self.kernel_reader(flat)) else [on_host.norm(flat)]
                elif chunk.dtype in layouts.NARROW_FLOATS:
                    batches[chunk.device, chunk.dtype].append((own, chunk))
                else:
                    own.append(self._scaled_norm(self._scratch.flat(chunk)))
        for batch in batches.values():
            members = [chunk for _, chunk in batch]
            # Squares of float32 values neither overflow nor vanish in float64.
            norms = internals.norms(members, torch.float64 if layouts.has_float64(members[0]) else torch.float32)
            for (own, _), norm in zip(batch, norms):
                own.append(self._transfer.later(norm))
        return readings

    def _scaled_norm(self, flat: Tensor) -> Norm:
        limits = torch.finfo(flat.dtype)
        peak = torch.linalg.vector_norm(flat, ord=math.inf).clamp(limits.tiny, limits.max)
        return self._transfer.later(torch.linalg.vector_norm(flat / peak) * peak)

    def units(self, dense: Tensor, axis: int, floor: float | None) -> Units:
        axis %= dense.dim()
        others = [other for other in range(dense.dim()) if other != axis]
        if dense.is_cpu and axis:
            # In a healthy layer the first examples already show every unit on.
            examples = -(-_SLIVER * dense.shape[axis] * len(dense) // dense.numel())
            if (high := host(self._keep(dense[:examples].amax(others)))).min() > 0:
                return Units(high)
        if floor == 0 and not dense.is_cpu:
            return Units(self._keep(torch.linalg.vector_norm(dense, ord=math.inf, dim=others)))
        low = None if floor is None else self._keep(dense.amin(others))
        return Units(self._keep(dense.amax(others)), low=low, floor=floor or 0.0)

    def _keep(self, fresh: Tensor) -> Data:
        """As `copy`, for a tensor that nobody else holds."""
        values = layouts.real(fresh)
        return values.numpy() if values.is_cpu else self._transfer.later(values)


class _TorchReader:
    """One copy of a small tensor serves for all that is asked of it."""

    __slots__ = ("_copy", "_is_small", "_measure", "_tensor", "shape")

    def __init__(self, measure: Measure, tensor: Tensor) -> None:
        layouts.require_storage(tensor)
        self._measure, self._tensor, self._is_small = measure, tensor, measure.is_small(tensor)
        has_units = tensor.dtype in layouts.PLAIN_FLOATS and layouts.is_dense(tensor)
        self.shape: tuple[int, ...] = tensor.shape if has_units else ()
        self._copy: Data | None = None

    def _whole(self) -> Data:
        if self._copy is None:
            self._copy = self._measure.copy(self._tensor)
        return self._copy

    def values(self) -> list[Values | Summary]:
        if self._is_small:
            return [Values(self._tensor.numel(), self._whole())]
        return self._measure.values(self._tensor)

    def norm(self) -> list[Norm]:
        if self._copy is not None or (self._is_small and self._tensor.is_cpu):
            return [self._whole()]
        return self._measure.norms([self._tensor])[0]

    def units(self, axis: int, floor: float | None) -> Units:
        if self._is_small:
            return Units(self._whole(), axis, None if floor is None else self._whole(), floor or 0.0)
        return self._measure.units(self._tensor, axis, floor)


def _chunks_of(tensor: Tensor) -> list[Tensor]:
    if layouts.is_one_chunk(tensor):
        return [tensor]
    return [chunk for part in layouts.dense_parts(tensor)[0] for chunk in layouts.chunks(part)]
