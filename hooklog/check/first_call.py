"""A training call of the model, kept so that it can be made again, with what its backward pass said of the loss."""

import inspect
import weakref
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hooklog.check.arguments import Arguments, given_to, is_plain
from hooklog.core.capture.outputs import inputs_of, named_tensors
from hooklog.core.guard import Guard

# A model's further outputs are mostly its hidden states.
_MOST_OUTPUTS = 8


class Grades(NamedTuple):
    """What the loss does with a tensor. The tensors here have its shape, but for a size of 1 along the classes."""

    class_axis: int
    counted: Tensor
    """Where the loss takes notice of it."""
    targets: tuple[Tensor, ...]
    """The class that each place is held to is in one of these."""
    may_be_masked: bool = False
    """The loss may count fewer places than `counted` says."""


class FirstCall:
    """Holds copies of a call's arguments, and reads the gradients that come back to its outputs."""

    def __init__(self, module: nn.Module, arguments: Arguments, guard: Guard) -> None:
        self.module, self.arguments, self._guard = weakref.ref(module), arguments.copied(), guard
        self.size = sum(one.numel() for one in module.parameters() if not nn.parameter.is_lazy(one))
        devices = {tensor.device.type for tensor in (*self.arguments.tensors().values(), *module.parameters())}
        self.autocast = {
            device: torch.get_autocast_dtype(device)
            for device in devices
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        }
        self.first_input: Tensor | None = None
        """Where `.forward()` was called directly: what its first layer was given, which a replay must reproduce."""
        self.is_direct = self.is_reached = False
        self.grades: dict[tuple[str, tuple[int, ...]], list[Grades]] = {}
        """By each output's name and shape, with the output nearest to the loss first."""
        self.scalars: dict[str, Tensor] = {}
        """The outputs of one value, such as the loss."""
        self._hooks: list[Any] = []

    @classmethod
    def of_frame(cls, module: nn.Module, frame: FrameType, first_layers: Arguments, guard: Guard) -> "FirstCall":
        """No hook sees a direct call of `.forward()`, so its arguments are read from its frame."""
        names, rest, named_rest, values = inspect.getargvalues(frame)
        count = frame.f_code.co_argcount
        args = (*(values.get(name) for name in names[1:count]), *values.get(rest or "", ()))
        kwargs = {**{name: values.get(name) for name in names[count:]}, **values.get(named_rest or "", {})}
        call = cls(module, given_to(module, args, kwargs), guard)
        given = inputs_of(first_layers.args, first_layers.kwargs)
        call.is_direct, call.first_input = True, given[0].detach().clone() if given and is_plain(given[0]) else None
        return call

    def returned(self, output: Any) -> None:
        """A direct call's output is not seen. That of its last layer stands in for it."""
        self.release()
        for name, tensor in named_tensors(output)[0][:_MOST_OUTPUTS]:
            if tensor.grad_fn is not None and is_plain(tensor):
                read = partial(self._guard.run, "reading the gradient at the model's output", self._read, name)
                self._hooks.append(tensor.register_hook(read))
                if not tensor.dim():
                    self.scalars[name] = tensor.detach().clone()

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _read(self, name: str, gradient: Tensor | None) -> None:
        """However a loss over classes is written, its gradient is lowest or highest at the target."""
        self.is_reached |= gradient is not None
        if gradient is None or not gradient.dim() or not is_plain(gradient):
            return
        gradient, grades = gradient.detach(), []
        for axis in (2, 1) if gradient.dim() == 3 else (gradient.dim() - 1,):
            lowest, highest = gradient.min(axis, keepdim=True), gradient.max(axis, keepdim=True)
            counted = (lowest.values != 0) | (highest.values != 0)
            grades.append(Grades(axis, counted.cpu(), (lowest.indices.cpu(), highest.indices.cpu())))
        # A compiled graph fills the gradient of an output that nothing uses with zeros.
        if grades[0].counted.any():
            self.grades.setdefault((name, tuple(gradient.shape)), grades)
