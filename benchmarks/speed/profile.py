"""Where a sampled step's extra time goes, by timers around hooklog's own parts. The timers add a little."""

import gc
import statistics
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from hooklog.core.capture.layer_log import LayerLog
from hooklog.core.capture.parameter_log import ParameterLog
from hooklog.core.guard import Guard
from hooklog.core.steps.stepper import Stepper
from hooklog.publish import publisher
from hooklog.sinks import events

from .tools import watched
from .workloads import WORKLOADS, Training

# Each part, and the part that its time is taken out of.
PARTS = {
    "measuring outputs and their gradients": (LayerLog, "_measure", "the rest of the hooks"),
    "parameters' norms": (ParameterLog, "backward_ended", "the rest of the hooks"),
    "the rest of the hooks": (Guard, "run", None),
    "ending the step": (Stepper, "update_ended", None),
    "background: reducing": (publisher, "reduce", "background: encoding and writing"),
    "background: histograms": (events, "fit_all", "background: encoding and writing"),
    "background: findings": (publisher.Publisher, "_diagnose", "background: encoding and writing"),
    "background: encoding and writing": (publisher.Publisher, "publish", None),
}
# They come too seldom for a median to see.
COLLECTIONS = "Python's full garbage collections, as a mean"


def timer(function, spent, part, enclosing):
    def timed(*arguments):
        started = time.perf_counter()
        result = function(*arguments)
        elapsed = time.perf_counter() - started
        spent[part] += elapsed
        spent[enclosing] -= elapsed
        return result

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
    training, spent, rows = Training(workload), Counter(), []
    with ExitStack() as stack:
        for part, (owner, name, enclosing) in PARTS.items():
            stack.enter_context(mock.patch.object(owner, name, timer(getattr(owner, name), spent, part, enclosing)))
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
