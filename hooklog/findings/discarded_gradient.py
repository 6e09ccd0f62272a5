"""Most of a step's backward passes are cleared before its update."""

from collections.abc import Iterator

from hooklog.config import Thresholds
from hooklog.findings.streaks import Persistence
from hooklog.findings.trace import MODEL, Symptom, Trace
from hooklog.schema import metrics, tags

# Rounding alone makes the norm that the optimizer is given exceed the last pass's by up to this factor.
_ROUNDING = 1.01


class DiscardedGradient:
    """Tells micro-batches that are lost from passes that are cleared on purpose."""

    def __init__(self, limits: Thresholds) -> None:
        self._patience, self._discarding = limits.patience, Persistence()

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        made, cleared = trace.evidence.backwards, trace.evidence.cleared_backwards
        if not trace.batch.model_calls or trace.report.overflowed:
            return
        # Half are cleared where two networks take turns, and under sharpness-aware minimisation.
        is_most = made / 2 < cleared < made
        streak = self._discarding.advance(trace.step, is_most and not _has_another_use(trace))
        if streak and streak.has_lasted(self._patience):
            message = (
                f"At step {trace.step}, {cleared:,} of {made:,} backward passes on different batches are cleared "
                f"before {trace.the_update}, so the update learns from {made - cleared:,}. Call zero_grad() once for "
                f"each update, and not before each {trace.the_backward}."
            )
            yield Symptom("discarded_gradient", MODEL, -1, message, streak.since)


def _has_another_use(trace: Trace) -> bool:
    """An attack wants its input's gradient. Other loops go over one batch again, or add up the gradients by hand."""
    calls, totals = trace.batch.model_calls, trace.report.figures[tags.OVERVIEW]
    # The first call's statistics may be those of all calls together.
    is_one_batch = len({call.fingerprint for call in calls[1:]}) < 2
    given, made = totals.get(metrics.STEPPED_GRAD_NORM, 0.0), totals.get(metrics.TOTAL_GRAD_NORM, 0.0)
    return is_one_batch or any(call.wants_gradient for call in calls) or given > _ROUNDING * made
