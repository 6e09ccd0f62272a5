"""The hand-over from the training thread to the background one. Everything crosses through one queue."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hooklog.config import Config, Thresholds
from hooklog.core import internals
from hooklog.core.model import topology
from hooklog.findings.flight import FlightLog
from hooklog.problems import Problems
from hooklog.publish.exchange import Exchange
from hooklog.publish.publisher import Publisher, Totals
from hooklog.publish.relay import Relay
from hooklog.publish.worker import Worker
from hooklog.schema.documents import Finding
from hooklog.sinks.listeners import ListenerSink
from hooklog.sinks.sink import Sink
from hooklog.sinks.tensorboard import TensorBoardSink
from hooklog.stats.records import Snapshot
from hooklog.stats.reduction import reduce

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
        loggers: Sequence[Any],
        flush: Callable[[], None],
    ) -> None:
        self._config, self._problems, self._on_incident = config, problems, on_incident
        record = None if topology.rank_and_world()[0] else TensorBoardSink(destination, config, problems)
        self._folder = None if record is None else record.folder
        self.holds_earlier_steps = record is not None and record.holds_earlier_steps
        self.unannounced: deque[Finding] = deque()
        self._worker = worker = Worker(problems)
        self.samples = ListenerSink()
        self._relays = [Relay(name, config, problems, loggers, flush) for name in config.trackers if record is not None]
        sinks: list[Sink] = [] if record is None else [record, self.samples, *self._relays]
        self._publisher = Publisher(config, sinks, problems, lambda: worker.is_awaited, self.unannounced.append)
        self._flight = self._new_flight_log()
        self._last_steps: dict[bool, int] = {}
        """Of samples, and of the flight recorder."""
        self._kind = f"{config.tag_prefix}/{model_name}"
        self._has_joined = False
        self._last_dropped = self._dropped_unsent = 0
        with problems.guard("joining the other ranks"):
            self._join_ranks()
        self._look_for_runs()

    @property
    def log_dir(self) -> str | None:
        return None if self._folder is None else self._folder.location

    @property
    def totals(self) -> Totals:
        totals = self._publisher.totals
        return totals._replace(dropped=totals.dropped + self._dropped_unsent)

    @property
    def backlog_bytes(self) -> int:
        return self._worker.backlog_bytes

    @property
    def seconds(self) -> float:
        return self._worker.seconds

    def continues(self, earlier: "Outlet") -> bool:
        """Whether this one adds to the same curves. Only rank 0 knows its folder, and all ranks must agree."""
        if self._config.tag_prefix != earlier._config.tag_prefix:
            return False
        if self._folder is None or earlier._folder is None or topology.rank_and_world()[1] > 1:
            return True
        return self._folder.identity == earlier._folder.identity

    def _new_flight_log(self) -> FlightLog:
        return FlightLog(self._config.flight_recorder, self._config.thresholds or Thresholds())

    def load(self, totals: Totals, step: int | None) -> None:
        """Go on from a checkpoint: at `step`, or wherever the Trainer says."""
        self._worker.submit(partial(self._publisher.load, totals))
        if step is not None:
            self._restart(step, keeps_findings=True)
        self._worker.drain()

    def configure(self, config: Config) -> None:
        if (self._config.include, self._config.exclude) != (config.include, config.exclude):
            self._flight = self._new_flight_log()
        self._config = config
        self._worker.submit(partial(self._publisher.configure, config))

    def _restart(self, step: int, keeps_findings: bool = False) -> None:
        """Training goes on from `step`, which may lie before steps that have been submitted."""
        self._flight, self._last_steps = self._new_flight_log(), {}
        self._last_dropped = min(self._last_dropped, step)
        self._worker.submit(partial(self._publisher.restart, step, keeps_findings))

    def _join_ranks(self) -> None:
        """Also tried at each sample, since `watch` may come before the process group."""
        if self._has_joined or not topology.is_distributed():
            return
        self._has_joined = True
        rank, world = topology.rank_and_world()
        self._folder = None if rank else self._folder
        _watchers_made[self._kind] += 1
        key, exchange = f"hooklog/{self._kind}/{_watchers_made[self._kind]}", None
        try:
            if internals.default_store is not None:
                exchange = Exchange(internals.default_store(), key, rank, world, self._problems)
        finally:
            self._worker.submit(partial(self._publisher.join, rank, world, exchange))

    def _look_for_runs(self) -> None:
        for relay in self._relays if self._folder is not None else ():
            relay.look_for_run()

    def submit(self, snapshot: Snapshot) -> None:
        self._join_ranks()
        self._look_for_runs()
        if not (snapshot.facts.label or snapshot.facts.is_bare):
            step = snapshot.facts.step
            if step < self._last_steps.get(snapshot.is_flight, step):
                self._restart(step)  # the user's own counter has gone back
            self._last_steps[snapshot.is_flight] = step
        if not snapshot.is_flight:
            self._send_dropped()
            self._worker.submit(partial(self._publisher.publish, snapshot), snapshot.size_in_bytes())
        elif (incident := self._flight.add(reduce(snapshot, None))) is not None:
            self._worker.submit(partial(self._publisher.publish_incident, incident))
            self._on_incident()

    def count_dropped(self, step: int) -> None:
        self._dropped_unsent += 1
        self._last_dropped = step

    def _send_dropped(self) -> None:
        """Through the queue, so that each sample carries the count as it stood at its own step."""
        if self._dropped_unsent:
            count, self._dropped_unsent = self._dropped_unsent, 0
            self._worker.submit(partial(self._publisher.count_dropped, count))

    def _settle(self) -> None:
        self._send_dropped()
        self._worker.submit(partial(self._publisher.settle, self._last_dropped))

    def flush(self) -> None:
        self._settle()
        self.wait()

    def close(self, waits: bool) -> None:
        self._settle()
        self._worker.submit(self._publisher.close)
        if waits:
            self.wait()
        self._worker.stop()
        self._worker.join(1.0 if waits else 0.25)

    def wait(self) -> None:
        self._worker.drain()
        for relay in self._relays:
            relay.wait()
