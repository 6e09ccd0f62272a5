"""The loss of every step: when it leaps, when training starts afresh, and how the loss came to be non-finite."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hooklog.schema import metrics
from hooklog.stats.records import StepFigures

# Fewer losses say too little of their own noise, and older ones belong to an earlier stage of training.
_LEAST_COMPARED, _COMPARED = 20, 100
# How many steps show whether a leap was a spike, a fresh start, or the start of another task.
_AFTERMATH = 20
# The median of so many of the latest losses is where a falling loss now stands.
_LEVEL = 5
# Losses within this factor of one another are of one size. So a leap exceeds it, and a smooth loss stays within it.
_SAME_SIZE = 1.5
# A loss within this factor of the greatest before a leap has come back.
_BACK = 2
# A loss this many times another is of another order.
_FAR = 10
# Momentum spreads one bad update over about this many steps, so a leap may take as long.
_LONGEST_CLIMB = 10
# A smooth loss that is nearly gone leaps many times over and loses nothing. A spike undoes this share of the highest.
_LEAST_UNDONE = 0.1
# An untrained classifier's loss is about this or more. A noisy loss below it may be that of a first reward.
_UNTRAINED = 1.0
# A loss that has risen to this many times its earlier size before a NaN was diverging.
_DIVERGING = 3
# Rounding in float32 leaves one value this far from itself.
_SAME_VALUE = 1e-6
_MOST_RETURNS = 1000


@dataclass
class Leap:
    """A loss far above those before it, and the losses that followed."""

    step: int
    loss: float
    usual: float
    most: float
    """The median of the losses before it, and the most that their noise reached."""
    is_plain: bool
    """It is a spike even if the loss stays up."""
    began: int
    """The step at which the loss first rose above `most`. It is before `step` where the leap was a climb."""
    after: list[tuple[int, float]] = field(default_factory=list)
    """Each later step with its loss."""

    @property
    def peak(self) -> tuple[int, float]:
        return max([(self.step, self.loss), *self.after], key=lambda entry: entry[1])

    @property
    def was_back_at_once(self) -> bool:
        return bool(self.after) and all(loss <= _BACK * self.most for _, loss in self.after)

    @property
    def has_come_back(self) -> bool:
        later = [loss for _, loss in self.after[len(self.after) // 2 :]]
        return bool(later) and statistics.median(later) <= max(_BACK * self.most, self.peak[1] / _FAR)

    @property
    def is_spike(self) -> bool:
        """Another task brings its new loss at once, and learning lowers that. Damage makes the loss climb on."""
        return self.is_plain or self.has_come_back or self.peak[1] >= _FAR * self.loss or self._climbs_again()

    def _climbs_again(self) -> bool:
        losses = [loss for _, loss in self.after]
        return len(losses) > _LEVEL and statistics.median(losses[-_LEVEL:]) >= _FAR * max(self.most, losses[0])


class Onset(NamedTuple):
    """The first of a run of non-finite losses."""

    step: int
    before: list[tuple[int, float]]
    """The steps before it, with their losses."""
    was_climbing: bool


class Plateau(NamedTuple):
    """The latest losses, which all have one value."""

    since: int
    loss: float
    steps: int


class LossHistory:
    """Follows the loss step by step. Rows may come in batches of any size, and give the same verdicts."""

    def __init__(self, factor: float, is_prompt: bool = False) -> None:
        """With `is_prompt`, a leap is judged as soon as the loss is back, so that another may follow closely."""
        self._factor, self._is_prompt = factor, is_prompt
        self._recent: deque[float] = deque(maxlen=_COMPARED)
        """Spikes that are over are left out, so that one does not hide the next."""
        self._latest: deque[tuple[int, float]] = deque(maxlen=_COMPARED)
        self._opening: list[float] = []
        """The run's first losses."""
        self._highest, self._count = 0.0, 0
        self._climb: list[tuple[int, float]] = []
        """The latest losses, while each is above all of `_recent`."""
        self._leap: Leap | None = None
        self._spikes: list[Leap] = []
        self._aftermath_left = 0
        """Steps that remain of the aftermath of a spike that has been judged early."""
        self._returns: deque[int] = deque(maxlen=_MOST_RETURNS)
        self.leaps: list[Leap] = []
        """Those that began in the latest steps that were added."""
        self.latest_leap: Leap | None = None
        self.fresh_start: int | None = None
        """The latest step from which the loss repeated the run's first ones."""
        self.latest: float | None = None
        self._plateau, self._lowest = Plateau(0, math.nan, 0), math.inf
        self.onset: Onset | None = None
        """The earliest that nobody has taken."""
        self._is_nonfinite = False

    def add(self, rows: Iterable[StepFigures]) -> None:
        self.leaps = []
        for row in rows:
            if (loss := row.values.get(metrics.LOSS)) is None:
                continue
            if math.isfinite(loss):
                self._add_finite(row.step, loss)
            elif not self._is_nonfinite:
                self.onset = self.onset or self.onset_at(row.step)
                self._leap, self._climb = None, []
            self._is_nonfinite, self.latest = not math.isfinite(loss), loss

    def onset_at(self, step: int) -> Onset:
        return Onset(step, [*self._latest], self._is_climbing())

    def take_spikes(self, is_last: bool) -> list[Leap]:
        """With `is_last`, no more steps may come, so a leap is judged by what has followed it."""
        spikes, self._spikes, leap = self._spikes, [], self._leap
        return [*spikes, leap] if is_last and leap and leap.is_spike and not self._repeats_opening(leap) else spikes

    @property
    def plateau(self) -> Plateau | None:
        """None for a floor that the loss has come down to, such as a regulariser's once a hinge is satisfied."""
        is_floor = self._lowest < math.inf and self._plateau.loss <= self._lowest + _LEAST_UNDONE * abs(self._lowest)
        return self._plateau if self._plateau.steps > 1 and not is_floor else None

    def _follow_plateau(self, step: int, loss: float) -> None:
        since, level, steps = self._plateau
        if math.isclose(loss, level, rel_tol=_SAME_VALUE):
            self._plateau = Plateau(since, level, steps + 1)
        else:
            self._plateau, self._lowest = Plateau(step, loss, 1), min(self._lowest, level)

    def was_back_at_the_start(self, step: int) -> bool:
        """That step's loss was nearer to the run's first ones than to those just before it."""
        return step in self._returns

    def _add_finite(self, step: int, loss: float) -> None:
        self._follow_plateau(step, loss)
        if len(self._latest) >= _LEAST_COMPARED:
            level = sum(self._latest[-back][1] for back in range(1, _LEVEL + 1)) / _LEVEL
            if abs(loss - self._opening[0]) < abs(loss - level):
                self._returns.append(step)
        if self._leap is not None:
            self._leap.after.append((step, loss))
            is_back = self._is_prompt and loss <= min(_BACK * self._leap.most, self._leap.loss / _SAME_SIZE)
            if is_back:
                self.pass_over(self._leap)
            if is_back or len(self._leap.after) >= _AFTERMATH:
                self._judge(self._leap)
        elif not self._is_above_all(loss):
            self._accept([*(earlier for _, earlier in self._climb), loss])
        elif leap := self._leap_to(step, loss):
            self._leap = self.latest_leap = leap
            self.leaps.append(leap)
        elif self._aftermath_left:
            pass  # it would hide the next spike
        elif len(self._climb) < _LONGEST_CLIMB:
            self._climb.append((step, loss))
        else:
            self._accept([*(earlier for _, earlier in self._climb), loss])
        if len(self._opening) <= _AFTERMATH:
            self._opening.append(loss)
        self._latest.append((step, loss))
        self._aftermath_left = max(0, self._aftermath_left - 1)

    def _is_above_all(self, loss: float) -> bool:
        return len(self._recent) >= _LEAST_COMPARED and loss > self._recent[-1] and loss > max(self._compared())

    def would_leap(self, step: int, loss: float) -> Leap | None:
        """The leap that this finite loss would be. The history is left as it is."""
        return self._leap_to(step, loss) if self._leap is None and self._is_above_all(loss) else None

    def pass_over(self, spike: Leap) -> None:
        """High losses in the rest of its aftermath are left out of the history, as those of any spike are."""
        self._aftermath_left = _AFTERMATH + 1 - len(spike.after)

    def is_following(self, leap: Leap) -> bool:
        """Whether the steps after this leap have yet to show what it was."""
        return self._leap is leap

    def _accept(self, losses: list[float]) -> None:
        self._recent.extend(losses)
        self._highest, self._climb = max([self._highest, *losses]), []
        self._count += len(losses)

    def _judge(self, leap: Leap) -> None:
        losses = [*(earlier for _, earlier in self._climb), leap.loss, *(loss for _, loss in leap.after)]
        if self._repeats_opening(leap):
            self.fresh_start, self.latest_leap = leap.step, None
        elif leap.is_spike:
            self._spikes.append(leap)
            if losses[-1] <= _BACK * leap.most:
                losses = [loss for loss in losses if loss <= leap.most]
        self._leap = None
        self._accept(losses)

    def _repeats_opening(self, leap: Leap) -> bool:
        """The weights were drawn or loaded anew, as for each fold of a cross-validation."""
        first, again = _levels(self._opening), _levels([leap.loss, *(loss for _, loss in leap.after)])
        is_alike = all(max(pair) <= _SAME_SIZE * min(pair) for pair in zip(first, again))
        return bool(again) and min(first[0], again[0]) > leap.most and is_alike

    def _compared(self) -> list[float]:
        """The first half of a young run is its steep start."""
        return [*self._recent][-max(_LEAST_COMPARED, self._count // 2) :]

    def _leap_to(self, step: int, loss: float) -> Leap | None:
        """Given a loss above all that it is compared with."""
        # A loss that can be negative, such as a critic's or a policy's, has no scale to judge by.
        if min(self._recent) < 0:
            return None
        recent, began = self._compared(), self._climb[0][0] if self._climb else step
        usual, most = _level_and_noise(recent)
        # Healthy losses swell too, as a rate warms up or two networks compete, so a climb must go further.
        is_sudden = loss >= _SAME_SIZE * max(most, self._latest[-1][1])
        if not (is_sudden or loss >= _FAR * most) or loss - usual < self._factor * (most - usual):
            return None
        if 0 < most <= _SAME_SIZE * usual:
            is_real = loss - usual >= _LEAST_UNDONE * self._highest
            return Leap(step, loss, usual, most, True, began) if is_real else None
        # Late in training a hard batch has many times the usual loss, yet less than the untrained model had.
        if loss < self._highest or (loss < _UNTRAINED and loss < _FAR**2 * most):
            return None
        return Leap(step, loss, usual, most, _UNTRAINED <= loss <= _FAR * self._highest, began)

    def _is_climbing(self) -> bool:
        losses = [loss for _, loss in self._latest]
        earlier = losses[: max(1, len(losses) // 2)]
        return len(losses) > 1 and losses[-1] > max(_DIVERGING * abs(max(earlier)), self._opening[0])


def _levels(losses: Sequence[float]) -> list[float]:
    return [statistics.median(losses[at - _LEVEL : at]) for at in range(_LEVEL, len(losses) + 1, _LEVEL)]


def _level_and_noise(losses: Sequence[float]) -> tuple[float, float]:
    """Where the loss stands, and how high its noise reaches.

    In a loss that is still falling, the distance from the median to the greatest is its descent and not its noise.
    There the noise is the most that any loss lay from the few before it.
    """
    usual, most = statistics.median(losses), max(losses)
    half = len(losses) // 2
    # A slow descent stays within its own noise. In a loss that spans more, as much may be a wave that will come back.
    earlier = sorted(losses[:half])[half // 4 if most <= _BACK * min(losses) else 0]
    if statistics.median(losses[half:]) >= earlier:
        return usual, most
    levels = [statistics.median(losses[at - _LEVEL : at]) for at in range(_LEVEL, len(losses) + 1)]
    noise = max(abs(loss - level) for loss, level in zip(losses[_LEVEL:], levels))
    return (levels[-1], levels[-1] + noise) if noise < most - usual else (usual, most)
