"""The weights have stopped moving, though the loop goes on."""

from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.trace import MODEL, Symptom, Trace
from hooklog.probes.learning_rates import RATE
from hooklog.schema import metrics, tags
from hooklog.stats.evidence import GRAD_CORNER, WEIGHT_CORNER
from hooklog.stats.summary import Array

KIND = "stalled"

_AS_GOOD_AS_ZERO = 1e-6
# The end of a decay to 0 is a small share of the run before it.
_LEAST_STEPS_AT_ZERO, _LEAST_SHARE_AT_ZERO = 100, 0.1
_STEPS_TO_MOVE, _LEAST_WEIGHTS = 40, 64


def no_update(trace: Trace) -> Iterator[Symptom]:
    count, changes = trace.evidence.backwards_with_no_update, trace.report[WEIGHT_CORNER].values()
    if count and changes and not any(change.any() for change in changes):
        message = (
            f"After {count:,} backward passes no optimizer has stepped, and the weights have not changed. Call "
            f"optimizer.step() after {trace.the_backward}; a scheduler's step() does not do it."
        )
        yield Symptom(KIND, MODEL, -1, message)


class RateAtZero:
    def __init__(self, limits: Thresholds) -> None:
        self._peak = 0.0
        self._since: int | None = None

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        if not (rates := trace.report[RATE]):
            return
        rate = max(rates.values())
        self._peak = max(self._peak, rate)
        if rate > _AS_GOOD_AS_ZERO * self._peak:
            self._since = None
            return
        self._since = since = trace.step if self._since is None else self._since
        if trace.step - since >= max(_LEAST_STEPS_AT_ZERO, _LEAST_SHARE_AT_ZERO * since):
            past = f"has fallen from {self._peak:.3g} to {rate:.3g}, and stayed near 0" if self._peak else "has been 0"
            message = (
                f"The learning rate {past} for {trace.step - since:,} steps. Look at scheduler.step() after "
                f"{trace.the_update}: a schedule in epochs may be stepped for each batch, or be shorter than the run."
            )
            yield Symptom(KIND, MODEL, -1, message, since)


class GradientsLost:
    """Between the backward and the update."""

    def __init__(self, limits: Thresholds) -> None:
        self._patience, self._streak = limits.patience, 0

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        totals, scale = trace.report.figures[tags.OVERVIEW], trace.report.scale or 1.0
        made, given = totals.get(metrics.TOTAL_GRAD_NORM, 0.0), totals.get(metrics.STEPPED_GRAD_NORM)
        is_cleared = trace.evidence.cleared_before_update or (given == 0 and made > 0)
        # A loop may zero the gradients of a bad batch now and then.
        self._streak = self._streak + 1 if is_cleared else 0
        if self._streak > self._patience:
            message = (
                f"The gradients are cleared between {trace.the_backward} and {trace.the_update}, so the optimizer "
                "gets none. Move zero_grad() to before the backward pass."
            )
            yield Symptom(KIND, MODEL, -1, message)
        elif given and scale >= 256 and given < min(made / 30, 3e-3) and given * scale <= 100:
            message = (
                f"The gradient's norm is {made:.3g}, and the optimizer is given {given:.3g}, which is "
                f"{given * scale:.3g} over the loss scale of {scale:g}. So it was clipped while still scaled. Call "
                f"scaler.unscale_(optimizer) before clipping, ahead of {trace.the_update}."
            )
            yield Symptom(KIND, MODEL, -1, message)


class UpdatesRoundAway:
    """It is judged once, at the full learning rate: late in a run, updates are rightly too small to matter."""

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
        if len(unmoved) >= _LEAST_WEIGHTS and (share := np.mean(unmoved)) >= 0.5 and rate >= first_rate / 2:
            message = (
                f"Of the {len(unmoved):,} {dtypes[names[0]]} weights looked at that have a gradient, {share:.0%} have "
                f"not changed in {trace.step - step} steps: at a learning rate of {rate:.3g}, {trace.the_update} makes "
                "updates that round away. Keep the weights in float32 and use autocast, or use stochastic rounding."
            )
            yield Symptom(KIND, MODEL, -1, message, step)
