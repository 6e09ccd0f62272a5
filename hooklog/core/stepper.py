"""The life of a step: when its sample opens, which updates belong to it, and when it is finished."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hooklog.core import topology
from hooklog.core.clock import innermost
from hooklog.core.recorder import Outlet, Recorder
from hooklog.core.sample import Sample
from hooklog.core.schedule import Schedule
from hooklog.core.updates import Update

MAX_BACKWARDS_WITHOUT_STEP = 1000
MAX_PASSES_WITHOUT_STEP = 100_000
_SUSPICIOUS_BACKWARDS = 20

_NO_STEP = (
    "the model keeps training, but no optimizer has stepped its parameters, so no step has ended. If you update "
    "them by hand or through copies, pass manual_step=True and call watcher.step(), or pass optimizer=."
)
_NOTHING_RECORDED = (
    "a sampled step recorded no layer, though the model trained. Likely causes: its layers ran without gradients "
    "or through .forward(), which skips hooks; a CUDA graph or TorchScript replayed them; or torch.compile reused "
    "a graph whose modules all have a replaced forward."
)


class Ends(enum.Enum):
    """What ends a step."""

    OPTIMIZER = enum.auto()
    USER = enum.auto()
    TRAINER = enum.auto()


@dataclass
class _Ended:
    sample: Sample
    step: int


class Stepper:
    def __init__(
        self,
        recorder: Recorder,
        schedule: Schedule,
        outlet: Outlet,
        ends: Ends,
        in_training_step: Callable[[], bool],
    ) -> None:
        self._recorder, self._schedule, self._outlet = recorder, schedule, outlet
        self._ends, self._in_training_step = ends, in_training_step
        self._ends_at_updates = ends is Ends.OPTIMIZER
        self._tools = recorder.tools
        self._sample: Sample | None = None
        self._flight: Sample | None = None
        self._captures: list[Sample] = []
        self._ended: _Ended | None = None
        """A step that the clock has ended, and whose other optimizers are yet to update."""
        self._paused = False
        self._requested = False
        self._is_dropping = False
        self._last_written: int | None = None
        self._overflow_known: int | None = None
        self._trailed = False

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
        self._paused = self._requested = False
        is_due = self._schedule.take(step)
        self._is_dropping = is_due and not self._recorder.has_room(self._outlet)
        if is_due and not self._is_dropping:
            self._open_sample()
        if self._tools.config.flight_recorder and step >= self._tools.config.start:
            self._flight = self._recorder.open(self._in_training_step, self._check_for_a_clock, is_flight=True)
        if not self.is_idle or self._recorder.is_attached:
            self._listen()

    def passes_over(self, step: int) -> bool:
        """Whether `end` would do nothing now, and nor would `begin` for this step."""
        is_at_rest = self.is_idle and not (self._tools.config.flight_recorder or self._recorder.is_attached)
        return is_at_rest and not self._schedule.may_take(step)

    def _open_sample(self) -> None:
        by_hand = self._ends is Ends.USER
        self._sample = self._recorder.open(self._in_training_step, self._check_for_a_clock, updated_by_hand=by_hand)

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
        has_layers = bool(sample.layers.kept.outputs)
        if step == self._last_written or (self._requested and not has_layers and self._tools.selection.layers):
            # The user's counter stood still, or the request came after this step's forward.
            self._schedule.requested |= self._requested and not has_layers
            sample.close()
            return
        if not has_layers and not sample.is_empty and self._tools.selection.layers:
            self._tools.problems.warn("nothing recorded", _NOTHING_RECORDED)
        self._last_written = step
        self._ended = _Ended(sample, step)
        if sample.parameters is not None:
            sample.parameters.clock_ticked()
        if not self._ends_at_updates or not self._awaits_more(sample):
            self._finish_ended()

    def _awaits_more(self, sample: Sample) -> bool:
        if sample.backwards.under_way:
            return True
        waiting = [] if sample.parameters is None else sample.parameters.present().values()
        trainable = sum(parameter.requires_grad for parameter in waiting)
        # Until a search has shown otherwise, a parameter's optimizer may be one that has not stepped yet.
        return trainable > (
            len(self._recorder.unowned(sample)) if trainable and self._recorder.clock.has_searched else 0
        )

    def finish_ended(self) -> None:
        self._finish_ended()
        self._tools.leaf_hooks.tidy()

    def _finish_ended(self) -> None:
        ended, self._ended = self._ended, None
        if ended is not None:
            self._finish(ended.sample, ended.step, awaits_optimizers=self._ends is not Ends.USER)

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
            facts = snapshot.facts
            # Copies land at different steps on different ranks, and all ranks must sample the same ones.
            if not (
                snapshot.is_flight or facts.label or facts.step == self._overflow_known or topology.is_distributed()
            ):
                self._schedule.note_overflow(snapshot.overflowed)
            self._outlet.submit(snapshot)

    def pause(self) -> None:
        """Between a Trainer's batches."""
        self._paused = True
        if self._recorder.is_attached:
            self._listen()

    def resume(self) -> None:
        self._paused = False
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
        if sample is not None and not sample.is_empty and step != self._last_written:
            self._sample = None
            if self._lacks_a_clock() and sample.backward_count >= _SUSPICIOUS_BACKWARDS:
                self._tools.problems.warn("no step", _NO_STEP)
            # After a trailing update, what `.grad` holds came from that optimizer's pass.
            self._finish(sample, step, awaits_optimizers=self._trailed)

    def abandon(self) -> None:
        for sample in (*self._captures, self._ended_sample):
            if sample is not None:
                sample.close()
        self._captures, self._ended = [], None
        self.discard()

    def _listen(self) -> None:
        self._recorder.listen([*(() if self._paused else (self._sample, self._flight)), *self._captures])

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

    def update_begins(self, update: Update) -> None:
        if not self.is_idle:
            for sample in self._updated_by(update):
                sample.update_begins(update)

    def only_ticks(self, update: Update) -> bool:
        """Most updates end one step, of which nothing was recorded. Any other is left for `update_ended`."""
        if not (self._ends_at_updates and self.is_idle and self._recorder.clock.ticks_with(update.optimizer)):
            return False
        self._recorder.scaler = update.scaler
        return True

    def update_ended(self, update: Update) -> int:
        """The number of steps that this update ends."""
        clock = self._recorder.clock
        optimizer = innermost(update.optimizer) if update.scaler is not None else update.optimizer
        known = clock.look_up(optimizer)
        if known.trains_model:
            self._recorder.scaler = update.scaler
        if not self.is_idle:
            settling = self._updated_by(update)
            if known.trains_model or (update.scaler is not None and update.scaler is self._recorder.scaler):
                for sample in (
                    self._sample,
                    self._flight,
                    self._ended_sample,
                    *self._captures,
                ):
                    if sample is not None:
                        sample.update_ended(update, sample in settling)
            if known.trains_model:
                self._trailed = self._sample is not None and self._sample not in settling
            if self._ended is not None and not self._awaits_more(self._ended.sample):
                self.finish_ended()
        return clock.count(optimizer, known) if known.trains_model and self._ends_at_updates else 0

    def _updated_by(self, update: Update) -> list[Sample]:
        """The samples that take their parameters' figures from this update."""
        clock, optimizer = self._recorder.clock, innermost(update.optimizer)
        known = clock.look_up(optimizer)
        if not known.trains_model:
            return []
        trails = self._ends_at_updates and known.trails and not clock.is_clock(optimizer)
        samples = [self._ended_sample] if trails else [self._sample, self._flight]
        return [*(sample for sample in samples if sample is not None), *self._captures]

    # Captures.

    @contextmanager
    def capture(self, label: str, claim_step: Callable[[], int | None]) -> Iterator[None]:
        """`claim_step` gives the step to write at, or None if this label has been written there."""
        guard = self._tools.problems.guard
        sample = None
        with guard("starting a capture"):
            sample = self._recorder.open(lambda: True, lambda: None)
            self._captures.append(sample)
            self._listen()
        try:
            yield
        finally:
            if sample is not None and sample in self._captures:
                with guard("finishing a capture"):
                    self._captures.remove(sample)
                    self._listen()
                    step = None if sample.is_empty else claim_step()
                    if step is not None and self._recorder.has_room(self._outlet):
                        self._recorder.finish(sample, step, label)
                    elif step is not None:
                        self._outlet.count_dropped(step)
                    sample.close()
                    self._tools.leaf_hooks.tidy()
