"""See the torch functions that a replayed forward pass calls, and vary an embedding's output."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hooklog.attention.operation_kinds import PRODUCTS, RESHAPES, dim_of, name_of, tensors_in
from hooklog.check import losses
from hooklog.check.arguments import is_plain
from hooklog.check.losses import LossCall

DROPOUT, ATTENTION, SOFTMAX, RESHAPE, TABLE = "dropout", "attention", "softmax", "reshape", "table"
CONVOLUTION, BATCH_NORM, GROUP_NORM = "convolution", "batch norm", "group norm"

_BY_NAME = {
    **dict.fromkeys(("scaled_dot_product_attention", "multi_head_attention_forward"), ATTENTION),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), CONVOLUTION),
    **dict.fromkeys(("group_norm", "instance_norm"), GROUP_NORM),
    "batch_norm": BATCH_NORM,
}
_BY_INDEX = (
    "getitem",
    "index_select",
    "gather",
    "index_add",
    "index_reduce",
    "scatter",
    "scatter_add",
    "scatter_reduce",
)
_OTHER_LOSSES = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")


class Operation(NamedTuple):
    """One that a check may want to know of."""

    kind: str
    layer: str
    shape: tuple[int, ...]
    """Of its first operand."""
    detail: Any = None
    """A dropout's rate, a softmax's axis, the shape that a reshape gives, or a table's number of rows."""


class Lookup(NamedTuple):
    """One call of an embedding."""

    layer: str
    ids: Tensor
    table: Tensor


class Operations(TorchFunctionMode):
    """Notes one forward pass's operations, lookups and losses."""

    def __init__(self, layer: Callable[[], str], on_lookup: Callable[[int, Tensor], Tensor]) -> None:
        """`on_lookup` takes a lookup's number and its vectors, and gives those that the model gets."""
        super().__init__()
        self._layer, self._on_lookup = layer, on_lookup
        self.seen: list[Operation] = []
        self.lookups: list[Lookup] = []
        self.losses: list[LossCall] = []
        self.is_paused = False
        """While hooklog's own code runs inside the pass."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = function(*args, **kwargs), name_of(function)
        if self.is_paused or not (tensors := tensors_in((*args, *kwargs.values()))):
            return result
        if (given := _ids_and_table(function, name, args, tensors)) and is_plain(given[0]) and is_plain(result):
            self.lookups.append(Lookup(self._layer(), given[0].clone(), given[1]))
            return self._on_lookup(len(self.lookups) - 1, result)
        if (name.endswith("_loss") or name in _OTHER_LOSSES) and function is getattr(functional, name, None):
            self.losses += filter(None, [losses.read(name, _by_name(function, args, kwargs))])
        for kind, detail in _kinds_of(function, name, args, kwargs, tensors, result):
            self.seen.append(Operation(kind, self._layer(), tuple(tensors[0].shape), detail))
        return result


def _ids_and_table(function: Any, name: str, args: Any, tensors: list[Tensor]) -> list[Tensor]:
    """A small model may index its table of vectors by hand."""
    if function is functional.embedding:
        return tensors[:2]
    is_indexed = name == "getitem" and isinstance(args[0], nn.Parameter) and isinstance(args[1], Tensor)
    return [args[1], args[0]] if is_indexed and args[0].dim() == 2 and args[1].dtype is torch.long else []


def _by_name(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return dict(zip(("input", "target"), args), **kwargs)
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _kinds_of(
    function: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], result: Any
) -> list[tuple[str, Any]]:
    first = tensors[0]
    kinds: list[tuple[str, Any]] = [(_BY_NAME[name], None)] if name in _BY_NAME else []
    if rate := _dropout_rate(function, name, args, kwargs):
        kinds.append((DROPOUT, rate))
    if name in ("softmax", "log_softmax") and first.dim() and isinstance(axis := dim_of(args, kwargs, 1), int):
        kinds.append((SOFTMAX, axis % first.dim()))
    if name in RESHAPES and isinstance(result, Tensor) and not result.is_nested:
        kinds.append((RESHAPE, tuple(result.shape)))
    return kinds + [(TABLE, len(table)) for table in _tables_of_rows(name, tensors) if table.dim()]


def _dropout_rate(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> float:
    if name == "scaled_dot_product_attention":
        return float(args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0))
    if "dropout" not in name and name != "multi_head_attention_forward":
        return 0.0
    is_python = inspect.isfunction(function)
    given = _by_name(function, args, kwargs) if is_python else dict(zip(("input", "p", "train"), args), **kwargs)
    return float(given.get("p", given.get("dropout_p", 0.0))) if given.get("training", given.get("train")) else 0.0


def _tables_of_rows(name: str, tensors: list[Tensor]) -> list[Tensor]:
    """A graph network joins rows through a sparse matrix or a square one, or picks them by indices."""
    if name in PRODUCTS:
        return [one for one in tensors if one.dim() == 2 and one.shape[0] == one.shape[1]]
    has_indices = any(not tensor.is_floating_point() and tensor.dim() for tensor in tensors[1:])
    if name in _BY_INDEX and tensors[0].is_floating_point() and has_indices:
        return tensors[:1]
    return [tensor for tensor in tensors if tensor.layout is not torch.strided]
