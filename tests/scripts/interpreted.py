"""Watch through the Triton kernel under its interpreter, which must be chosen before Triton is imported.

Each scenario writes to a folder of its name. The last line printed is JSON.
"""

import json
import math
import os
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import cases
import torch
from support import EVERYTHING, mlp, sgd, train
from torch import nn
from triton.runtime.interpreter import InterpreterBuilder

import hooklog
from hooklog.core.reduce import choice, fused, triton_kernels

LAUNCHES = Counter()
for kernel in ("read_tiles", "finish"):
    getattr(triton_kernels, kernel).add_pre_run_hook(lambda *_, kernel=kernel, **__: LAUNCHES.update([kernel]))


def warm_up(folder):
    with cases.recording(folder) as record:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            record(cases.Case(torch.ones(1, dtype=dtype)))


def common_cases(folder):
    launches = {}
    with cases.recording(folder) as record:
        for name, case in cases.all_cases().items():
            LAUNCHES.clear()
            record(case)
            launches[name] = LAUNCHES.total() / (2 * len(case.layers))
    return launches


def gpu_tiles(folder):
    """A GPU's tiles, with so few programs that each takes several, and joined in several blocks."""
    tile, record = fused.GPU_TILE._replace(programs=6), ["activations", "gradients", "gradient_histograms"]
    with mock.patch.multiple(fused, TILE=tile), cases.recording(folder, record=record, histogram_values=None) as record:
        for case in cases.layout_cases().values():
            record(case)


def many_programs(folder):
    with (
        mock.patch.multiple(fused, TILE=fused.GPU_TILE, _BLOCK=16),
        cases.recording(folder, histogram_values=32) as run,
    ):
        run(cases.Case(torch.arange(80_000.0)))


def far_apart(folder):
    """Offsets past 2^32. The memory between the rows is never touched, so it takes no room."""
    tensor = torch.empty(2**32 + 64, dtype=torch.bfloat16).as_strided((5, 64), (2**30, 1))
    tensor.copy_(torch.arange(5.0)[:, None])
    with cases.recording(folder) as record:
        record(cases.Case(tensor, layers=["relu"]))


def traffic(folder):
    """How often the kernel loads each value of an output and its gradient, and what PyTorch is asked to do."""
    tensor, loaded, load = torch.randn(300, 400).bfloat16(), [], InterpreterBuilder.create_masked_load

    def counting(self, pointers, mask, *others):
        offsets = pointers.data[mask.data] - tensor.data_ptr()
        loaded.append(int((offsets < tensor.nbytes).sum()))
        return load(self, pointers, mask, *others)

    def operations(**options):
        with cases.recording(folder, **options) as record, torch.profiler.profile(record_shapes=True) as profile:
            record(cases.Case(tensor, layers=["linear"]))
        return Counter(event.name for event in profile.events() if [300, 400] in event.input_shapes)

    with mock.patch.object(InterpreterBuilder, "create_masked_load", counting):
        added = operations() - operations(enabled=False)
    return {"loaded": sum(loaded), "operations": sorted(added)}


def training(folder):
    for path in ("triton", "torch"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 12, 3), nn.ReLU(True), nn.Flatten(2), mlp(100, 160, 8, activation=nn.GELU))
        model[0].bias.data[:3] = -60
        optimizer = sgd(model)
        options = {"every": 1, "record": EVERYTHING, "flight_recorder": 2, "diagnose": False, "strict": True}
        with mock.patch.dict(os.environ, HOOKLOG_KERNELS=path), hooklog.watch(model, f"{folder}/{path}", **options):
            for micro_batches in (1, 2):
                for _ in range(micro_batches):
                    with torch.autocast("cpu", torch.bfloat16):
                        model(torch.randn(8, 3, 12, 12)).sum().backward()
                optimizer.step()
        torch.save(model.state_dict(), f"{folder}/{path}.pt")


def nan_in_a_layer(folder):
    model = mlp()
    model[2].bias.data[0] = math.nan
    with hooklog.watch(model, folder, strict=True) as watcher:
        train(model, 1)
    return [[finding.kind, finding.layer] for finding in watcher.findings]


@contextmanager
def broken(fault):
    def refuse(*_, **__):
        raise RuntimeError("ptxas failed")

    def misread(self, pointers, mask, *others, load=InterpreterBuilder.create_masked_load):
        loaded = load(self, pointers, mask, *others)
        if loaded.data.ndim == 2:
            loaded.data[-1, -1] = 0
        return loaded

    with {
        "no build": mock.patch.object(triton_kernels.read_tiles, "run", refuse),
        "wrong": mock.patch.object(InterpreterBuilder, "create_masked_load", misread),
    }[fault]:
        yield


def faults(folder):
    messages = {}
    for fault in ("no build", "wrong"):
        with (
            mock.patch.multiple(choice, _passed=set(), _failed=set()),
            broken(fault),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            with cases.recording(f"{folder}/{fault}") as record:
                for case in cases.layout_cases().values():
                    record(case)
        messages[fault] = [str(found.message) for found in caught if found.category is hooklog.HookLogWarning]
    return messages


if __name__ == "__main__":
    warnings.simplefilter("error", hooklog.HookLogWarning)
    scenarios = (warm_up, common_cases, gpu_tiles, many_programs, far_apart, traffic, training, nan_in_a_layer, faults)
    print(json.dumps({run.__name__: run(f"{sys.argv[1]}/{run.__name__}") for run in scenarios}))
