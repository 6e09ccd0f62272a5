"""Which steps are sampled."""

import enum
from collections.abc import Callable
from time import perf_counter

from hooklog.config import Config
from hooklog.core.steps.numbering import Steps

# Hooks also cost what they cannot time: PyTorch's slower call path, and a colder cache.
_UNTIMED = 1.5
# A fresh scaler may skip a dozen steps while it finds its scale. A run that always overflows gets no more.
_MAX_REPLACEMENTS = 32


class Due(enum.Enum):
    """Why a step is sampled."""

    NO = enum.auto()
    SCHEDULED = enum.auto()
    EXTRA = enum.auto()
    """For an optimizer that the scheduled samples miss."""
    REQUESTED = enum.auto()
    LATE = enum.auto()
    """Requested once the step had begun, so perhaps after its forward."""


_NO = Due.NO  # every step needs it, and before Python 3.12 looking up an Enum's member is slow


class Schedule:
    """Decides, as each step begins, whether to sample it."""

    def __init__(self, config: Config, seconds_spent: Callable[[], float | None], steps: Steps) -> None:
        """`seconds_spent` is None while unknown."""
        self._seconds_spent, self._steps = seconds_spent, steps
        self._replacements = 0
        self._is_requested = False
        self._extras: set[int] = set()
        self.configure(config, None)

    def configure(self, config: Config, last_step: int | None) -> None:
        """For the steps after `last_step`."""
        self._config, interval = config, self._steps.log_interval
        self._every = self._steps.every if self._steps.every and config.every_is_default else config.every
        # Samples move to the steps that Lightning logs, wherever that puts a loss beside each of them.
        self._shift = int(interval > 1 and self._every % interval == 0)
        self._period = None if last_step is None else (last_step + self._shift) // self._every
        self._last_sample: float | None = None
        self._began: tuple[float, float] | None = None

    def restart(self) -> None:
        """The next step is the first one watched."""
        self._period = None
        self._extras.clear()

    def request(self) -> None:
        """The next step to begin is due, whatever else holds."""
        self._is_requested = True

    def add(self, step: int | None) -> None:
        """This step is due as well."""
        if step is not None:
            self._extras.add(step)

    def may_take(self, step: int) -> bool:
        return self._is_requested or bool(self._extras) or (step + self._shift) // self._every != self._period

    def take(self, step: int) -> Due:
        # Entering a new period, not hitting a multiple: a user's own counter may move in strides.
        period = (step + self._shift) // self._every
        if not self.may_take(step):
            return _NO
        is_due = (self._period is None or period > self._period) and step >= self._config.start
        reached = {extra for extra in self._extras if extra <= step}
        self._period, self._extras, now = period, self._extras - reached, perf_counter()
        if not (self._is_requested or ((is_due or reached) and self._is_rested(now) and self._is_affordable(now))):
            return _NO
        due = Due.REQUESTED if self._is_requested else Due.SCHEDULED if is_due else Due.EXTRA
        self._is_requested, self._last_sample = False, now
        return due

    def note_overflow(self, overflowed: bool) -> None:
        """A step that a scaler skipped has no gradients to show, so a later one is sampled in its place."""
        self._replacements = self._replacements + 1 if overflowed else 0
        self._is_requested |= 0 < self._replacements <= _MAX_REPLACEMENTS

    def _is_rested(self, now: float) -> bool:
        least = self._config.min_seconds
        return least is None or self._last_sample is None or now - self._last_sample >= least

    def _is_affordable(self, now: float) -> bool:
        """Each sample is paid for by the training time that follows it."""
        budget = self._config.budget
        if budget is None:
            return True
        spent = self._seconds_spent()
        if spent is None or (self._began and (spent - self._began[1]) * _UNTIMED > budget * (now - self._began[0])):
            return False
        self._began = (now, spent)
        return True
