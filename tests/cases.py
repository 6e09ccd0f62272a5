"""One set of tensors, and what float64 says of each. Every way of reading a tensor is held to it."""

import math
from collections.abc import Callable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import Logged, check_statistics
from torch import nn

import hooklog

# Float32 sums of these fail, so on a device PyTorch's operations leave their statistics to the draw.
HARD = (
    "huge",
    "huge bfloat16",
    "tiny",
    "subnormal",
    "far offset",
    "nan",
    "mask",
    "nan first",
    "nan and dead",
    "float64",
)
AXES = {"relu": 1, "gelu": 1, "linear": -1, "conv": -3}


@dataclass
class Case:
    """`arrange` makes a view of `base` once that is on its device. The view is an output, and its gradient too."""

    base: torch.Tensor
    arrange: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
    layers: Sequence[str] = ("plain",)


def _values(normal):
    far = torch.full_like(normal, 2.0**24)
    far[1::2] += 2
    return {
        "plain": normal,
        "bfloat16": normal.bfloat16(),
        "float16": (normal * 1e4).half(),
        "float64": normal.double() * 1e200,
        "offset": normal * 0.002 + 0.97,
        "offset bfloat16": torch.where(normal > 2, 0.996, 1).bfloat16(),
        "far offset": far,
        "constant": torch.full_like(normal, 0.1),
        "zeros": torch.zeros_like(normal),
        "huge": normal * 7e37,
        "huge bfloat16": (normal * 7e37).bfloat16(),
        "tiny": normal * 1e-30,
        "subnormal": normal * 1e-39,
        "nan": normal.index_fill(0, torch.tensor([5, 50_000]), math.nan),
        "nan first": (normal + 1e6).index_fill(0, torch.arange(40_000), math.nan),
        "mask": normal.masked_fill(normal > 1, -math.inf),
        "all nan": torch.full_like(normal, math.nan).bfloat16(),
        "odd size": normal[:-7].bfloat16(),
        "small": normal[:37].half(),
        "0-d": normal[0],
    }


def _with_dead_units(normal, shape, axis, dtype):
    """Units 0 and 1 are zero. So are 2 to 5, but for one value each: the last is on for every kind of layer."""
    tensor = normal[: math.prod(shape)].view(shape).to(dtype, copy=True)
    units = tensor.movedim(axis, 0)
    units[:6] = 0
    last = (-1,) * (len(shape) - 1)
    units[2][last], units[3][last], units[4][last], units[5][(0,) * len(last)] = -0.005, -0.7, 0.001, 3
    return tensor


def layout_cases():
    normal = torch.randn(72_000, generator=torch.Generator().manual_seed(1))
    rows, images = ("relu", "gelu", "linear"), ("relu", "gelu", "conv")
    wide = _with_dead_units(normal, (70, 136), 1, torch.bfloat16)
    maps = _with_dead_units(normal, (3, 35, 9, 11), 1, torch.float32)
    poisoned = _with_dead_units(normal, (70, 136), 1, torch.float32)
    poisoned[-1, 0], poisoned[3, 1] = math.nan, -math.inf
    return {
        "rows": Case(wide, layers=rows),
        "ragged rows": Case(_with_dead_units(normal, (67, 131), 1, torch.float16), layers=rows),
        "tokens": Case(wide, lambda tensor: tensor.view(2, 35, 136), ["linear"]),
        "transposed": Case(wide.T.contiguous(), lambda tensor: tensor.T, rows),
        "split": Case(wide, lambda tensor: tensor[:, :128], ["linear"]),
        "misaligned": Case(wide, lambda tensor: tensor[:, 1:129], ["linear", "plain"]),
        "every other": Case(wide.repeat_interleave(2, 1), lambda tensor: tensor[:, ::2], ["linear", "plain"]),
        "expanded": Case(wide, lambda tensor: tensor[-1].expand(70, 136), ["linear", "plain"]),
        "one unit": Case(normal[:9000, None], layers=["relu"]),
        "images": Case(maps, layers=images),
        "many small images": Case(_with_dead_units(normal, (40, 56, 2, 2), 1, torch.bfloat16), layers=["conv"]),
        "channels last": Case(maps, lambda tensor: tensor.contiguous(memory_format=torch.channels_last), images),
        "cropped": Case(maps, lambda tensor: tensor[:, :, 1:, 1:], ["conv", "plain"]),
        "five axes apart": Case(normal[: 7**5].view([7] * 5), lambda tensor: tensor[1:, 1:, 1:, 1:, 1:]),
        "nan and dead": Case(poisoned, layers=["relu", "linear"]),
    }


def all_cases(with_float64=True):
    normal = torch.randn(72_000, generator=torch.Generator().manual_seed(0))
    cases = {name: Case(tensor) for name, tensor in _values(normal).items() if with_float64 or name != "float64"}
    return {**cases, **layout_cases()}


@contextmanager
def recording(folder, **options):
    """Gives a function that records a case as one step. The layers hand on what they are given."""
    layers = {"relu": nn.ReLU(), "gelu": nn.GELU(), "linear": nn.Linear(1, 1), "conv": nn.Conv2d(1, 1, 1)}
    model = nn.ModuleDict({"plain": nn.Identity(), **layers}).requires_grad_(False)
    for layer in model.values():
        layer.forward = lambda tensor: tensor

    def record(case, move=lambda tensor: tensor):
        tensor = case.arrange(move(case.base))
        for name in case.layers:
            model[name](tensor.detach().requires_grad_()).backward(tensor)
        watcher.step()

    with hooklog.watch(model, folder, manual_step=True, every=1, strict=True, diagnose=False, **options) as watcher:
        yield record


def check(folder, cases, may_estimate=(), rel=1e-3):
    logged = Logged(folder)
    for step, (name, case) in enumerate(cases.items()):
        for layer in case.layers:
            try:
                _check(logged, layer, step, case.arrange(case.base).double(), name in may_estimate, rel)
            except (AssertionError, KeyError) as error:
                raise AssertionError(f"{name}, through {layer}: {error!r}") from error


def _check(logged, layer, step, values, may_estimate, rel):
    finite = values[values.isfinite()]
    peak = finite.abs().max().item() if len(finite) else 0
    if may_estimate:
        std = (finite / peak).std().item() * peak
        assert logged[f"activation_std/{layer}"][step] == pytest.approx(std, rel=0.03, abs=0)
        mean = (finite / peak).mean().item() * peak
        assert logged[f"activation_mean/{layer}"][step] == pytest.approx(mean, rel=1e-6, abs=0.05 * std)
        assert logged[f"activation_nonfinite/{layer}"].get(step, 0) == values.numel() - len(finite)
        assert logged[f"activations/{layer}"][step].num == len(finite)
    else:
        check_statistics(logged, layer, values, step, rel)

    norm = (values / (peak or 1)).norm().item() * (peak or 1)
    assert logged[f"grad_output_norm/{layer}"][step] == pytest.approx(norm, rel=rel, abs=0, nan_ok=True)
    if len(finite):
        histogram = logged[f"activations/{layer}"][step]
        shares = np.sort(finite.numpy()).searchsorted(histogram.bucket_limit[:-1], side="right") / len(finite)
        assert np.cumsum(histogram.bucket)[:-1] / histogram.num == pytest.approx(shares, abs=0.03)
    if layer in AXES:
        units = values.movedim(AXES[layer], 0).flatten(1)
        floor = {"relu": -math.inf, "gelu": -0.01}.get(layer, 0)
        dead = ((units <= 0) & (units >= floor)).all(1).double().mean().item()
        assert logged[f"dead_units/{layer}"][step] == pytest.approx(dead)
