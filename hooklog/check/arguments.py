"""Copy what a model is called with, and change the tensors in it."""

import copy
import dataclasses
import inspect
from collections import UserDict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from hooklog.core import internals
from hooklog.core.reduce import layouts

_DEEPEST = 6

Change = Callable[[str, Tensor], Tensor]
"""Takes a tensor with its name, such as `input_ids` or `batch.image`, and gives what is to stand in its place."""


class Arguments(NamedTuple):
    """Those of one call. An object of a class that is no plain container is shared with the caller."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...] = ()
    """Of the first positional ones."""

    def changed(self, change: Change) -> "Arguments":
        names = [*self.names, *map(str, range(len(self.names), len(self.args)))]
        args = tuple(_changed(value, name, change, 0) for name, value in zip(names, self.args))
        kwargs = {name: _changed(value, name, change, 0) for name, value in self.kwargs.items()}
        return Arguments(args, kwargs, self.names)

    def copied(self) -> "Arguments":
        """A tensor that is given twice stays one tensor, since attention asks whether its query is its key."""
        copies: dict[int, Tensor] = {}

        def copy_of(_: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
            return copies[id(tensor)]

        return self.changed(copy_of)

    def tensors(self) -> dict[str, Tensor]:
        named: dict[str, Tensor] = {}
        self.changed(lambda name, tensor: named.setdefault(name, tensor))
        return named


def given_to(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return Arguments(args, kwargs, () if code is None else code.co_varnames[1 : code.co_argcount])


def is_plain(tensor: Tensor) -> bool:
    """Whether ordinary operations can read all its values."""
    if (
        nn.parameter.is_lazy(tensor)
        or tensor.is_meta
        or tensor.is_quantized
        or tensor.is_complex()
        or not tensor.numel()
    ):
        return False
    # A subclass that only carries labels, such as torchvision's Image, dispatches as any tensor does.
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not internals.hidden_by(tensor)
    return is_ordinary and layouts.can_be_sliced(tensor)


def _changed(value: Any, name: str, change: Change, depth: int) -> Any:
    def member(key: object, inner: Any) -> Any:
        return _changed(inner, f"{name}.{key}", change, depth + 1)

    if isinstance(value, Tensor):
        return change(name, value)
    if depth == _DEEPEST:
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), map(member, value._fields, value))
    if type(value) in (tuple, list):
        return type(value)(member(*entry) for entry in enumerate(value))
    if isinstance(value, dict | UserDict):
        twin = copy.copy(value)
        for key, inner in value.items():
            twin[key] = member(key, inner)
        return twin
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, member(field.name, getattr(value, field.name, None)))
        return record
    return value
