"""The life of a step: its number, whether it is sampled, which updates belong to it, and when it is finished.

Public methods are entered from the training loop, and do their work under the guard. Inside a CUDA graph's capture
nothing really runs, so there they do nothing.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from hooklog.core.steps.schedule import Due, Schedule
from hooklog.core.steps.step import Phase, Step
from hooklog.core.steps.updates import Update
from hooklog.stats.records import Loss

# Every step needs these, and before Python 3.12 looking up an Enum's member is slow.
_RUNNING, _OVER, _NOT_DUE = Phase.RUNNING, Phase.OVER, Due.NO


class Stepper:
    """Moves one watcher from step to step. It holds the step under way, and the one before while that awaits more."""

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
        self._guard, self._run, self._backwards = guard, guard.run, recorder.backwards
        self._in_training_step, self._under_a_trainer = steps.in_training_step, steps.ends is StepEnd.TRAINER
        self._ends_at_updates, self._ends_by_hand = steps.ends is StepEnd.OPTIMIZER, steps.ends is StepEnd.USER
        self._missing_updates = MissingUpdates(recorder, clock, guard.problems)
        self.numbers = StepNumbers(steps, schedule.restart)
        self._step = self._previous = self._no_step = Step(_OVER)
        self._backwards.is_between_steps = True
        self.first_ended: int | None = None
        self._last_written: int | None = None
        self._last_ended: int | None = None
        self._lone_optimizer: Callable[[], Any] = lambda: None
        """The model's only optimizer, while its updates follow lone passes."""
        self._lone_record = OptimizerRecord((0, 0), False)
        self._change: tuple[Config, Callable[[], None]] | None = None

    @property
    def has_updated(self) -> bool:
        """Whether an optimizer has updated the model in the step under way."""
        return self._step.has_updated

    # Where steps begin and end.

    def begin(self, number: int) -> None:
        """A Trainer calls this for each micro-batch. A step takes the number of its last."""
        self._run("attaching hooks", self._begin, number)

    def pause(self) -> None:
        """Between a Trainer's micro-batches."""
        self._run("removing hooks", self._move_to, Phase.PAUSED)

    def end(self) -> None:
        """For a Trainer, which says itself when the next one begins."""
        if self._run("finishing a step", self._end_for_a_trainer):
            self._at_boundary()

    @internals.never_compiled
    def advance(self) -> None:
        """End this step and begin the next."""
        if self._run("finishing a step", self._advance, 1):
            self._at_boundary()

    def _begin(self, number: int) -> None:
        phase = self._step.phase
        goes_on = phase is Phase.PAUSED or (phase is _RUNNING and number == self.numbers.step)
        if not goes_on:
            self._end()
        self.numbers.step = number
        self._move_to(_RUNNING) if goes_on else self._open()

    def _move_to(self, phase: Phase) -> None:
        if self._step.phase is not _OVER:
            self._step.phase = phase
        self._listen()

    def _end_for_a_trainer(self) -> bool:
        try:
            self._end()
        finally:
            self._listen()
        return True

    def _advance(self, steps: int) -> bool:
        numbers = self.numbers
        if steps > 1:
            # A new optimizer has taken over as the clock. What was recorded meanwhile spans several steps.
            self._sample_the_next_instead()
            self._recorder.scalars.take_over(numbers.step, steps)
            numbers.step += steps - 1
        try:
            if numbers.counter is not None:
                self._run("reading the step counter", numbers.read_counter)
            self._end()
        finally:
            numbers.step += numbers.stride
            self._open()
        return True

    def sample_next(self, may_be_this_step: bool = True) -> None:
        step = self._step
        if step.sample is not None and step.sample.is_empty:
            return
        has_begun = self._under_a_trainer or step.sample is not None or self._recorder.has_had_a_backward
        if has_begun or not may_be_this_step or not self._run("attaching hooks", self._open_late):
            self._schedule.request()

    def configure(self, config: Config, on_change: Callable[[], None]) -> None:
        """From the next step that has not had a forward. In a plain loop that one may be open already."""
        self._change = config, on_change
        self.reopen()

    def reopen(self) -> None:
        """Let the step under way take up a change of settings, unless it has had a forward."""
        if not (self._under_a_trainer or self._has_begun):
            self._run("changing settings", self._reopen)

    @property
    def _has_begun(self) -> bool:
        return self._recorder.has_had_a_backward or not all(sample.is_empty for sample in self._step.samples)

    def _reopen(self) -> None:
        if self._step.due in (Due.REQUESTED, Due.LATE) or (self._step.sample and not self._change):
            self._schedule.request()
        self._step.discard()
        self._open()
        if self._step.sample is not None:
            self._step.due = Due.LATE  # a forward that no hook saw may have come

    @internals.never_compiled
    def log(self, name: str, value: Any) -> None:
        if not internals.is_tracing():
            self._run(f"keeping the logged value {name!r}", self._recorder.log, name, value, self._step.phase is _OVER)

    def go_on_from(self, number: int) -> None:
        self._step.discard()
        self._schedule.restart()
        self._step, self._last_ended = self._no_step, None
        self.flush()
        self._recorder.forget_steps()
        self.begin(number)

    def send_losses(self) -> None:
        """Send the losses of the steps that have ended. This waits for the device, and not for the disk."""
        self._run("sending the loss", self._send_interim_losses)
        self._recorder.hand_over(wait=True)

    def flush(self, is_last: bool = False) -> None:
        self._run("finishing a sample", self._send_what_has_ended, is_last)
        self._recorder.hand_over(wait=True)

    def _send_what_has_ended(self, is_last: bool) -> None:
        """Between the updates of two optimizers, the step that the first has ended is not finished."""
        last = self._last_ended
        is_open = not is_last and self._ends_at_updates and last is not None and self._clock.is_due_to_follow(last)
        if not is_open:
            self._finish_previous()
            self._listen()
        self._recorder.send_scalars(self.numbers.step, but_the_last=is_open)

    def close(self) -> None:
        """Finish a step under way too, if anything of it was recorded."""
        self._run("finishing a sample", self._finish_previous)
        if self._step.phase is not _OVER:
            self._run("finishing a sample", self._end_early)
        self.flush(is_last=True)

    def _end_early(self) -> None:
        step, recorder, sample = self._step, self._recorder, self._step.sample
        # Passes that an optimizer of the last step has used begin no new one.
        has_begun = (
            sample and not sample.is_empty and (sample.updated_by or sample.progress != step.progress_at_late_update)
        )
        if has_begun or recorder.scalars.has_open:
            self.numbers.read_counter()
            recorder.step_ended(self.numbers.step)
        if sample is None or not has_begun or self.numbers.step == self._last_written:
            return
        if self._ends_at_updates and self._missing_updates.spans_many_steps(sample, self.numbers.step):
            return recorder.count_dropped(self.numbers.step)
        step.sample = None
        recorder.finish_step(sample, self.numbers.step, awaits_optimizers=False)

    def abandon(self) -> None:
        for step in (self._previous, self._step):
            step.discard()
            step.phase = _OVER

    # A step's samples.

    def _open(self) -> None:
        recorder, number = self._recorder, self.numbers.step
        self._step, self._backwards.is_between_steps = (step := Step(_RUNNING)), False
        if self._change is not None and not recorder.captures:
            (config, on_change), self._change = self._change, None
            if (sample := self._previous.sample) is not None and recorder.records_otherwise(config):
                sample.cut_short()
                self._finish_previous()
            self._schedule.configure(config, self._last_ended)
            recorder.configure(config)
            on_change()
        step.due = self._schedule.take(number)
        if step.due is _NOT_DUE and recorder.is_at_rest:
            return
        if step.due is not _NOT_DUE and recorder.has_room():
            self._open_sample()
        if recorder.flies_at(number):
            step.flight = recorder.open(Purpose.FLIGHT, self._in_training_step, self._check_for_a_clock)
        self._listen()

    def _open_sample(self) -> None:
        purpose = Purpose.STEP_BY_HAND if self._ends_by_hand else Purpose.STEP
        self._step.sample = self._recorder.open(purpose, self._in_training_step, self._check_for_a_clock)

    def _open_late(self) -> bool:
        self._step.due = Due.LATE
        self._open_sample()
        self._listen()
        return True

    def _listen(self) -> None:
        current = self._step.samples if self._step.phase is _RUNNING else []
        self._recorder.listen(
            current + (self._previous.samples if self._previous.phase is Phase.AWAITING_OPTIMIZERS else [])
        )

    @contextmanager
    def unsampled(self) -> Iterator[None]:
        """Forward passes inside the block are no part of the step under way. A capture still records them."""
        self._run("removing hooks", self._recorder.listen, ())
        try:
            yield
        finally:
            self._run("attaching hooks", self._listen)

    def _sample_the_next_instead(self) -> None:
        if self._step.sample is not None:
            self._schedule.request()
        self._step.discard()
        self._listen()

    def _end(self) -> None:
        """Hooks stay as they are until the next step begins, or a Trainer has ended this one."""
        step, recorder = self._step, self._recorder
        if step.phase is _OVER:
            return
        self._step, self._backwards.is_between_steps, step.phase = self._no_step, True, _OVER
        self._last_ended = step.number = self.numbers.step
        if self.first_ended is None:
            self.first_ended = step.number
        try:
            if not self._ends_at_updates:
                recorder.look_for_lapses()
            if self._ends_by_hand and not step.has_updated:
                recorder.count_an_update_by_hand(step.samples)
            recorder.step_ended(step.number)
        finally:
            if step.due is not _NOT_DUE or step.flight or self._previous.sample:
                self._run("finishing a sample", self._end_samples, step)
        if recorder.has_losses_due():
            self._send_interim_losses()
        recorder.hand_over()

    def _send_interim_losses(self) -> None:
        # The loss of an optimizer that steps after the clock's may be yet to come.
        last = self._last_ended or 0
        is_open = self._ends_at_updates and (self._clock.may_follow(last) or self._clock.is_due_to_follow(last))
        is_open |= self._previous.sample is not None
        self._recorder.send_scalars(self.numbers.step, is_interim=True, but_the_last=is_open)

    def _end_samples(self, step: Step) -> None:
        recorder, sample, flight, step.flight = self._recorder, step.sample, step.flight, None
        try:
            self._finish_previous()
            if flight is not None and recorder.is_whole(flight):
                recorder.finish(flight, step.number)
            if sample is None or not recorder.is_whole(sample):
                if step.due is not _NOT_DUE:
                    recorder.count_dropped(step.number)
            elif step.due is Due.LATE and sample.lacks_layers:
                self._schedule.request()
            elif step.number != self._last_written:  # the user's counter may stand still
                self._last_written, self._previous = step.number, step
                recorder.has_unfinished_sample = True
                sample.clock_ticked()
                self._see_what_is_awaited(sample)
        finally:
            if flight is not None:
                flight.close()
            if step is not self._previous:
                step.discard()

    def _see_what_is_awaited(self, sample: Sample) -> None:
        """`sample` is the previous step's, which is finished as soon as nothing is."""
        if self._ends_at_updates and (sample.is_in_a_backward or self._recorder.awaits_an_optimizer(sample)):
            self._previous.phase = Phase.AWAITING_OPTIMIZERS
        elif self._ends_at_updates and sample.parameters is not None and sample.parameters.awaits_copy_back:
            self._previous.phase = Phase.AWAITING_WEIGHTS
            sample.stop_following_backwards()
        else:
            self._finish_previous()

    def _finish_previous(self) -> None:
        step = self._previous
        sample, step.sample, step.phase = step.sample, None, _OVER
        if sample is not None:
            self._recorder.finish_step(sample, step.number, awaits_optimizers=not self._ends_by_hand)
            for known in () if step.due is Due.EXTRA else self._clock.missed_by(sample.updated_by):
                self._schedule.add(known.step_to_make_up(step.number + self._ends_at_updates))

    def _check_for_a_clock(self) -> None:
        sample = self._step.sample or self._step.flight
        if sample and self._ends_at_updates and self._missing_updates.gives_up_on(sample, self.numbers.step):
            self._sample_the_next_instead()
            self._guard.problems.deliver()

    # Updates. Those of every optimizer in the process come here, each on its own thread.

    def scaler_unscales(self, scaler: Any, optimizer: Any) -> None:
        self._run("reading the loss scale", self._note_scale, scaler, optimizer)

    def update_begins(self, update: Update) -> None:
        lone = self._backwards.lone
        is_lone = lone is not None and lone.call is None and update.optimizer is self._lone_optimizer()
        if not is_lone or (lone.is_made and not lone.is_intact()):  # type: ignore[union-attr]
            self._run("reading weights", self._show_update, update)

    def update_ended(self, update: Update) -> None:
        lone = self._backwards.lone
        is_lone = lone is not None and lone.is_made and update.optimizer is self._lone_optimizer()
        if self._run("following an optimizer", self._follow_lone_update if is_lone else self._follow_update, update):
            self._at_boundary()

    def _follow_lone_update(self, update: Update) -> bool:
        """What `_follow_update` comes to, where no sample is open and the update has used a lone pass."""
        recorder, step, numbers, lone = self._recorder, self._step, self.numbers, self._backwards.lone
        is_plain = step.phase is _RUNNING and step.due is _NOT_DUE and update.scaler is None
        if lone is None or not is_plain or recorder.has_lapsed():
            return self._follow_update(update)
        lone.is_made, known, number = False, self._lone_record, numbers.step
        known.last_step, known.period = number, 1
        recorder.observer.update_ended(update, number)
        recorder.scalars.open.losses.append(Loss(lone.terms))
        if not self._ends_at_updates:
            step.has_updated = True
            return False
        self._clock.ticks += 1
        if self._change or numbers.counter or self._schedule.may_take(number + 1) or recorder.has_more_to_send():
            return self._advance(1)
        recorder.step_ended(number)
        self._last_ended, numbers.step = number, number + 1
        return True

    def _note_scale(self, scaler: Any, optimizer: Any) -> None:
        """The loop may go on to step the optimizer itself, and the scaler is then not seen again."""
        known = self._clock.note_stepping(optimizer)
        if known.trains_model:
            self._clock.names_held(optimizer, known)
            self._backwards.note_scale(scaler, known.names or None)
        elif self._backwards.thread == threading.get_ident() and (
            scaler is self._recorder.scaler or not self._clock.optimizers
        ):
            self._backwards.note_scale(scaler, None)
        for sample in self._all_samples() if known.trains_model else ():
            sample.unscales(optimizer)

    def _show_update(self, update: Update) -> None:
        known = self._clock.note_stepping(update.optimizer)
        if not known.trains_model:
            return
        cleared, is_assigned = self._backwards.update_begins(self._clock.names_held(update.optimizer, known))
        if self._previous.sample is not None and not self._is_after_clock(update, known):
            self._finish_previous()
            self._listen()
        if (self._backwards.listeners or self._previous.sample) and (samples := self._updated_by(update, known)):
            targets = self._clock.targets(update.optimizer, known)
            for sample in samples:
                sample.update_begins(update, targets, self._clock.rates(update.optimizer), cleared, is_assigned)

    def _follow_update(self, update: Update) -> bool:
        """Gives whether the update has ended a step."""
        recorder, step, known = self._recorder, self._step, self._clock.note_stepping(update.optimizer)
        if not known.trains_model:
            # A scaler that the model shares with another may change its scale after that one's update.
            if update.scaler is not None and update.scaler is recorder.scaler:
                self._backwards.note_scale(update.scaler, None)
                for sample in self._all_samples():
                    sample.update_ended(update, Targets(), [], is_own=False)
            return False
        recorder.look_for_lapses()
        samples = self._all_samples() if self._backwards.listeners or self._previous.sample else ()
        targets = self._clock.targets(update.optimizer, known) if samples else None
        used, after_clock = self._backwards.use(known.names, update.scaler), self._is_after_clock(update, known)
        if step.phase is not _OVER:
            step.has_updated, recorder.scaler, number = True, update.scaler, self.numbers.step
            recorder.count_losses(used, after_clock)
            recorder.observer.update_ended(update, number)
            known.note_update(number - after_clock)
            if known.was_missed:
                self._schedule.add(known.step_to_make_up(number))
        if targets is not None:
            owners = self._updated_by(update, known)
            for sample in samples:
                self._run("reading gradients", sample.update_ended, update, targets, used, sample in owners)
            self._after_a_sampled_update(owners)
        if steps := self._ends_at_updates and self._clock.count(update.optimizer, known):
            self._advance(steps)
        else:
            recorder.hand_over()
        is_lone = len(used) == 1 and used[0][0].calls == 1 and update.scaler is None and self._previous.sample is None
        if is_lone and len(self._clock.optimizers) == 1:
            self._lone_optimizer, self._lone_record = weakref.ref(update.optimizer), known
            self._backwards.expect_lone_passes(known.names)
        return bool(steps)

    def _after_a_sampled_update(self, owners: list[Sample]) -> None:
        if (sample := self._step.sample) is not None:
            self._step.progress_at_late_update = None if sample in owners else sample.progress
            if self._under_a_trainer and sample.updated_by.issuperset(map(id, self._clock.optimizers)):
                # More updates in the same batch, as in truncated backpropagation through time, are not pooled.
                sample.layers.measures_calls = False
        if self._previous.sample is not None:
            self._run("finishing a sample", self._see_what_is_awaited, self._previous.sample)
            self._listen()

    def _is_after_clock(self, update: Update, known: OptimizerRecord) -> bool:
        return bool(self._ends_at_updates and known.after_clock and not self._clock.is_clock(update.optimizer))

    def _all_samples(self) -> list[Sample]:
        return [*self._step.samples, *self._previous.samples, *self._recorder.captures]

    def _updated_by(self, update: Update, known: OptimizerRecord) -> list[Sample]:
        """The samples that take their parameters' figures from this update."""
        return [
            *(self._previous if self._is_after_clock(update, known) else self._step).samples,
            *self._recorder.captures,
        ]
