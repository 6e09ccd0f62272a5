"""An attention or a choice of experts that was found, and the call of a module in which it lies."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

HANDED = "handed_over"
_ATTENTION_CLASS = re.compile(r"(Attention|Attn|MHA)\d*$")


class Site(NamedTuple):
    """Something to measure or to warn of. It holds only what can pass through an op in a graph."""

    kind: str
    """To measure: "dot product", "softmax" or "choice". To warn of: "hidden" or "compiled"."""
    tensors: tuple[Tensor | None, ...] = ()
    options: tuple[Any, ...] = ()


@dataclass(slots=True, eq=False)
class Scope:
    """One call of a module."""

    owner: Any
    expects: str = ""
    """The kind of site that warns, if nothing is found in this call or in those inside it."""
    has_hidden: bool = False
    """The module ran an operation whose name suggests an attention."""
    has_attention: bool = False
    has_any: bool = False
    """An attention or a router was found, in this call or one inside it."""


Deliver = Callable[[Scope], None]


def expectation(class_name: str) -> str:
    return "hidden" if _ATTENTION_CLASS.search(class_name) else ""


def dot_product(
    query: Tensor,
    key: Tensor,
    value: Any = None,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Site:
    corner = "UPPER_LEFT" if is_causal else ""
    if hasattr(attn_mask, "variant"):  # a `CausalBias`, which holds no values
        attn_mask, corner = None, attn_mask.variant.name
    return Site("dot product", (query, key, attn_mask), (scale, corner, 0))


def handed(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: Any, window: int | None) -> Site:
    return Site("dot product", (query, key, mask), (scale, "UPPER_LEFT" if is_causal or window else "", window or 0))
