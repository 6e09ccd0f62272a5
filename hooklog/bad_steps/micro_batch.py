"""One forward pass as it is held, on its device, until the loss shows whether anyone will want it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hooklog.bad_steps import forward_state
from hooklog.bad_steps.arguments import Outliner, Slot, mapped
from hooklog.core import internals


@dataclass(slots=True)
class SavedCall:
    """One outermost call: of the model, or of a part that the loop calls itself."""

    module: str
    """Empty for the model."""
    outline: Any
    """Of `(args, kwargs)`."""
    tensors: list[Tensor]
    names: list[str]
    requires_grad: list[bool]
    has_history: bool
    """Its arguments come from an earlier part of the model."""
    state: dict[str, Any]

    def as_saved(self) -> dict[str, Any]:
        args, kwargs = mapped(self.outline, Slot, lambda slot: self.tensors[slot.place])
        tensors = [
            {"name": name, "values": tensor, "device": tensor.device.type, "requires_grad": requires_grad}
            for name, tensor, requires_grad in zip(self.names, self.tensors, self.requires_grad)
        ]
        state = {**self.state, "random_state": forward_state.as_saved(self.state["random_state"])}
        return {
            "module": self.module,
            "args": args,
            "kwargs": kwargs,
            "tensors": tensors,
            "has_history": self.has_history,
        } | state


def outlined(module: str, args: Sequence[Any], kwargs: Mapping[str, Any], outliner: Outliner) -> SavedCall:
    """Its tensors are still the loop's own."""
    outline = tuple(outliner.outline(value, str(at)) for at, value in enumerate(args)), outliner.outline(kwargs)
    tensors = outliner.tensors
    has_history = not tensors or any(tensor.grad_fn is not None for tensor in tensors)
    requires_grad, state = [tensor.requires_grad for tensor in tensors], {"grad_enabled": torch.is_grad_enabled()}
    return SavedCall(module, outline, tensors, outliner.names, requires_grad, has_history, state)


class Deferred:
    """A figure that is worked out only if its step turns out bad."""

    __slots__ = ("_reduce", "_second", "_tensor", "_version")

    def __init__(self, reduce: Callable[[Tensor, int | None], Any], tensor: Tensor, second: int | None) -> None:
        self._reduce, self._second = reduce, second
        self._tensor, self._version = tensor.detach(), internals.version_of(tensor)

    def result(self) -> Any:
        """None if the tensor has been changed in place since."""
        is_unchanged = internals.version_of(self._tensor) == self._version
        return self._reduce(self._tensor, self._second) if is_unchanged else None


def _results(figures: Sequence[Any]) -> list[Any]:
    found = (one.result() if isinstance(one, Deferred) else one for one in figures)
    return [one for one in found if one is not None]


@dataclass(eq=False)
class MicroBatch:
    """The calls of one forward pass, with figures for each row of their outputs, losses and gradients."""

    step: int
    """How many updates there had been when it began."""
    number: int = field(default_factory=itertools.count().__next__)
    calls: list[SavedCall] = field(default_factory=list)
    nbytes: int = 0
    is_whole: bool = True
    """False where a call had to be left out."""
    second: int | None = None
    """The batch size, where a layer has taken sequences first."""
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    """Those of the latest call's outputs."""
    output_sums: list[Tensor | Deferred] = field(default_factory=list)
    gradient_norms: dict[int, list[Tensor | Deferred]] = field(default_factory=dict)
    """By the number of the call whose outputs they are of."""
    targets: list[Tensor] = field(default_factory=list)
    losses: list[dict[str, Any] | Deferred | None] = field(default_factory=list)
    guesses: list[dict[str, Any]] = field(default_factory=list)
    returned_loss: Tensor | None = None
    is_reached: bool = False
    """A backward has gone through it."""
    reached_in_graphs: dict[tuple[int, int], int] = field(default_factory=dict)
    """By call and output, the latest backward whose compiled graph has given that gradient."""

    def contents(self) -> dict[str, Any]:
        """In plain containers, whose tensors are still on their devices."""
        figures = ("is_whole", "second", "shapes", "targets", "guesses", "returned_loss")
        gradients = self.gradient_norms[max(self.gradient_norms)] if self.gradient_norms else []
        return {
            "calls": [call.as_saved() for call in self.calls],
            "output_sums": _results(self.output_sums),
            "losses": _results(self.losses),
            "gradient_norms": _results(gradients),
            **{name: getattr(self, name) for name in figures},
        }
