"""Gather what the model and the loss are given in the first steps."""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from hooklog.check import added_tokens, first_loss, losses, preview, train_mode, weights
from hooklog.check.arguments import Arguments
from hooklog.check.calls import OutermostCalls
from hooklog.check.first_call import FirstCall
from hooklog.check.losses import LossCall
from hooklog.check.repeated_batch import Batch, digest_of
from hooklog.check.unfilled_buffers import UnfilledBuffers
from hooklog.core import internals
from hooklog.core.capture import graph
from hooklog.features import SessionParts

# Of the calls before one backward pass, this many are kept, and of a long accumulation's passes this many.
_MOST_CALLS, _MOST_BATCHES = 8, 256
# A policy's ratio of probabilities lies within this many operations of its loss.
_NEAR_THE_LOSS = 10


class FirstSteps:
    """The evidence of one model's first steps. It refers to the model only weakly."""

    def __init__(self, parts: SessionParts, calls: OutermostCalls) -> None:
        self._parts, self._calls = parts, calls
        self.began_in_train_mode = getattr(parts.selection.model(), "training", False)
        self.call: FirstCall | None = None
        """The largest module's call that the first backward pass reached."""
        self.start = weights.Start(False, frozenset())
        self.buffers: UnfilledBuffers | None = None
        self.first_loss: first_loss.Reading | None = None
        self.first_targets: LossCall | None = None
        """The first loss, with a copy of its targets and none of its input's values."""
        self.tokenizer: Any = None
        self.highest_tokens: set[int] = set()
        self.batches: list[Batch] = []
        self.silenced: list[str] | None = None
        """The layers whose dropout has been off at every backward pass."""
        self.has_reduced_loss = self.has_ratio = self.has_rollouts = False
        self._has_chosen = self._follows_a_rollout = self._has_targets = False
        self._candidates: deque[FirstCall] = deque(maxlen=_MOST_CALLS)
        self._frame: FrameType | None = None
        self._digests: deque[bytes] = deque(maxlen=_MOST_CALLS)
        self._given: list[tuple[weakref.ref[Tensor], int, int] | None] = [None, None]
        """The first tensor of the last pass and of this one, each with its version and rows."""

    def ran_without_gradients(self, module: nn.Module) -> None:
        self._follows_a_rollout |= any(parameter.requires_grad for parameter in module.parameters())

    def trains(self, module: nn.Module, arguments: Arguments) -> Callable[[Any], None] | None:
        tensors = [tensor for tensor in arguments.tensors().values() if tensor.grad_fn is None]
        self._digests += filter(None, [digest_of(tensors)])
        if tensors and self._given[1] is None:
            rows = tensors[0].size(0) if tensors[0].dim() else 0
            self._given[1] = weakref.ref(tensors[0]), internals.version_of(tensors[0]), rows
        if self.call is not None:
            self.highest_tokens |= added_tokens.highest_tokens(tensors)
        if self._has_chosen or (model := self._parts.selection.model()) is None:
            return None
        if self.buffers is None:
            self.start, self.buffers = weights.read(model), UnfilledBuffers(model, self._calls.names)
            self.tokenizer = preview.find_tokenizer(model, sys._getframe())
        if (direct := self._calls.direct_call()) is None:
            self._frame = None
            self._candidates.append(FirstCall(module, arguments, self._parts.guard))
        elif direct[1] is not self._frame:
            self._frame = direct[1]
            self._candidates.append(FirstCall.of_frame(*direct, arguments, self._parts.guard))
        return self._candidates[-1].returned

    def hears(self, function: str, arguments: Mapping[str, Any]) -> None:
        """Of any loss in the process."""
        if self._digests and not self._has_targets:
            self._parts.guard.run("reading a loss's arguments", self._read_loss, function, arguments)

    def _read_loss(self, function: str, arguments: Mapping[str, Any]) -> None:
        if (call := losses.read(function, arguments)) is None or call.input.grad_fn is None:
            return
        if not self._has_chosen:
            if graph.leaf_ids([call.input]).isdisjoint(map(id, self._parts.selection.live().values())):
                return
            self.first_loss = first_loss.read(call)
            outline = torch.empty(call.input.shape, dtype=call.input.dtype, device="meta")
            self.first_targets = call._replace(input=outline, target=call.target.detach().clone())
        self._has_targets, self.has_reduced_loss = True, self.has_reduced_loss or call.is_reduced
        self._digests.append(digest_of([call.target]))

    def backward_ended(self, step: int, roots: Sequence[Any]) -> None:
        if self._candidates:
            self.call = max(self._candidates, key=lambda call: (call.is_reached, call.size))
            self._has_chosen = True
            self.release()
        if (model := self._parts.selection.model()) is not None and self.silenced != []:
            now = train_mode.silenced_dropouts(model)
            self.silenced = now if self.silenced is None else [name for name in self.silenced if name in now]
        last, given = self._given
        if given is not None and len(self.batches) < _MOST_BATCHES:
            is_same = last is not None and last[0]() is not None and last[0]() is given[0]() and last[1] == given[1]
            self.batches.append(Batch(step, b"".join(self._digests), given[2], is_same, self._follows_a_rollout))
        self.has_ratio = self.has_ratio or _has_a_ratio(roots)
        self.has_rollouts |= self._follows_a_rollout
        self._given, self._follows_a_rollout, self._has_targets = [given, None], False, False
        self._digests.clear()

    def release(self) -> None:
        self._frame = None
        while self._candidates:
            self._candidates.pop().release()

    @property
    def has_new_rows_each_step(self) -> bool:
        """Or whether the rows may be the nodes of one graph, or the members of one set or sequence."""
        return len({batch.rows for batch in self.batches}) == 1 and len({batch.digest for batch in self.batches}) > 1


def _has_a_ratio(roots: Sequence[Any]) -> bool:
    nodes = set(graph.nodes_of(roots))
    for _ in range(_NEAR_THE_LOSS):
        if any(type(node).__name__.startswith("ExpBackward") for node in nodes):
            return True
        nodes = {producer for node in nodes for producer, _ in node.next_functions if producer is not None}
    return False
