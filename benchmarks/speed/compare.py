"""Tools take turns, step by step, so that the machine's drift falls on all alike."""

import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from .tools import BY_HAND, PEERS, TOOLS
from .workloads import Training

WARM_UP = 4
DEFAULT_EVERY = 50
clock = time.perf_counter


def take_turns(runs, seconds, least_rounds):
    """`runs` names pairs of workload and tool. For each: step times, and bytes on disk for a step."""
    times = {name: [] for name in runs}
    with tempfile.TemporaryDirectory() as root:
        with ExitStack() as stack:
            trainings, finish = {}, {}
            for name, (workload, tool) in runs.items():
                trainings[name] = Training(workload)
                finish[name] = stack.enter_context(tool(trainings[name].model, f"{root}/{name}"))
            order, shuffler, rounds, deadline = list(runs), random.Random(0), 0, None
            while rounds < WARM_UP + least_rounds or time.monotonic() < deadline or rounds % 2:
                shuffler.shuffle(order)
                for name in order:
                    started = clock()
                    trainings[name].step()
                    finish[name]()
                    times[name].append(clock() - started)
                rounds += 1
                deadline = time.monotonic() + seconds if rounds <= WARM_UP else deadline
        sizes = {name: sum(file.stat().st_size for file in Path(root, name).rglob("*")) / rounds for name in runs}
    return {name: own[WARM_UP:] for name, own in times.items()}, sizes


def extra_times(times):
    """For one sampled step: the median of paired differences, and half the width of its 95% interval."""
    extra = {}
    for name, own in times.items():
        differences = [mine - plain for mine, plain in zip(own, times["unwatched"])]
        if name.endswith("every other step"):
            differences = [first + second for first, second in zip(differences[::2], differences[1::2])]
        differences.sort()
        # How many of n values lie below the true median is binomial, with a deviation of √n / 2.
        outside = max(0, round(len(differences) / 2 - 0.98 * len(differences) ** 0.5) - 1)
        extra[name] = statistics.median(differences), (differences[-1 - outside] - differences[outside]) / 2
    return extra


def compare(workload, seconds, peers, rounds=None):
    """The slow tools take their turns apart, or the others would have few rounds."""
    groups = [(TOOLS, seconds, rounds or workload.least_rounds)]
    groups.append(({"unwatched": TOOLS["unwatched"], **BY_HAND, **(PEERS if peers else {})}, seconds / 8, 4))
    rows, steps = {}, []
    for tools, group_seconds, least_rounds in groups:
        runs = {name: (workload, tool) for name, (tool, _) in tools.items()}
        times, sizes = take_turns(runs, group_seconds, least_rounds)
        steps.append(statistics.median(times["unwatched"]))
        for name, (extra, doubt) in extra_times(times).items():
            rows.setdefault(name, (extra, doubt, steps[-1], len(times[name]), sizes[name]))

    print(f"\n### {workload.title}: {steps[0] * 1e3:.1f} ms a step\n")
    print("| tool | extra ms | step ÷ unwatched | below add_histogram | rounds | kB a step | records |")
    print("| --- " * 7 + "|")
    by_hand = rows.get("hooks + add_histogram", [0])[0]
    for name, (extra, doubt, step, rounds, size) in rows.items():
        below = f"{by_hand / extra:.1f}×" if name.startswith("hooklog") and by_hand and extra > 0 else ""
        cells = (
            f"{extra * 1e3:.1f} ± {doubt * 1e3:.1f} | {1 + extra / step:.3f} | {below} | {rounds} | {size / 1e3:.1f}"
        )
        print(f"| {name} | {cells} | {(TOOLS | BY_HAND | PEERS)[name][1]} |")
    share = rows["hooklog, every other step"][0] / (DEFAULT_EVERY * steps[0])
    print(f"\nAt every={DEFAULT_EVERY}, samples take {share:.2%} of training time.", flush=True)
