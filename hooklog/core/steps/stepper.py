"""The life of a step: its number, whether it is sampled, which updates belong to it, and when it is finished.

Public methods are entered from the training loop, and do their work under the guard.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hooklog.config import Config
from hooklog.core import internals
from hooklog.core.capture.parameter_log import Targets
from hooklog.core.guard import Guard
from hooklog.core.steps.clock import Clock, OptimizerRecord
from hooklog.core.steps.missing_updates import MissingUpdates
from hooklog.core.steps.numbering import StepEnd, StepNumbers, Steps
from hooklog.core.steps.recorder import Recorder
from hooklog.core.steps.sample import Purpose, Sample
from hooklog.core.steps.schedule import Schedule
from hooklog.core.steps.updates import Update


@dataclass
class _Ended:
    """A step that the clock has ended, and whose other optimizers are yet to update."""

    sample: Sample
    step: int
    is_extra: bool
    listens: bool = False


class Stepper:
    def __init__(
        self,
        steps: Steps,
        recorder: Recorder,
        clock: Clock,
        schedule: Schedule,
        guard: Guard,
        at_boundary: Callable[[], None],
    ) -> None:
        self._recorder, self._clock, self._schedule, self._at_boundary = recorder, clock, schedule, at_boundary
        self._run, self._problems = guard.run, guard.problems
        self._ends, self._in_training_step = steps.ends, steps.in_training_step
        self._ends_at_updates, self._ends_by_hand = steps.ends is StepEnd.OPTIMIZER, steps.ends is StepEnd.USER
        self._missing_updates = MissingUpdates(recorder, clock, guard.problems)
        self.numbers = StepNumbers(steps, schedule.restart)
        self.first_ended: int | None = None
        self.has_updated = False
        """In the step under way."""
        self._sample: Sample | None = None
        self._flight: Sample | None = None
        self._ended: _Ended | None = None
        self._is_closed = self._is_under_way = self._is_paused = False
        self._was_requested = self._is_extra = self._is_dropping = False
        self._last_written: int | None = None
        self._last_ended: int | None = None
        self._change: tuple[Config, Callable[[], None]] | None = None
        self._trailed_at: tuple[int, int] | None = None
        """How far the open sample had come when the latest update went to the step before it."""

    @property
    def is_idle(self) -> bool:
        return not (self._sample or self._flight or self._ended or self._recorder.captures or self._is_dropping)

    # Where steps begin and end.

    def begin(self, step: int) -> None:
        """A Trainer calls this for each micro-batch. A step takes the number of its last."""
        if self._is_closed:
            return
        goes_on = self._is_under_way and (step == self.numbers.step or self._is_paused)
        if not goes_on:
            self._end()
        self.numbers.step, self._is_under_way, self._is_paused = step, True, False
        self._run("attaching hooks", self._listen if goes_on else self._open_samples)

    def pause(self) -> None:
        """Between a Trainer's batches."""
        self._is_paused = True
        self._run("removing hooks", self._listen)

    def end(self) -> None:
        """For a Trainer, which says itself when the next one begins."""
        if not self._is_closed:
            self._end()
            self.pause()
            self._at_boundary()

    def advance(self, steps: int = 1, idle_update: Update | None = None) -> None:
        """End this step and begin the next. Most steps record nothing, and then their update is only noted here."""
        if self._is_closed:
            return
        numbers = self.numbers
        if steps > 1:
            # A new optimizer has taken over as the clock. What was recorded meanwhile spans several steps.
            self._schedule.requested |= self._sample is not None
            self._run("dropping a sample", self._discard)
            self._recorder.scalars.take_over(numbers.step, steps)
            numbers.step += steps - 1
        try:
            if numbers.counter is not None:
                self._run("reading the step counter", numbers.read_counter)
            self._end(idle_update)
        finally:
            numbers.step, self._is_under_way = numbers.step + numbers.stride, True
            is_at_rest = (idle_update is not None or self.is_idle) and self._recorder.is_at_rest and not self._change
            if not is_at_rest or self._schedule.may_take(numbers.step):
                self._run("attaching hooks", self._open_samples)
        self._at_boundary()

    def sample_next(self, may_be_this_step: bool = True) -> None:
        if self._is_closed or (self._sample is not None and self._sample.is_empty):
            return
        has_begun = self._ends is StepEnd.TRAINER or self._sample is not None or self._recorder.has_had_a_backward
        if has_begun or not may_be_this_step:
            self._schedule.requested = True
        else:
            self._was_requested = True
            self._run("attaching hooks", self._open_sample)
            self._run("attaching hooks", self._listen)

    def configure(self, config: Config, on_change: Callable[[], None]) -> None:
        """From the next step that has not had a forward. In a plain loop that one may be open already."""
        self._change = config, on_change
        has_begun = any(sample is not None and not sample.is_empty for sample in (self._sample, self._flight))
        if self._ends is not StepEnd.TRAINER and not (has_begun or self._recorder.has_had_a_backward):
            self._run("changing settings", self._reopen)

    def _reopen(self) -> None:
        self._schedule.requested |= self._sample is not None and (self._was_requested or self._schedule.took_request)
        self._discard()
        self._open_samples()
        self._was_requested = True  # a forward that no hook saw may have come

    def _apply_change(self) -> None:
        if self._change is not None and not self._recorder.captures:
            (config, on_change), self._change = self._change, None
            self._finish_ended(listen=False)
            self._schedule.configure(config, self._last_ended)
            self._recorder.configure(config)
            on_change()

    def log(self, name: str, value: Any) -> None:
        if not (self._is_closed or internals.is_tracing()):
            self._run("keeping a logged value", self._recorder.log, name, value, not self._is_under_way)

    def go_on_from(self, step: int) -> None:
        self._run("dropping a sample", self._discard)
        self._schedule.restart()
        self._is_under_way, self._last_ended = False, None
        self.flush()
        self._recorder.forget_steps()
        self.begin(step)

    def flush(self) -> None:
        self._run("finishing a sample", self._finish_ended)
        self._run("sending the loss", self._recorder.send_scalars, self.numbers.step)
        self._recorder.hand_over(wait=True)

    def close(self) -> None:
        """Finish a step under way too, if anything of it was recorded."""
        self._is_closed = True
        self._run("finishing a sample", self._finish_ended)
        if self._is_under_way:
            self._run("finishing a sample", self._end_early)
        self.flush()

    def _end_early(self) -> None:
        sample, recorder = self._sample, self._recorder
        # Passes that an optimizer of the last step has used begin no new one.
        has_begun = sample and not sample.is_empty and (sample.updated_by or sample.progress != self._trailed_at)
        if has_begun or recorder.scalars.has_open:
            self.numbers.read_counter()
            recorder.step_ended(self.numbers.step)
        if sample is None or not has_begun or self.numbers.step == self._last_written:
            return
        self._sample = None
        if self._ends_at_updates:
            self._missing_updates.at_close(sample, self.numbers.step)
        recorder.finish_step(sample, self.numbers.step, awaits_optimizers=False)

    def abandon(self) -> None:
        self._is_closed, ended, self._ended = True, self._ended, None
        if ended is not None:
            ended.sample.close()
        self._discard()

    # Its samples.

    def _open_samples(self) -> None:
        self._apply_change()
        step = self.numbers.step
        self._was_requested = False
        is_due = self._schedule.take(step)
        self._is_extra = self._schedule.took_extra
        self._is_dropping = is_due and not self._recorder.has_room()
        if is_due and not self._is_dropping:
            self._open_sample()
        if self._recorder.flies_at(step):
            self._flight = self._recorder.open(Purpose.FLIGHT, self._in_training_step, self._check_for_a_clock)
        self._listen()

    def _open_sample(self) -> None:
        purpose = Purpose.STEP_BY_HAND if self._ends_by_hand else Purpose.STEP
        self._sample = self._recorder.open(purpose, self._in_training_step, self._check_for_a_clock)
        self._trailed_at = None

    def _listen(self) -> None:
        ended = self._ended.sample if self._ended is not None and self._ended.listens else None
        self._recorder.listen([*(() if self._is_paused else (self._sample, self._flight)), ended])

    def _discard(self) -> None:
        for sample in (self._sample, self._flight):
            if sample is not None:
                sample.close()
        self._sample = self._flight = None
        self._listen()

    def _end(self, idle_update: Update | None = None) -> None:
        if self._is_under_way:
            self._is_under_way, self._last_ended = False, self.numbers.step
            if self.first_ended is None:
                self.first_ended = self.numbers.step
            by_hand, self.has_updated = self._ends_by_hand and not self.has_updated, False
            self._run("keeping the loss", self._recorder.step_ended, self.numbers.step, by_hand, idle_update)
            if idle_update is None and not self.is_idle:
                self._run("finishing a sample", self._end_samples, self.numbers.step)
            self._recorder.hand_over()

    def _end_samples(self, step: int) -> None:
        """Hooks stay as they are until the next step begins, or this one pauses."""
        self._finish_ended(listen=False)
        sample, flight, self._sample, self._flight = self._sample, self._flight, None, None
        if flight is not None:
            self._recorder.finish(flight, step)
        if sample is None:
            if self._is_dropping:
                self._recorder.count_dropped(step)
            return
        came_late = self._was_requested and sample.lacks_layers
        if step == self._last_written or came_late:
            # The user's counter stood still, or the request came after this step's forward.
            self._schedule.requested |= came_late
            sample.close()
            return
        self._last_written = step
        self._ended = _Ended(sample, step, self._is_extra)
        sample.clock_ticked()
        if not self._ends_at_updates or not self._awaits_more(self._ended):
            self._finish_ended(listen=False)

    def _awaits_more(self, ended: _Ended) -> bool:
        sample = ended.sample
        ended.listens = sample.backwards.under_way or self._recorder.awaits_an_optimizer(sample)
        if not ended.listens:
            sample.backwards.detach()
        return ended.listens or (sample.parameters is not None and sample.parameters.awaits_copy_back)

    def _finish_ended(self, listen: bool = True) -> None:
        ended, self._ended = self._ended, None
        if ended is not None:
            self._recorder.finish_step(ended.sample, ended.step, awaits_optimizers=not self._ends_by_hand)
            for known in () if ended.is_extra else self._clock.missed_by(ended.sample.updated_by):
                self._schedule.add(known.step_to_make_up(ended.step + self._ends_at_updates))
        if listen:
            self._listen()

    def _check_for_a_clock(self) -> None:
        sample = self._sample or self._flight
        if sample and self._ends_at_updates and self._missing_updates.gives_up_on(sample, self.numbers.step):
            self._schedule.requested = self._sample is not None
            self._discard()
            self._problems.deliver()

    # Its updates.

    def scaler_unscales(self, scaler: Any) -> None:
        if not internals.is_capturing():
            self._run("reading the loss scale", self._recorder.losses.unscale, scaler)
            for sample in self._all_samples():
                self._run("reading the loss scale", sample.unscales, scaler)

    def update_begins(self, update: Update) -> None:
        if not (self.is_idle or internals.is_capturing()):
            self._run("reading weights", self._show_update, update)

    def update_ended(self, update: Update) -> None:
        if self._ends_at_updates and self.is_idle and self._clock.ticks_with(update.optimizer):
            self.advance(1, update)
        elif steps := self._run("following an optimizer", self._follow_update, update):
            self.advance(steps)
        else:
            self._recorder.hand_over()

    def _show_update(self, update: Update) -> None:
        known = self._clock.note_stepping(update.optimizer)
        if self._ended is not None and known.trains_model and not self._trails(update, known):
            self._finish_ended()
        if samples := self._updated_by(update, known):
            targets = self._clock.targets(update.optimizer)
            for sample in samples:
                sample.update_begins(update, targets, self._clock.rates(update.optimizer))

    def _follow_update(self, update: Update) -> int:
        """The number of steps that it ends comes back."""
        known, step = self._clock.note_stepping(update.optimizer), self.numbers.step
        if known.trains_model:
            self.has_updated = True
            self._recorder.note_update(update, step, self._trails(update, known))
            known.note_update(step - self._trails(update, known))
            self._schedule.add(known.step_to_make_up(step))
        if not self.is_idle and (known.trains_model or (update.scaler and update.scaler is self._recorder.scaler)):
            self._pass_on(update, known)
        return self._clock.count(update.optimizer, known) if known.trains_model and self._ends_at_updates else 0

    def _pass_on(self, update: Update, known: OptimizerRecord) -> None:
        owners, current = self._updated_by(update, known), self._sample
        targets = self._clock.targets(update.optimizer) if known.trains_model else Targets()
        for sample in self._all_samples():
            sample.update_ended(update, targets, sample in owners)
        if current is not None and known.trains_model:
            self._trailed_at = None if current in owners else current.progress
            if self._ends is StepEnd.TRAINER and current.updated_by.issuperset(map(id, self._clock.optimizers)):
                # More updates in the same batch, as in truncated backpropagation through time, are not pooled.
                current.layers.measures_calls = False
        if self._ended is not None and not self._awaits_more(self._ended):
            self._finish_ended()

    def _trails(self, update: Update, known: OptimizerRecord) -> bool:
        return bool(self._ends_at_updates and known.trails and not self._clock.is_clock(update.optimizer))

    def _all_samples(self) -> list[Sample]:
        own = (self._sample, self._flight, self._ended.sample if self._ended else None)
        return [*filter(None, own), *self._recorder.captures]

    def _updated_by(self, update: Update, known: OptimizerRecord) -> list[Sample]:
        """The samples that take their parameters' figures from this update."""
        if not known.trains_model:
            return []
        ended = self._ended.sample if self._ended else None
        own = [ended] if self._trails(update, known) else [self._sample, self._flight]
        return [*filter(None, own), *self._recorder.captures]
