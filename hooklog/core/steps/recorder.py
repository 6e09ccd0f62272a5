"""Open and finish samples, keep hooks attached for exactly as long as one listens, and hand snapshots on."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from hooklog.config import Config
from hooklog.core import internals
from hooklog.core.capture import backward_calls, module_calls, tapping
from hooklog.core.capture.hooks import Hooks
from hooklog.core.capture.leaf_hooks import LeafHooks
from hooklog.core.capture.losses import Losses
from hooklog.core.guard import Guard
from hooklog.core.model.landmarks import Landmarks
from hooklog.core.model.selection import Selection
from hooklog.core.model.topology import Topology, is_distributed
from hooklog.core.reduce.measure import Measure
from hooklog.core.reduce.transfer import Transfer
from hooklog.core.steps.clock import Clock
from hooklog.core.steps.habits import Habits
from hooklog.core.steps.inspection import Inspector
from hooklog.core.steps.sample import Purpose, Sample
from hooklog.core.steps.scalars import MAX_WAITING, ScalarLog
from hooklog.core.steps.schedule import Schedule
from hooklog.core.steps.updates import Update
from hooklog.problems import listed
from hooklog.stats.evidence import LoopEvidence
from hooklog.stats.records import Facts, Snapshot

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
        self._backwards_before = 0
        self.losses = Losses(selection, topology.deepspeed, self._measure, guard)
        self.scalars, self._habits = ScalarLog(), Habits()
        self._inspector = Inspector(Landmarks(selection), self.losses, self._measure)

    def start(self, receiver: Receiver) -> None:
        self._receiver = receiver
        module_calls.open_for(self._hooks, tapping.route)
        self._hooks.look_inside(self._config.record, self._measure)
        backward_calls.observe(self.losses, True)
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
        backward_calls.observe(self.losses, False)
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
            self._inspector,
            always_training,
            on_progress,
        )

    def listen(self, of_steps: Sequence[Sample | None] | None = None) -> None:
        """From now on these samples hear of forward calls, and so do the captures."""
        self._of_steps = self._of_steps if of_steps is None else of_steps
        self._hooks.listeners = tuple(sample.layers for sample in (*self._of_steps, *self.captures) if sample)
        self.losses.is_sampling = any(self._of_steps)
        if self._hooks.listeners:
            self._hooks.attach()
        else:
            self._hooks.detach()

    def note_update(self, update: Update, step: int, trails: bool) -> None:
        """Any update of the model, sampled or not."""
        self.scaler = update.scaler
        self.scalars.add_losses(self.losses.used_by(update.optimizer, update.scaler), trails)
        self._habits.note_update(update.optimizer, update.had_state, step)

    def log(self, name: str, value: Any, to_ended: bool) -> None:
        self.scalars.log(name, self._measure.number(value) if isinstance(value, Tensor) else float(value), to_ended)

    @property
    def has_had_a_backward(self) -> bool:
        return self.losses.backwards > self._backwards_before

    def forget_steps(self) -> None:
        """Training goes on from a checkpoint."""
        self.scalars, self._habits = ScalarLog(), Habits()

    def step_ended(self, step: int, updated_by_hand: bool = False, idle_update: Update | None = None) -> None:
        """Any step, sampled or not."""
        if idle_update is not None:
            self.note_update(idle_update, step, trails=False)
        self._backwards_before = self.losses.backwards
        if updated_by_hand:
            if self.scaler is not None:
                self.losses.unscale(self.scaler)
            self.scalars.add_losses(self.losses.take())
        self._habits.note_modes(step, self.losses.backwards, self.losses.in_train_mode)
        self.scalars.end_step(step)
        if len(self.scalars.waiting) > MAX_WAITING:
            self.send_scalars(step, but_the_last=True)

    def send_scalars(self, step: int, but_the_last: bool = False) -> None:
        """With no sample to carry them."""
        if rows := self.scalars.take(but_the_last):
            facts = Facts(step, time.time(), 0.0, is_bare=True)
            self._add_habits(facts.evidence)
            self._transfer.send(Snapshot(facts, scalars=rows))

    def send_lack_of_updates(self, sample: Sample, step: int) -> None:
        if sample.inspection is not None:
            evidence, ledger = sample.inspection.with_no_update(sample.backward_count)
            self._transfer.send(Snapshot(Facts(step, time.time(), 0.0, evidence=evidence, is_bare=True), ledger))
            self.hand_over()

    def _add_habits(self, evidence: LoopEvidence) -> None:
        evidence.reset, evidence.eval_since = self._habits.reset, self._habits.eval_since
        if evidence.eval_since is not None:
            evidence.modal_layers = self._inspector.landmarks.modal_layers()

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
            if snapshot.is_flight:
                snapshot.scalars, facts.evidence.consumers = self.scalars.latest, self._inspector.consumers
            elif not label:
                self._add_what_came_between(snapshot, sample)
            self._transfer.send(snapshot)
        finally:
            sample.close()

    def _add_what_came_between(self, snapshot: Snapshot, sample: Sample) -> None:
        # The loss of an optimizer that follows the clock's may be yet to come.
        snapshot.scalars = self.scalars.take(but_the_last=self._clock.awaits_others(sample.updated_by))
        if sample.inspection is not None:
            evidence, strays = snapshot.facts.evidence, self._inspector.landmarks.strays()
            self._add_habits(evidence)
            if sample.holds_parameters:
                evidence.unregistered = tuple(name for name in strays if not self._clock.holds_any(strays[name]))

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
            is_sample = not (snapshot.is_flight or facts.label or facts.is_bare)
            if is_sample and facts.step != self._overflow_known and not is_distributed():
                self._schedule.note_overflow(snapshot.overflowed)
            self._receiver.submit(snapshot)
