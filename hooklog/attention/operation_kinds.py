"""What an operation does, as far as its name and arguments tell. Sizes may be symbolic, and no guard is added."""

import re
from functools import lru_cache
from typing import Any

from torch import Tensor

from hooklog.core.internals import is_registered_op, is_surely

PRODUCTS = {"matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot"}
LAYERS = {"linear", "conv1d", "conv2d", "conv3d"}
CHOICES = {"topk": 2, "argmax": 1, "max": 1, "sort": 1, "argsort": 1}
"""The operations that can choose experts, each with the place of `dim` among its arguments."""
SELECTS = {"getitem", "index_select", "gather", "take_along_dim"}
WEIGHS = {"mul", "rmul", "imul", "where"}
WRITES = {"setitem", "index_add", "index_put", "index_copy", "scatter_add", "add", "iadd"}
RESHAPES = {"view", "reshape", "flatten"}
TAKE_ONE_OPERAND = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_FORGETS = re.compile(r"new_\w+|\w+_like|embedding|multinomial|cross_entropy|nll_loss")
_HIDES_ATTENTION = re.compile(r"attention|attn|flash|fmha|transformer_encoder_layer")


@lru_cache(maxsize=4096)
def name_of(function: Any) -> str:
    """The same for a function, a method, an operator and their in-place forms. A library's op keeps its namespace."""
    return str(function) if is_registered_op(function) else getattr(function, "__name__", str(function)).strip("_")


@lru_cache(maxsize=4096)
def nature(name: str) -> tuple[bool, bool]:
    """Whether the operation hides an attention, and whether its result says nothing of its operands' origin."""
    return bool(_HIDES_ATTENTION.search(name)), bool(_FORGETS.fullmatch(name))


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        for member in value if isinstance(value, (tuple, list)) else (value,):
            if isinstance(member, Tensor) and not member.is_nested:
                found.append(member)
    return found


def dim_of(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, default: Any = -1) -> Any:
    dim = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis"))
    return default if dim is None else dim


def chooses(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], width: Any) -> bool:
    """Whether the operation chooses along the last axis, and that still holds the outputs of a linear layer."""
    given = args[0] if args else None
    if not (isinstance(given, Tensor) and given.is_floating_point() and given.dim()):
        return False
    dim = dim_of(args, kwargs, CHOICES[name], -1 if "max" not in name or given.dim() == (name == "argmax") else None)
    is_last = isinstance(dim, int) and dim in (-1, given.dim() - 1)
    return is_last and is_surely(given.shape[-1] == width) and not is_surely(width == 1)


def takes_the_first(index: Any, tensor: Tensor) -> bool:
    """Whether the index keeps only the first few along the last axis, as `[:, :k]` does."""
    *others, last = index if isinstance(index, tuple) and index else (index,)
    is_last = len(others) == tensor.dim() - 1 or any(other is ... for other in others)
    takes_all = all(other is ... or (isinstance(other, slice) and other == slice(None)) for other in others)
    return is_last and takes_all and isinstance(last, slice) and last.start is None and last.stop is not None


def are_labels(other: Tensor, chosen: Tensor) -> bool:
    """Whether `other` has a value for each token. A router would compare its choice with the numbers of experts."""
    if not 0 < other.dim() == chosen.dim() or chosen.is_floating_point():
        return False
    *same, last = (is_surely(one == own) for one, own in zip(other.shape, chosen.shape))
    return all(same) and (last or (other.dim() > 1 and is_surely(other.shape[-1] == 1)))


def is_a_value_for_each_row(values: Tensor, rows: Tensor) -> bool:
    return values.dim() == rows.dim() > 1 and is_surely(values.numel() * rows.shape[-1] == rows.numel())
