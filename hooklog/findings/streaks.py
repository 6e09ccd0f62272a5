"""How long something has held without a break."""

from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Streak(NamedTuple):
    """Samples in a row that showed one thing."""

    samples: int
    since: int
    until: int
    """The steps of the first of them and of the latest."""

    @property
    def steps(self) -> int:
        return self.until - self.since

    def has_lasted(self, samples: int = 1, steps: int = 0) -> bool:
        return self.samples >= samples and self.steps >= steps

    def __str__(self) -> str:
        return f"{self.samples:,} samples, from step {self.since} to step {self.until}"


class Streaks(Generic[Key]):
    """The streak of each layer or parameter."""

    def __init__(self) -> None:
        self.running: dict[Key, Streak] = {}

    def advance(self, step: int, holding: Iterable[Key], unjudged: Iterable[Key] = ()) -> dict[Key, Streak]:
        """Returns the streaks that this sample extends or begins. All others end, unless they are `unjudged`."""
        before = self.running
        extended = {key: _extended(before.get(key), step) for key in holding}
        self.running = {key: before[key] for key in unjudged if key in before} | extended
        return extended


class Persistence:
    """The streak of one condition on the whole model."""

    def __init__(self) -> None:
        self._streak: Streak | None = None

    def advance(self, step: int, holds: bool) -> Streak | None:
        self._streak = _extended(self._streak, step) if holds else None
        return self._streak


def _extended(streak: Streak | None, step: int) -> Streak:
    return Streak(1, step, step) if streak is None else Streak(streak.samples + 1, streak.since, step)
