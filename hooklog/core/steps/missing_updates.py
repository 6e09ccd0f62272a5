"""A plain loop in which no optimizer steps the model never ends a step, and its first sample would stay open."""

from hooklog.core.steps.clock import Clock
from hooklog.core.steps.recorder import Recorder
from hooklog.core.steps.sample import Sample
from hooklog.problems import Problems

MAX_BACKWARDS_WITHOUT_STEP = 1000
MAX_PASSES_WITHOUT_STEP = 100_000
_SUSPICIOUS_BACKWARDS = 20
# Accumulation never clears gradients. So many cleared ones are enough to ask whether the weights have moved.
_THROWN_AWAY = 200

_NO_STEP = (
    "the model keeps training, but no optimizer has stepped its parameters, so no step has ended. If you update "
    "them by hand or through copies, pass manual_step=True and call watcher.step(), or pass optimizer=."
)


class MissingUpdates:
    def __init__(self, recorder: Recorder, clock: Clock, problems: Problems) -> None:
        self._recorder, self._clock, self._problems = recorder, clock, problems
        self._has_asked = False

    def gives_up_on(self, sample: Sample, step: int) -> bool:
        if self._clock.ticks or self._clock.optimizers:
            return False
        is_over = sample.backward_count >= MAX_BACKWARDS_WITHOUT_STEP
        if is_over or (self._recorder.losses.thrown_away >= _THROWN_AWAY and not self._has_asked):
            self._has_asked = True
            self._recorder.send_lack_of_updates(sample, step)
        if is_over := is_over or sample.layers.passes.count >= MAX_PASSES_WITHOUT_STEP:
            self._recorder.count_dropped(0)
            self._problems.warn("no step", f"{_NO_STEP} Recording is off until one does.")
        return is_over

    def at_close(self, sample: Sample, step: int) -> None:
        if self._clock.optimizers or sample.backward_count < _SUSPICIOUS_BACKWARDS:
            return
        if sample.parameters is None or not sample.parameters.consumed:  # which has a warning of its own
            self._problems.warn("no step", _NO_STEP)
        if self._recorder.losses.thrown_away >= _SUSPICIOUS_BACKWARDS:
            self._recorder.send_lack_of_updates(sample, step)
