"""Find the tensors in what a layer takes or returns, and give each a stable name.

Dynamo traces this code, so it keeps to plain recursion over plain containers.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import SymInt, Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from hooklog.core.capture import dynamo

MAX_TENSORS = 256
MAX_DEPTH = 8
_MAX_ITEMS = 10_000
_CACHE_FIELDS = ("past_key_values", "past_key_value", "cache_params", "kv_cache", "presents", "mems")
_PLAIN = (int, float, str, bytes, Tensor, SymInt, np.ndarray, np.generic)


def named_tensors(output: Any) -> tuple[list[tuple[str, Tensor]], bool]:
    """Each tensor with the suffix of its name, such as "" or ":1.0", and whether the limits cut any off."""
    found: list[tuple[str, Tensor]] = []
    items_left = _walk(output, "", [], found, _MAX_ITEMS)
    return found[:MAX_TENSORS], items_left < 0


def _walk(value: Any, path: str, parents: list[Any], found: list[tuple[str, Tensor]], items_left: int) -> int:
    if isinstance(value, PackedSequence):
        value = value.data
    if isinstance(value, Tensor):
        found.append((f":{path}" if path not in ("", "0") else "", value))
        return items_left if len(found) <= MAX_TENSORS else -1
    members = _members(value)
    # Dynamo cannot compare containers by identity. There the depth limit ends an output that contains itself.
    if members is None or (not is_dynamo_compiling() and any(value is parent for parent in parents)):
        return items_left
    if len(parents) == MAX_DEPTH:
        return -1
    for key, member in members:
        if items_left < 0:
            break
        items_left -= 1
        if key not in _CACHE_FIELDS:
            items_left = _walk(member, f"{path}.{key}" if path else f"{key}", [*parents, value], found, items_left)
    return items_left


def _members(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value)
    if isinstance(value, (tuple, list)):
        return enumerate(value)
    if isinstance(value, (dict, Mapping)):
        return value.items()
    if _is_dataclass(type(value)) and not type(value).__name__.endswith("Cache"):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


@dynamo.run_while_tracing
def _is_dataclass(kind: type) -> bool:
    """torch 2.6 cannot trace `hasattr` of a user's class."""
    return hasattr(kind, "__dataclass_fields__")


def hides_tensors(output: Any) -> bool:
    """For an output in which no tensor was found: whether it is, or holds, an object that may have some."""
    members = _members(output)
    for value in [output] if members is None else [member for _, member in members][:MAX_TENSORS]:
        # Keras builds a model by calling its layers on symbols.
        is_plain = value is None or isinstance(value, _PLAIN) or type(value).__name__.endswith(("Cache", "KerasTensor"))
        if not is_plain and _members(value) is None:
            return True
    return False


def inputs_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
        return [args[0]]
    return [tensor for _, tensor in named_tensors((args, kwargs))[0]]
