"""The loss of every step: when it leaps, and how it came to be non-finite."""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hooklog.schema import metrics
from hooklog.stats.records import StepFigures

_COMPARED, _LEAST_COMPARED = 100, 20
# How many steps show whether a leap was a spike, or the start of another task.
_AFTERMATH = 20


@dataclass
class Leap:
    step: int
    loss: float
    usual: float
    most: float
    """The median and the greatest of the losses before it."""
    is_plain: bool
    """It is a spike whatever follows."""
    after: list[float] = field(default_factory=list)

    @property
    def is_spike(self) -> bool:
        peak, later = max([self.loss, *self.after]), self.after[len(self.after) // 2 :]
        return self.is_plain or (bool(later) and statistics.median(later) <= max(2 * self.most, peak / 10))


class Onset(NamedTuple):
    """The first of a run of non-finite losses."""

    step: int
    before: list[float]
    was_climbing: bool


class LossHistory:
    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._recent: deque[float] = deque(maxlen=_COMPARED)
        self._first: float | None = None
        self._highest, self._count = 0.0, 0
        self._leap: Leap | None = None
        self.leaps: list[Leap] = []
        """Those that began in the latest steps that were added."""
        self.latest_leap: Leap | None = None
        self.spikes: list[Leap] = []
        self.onset: Onset | None = None
        """The earliest that nobody has taken."""
        self.is_nonfinite = False

    def add(self, rows: Iterable[StepFigures], is_last: bool = False) -> None:
        """With `is_last`, no more steps may come, so a leap is judged by what has followed it."""
        self.leaps, self.spikes = [], []
        for row in rows:
            if (loss := row.values.get(metrics.LOSS)) is None:
                continue
            if math.isfinite(loss):
                self._add_finite(row.step, loss)
            elif not self.is_nonfinite:
                self.onset, self._leap = self.onset or Onset(row.step, [*self._recent], self._is_climbing()), None
            self.is_nonfinite = not math.isfinite(loss)
        if is_last and self._leap is not None and self._leap.is_spike:
            self.spikes.append(self._leap)

    def _add_finite(self, step: int, loss: float) -> None:
        if (leap := self._leap) is not None:
            leap.after.append(loss)
            if len(leap.after) >= _AFTERMATH:
                self._leap = None
                self.spikes += [leap] if leap.is_spike else []
        elif len(self._recent) >= _LEAST_COMPARED and loss >= 1.5 * self._recent[-1]:
            self._leap = self._leap_to(step, loss)
            self.leaps += [self._leap] if self._leap else []
            self.latest_leap = self._leap or self.latest_leap
        self._first = loss if self._first is None else self._first
        self._highest = max(self._highest, loss)
        self._recent.append(loss)
        self._count += 1

    def _leap_to(self, step: int, loss: float) -> Leap | None:
        # The first half of a young run is its steep start.
        recent = [*self._recent][-max(_LEAST_COMPARED, self._count // 2) :]
        # A loss that can be negative, such as a critic's or a policy's, has no scale to judge by.
        if loss <= 1.5 * (most := max(recent)) or min(self._recent) < 0:
            return None
        usual = statistics.median(recent)
        if loss - usual < self._factor * (most - usual):
            return None
        if 0 < most <= 1.5 * usual:
            # Smooth, as under large batches. It must undo a real part of what was learnt.
            return Leap(step, loss, usual, most, True) if loss - usual >= 0.1 * self._highest else None
        # Late in training a hard batch has many times the usual loss, yet less than the untrained model had.
        if loss < self._highest or not (loss >= 1 or loss >= 100 * most):
            return None
        # A lasting leap to far above where training began is a change of task, such as a first reward.
        return Leap(step, loss, usual, most, 1 <= loss <= 10 * self._highest)

    def _is_climbing(self) -> bool:
        recent = [*self._recent]
        earlier = recent[: max(1, len(recent) // 2)]
        return len(recent) > 1 and recent[-1] > max(3 * abs(max(earlier)), self._first or 0.0)
