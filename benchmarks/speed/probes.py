"""Costs that need a method of their own: unsampled steps, growth with size, `budget` and the GIL."""

import statistics
import tempfile
import time
from functools import partial
from unittest import mock

import torch

import hooklog
from hooklog.publish.publisher import Publisher

from .compare import extra_times, take_turns
from .tools import TOOLS
from .workloads import WORKLOADS, Training, stack


class Idle(torch.optim.Optimizer):
    """Its step does nothing, so that all of the difference is hooklog's."""

    def step(self):
        pass


def step_times(step, count):
    times = []
    for _ in range(count):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return times


def unsampled():
    print("\n### An unsampled step\n\n| layers | extra µs |\n| --- | --- |")
    for pairs in (1, 100, 1000):
        model = stack(pairs).model()
        optimizer, differences = Idle(model.parameters(), {}), []
        biases = [parameter for parameter in model.parameters() if parameter.dim() == 1]

        def step(bias=biases[0], optimizer=optimizer):
            """The least that has a loss to keep."""
            bias.grad = None
            bias.sum().backward()
            optimizer.step()

        for _ in range(60):
            plain = statistics.median(step_times(step, 200))
            with tempfile.TemporaryDirectory() as folder, hooklog.watch(model, folder, every=10**9, start=1):
                differences.append(statistics.median(step_times(step, 200)) - plain)
        print(f"| {2 * pairs:,} | {statistics.median(differences) * 1e6:.1f} |", flush=True)


def attention(seconds, rounds):
    tools = {name: TOOLS[name][0] for name in ("unwatched", "hooklog")}
    tools["with both"] = partial(tools["hooklog"], record=["activations", "gradients", "attention", "routing"])
    times, _ = take_turns({name: (WORKLOADS["transformer"], tool) for name, tool in tools.items()}, seconds, rounds)
    usual = extra_times(times)["hooklog"]
    added = extra_times({**times, "unwatched": times["hooklog"]})["with both"]
    usual, added = (f"{extra * 1e3:.1f} ± {doubt * 1e3:.1f} ms" for extra, doubt in (usual, added))
    print(f"\n### Attention and routing\n\nThey add {added} to the transformer's extra {usual}.", flush=True)


def growth(seconds):
    """All sizes take turns together, or the machine's drift would pass for growth."""
    workloads = {key: stack(*key) for key in ((100, 32), (1000, 32), (100, 320), (100, 3200))}
    tools = ("unwatched", "hooklog")
    runs = {f"{tool} {key}": (workload, TOOLS[tool][0]) for key, workload in workloads.items() for tool in tools}
    times, sizes = take_turns(runs, seconds, 20)
    print("\n### Growth with size\n\n| workload | extra ms | MB in a sample | kB on disk for a layer |")
    print("| --- " * 4 + "|")
    for key, workload in workloads.items():
        extra, _ = extra_times({tool: times[f"{tool} {key}"] for tool in tools})["hooklog"]
        size = sizes[f"hooklog {key}"] / (2 * key[0])
        held = bytes_in_a_sample(workload)
        print(f"| {workload.title} | {extra * 1e3:.0f} | {held / 1e6:.1f} | {size / 1e3:.2f} |", flush=True)


def bytes_in_a_sample(workload):
    """What a step hands to the background thread."""
    training = Training(workload)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Publisher, "publish") as publish,
        hooklog.watch(training.model, folder),
    ):
        training.step()
    return publish.call_args.args[0].size_in_bytes()


def budget(seconds, share=0.02):
    """Background work slows the steps after a sample, so each sample is charged with a window of them."""
    training = Training(stack())
    count = int(seconds / statistics.median(step_times(training.step, 20)))
    with tempfile.TemporaryDirectory() as folder:
        with hooklog.watch(training.model, folder, every=1, budget=share):
            times = step_times(training.step, count)
        sampled = hooklog.read(folder).steps
    extras, slowest = [], []
    for step in sampled:
        window = times[max(0, step - 1) : step + 5]
        usual = statistics.median(times[max(0, step - 11) : max(0, step - 1)] + times[step + 5 : step + 15])
        extras.append(sum(window) - usual * len(window))
        slowest.append(max(times[step + 1 : step + 5], default=usual) / usual)
    print(f"\n### every=1, budget={share} on {training.workload.title}\n")
    print(
        f"{len(sampled)} of {count} steps were sampled, at {sum(extras) / (sum(times) - sum(extras)):.2%} extra time."
    )
    print(
        f"While a sample is written, the slowest step takes {statistics.median(slowest):.2f} times the usual (median)."
    )
