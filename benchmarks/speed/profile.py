"""Where a sampled step's extra time goes, by timers around hooklog's own parts. The timers add a little."""

import gc
import statistics
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from hooklog.core.capture.delivery import Delivery
from hooklog.core.capture.parameter_log import ParameterLog
from hooklog.core.guard import Guard
from hooklog.core.steps.stepper import Stepper
from hooklog.publish import publisher
from hooklog.sinks import events

from .tools import watched
from .workloads import WORKLOADS, Training

# A part's time leaves out that of the parts which it calls.
PARTS = {
    "measuring outputs and their gradients": (Delivery, "deliver"),
    "parameters' norms": (ParameterLog, "backward_ended"),
    "the rest of the hooks": (Guard, "run"),
    "ending the step": (Stepper, "update_ended"),
    "background: reducing": (publisher, "reduce"),
    "background: histograms": (events, "fit_all"),
    "background: findings": (publisher.Publisher, "_diagnose"),
    "background: encoding and writing": (publisher.Publisher, "publish"),
}
# Full collections come too seldom for a median to see.
COLLECTIONS = "Python's full garbage collections, as a mean"


class Running(threading.local):
    """The part that this thread is in."""

    part = None


def timer(function, spent, part, running):
    def timed(*arguments, **named):
        enclosing, running.part = running.part, part
        started = time.perf_counter()
        try:
            return function(*arguments, **named)
        finally:
            elapsed = time.perf_counter() - started
            running.part = enclosing
            spent[part] += elapsed
            spent[enclosing] -= elapsed

    return timed


@contextmanager
def timing_full_collections(spent):
    def note(phase, details):
        if details["generation"] == 2:
            spent[COLLECTIONS] += time.perf_counter() * (1 if phase == "stop" else -1)

    gc.callbacks.append(note)
    yield
    gc.callbacks.remove(note)


def medians(workload, seconds):
    training, spent, rows, running = Training(workload), Counter(), [], Running()
    with ExitStack() as stack:
        for part, (owner, name) in PARTS.items():
            stack.enter_context(mock.patch.object(owner, name, timer(getattr(owner, name), spent, part, running)))
        flush = stack.enter_context(
            watched(training.model, stack.enter_context(tempfile.TemporaryDirectory()), every=1)
        )
        stack.enter_context(timing_full_collections(spent))
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            spent.clear()
            training.step()
            flush()
            rows.append(spent.copy())
    parts = {part: statistics.median(row[part] for row in rows) for part in PARTS}
    return {**parts, COLLECTIONS: statistics.mean(row[COLLECTIONS] for row in rows)}


def profile(seconds):
    columns = {name: medians(workload, seconds) for name, workload in WORKLOADS.items()}
    print(f"\n### Profile of a sampled step on the CPU\n\n| ms | {' | '.join(columns)} |\n" + "| --- " * 5 + "|")
    for part in (*PARTS, COLLECTIONS):
        print(f"| {part} | {' | '.join(f'{column[part] * 1e3:.1f}' for column in columns.values())} |")
