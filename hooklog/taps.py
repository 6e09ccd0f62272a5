"""`tap`, kept free of torch so that a model can call it whether or not anything watches."""

from collections.abc import Callable
from typing import Any, TypeVar

Tapped = TypeVar("Tapped")

# Set only while a step is recorded. torch.compile guards on it, so other steps run a graph with no tap in it.
route: Callable[[str, object], None] | None = None
attention_route: Callable[..., None] | None = None


def tap(name: str, tensor: Tapped) -> Tapped:
    """Record any tensor inside `forward` as if it were the output of a layer `name`, and return it as it is.

    The tap belongs to the watcher whose model is running, else to the only live one.
    """
    if route is not None:
        route(name, tensor)
    return tensor


def tap_attention(
    query: Any,
    key: Any,
    *,
    attn_mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
) -> None:
    """Hand over an attention that hooklog cannot see, from inside the module that runs it.

    `query` and `key` are shaped (batch, heads, tokens, features), and the options are those of
    `scaled_dot_product_attention`. With `window`, a query sees only that many keys, ending at its own.
    """
    if route is not None and attention_route is not None:
        attention_route(query, key, attn_mask, is_causal, scale, window)
