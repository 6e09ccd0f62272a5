"""How an adapter's steps are ended and numbered."""

import enum
import operator
from collections.abc import Callable
from dataclasses import dataclass


class StepEnd(enum.Enum):
    """What ends a step."""

    OPTIMIZER = enum.auto()
    USER = enum.auto()
    TRAINER = enum.auto()


@dataclass(frozen=True)
class Steps:
    """An adapter's account of its steps: what ends one, how they are numbered, and the default interval."""

    ends: StepEnd
    first: int = 0
    counter: Callable[[], int] | None = None
    every: int | None = None
    log_interval: int = 0
    """Lightning's logging interval. Lightning logs at steps 49, 99 and so on."""
    in_training_step: Callable[[], bool] = lambda: False


class StepNumbers:
    """The number of the step under way. With a counter of the user's, that is a guess until the step ends."""

    def __init__(self, steps: Steps, on_going_back: Callable[[], None]) -> None:
        self.step, self.stride, self.counter = steps.first, 1, steps.counter
        self._on_going_back = on_going_back
        self._last_counted: int | None = None

    def current(self) -> int:
        return self.step if self.counter is None else operator.index(self.counter())

    def read_counter(self) -> None:
        if self.counter is not None:
            self.step = self.current()
            if self._last_counted is not None:
                self.stride = max(0, self.step - self._last_counted)
                if self.step < self._last_counted:
                    self._on_going_back()
            self._last_counted = self.step
