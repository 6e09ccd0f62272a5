"""The figures of every step, sampled or not: its loss, and what the user logs. They wait here to be sent."""

import time
from dataclasses import replace

from hooklog.schema import metrics
from hooklog.stats.readings import Number
from hooklog.stats.records import Loss, StepScalars

MAX_WAITING = 4096


class ScalarLog:
    """A row for each step that has not been sent."""

    def __init__(self) -> None:
        self.waiting: list[StepScalars] = []
        self.open = StepScalars()
        """The row of the step under way."""
        self._ended = StepScalars()
        self._is_ended_waiting = False
        self._trailing: list[list[Loss]] = []
        """The losses of each update that has followed the clock's. They belong to the step that it ended."""

    @property
    def has_open(self) -> bool:
        return bool(self.open.losses or self.open.logged)

    @property
    def latest(self) -> list[StepScalars]:
        return [replace(self._ended, losses=[*self._ended.losses], logged={})]

    def add_losses(self, losses: list[Loss], after_clock: bool = False) -> None:
        if not after_clock:
            self.open.losses += losses
        elif len(self._trailing) < MAX_WAITING:
            self._trailing.append(losses)

    def log(self, name: str, value: Number, to_ended: bool) -> None:
        """Between a Trainer's steps a value goes `to_ended`, unless that step has been sent with one of its name."""
        row = self._ended if to_ended and self._ended.step is not None else self.open
        if row is self._ended and not self._is_ended_waiting:
            if name in row.logged or (name == metrics.LOSS and row.losses):
                return
            row = self._ended = StepScalars(row.step, row.wall_time, logged={name: [] for name in row.logged})
            self.waiting.append(row)
            self._is_ended_waiting = True
        row.logged.setdefault(name, []).append(value)

    def end_step(self, step: int) -> None:
        if self._trailing:
            self._join_trailing()
        row, self.open = self.open, StepScalars()
        if step != self._ended.step:  # the user's counter may stand still
            row.step, row.wall_time = step, time.time()
            self._ended, self._is_ended_waiting = row, True
            self.waiting.append(row)

    def take_over(self, first: int, steps: int) -> None:
        """The latest updates did not trail the clock after all. Each was a step of a new one."""
        own, self._trailing = self._trailing[-steps:], self._trailing[:-steps]
        logged, self.open = self.open.logged, StepScalars()
        for step, losses in enumerate(own[:-1], first + steps - len(own)):
            self.add_losses(losses)
            self.end_step(step)
        self.open = StepScalars(losses=own[-1] if own else [], logged=logged)

    def _join_trailing(self) -> None:
        if self._is_ended_waiting:
            self._ended.losses += [loss for losses in self._trailing for loss in losses]
        self._trailing = []

    def take(self, but_the_last: bool = False) -> list[StepScalars]:
        """`but_the_last` leaves the latest step, to which more may be added."""
        if but_the_last and self._is_ended_waiting:
            rows, self.waiting = self.waiting[:-1], self.waiting[-1:]
        else:
            self._join_trailing()
            rows, self.waiting, self._is_ended_waiting = self.waiting, [], False
        return [row for row in rows if row.losses or row.logged]
