"""One watcher's checks: when their evidence is gathered, and when each of them runs."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from hooklog.check import screen
from hooklog.check.arguments import Arguments
from hooklog.check.calls import OutermostCalls
from hooklog.check.checks import Checks
from hooklog.check.evaluation import FirstEvaluation
from hooklog.check.first_steps import FirstSteps
from hooklog.core import internals
from hooklog.core.model import topology
from hooklog.core.steps.observer import Observer, SampleObserver
from hooklog.evidence import loss_calls
from hooklog.features import SessionParts
from hooklog.schema.names import printable
from hooklog.view import text

STEPS = 20
# The experiments wait for this many steps. By then layers that began at zero pass something on.
_STEPS_BEFORE_EXPERIMENTS = 3

supervisor: "Callable[[Checker], None] | None" = None
"""Called after each step by the `hooklog check` command, which ends the script and prints the results itself."""


def begin(parts: SessionParts) -> "Checker":
    return Checker(parts)


class Checker(Observer):
    """Every rank samples the first steps. Only rank 0 checks them, and needs nothing of the others for it."""

    def __init__(self, parts: SessionParts) -> None:
        self.parts, self.model_name = parts, type(parts.selection.model()).__name__
        self.steps, self._has_begun = 0, False
        """Those that have ended since the first sample."""
        self._calls = OutermostCalls(parts.selection, parts.guard, self)
        self._evidence: FirstSteps | None = None
        self._evaluation = FirstEvaluation(parts, self._on_eval_mode)
        self.checks = Checks(parts, self._calls)
        self.results = self.checks.results

    @property
    def title(self) -> str:
        prefix = self.parts.outbox.config.tag_prefix.rstrip("./")
        return f"{self.model_name} as {prefix}" if prefix else self.model_name

    def observe(self, sample: Any) -> SampleObserver:
        if not self._has_begun:
            self._has_begun = True
            if not topology.rank_and_world()[0]:
                self._evidence = FirstSteps(self.parts, self._calls)
                self._calls.follow(True)
                self._evaluation.wait(True)
                loss_calls.listen(self._evidence.hears, True)
        return SampleObserver() if self._evidence is None else _Backwards(self._evidence, self.parts)

    def call_begins(self, module: nn.Module, arguments: Arguments) -> Callable[[Any], None] | None:
        if not self._evaluation.is_over:
            self._evaluation.call_begins(module, arguments)
        if self._evidence is not None and torch.is_grad_enabled():
            return self._evidence.trains(module, arguments)
        if self._evidence is not None and not internals.in_reentrant_checkpoint():
            self._evidence.ran_without_gradients(module)
        return None

    def _on_eval_mode(self, module: nn.Module) -> None:
        if id(module) in self._calls.names:
            self._calls.follow(True)

    def step_ended(self, step: int) -> None:
        if not self._has_begun:
            return
        self.steps += 1
        if self.steps < STEPS:
            self.parts.schedule.request()
        if self.steps == 1 and self._evidence is not None and not self._is_on_standby:
            # These go ahead of the step's own sample, whose findings may be their symptoms.
            self.checks.after_the_first_step(self._evidence, step)

    def at_boundary(self) -> None:
        if self.steps and not self.parts.guard.is_shut:
            if self._calls.is_on:
                self._advance(is_last=False)
            if supervisor is not None:
                supervisor(self)

    def flush(self, is_last: bool) -> None:
        self._evaluation.end_capture()
        if is_last:
            self.finish()
        self.parts.recorder.hand_over(wait=True)

    def finish(self) -> None:
        """No more steps are to come, so whatever has waited for them runs now."""
        if self.steps and not (self._is_on_standby or topology.rank_and_world()[0]):
            self._advance(is_last=True)

    @property
    def _is_on_standby(self) -> bool:
        """`hooklog run` makes a session for each model that may train, and drops those that do not."""
        return self.parts.outbox.is_launched and self.parts.outbox.log_dir is None

    def stop(self, is_tidy: bool) -> None:
        self._forget_the_steps()
        self._calls.follow(False)
        self._evaluation.wait(False)

    @internals.never_compiled
    def _advance(self, is_last: bool) -> None:
        evidence, evaluation = self._evidence, self._evaluation
        is_over = is_last or self.steps >= STEPS
        try:
            with self.parts.guard.problems.guard("running the checks"):
                evaluation.end_capture()
                if evidence is not None:
                    self._check_the_steps(evidence, is_over)
                if is_last or evaluation.is_over or (is_over and evidence is not None):
                    self.checks.note("eval_inputs", *evaluation.result())
                if is_over and evidence is not None and supervisor is None:
                    self._say()
        finally:
            if is_over:
                self._forget_the_steps()
            if evaluation.is_over:
                evaluation.wait(False)
            self._calls.follow(not is_over)

    def _check_the_steps(self, evidence: FirstSteps, is_over: bool) -> None:
        # An optimizer may step inside the backward pass, or inside a CUDA graph's capture.
        is_safe = internals.backward_id() == -1 and not (internals.is_capturing() or internals.is_tracing())
        if is_safe and not self.checks.has_experimented and (is_over or self.steps >= _STEPS_BEFORE_EXPERIMENTS):
            self.checks.experiment(evidence, self._evaluation.has_run)
        if is_over:
            self.checks.after_the_last_step(evidence)

    def _forget_the_steps(self) -> None:
        evidence, self._evidence = self._evidence, None
        if evidence is not None:
            loss_calls.listen(evidence.hears, False)
            evidence.release()

    def _say(self) -> None:
        title = f"hooklog: checked {printable(self.title)} over {text.count(self.steps, 'step')}"
        print(title, *screen.of_checks(self.results), *screen.of_batch(self.checks.preview), sep="\n", file=sys.stderr)


class _Backwards(SampleObserver):
    """Tells the evidence of each backward pass of a sampled step."""

    def __init__(self, evidence: FirstSteps, parts: SessionParts) -> None:
        self._evidence, self._numbers = evidence, parts.stepper.numbers

    def backward_ended(self, backward: Any, roots: Sequence[Any]) -> None:
        self._evidence.backward_ended(self._numbers.step, roots)
