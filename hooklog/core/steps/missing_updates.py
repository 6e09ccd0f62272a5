"""A plain loop in which no optimizer steps the model never ends a step, and its first sample would stay open."""

from torch.optim import Optimizer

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
    "them by hand or with an optimizer that is not torch's, such as fastai's, pass manual_step=True and call "
    "watcher.step() after each update. If a torch optimizer updates copies of them, pass it as optimizer=."
)


class MissingUpdates:
    """Notices a loop that trains the model with no optimizer update, and warns of it."""

    def __init__(self, recorder: Recorder, clock: Clock, problems: Problems) -> None:
        self._recorder, self._clock, self._problems = recorder, clock, problems
        self._has_asked = False

    def _awaits_an_update(self) -> bool:
        """Only a `torch.optim.Optimizer` runs the hooks by which an update is seen."""
        return any(isinstance(optimizer, Optimizer) for optimizer in self._clock.optimizers)

    def gives_up_on(self, sample: Sample, step: int) -> bool:
        thrown_away = self._recorder.backwards.pending.thrown_away
        if self._clock.ticks or (self._awaits_an_update() and thrown_away < MAX_BACKWARDS_WITHOUT_STEP):
            return False
        is_over = sample.backward_count >= MAX_BACKWARDS_WITHOUT_STEP
        if is_over or (thrown_away >= _THROWN_AWAY and not self._has_asked):
            self._has_asked = True
            self._recorder.send_lack_of_updates(sample, step)
        if is_over := is_over or sample.layers.passes.count >= MAX_PASSES_WITHOUT_STEP:
            self._recorder.count_dropped(0)
            self._problems.warn("no step", f"{_NO_STEP} Recording is off until one does.")
        return is_over

    def spans_many_steps(self, sample: Sample, step: int) -> bool:
        """At close, whether the one open sample has pooled what were really many steps."""
        thrown_away = self._recorder.backwards.pending.thrown_away
        if self._clock.ticks or (self._awaits_an_update() and thrown_away < _SUSPICIOUS_BACKWARDS):
            return False
        # An optimizer of another kind was given, so each pass is likely to have been a step.
        if sample.backward_count < (2 if self._clock.optimizers else _SUSPICIOUS_BACKWARDS):
            return False
        if sample.parameters is not None and sample.parameters.consumed:
            return False  # which has a warning of its own
        self._problems.warn("no step", _NO_STEP)
        if thrown_away >= _SUSPICIOUS_BACKWARDS:
            self._recorder.send_lack_of_updates(sample, step)
        return True
