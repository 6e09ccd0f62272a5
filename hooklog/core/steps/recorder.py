"""Open and finish samples, keep hooks attached for exactly as long as one listens, and hand snapshots on."""

import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from torch import Tensor

from hooklog.config import Config
from hooklog.core import internals, patches
from hooklog.core.capture import backward_calls, module_calls, tapping
from hooklog.core.capture.backward_passes import BackwardPasses
from hooklog.core.capture.contributions import FAULTS
from hooklog.core.capture.fate import Used
from hooklog.core.capture.hooks import Hooks, Operations
from hooklog.core.guard import Guard
from hooklog.core.model import topology
from hooklog.core.model.selection import Selection
from hooklog.core.model.topology import Topology, is_distributed
from hooklog.core.reduce.measure import Measure
from hooklog.core.reduce.transfer import Transfer
from hooklog.core.steps.clock import Clock
from hooklog.core.steps.observer import Observer
from hooklog.core.steps.sample import Purpose, Sample
from hooklog.core.steps.scalars import MAX_WAITING, ScalarLog
from hooklog.core.steps.schedule import Schedule
from hooklog.probes.flight import Flight
from hooklog.probes.probe import Probe
from hooklog.probes.registry import PROBES, Probes
from hooklog.problems import listed
from hooklog.schema import metrics
from hooklog.stats.records import Facts, Loss, Snapshot
from hooklog.stats.reduction import step_figures

MAX_BACKLOG_BYTES = 64 * 2**20
# A job that is killed loses the losses of about twice this long: one batch of them may still be on the device.
SECONDS_BETWEEN_LOSSES = 2.0

_DISPLACED = (
    "another library has replaced {name} without calling hooklog's wrapper of it, so the figures of the step in which "
    "it did are left out. The wrapper is back in place. Use that library before watch or after close to lose nothing."
)
_INTERRUPTED = "Ctrl-C landed inside hooklog, so the figures of that step are left out."

OperationsFor = Callable[[Collection[str], Measure, Guard, Callable[[], Any]], Operations | None]


class Receiver(Protocol):
    """Where finished snapshots go."""

    @property
    def backlog_bytes(self) -> int: ...
    def submit(self, snapshot: Snapshot) -> None: ...
    def count_dropped(self, step: int) -> None: ...
    def note_held(self, step: int | None) -> None: ...


class Recorder:
    """Holds what one watcher's samples share, and what it keeps of the steps between them."""

    _receiver: Receiver
    _operations_for: OperationsFor

    def __init__(
        self,
        config: Config,
        selection: Selection,
        layout: Topology,
        clock: Clock,
        schedule: Schedule,
        guard: Guard,
        scaler: Any,
    ) -> None:
        self._config, self._selection, self._topology = config, selection, layout
        self._clock, self._schedule, self._guard, self._problems = clock, schedule, guard, guard.problems
        self._transfer = Transfer()
        self._measure = Measure(self._transfer, config.histogram_values)
        self._hooks = Hooks(selection, guard, records_inputs="inputs" in config.record)
        self.scaler = scaler
        self.captures: list[Sample] = []
        self._of_steps: Sequence[Sample | None] = ()
        self.backwards = BackwardPasses(selection, layout.deepspeed, self._measure, guard)
        self._backwards_before, self._lapses, self._interruptions = 0, patches.restore(), Guard.interruptions
        self.scalars, self.observer = ScalarLog(), Observer()
        self._losses_due, self._last_was_interim = time.monotonic() + SECONDS_BETWEEN_LOSSES, False
        self._is_loss_finite = True
        self._last_ended = 0
        self.has_unfinished_sample = False
        """A step has ended, and its sample still waits for an optimizer or for weights."""
        self.own_probes: dict[str, Probe] = {}
        """The probes of the user's own metrics."""

    def start(self, receiver: Receiver, observer: Observer, operations_for: OperationsFor) -> None:
        self._receiver, self.observer, self._operations_for = receiver, observer, operations_for
        module_calls.open_for(self._hooks, tapping.route)
        self._look_inside()
        backward_calls.follow(self.backwards, True)
        self._warn_of_missing_names()

    def _look_inside(self) -> None:
        hooks = self._hooks
        hooks.look_inside(
            self._operations_for(self._config.record, self._measure, self._guard, lambda: hooks.listeners)
        )

    def _warn_of_missing_names(self) -> None:
        for path, loses in tuple(internals.MISSING.items()):
            self._problems.warn(loses, f"this release of torch has no {path} as hooklog knows it, so {loses}.")

    def records_otherwise(self, config: Config) -> bool:
        return any(getattr(config, name) != getattr(self._config, name) for name in ("include", "exclude", "record"))

    def configure(self, config: Config) -> None:
        """If it `records_otherwise`, no sample may be open."""
        self._config, self._hooks.records_inputs = config, "inputs" in config.record
        self._look_inside()
        self._selection.configure(config)

    def stop(self) -> None:
        while self.captures:
            self.captures.pop().close()
        self.listen(())
        self._hooks.look_inside(None)
        backward_calls.follow(self.backwards, False)
        module_calls.close_for(self._hooks)

    @property
    def readings(self) -> tuple[Measure, Transfer]:
        """For a feature that needs a step's loss before the next snapshot brings it."""
        return self._measure, self._transfer

    def release_device(self) -> None:
        self._transfer.close()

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
        own = [] if purpose is Purpose.FLIGHT else self.own_probes.values()
        probes = Probes([*(kind(self._config) for kind in ([Flight] if purpose is Purpose.FLIGHT else PROBES)), *own])
        parts = self._selection, self._topology, self._measure, self.backwards, self._guard
        sample = Sample(purpose, probes, *parts, always_training, on_progress)
        if purpose in (Purpose.STEP, Purpose.STEP_BY_HAND):
            sample.observer = self.observer.observe(sample)
        return sample

    def listen(self, of_steps: Sequence[Sample | None] | None = None) -> None:
        """From now on these samples hear of forward calls, and so do the captures."""
        self._of_steps = self._of_steps if of_steps is None else of_steps
        self._hooks.listeners = tuple(sample.layers for sample in (*self._of_steps, *self.captures) if sample)
        if self._hooks.listeners:
            self._hooks.attach()
        else:
            self._hooks.detach()

    def drop_capture(self, sample: Sample) -> None:
        self.captures.remove(sample)
        sample.close()
        self.listen()

    def is_whole(self, sample: Sample) -> bool:
        """False, with a warning, where another library or Ctrl-C may have kept a part of it from being seen."""
        lapses, interruptions = sample.lapses_before
        displaced = self._displaced_since(lapses)
        if interruptions != Guard.interruptions:
            self._problems.warn("interrupted", _INTERRUPTED)
        return interruptions == Guard.interruptions and not displaced

    def _displaced_since(self, lapses: int) -> list[patches.Patch]:
        if patches.restore() == lapses:
            return []
        self._warn_of_missing_names()
        displaced = [patch for patch in patches.TABLE if patch.displaced_at > lapses and patch is not patches.COMPILE]
        for patch in displaced:
            self._problems.warn(patch, _DISPLACED.format(name=patch.name))
        return displaced

    def has_lapsed(self) -> bool:
        return patches.restore() != self._lapses or self._interruptions != Guard.interruptions

    def look_for_lapses(self) -> None:
        """While a patch was displaced, or after Ctrl-C, some passes or their loss scale may have gone unseen."""
        if self._interruptions != Guard.interruptions:
            self._interruptions = Guard.interruptions
            self._problems.warn("interrupted", _INTERRUPTED)
            self.scalars.add_losses([Loss(None)])
            self.backwards.lone = None
            self.backwards.pending.forget()
            self.backwards.note_unseen()
        if patches.restore() != self._lapses:
            displaced, self._lapses = self._displaced_since(self._lapses), patches.restore()
            if patches.RUN_BACKWARD in displaced or patches.SCALER_STEP in displaced:
                self.backwards.note_unseen()

    def count_losses(self, used: Used, after_clock: bool = False) -> None:
        """Keep the losses of the passes that an update has used, on a sampled step or any other."""
        self.scalars.add_losses([backward.count(fed) for backward, fed in used if not backward.is_counted], after_clock)
        for backward, _ in used:
            # Gradients that all come from `autograd.grad` have no loss to lose.
            if backward.fault in FAULTS and not backward.rewritten and (len(used) > 1 or backward.fault != "assigned"):
                self._problems.warn(backward.fault, FAULTS[backward.fault])

    def log(self, name: str, value: Any, to_ended: bool) -> None:
        number = self._measure.number(topology.local(value)[0]) if isinstance(value, Tensor) else float(value)
        self.scalars.log(name, number, to_ended)

    @property
    def has_had_a_backward(self) -> bool:
        return self.backwards.count > self._backwards_before

    def forget_steps(self) -> None:
        """Training goes on from a checkpoint."""
        self.scalars = ScalarLog()
        self.observer.restart()

    def count_an_update_by_hand(self, samples: Sequence[Sample]) -> None:
        """The user has ended a step in which no optimizer stepped, so every pending pass counts as used."""
        self.backwards.thread = threading.get_ident()
        self.count_losses(used := self.backwards.use(None, self.scaler))
        for sample in samples:
            sample.updated_by_hand(used)

    def step_ended(self, step: int) -> None:
        """Any step, sampled or not."""
        backwards = self.backwards
        self._backwards_before = backwards.count
        backwards.pending.step_ended()
        self.observer.step_ended(step)
        self.scalars.end_step(step)
        self._last_ended = step

    def has_more_to_send(self) -> bool:
        return bool(self._transfer.in_flight) or self.has_losses_due()

    def has_losses_due(self) -> bool:
        return time.monotonic() > self._losses_due or len(self.scalars.waiting) > MAX_WAITING

    def send_scalars(self, step: int, is_interim: bool = False, but_the_last: bool = False) -> None:
        """Send the losses with no sample. Unless `is_interim`, the rules take it that no more steps may come."""
        self._losses_due = time.monotonic() + SECONDS_BETWEEN_LOSSES
        if (rows := self.scalars.take(but_the_last)) or (self._last_was_interim and not is_interim):
            snapshot = Snapshot(Facts(step, time.time(), 0.0, has_no_sample=True, is_interim=is_interim), scalars=rows)
            self.observer.complete(snapshot)
            self._last_was_interim = is_interim
            self._transfer.send(snapshot)

    def send_lack_of_updates(self, sample: Sample, step: int) -> None:
        if (snapshot := sample.observer.without_an_update(step)) is not None:
            self._transfer.send(snapshot)
            self.hand_over()

    def awaits_an_optimizer(self, sample: Sample) -> bool:
        waiting = {} if sample.parameters is None else sample.parameters.present()
        trainable = {self._selection.parameters[name].name for name in waiting if waiting[name].requires_grad}
        # Until a search has shown otherwise, a parameter's optimizer may be one that has not stepped yet.
        return bool(trainable - self._clock.unclaimed() if trainable and self._clock.has_searched else trainable)

    def finish_step(self, sample: Sample, step: int, awaits_optimizers: bool) -> None:
        self.has_unfinished_sample = False
        if not self.is_whole(sample):
            sample.close()
            return self.count_dropped(step)
        # Copies land at different steps on different ranks, and all ranks must sample the same ones.
        if sample.overflowed or is_distributed():
            self._schedule.note_overflow(sample.overflowed)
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
            facts, snapshot.is_overflow_noted = snapshot.facts, sample.overflowed or is_distributed()
            unowned = {name for name, slot in selection.parameters.items() if slot.name in unclaimed}
            facts.orphans = facts.orphans.intersection(unowned if knows_owners else ())
            facts.unreached = facts.unreached.difference(unowned if knows_owners else ())
            if log is not None:
                facts.optimizers = self._clock.describe()
            if snapshot.is_flight:
                snapshot.scalars = self.scalars.latest
                self.observer.complete(snapshot)
            elif not label:
                self._add_what_came_between(snapshot)
            self._transfer.send(snapshot)
        finally:
            sample.close()

    def _add_what_came_between(self, snapshot: Snapshot) -> None:
        # The loss of an optimizer that follows the clock's may be yet to come.
        self._losses_due, self._last_was_interim = time.monotonic() + SECONDS_BETWEEN_LOSSES, False
        snapshot.scalars = self.scalars.take(but_the_last=self._clock.may_follow(snapshot.facts.step))

    def _unclaimed(self, sample: Sample, searches: bool) -> set[str]:
        unclaimed = set() if sample.parameters is None else self._clock.unclaimed()
        waiting = sample.parameters.present(unclaimed) if sample.parameters and unclaimed and searches else {}
        if any(parameter.requires_grad for parameter in waiting.values()) and not self._clock.has_searched:
            self._clock.search()
            return self._clock.unclaimed()
        return unclaimed

    def hand_over(self, wait: bool = False) -> None:
        """Pass on the snapshots whose copies have landed."""
        if self._transfer.in_flight or self.has_unfinished_sample:
            self._guard.run("handing a sample over", self._hand_over, wait)

    def _hand_over(self, wait: bool) -> None:
        for snapshot in self._transfer.landed(wait):
            facts, complete, snapshot.complete = snapshot.facts, snapshot.complete, None
            if complete is not None:
                complete(snapshot)
            if not (snapshot.is_flight or facts.label or facts.has_no_sample or snapshot.is_overflow_noted):
                self._schedule.note_overflow(snapshot.overflowed)
            if facts.is_interim and snapshot.scalars:
                self._sample_a_new_nan(step_figures(snapshot.scalars[-1]).values.get(metrics.LOSS, 0.0))
            self._receiver.submit(snapshot)
        snapshots = (one for one in tuple(self._transfer.in_flight) if isinstance(one, Snapshot))
        held = [one.facts.step for one in snapshots if not (one.is_flight or one.facts.has_no_sample)]
        self._receiver.note_held(max([self._last_ended, *held]) if held or self.has_unfinished_sample else None)

    def _sample_a_new_nan(self, loss: float) -> None:
        """The rules report a new NaN with the next snapshot. If that is a sample, they can name a layer."""
        was_finite, self._is_loss_finite = self._is_loss_finite, math.isfinite(loss)
        if was_finite and not self._is_loss_finite and self._config.diagnose is not False and not is_distributed():
            self._schedule.request()
