"""The way to a tracker, with a thread of its own, so that a slow service never holds up the event files."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hooklog.config import Config
from hooklog.problems import Problems, listed
from hooklog.publish.worker import STALL_SECONDS, Worker
from hooklog.schema import tags
from hooklog.sinks import mlflow, wandb
from hooklog.sinks.sink import Delivery
from hooklog.sinks.tracker import MAX_KEYS, Host, Row, TrackerRun, within_limit

MAX_WAITING_VALUES = 200_000
_RUNS_KEPT = 256
_FINDERS = {"wandb": wandb.find_run, "mlflow": mlflow.find_run}
_STILL_WRITTEN = "The event files are still written."


class Relay:
    """The sink for one tracker: it finds the user's run, and sends to that from a thread of its own."""

    def __init__(
        self, name: str, config: Config, problems: Problems, loggers: Sequence[Any], flush: Callable[[], None]
    ) -> None:
        """`flush` is a method that returns when every finished step has come to `write`."""
        self._name, self._problems, self._prefix = name, problems, config.tag_prefix
        self._host, self._flush = Host(config, problems, loggers, self._finish_sending), weakref.WeakMethod(flush)
        self._runs: list[tuple[float, TrackerRun | None]] = [(0.0, None)]
        """The latest runs, each with the time after which steps belong to it. The list is replaced, never changed."""
        self._looked_at = 0.0
        self._waiting: deque[tuple[TrackerRun, Row]] = deque()
        self._values_waiting, self._lock = 0, threading.Lock()
        stalled = f"{name} took nothing for {STALL_SECONDS:.0f} s, so flush or close gave up on it. {_STILL_WRITTEN}"
        self._worker = Worker(problems, stalled)

    def __str__(self) -> str:
        return self._name

    def look_for_run(self) -> None:
        """On the training thread, to which MLflow's active run belongs, as each step ends."""
        last = self._runs[-1][1]
        try:
            run = _FINDERS[self._name](self._host, last)
        except Exception as error:
            self._problems.fail_now(f"looking for a run of {self}", error)
            return
        if run is not last:
            # The first run may start after `watch`, and gets all that still waits.
            since = self._looked_at if last is not None or len(self._runs) > 1 else 0.0
            self._runs = [*self._runs[1 - _RUNS_KEPT :], (since, run)]
        self._looked_at = time.time()

    def _run_at(self, wall_time: float) -> TrackerRun | None:
        """Figures come here later than their step, when another run may have begun."""
        run = next((run for since, run in reversed(self._runs) if wall_time > since), None)
        if run is None:
            self._problems.warn(
                ("no run", self._name),
                f"trackers has {self}, but no run of it is active, and hooklog starts none. Start one before "
                "training, or give the Trainer that logger. Samples are sent from then on.",
            )
        return run

    def write(self, delivery: Delivery) -> None:
        for finding in delivery.findings:
            its_entry = next((entry for entry in delivery.entries if entry.step >= finding.step), None)
            if (run := self._run_at(time.time() if its_entry is None else its_entry.wall_time)) is not None:
                tag = tags.finding_tag(finding.kind, finding.layer, self._prefix)
                report = partial(self._try, run.report, tag, finding)
                report() if run.waits_for_the_user else self._worker.submit(report)
        tasks = 0
        for entry in delivery.entries:
            if (run := self._run_at(entry.wall_time)) is None:
                continue
            values, left_out = within_limit(run.id, run.figures_of(entry))
            if left_out:
                self._problems.warn(
                    ("keys", self._name),
                    f"a run of {self} gets at most {MAX_KEYS:,} keys, which leaves no room for {listed(left_out)}. "
                    f"Narrow include or record to choose what it gets. {_STILL_WRITTEN}",
                )
            if values:
                tasks += self._queue(run, Row(entry.step, entry.wall_time, values))
        # Only now, so that a delivery's rows go in one request.
        for _ in range(tasks):
            self._worker.submit(self._send_next)

    def _queue(self, run: TrackerRun, row: Row) -> bool:
        """False if the row takes the place, and the task, of one that is dropped."""
        with self._lock:
            self._waiting.append((run, row))
            self._values_waiting += len(row.values)
            if self._values_waiting <= MAX_WAITING_VALUES:
                return True
            while self._values_waiting > MAX_WAITING_VALUES:
                self._values_waiting -= len(self._waiting.popleft()[1].values)
        self._problems.warn(
            ("behind", self._name),
            f"over {MAX_WAITING_VALUES:,} values are waiting for {self}, so it misses the oldest. Raise every"
            f"{', or log to it more often' if run.waits_for_the_user else ''}. {_STILL_WRITTEN}",
        )
        return False

    def _send_next(self) -> None:
        with self._lock:
            run = self._waiting[0][0] if self._waiting else None
        if run is not None:
            self._try(run.send, partial(self._take, run))

    def _take(self, run: TrackerRun) -> Row | None:
        with self._lock:
            if not self._waiting or self._waiting[0][0] is not run:
                return None
            row = self._waiting.popleft()[1]
            self._values_waiting -= len(row.values)
            return row

    def _try(self, call: Callable[..., None], *arguments: Any) -> None:
        try:
            call(*arguments)
        except Exception as error:
            self._problems.fail(f"sending to {self}", error, _STILL_WRITTEN)

    def wait(self) -> None:
        if any(run is not None and not run.waits_for_the_user for _, run in self._runs):
            self._worker.drain()

    @property
    def is_working(self) -> bool:
        return self._worker.is_alive

    def _finish_sending(self) -> None:
        if (flush := self._flush()) is not None:
            flush()
        self._worker.drain()

    def close(self) -> None:
        """What waits is still sent."""
        self._worker.stop()
