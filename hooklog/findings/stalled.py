"""The weights have stopped moving, though the loop goes on."""

from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.streaks import Persistence
from hooklog.findings.trace import MODEL, Symptom, Trace
from hooklog.probes.learning_rates import RATE
from hooklog.schema import metrics, tags
from hooklog.stats.evidence import GRAD_CORNER, WEIGHT_CORNER
from hooklog.stats.summary import Array

KIND = "stalled"

# A rate below this share of its peak moves nothing, and no schedule ends there on purpose.
_AS_GOOD_AS_ZERO = 1e-6
# The end of a decay to 0 is a small share of the run before it.
_LEAST_STEPS_AT_ZERO, _LEAST_SHARE_AT_ZERO = 100, 0.1
# Within this many steps a weight that has a gradient moves, unless its updates round away.
_STEPS_TO_MOVE = 40
# The share of unmoved weights that is a finding, and how many it takes to estimate that.
_UNMOVED, _LEAST_WEIGHTS = 0.5, 64
# Under a smaller loss scale, clipping before unscaling looks like ordinary clipping.
_LEAST_SCALE = 256
# Nobody clips on purpose to a norm this small, nor to one this large.
_TINY_CLIP, _HUGE_CLIP = 3e-3, 100
# Ordinary clipping seldom cuts a gradient by this factor.
_DEEP_CUT = 30


def no_update(trace: Trace) -> Iterator[Symptom]:
    count, changes = trace.evidence.backwards_with_no_update, trace.report[WEIGHT_CORNER].values()
    if count and changes and not any(change.any() for change in changes):
        message = (
            f"After {count:,} backward passes no optimizer has stepped, and the weights have not changed. Call "
            f"optimizer.step() after {trace.the_backward}; a scheduler's step() does not do it."
        )
        yield Symptom(KIND, MODEL, -1, message)


class RateAtZero:
    """The learning rate has stayed at 0, or as good as, for longer than a schedule's end would."""

    def __init__(self, limits: Thresholds) -> None:
        self._peak = 0.0
        self._at_zero = Persistence()

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        if not (rates := trace.report[RATE]):
            return
        rate = max(rates.values())
        self._peak = max(self._peak, rate)
        streak = self._at_zero.advance(trace.step, rate <= _AS_GOOD_AS_ZERO * self._peak)
        if streak and streak.steps >= max(_LEAST_STEPS_AT_ZERO, _LEAST_SHARE_AT_ZERO * streak.since):
            if self._peak:
                state = f"has fallen from {self._peak:.3g} to {rate:.3g} at step {trace.step}, and stayed near 0"
                cause = "a schedule in epochs may be stepped for each batch, or be shorter than the run"
            else:
                state, cause = "has been 0", "a warm-up in steps may be stepped once an epoch, or never"
            message = (
                f"The learning rate {state} for {streak.steps:,} steps. Look at scheduler.step() after "
                f"{trace.the_update}: {cause}."
            )
            yield Symptom(KIND, MODEL, -1, message, streak.since)


class GradientsLost:
    """Gradients are cleared, or clipped to next to nothing, between the backward and the update."""

    def __init__(self, limits: Thresholds) -> None:
        self._patience, self._cleared = limits.patience, Persistence()

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        totals, scale = trace.report.figures[tags.OVERVIEW], trace.report.scale or 1.0
        made, given = totals.get(metrics.TOTAL_GRAD_NORM, 0.0), totals.get(metrics.STEPPED_GRAD_NORM)
        is_cleared = trace.evidence.cleared_before_update or (given == 0 and made > 0)
        # A loop may zero the gradients of a bad batch now and then.
        if (streak := self._cleared.advance(trace.step, is_cleared)) and streak.has_lasted(self._patience + 1):
            message = (
                f"The gradients are cleared between {trace.the_backward} and {trace.the_update}, so the optimizer "
                "gets none. Move zero_grad() to before the backward pass."
            )
            yield Symptom(KIND, MODEL, -1, message)
        elif given and scale >= _LEAST_SCALE and given < min(made / _DEEP_CUT, _TINY_CLIP, _HUGE_CLIP / scale):
            message = (
                f"The gradient's norm is {made:.3g}, and the optimizer is given {given:.3g}, which is "
                f"{given * scale:.3g} over the loss scale of {scale:g}. So it was clipped while still scaled. Call "
                f"scaler.unscale_(optimizer) before clipping, ahead of {trace.the_update}."
            )
            yield Symptom(KIND, MODEL, -1, message)


class UpdatesRoundAway:
    """Finds 16-bit weights whose updates round away.

    This is judged once, at the full learning rate: late in a run, updates are rightly too small to matter.
    """

    def __init__(self, limits: Thresholds) -> None:
        self._start: tuple[int, float, dict[str, Array]] | None = None
        self._is_judged = False

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        dtypes, report = trace.evidence.weight_dtypes, trace.report
        weights = {name: corner for name, corner in report[WEIGHT_CORNER].items() if dtypes.get(name)}
        if self._is_judged or report.overflowed or not weights or not (rate := max(report[RATE].values(), default=0)):
            return
        if self._start is None or rate > self._start[1]:
            self._start = (trace.step, rate, weights)  # a warm-up is not over
        step, first_rate, before = self._start
        if trace.step - step < _STEPS_TO_MOVE:
            return
        self._is_judged = True
        gradients = report[GRAD_CORNER]
        names = [
            name for name in weights if name in gradients and np.shape(before.get(name, ())) == weights[name].shape
        ]
        unmoved = [same for name in names for same in (weights[name] == before[name])[gradients[name] != 0]]
        if len(unmoved) >= _LEAST_WEIGHTS and (share := np.mean(unmoved)) >= _UNMOVED and rate >= first_rate / 2:
            message = (
                f"Of the {len(unmoved):,} {dtypes[names[0]]} weights looked at that have a gradient, {share:.0%} have "
                f"not changed from step {step} to step {trace.step}: at a learning rate of {first_rate:.3g}, "
                f"{trace.the_update} makes updates that round away. Keep the weights in float32 and use autocast, or "
                "use stochastic rounding."
            )
            yield Symptom(KIND, MODEL, -1, message, step)
