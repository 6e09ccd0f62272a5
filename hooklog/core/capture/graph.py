"""Walk autograd's graph, and tell which of its nodes made a layer's output."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_numbers = itertools.count()


class OutputMarks:
    """Tells which layer's output a node of autograd's graph made, in one sample.

    The layer's name goes in the node's own `metadata`, which keeps no node alive. A node's sequence number would not
    do as a key, since each thread counts from 0.
    """

    def __init__(self) -> None:
        self._key = f"hooklog {next(_numbers)}"
        self.calls: Counter[str] = Counter()

    def add(self, name: str, output: Tensor) -> None:
        self.calls[name] = self.calls.get(name, 0) + 1
        node: Any = output.grad_fn
        if node is not None:
            # A block may return the very tensor that its last layer did.
            node.metadata.setdefault(self._key, []).append(name)

    def names_of(self, node: Any) -> Sequence[str]:
        return node.metadata.get(self._key, ())  # type: ignore[no-any-return]


def leaf_ids(roots: Sequence[Any]) -> set[int]:
    """The tensors whose `.grad` a backward from these roots fills, but for those inside a reentrant checkpoint."""
    return {id(getattr(node, "variable", None)) for node, producers in producers_behind(roots).items() if not producers}


def producers_behind(roots: Sequence[Any]) -> dict[Any, list[Any]]:
    """Every node behind the roots, with those that made its inputs."""
    found: dict[Any, list[Any]] = {}
    waiting = nodes_of(roots)
    while waiting:
        if (node := waiting.pop()) not in found:
            found[node] = [producer for producer, _ in node.next_functions if producer is not None]
            waiting += found[node]
    return found


def nodes_of(roots: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys(root.grad_fn for root in roots if getattr(root, "grad_fn", None) is not None))
