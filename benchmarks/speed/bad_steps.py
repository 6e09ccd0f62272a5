"""What `keep_bad_steps` and `stop_on_bad_step` add to a good step: python -m benchmarks.speed.bad_steps

One model is watched under each setting in turn, for a few steps at a time, since the options wrap every module call
in the process. A step's time varies by more than they cost. So beside the difference between whole steps, this gives
the difference in the time spent inside hooklog, which is steadier.
"""

import argparse
import logging
import random
import statistics
import tempfile
import time
from unittest import mock

import torch

import hooklog
from hooklog.core import guard
from hooklog.core.capture import module_calls

from .compare import extra_times
from .workloads import WORKLOADS, Training

OPTIONS = ("keep_bad_steps", "stop_on_bad_step")
WARM_UP, TIMED = 2, 3
clock = time.thread_time


class Inside:
    """Adds up the time in hooklog's entrances, of which one may be inside another."""

    seconds, is_entered = 0.0, False

    def timing(self, owner, name):
        stock = getattr(owner, name)

        def timed(*arguments):
            if self.is_entered:
                return stock(*arguments)
            self.is_entered, started = True, clock()
            try:
                return stock(*arguments)
            finally:
                self.is_entered, self.seconds = False, self.seconds + clock() - started

        return mock.patch.object(owner, name, timed)


def turn(training, options, inside):
    """The median step's time, and the part of it inside hooklog. No step is sampled."""
    times = []
    with tempfile.TemporaryDirectory() as folder, hooklog.watch(training.model, folder, start=10**9, **options):
        for _ in range(WARM_UP + TIMED):
            inside.seconds, started = 0.0, clock()
            training.step()
            times.append((clock() - started, inside.seconds))
    return [statistics.median(column) for column in zip(*times[WARM_UP:])]


def measure(workload, turns, inside):
    training, shuffler = Training(workload), random.Random(0)
    times = {name: [] for name in ("neither", *OPTIONS)}
    for _ in range(turns):
        for name in shuffler.sample(list(times), len(times)):
            times[name].append(turn(training, {"strict": True} | ({name: True} if name in OPTIONS else {}), inside))
    whole = {name: [step for step, _ in own] for name, own in times.items()}
    within = {name: statistics.median(part for _, part in own) for name, own in times.items()}
    step, extra = statistics.median(whole["neither"]), extra_times({"unwatched": whole["neither"], **whole})
    for name in OPTIONS:
        own, (more, doubt) = within[name] - within["neither"], extra[name]
        cells = f"{own * 1e3:.1f} ms, {own / step:.2%} | {more / step:+.1%} ± {doubt / step:.1%}"
        print(f"| {workload.title} | {step * 1e3:.0f} | `{name}` | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["resnet", "transformer"], help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=20)
    arguments = parser.parse_args()
    logging.getLogger("hooklog").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    print("| model | ms a step | option | more inside hooklog | whole step |\n| --- | --- | --- | --- | --- |")
    inside = Inside()
    with inside.timing(guard.Guard, "run"), inside.timing(module_calls, "_begin"), inside.timing(module_calls, "_end"):
        for name in arguments.workloads:
            measure(WORKLOADS[name], arguments.turns, inside)
