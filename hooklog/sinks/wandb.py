"""Weights & Biases.

A run has one counter of rows, which belongs to the user: a row that hooklog ended would shift their later points, or
drop those that they log with `step=`. So a sample joins the row that is open, under a step key of its own, and the
next sample waits until the user has ended that row. What still waits when the run finishes gets rows of its own.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hooklog.schema.documents import Finding
from hooklog.sinks.histograms import Buckets, fit_all
from hooklog.sinks.sink import Entry
from hooklog.sinks.tracker import Host, Row, logger_of

_MAX_BINS = 512
_PATIENCE_SECONDS = 600
_RARE_ROWS = (
    "W&B takes one sample for each row that you log, and a sample has waited ten minutes for one. Log to W&B more "
    "often (`wandb.log({})` will do), or raise every. Waiting samples are sent when the run finishes."
)


def find_run(host: Host) -> "WandbRun | None":
    logger = logger_of(host, "WandbLogger")
    run = getattr(sys.modules.get("wandb"), "run", None) if logger is None else logger.experiment
    return None if run is None or getattr(run, "_is_finished", False) else WandbRun(run, host)


class WandbRun:
    waits_for_the_user = True

    def __init__(self, run: Any, host: Host) -> None:
        self.id, self.is_over = str(run.id), False
        self._run, self._host, self._wandb = run, host, sys.modules["wandb"]
        # W&B reads a dot in a step key as a path.
        self._step_key = f"hooklog/{host.config.tag_prefix.replace('.', '_')}step"
        self._defined: set[str] = set()
        self._joined_row: int | None = None
        self._is_finishing = threading.Event()
        if not run.disabled:
            # W&B has no public way to act before a run finishes, and at exit it skips these hooks.
            own = sys.modules[type(run).__module__]
            run._teardown_hooks.append(own.TeardownHook(self._finish, own.TeardownStage.EARLY))
            atexit.register(self._finish)

    def figures_of(self, entry: Entry) -> Mapping[str, Mapping[str, Any]]:
        if self._run.disabled or not (entry.is_sample or entry.is_capture):
            return {}
        figures: dict[str, Mapping[str, Any]] = dict(entry.scalars)
        config = self._host.config
        for stem, named in entry.histograms.items():
            fitted = zip(named, fit_all(list(named.values()), config.bins, config.tails == "fold"))
            figures[stem] = {name: _evenly(one, min(config.bins, _MAX_BINS)) for name, one in fitted if one is not None}
        return figures

    def send(self, take: Callable[[], Row | None]) -> None:
        # Writers that share a run have no counter to disturb.
        is_shared = self._run.settings.mode == "shared"
        if not is_shared:
            self._wait_for_a_new_row()
        if (row := take()) is None or self.is_over:
            return
        values = {
            tag.replace("*", "_"): self._wandb.Histogram(np_histogram=value) if isinstance(value, tuple) else value
            for tag, value in row.values.items()
        }
        # Key by key: a glob would take in the user's own keys, and could lose to Lightning's `*`.
        for key in values.keys() - self._defined:
            self._run.define_metric(key, step_metric=self._step_key, step_sync=False)
        self._defined.update(values)
        self._run.log({**values, self._step_key: row.step}, commit=is_shared)
        self._joined_row = None if is_shared else self._run.step

    def _wait_for_a_new_row(self) -> None:
        since = time.monotonic()
        while not self.is_over and self._joined_row == self._run.step:
            waited = time.monotonic() - since
            if waited > _PATIENCE_SECONDS:
                self._host.problems.warn("rare rows", _RARE_ROWS)
            if self._is_finishing.wait(min(0.005 + waited / 4, 1.0)):
                self._run.log({}, commit=True)
                return

    def report(self, tag: str, finding: Finding) -> None:
        self._run.summary[tag] = str(finding)

    def _finish(self) -> None:
        atexit.unregister(self._finish)
        self._is_finishing.set()
        try:
            self._host.finish_sending()
        finally:
            self.is_over = True


def _evenly(histogram: Buckets, bins: int) -> tuple[Any, Any]:
    """Counts and edges. W&B draws buckets as if they were of one width, and cannot draw one of none."""
    limits, counts = np.frombuffer(histogram.limits, "<f8"), np.frombuffer(histogram.counts, "<f8")
    low, high = histogram.low, histogram.high
    if high - low <= (least := 1e-9 * max(abs(low), abs(high))):
        return counts.sum(keepdims=True), np.array([low - (least or 1e-9), high + (least or 1e-9)])
    edges = np.linspace(low, high, bins + 1)
    up_to = np.interp(edges[1:], np.r_[low, limits], np.r_[0, counts.cumsum()])
    return np.diff(up_to, prepend=0), edges
