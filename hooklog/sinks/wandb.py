"""Weights & Biases.

A run has one counter of rows, which belongs to the user: a row that hooklog ended would shift their later points, or
drop those that they log with `step=`. So a sample joins the row that is open, under a step key of its own, and the
next sample waits until the user has ended that row. What still waits when the run finishes gets rows of its own.
"""

import atexit
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hooklog.schema.documents import Finding
from hooklog.sinks.histograms import Buckets, fit_all
from hooklog.sinks.sink import Entry
from hooklog.sinks.tracker import Host, Row, TrackerRun, logger_of

_MAX_BINS = 512
# W&B skips a row of over 10 MB, and with it the user's own values, which need room too.
MAX_ROW_BYTES = 8_000_000
_NUMBER_BYTES = 26  # the longest float in JSON, and a separator
_KEY_BYTES = 40  # around a key's own text
_PATIENCE_SECONDS = 600
_RARE_ROWS = (
    "W&B takes one sample for each row that you log, and a sample has waited ten minutes for one. Log to W&B more "
    "often (`wandb.log({})` will do), or raise every. Waiting samples are sent when the run finishes."
)


@dataclass
class _OpenRow:
    """What all of a run's watchers have put in the row that the user has yet to end."""

    number: int | None = None
    size: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_finishing: threading.Event = field(default_factory=threading.Event)
    """Shared, since one watcher may be waiting for a row while it holds the lock that another needs to finish."""


_open_rows: weakref.WeakValueDictionary[int, _OpenRow] = weakref.WeakValueDictionary()
"""By the identity of a run's object: a resumed run has the same id, and is not finishing."""


def find_run(host: Host, last: TrackerRun | None) -> TrackerRun | None:
    if isinstance(last, WandbRun) and not last.is_over:
        return last
    logger = logger_of(host, "WandbLogger")
    run = getattr(sys.modules.get("wandb"), "run", None) if logger is None else logger.experiment
    return None if run is None or getattr(run, "_is_finished", False) else WandbRun(run, host)


class WandbRun:
    """The `TrackerRun` of W&B: each sample joins a row of the user's, and findings go to the run's summary."""

    waits_for_the_user = True

    def __init__(self, run: Any, host: Host) -> None:
        self.id, self.is_over = str(run.id), False
        self._run, self._host, self._wandb = run, host, sys.modules["wandb"]
        # W&B reads a dot in a step key as a path.
        self._step_key = f"hooklog/{host.config.tag_prefix.replace('.', '_')}step"
        self._defined: set[str] = set()
        self._joined_row: int | None = None
        self._open_row = _open_rows.setdefault(id(run), _OpenRow())
        self._is_finishing = self._open_row.is_finishing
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
            self._wait_until_past(self._joined_row)
        if (row := take()) is None:
            return
        figures = _within_a_row(row.values)
        if is_shared:
            self._log(figures, row.step, commit=True)
            return
        size, open_row = _size(figures), self._open_row
        with open_row.lock:
            if open_row.size + size > MAX_ROW_BYTES:
                self._wait_until_past(open_row.number)
            self._log(figures, row.step, commit=False)
            self._joined_row = number = None if self.is_over else self._run.step
            open_row.number, open_row.size = number, size + (open_row.size if open_row.number == number else 0)

    def _log(self, figures: Mapping[str, Any], step: int, commit: bool) -> None:
        if self.is_over:
            return
        values = {
            tag.replace("*", "_"): self._wandb.Histogram(np_histogram=value) if isinstance(value, tuple) else value
            for tag, value in figures.items()
        }
        # Key by key: a glob would take in the user's own keys, and could lose to Lightning's `*`.
        for key in values.keys() - self._defined:
            self._run.define_metric(key, step_metric=self._step_key, step_sync=False)
        self._defined.update(values)
        self._run.log({**values, self._step_key: step}, commit=commit)

    def _wait_until_past(self, row: int | None) -> None:
        since = time.monotonic()
        while not self.is_over and row == self._run.step:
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
    return _regrouped(counts, np.r_[low, limits], bins)


def _regrouped(counts: Any, edges: Any, bins: int) -> tuple[Any, Any]:
    even = np.linspace(edges[0], edges[-1], bins + 1)
    return np.diff(np.interp(even[1:], edges, np.r_[0, counts.cumsum()]), prepend=0), even


def _size(figures: Mapping[str, Any]) -> int:
    """The most bytes that the figures take in a row. A histogram has three keys: its type, counts and edges."""
    size = 0
    for tag, value in figures.items():
        keys, numbers = (3, 2 * len(value[1])) if isinstance(value, tuple) else (1, 1)
        size += keys * (len(tag.encode()) + _KEY_BYTES) + numbers * _NUMBER_BYTES
    return size


def _within_a_row(figures: dict[str, Any]) -> dict[str, Any]:
    """Too large a sample keeps all its histograms, in fewer buckets."""
    histograms = {tag: value for tag, value in figures.items() if isinstance(value, tuple)}
    if not histograms or (excess := _size(figures) - MAX_ROW_BYTES) <= 0:
        return figures
    buckets = sum(len(counts) for counts, _ in histograms.values()) - math.ceil(excess / (2 * _NUMBER_BYTES))
    bins = max(1, buckets // len(histograms))
    return figures | {
        tag: _regrouped(counts, edges, bins) for tag, (counts, edges) in histograms.items() if len(counts) > bins
    }
