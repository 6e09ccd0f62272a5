"""Make a file and a finding of a bad step."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hooklog.bad_steps import files, ranking
from hooklog.bad_steps.attempts import Attempt
from hooklog.bad_steps.birth import Birth
from hooklog.bad_steps.ranking import Examples, Ranking
from hooklog.core.model import topology
from hooklog.findings import loss_events, loss_spike, nonfinite
from hooklog.findings.loss_events import LossEvent
from hooklog.findings.loss_history import Leap, Onset
from hooklog.findings.trace import INPUT, LOSS
from hooklog.outbox import Outbox
from hooklog.problems import Problems
from hooklog.schema.bad_steps import FOLDER, BadStep
from hooklog.schema.documents import Finding
from hooklog.sinks.folders import Folder

MAX_FILES = 5
_TOO_MANY = (
    f"the batches of the first {MAX_FILES} bad steps have been kept, so that of step {{step}} and later ones are not."
)
_GONE = (
    "step {step} was bad, and its batch had given way to later ones before the device told its loss. A loop that "
    "reads its loss now and then stays near enough to the device."
)
_UNSEEN = (
    "step {step} was bad, and no call of the model was seen to lead to its loss, so no batch is kept. Call the model "
    "or its parts as modules, and not through .forward(), a functional copy or a CUDA graph."
)
_NO_FOLDER = "rank 0 does not watch, so this rank has no folder for the batch of step {step}."
_STOPPED = "The update was not made."
_DEAD = "The weights were already non-finite, so this batch is not the cause. stop_on_bad_step=True would stop earlier."
_DIVERGED = "Training has diverged: lower the learning rate, warm it up, or clip the gradients."

Contents = Sequence[Mapping[str, Any]]
Examine = Callable[[Contents, Sequence[Examples], Ranking], tuple[Birth | None, int]]
"""Looks for where a NaN was born. The number of that micro-batch comes with it."""


@dataclass
class Case:
    """A bad step, from the verdict on its loss until its file is written."""

    step: int
    loss: float | None
    leap: Leap | None = None
    """None for a NaN."""
    has_finding: bool = True
    has_dead_weights: bool = False
    onset: Onset | None = None
    examine: Examine | None = None
    """Only a step that was stopped has this."""
    examples: list[int] = field(default_factory=list)
    layer: str = LOSS
    message: str = ""
    path: str | None = None

    @property
    def kind(self) -> str:
        return nonfinite.KIND if self.leap is None else loss_spike.KIND


class Keeper:
    """Holds one watcher's cases while their batches leave the device, and then hands them to the background thread."""

    def __init__(self, outbox: Outbox, problems: Problems) -> None:
        self._outbox, self._problems = outbox, problems
        self.landing: deque[tuple[Case, files.ToHost, bool]] = deque()
        """Each with whether it gets a file."""
        self._files = 0

    def keep(self, case: Case, attempt: Attempt) -> None:
        batches, has_room = attempt.batches, self._files < MAX_FILES
        if not has_room:
            self._problems.warn("many bad steps", _TOO_MANY.format(step=case.step))
        elif not batches and not attempt.was_too_large:
            cause = _GONE if attempt.was_dropped else _UNSEEN
            self._problems.warn(cause, cause.format(step=case.step))
        # An error names its examples and its layer, with or without a file.
        wanted = batches if has_room or case.examine is not None else []
        self._files += bool(batches) and has_room
        self.landing.append((case, files.ToHost([one.contents() for one in wanted]), bool(batches) and has_room))

    def hand_over(self, wait: bool = False) -> None:
        while self.landing and (contents := self.landing[0][1].landed(wait)) is not None:
            case, _, gets_a_file = self.landing.popleft()
            examples = list(map(ranking.examples_of, contents))
            found, birth = self._rank(case, contents, examples)
            case.layer = LOSS if birth is None else birth.layer
            saved = files.micro_batches(contents, examples) if gets_a_file else []
            case.examples, case.message = found.examples, " ".join(filter(None, [_story(case, birth), found.words]))
            rank = topology.rank_and_world()[0] if topology.is_distributed() else None
            self._outbox.add_loss_event(partial(self._write, case, found.words, birth, saved, rank))

    def _rank(self, case: Case, contents: Contents, examples: list[Examples]) -> tuple[Ranking, Birth | None]:
        if case.leap is not None:
            return ranking.for_a_spike(examples), None
        found = ranking.for_a_nan(examples)
        if found.holder == "input":
            return found, Birth(INPUT, f"The model's input holds non-finite values. {nonfinite.CHECK_THE_DATA}")
        birth, number = (None, 0) if case.examine is None else case.examine(contents, examples, found)
        if case.has_dead_weights:
            return Ranking([], "" if birth else _DEAD), birth
        if birth is None or birth.flags is None or examples[number].is_singled_out:
            return found, birth
        # At its birth it shows in its own examples, before a batch norm can spread it to all.
        if (flags := ranking.rows_by_example(contents[number], birth.flags)).any():
            examples[number].gives = flags
            found = ranking.for_a_nan(examples)
        return found, birth

    def _write(
        self, case: Case, words: str, birth: Birth | None, saved: list[Any], rank: int | None, folder: Folder | None
    ) -> tuple[LossEvent | None, BadStep | None]:
        """On the background thread."""
        prefix, kept = self._outbox.config.tag_prefix, None
        name = files.name_for(prefix, case.step, rank)
        if saved and folder is None:
            self._problems.warn(_NO_FOLDER, _NO_FOLDER.format(step=case.step))
        elif saved and folder is not None:
            facts = {"step": case.step, "kind": case.kind, "rank": rank or 0, "loss": case.loss}
            contents = {"format": files.FORMAT, **facts, "examples": case.examples, "micro_batches": saved}
            try:
                case.path = files.save(contents, folder, name)
                kept = BadStep(case.step, case.kind, case.examples, f"{FOLDER}/{name}", rank or 0, words, prefix)
            except Exception as error:
                self._problems.fail(f"writing the batch of step {case.step}", error)
        if not case.has_finding:
            return None, kept
        where = "" if kept is None else f"The batch is in {kept.path}."
        stopped = "" if case.examine is None else _STOPPED
        message = " ".join(filter(None, [case.message, stopped, where]))
        note = " ".join(filter(None, [words, where]))
        if rank is not None:
            message, note = loss_events.on_rank(rank, message), f"{loss_events.note_on(rank, case.kind)} {note}".strip()
        finding = Finding(case.kind, case.layer, case.step, message)
        return LossEvent(finding, note, rank or 0, bool(birth or stopped), names_examples=True), kept


def _story(case: Case, birth: Birth | None) -> str:
    if case.leap is not None:
        return loss_spike.leap_in_words(case.leap)
    if case.onset is not None and nonfinite.has_diverged(case.onset, case.layer):
        return f"{nonfinite.story(case.onset)} {_DIVERGED}"
    if birth is not None:
        return birth.evidence
    is_in_the_loss = case.loss is not None and not math.isfinite(case.loss)
    return f"The loss is {case.loss}." if is_in_the_loss else "A gradient is non-finite."
