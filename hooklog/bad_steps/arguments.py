"""Turn a call's arguments into what `torch.load(weights_only=True)` accepts, and back.

Tensors, numbers, text, lists, tuples and dicts stay what they are. Anything else becomes a dict whose `KIND` says what
it stands for. Rebuilding one imports nothing and calls no constructor, so a file cannot make `replay` run its code.
"""

import enum
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.model import topology
from hooklog.core.reduce import layouts

KIND, UNSAVED = "hooklog", "unsaved"
_MOST_DEPTH, _MOST_ITEMS = 8, 20_000
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_NEVER_SAVED = (ModuleType, torch.SymInt, torch.SymFloat, torch.SymBool)
_CONTAINERS = (tuple, list, dict)


class Slot(NamedTuple):
    """Stands in an outline for the tensor at this place in its list."""

    place: int


class UnsavedError(ValueError):
    """An argument was of a kind that no file can hold."""


class Outliner:
    """Takes one call's arguments apart into an outline, and the tensors that go into it."""

    def __init__(self, link_for: Callable[[Tensor], Any] = lambda _: None) -> None:
        """`link_for` gives what to save in place of a tensor that `replay` can make again, or None."""
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        self._link_for, self._items_left = link_for, _MOST_ITEMS
        self._seen: dict[int, Any] = {}

    def outline(self, value: Any, name: str = "", depth: int = 0) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return self._of_a_tensor(value, name)
        self._items_left -= 1
        if depth == _MOST_DEPTH or self._items_left < 0:
            return _unsaved(value)
        if kind is tuple or kind is list:
            return kind(self.outline(item, _below(name, at), depth + 1) for at, item in enumerate(value))
        if kind is dict and all(type(key) in _PLAIN for key in value) and value.get(KIND, UNSAVED) == UNSAVED:
            return {key: self.outline(item, _below(name, key), depth + 1) for key, item in value.items()}
        return self._of_an_object(value, name, depth + 1)

    def _of_a_tensor(self, tensor: Tensor, name: str) -> Any:
        # A layer may take another path when it is given one tensor twice, as attention does.
        if id(tensor) not in self._seen:
            self._seen[id(tensor)] = tensor, self._link_for(tensor) or self._new_tensor(tensor, name)
        return self._seen[id(tensor)][1]

    def _new_tensor(self, tensor: Tensor, name: str) -> Any:
        if tensor.is_nested or tensor.is_quantized or tensor.is_meta or topology.is_dtensor(tensor):
            return _unsaved(tensor)
        if tensor.layout is torch.strided:
            self.tensors.append(tensor)
            self.names.append(name)
            return Slot(len(self.tensors) - 1)
        if tensor.is_sparse:
            parts: tuple[Tensor, ...] = internals.raw_entries(tensor)
        elif tensor.layout is torch.sparse_csr:
            parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
        else:
            return _unsaved(tensor)
        is_coalesced = tensor.is_sparse and tensor.is_coalesced()
        return {KIND: "sparse", "parts": self.outline(parts, name), "shape": tensor.shape, "coalesced": is_coalesced}

    def _of_an_object(self, value: Any, name: str, depth: int) -> Any:
        kind = type(value)
        path = f"{kind.__module__}:{kind.__qualname__}"
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return {KIND: "array", "values": self._of_a_tensor(torch.from_numpy(np.array(value)), name)}
        if isinstance(value, enum.Enum):
            return {KIND: "enum", "class": path, "name": value.name}
        base = next((base for base in _CONTAINERS if isinstance(value, base)), None)
        attributes = _attributes_of(value)
        if isinstance(value, _NEVER_SAVED) or callable(value) or (base is None and not attributes):
            return _unsaved(value)
        items = None if base is None else list(value.items() if base is dict else value)
        if base is dict:
            items = [(self.outline(key), self.outline(item, _below(name, key), depth)) for key, item in items or ()]
        elif items is not None:
            items = self.outline(items, name, depth)
        return {KIND: "object", "class": path, "items": items, "attributes": self.outline(attributes, name, depth)}


def _attributes_of(value: Any) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    filled = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **filled}


def _below(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _unsaved(value: object) -> dict[str, str]:
    return {KIND: UNSAVED, "class": type(value).__name__}


def copy_of(tensor: Tensor) -> Tensor:
    """A loader may fill the same memory again, through numpy too, which no version counter shows."""
    layouts.require_storage(tensor)
    return topology.local(tensor)[0].clone()


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """The same plain containers, with `change` applied to everything of this kind in them."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {key: mapped(item, kind, change) for key, item in value.items()}
    return type(value)(mapped(item, kind, change) for item in value) if type(value) in (tuple, list) else value


def rebuilt(saved: Any, tensor_for: Callable[[Tensor], Tensor], follow_link: Callable[[Mapping[str, Any]], Any]) -> Any:
    """The arguments that `saved` stands for."""

    def build(value: Any) -> Any:
        if isinstance(value, Tensor):
            return tensor_for(value)
        if type(value) in (tuple, list):
            return type(value)(map(build, value))
        if type(value) is not dict:
            return value
        if value.get(KIND) == "output":
            return follow_link(value)
        fields = {key: build(item) for key, item in value.items()}
        return _from_fields(fields) if KIND in fields else fields

    return build(saved)


def _from_fields(fields: dict[str, Any]) -> Any:
    if fields[KIND] == "array":
        return fields["values"].numpy()[()]
    if fields[KIND] == "sparse":
        parts, shape = fields["parts"], fields["shape"]
        if len(parts) == 2:
            return torch.sparse_coo_tensor(
                parts[0], parts[1], shape, is_coalesced=fields["coalesced"], check_invariants=True
            )
        return torch.sparse_csr_tensor(parts[0], parts[1], parts[2], shape, check_invariants=True)
    if fields[KIND] == UNSAVED:
        raise UnsavedError(f"the model was given a {fields['class']}, which could not be saved")
    kind = _loaded_class(fields["class"])
    if fields[KIND] == "enum":
        return kind[fields["name"]]
    made = tuple.__new__(kind, fields["items"]) if issubclass(kind, tuple) else _empty(kind, fields["items"])
    for name, value in fields["attributes"].items():
        object.__setattr__(made, name, value)
    return made


def _empty(kind: Any, items: Any) -> Any:
    if issubclass(kind, list):
        list.extend(made := list.__new__(kind), items)
        return made
    if not issubclass(kind, dict):
        return object.__new__(kind)
    # An OrderedDict keeps its order apart from the dict's own table.
    base: Any = next(base for base in kind.__mro__ if base.__module__ in ("collections", "builtins"))
    made = base.__new__(kind)
    for key, item in items:
        base.__setitem__(made, key, item)
    return made


def _loaded_class(path: str) -> Any:
    module, _, name = path.partition(":")
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    if not isinstance(found, type):
        raise UnsavedError(f"the model was given a {name} of {module}, and no such class has been imported")
    return found
