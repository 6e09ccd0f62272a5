"""MLflow. Only its client is called, with the run's id: its plain functions would start a run on another thread."""

import os
import posixpath
import re
import sys
import threading
import zlib
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

from hooklog.schema.documents import Finding
from hooklog.sinks.sink import Entry
from hooklog.sinks.tracker import MAX_KEYS, Host, Row, TrackerRun, logger_of

_BATCH = 1000
_KEY_LENGTH = 250
_TAG_LENGTH = 5000
_NOT_IN_A_KEY = re.compile(r"[^/\w.\- ]" if os.name == "nt" else r"[^/\w.\- :]")


def find_run(host: Host, last: TrackerRun | None) -> TrackerRun | None:
    if (logger := logger_of(host, "MLFlowLogger")) is not None:
        if last is not None:
            return last
        client = logger.experiment
        return MlflowRun(logger.run_id, lambda: client)
    mlflow = sys.modules.get("mlflow")
    if mlflow is None or (run := mlflow.active_run()) is None:
        # Each thread has an active run of its own, so only the thread that had one can tell that it has ended.
        return last if isinstance(last, MlflowRun) and last.thread is not threading.current_thread() else None
    if last is not None and last.id == run.info.run_id:
        return last
    return MlflowRun(run.info.run_id, partial(mlflow.MlflowClient, mlflow.get_tracking_uri()))


class MlflowRun:
    """The `TrackerRun` of MLflow: scalars go to one run in batches, and findings become its tags."""

    waits_for_the_user = False

    def __init__(self, run_id: str, connect: Callable[[], Any]) -> None:
        self.id, self._connect, self.thread = run_id, connect, threading.current_thread()

    @cached_property
    def _client(self) -> Any:
        return self._connect()

    def figures_of(self, entry: Entry) -> Mapping[str, Mapping[str, Any]]:
        return entry.scalars

    def send(self, take: Callable[[], Row | None]) -> None:
        metric = sys.modules["mlflow.entities"].Metric
        batch: list[Any] = []
        while len(batch) < _BATCH and (row := take()) is not None:
            milliseconds = int(row.wall_time * 1000)
            batch += [metric(_key(tag), float(value), milliseconds, row.step) for tag, value in row.values.items()]
        for start in range(0, len(batch), _BATCH):
            self._client.log_batch(self.id, batch[start : start + _BATCH], synchronous=True)

    def report(self, tag: str, finding: Finding) -> None:
        self._client.set_tag(self.id, _key(tag), str(finding)[:_TAG_LENGTH], synchronous=True)


@lru_cache(maxsize=2 * MAX_KEYS)
def _key(tag: str) -> str:
    """One bad key would lose its whole batch. A tag that has to change ends in a checksum, so that no two meet."""
    key = _NOT_IN_A_KEY.sub("_", tag)
    if posixpath.normpath(key) != key:
        metric, _, name = key.partition("/")
        key = f"{metric}/{name.replace('/', '_')}"
    if key == tag and len(key) <= _KEY_LENGTH:
        return key
    return f"{key[: _KEY_LENGTH - 9]}-{zlib.crc32(tag.encode()):08x}"
