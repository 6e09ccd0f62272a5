"""Memory stays flat however long the run, however often a layer is called and however large its output."""

import gc
import sys

import pytest
import torch
from support import Logged, run_python, sgd, train
from torch import nn

import hooklog
from hooklog.core.model.selection import MAX_LAYERS

pytestmark = pytest.mark.slow


def live_blocks():
    """Python's own count. Every array and tensor that is kept holds at least one block."""
    gc.collect()
    return sys.getallocatedblocks()


def test_memory_is_flat_over_10_000_sampled_steps(folder):
    model = nn.Linear(6, 2)
    optimizer, blocks = sgd(model, 1e-4), []
    with hooklog.watch(model, folder, every=1, strict=True, flight_recorder=4) as watcher:
        for _ in range(10):
            for _ in range(100):
                train(model, 10, optimizer)
                watcher.flush()
            blocks.append(live_blocks())
    assert blocks[-1] - blocks[1] < 1000, blocks
    assert len(hooklog.read(folder).steps) == 10_000


@pytest.mark.parametrize("backwards", [False, True])
def test_memory_is_flat_over_10_000_calls_in_one_step(folder, backwards):
    model, blocks, loss = nn.Linear(6, 50), [], 0.0
    with hooklog.watch(model, folder, optimizer=(optimizer := sgd(model)), strict=True):
        for call in range(10_000):
            output = model(torch.randn(40, 6))
            if backwards:
                output.sum().backward()
                loss += output.sum().item()
            if call % 1000 == 999:
                blocks.append(live_blocks())
        optimizer.step()
    assert max(blocks) - blocks[0] < 3000, blocks
    assert Logged(folder)["activations/model"][0].num == 10_000 * 40 * 50
    assert not backwards or Logged(folder)["overview/loss"] == {0: pytest.approx(loss)}


SCRATCH = """
    import re, sys, torch, hooklog
    from pathlib import Path

    def peak_mb():
        return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    def extra(tensor):
        tensor.requires_grad_()
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_mb()
        torch.autograd.backward(Sink.apply(model(tensor.view_as(tensor))), inputs=[tensor])
        watcher.step()
        watcher.flush()
        return peak_mb() - before

    class Sink(torch.autograd.Function):
        # Hands its input back as the gradient, so that the pass itself allocates nothing.
        @staticmethod
        def forward(context, tensor):
            context.tensor = tensor.detach()
            return torch.zeros(())

        @staticmethod
        def backward(context, _):
            return context.tensor.view_as(context.tensor)

    model = torch.nn.ReLU()
    model.forward = lambda tensor: tensor
    record = ["activations", "gradients", "gradient_histograms"]
    watcher = hooklog.watch(model, sys.argv[1], manual_step=True, every=1, strict=True, record=record)
    extra(torch.rand(100, 100))
    big = torch.rand(4096, 8192)
    cases = (big, big.bfloat16(), big.T, big * 1e30, big.index_fill(1, torch.tensor([3]), torch.nan))
    print(*(extra(tensor.detach()) for tensor in cases))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_scratch_memory_for_128_mb_tensors(folder):
    extras = [float(word) for word in run_python(SCRATCH, folder).stdout.split()]
    assert len(extras) == 5 and max(extras) < 64, extras
    logged = Logged(folder)
    assert logged["activations/model"][1].num == 4096 * 8192 and len(logged["grad_output_norm/model"]) == 6


def test_too_many_layers_are_refused(folder):
    model = nn.Sequential(*(nn.Identity() for _ in range(MAX_LAYERS + 1)))
    with pytest.raises(hooklog.ConfigError, match=r"20,001 layers .* include"):
        hooklog.watch(model, folder)
    assert hooklog.watch(model, folder, include="19*").layers[0] == "19"
