"""`stop_on_bad_step`: judge each update before it is made, and leave the loop able to go on without it."""

import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hooklog.bad_steps import birth, files
from hooklog.bad_steps.attempts import Attempt
from hooklog.bad_steps.ballot import VOTE_SECONDS, Ballot, Vote
from hooklog.bad_steps.birth import Birth
from hooklog.bad_steps.forward_state import SavedBuffers
from hooklog.bad_steps.judge import MOST_SPIKES_IN_A_ROW, Judge
from hooklog.bad_steps.keeper import MAX_FILES, Case, Contents, Keeper
from hooklog.bad_steps.ranking import Examples, Ranking
from hooklog.core import internals
from hooklog.core.model import topology
from hooklog.core.reduce import layouts
from hooklog.core.steps.updates import Update
from hooklog.errors import BadStepError
from hooklog.features import SessionParts
from hooklog.findings import loss_spike, nonfinite
from hooklog.findings.trace import INPUT, LOSS
from hooklog.schema.names import printable

# A rank may be saving a large model meanwhile.
_WRITING_SECONDS = 10 * VOTE_SECONDS
_ABSENT = (
    f"a rank did not come to step {{step}}'s update within {VOTE_SECONDS:.0f} s, so no rank will stop at a bad step "
    "from here on. Bad steps are still kept. With stop_on_bad_step every rank must make the same updates."
)
_NEW_LEVEL = (
    f"{MOST_SPIKES_IN_A_ROW} steps in a row have been stopped as spikes, so from step {{step}} on their loss is taken "
    "as the usual one."
)
_SHARDED = "each rank holds only a part of the weights, so hooklog run does not save them as it stops."
_IN_THE_LOSS = "Every layer's output is finite, so it is born in the loss."
_IN_THE_LOSSES_BACKWARD = "The loss is finite, but its gradient at the model's output is not."


class Stopper:
    """Decides, with the other ranks, whether an update may be made."""

    def __init__(self, parts: SessionParts, keeper: Keeper) -> None:
        self._parts, self._keeper = parts, keeper
        self._run, self._problems, self._selection = parts.guard.run, parts.guard.problems, parts.selection
        self._buffers, self._has_buffers = SavedBuffers(), False
        self._ballot: Ballot | None = None
        self.is_on, self._stops = True, 0
        self._error: BadStepError | None = None
        """Until the next backward, for another optimizer that would use the same gradients."""
        self._left: list[tuple[Tensor, Tensor, int]] = []
        """The stopped step's gradients, each with its parameter and its version."""
        self._scaler_states: list[tuple[dict[int, Any], int]] = []
        # `hooklog run` may make several sessions before it knows the model. Its ranks all have the same settings.
        if topology.rank_and_world()[1] > 1 and not parts.outbox.is_launched:
            self._ballot = Ballot(type(self._selection.model()).__name__)

    def meet_the_ranks(self) -> None:
        """At the first update, for a process group that `watch` could not know of."""
        if self._ballot is None and topology.is_distributed():
            self._ballot = Ballot(type(self._selection.model()).__name__)

    def forward_begins(self) -> None:
        if self.is_on and not self._has_buffers:
            self._has_buffers = True
            self._buffers.save(self._selection.modules())

    def step_ended(self) -> None:
        self._has_buffers = False

    def backward_begins(self) -> None:
        """The error may have jumped past `zero_grad()` and `scaler.update()`. Until now its handler could look."""
        for parameter, gradient, version in self._left:
            if parameter.grad is gradient and internals.version_of(gradient) == version:
                parameter.grad = None
        if self._left:
            # The core has already looked for what the loop cleared.
            pending = self._parts.recorder.backwards.pending
            pending.carried = set()
            pending.drop_missing(self._selection.all_parameters)
        for states, key in self._scaler_states:
            states.pop(key, None)
        self._error, self._left, self._scaler_states = None, [], []

    def verdict(self, update: Update, attempt: Attempt, judge: Judge) -> BadStepError | None:
        """What to raise in place of the update. It waits for the device, and then for the other ranks."""
        vote, case = self._run("judging a step", self._own_vote, update, attempt, judge) or (Vote.GOOD, None)
        agreed = self._run("asking the other ranks", self._agree, vote, attempt.step)
        if not agreed:
            return None
        if self._error is None:
            own = case if vote is agreed else None
            self._run("keeping a bad step", self._keep, own, attempt)
            self._error = self._error_for(own, agreed, attempt.step)
            if case is not None and case.leap is not None and judge.note_refusal(attempt, case.leap):
                self._problems.warn(_NEW_LEVEL, _NEW_LEVEL.format(step=attempt.step + 1))
        self._run("leaving a stopped step", self._prepare_to_go_on, update)
        return BadStepError(*self._error.__reduce__()[1])

    def _own_vote(self, update: Update, attempt: Attempt, judge: Judge) -> tuple[Vote, Case | None]:
        held = {id(one): one for group in update.optimizer.param_groups for one in group["params"]}
        # Another optimizer may be about to use the rest of the same backward.
        held |= {id(one): one for one in self._selection.live().values()} if attempt.feeds_others else {}
        gradients = [one.grad for one in held.values() if one.grad is not None]
        transfer = self._parts.recorder.readings[1]
        transfer.send()
        are_finite = _are_finite(gradients)
        transfer.land(wait=True)
        loss = attempt.loss
        case = Case(attempt.step, loss)
        case.examine = partial(self._examine, case)
        if self._error is not None and not attempt.passes and self._is_untouched(gradients):
            return Vote.GRADIENT, None
        if loss is not None and not math.isfinite(loss):
            case.onset = judge.onset_at(attempt)
            return Vote.LOSS, case
        if loss is not None and (leap := judge.leap_at(attempt, loss)):
            case.leap = leap
            return Vote.SPIKE, case
        # A scaler's ordinary overflow ends after a few halvings.
        return (Vote.GOOD if are_finite or (attempt.has_scaler and not 0 < attempt.scale < 1) else Vote.GRADIENT), case

    def _is_untouched(self, gradients: Sequence[Tensor]) -> bool:
        """A handler may have mended the stopped step's gradients, and be stepping again on purpose."""
        versions = {id(gradient): version for _, gradient, version in self._left}
        return bool(gradients) and all(versions.get(id(one)) == internals.version_of(one) for one in gradients)

    def _agree(self, vote: Vote, step: int) -> Vote | None:
        if self._ballot is None:
            return vote
        self.is_on = False  # in case the store has gone
        if (agreed := self._ballot.cast(vote)) is None:
            self._problems.warn(_ABSENT, _ABSENT.format(step=step))
        self.is_on = agreed is not None
        return agreed

    def _keep(self, case: Case | None, attempt: Attempt) -> None:
        """All is on disk before any rank raises, since a launcher kills the others as the first one exits."""
        outbox = self._parts.outbox
        try:
            if self._has_buffers:
                self._buffers.restore(self._selection.modules())
            if case is not None:
                self._keeper.keep(case, attempt)
                self._keeper.hand_over(wait=True)
                outbox.wait()
        finally:
            if self._ballot is not None:
                self._ballot.cast(Vote.GOOD, _WRITING_SECONDS)
            self._run("saving the weights", self._write_on_rank_0, attempt.step)
            if self._ballot is not None:
                self._ballot.cast(Vote.GOOD, _WRITING_SECONDS)

    def _write_on_rank_0(self, step: int) -> None:
        outbox, model, self._stops = self._parts.outbox, self._selection.model(), self._stops + 1
        if self._ballot is not None:
            outbox.hear_the_other_ranks()
        if not outbox.is_launched or model is None or outbox.folder is None or self._stops > MAX_FILES:
            return
        if topology.uses_fsdp2(model.modules()) or not all(map(topology.is_whole, model.parameters())):
            return self._problems.warn(_SHARDED, _SHARDED)
        weights = {name: one.cpu() if isinstance(one, Tensor) else one for name, one in model.state_dict().items()}
        path = files.save(weights, outbox.folder, files.name_for(outbox.config.tag_prefix, step, None, "weights.pt"))
        print(f"hooklog: the weights from before step {step:,} are in {printable(path)}", file=sys.stderr)

    def _error_for(self, case: Case | None, agreed: Vote, step: int) -> BadStepError:
        kind = loss_spike.KIND if agreed is Vote.SPIKE else nonfinite.KIND
        start = f"Step {step} was stopped before its update."
        if case is None:
            return BadStepError(f"{start} Another rank has found it bad ({kind}), and names the examples.", step, kind)
        layer = "" if case.layer in (INPUT, LOSS) else f"The first layer to show it is {case.layer}."
        parts = [start, layer, case.message, case.path and f"The batch is in {case.path}."]
        return BadStepError(printable(" ".join(filter(None, parts))), step, kind, case.examples, case.path)

    def _prepare_to_go_on(self, update: Update) -> None:
        held = (one for group in update.optimizer.param_groups for one in group["params"])
        parameters = {id(one): one for one in (*held, *self._selection.live().values())}.values()
        self._left = [(one, one.grad, internals.version_of(one.grad)) for one in parameters if one.grad is not None]
        if update.scaler is not None and (scale := internals.loss_scale(update.scaler)) is not None:
            states = internals.scaler_states(update.scaler)
            # `update()` insists on a check for overflow. The scale is not to blame, so this one leaves it alone.
            states[id(update.given_to_scaler)]["found_inf_per_device"] = {scale.device: torch.zeros_like(scale)}
            self._scaler_states = [(states, key) for key in states]

    # Where a NaN was born.

    def _examine(
        self, case: Case, contents: Contents, examples: Sequence[Examples], found: Ranking
    ) -> tuple[Birth | None, int]:
        slots = self._selection.all_parameters
        named = {name: (slots[name].layer, one) for name, one in self._selection.live().items()}
        if (broken := birth.in_a_parameter(named)) is not None:
            case.has_dead_weights = True
            return broken, 0
        is_in_the_backward = case.loss is None or math.isfinite(case.loss)
        if is_in_the_backward and any(one.has_nonfinite_gradient for one in examples) and case.loss is not None:
            return Birth(LOSS, f"{_IN_THE_LOSSES_BACKWARD} {nonfinite.CHECK_THE_BACKWARD}"), 0
        model, whole = self._selection.model(), [at for at, one in enumerate(contents) if one["is_whole"]]
        if model is None or not birth.can_run_alone(model):
            return None, 0
        try:
            for backward in (False, True) if case.loss is None else (is_in_the_backward,):
                for at in sorted(whole, key=lambda at: not examples[at].gives_any):
                    if born := birth.find(model, contents[at]["calls"], backward):
                        return born, at
        except Exception as error:
            message = f"step {case.step} could not be run again to find its layer ({type(error).__name__}: {error})."
            self._problems.warn("no replay", message)
            return None, 0
        # Inductor draws other random numbers, and rounds otherwise, so a replay may not meet the same NaN.
        if is_in_the_backward or not whole or any(one.has_nonfinite_output for one in examples):
            return None, 0
        advice = nonfinite.CHECK_THE_DATA if found.holder else "Look there for a log, root or division at zero."
        return Birth(LOSS, f"{_IN_THE_LOSS} {advice}"), 0


def _are_finite(gradients: Sequence[Tensor]) -> bool:
    """The one wait of a step. Where a norm overflows, the values themselves are asked."""
    parts = [part for one in gradients for part in _values_of(topology.local(one)[0]) if part.numel()]
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for part in parts:
        groups.setdefault((part.device, part.dtype), []).append(part)
    totals: dict[torch.device, Tensor] = {}
    for (device, dtype), alike in groups.items():
        wide = torch.promote_types(dtype, torch.float32)
        total = torch.stack(list(internals.norms(alike, wide))).sum()
        totals[device] = totals[device] + total if device in totals else total
    return all(math.isfinite(total.item()) for total in totals.values()) or all(one.isfinite().all() for one in parts)


def _values_of(gradient: Tensor) -> list[Tensor]:
    return [internals.raw_entries(gradient)[1]] if gradient.is_sparse else layouts.dense_parts(gradient)[0]
