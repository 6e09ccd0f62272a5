"""The hand-over from the training thread to the background one. Everything crosses through one queue."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hooklog.config import Config, Thresholds
from hooklog.core import internals
from hooklog.core.model import topology
from hooklog.findings.flight import FlightLog
from hooklog.findings.loss_events import LossEvent
from hooklog.problems import Problems
from hooklog.publish.exchange import Exchange
from hooklog.publish.publisher import Publisher, Totals
from hooklog.publish.relay import Relay
from hooklog.publish.worker import Worker
from hooklog.schema.bad_steps import BadStep
from hooklog.schema.documents import Finding
from hooklog.sinks.folders import Folder
from hooklog.sinks.listeners import ListenerSink
from hooklog.sinks.sink import Sink
from hooklog.sinks.tensorboard import UNDECIDED, TensorBoardSink
from hooklog.stats.records import Snapshot
from hooklog.stats.reduction import reduce

# The n-th watcher of a kind on one rank talks to the n-th on the others.
_watchers_made: Counter[str] = Counter()


class Outbox:
    """One watcher's queue to its background thread. The training thread submits snapshots, and flushes or closes it."""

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
        self._problems, self._model_name, self._on_incident, self._flush = problems, model_name, on_incident, flush
        self.is_launched = destination is UNDECIDED
        """`hooklog run` made it. Until that calls `open`, it writes nothing and joins no other rank."""
        self._is_open = self._has_joined = False
        record = None if self.is_launched else self._record_in(destination, config)
        self.unannounced: deque[Finding] = deque()
        self.samples = ListenerSink()
        self._worker = Worker(problems)
        self._training_thread = threading.current_thread()
        self._last_steps: dict[bool, int] = {}
        """The step last submitted, of samples and of the flight recorder."""
        self._last_dropped = self._dropped_unsent = 0
        self._partial_step: int | None = None
        self._held: int | None = None
        self._exchange: Exchange | None = None
        self._connect(config, record, loggers)
        if not self.is_launched:
            self._begin()

    def open(self, config: Config, destination: Any, loggers: Sequence[Any], partial_step: int | None) -> None:
        """`partial_step` was under way before the session was, so that only some of its losses can be seen."""
        self._partial_step = partial_step
        self._connect(config, self._record_in(destination, config), loggers)
        self._begin()

    def _record_in(self, destination: Any, config: Config) -> TensorBoardSink | None:
        return None if topology.rank_and_world()[0] else TensorBoardSink(destination, config, self._problems)

    def _connect(self, config: Config, record: TensorBoardSink | None, loggers: Sequence[Any]) -> None:
        self.config, problems = config, self._problems
        self._folder = None if record is None else record.folder
        self.holds_earlier_steps = record is not None and record.holds_earlier_steps
        trackers = () if record is None else config.trackers
        self.relays = [Relay(name, config, problems, loggers, self._flush) for name in trackers]
        sinks: list[Sink] = [] if record is None else [record, self.samples, *self.relays]
        self._publisher = Publisher(config, sinks, problems, self._worker, self.unannounced.append)
        self._flight = self._new_flight_log()

    def _begin(self) -> None:
        self._is_open = True
        with self._problems.guard("joining the other ranks"):
            self._join_ranks()
        self.look_for_runs()

    @property
    def log_dir(self) -> str | None:
        return None if self._folder is None else self._folder.location

    @property
    def folder(self) -> Folder | None:
        """None on other ranks than 0."""
        return self._folder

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

    @property
    def sample_count(self) -> int:
        return self._publisher.samples

    @property
    def is_working(self) -> bool:
        return self._worker.is_alive or any(relay.is_working for relay in self.relays)

    @property
    def must_close_before_threads(self) -> bool:
        """As Python exits, a store is out of reach once thread pools have shut down. Another thread may train on."""
        thread = self._training_thread
        is_over = thread is threading.main_thread() or not thread.is_alive()
        return is_over and self._folder is not None and self._folder.is_remote

    def continues(self, earlier: "Outbox") -> bool:
        """Whether this one adds to the same curves. Only rank 0 knows its folder, and all ranks must agree."""
        if self.is_launched or earlier.is_launched or self.config.tag_prefix != earlier.config.tag_prefix:
            return False
        if self._folder is None or earlier._folder is None or topology.rank_and_world()[1] > 1:
            return True
        return self._folder.identity == earlier._folder.identity

    def _new_flight_log(self) -> FlightLog:
        return FlightLog(self.config.flight_recorder, self.config.thresholds or Thresholds())

    def load(self, totals: Totals, step: int | None) -> None:
        """Go on from a checkpoint: at `step`, or wherever the Trainer says."""
        self._worker.submit(partial(self._publisher.load, totals))
        if step is not None:
            self._restart(step, keeps_findings=True)
        self._worker.drain()

    def configure(self, config: Config) -> None:
        if (self.config.include, self.config.exclude) != (config.include, config.exclude):
            self._flight = self._new_flight_log()
        self.config = config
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
        kind = f"{self.config.tag_prefix}/{self._model_name}"
        _watchers_made[kind] += 1
        key, exchange = f"hooklog/{kind}/{_watchers_made[kind]}", None
        try:
            if internals.default_store is not None:
                self._exchange = exchange = Exchange(internals.default_store(), key, rank, world, self._problems)
                if self._folder is not None:
                    exchange.share_folder(self._folder.identity)
        finally:
            self._worker.submit(partial(self._publisher.join, rank, world, exchange))

    def look_for_runs(self) -> None:
        for relay in self.relays if self._folder is not None else ():
            relay.look_for_run()

    def submit(self, snapshot: Snapshot) -> None:
        if not self._is_open:
            return
        if self._partial_step is not None:
            snapshot.scalars = [row for row in snapshot.scalars if row.step != self._partial_step]
        self._training_thread = threading.current_thread()
        self._join_ranks()
        self.look_for_runs()
        if not (snapshot.facts.label or snapshot.facts.has_no_sample):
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

    def add_finding(self, finding: Finding) -> None:
        """A finding that a feature made on the training thread. It waits behind the snapshots already submitted."""
        self._worker.submit(partial(self._publisher.add_finding, finding))

    def add_loss_event(self, make: Callable[[Folder | None], tuple[LossEvent | None, BadStep | None]]) -> None:
        """`make` runs in the background, and may write to the run's folder. Other ranks learn that from rank 0."""

        def add() -> None:
            shared = self._exchange.folder_of_rank_0() if self._folder is None and self._exchange else None
            self._publisher.add_loss_event(*make(Folder(shared) if shared else self._folder))

        if self._is_open:
            self._join_ranks()
            self._worker.submit(add)

    def hear_the_other_ranks(self) -> None:
        """Return once what they have sent of their losses is on disk."""
        self._worker.submit(self._publisher.hear_the_other_ranks)
        self.wait()

    def note_held(self, step: int | None) -> None:
        """Training has come to `step`, and a sample of it or an earlier one is yet to be submitted. None if none is."""
        if step != self._held and self._has_joined and self._folder is None:
            self._held = step
            self._worker.submit(partial(self._publisher.say_held, step))

    def count_dropped(self, step: int) -> None:
        self._dropped_unsent += 1
        self._last_dropped = step

    def _send_dropped(self) -> None:
        """Through the queue, so that each sample carries the count as it stood at its own step."""
        if self._dropped_unsent:
            count, self._dropped_unsent = self._dropped_unsent, 0
            self._worker.submit(partial(self._publisher.count_dropped, count))

    def _settle(self, is_last: bool) -> None:
        self._send_dropped()
        self._worker.submit(partial(self._publisher.settle, self._last_dropped, is_last))

    def flush(self) -> None:
        self._settle(is_last=False)
        self.wait()

    def close(self, waits: bool) -> None:
        self._settle(is_last=True)
        self._worker.submit(self._publisher.close)
        if waits:
            self.wait()
        self._worker.stop()
        self._worker.join(1.0 if waits else 0.25)

    def wait(self) -> None:
        self._worker.drain()
        for relay in self.relays:
            relay.wait()
