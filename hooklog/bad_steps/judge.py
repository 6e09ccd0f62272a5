"""Tell a bad step by its loss, with the rule that makes the `loss_spike` finding."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable

from hooklog.bad_steps.attempts import Attempt
from hooklog.bad_steps.keeper import Case
from hooklog.findings.loss_history import Leap, LossHistory, Onset
from hooklog.schema import metrics
from hooklog.stats.records import StepFigures

MOST_SPIKES_IN_A_ROW = 100


class Judge:
    """Follows each optimizer's losses, as `keep_bad_steps` and `stop_on_bad_step` need them."""

    def __init__(self, spike_factor: float | None, keep: Callable[[Case, Attempt], None]) -> None:
        """With no `spike_factor`, no spike is a bad step."""
        self._factor, self._keep = spike_factor, keep
        self._histories: dict[frozenset[str], LossHistory] = defaultdict(self._new_history)
        self._leaps: dict[frozenset[str], tuple[Leap, Attempt]] = {}
        """Those that the next steps may yet show to be a new task or a fresh start."""
        self._refused: Counter[frozenset[str]] = Counter()
        self._has_died = False

    def _new_history(self) -> LossHistory:
        return LossHistory(self._factor or math.inf, is_prompt=True)

    def add(self, attempt: Attempt, shares_weights: bool) -> None:
        """An update that was not stopped. Ranks that share weights all die of one rank's batch."""
        if (loss := attempt.loss) is None:
            return
        history = self._histories[attempt.optimizer]
        self._refused[attempt.optimizer] = 0
        history.add([StepFigures(attempt.step, 0.0, {metrics.LOSS: loss})])
        spikes, (leap, earlier) = history.take_spikes(is_last=False), self._leaps.get(attempt.optimizer, (None, None))
        if leap is not None and earlier is not None and not history.is_following(leap):
            del self._leaps[attempt.optimizer]
            # The finding of a NaN that cuts a spike short tells of the climb itself.
            if spikes or (not math.isfinite(loss) and leap.is_spike):
                self._keep(Case(earlier.step, leap.loss, leap, has_finding=bool(spikes)), earlier)
        for leap in history.leaps if self._factor else ():
            self._leaps[attempt.optimizer] = leap, attempt
        has_died, is_dead = self._has_died, attempt.has_dead_weights
        # A scaler skips the update, so that the next NaN is news again.
        self._has_died = not math.isfinite(loss) and (is_dead or not attempt.has_scaler)
        if not (math.isfinite(loss) or has_died or (is_dead and shares_weights)):
            self._keep(Case(attempt.step, loss, has_dead_weights=is_dead), attempt)

    def settle(self) -> None:
        """No more steps may come, so each leap is judged by what has followed it, and counts if nothing has."""
        for optimizer, (leap, attempt) in list(self._leaps.items()):
            if not leap.after or self._histories[optimizer].take_spikes(is_last=True):
                del self._leaps[optimizer]
                self._keep(Case(attempt.step, leap.loss, leap), attempt)

    def leap_at(self, attempt: Attempt, loss: float) -> Leap | None:
        """For an update that is yet to be made. No later step can be waited for, so every leap counts."""
        return self._histories[attempt.optimizer].would_leap(attempt.step, loss) if self._factor else None

    def onset_at(self, attempt: Attempt) -> Onset:
        """How the loss came to this NaN."""
        return self._histories[attempt.optimizer].onset_at(attempt.step)

    def note_refusal(self, attempt: Attempt, leap: Leap) -> bool:
        """True once the loss has stayed up for so long that it is taken as the new level."""
        self._histories[attempt.optimizer].pass_over(leap)
        self._refused[attempt.optimizer] += 1
        if has_moved := self._refused[attempt.optimizer] >= MOST_SPIKES_IN_A_ROW:
            del self._histories[attempt.optimizer], self._refused[attempt.optimizer]
        return has_moved
