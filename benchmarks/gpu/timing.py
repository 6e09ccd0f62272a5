"""Time GPT-2 in one mode, and print a line of JSON for each tool as soon as it is known.

usage: python -m benchmarks.gpu.timing MODE BATCH BACKEND
"""

import json
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

import hooklog

from ..speed.compare import DEFAULT_EVERY
from ..speed.tools import by_hand, read_once
from ..speed.workloads import Training, Workload, gpt2, tokens
from .machine import fake_cuda

MODES = {"eager": None, "compiled": {}, "reduce-overhead": {"mode": "reduce-overhead"}}
PATHS = {"hooklog, torch path": "torch", "hooklog, Triton kernel": "triton"}
HAS_CUDA = torch.cuda.is_available()
HAS_GPU = HAS_CUDA and not fake_cuda.is_installed()
DEVICE = torch.device("cuda" if HAS_CUDA else "cpu")
# CUDA graphs warm up, record and only then replay.
WARM_UP = 3 if HAS_GPU else 1
# Each figure takes at least two turns, and more for this long.
SECONDS = 2.5 if HAS_GPU else 0
# The steps from one sample to the next. A rehearsal's times mean nothing, so it takes few.
STRETCH = DEFAULT_EVERY if HAS_GPU else 3


def workload(batch, compiled=None):
    sizes = {} if HAS_GPU else {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 67}
    inputs = tokens(50257, batch, 1024) if HAS_GPU else tokens(67, batch, 8)
    return Workload("GPT-2", partial(gpt2, **sizes), inputs, bfloat16=True, compiled=compiled)


def timed(step, count=1):
    """With no sync between the steps, as in training."""
    torch.get_device_module(DEVICE).synchronize()
    started = time.perf_counter()
    for _ in range(count):
        step()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - started


def turns(take):
    deadline, times = time.monotonic() + SECONDS, [take()]
    while len(times) < 2 or time.monotonic() < deadline:
        times.append(take())
    return times


def syncs_and_peak(step):
    """Of two steps, of which hooklog samples one."""
    if HAS_CUDA:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*synchronizing")
        step()
        step()
    if not HAS_CUDA:
        return None, None
    torch.cuda.set_sync_debug_mode("default")
    # What CUDA graphs hold shows only as reserved.
    peak = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return sum("called a synchronizing" in str(found.message) for found in caught), peak


@contextmanager
def watching(training, path, **options):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, HOOKLOG_KERNELS=path),
        hooklog.watch(training.model, folder, strict=True, **options) as watcher,
    ):
        yield watcher
        watcher.flush()
        run = hooklog.read(folder)
        assert list(run.histograms("activations/lm_head")) == run.steps != [], "a sample lacks its figures"


class Baseline:
    """The unwatched figures of a model, and the rows that compare with them."""

    def __init__(self, mode, training):
        self.mode = mode
        timed(training.step, WARM_UP + 1)
        self.seconds = statistics.median(turns(partial(timed, training.step, 2))) / 2
        self.syncs, self.peak = syncs_and_peak(training.step)

    def report(self, tool, seconds, syncs=None, peak=None, defaults=None, doubt=None):
        added = None if syncs is None else syncs - self.syncs
        figures = {"seconds": seconds, "ratio": seconds / self.seconds, "syncs": added, "peak": peak}
        print(
            json.dumps({"mode": self.mode, "tool": tool, **figures, "defaults": defaults, "doubt": doubt}), flush=True
        )


def time_hooklog(tool, training, baseline):
    def pair():
        watcher.flush()
        return timed(training.step, 2)

    def stretch():
        return timed(training.step, STRETCH)

    with watching(training, PATHS[tool], every=2) as watcher:
        timed(training.step, 2 * WARM_UP)
        # Hooks go on as the step before a sampled one ends, so the pair is charged for all but one plain step.
        seconds = statistics.median(turns(pair)) - baseline.seconds
        syncs, peak = syncs_and_peak(training.step)
    # Unwatched stretches come before and after, so that a GPU that is warming up does not pass for a cost.
    plain = [stretch()]
    with watching(training, PATHS[tool], every=STRETCH):
        timed(training.step, 2)
        watched = turns(stretch)
    plain.append(stretch())
    share = statistics.mean(watched) / statistics.mean(plain) - 1
    doubt = max(max(times) / min(times) - 1 for times in (watched, plain)) / 2
    baseline.report(tool, seconds, syncs, peak, share, doubt)


def time_hooks(batch, baseline):
    """Their hooks stay on, so each has a model of its own."""
    training = Training(workload(batch), DEVICE)
    with read_once(training.model, None) as finish:

        def step():
            training.step()
            finish()

        timed(step, WARM_UP)
        baseline.report("one-read limit", statistics.median(turns(partial(timed, step, 2))) / 2, *syncs_and_peak(step))

    # On the whole batch, one step would take minutes.
    training = Training(workload(1), DEVICE)
    baseline = Baseline(baseline.mode, training)
    with tempfile.TemporaryDirectory() as folder, by_hand(training.model, folder) as finish:
        baseline.report("add_histogram hooks, one step on one sequence", timed(step))


def main(mode, batch, backend):
    logging.getLogger("hooklog").setLevel(logging.ERROR)
    # A kernel that fails its check must not be timed as the torch path under its name.
    warnings.filterwarnings("error", ".*Triton kernel is not used", hooklog.HookLogWarning)
    compiled = None if MODES[mode] is None else {**MODES[mode], "backend": backend}
    training = Training(workload(int(batch), compiled), DEVICE)
    baseline = Baseline(mode, training)
    baseline.report("unwatched", baseline.seconds, peak=baseline.peak)
    for tool in PATHS:
        time_hooklog(tool, training, baseline)
    if compiled is None:
        del training
        time_hooks(int(batch), baseline)


if __name__ == "__main__":
    main(*sys.argv[1:])
