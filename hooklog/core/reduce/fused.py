"""Read a tensor through the Triton kernel: once, where it lies, in two launches. Importing this imports Triton."""

import itertools
import math
import threading
from contextlib import ExitStack
from functools import cache

import numpy as np
import torch
import triton
from torch import Tensor

from hooklog.core.reduce import layouts, tiling, triton_kernels
from hooklog.core.reduce.draws import Draws
from hooklog.core.reduce.transfer import Transfer
from hooklog.stats.readings import Drawn, Norm, Stretch, Units, Values

IS_INTERPRETED = not isinstance(triton_kernels.finish, triton.JITFunction)

# Eight or sixteen values for each thread, and 128 bytes in a row of 16-bit ones. The interpreter pays by the tile.
GPU_TILE = tiling.Tile(rows=32, columns=64, programs=1024)
TILE = tiling.Tile(rows=128, columns=256, programs=4) if IS_INTERPRETED else GPU_TILE
_OPTIONS: dict[str, int] = {"num_warps": 4, "enable_fp_fusion": True}
_BLOCK = 4096 if IS_INTERPRETED else 256
_FIGURE_BYTES = 8 * triton_kernels.FIGURES.value

# Each launch marks the units that are on with a new stamp. Stamps start far from what a buffer is likely to have held.
_stamps = itertools.count(0x2B5D_91C7_6E03_A84F)
# The interpreter keeps its state in globals.
_interpreter = threading.Lock()


class Fused:
    """Launches the Triton kernel on a tensor, and stages its result for the copy to the host."""

    def __init__(self, transfer: Transfer, draws: Draws, most: int) -> None:
        self._transfer, self._draws, self._most = transfer, draws, most

    def reader(self, tensor: Tensor) -> "FusedReader | None":
        """For a plain, dense tensor of 16 or 32-bit floats. None where the kernel cannot walk it."""
        layouts.require_storage(tensor)
        # Past four axes, the kernel needs some that it can join, whichever has the units.
        axes = range(tensor.dim()) if tensor.dim() > 4 else ()
        has_values = tensor.numel() and tensor.data_ptr() and not tensor.is_neg()
        return FusedReader(self, tensor) if has_values and all(_walk(tensor, axis) for axis in axes) else None

    def read(self, tensor: Tensor, describes: bool, axis: int | None, floor: float | None) -> "_Found":
        walk = _walk(tensor, axis)
        assert walk is not None
        device, drawn = tensor.device, min(walk.size, self._most) if describes else 0
        draw_ends = _FIGURE_BYTES + 4 * drawn
        slots = walk.programs * triton_kernels.SLOTS.value + walk.units
        scratch = shuffle = torch.empty(slots, dtype=torch.int64, device=device)
        result = torch.empty(-(-(draw_ends + walk.units) // 8), dtype=torch.float64, device=device)
        if 0 < drawn < walk.size:
            shuffle = self._draws.shuffle(device, drawn, 0, self._transfer.stream_of(tensor))
        stamp, lowest = next(_stamps), -math.inf if floor is None else float(floor)
        with ExitStack() as stack:
            if IS_INTERPRETED:
                stack.enter_context(_interpreter)
                stack.enter_context(np.errstate(all="ignore"))
            elif tensor.is_cuda and device.index != torch.cuda.current_device():
                stack.enter_context(torch.cuda.device(device))
            triton_kernels.read_tiles[(walk.programs,)](
                *(tensor, scratch, stamp, lowest, *walk.arguments),
                *(describes, walk.vector, TILE.rows, TILE.columns),
                **_read_options(tensor.dtype, walk.vector),
            )
            triton_kernels.finish[(-(-max(1, drawn, walk.units) // _BLOCK),)](
                *(tensor, scratch, shuffle, result, stamp, walk.programs, walk.size, drawn, walk.units),
                *(*walk.memory_order, _BLOCK),
                **_OPTIONS,
            )
        pending = self._transfer.stage(result)
        values = Values(walk.size, Stretch(pending, _FIGURE_BYTES, draw_ends, np.float32), Stretch(pending, 1, 7))
        return values, Units(Stretch(pending, draw_ends, draw_ends + walk.units, np.uint8)), Stretch(pending, 0, 1)


_Found = tuple[Values, Units, Norm]


class FusedReader:
    """A `Reader` that gets a tensor's units, values and norm from one launch of the Triton kernel."""

    __slots__ = ("_fused", "_norm", "_tensor", "_values", "shape")

    def __init__(self, fused: Fused, tensor: Tensor) -> None:
        self._fused, self._tensor = fused, tensor.detach() if tensor.requires_grad else tensor
        self.shape: tuple[int, ...] = tensor.shape
        self._values: Values | None = None
        self._norm: Norm | None = None

    def units(self, axis: int, floor: float | None, with_values: bool, /) -> Units:
        values, units, self._norm = self._fused.read(self._tensor, with_values, axis % len(self.shape), floor)
        self._values = values if with_values else None
        return units

    def values(self) -> list[Drawn]:
        if self._values is None:
            self._values, _, self._norm = self._fused.read(self._tensor, True, None, None)
        return [self._values]

    def norm(self) -> list[Norm]:
        if self._norm is None:
            _, _, self._norm = self._fused.read(self._tensor, False, None, None)
        return [self._norm]


@cache
def _read_options(dtype: torch.dtype, vector: int) -> dict[str, int]:
    """So that no register spills, values that are wide, or that each need an address, get twice the threads."""
    warps, registers = (4, 168) if vector > 1 and dtype is not torch.float32 else (8, 255)
    # Given no limit, NVIDIA's assembler may spill a few registers to fit one more block on a multiprocessor.
    is_nvidia = not IS_INTERPRETED and triton.runtime.driver.active.get_current_target().backend == "cuda"
    return {**_OPTIONS, "num_warps": warps, **({"maxnreg": registers} if is_nvidia else {})}


def _walk(tensor: Tensor, axis: int | None) -> tiling.Walk | None:
    return tiling.plan(tensor.shape, tensor.stride(), axis, tensor.data_ptr() % 16 == 0, TILE)
