"""The hand-over from the training thread to the background one."""

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from hooklog import tags
from hooklog.config import Config, Thresholds
from hooklog.core import internals, topology
from hooklog.figures.records import Snapshot
from hooklog.figures.reduction import reduce
from hooklog.findings.flight import FlightLog
from hooklog.problems import Problems
from hooklog.publish.exchange import Exchange
from hooklog.publish.publisher import Publisher
from hooklog.publish.sink import Sink
from hooklog.publish.worker import Worker

# The n-th watcher of a kind on one rank talks to the n-th on the others.
_watchers_made: Counter[str] = Counter()


class Outlet:
    def __init__(
        self,
        config: Config,
        destination: Any,
        problems: Problems,
        model_name: str,
        on_incident: Callable[[], None],
    ) -> None:
        self._problems, self._on_incident = problems, on_incident
        rank, _ = topology.rank_and_world()
        sink = None if rank else Sink(destination, problems)
        self.log_dir = None if sink is None else sink.folder.location
        self.holds_earlier_steps = sink is not None and sink.folder.mentions(
            tags.tag(tags.TEXT, tags.FORMAT, config.tag_prefix)
        )
        self._worker = worker = Worker(problems)
        self.publisher = Publisher(config, sink, problems, lambda: worker.is_awaited)
        self._flight = FlightLog(config.flight_recorder, config.thresholds or Thresholds())
        self._kind = f"{config.tag_prefix}/{model_name}"
        self._has_joined = False
        self._last_dropped = 0
        self._dropped_unsent = 0
        with problems.guard("joining the other ranks"):
            self._join_ranks()

    def _join_ranks(self) -> None:
        """Also tried at each sample, since `watch` may come before the process group."""
        if self._has_joined or not topology.is_distributed():
            return
        self._has_joined = True
        rank, self.publisher.world = topology.rank_and_world()
        if rank and self.log_dir is not None:
            self.log_dir = None
            self.publisher.give_up_sink()
        _watchers_made[self._kind] += 1
        key = f"hooklog/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{self._kind}/{_watchers_made[self._kind]}"
        if internals.default_store is not None:
            self.publisher.exchange = Exchange(
                internals.default_store(), key, rank, self.publisher.world, self._problems
            )

    @property
    def backlog_bytes(self) -> int:
        return self._worker.backlog_bytes

    @property
    def seconds(self) -> float:
        return self._worker.seconds

    def submit(self, snapshot: Snapshot) -> None:
        self._join_ranks()
        if not snapshot.is_flight:
            self._send_dropped()
            self._worker.submit(partial(self.publisher.publish, snapshot), snapshot.size_in_bytes())
        elif (incident := self._flight.add(reduce(snapshot, None))) is not None:
            self._worker.submit(partial(self.publisher.publish_incident, incident))
            self._on_incident()

    def count_dropped(self, step: int) -> None:
        self._dropped_unsent += 1
        self._last_dropped = step

    @property
    def dropped(self) -> int:
        return self.publisher.dropped + self._dropped_unsent

    def _send_dropped(self) -> None:
        """Through the queue, so that each sample carries the count as it stood at its own step."""
        if self._dropped_unsent:
            count, self._dropped_unsent = self._dropped_unsent, 0
            self._worker.submit(partial(self.publisher.count_dropped, count))

    def flush(self) -> None:
        self._send_dropped()
        self._worker.submit(partial(self.publisher.settle, self._last_dropped))
        self._worker.drain()

    def close(self) -> None:
        self._send_dropped()
        self._worker.submit(partial(self.publisher.settle, self._last_dropped))
        self._worker.submit(self.publisher.close)
        self._worker.drain()
        self._worker.stop()
        self._worker.join(1.0)

    def wait(self) -> None:
        """After `close`, for a close that could not wait because it ran on a background thread."""
        self._worker.join(15.0)
