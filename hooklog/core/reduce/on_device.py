"""Statistics and norms on a device, by PyTorch's operations.

Each operation is a launch and a read of the tensor, so there are few, and a 16-bit tensor is never cast. Nothing is
read back: `stats.estimates` finishes the work once the figures have reached the host.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.reduce import devices, layouts
from hooklog.core.reduce.draws import Draws
from hooklog.core.reduce.transfer import Transfer
from hooklog.stats.readings import Norm, PendingCopy, RowFigures, ScaledNorm, Stretch, Units, Values

# Counting non-finite values takes a temporary of a chunk's size. Half a chunk is under 2**24 values, which float32
# counts exactly.
_CHUNK_BYTES = 56 * 2**20
# A tensor is cut into at most this many rows. Each has sums of its own, so a NaN spoils only that row's.
_ROWS = 64


class OnDevice:
    """Queues the reductions of a tensor on its device, and stages their results for the copy to the host."""

    def __init__(self, transfer: Transfer, draws: Draws) -> None:
        self._transfer, self._draws = transfer, draws

    def reads_in_place(self, tensor: Tensor) -> bool:
        if tensor.dtype not in layouts.NARROW_FLOATS or not layouts.is_dense(tensor) or tensor.is_neg():
            return False
        is_wide_enough = tensor.dtype is torch.float32 or devices.widens_as_it_reduces(tensor.device)
        return is_wide_enough and layouts.in_memory_order(tensor).is_contiguous()

    def values(self, tensor: Tensor, most: int, extremes: PendingCopy | None = None) -> list[Values]:
        """For a tensor that `reads_in_place`. `extremes` are from `units`, and save a read."""
        flat, limit = layouts.in_memory_order(tensor).view(-1), _CHUNK_BYTES // tensor.element_size()
        size, readings = flat.numel(), []
        if size % 2:  # which cannot be cut into equal rows
            flat, last = flat[:-1], flat[-1:]
            readings.append(Values(1, self._transfer.stage(last.clone())))
        for salt, chunk in enumerate(flat.split(limit) if size > limit else [flat]):
            readings.append(self.summarize(chunk, -(-most * chunk.numel() // size), salt, extremes))
        return readings

    def summarize(self, flat: Tensor, quota: int, salt: int, extremes: PendingCopy | None = None) -> Values:
        size, stage = flat.numel(), self._transfer.stage
        draw = flat.index_select(0, self._draws.places(size, flat.device, quota, salt, self._transfer.stream_of(flat)))
        rows = flat.view(math.gcd(size, _ROWS), -1)
        wide = torch.promote_types(flat.dtype, torch.float32)
        if flat.dtype is wide:
            variances, means = torch.var_mean(rows, 1, correction=0)
        else:
            # `var_mean` would round its results to the tensor's own 16 bits.
            means = rows.mean(1, dtype=wide)
            variances = torch.empty(len(rows), dtype=wide, device=flat.device)
            torch.var(rows, 1, correction=0, out=variances)
        # Zero times a value is zero unless it is NaN or inf.
        nonfinite = torch.linalg.vector_norm(rows * 0, ord=0, dim=1, dtype=wide)
        figures = RowFigures(extremes or stage(*torch.aminmax(flat)), stage(means, variances, nonfinite))
        return Values(size, stage(draw), figures)

    def units_and_extremes(self, tensor: Tensor, axis: int, floor: float | None) -> tuple[Units, PendingCopy]:
        """Each unit's least and greatest value, of a tensor that `reads_in_place`."""
        count, inner = tensor.shape[axis], tensor.stride(axis) if tensor.shape[axis] > 1 else 1
        blocks = layouts.in_memory_order(tensor).view(-1, count, inner)
        # `aminmax` takes one axis. What the longer one leaves is small.
        lows, highs = torch.aminmax(blocks, dim=2 if inner > len(blocks) else 0)
        if lows.numel() > count:
            rest = 0 if inner > len(blocks) else 1
            lows, highs = lows.amin(rest), highs.amax(rest)
        both = self._transfer.stage(lows, highs)
        low = None if floor is None else Stretch(both, 0, count)
        return Units(Stretch(both, count, 2 * count), low=low, floor=floor or 0.0), both

    def units(self, dense: Tensor, others: list[int], floor: float | None) -> Units:
        """`others` are all axes but that of the units."""
        stage = self._transfer.stage
        if floor == 0:
            return Units(stage(torch.linalg.vector_norm(dense, ord=math.inf, dim=others)))
        low = None if floor is None else stage(dense.amin(others))
        return Units(stage(dense.amax(others)), low=low, floor=floor or 0.0)

    def add_norms(self, chunks: Iterable[tuple[list[Norm], Tensor]]) -> None:
        """Add each chunk's norm to its list. One batched call serves each device and dtype."""
        batches: dict[tuple[torch.device, torch.dtype], list[tuple[list[Norm], Tensor]]] = defaultdict(list)
        for own, chunk in chunks:
            batches[chunk.device, chunk.dtype].append((own, chunk))
        for (device, dtype), batch in batches.items():
            members, wide = [chunk for _, chunk in batch], _holds_squares(device, dtype)
            norms = map(self._transfer.stage, internals.norms(members, wide)) if wide else map(self._scaled, members)
            for (own, _), norm in zip(batch, norms):
                own.append(norm)

    def _scaled(self, chunk: Tensor) -> Norm:
        values = layouts.real(chunk)
        limits = torch.finfo(values.dtype)
        peak = torch.linalg.vector_norm(values, ord=math.inf).clamp(limits.tiny, limits.max)
        return ScaledNorm(self._transfer.stage(peak, torch.linalg.vector_norm(values / peak)))


def _holds_squares(device: torch.device, dtype: torch.dtype) -> torch.dtype | None:
    """A dtype of the device's in which the squares of such values neither overflow nor vanish."""
    if dtype in layouts.NARROW_FLOATS and devices.has_float64(device):
        return torch.float64
    return torch.float32 if dtype is torch.float16 else None
