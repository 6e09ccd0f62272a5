"""Hold the Triton kernel to PyTorch's operations, on the device and for the dtype that it is about to serve.

This runs every variant, so none is compiled later. It waits for the device once, for a bounded time.
"""

import math

import numpy as np
import torch
from torch import Tensor

from hooklog.core.reduce import fused
from hooklog.core.reduce.draws import Draws
from hooklog.core.reduce.transfer import Transfer
from hooklog.stats.accumulators import UNITS, VALUES, norms_of
from hooklog.stats.readings import host

_DRAWN = 256


def check(device: torch.device, dtype: torch.dtype) -> None:
    """Raises if the kernel does not build, or does not agree."""
    if device.type == "cpu" and not fused.IS_INTERPRETED:
        raise RuntimeError("TRITON_INTERPRET was set after Triton had been imported")
    transfer, draws = Transfer(), Draws()
    kernel, trials = fused.Fused(transfer, draws, _DRAWN), []
    for tensor, axis in _cases(device, dtype):
        wide = tensor.double()
        places = draws.places(tensor.numel(), device, _DRAWN, 0, transfer.stream_of(tensor))
        expected = [transfer.stage(part) for part in _by_torch(wide, axis, places)]
        trials.append((expected, kernel.read(tensor, True, axis, None), kernel.read(tensor, False, axis, None)))
    transfer.send()
    transfer.land(wait=True)
    for (figures, draw, on), (values, units, norm), (_, units_alone, norm_alone) in trials:
        (found,) = VALUES.figures([values])
        own = [found.low, found.high, found.mean, found.std, found.nonfinite, *norms_of([norm, norm_alone])]
        if not np.allclose(own, host(figures), rtol=1e-9, atol=0, equal_nan=True):
            raise ArithmeticError(f"its figures for {dtype} are {own}, and PyTorch's are {host(figures).tolist()}")
        if not np.array_equal(found.draw, host(draw), equal_nan=True):
            raise ArithmeticError(f"it draws the wrong values of {dtype}")
        if not all(np.array_equal(flags, host(on) > 0) for flags in UNITS.figures([units, units_alone])):
            raise ArithmeticError(f"it finds the wrong dead units in {dtype}")


def _cases(device: torch.device, dtype: torch.dtype) -> list[tuple[Tensor, int]]:
    """Several tiles each way: aligned with units along the columns, and not aligned with units along the rows."""
    wave = torch.arange(2 * 150 * 264, dtype=torch.float32, device=device).sin().view(2, 150, 264)
    aligned, ragged = (wave + 0.5).to(dtype), (wave * 100).to(dtype)[:, :, 1:-2]
    aligned[:, :, 7::50].fill_(-1)
    ragged[:, 3::40].fill_(0)
    ragged[1, 3, -1].fill_(math.nan)
    ragged[0, 43, 0].fill_(-math.inf)
    return [(aligned, 2), (ragged, 1)]


def _by_torch(wide: Tensor, axis: int, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The figures, the draw, and which units are on."""
    finite = wide.isfinite()
    count = finite.sum()
    mean = wide.where(finite, 0).sum() / count
    std = ((wide - mean).where(finite, 0).square().sum() / count).sqrt()
    low, high = wide.where(finite, math.inf).amin(), wide.where(finite, -math.inf).amax()
    norm = wide.square().sum().sqrt()
    figures = torch.stack([low, high, mean, std, (wide.numel() - count).double(), norm, norm])
    on = (~(wide <= 0)).sum([other for other in range(wide.dim()) if other != axis])
    return figures, wide.reshape(-1).index_select(0, places), on.double()
