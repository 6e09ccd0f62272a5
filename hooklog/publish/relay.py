"""The way to a tracker, with a thread of its own, so that a slow service never holds up the event files."""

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
_FINDERS: dict[str, Callable[[Host], TrackerRun | None]] = {"wandb": wandb.find_run, "mlflow": mlflow.find_run}
_STILL_WRITTEN = "The event files are still written."


class Relay:
    def __init__(
        self, name: str, config: Config, problems: Problems, loggers: Sequence[Any], flush: Callable[[], None]
    ) -> None:
        """`flush` is a method that returns when every finished step has come to `write`."""
        self._name, self._problems, self._prefix = name, problems, config.tag_prefix
        self._host, self._flush = Host(config, problems, loggers, self._finish_sending), weakref.WeakMethod(flush)
        self._run: TrackerRun | None = None
        self._waiting: deque[Row] = deque()
        # No count is changed by two threads.
        self._added = self._dropped = self._taken = 0
        stalled = f"{name} took nothing for {STALL_SECONDS:.0f} s, so flush or close gave up on it. {_STILL_WRITTEN}"
        self._worker = Worker(problems, stalled)

    def __str__(self) -> str:
        return self._name

    def look_for_run(self) -> None:
        """On the training thread, to which MLflow's active run belongs. The run may start after `watch`."""
        if self._run is None or self._run.is_over:
            with self._problems.guard(f"looking for a run of {self}"):
                self._run = _FINDERS[self._name](self._host)

    def write(self, delivery: Delivery) -> None:
        if (run := self._run) is None:
            self._problems.warn(
                ("no run", self._name),
                f"trackers has {self}, but no run of it is active, and hooklog starts none. Start one before "
                "training, or give the Trainer that logger. Samples are sent from then on.",
            )
            return
        for finding in delivery.findings:
            report = partial(
                self._try, run.report, tags.finding_tag(finding.kind, finding.layer, self._prefix), finding
            )
            report() if run.waits_for_the_user else self._worker.submit(report)
        for entry in delivery.entries:
            values, left_out = within_limit(run.id, run.figures_of(entry))
            if left_out:
                self._problems.warn(
                    ("keys", self._name),
                    f"a run of {self} gets at most {MAX_KEYS:,} keys, which leaves no room for {listed(left_out)}. "
                    f"Narrow include or record to choose what it gets. {_STILL_WRITTEN}",
                )
            if values:
                self._queue(run, Row(entry.step, entry.wall_time, values))

    def _queue(self, run: TrackerRun, row: Row) -> None:
        self._waiting.append(row)
        self._added += len(row.values)
        if self._added - self._dropped - self._taken <= MAX_WAITING_VALUES:
            self._worker.submit(partial(self._send_next, run))
            return
        self._problems.warn(
            ("behind", self._name),
            f"over {MAX_WAITING_VALUES:,} values are waiting for {self}, so it misses the oldest. Raise every"
            f"{', or log to it more often' if run.waits_for_the_user else ''}. {_STILL_WRITTEN}",
        )
        # The new row takes over the task of one that is dropped.
        while self._added - self._dropped - self._taken > MAX_WAITING_VALUES and (oldest := self._pop()):
            self._dropped += len(oldest.values)

    def _send_next(self, run: TrackerRun) -> None:
        if self._waiting:
            self._try(run.send, self._take)

    def _take(self) -> Row | None:
        row = self._pop()
        self._taken += 0 if row is None else len(row.values)
        return row

    def _pop(self) -> Row | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def _try(self, call: Callable[..., None], *arguments: Any) -> None:
        try:
            call(*arguments)
        except Exception as error:
            self._problems.fail(f"sending to {self}", error, _STILL_WRITTEN)

    def wait(self) -> None:
        if self._run is not None and not self._run.waits_for_the_user:
            self._worker.drain()

    def _finish_sending(self) -> None:
        if (flush := self._flush()) is not None:
            flush()
        self._worker.drain()

    def close(self) -> None:
        """What waits is still sent."""
        self._worker.stop()
