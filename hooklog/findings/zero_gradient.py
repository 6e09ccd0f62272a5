"""The graph is whole, but all that comes back along it is zeros."""

from collections.abc import Iterator, Mapping

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.origins import origin_of_change
from hooklog.findings.streaks import Persistence
from hooklog.findings.trace import LOSS, Symptom, Trace
from hooklog.stats.evidence import WEIGHT_CORNER
from hooklog.stats.summary import Array

KIND = "no_gradient"

# Zero-initialised layers wake one after the other, a step each, and the first step of a warm-up moves nothing.
_STEPS_TO_WAKE = 10
# A policy may go for many batches without a reward.
_STEPS_WITH_NO_SIGNAL = 100
# Weight decay shrinks all weights by one share. Rounding adds up to this much of that change.
_DECAY_TOLERANCE = 0.05


class ZeroGradient:
    """The first layers get zeros while there is a loss, or no layer has ever got anything else."""

    def __init__(self, limits: Thresholds) -> None:
        self._patience = limits.patience
        self._cut, self._silence = Persistence(), Persistence()
        self._has_learnt = False
        self._first_weights: Mapping[str, Array] = {}

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        self._first_weights = self._first_weights or trace.report[WEIGHT_CORNER]
        if not trace.gradients:
            return
        zeros = next((index for index, gradient in enumerate(trace.gradients) if gradient), len(trace.gradients))
        self._has_learnt |= zeros < len(trace.gradients)
        if zeros == len(trace.gradients) and not trace.loss:
            # A hinge that is satisfied, or a batch with no advantage, has no loss either.
            yield from self._never_any(trace)
            return
        streak = self._cut.advance(trace.step, zeros > 0)
        if streak and streak.has_lasted(self._patience, _STEPS_TO_WAKE):
            row = trace.graded[zeros - 1]
            layer, place = origin_of_change(trace, row, 0.0)
            message = (
                f"The gradient at {row.name} and every layer before it is exactly zero. It is lost {place}. Look "
                f"there for a rounding, a sign, a clamp, a ReLU or a factor of zero. This has held for {streak}."
            )
            yield Symptom(KIND, layer, row.position, message, streak.since)

    def _never_any(self, trace: Trace) -> Iterator[Symptom]:
        first, now = self._first_weights, trace.report[WEIGHT_CORNER]
        pairs = [(first[name], now[name]) for name in first.keys() & now.keys() if first[name].shape == now[name].shape]
        self._has_learnt |= any(trace.parameter_gradients.values()) or any(_has_learnt(*pair) for pair in pairs)
        streak = self._silence.advance(trace.step, not self._has_learnt)
        if pairs and streak and streak.has_lasted(self._patience, _STEPS_WITH_NO_SIGNAL):
            message = (
                f"No gradient has been other than zero in {streak}, and the weights have not learnt between them. "
                f"Look in the loss of {trace.the_backward} for a mask or a weight that is all zeros, for rewards "
                "that are all equal, or for a target that is the model's own output."
            )
            yield Symptom(KIND, LOSS, -1, message, streak.since)


def _has_learnt(before: Array, now: Array) -> bool:
    """Steps between the samples had gradients, since these weights have changed by more than decay."""
    change = (now - before).astype(np.float64).ravel()
    weights = before.astype(np.float64).ravel()
    decay = weights * (change @ weights / (weights @ weights or 1.0))
    return bool(np.linalg.norm(change - decay) > _DECAY_TOLERANCE * np.linalg.norm(change))
