"""`tap`, kept free of torch so that a model can call it whether or not anything watches."""

from collections.abc import Callable
from typing import TypeVar

Tapped = TypeVar("Tapped")

# Set only while a step is recorded. torch.compile guards on it, so other steps run a graph with no tap in it.
route: Callable[[str, object], None] | None = None


def tap(name: str, tensor: Tapped) -> Tapped:
    """Record any tensor inside `forward` as if it were the output of a layer `name`, and return it as it is.

    The tap belongs to the watcher whose model is running, else to the only live one.
    """
    if route is not None:
        route(name, tensor)
    return tensor
