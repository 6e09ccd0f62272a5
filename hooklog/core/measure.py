"""Reduce a tensor on the spot to a few figures and a small draw, keeping no reference to it.

On the CPU a read is free, so fast sums run first and the careful path only when they cannot be trusted. On a
device nothing may be read: each figure stays a tensor until `Transfer` carries it over. A small tensor is just
copied, and the background thread reduces many at once.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hooklog.core import internals, layouts
from hooklog.core.draws import Draws
from hooklog.core.transfer import Transfer
from hooklog.figures import summary
from hooklog.figures.readings import Data, Norm, Units, Values
from hooklog.figures.summary import Summary

SMALL = 8192


class Measure:
    """Every tensor given here is detached and local."""

    def __init__(self, transfer: Transfer, histogram_values: int | None) -> None:
        self._transfer = transfer
        self._most = histogram_values
        self._draws = Draws()

    def copy(self, dense: Tensor) -> Data:
        """Its values and shape, safe from later changes in place."""
        values = dense if dense.dtype is torch.float32 else layouts.real(dense)
        # Never `.numpy()` on the user's tensor: that forbids resizing its storage, which FSDP does.
        values = values.clone(memory_format=torch.contiguous_format)
        return values.numpy() if values.is_cpu else self._transfer.later(values)

    def is_small(self, tensor: Tensor) -> bool:
        return layouts.is_dense(tensor) and 0 < tensor.numel() <= min(SMALL, self._most or SMALL)

    def values(self, tensor: Tensor) -> list[Values | Summary]:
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
                    readings.append(self._reduce(layouts.flat(chunk), quota, salt=len(readings)))
        if zeros:
            readings.append(Summary(zeros, np.zeros(1, np.float32), 0.0, 0.0, 0.0, 0.0))
        return readings

    def _reduce(self, flat: Tensor, quota: int, salt: int) -> Values | Summary:
        places = self._draws.places(flat, quota, salt, self._transfer.stream_of(flat))
        draw = flat.index_select(0, places)
        if flat.is_cpu:
            return _summarize_on_host(flat, draw.numpy())
        low, high = torch.aminmax(flat)
        variance, mean = torch.var_mean(flat, correction=0)
        # Zero times a value is zero unless it is NaN or inf. A chunk's count is exact in float32.
        nonfinite = torch.linalg.vector_norm(flat * 0, ord=0)
        later = self._transfer.later
        return Values(flat.numel(), later(draw), later(low, high, mean, variance, nonfinite))

    def norm(self, tensor: Tensor) -> list[Norm]:
        if tensor.is_cpu and tensor.dtype is torch.float32 and layouts.is_dense(tensor) and tensor.numel() <= SMALL:
            return [torch.linalg.vector_norm(tensor, dtype=torch.float64).item()]
        return self.norms([tensor])[0]

    def norms(self, tensors: Sequence[Tensor]) -> list[list[Norm]]:
        """For each tensor, readings that pool to its L2 norm. One batched call serves each device and dtype."""
        readings: list[list[Norm]] = [[] for _ in tensors]
        batches: dict[tuple[torch.device, torch.dtype], list[tuple[list[Norm], Tensor]]] = defaultdict(list)
        for own, tensor in zip(readings, tensors):
            for part in layouts.dense_parts(tensor)[0]:
                for chunk in layouts.chunks(part):
                    if chunk.dtype is torch.float64 or chunk.dtype not in layouts.PLAIN_FLOATS:
                        own.append(self._scaled_norm(layouts.flat(chunk)))
                    elif chunk.is_cpu and chunk.numel() > SMALL:
                        own.append(_norm_on_host(layouts.flat(chunk)))
                    else:
                        batches[chunk.device, chunk.dtype].append((own, chunk))
        for batch in batches.values():
            members = [chunk for _, chunk in batch]
            # Squares of float32 values neither overflow nor vanish in float64.
            norms = internals.norms(members, torch.float64 if layouts.has_float64(members[0]) else torch.float32)
            found = torch.stack(list(norms)).tolist() if members[0].is_cpu else map(self._transfer.later, norms)
            for (own, _), norm in zip(batch, found):
                own.append(norm)
        return readings

    def _scaled_norm(self, flat: Tensor) -> Norm:
        if flat.is_cpu:
            return _norm_on_host(flat)
        limits = torch.finfo(flat.dtype)
        peak = torch.linalg.vector_norm(flat, ord=math.inf).clamp(limits.tiny, limits.max)
        return self._transfer.later(torch.linalg.vector_norm(flat / peak) * peak)

    def units(self, dense: Tensor, axis: int, floor: float | None) -> Units:
        """Which units along `axis` rise above 0, or fall below `floor` where there is one."""
        axis %= dense.dim()
        others = [other for other in range(dense.dim()) if other != axis]
        if dense.is_cpu and axis > 0:
            # In a healthy layer a sliver of the batch already shows every unit on.
            head = self.copy(dense[: 1 + len(dense) // 16].amax(others))
            if isinstance(head, np.ndarray) and head.min() > 0:
                return Units(head)
        if floor == 0 and not dense.is_cpu:
            return Units(self._keep(torch.linalg.vector_norm(dense, ord=math.inf, dim=others)))
        low = None if floor is None else self._keep(dense.amin(others))
        return Units(self._keep(dense.amax(others)), low=low, floor=floor or 0.0)

    def _keep(self, fresh: Tensor) -> Data:
        """As `copy`, for a tensor that nobody else holds."""
        values = layouts.real(fresh)
        return values.numpy() if values.is_cpu else self._transfer.later(values)


def _summarize_on_host(flat: Tensor, draw: summary.Array) -> Summary:
    size = flat.numel()
    low, high = (bound.item() for bound in torch.aminmax(flat))
    if low == high and math.isfinite(low):
        return Summary(size, draw, low, high, low, 0.0)
    if low > -1e15 and high < 1e15 and high - low > 1e-14:
        mean = flat.sum().item() / size
        variance = torch.dot(flat, flat).item() / size - mean * mean
        if variance < 0.1 * mean * mean:
            # The mean has swallowed the spread's digits. Take it out first.
            shift = flat.new_tensor(mean)
            centred = flat - shift
            rest = centred.sum().item() / size
            mean, variance = shift.item() + rest, torch.dot(centred, centred).item() / size - rest * rest
            variance = variance if variance > 0.1 * rest * rest else 0.0
        if variance > 1e-32:
            return Summary(size, draw, low, high, mean, math.sqrt(variance))
    careful = summary.describe(flat.clone().numpy())
    careful.draw = draw
    return careful


def _norm_on_host(flat: Tensor) -> float:
    squares = torch.dot(flat, flat).item()
    if 1e-24 < squares < math.inf:
        return math.sqrt(squares)
    low, high = (bound.item() for bound in torch.aminmax(flat))
    peak = max(high, -low)
    if not 0 < peak < math.inf:
        return abs(peak)
    scaled = flat.double() / peak
    return peak * math.sqrt(torch.dot(scaled, scaled).item())
