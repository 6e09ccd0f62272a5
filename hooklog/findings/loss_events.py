"""NaNs and spikes that rank 0's rules cannot see in full: those of other ranks, and those whose batch was kept.

Each comes with a finding of its own, and with a note for the rules' finding of the same step, if they make one. Either
may come first, and one bad step still gives one finding.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from hooklog.findings import loss_spike, nonfinite
from hooklog.findings.diagnoser import Diagnoser
from hooklog.findings.loss_history import Leap, LossHistory, Onset
from hooklog.findings.trace import LOSS
from hooklog.schema.documents import Finding
from hooklog.stats.records import Report

_MOST_NOTES = 4
_REMEMBERED = 64
_KEEP_THE_BATCH = "keep_bad_steps=True would save that rank's batch."


class LossEvent(NamedTuple):
    """One rank's non-finite or leaping loss at one step."""

    finding: Finding
    note: str
    rank: int
    is_complete: bool = False
    """The rules can add nothing to its finding."""
    names_examples: bool = False


def on_rank(rank: int, message: str) -> str:
    return f"On rank {rank}: {message}"


def note_on(rank: int, kind: str) -> str:
    what = "leapt at that step too" if kind == loss_spike.KIND else "is non-finite at that step"
    return f"The loss of rank {rank} {what}."


class RankLosses:
    """Follows the loss of a rank other than 0, which has no rules of its own."""

    def __init__(self, rank: int, factor: float, flies_from: float) -> None:
        """From the step `flies_from` on, the flight recorder reports this rank's NaNs."""
        self._rank, self._losses, self._flies_from = rank, LossHistory(factor), flies_from

    def events_in(self, report: Report) -> list[LossEvent]:
        losses, facts = self._losses, report.facts
        losses.add(report.scalars)
        onset, losses.onset = losses.onset, None
        spikes = losses.take_spikes(is_last=facts.has_no_sample and not facts.is_interim)
        return [
            *map(self._of_a_spike, spikes),
            *([self._of_a_nan(onset)] if onset and onset.step < self._flies_from else []),
        ]

    def _of_a_spike(self, spike: Leap) -> LossEvent:
        return self._event(loss_spike.KIND, spike.began, loss_spike.story(spike))

    def _of_a_nan(self, onset: Onset) -> LossEvent:
        return self._event(nonfinite.KIND, onset.step, nonfinite.story(onset))

    def _event(self, kind: str, step: int, story: str) -> LossEvent:
        finding = Finding(kind, LOSS, step, on_rank(self._rank, f"{story} {_KEEP_THE_BATCH}"))
        return LossEvent(finding, note_on(self._rank, kind), self._rank)


@dataclass
class _Told:
    """A finding that has been reported, and the ranks that its message speaks of."""

    finding: Finding
    ranks: set[int]


class LossEvents:
    """Rank 0's. Every finding passes through here on its way to the register."""

    def __init__(
        self, diagnoser: Diagnoser, report: Callable[[Finding, bool], None], add_note: Callable[[Finding, str], None]
    ) -> None:
        """`report` is also told whether the finding takes the place of a later one of its kind and layer."""
        self.diagnoser, self._report, self._add_note = diagnoser, report, add_note
        self.waiting: list[LossEvent] = []
        """NaNs of steps that the rules have yet to see."""
        self._told: dict[tuple[str, int], _Told] = {}
        self._examined = -1

    def add(self, event: LossEvent) -> None:
        found = event.finding
        if self.diagnoser.mutes(found):
            return
        if (told := self._told.get((found.kind, found.step))) is not None:
            if _adds_to(told.ranks, event):
                told.ranks.add(event.rank)
                self._add_note(told.finding, event.note)
        elif found.kind == loss_spike.KIND:
            if event.names_examples or not self.diagnoser.explains_spike(found.step):
                self._tell(found, {event.rank})
        elif not (event.is_complete or found.step <= self._examined):
            self.waiting.append(event)
        elif (adopted := self.diagnoser.adopt(found)) or event.is_complete or self._is_ahead(found):
            self._tell(adopted or found, {event.rank})

    def _is_ahead(self, found: Finding) -> bool:
        """Data-parallel ranks share a NaN one step after its birth, and word of that may come first."""
        steps = [step for kind, step in self._told if kind == found.kind]
        return bool(steps) and found.step < min(steps)

    def add_finding(self, found: Finding) -> None:
        """One of the rules', or of the flight recorder's."""
        if found.kind == loss_spike.KIND:
            is_told = (found.kind, found.step) in self._told
            self.add(LossEvent(found, note_on(0, found.kind), 0)) if is_told else self._tell(found, {0})
        elif found.kind == nonfinite.KIND:
            self._tell(*self._with_waiting_events(found))
        else:
            self._tell(found, set())

    def _with_waiting_events(self, found: Finding) -> tuple[Finding, set[int]]:
        ranks: set[int] = set()
        due = sorted((one for one in self.waiting if one.finding.step <= found.step), key=lambda one: one.finding.step)
        self.waiting = [one for one in self.waiting if one.finding.step > found.step]
        if due and due[0].finding.step < found.step:
            found, ranks = due[0].finding, {due[0].rank}
        for event in due:
            if event.finding is not found and event.finding.step == found.step and _adds_to(ranks, event):
                ranks.add(event.rank)
                found = with_note(found, event.note)
        return found, ranks

    def examined(self, step: int) -> None:
        """The rules have said all that they will of the steps up to this one."""
        self._examined, waiting, self.waiting = max(step, self._examined), self.waiting, []
        for event in sorted(waiting, key=lambda event: event.finding.step):
            self.add(event)

    def _tell(self, found: Finding, ranks: set[int]) -> None:
        is_ahead = bool(ranks) and self._is_ahead(found)
        if found.kind in (nonfinite.KIND, loss_spike.KIND) and len(self._told) < _REMEMBERED:
            self._told[found.kind, found.step] = _Told(found, ranks)
        self._report(found, is_ahead)


def _adds_to(ranks: set[int], event: LossEvent) -> bool:
    return len(ranks) < _MOST_NOTES and (event.names_examples or event.rank not in ranks)


def with_note(found: Finding, note: str) -> Finding:
    # What a sample says of the loss holds for rank 0 alone.
    message, later = loss_spike.split_off_later(found.message.replace(f" {nonfinite.LOSS_WAS_FINITE}", ""))
    return replace(found, message=f"{message} {note}{later}")
