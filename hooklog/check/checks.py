"""Run each check on one model's evidence, and turn what is found into findings."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from hooklog.check import (
    added_tokens,
    checkpoint,
    eval_dropout,
    first_loss,
    later_tokens,
    other_examples,
    padding,
    preview,
    repeated_batch,
    same_positions,
    train_mode,
)
from hooklog.check.calls import OutermostCalls
from hooklog.check.first_steps import FirstSteps
from hooklog.check.replay import Replay, is_out_of_memory
from hooklog.check.results import FOUND, KIND_OF, CannotRunError, Result, not_checked, not_decided
from hooklog.check.subject import Subject
from hooklog.features import SessionParts
from hooklog.schema.documents import Finding

Outcome = TypeVar("Outcome")

_TOO_EARLY = not_checked("its turn has not come yet")
_NO_CALL = "no call of the model was seen outside compiled code"
_ON_THE_FIRST_BATCH = ("other_examples", "later_tokens", "padding", "eval_dropout", "added_tokens", "same_positions")
# Label smoothing and small further terms leave a model's loss within this share of its cross entropy.
_SAME_LOSS = 0.25


class Checks:
    """Holds one model's results. The `Checker` says when each group of them is due."""

    def __init__(self, parts: SessionParts, calls: OutermostCalls) -> None:
        self._parts, self._calls = parts, calls
        self.results = dict.fromkeys(KIND_OF, _TOO_EARLY)
        self.preview: list[str] = []
        self.passes = 0
        """The forward passes that the experiments took."""
        self.has_experimented = self._has_loss_inside = False
        self._replay: Replay | None = None
        self._first_step = 0

    def after_the_first_step(self, steps: FirstSteps, step: int) -> None:
        self._first_step = step
        self._run("checkpoint", checkpoint.check, self._calls.names)
        self._run("unfilled_buffers", self._check_buffers, steps)

    def experiment(self, steps: FirstSteps, has_evaluated: bool) -> None:
        self.has_experimented = True
        subject = self._attempt(lambda: Subject(self._replay_of(steps)))
        if isinstance(subject, Subject):
            self._vary_the_batch(subject, steps)
            self._has_loss_inside = any(loss.is_reduced for loss in subject.base.losses)
        else:
            self.results |= dict.fromkeys(_ON_THE_FIRST_BATCH, subject)
        replayed = subject if isinstance(subject, Subject) else None
        self._run("first_loss", self._check_first_loss, steps, replayed)
        self._run("train_mode", self._check_modes, steps, has_evaluated)
        self._attempt(partial(self._make_preview, steps, replayed))
        self.passes = 0 if self._replay is None else self._replay.passes
        steps.call = self._replay = None

    def after_the_last_step(self, steps: FirstSteps) -> None:
        if not self.has_experimented:
            reason = not_checked("the optimizer steps inside the backward pass or a captured graph")
            self.results |= {name: reason for name, result in self.results.items() if result is _TOO_EARLY}
        self._run("repeated_batch", repeated_batch.check, steps.batches, self._is_supervised(steps))
        self._replay = None

    def note(self, name: str, result: Result, step: int | None = None) -> None:
        if result.status == FOUND and self.results[name].status != FOUND:
            found_at = self._first_step if step is None else step
            self._parts.outbox.add_finding(Finding(KIND_OF[name], result.layer, found_at, result.detail))
        if self.results[name].status != FOUND:
            self.results[name] = result

    def _run(self, name: str, check: Callable[..., Result], *evidence: object) -> None:
        self.note(name, self._attempt(partial(check, *evidence)))

    def _attempt(self, work: Callable[[], Outcome]) -> Outcome | Result:
        try:
            with torch.no_grad():
                return work()
        except CannotRunError as error:
            return not_checked(str(error))
        except Exception as error:
            if is_out_of_memory(error):
                return not_checked("out of memory")
            self._parts.guard.problems.fail("running a check", error)
            return not_checked(f"hooklog failed with {type(error).__name__}")

    def _replay_of(self, steps: FirstSteps) -> Replay:
        if steps.call is None:
            raise CannotRunError(_NO_CALL)
        self._replay = self._replay or Replay(steps.call, self._calls.names)
        return self._replay

    def _vary_the_batch(self, subject: Subject, steps: FirstSteps) -> None:
        """One cause is one finding. Where examples mix, so do their later tokens, and those include the padding."""
        outcome = self._attempt(partial(other_examples.check, subject, steps.has_new_rows_each_step))
        result, mixes = (outcome, False) if isinstance(outcome, Result) else outcome
        self.note("other_examples", result)
        entangled = not_decided("it cannot be told apart from the other dependence")
        if mixes and subject.next_tokens is not None:
            self.note("later_tokens", entangled)
        else:
            self._run("later_tokens", later_tokens.check, subject)
        self._run("padding", padding.check, subject, entangled if mixes or self._found("later_tokens") else None)
        self._run("eval_dropout", eval_dropout.check, subject)
        self._run("added_tokens", added_tokens.check, subject, steps.highest_tokens)
        positions = self._attempt(partial(same_positions.check, subject, steps.start.zero_layers))
        if self._found("unfilled_buffers") and self.results["unfilled_buffers"].layer == positions.layer:
            positions = not_decided(f"{positions.layer} gives all positions one output, for want of its buffer")
        self.note("same_positions", positions)

    def _found(self, name: str) -> bool:
        return self.results[name].status == FOUND

    def _check_buffers(self, steps: FirstSteps) -> Result:
        if steps.buffers is None or (model := self._parts.selection.model()) is None:
            raise CannotRunError(_NO_CALL)
        return steps.buffers.check(model, partial(self._replay_of, steps))

    def _check_first_loss(self, steps: FirstSteps, subject: Subject | None) -> Result:
        """A loss inside compiled code is seen only in a replay, where an output of the model proves to be that loss."""
        reading = steps.first_loss
        if steps.first_targets is None and subject is not None and subject.base.losses:
            replayed = first_loss.read(subject.base.losses[0])
            for name, first in subject.replay.call.scalars.items():
                now = subject.base.outputs.get(name)
                if replayed and now is not None and math.isclose(float(now), replayed.loss, rel_tol=_SAME_LOSS):
                    reading = replayed._replace(loss=float(first))
        return first_loss.check(reading, steps.start.is_untrained)

    def _is_supervised(self, steps: FirstSteps) -> bool:
        return (steps.has_reduced_loss or self._has_loss_inside) and not steps.has_ratio

    def _check_modes(self, steps: FirstSteps, has_evaluated: bool) -> Result:
        if steps.silenced is None:
            return not_checked("no backward pass was seen")
        if steps.silenced and has_evaluated and steps.began_in_train_mode:
            return not_decided("an evaluation has left the model in eval mode, which the usual wrong_mode reports")
        return train_mode.check(steps.silenced, steps.has_rollouts and not self._is_supervised(steps))

    def _make_preview(self, steps: FirstSteps, subject: Subject | None) -> None:
        inputs = {} if steps.call is None else steps.call.arguments.tensors()
        sources = [] if subject is None else subject.sources
        loss = steps.first_targets or next(iter(subject.base.losses if subject else ()), None)
        embedded = [source.values for source in sources if isinstance(source.key, int)]
        self.preview = preview.lines(inputs, embedded, loss, steps.tokenizer)
