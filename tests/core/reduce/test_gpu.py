"""Both ways of reading a tensor on a GPU, held to float64 and to the CPU."""

import copy
import json
import math
import os
import threading

import cases
import fake_cuda
import pytest
import torch
from probes import insides
from support import EVERYTHING, TESTS, Logged, assert_same_figures, mlp, run_on_cuda, sgd, warns_once

import hooklog

IS_REAL = torch.cuda.is_available() and not fake_cuda.is_installed()
# On the stand-in, Inductor's code for CUDA needs a process of its own.
BACKEND = os.environ.get("HOOKLOG_TEST_BACKEND", "inductor") if IS_REAL else "aot_eager"


def network():
    model = mlp(6, 300, 40, 3)
    model[0].bias.data[:30] = -50
    return model


def fit(model, batches, scaler=None):
    """`batches` is (steps, micro-batches, rows, features). Nothing here waits for the device."""
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.01, fused=True),
        scaler or torch.amp.GradScaler(enabled=False),
    )
    for micro_batches in batches:
        optimizer.zero_grad()
        for batch in micro_batches:
            scaler.scale(model(batch).square().mean() / len(micro_batches)).backward()
        scaler.step(optimizer)
        scaler.update()


def check_against_the_cpu(tmp_path, monkeypatch, batches, scaled=False, same_draws=True, **options):
    original = network()
    for device in ("cuda", "cpu"):
        model = copy.deepcopy(original).to(device)
        with hooklog.watch(model, tmp_path / device, strict=True, **options):
            fit(model, batches.to(device), torch.amp.GradScaler(device, enabled=scaled))
        monkeypatch.setenv("HOOKLOG_KERNELS", "torch")
    logged = Logged(tmp_path / "cuda")
    assert_same_figures(logged, Logged(tmp_path / "cpu"), rel=1e-3, abs=1e-4, same_draws=same_draws)
    assert logged["dead_units/1"][0] == logged["dead_units/0"][0] >= 0.1


@pytest.mark.parametrize("scaled", [False, True])
def test_training_gives_the_cpus_figures(kernels, tmp_path, monkeypatch, scaled):
    options = {"every": 2, "record": EVERYTHING, "flight_recorder": 3}
    check_against_the_cpu(tmp_path, monkeypatch, torch.randn(3, 1 + scaled, 64, 6), scaled, **options)


def test_hundreds_of_micro_batches_in_a_step(cuda, tmp_path, monkeypatch):
    check_against_the_cpu(tmp_path, monkeypatch, torch.randn(1, 300, 2, 6), same_draws=False)


def test_attention_and_routing(kernels, folder):
    model = torch.nn.Sequential(insides.Block(), insides.Block(insides.by_hand)).cuda()
    data = torch.randn(2, 60, 16).cuda()
    with hooklog.watch(model, folder, every=1, record=insides.BOTH, manual_step=True, strict=True) as watcher:
        model(data)
        watcher.step()
    first, logged = model[0], Logged(folder)
    insides.check(logged, "0.attn", insides.attention_figures(first.attn.logits(data)), rel=1e-3)
    assert sum(logged["router_load/1.moe"][0].bucket) == 240 and 0 in logged["attention_entropy/1.attn"]


def test_the_common_cases(kernels, folder):
    with cases.recording(folder) as record:
        for case in cases.all_cases().values():
            record(case, torch.Tensor.cuda)
    cases.check(folder, cases.all_cases(), may_estimate=cases.HARD if kernels == "torch" else ["float64"])


def test_more_than_2_to_the_31_values(kernels, folder):
    """On the stand-in there are far fewer."""
    rows, columns = 2**21 + 3 if IS_REAL else 2**8 + 3, 1024
    if IS_REAL and torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GB of free GPU memory")
    tensor = torch.zeros(rows, columns, dtype=torch.bfloat16, device="cuda")
    tensor[:, 2:], tensor[-1, 0], tensor[-2, -1] = 1, 7, -2
    with cases.recording(folder) as record:
        record(cases.Case(tensor, layers=["relu"]))
    logged, size, ones = Logged(folder), rows * columns, rows * (columns - 2) - 1
    mean, squares = (ones + 7 - 2) / size, ones + 49 + 4
    assert logged["activations/relu"][0].num == size and logged["dead_units/relu"][0] == 1 / columns
    found = [logged[f"activation_{figure}/relu"][0] for figure in ("min", "max", "mean", "std")]
    assert found == pytest.approx([-2, 7, mean, math.sqrt(squares / size - mean**2)], rel=1e-3)
    assert logged["grad_output_norm/relu"][0] == pytest.approx(math.sqrt(squares), rel=1e-3)


def test_work_on_a_side_stream_is_waited_for(kernels, folder):
    model, side = torch.nn.Identity(), torch.cuda.Stream()
    square = torch.ones([4096 if IS_REAL else 128] * 2, device="cuda")
    with hooklog.watch(model, folder, manual_step=True, every=1, strict=True, diagnose=False) as watcher:
        for step in range(3):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                model(square @ square + step)
            watcher.step()
    assert Logged(folder)["activation_max/model"] == {step: len(square) + step for step in range(3)}


def test_a_model_that_spans_two_gpus(two_gpus, kernels, tmp_path, monkeypatch):
    whole, batches = network(), torch.randn(2, 1, 64, 6)
    split = copy.deepcopy(whole).to(two_gpus[0])
    split[2:].to(two_gpus[1])
    split[2].register_forward_pre_hook(lambda _, inputs: inputs[0].to(two_gpus[1]))
    for name, model, data in (("split", split, batches.to(two_gpus[0])), ("whole", whole, batches)):
        with hooklog.watch(model, tmp_path / name, every=1, strict=True):
            fit(model, data)
        monkeypatch.setenv("HOOKLOG_KERNELS", "torch")
    assert_same_figures(Logged(tmp_path / "split"), Logged(tmp_path / "whole"), rel=1e-3, abs=1e-4)


@pytest.mark.slow
def test_cuda_graphs_give_no_stale_numbers(kernels, folder):
    torch.compiler.reset()
    model = mlp().cuda()
    compiled, optimizer = torch.compile(model, backend=BACKEND, mode="reduce-overhead"), sgd(model, 0.0)
    steps, expected = 12 if IS_REAL else 4, {}
    with hooklog.watch(model, folder, every=2, strict=True):
        for step in range(steps):
            optimizer.zero_grad()
            output = compiled(torch.randn(8, 6, device="cuda") * (step + 1))
            expected[step] = output.max().item()
            output.sum().backward()
            optimizer.step()
    assert Logged(folder)["activation_max/4"] == pytest.approx({step: expected[step] for step in range(0, steps, 2)})


@pytest.mark.slow
def test_recording_lies_outside_inductors_cuda_graphs(stand_in, folder):
    steps = json.loads(run_on_cuda(TESTS / "scripts" / "inductor_partitions.py", folder).stdout.splitlines()[-1])
    logged = Logged(folder)
    assert logged["activation_max/4"] == {step: steps[step]["max"] for step in (0, 2)}
    assert logged["grad_output_norm/4"] == pytest.approx({step: steps[step]["norm"] for step in (0, 2)})
    # A step that is not sampled has one graph each way.
    assert steps[1]["captures"] == steps[3]["captures"] == 2 < steps[2]["captures"]


def test_the_flight_recorder_names_the_step_of_a_nan(cuda, folder):
    model, batches = network().cuda(), torch.randn(20, 1, 64, 6).cuda()
    with hooklog.watch(model, folder, flight_recorder=4, strict=True) as watcher:
        fit(model, batches[:7])
        model[2].bias.data[:1].fill_(math.nan)
        fit(model, batches[7:])
    assert [(found.kind, found.layer, found.step) for found in watcher.findings] == [("nonfinite", "2", 7)]


def test_only_the_loops_threads_use_the_device(stand_in, folder):
    model, threads = network().cuda(), set()
    with (
        stand_in.listening("operation", lambda _: threads.add(threading.current_thread().name)),
        hooklog.watch(model, folder, every=1, record=EVERYTHING, flight_recorder=2, strict=True),
    ):
        fit(model, torch.randn(4, 1, 64, 6).cuda())
    assert "MainThread" in threads and not any(name.startswith("hooklog") for name in threads)


@pytest.mark.timeout(60)
def test_training_goes_on_while_the_device_delivers_nothing(stand_in, folder, monkeypatch):
    """A loop that polled until a copy had landed would never end."""
    monkeypatch.setattr("hooklog.core.reduce.transfer.WAIT_SECONDS", math.inf)
    model, batches = network().cuda(), torch.randn(6, 1, 64, 6).cuda()
    with hooklog.watch(model, folder, every=2, strict=True), stand_in.lagging(stand_in.NEVER):
        fit(model, batches)
    assert Logged(folder).steps() == [0, 2, 4] and list(Logged(folder)["overview/loss"]) == list(range(6))


def test_close_gives_up_on_a_device_that_hangs(stand_in, folder, monkeypatch):
    monkeypatch.setattr("hooklog.core.reduce.transfer.WAIT_SECONDS", 0.2)
    model, batches = network().cuda(), torch.randn(4, 1, 64, 6).cuda()
    with stand_in.lagging(stand_in.NEVER), warns_once("has not delivered"), hooklog.watch(model, folder, every=1):
        fit(model, batches[:2])
        torch.cuda.synchronize()  # the last that the device gets done
        fit(model, batches[2:])
    assert Logged(folder).steps() == [0, 1]
