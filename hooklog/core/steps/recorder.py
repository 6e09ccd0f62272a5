"""Open and finish samples, keep hooks attached for exactly as long as one listens, and hand snapshots on."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from hooklog.config import Config
from hooklog.core import internals
from hooklog.core.capture import module_calls, tapping
from hooklog.core.capture.hooks import Hooks
from hooklog.core.capture.leaf_hooks import LeafHooks
from hooklog.core.guard import Guard
from hooklog.core.model.selection import Selection
from hooklog.core.model.topology import Topology, is_distributed
from hooklog.core.reduce.measure import Measure
from hooklog.core.reduce.transfer import Transfer
from hooklog.core.steps.clock import Clock
from hooklog.core.steps.sample import Purpose, Sample
from hooklog.core.steps.schedule import Schedule
from hooklog.problems import listed
from hooklog.stats.records import Snapshot

MAX_BACKLOG_BYTES = 64 * 2**20


class Receiver(Protocol):
    """Where finished snapshots go."""

    @property
    def backlog_bytes(self) -> int: ...
    def submit(self, snapshot: Snapshot) -> None: ...
    def count_dropped(self, step: int) -> None: ...


class Recorder:
    _receiver: Receiver

    def __init__(
        self,
        config: Config,
        selection: Selection,
        topology: Topology,
        clock: Clock,
        schedule: Schedule,
        guard: Guard,
        scaler: Any,
    ) -> None:
        self._config, self._selection, self._topology = config, selection, topology
        self._clock, self._schedule, self._guard, self._problems = clock, schedule, guard, guard.problems
        self._transfer = Transfer()
        self._measure = Measure(self._transfer, config.histogram_values)
        self._hooks = Hooks(selection, guard, records_inputs="inputs" in config.record)
        self._leaf_hooks = LeafHooks(selection, guard)
        self.scaler = scaler
        self.captures: list[Sample] = []
        self._of_steps: Sequence[Sample | None] = ()
        self._overflow_known: int | None = None
        self._gradient_mark: tuple[int, int] | None = None

    def start(self, receiver: Receiver) -> None:
        self._receiver = receiver
        module_calls.open_for(self._hooks, tapping.route)
        self._hooks.look_inside(self._config.record, self._measure)
        for path, loses in internals.MISSING.items():
            self._problems.warn(loses, f"this release of torch has no {path}, so {loses}.")

    def configure(self, config: Config) -> None:
        """No sample may be open."""
        self._config, self._hooks.records_inputs = config, "inputs" in config.record
        self._hooks.look_inside(config.record, self._measure)
        self._selection.configure(config)

    def stop(self) -> None:
        while self.captures:
            self.captures.pop().close()
        self.listen(())
        self._hooks.look_inside((), self._measure)
        module_calls.close_for(self._hooks)

    @property
    def is_at_rest(self) -> bool:
        return not (self._hooks.attached or self._config.flight_recorder)

    def flies_at(self, step: int) -> bool:
        return bool(self._config.flight_recorder) and step >= self._config.start

    def has_room(self) -> bool:
        """Past a bound in bytes a sample is dropped before it costs anything."""
        if self._receiver.backlog_bytes + self._transfer.bytes_in_flight() <= MAX_BACKLOG_BYTES:
            return True
        self._problems.warn(
            "backlog",
            f"over {MAX_BACKLOG_BYTES >> 20} MB of samples are waiting to be written, so new ones are dropped and "
            "counted in overview/dropped_steps. Use a faster disk, a larger every or fewer layers.",
        )
        return False

    def count_dropped(self, step: int) -> None:
        self._receiver.count_dropped(step)

    def open(self, purpose: Purpose, always_training: Callable[[], bool], on_progress: Callable[[], None]) -> Sample:
        if purpose is not Purpose.FLIGHT:
            self._hooks.expect_changes()
        return Sample(
            purpose,
            self._config,
            self._selection,
            self._topology,
            self._measure,
            self._leaf_hooks,
            self._guard,
            always_training,
            on_progress,
        )

    def listen(self, of_steps: Sequence[Sample | None] | None = None) -> None:
        """From now on these samples hear of forward calls, and so do the captures."""
        self._of_steps = self._of_steps if of_steps is None else of_steps
        self._hooks.listeners = tuple(sample.layers for sample in (*self._of_steps, *self.captures) if sample)
        if self._hooks.listeners:
            self._hooks.attach()
        else:
            self._hooks.detach()

    def mark_gradient(self) -> None:
        self._gradient_mark = self._last_gradient()

    def _last_gradient(self) -> tuple[int, int] | None:
        slots = self._selection.all_parameters
        parameter = slots[-1].get() if slots else None
        gradient = None if parameter is None else parameter.grad
        return None if gradient is None else (id(gradient), internals.version_of(gradient))

    def has_had_a_backward(self) -> bool:
        """With no hooks on, only `.grad` can tell. Zeroing it in place is one change, and a backward another."""
        now, then = self._last_gradient(), self._gradient_mark
        return now is not None and (then is None or now[0] != then[0] or now[1] > then[1] + 1)

    def awaits_an_optimizer(self, sample: Sample) -> bool:
        waiting = {} if sample.parameters is None else sample.parameters.present()
        trainable = {self._selection.parameters[name].name for name in waiting if waiting[name].requires_grad}
        # Until a search has shown otherwise, a parameter's optimizer may be one that has not stepped yet.
        return bool(trainable - self._clock.unclaimed() if trainable and self._clock.has_searched else trainable)

    def finish_step(self, sample: Sample, step: int, awaits_optimizers: bool) -> None:
        if sample.overflowed or is_distributed():
            self._schedule.note_overflow(sample.overflowed)
            self._overflow_known = step
        try:
            self.finish(sample, step, awaits_optimizers=awaits_optimizers)
        except Exception:
            self.count_dropped(step)
            raise
        if self._problems.failures != sample.failures_before:
            self.count_dropped(step)

    def finish(self, sample: Sample, step: int, label: str = "", awaits_optimizers: bool = False) -> None:
        """With `awaits_optimizers`, a parameter whose own optimizer has not stepped gets no gradient figures."""
        selection, log = self._selection, sample.parameters
        try:
            if selection.scripted and log is not None:
                self._problems.warn(
                    "scripted",
                    f"TorchScript modules take no hooks, so the outputs of {listed(selection.scripted)} are left out.",
                )
            knows_owners = log is not None and sample.holds_parameters
            unclaimed = self._unclaimed(sample, searches=knows_owners and bool(sample.backward_count))
            leftovers = unclaimed if awaits_optimizers and sample.updated_by else selection.live().keys()
            snapshot = sample.finish(step, label, leftovers, self.scaler)
            facts = snapshot.facts
            unowned = {name for name, slot in selection.parameters.items() if slot.name in unclaimed}
            facts.orphans = facts.orphans.intersection(unowned if knows_owners else ())
            facts.unreached = facts.unreached.difference(unowned if knows_owners else ())
            if log is not None:
                facts.optimizers = self._clock.describe()
            self._transfer.send(snapshot)
        finally:
            sample.close()

    def _unclaimed(self, sample: Sample, searches: bool) -> set[str]:
        unclaimed = set() if sample.parameters is None else self._clock.unclaimed()
        waiting = sample.parameters.present(unclaimed) if sample.parameters and unclaimed and searches else {}
        if any(parameter.requires_grad for parameter in waiting.values()) and not self._clock.has_searched:
            self._clock.search()
            return self._clock.unclaimed()
        return unclaimed

    def hand_over(self, wait: bool = False) -> None:
        """Pass on the snapshots whose copies have landed."""
        if self._transfer.in_flight:
            self._guard.run("handing a sample over", self._hand_over, wait)

    def _hand_over(self, wait: bool) -> None:
        for snapshot in self._transfer.landed(wait):
            facts, complete, snapshot.complete = snapshot.facts, snapshot.complete, None
            if complete is not None:
                complete(snapshot)
            # Copies land at different steps on different ranks, and all ranks must sample the same ones.
            if not (snapshot.is_flight or facts.label or facts.step == self._overflow_known or is_distributed()):
                self._schedule.note_overflow(snapshot.overflowed)
            self._receiver.submit(snapshot)
