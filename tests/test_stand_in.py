"""The tests' own instruments: the stand-in behaves as CUDA does, and a wait of hooklog's is noticed."""

import time
import warnings
from contextlib import suppress

import pytest
import syncs
import torch
from fake_cuda import build
from support import mlp, run_on_cuda, run_python, sgd

import hooklog
from hooklog.core.reduce import transfer

WAITS = {
    "item": lambda tensor: tensor.sum().item(),
    "cpu": lambda tensor: tensor.cpu(),
    "print": repr,
    "mask": lambda tensor: tensor[tensor > 0],
    "to the device": lambda tensor: torch.tensor(1.0, device=tensor.device),
    "event": lambda _: torch.cuda.current_stream().record_event(torch.cuda.Event()).synchronize(),
    "stream": lambda _: torch.cuda.current_stream().synchronize(),
    "device": lambda _: torch.cuda.synchronize(),
    "polling": lambda _: time.sleep(0),
}


def as_hooklogs(function):
    """The same function, as if it stood in a file of hooklog's."""
    if not hasattr(function, "__code__"):
        return as_hooklogs(lambda tensor: function(tensor))
    code = function.__code__.replace(co_filename=transfer.__file__)
    return type(function)(code, function.__globals__, closure=function.__closure__)


@pytest.mark.parametrize("kind", WAITS)
def test_each_kind_of_wait_is_noticed_and_blamed_on_its_caller(cuda, waits, kind):
    data = torch.ones(3, device=cuda)
    WAITS[kind](data)
    assert not waits
    as_hooklogs(WAITS[kind])(data)
    assert waits and all(transfer.__file__ in line for line in waits)
    waits.clear()


@pytest.mark.parametrize("kind", [kind for kind in WAITS if kind != "polling"])
def test_a_real_gpus_way_of_noticing_finds_the_same(stand_in, kind):
    data, noted = torch.ones(3, device="cuda"), []
    with syncs.through_torchs_warnings(noted.append), warnings.catch_warnings(record=True) as caught:
        WAITS[kind](data)
    assert noted and not caught


def test_the_loops_own_waits_are_not_blamed_on_hooklogs_wrappers(cuda, waits, folder):
    """The scaler reads its flag inside a call that hooklog wraps, and the hook runs under hooklog's function mode."""
    model, scaler = mlp().to(cuda), torch.amp.GradScaler(cuda)
    model[0].register_forward_hook(lambda _, __, output: (output.sum().item(), output)[1])
    with hooklog.watch(model, folder, every=1, record=["activations", "attention"], strict=True):
        scaler.scale(model(torch.ones(8, 6, device=cuda)).sum()).backward()
        scaler.step(sgd(model))
    assert not waits and hooklog.read(folder).steps == [0]


def test_a_wait_inside_a_backward_hook_is_noticed(cuda, waits):
    """On CUDA such a hook runs on a thread of autograd's."""
    data = torch.ones(3, device=cuda, requires_grad=True)
    data.register_hook(as_hooklogs(lambda gradient: (gradient.cpu(), gradient)[1]))
    data.sum().backward()
    assert len(waits) == 1
    waits.clear()


def test_a_read_of_another_streams_work_is_a_race_until_it_is_waited_for(stand_in, waits):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        data = torch.ones(3, device="cuda")
    data.neg()
    assert waits == ["a race in neg"]
    waits.clear()
    torch.cuda.current_stream().wait_stream(side)
    data.neg()


def test_a_copy_to_pinned_memory_lands_only_with_its_event(stand_in):
    before = stand_in.pinned_bytes()
    pinned = torch.empty(3, pin_memory=True).copy_(torch.ones(3, device="cuda"), non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    with stand_in.lagging(polls=3):
        assert not event.query() and not event.query() and pinned.isnan().all()
        assert event.query() and pinned.tolist() == [1, 1, 1]
    assert stand_in.pinned_bytes() == before + 12
    del pinned
    assert stand_in.pinned_bytes() == before


def test_a_poll_ruins_a_capture_even_if_its_error_is_caught(stand_in):
    event = torch.cuda.current_stream().record_event()
    with pytest.raises(RuntimeError, match="during capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert torch.cuda.is_current_stream_capturing()
        with suppress(RuntimeError):
            event.query()


def test_devices_do_not_mix(two_gpus):
    for other in ("cpu", two_gpus[1]):
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2, device=two_gpus[0]) + torch.ones(2, device=other)


def test_the_device_has_random_numbers_of_its_own(cuda):
    host_state, device_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.randn(3, device=cuda).tolist()
    assert torch.equal(torch.get_rng_state(), host_state) and first != torch.randn(3).tolist()
    torch.cuda.set_rng_state(device_state)
    assert torch.randn(3, device=cuda).tolist() == first


@pytest.mark.slow
def test_a_script_has_the_device_and_its_forked_child_has_not(cuda):
    code = """
        import os, pytest, torch

        data = torch.ones(3, device="cuda")
        if not os.fork():
            with pytest.raises(RuntimeError, match="nitializ"):
                data.neg()
            os._exit(7)
        print(data.sum().item(), os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_on_cuda(code).stdout.split() == ["3.0", "7"]


@pytest.mark.slow
@pytest.mark.skipif(not build.IS_SUPPORTED, reason="the stand-in is never built for this torch")
@pytest.mark.parametrize("is_pinned", [True, False])
def test_a_failed_build_is_an_error_with_the_pinned_torch_and_else_a_skip(is_pinned):
    code = """
        import sys, devices, pytest

        devices.PINNED_TORCH = sys.argv[1]
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--device", "cuda", "-k", "do_not_mix", sys.argv[2]]))
    """
    result = run_python(
        code, build.TORCH_VERSION.partition("+")[0] if is_pinned else "0.1", __file__, check=False, CXX="false"
    )
    assert "does not build against torch" in (result.stderr if is_pinned else result.stdout)
    assert bool(result.returncode) == is_pinned and ("1 skipped" in result.stdout) != is_pinned
