"""The life of a step: when its sample opens, which updates belong to it, and when it is finished."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hooklog.core.model import topology
from hooklog.core.steps.clock import OptimizerRecord, Targets
from hooklog.core.steps.recorder import Outlet, Recorder
from hooklog.core.steps.sample import Purpose, Sample
from hooklog.core.steps.schedule import Schedule
from hooklog.core.steps.updates import Update

MAX_BACKWARDS_WITHOUT_STEP = 1000
MAX_PASSES_WITHOUT_STEP = 100_000
_SUSPICIOUS_BACKWARDS = 20

_NO_STEP = (
    "the model keeps training, but no optimizer has stepped its parameters, so no step has ended. If you update "
    "them by hand or through copies, pass manual_step=True and call watcher.step(), or pass optimizer=."
)
_NOTHING_RECORDED = (
    "a sampled step recorded no layer, though the model trained. Likely causes: its layers ran without gradients "
    "or through .forward(), which skips hooks; a CUDA graph or TorchScript replayed them; or a functional "
    "copy of the model ran in its place."
)


class StepEnd(enum.Enum):
    """What ends a step."""

    OPTIMIZER = enum.auto()
    USER = enum.auto()
    TRAINER = enum.auto()


@dataclass
class _Ended:
    sample: Sample
    step: int
    is_extra: bool
    listens: bool = False


class Stepper:
    def __init__(
        self,
        recorder: Recorder,
        schedule: Schedule,
        outlet: Outlet,
        ends: StepEnd,
        in_training_step: Callable[[], bool],
    ) -> None:
        self._recorder, self._schedule, self._outlet = recorder, schedule, outlet
        self._ends, self._in_training_step = ends, in_training_step
        self._ends_at_updates = ends is StepEnd.OPTIMIZER
        self._tools = recorder.tools
        self._sample: Sample | None = None
        self._flight: Sample | None = None
        self._captures: list[Sample] = []
        self._ended: _Ended | None = None
        """A step that the clock has ended, and whose other optimizers are yet to update."""
        self.is_paused = False
        self._requested = False
        self._is_dropping = False
        self._last_written: int | None = None
        self._overflow_known: int | None = None
        self._trailed_at: tuple[int, int] | None = None
        """How far the open sample had come when the latest update went to the step before it."""
        self._is_extra = False
        self.has_updated = False
        """In the step under way."""

    @property
    def is_recording(self) -> bool:
        return self._sample is not None and not self._sample.is_empty

    @property
    def is_sampling(self) -> bool:
        return self._sample is not None

    @property
    def is_idle(self) -> bool:
        return not (self._sample or self._flight or self._ended or self._captures or self._is_dropping)

    @property
    def _ended_sample(self) -> Sample | None:
        return None if self._ended is None else self._ended.sample

    # Steps.

    def begin(self, step: int) -> None:
        self.is_paused = self._requested = self.has_updated = False
        is_due = self._schedule.take(step)
        self._is_extra = self._schedule.took_extra
        self._is_dropping = is_due and not self._recorder.has_room(self._outlet)
        if is_due and not self._is_dropping:
            self._open_sample()
        if self._tools.config.flight_recorder and step >= self._tools.config.start:
            self._flight = self._recorder.open(Purpose.FLIGHT, self._in_training_step, self._check_for_a_clock)
        if not self.is_idle or self._recorder.is_attached:
            self._listen()

    def passes_over(self, step: int) -> bool:
        """Whether `end` would do nothing now, and nor would `begin` for this step."""
        is_at_rest = self.is_idle and not (self._tools.config.flight_recorder or self._recorder.is_attached)
        return is_at_rest and not self._schedule.may_take(step)

    def _open_sample(self) -> None:
        purpose = Purpose.STEP_BY_HAND if self._ends is StepEnd.USER else Purpose.STEP
        self._sample = self._recorder.open(purpose, self._in_training_step, self._check_for_a_clock)
        self._trailed_at = None

    def end(self, step: int) -> None:
        """Hooks stay as they are until the next `begin` or `pause`."""
        if self.is_idle:
            return
        self._finish_ended()
        sample, flight, self._sample, self._flight = self._sample, self._flight, None, None
        if flight is not None:
            self._recorder.finish(flight, step)
        if sample is None:
            if self._is_dropping:
                self._outlet.count_dropped(step)
            return
        has_layers = sample.has_layers
        if step == self._last_written or (self._requested and not has_layers and self._tools.selection.layers):
            # The user's counter stood still, or the request came after this step's forward.
            self._schedule.requested |= self._requested and not has_layers
            sample.close()
            return
        if not has_layers and sample.has_gradients and self._tools.selection.layers:
            self._tools.problems.warn("nothing recorded", _NOTHING_RECORDED)
        self._last_written = step
        self._ended = _Ended(sample, step, self._is_extra)
        sample.clock_ticked()
        if not self._ends_at_updates or not self._awaits_more(self._ended):
            self._finish_ended()

    def _awaits_more(self, ended: _Ended) -> bool:
        sample = ended.sample
        ended.listens = sample.backwards.under_way or self._recorder.awaits_an_optimizer(sample)
        if not ended.listens:
            sample.backwards.detach()
        return ended.listens or (sample.parameters is not None and sample.parameters.awaits_copy_back)

    def finish_ended(self) -> None:
        self._finish_ended()
        self._listen()

    def _finish_ended(self) -> None:
        ended, self._ended = self._ended, None
        if ended is not None:
            self._finish(ended.sample, ended.step, awaits_optimizers=self._ends is not StepEnd.USER)
            for optimizer in () if ended.is_extra else self._recorder.clock.optimizers:
                if id(optimizer) not in ended.sample.updated_by:
                    known = self._recorder.clock.look_up(optimizer)
                    known.was_missed = True
                    self._make_up_for(known, ended.step + self._ends_at_updates)

    def _make_up_for(self, known: OptimizerRecord, now: int) -> None:
        """An optimizer that steps now and then, such as a generator's, may never fall on a scheduled sample."""
        if known.was_missed and known.period > 1 and known.last_step is not None:
            expected = [step for step in (known.last_step + known.period * n for n in (1, 2)) if step > now]
            if expected:
                known.was_missed = False
                self._schedule.add(expected[0])

    def _finish(self, sample: Sample, step: int, awaits_optimizers: bool) -> None:
        if sample.overflowed or topology.is_distributed():
            self._schedule.note_overflow(sample.overflowed)
            self._overflow_known = step
        try:
            self._recorder.finish(sample, step, awaits_optimizers=awaits_optimizers)
        except Exception:
            self._outlet.count_dropped(step)
            raise
        if self._tools.problems.failures != sample.failures_before:
            self._outlet.count_dropped(step)

    def hand_over(self, wait: bool = False) -> None:
        """Pass on the snapshots whose copies have landed."""
        for snapshot in self._tools.transfer.landed(wait):
            facts, complete, snapshot.complete = snapshot.facts, snapshot.complete, None
            if complete is not None:
                complete(snapshot)
            # Copies land at different steps on different ranks, and all ranks must sample the same ones.
            if not (
                snapshot.is_flight or facts.label or facts.step == self._overflow_known or topology.is_distributed()
            ):
                self._schedule.note_overflow(snapshot.overflowed)
            self._outlet.submit(snapshot)

    def pause(self) -> None:
        """Between a Trainer's batches."""
        self.is_paused = True
        if self._recorder.is_attached:
            self._listen()

    def resume(self) -> None:
        self.is_paused = False
        if not self.is_idle:
            self._listen()

    def discard(self) -> None:
        """Forget the step under way."""
        for sample in (self._sample, self._flight):
            if sample is not None:
                sample.close()
        self._sample = self._flight = None
        self._listen()

    def sample_now(self) -> None:
        if self._sample is None:
            self._requested = True
            self._open_sample()
            self._listen()

    def close(self, step: int) -> None:
        """Finish a step under way too, if anything of it was recorded."""
        self.finish_ended()
        sample = self._sample
        # Passes that an optimizer of the last step has used begin no new one.
        if sample is not None and not sample.is_empty and step != self._last_written and self._has_begun(sample):
            self._sample = None
            if self._lacks_a_clock() and sample.backward_count >= _SUSPICIOUS_BACKWARDS:
                self._tools.problems.warn("no step", _NO_STEP)
            self._finish(sample, step, awaits_optimizers=False)

    def _has_begun(self, sample: Sample) -> bool:
        return bool(sample.updated_by) or sample.progress != self._trailed_at

    def abandon(self) -> None:
        for sample in (*self._captures, self._ended_sample):
            if sample is not None:
                sample.close()
        self._captures, self._ended = [], None
        self.discard()

    def _listen(self) -> None:
        ended = self._ended.sample if self._ended is not None and self._ended.listens else None
        self._recorder.listen([*(() if self.is_paused else (self._sample, self._flight)), ended, *self._captures])

    def _lacks_a_clock(self) -> bool:
        return self._ends_at_updates and not self._recorder.clock.optimizers

    def _check_for_a_clock(self) -> None:
        sample = self._sample or self._flight
        if sample is None or self._recorder.clock.ticks or not self._lacks_a_clock():
            return
        if sample.backward_count >= MAX_BACKWARDS_WITHOUT_STEP or sample.layers.passes.count >= MAX_PASSES_WITHOUT_STEP:
            self._schedule.requested = self._sample is not None
            self.discard()
            self._outlet.count_dropped(0)
            self._tools.problems.warn("no step", f"{_NO_STEP} Recording is off until one does.")
            self._tools.problems.deliver()

    # Updates.

    def scaler_unscales(self, scaler: Any) -> None:
        for sample in self._open_samples():
            sample.unscales(scaler)

    def _open_samples(self) -> list[Sample]:
        return [sample for sample in (self._sample, self._flight, self._ended_sample, *self._captures) if sample]

    def update_begins(self, update: Update) -> None:
        clock = self._recorder.clock
        known = clock.note_stepping(update.optimizer)
        if self._ended is not None and known.trains_model and not self._trails(update, known):
            self.finish_ended()
        if samples := self._updated_by(update, known):
            targets = clock.targets(update.optimizer)
            for sample in samples:
                sample.update_begins(targets)

    def only_ticks(self, update: Update) -> bool:
        """Most updates end one step, of which nothing was recorded. Any other is left for `update_ended`."""
        if not (self._ends_at_updates and self.is_idle and self._recorder.clock.ticks_with(update.optimizer)):
            return False
        self._recorder.scaler = update.scaler
        return True

    def update_ended(self, update: Update, step: int) -> int:
        """The number of steps that this update ends. `step` is the one under way."""
        clock = self._recorder.clock
        known = clock.note_stepping(update.optimizer)
        if known.trains_model:
            self._recorder.scaler, self.has_updated = update.scaler, True
            own_step = step - self._trails(update, known)
            if known.last_step is not None and own_step != known.last_step:
                known.period = own_step - known.last_step
            known.last_step = own_step
            self._make_up_for(known, step)
        if not self.is_idle and (known.trains_model or (update.scaler and update.scaler is self._recorder.scaler)):
            self._pass_on(update, known)
        return clock.count(update.optimizer, known) if known.trains_model and self._ends_at_updates else 0

    def _pass_on(self, update: Update, known: OptimizerRecord) -> None:
        clock, owners, current = self._recorder.clock, self._updated_by(update, known), self._sample
        targets = clock.targets(update.optimizer) if known.trains_model else Targets()
        for sample in self._open_samples():
            sample.update_ended(update, targets, sample in owners)
        if current is not None and known.trains_model:
            self._trailed_at = None if current in owners else current.progress
            if self._ends is StepEnd.TRAINER and current.updated_by.issuperset(map(id, clock.optimizers)):
                # More updates in the same batch, as in truncated backpropagation through time, are not pooled.
                current.layers.measures_calls = False
        if self._ended is not None and not self._awaits_more(self._ended):
            self.finish_ended()

    def _trails(self, update: Update, known: OptimizerRecord) -> bool:
        return bool(self._ends_at_updates and known.trails and not self._recorder.clock.is_clock(update.optimizer))

    def _updated_by(self, update: Update, known: OptimizerRecord) -> list[Sample]:
        """The samples that take their parameters' figures from this update."""
        if not known.trains_model:
            return []
        samples = [self._ended_sample] if self._trails(update, known) else [self._sample, self._flight]
        return [*(sample for sample in samples if sample is not None), *self._captures]

    # Captures.

    @contextmanager
    def capture(self, label: str, claim_step: Callable[[], int | None]) -> Iterator[None]:
        """`claim_step` gives the step to write at, or None if this label has been written there."""
        run = self._tools.guard.run
        sample = run("starting a capture", self._begin_capture)
        try:
            yield
        finally:
            if sample in self._captures:
                run("finishing a capture", self._end_capture, sample, label, claim_step)

    def _begin_capture(self) -> Sample:
        self._captures.append(self._recorder.open(Purpose.CAPTURE, lambda: True, lambda: None))
        self._listen()
        return self._captures[-1]

    def _end_capture(self, sample: Sample, label: str, claim_step: Callable[[], int | None]) -> None:
        self._captures.remove(sample)
        self._listen()
        try:
            step = None if sample.is_empty else claim_step()
            if step is not None and self._recorder.has_room(self._outlet):
                self._recorder.finish(sample, step, label)
            elif step is not None:
                self._outlet.count_dropped(step)
        finally:
            sample.close()
