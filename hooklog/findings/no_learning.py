"""The updates are made, and cannot teach: nothing is trainable, the loss is a constant, or a warm-up crawls."""

import math
from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.stalled import KIND
from hooklog.findings.trace import MODEL, Symptom, Trace

# Nearer to 0 than this is a surrogate loss, such as GRPO's, whose value says nothing and whose gradient is all.
_AS_GOOD_AS_ZERO = 1e-4
# A healthy preference loss stays at ln 2 for the first steps of a warm-up. Rounded to 16 bits, it does for longer.
_STEPS_AT_ONE_VALUE, _STEPS_AT_A_ROUNDED_VALUE = 40, 400
# A rate that keeps one value for this many updates is stepped by epochs.
_LEAST_STAIR = 10
# Nobody warms up over this many epochs on purpose.
_TOO_MANY_EPOCHS = 100
# The rises of a linear warm-up agree to this share.
_SAME_RISE = 0.01


def nothing_trainable(trace: Trace) -> Iterator[Symptom]:
    if trace.evidence.is_all_frozen:
        message = (
            f"No parameter of the model or of its optimizer requires a gradient, so {trace.the_update} changes "
            "nothing. Look for a call that freezes the model after the adapter or head is added, such as "
            "prepare_model_for_kbit_training(), or for an adapter that was loaded without is_trainable=True."
        )
        yield Symptom(KIND, MODEL, -1, message)


def slow_warm_up(trace: Trace) -> Iterator[Symptom]:
    if (stairs := trace.evidence.rate_stairs) is None:
        return
    (since, start), (first_step, first), (second_step, second) = stairs.rates
    rise, steps = second - first, second_step - first_step
    if rise <= 0 or steps < _LEAST_STAIR or not math.isclose(first - start, rise, rel_tol=_SAME_RISE):
        return
    if (rises := round((stairs.target - start) / rise)) >= _TOO_MANY_EPOCHS:
        message = (
            f"The learning rate rises by {rise:.3g} once in {steps:,} steps, and is {second:.3g} at step "
            f"{second_step}. It will take {rises:,} such rises to reach {stairs.target:.3g}, so a warm-up in steps is "
            f"being stepped once an epoch. Call scheduler.step() after each {trace.the_update}; under Lightning, "
            'give the scheduler "interval": "step".'
        )
        yield Symptom(KIND, MODEL, -1, message, since)


class ConstantLoss:
    """The loss keeps one value while the batches change. Where the gradient is zero, `no_gradient` says more."""

    def __init__(self, limits: Thresholds) -> None:
        self._batches: dict[object, int] = {}
        """The latest sample's, and the latest before it that was different, each with its step."""

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        batch = next((call.fingerprint for call in trace.batch.model_calls), ())
        if batch and batch not in self._batches:
            self._batches = dict([*self._batches.items()][-1:]) | {batch: trace.step}
        plateau = trace.plateau
        if plateau is None or abs(plateau.loss) < _AS_GOOD_AS_ZERO or not trace.largest_gradient:
            return
        has_changed = sum(step >= plateau.since for step in self._batches.values()) > 1
        is_rounded = plateau.loss == float(np.float16(plateau.loss))
        if has_changed and plateau.steps >= (_STEPS_AT_A_ROUNDED_VALUE if is_rounded else _STEPS_AT_ONE_VALUE):
            name = ", which is ln 2," if math.isclose(plateau.loss, math.log(2), rel_tol=_SAME_RISE) else ""
            message = (
                f"The loss has been {plateau.loss:.6g}{name} at each of {plateau.steps:,} steps, though the batches "
                f"change. So the model's output cancels out of the loss of {trace.the_backward}. See whether a "
                "reference, teacher or target network is the trained model itself, or shares its weights."
            )
            yield Symptom(KIND, MODEL, -1, message, plateau.since)
