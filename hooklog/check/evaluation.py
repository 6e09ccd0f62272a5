"""Await a model's first evaluation: sample it, and keep the scale of its input beside training's."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from hooklog.check import eval_inputs
from hooklog.check.arguments import Arguments
from hooklog.check.eval_inputs import Scale
from hooklog.check.results import Result
from hooklog.core import internals, patches
from hooklog.core.model import topology
from hooklog.core.steps.captures import Captures
from hooklog.features import SessionParts

LABEL = "eval"
# Training's scale is taken from so many of its batches. Evaluations on made-up inputs are passed over this often.
_LEAST_BATCHES, _MOST_BATCHES, _MOST_TRIES = 16, 64, 8

_awaiting: "weakref.WeakKeyDictionary[FirstEvaluation, None]" = weakref.WeakKeyDictionary()


@patches.MODULE_TRAIN.replace_with
def _train(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    if not torch.compiler.is_dynamo_compiling() and not args[0].training:
        for evaluation in list(_awaiting):
            evaluation.on_eval_mode(args[0])
    return result


class FirstEvaluation:
    """An evaluation may come thousands of steps on. Until the model is put in eval mode, awaiting it costs nothing."""

    def __init__(self, parts: SessionParts, on_eval_mode: Callable[[nn.Module], None]) -> None:
        self._parts, self.on_eval_mode = parts, on_eval_mode
        self._captures, self._capture = Captures(parts.recorder, parts.guard), ExitStack()
        self._captured: int | None = None
        """The id of the module whose call opened the capture."""
        self._training: dict[tuple[int, str], list[Scale]] = {}
        self._trained_in_train_mode: set[int] = set()
        self._found: tuple[tuple[int, str], Scale] | None = None
        self._tries = self._training_calls = 0
        self.has_run = self.is_confirmed = False
        """The second once training has gone on, which shows that its own inputs have not changed meanwhile."""

    def wait(self, is_on: bool) -> None:
        with patches.lock:
            _awaiting.setdefault(self) if is_on else _awaiting.pop(self, None)
            patches.MODULE_TRAIN.apply() if _awaiting else patches.MODULE_TRAIN.undo()

    @property
    def is_over(self) -> bool:
        return self.is_confirmed or (self._found is None and self._tries >= _MOST_TRIES)

    def call_begins(self, module: nn.Module, arguments: Arguments) -> None:
        is_training = torch.is_grad_enabled() or self._parts.steps.in_training_step()
        if is_training or id(module) == self._captured:
            self.end_capture()
        if module.training:
            self._trained_in_train_mode.update([id(module)] * is_training)
        if not is_training and self._evaluates(module):
            self._begin_capture(module)
            self._note_evaluation(module, arguments)
        elif is_training and not module.training and id(module) in self._trained_in_train_mode:
            self._note_evaluation(module, arguments)  # an evaluation that has left out no_grad
        elif is_training:
            if (scale := self._scale(module, arguments)) is not None:
                self._training.setdefault(scale[0], [])[_MOST_BATCHES:] = [scale[1]]
            self._training_calls += 1
            self.is_confirmed |= self._is_real and self._training_calls >= _LEAST_BATCHES

    def _evaluates(self, module: nn.Module) -> bool:
        """A frozen part may run so in every training step."""
        model = self._parts.selection.model()
        is_meant = not getattr(model, "training", True) or any(one.requires_grad for one in module.parameters())
        return not module.training and is_meant and not internals.in_reentrant_checkpoint()

    @property
    def _is_real(self) -> bool:
        return self._found is not None and (not self._found[1].is_made_up or self._tries >= _MOST_TRIES)

    def _note_evaluation(self, module: nn.Module, arguments: Arguments) -> None:
        if not self._is_real:
            self.has_run, self._tries = True, self._tries + 1
            self._found = self._scale(module, arguments) or self._found

    def _scale(self, module: nn.Module, arguments: Arguments) -> tuple[tuple[int, str], Scale] | None:
        """Of the call's first float input."""
        for name, tensor in arguments.tensors().items():
            if tensor.is_floating_point() and tensor.dim() > 1:
                scale = eval_inputs.scale_of(tensor, self._parts.stepper.numbers.step)
                return scale and ((id(module), name), scale)
        return None

    def _begin_capture(self, module: nn.Module) -> None:
        """Rank 0 would wait for the other ranks' captures, and they may not evaluate at all."""
        if self._captured is None and self._parts.outbox.log_dir is not None and not topology.is_distributed():
            self._captured, step = id(module), self._parts.stepper.numbers.step
            self._capture.enter_context(self._captures.record(LABEL, lambda: step))

    def end_capture(self) -> None:
        self._capture.close()

    def result(self) -> tuple[Result, int]:
        """With the evaluation's step."""
        if self._found is None:
            result = eval_inputs.check([], None)
            return result._replace(detail="the evaluation has no float input") if self.has_run else result, 0
        key, scale = self._found
        alike = [one for one in self._training.get(key, []) if len(one.shape) == len(scale.shape)]
        return eval_inputs.check(alike, scale), scale.step
