"""Reduce a tensor on the spot to a few figures and a small draw, keeping no reference to it.

This file chooses the way: the C kernels, the Triton kernel, or PyTorch's operations on the host or on a device. On a
device nothing may be read: each figure stays a tensor until `Transfer` carries it over. A small tensor that no kernel
reads is just copied, and the background thread reduces many at once.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hooklog.core.reduce import choice, devices, kernels, layouts, on_host
from hooklog.core.reduce.draws import Draws
from hooklog.core.reduce.on_device import OnDevice
from hooklog.core.reduce.transfer import Transfer
from hooklog.stats.ledger import Ledger
from hooklog.stats.readings import Data, Drawn, Norm, Number, PendingCopy, Reader, Units, Values
from hooklog.stats.summary import Summary

SMALL = 8192
# About how many of each unit's values are looked at first.
_SLIVER = 32


class Measure:
    """Chooses the way in which each tensor is read. Every tensor given here is local.

    All but `reader` take it detached.
    """

    def __init__(self, transfer: Transfer, histogram_values: int | None) -> None:
        self._transfer = transfer
        self._most = most = histogram_values or sys.maxsize
        self._small = min(SMALL, most)
        self._draws = Draws()
        self._scratch = layouts.Scratch()
        self._on_device = OnDevice(transfer, self._draws)
        path = choice.requested()
        self._kernel = kernels.no_reader if path == "torch" else kernels.reader
        self._c_reader = partial(self._kernel, most, self._draws.on_host_by_size(most))
        self.kernel_reader: Callable[[Tensor], Reader | None] = self._c_reader
        """Gives a tensor's reader where a kernel can read it as it is, else None."""
        if path == "triton":
            triton, c_reader = choice.Triton(transfer, self._draws, most), self._c_reader
            self.kernel_reader = lambda tensor: triton.reader(tensor) or c_reader(tensor)

    def reader(self, tensor: Tensor) -> Reader:
        return self.kernel_reader(tensor) or _TorchReader(self, tensor.detach() if tensor.requires_grad else tensor)

    def copy(self, dense: Tensor) -> Data:
        """A copy of the tensor for the host, safe from later changes in place."""
        is_sent_as_it_is = dense.dtype is torch.float32 or (dense.dtype in layouts.NARROW_FLOATS and not dense.is_cpu)
        values = dense if is_sent_as_it_is else layouts.real(dense)
        values = values.clone(memory_format=torch.contiguous_format)
        return values.numpy() if values.is_cpu else self._transfer.stage(values)

    def number(self, single: Tensor, times: Tensor | None = None) -> Number:
        """A tensor's one value. On a device this is one operation, for a float."""
        if not layouts.is_dense(single):
            single = single.to_dense() if single.is_sparse else layouts.dense_parts(single)[0][0]
        if single.is_cpu:
            return _only_value(single) * (1.0 if times is None else _only_value(times))
        devices.refuse_traced(single)
        with torch.no_grad():
            if single.dtype not in layouts.PLAIN_FLOATS:
                return self.copy(single)
            return self._transfer.stage(single.clone() if times is None else single * times)

    def fold(self, ledger: Ledger) -> None:
        """Start copying what waits on a device, and pool what has come."""
        self._transfer.send()
        self._transfer.land()
        ledger.fold(self._most)

    def rows(self, matrices: Tensor, most: int) -> Tensor:
        """The indices of all the matrices' rows, or of `most` that are spread over them."""
        length = matrices.shape[-2]
        if length <= most:
            return torch.arange(length, device=matrices.device)
        return self._draws.places(length, matrices.device, most, 0, self._transfer.stream_of(matrices))

    def is_small(self, tensor: Tensor) -> bool:
        return layouts.is_dense(tensor) and 0 < tensor.numel() <= self._small

    def _is_reduced_in_place(self, tensor: Tensor) -> bool:
        return not tensor.is_cpu and self._on_device.reads_in_place(tensor) and tensor.numel() > self._most

    def values(self, tensor: Tensor, extremes: PendingCopy | None = None) -> list[Drawn]:
        """`extremes` are those that `units` gave for this tensor."""
        if self._is_reduced_in_place(tensor):
            return [*self._on_device.values(tensor, self._most, extremes)]
        if layouts.is_one_chunk(tensor) and tensor.numel() > self._most:
            return [self._reduce(self._scratch.flat(tensor), self._most, salt=0)]
        parts, zeros = layouts.dense_parts(tensor)
        if zeros < 0:
            raise ValueError("a sparse tensor with more entries than places cannot be counted without a sync")
        size = sum(part.numel() for part in parts) + zeros
        readings: list[Drawn] = []
        for part in parts:
            for chunk in layouts.chunks(part):
                count = chunk.numel()
                quota = -(-self._most * count // size)
                if quota >= count:
                    readings.append(Values(count, self.copy(chunk)))
                else:
                    readings.append(self._reduce(self._scratch.flat(chunk), quota, salt=len(readings)))
        if zeros:
            readings.append(Summary(zeros, np.zeros(1, np.float32), 0.0, 0.0, 0.0, 0.0))
        return readings

    def _reduce(self, flat: Tensor, quota: int, salt: int) -> Drawn:
        if not flat.is_cpu:
            return self._on_device.summarize(flat, quota, salt)
        if reader := self._kernel(quota, partial(self._draws.on_host, quota, salt), flat):
            return reader.values()[0]
        return on_host.summarize(flat, self._draws.places(flat.numel(), flat.device, quota, salt, None))

    def norms(self, tensors: Iterable[Tensor]) -> list[list[Norm]]:
        """For each tensor, readings that pool to its L2 norm.

        These never take the Triton kernel: PyTorch's batched norm reads each once too, and many in a launch.
        """
        readings: list[list[Norm]] = []
        on_devices: list[tuple[list[Norm], Tensor]] = []
        for tensor in tensors:
            if reader := self._c_reader(tensor):
                readings.append(reader.norm())
                continue
            _require_values(tensor)
            own: list[Norm] = []
            readings.append(own)
            for chunk in _chunks_of(tensor):
                if chunk.is_cpu:
                    flat = self._scratch.flat(chunk)
                    own += reader.norm() if (reader := self._c_reader(flat)) else [on_host.norm(flat)]
                else:
                    on_devices.append((own, chunk))
        if on_devices:
            self._on_device.add_norms(on_devices)
        return readings

    def units(
        self, dense: Tensor, axis: int, floor: float | None, with_values: bool
    ) -> tuple[Units, PendingCopy | None]:
        """Which units are on, and the extremes for `values` where the same read gives those."""
        axis %= dense.dim()
        if with_values and self._is_reduced_in_place(dense):
            return self._on_device.units_and_extremes(dense, axis, floor)
        others = [other for other in range(dense.dim()) if other != axis]
        if not dense.is_cpu:
            return self._on_device.units(dense, others, floor), None
        if axis:
            # In a healthy layer the first examples already show every unit on.
            examples = -(-_SLIVER * dense.shape[axis] * len(dense) // dense.numel())
            if (high := layouts.real(dense[:examples].amax(others)).numpy()).min() > 0:
                return Units(high), None
        low = None if floor is None else layouts.real(dense.amin(others)).numpy()
        return Units(layouts.real(dense.amax(others)).numpy(), low=low, floor=floor or 0.0), None


class _TorchReader:
    """A `Reader` that uses PyTorch's operations. One copy of a small tensor serves for all that is asked of it."""

    __slots__ = ("_copy", "_extremes", "_is_small", "_measure", "_tensor", "shape")

    def __init__(self, measure: Measure, tensor: Tensor) -> None:
        _require_values(tensor)
        self._measure, self._tensor, self._is_small = measure, tensor, measure.is_small(tensor)
        has_units = tensor.dtype in layouts.PLAIN_FLOATS and layouts.is_dense(tensor)
        self.shape: tuple[int, ...] = tensor.shape if has_units else ()
        self._copy: Data | None = None
        self._extremes: PendingCopy | None = None

    def _whole(self) -> Data:
        if self._copy is None:
            self._copy = self._measure.copy(self._tensor)
        return self._copy

    def values(self) -> list[Drawn]:
        if self._is_small:
            return [Values(self._tensor.numel(), self._whole())]
        return self._measure.values(self._tensor, self._extremes)

    def norm(self) -> list[Norm]:
        if self._copy is not None or (self._is_small and self._tensor.is_cpu):
            return [self._whole()]
        return self._measure.norms([self._tensor])[0]

    def units(self, axis: int, floor: float | None, with_values: bool, /) -> Units:
        if self._is_small:
            return Units(self._whole(), axis, None if floor is None else self._whole(), floor or 0.0)
        units, self._extremes = self._measure.units(self._tensor, axis, floor, with_values)
        return units


def _only_value(on_host: Tensor) -> float:
    value: Any = on_host.tolist()
    while type(value) is list:
        (value,) = value
    return float(value)


def _require_values(tensor: Tensor) -> None:
    devices.refuse_traced(tensor)
    layouts.require_storage(tensor)


def _chunks_of(tensor: Tensor) -> list[Tensor]:
    if layouts.is_one_chunk(tensor):
        return [tensor]
    return [chunk for part in layouts.dense_parts(tensor)[0] for chunk in layouts.chunks(part)]
