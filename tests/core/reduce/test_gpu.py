"""Both paths on a real GPU, where any sync is an error. `make gpu-check` runs these, or rehearses them on the CPU."""

import copy
import math
import os
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import cases
import pytest
import torch
from probes import insides
from support import EVERYTHING, Logged, assert_same_figures, mlp, sgd

import hooklog

HAS_CUDA = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CUDA else "cpu"
BACKEND = os.environ.get("HOOKLOG_TEST_BACKEND", "inductor")


@pytest.fixture(autouse=True, params=["torch", "triton"])
def path(request, isolated, monkeypatch):
    if not (HAS_CUDA or request.config.getoption("--rehearse")):
        pytest.skip("needs a CUDA device")
    monkeypatch.setenv("HOOKLOG_KERNELS", request.param)
    return request.param


@contextmanager
def syncs_raise():
    """PyTorch's own check passes over an explicit `synchronize`, and over polling in a loop."""
    module = torch.get_device_module(DEVICE)
    with ExitStack() as stack:
        for owner in (module, module.Event, module.Stream, torch.accelerator):
            stack.enter_context(mock.patch.object(owner, "synchronize", refuse, create=True))
        stack.enter_context(mock.patch("hooklog.core.reduce.transfer._wait_for", refuse))
        if HAS_CUDA:
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def refuse(*_):
    raise RuntimeError("called a synchronizing operation")


def to_device(tensor):
    return tensor.to(DEVICE)


def test_each_kind_of_sync_is_caught():
    module, data = torch.get_device_module(DEVICE), torch.ones(3, device=DEVICE)
    waits = [lambda: module.Event().synchronize(), lambda: module.Stream().synchronize(), lambda: module.synchronize()]
    for wait in [*waits, *([data.cpu, data.sum().item] if HAS_CUDA else [])]:
        with syncs_raise(), pytest.raises(RuntimeError, match="synchroniz"):
            wait()


@pytest.mark.parametrize("scaled", [False, True])
def test_training_never_syncs(tmp_path, monkeypatch, scaled):
    original, batches = mlp(6, 300, 40, 3), torch.randn(4, 64, 6)
    for name, device in (("device", DEVICE), ("host", "cpu")):
        model, data = copy.deepcopy(original).to(device), batches.to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)
        scaler = torch.amp.GradScaler(device, enabled=scaled)
        options = {"every": 2, "record": EVERYTHING, "flight_recorder": 3, "strict": True}
        with hooklog.watch(model, tmp_path / name, **options), ExitStack() as stack:
            for step, batch in enumerate(data):
                if step == 1:  # the first step allocates, compiles and checks the kernel
                    stack.enter_context(syncs_raise())
                optimizer.zero_grad()
                scaler.scale(model(batch).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
        monkeypatch.setenv("HOOKLOG_KERNELS", "torch")
    assert_same_figures(Logged(tmp_path / "device"), Logged(tmp_path / "host"), rel=1e-3, abs=1e-4)


def test_attention_and_routing_never_sync(folder):
    model = torch.nn.Sequential(insides.Block(), insides.Block(insides.by_hand)).to(DEVICE)
    data = torch.randn(2, 60, 16, device=DEVICE)
    with hooklog.watch(model, folder, every=1, record=insides.BOTH, manual_step=True, strict=True) as watcher:
        for guard in (nullcontext, syncs_raise):
            with guard():
                model(data)
                watcher.step()
    first, logged = model[0], Logged(folder)
    insides.check(logged, "0.attn", insides.attention_figures(first.attn.logits(data)), step=1, rel=1e-3)
    assert sum(logged["router_load/1.moe"][1].bucket) == 240 and 1 in logged["attention_entropy/1.attn"]


def test_the_common_cases(folder, path):
    every_case = cases.all_cases()
    for case in every_case.values():
        case.base = to_device(case.base)
    with cases.recording(folder) as record:
        for case in every_case.values():
            record(case)
    with cases.recording(f"{folder}-again") as record, syncs_raise():
        for case in every_case.values():
            record(case)
    for written in (folder, f"{folder}-again"):
        cases.check(written, cases.all_cases(), may_estimate=cases.HARD if path == "torch" else ["float64"])


def test_more_than_2_to_the_31_values(folder):
    """A rehearsal has far fewer."""
    rows, columns = 2**21 + 3 if HAS_CUDA else 2**8 + 3, 1024
    if HAS_CUDA and torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GB of free GPU memory")
    tensor = torch.zeros(rows, columns, dtype=torch.bfloat16, device=DEVICE)
    tensor[:, 2:], tensor[-1, 0], tensor[-2, -1] = 1, 7, -2
    with cases.recording(folder) as record:
        record(cases.Case(tensor, layers=["relu"]))
    logged, size, ones = Logged(folder), rows * columns, rows * (columns - 2) - 1
    mean, squares = (ones + 7 - 2) / size, ones + 49 + 4
    assert logged["activations/relu"][0].num == size and logged["dead_units/relu"][0] == 1 / columns
    found = [logged[f"activation_{figure}/relu"][0] for figure in ("min", "max", "mean", "std")]
    assert found == pytest.approx([-2, 7, mean, math.sqrt(squares / size - mean**2)], rel=1e-3)
    assert logged["grad_output_norm/relu"][0] == pytest.approx(math.sqrt(squares), rel=1e-3)


def test_work_on_a_side_stream_is_waited_for(folder):
    module, model = torch.get_device_module(DEVICE), torch.nn.Identity()
    side, square = module.Stream(), torch.ones([4096 if HAS_CUDA else 128] * 2, device=DEVICE)
    with hooklog.watch(model, folder, manual_step=True, every=1, strict=True, diagnose=False) as watcher:
        for step in range(3):
            side.wait_stream(module.current_stream())
            with module.stream(side):
                model(square @ square + step)
            watcher.step()
    assert Logged(folder)["activation_max/model"] == {step: len(square) + step for step in range(3)}


def test_cuda_graphs_give_no_stale_numbers(folder):
    torch.compiler.reset()
    model = mlp().to(DEVICE)
    compiled, optimizer = torch.compile(model, backend=BACKEND, mode="reduce-overhead"), sgd(model, 0.0)
    expected = {}
    with hooklog.watch(model, folder, every=2, strict=True):
        for step in range(12):
            optimizer.zero_grad()
            output = compiled(torch.randn(8, 6, device=DEVICE) * (step + 1))
            expected[step] = output.max().item()
            output.sum().backward()
            optimizer.step()
    assert Logged(folder)["activation_max/4"] == pytest.approx({step: expected[step] for step in range(0, 12, 2)})
