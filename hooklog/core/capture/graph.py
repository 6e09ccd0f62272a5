"""Read autograd's graph as a backward begins: which layers feed which, and what stands before the loss."""

import heapq
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hooklog.core import internals
from hooklog.stats.evidence import Operation

_MOST_OPERATIONS, _MOST_CALLS = 64, 64
# A residual stream feeds every later block. The nearest are enough.
_MOST_CONSUMERS = 4
_WEIGHTED = ("Addmm", "Mm", "Bmm", "Linear", "Convolution", "Embedding", "AccumulateGrad")
_WITH_SHAPES = ("Expand", "Sub", "LogSoftmax", "BinaryCrossEntropyWithLogits")


class Graph:
    """One sample's. It knows nodes by their numbers, and keeps none alive."""

    def __init__(self) -> None:
        self._outputs: dict[int, list[str]] = defaultdict(list)
        """A block may return the very tensor that its last layer did."""
        self._latest: dict[str, deque[int]] = defaultdict(deque)

    def note_output(self, name: str, tensor: Tensor) -> None:
        if (node := tensor.grad_fn) is not None:
            (latest := self._latest[name]).append(internals.node_number(node))
            self._outputs[latest[-1]].append(name)
            if len(latest) > _MOST_CALLS:
                self._outputs.pop(latest.popleft(), None)

    def before_the_loss(self, roots: Sequence[Any]) -> list[Operation]:
        """Breadth first, back to the last layers with weights."""
        nodes = _nodes_of(roots)
        places = {node: at for at, node in enumerate(nodes)}
        operations = []
        for node in nodes:
            name = type(node).__name__.partition("Backward")[0]
            edges = [] if name in _WEIGHTED else [edge for edge in node.next_functions if edge[0] is not None]
            for producer, _ in edges:
                if producer not in places and len(nodes) < _MOST_OPERATIONS:
                    places[producer] = len(nodes)
                    nodes.append(producer)
            layer = next(iter(self._outputs.get(internals.node_number(node), ())), None)
            shapes = [internals.node_shape(*edge) for edge in ((node, 0), *edges)] if name in _WITH_SHAPES else []
            inputs = tuple(places[producer] for producer, _ in edges if producer in places)
            operations.append(Operation(name, inputs, layer, tuple(shapes)))
        return operations

    def consumers(self, roots: Sequence[Any]) -> dict[str, tuple[str, ...]]:
        """For each output that the loss depends on, the nearest layers that it feeds. None where only the loss does."""
        found: dict[str, tuple[str, ...]] = {}
        feeds: dict[Any, tuple[str, ...]] = dict.fromkeys(_nodes_of(roots), ())
        # Latest first, so that a node comes up after all that use it.
        queue = [(-internals.node_number(node), id(node), node) for node in feeds]
        heapq.heapify(queue)
        while queue:
            number, _, node = heapq.heappop(queue)
            nearest = feeds[node]
            for name in reversed(self._outputs.get(-number, ())):
                found[name], nearest = nearest, (name,)
            for producer, _ in node.next_functions:
                if producer in feeds:
                    feeds[producer] = tuple(dict.fromkeys(nearest + feeds[producer]))[:_MOST_CONSUMERS]
                elif producer is not None and producer.next_functions:
                    feeds[producer] = nearest
                    heapq.heappush(queue, (-internals.node_number(producer), id(producer), producer))
        return found


def _nodes_of(roots: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys(root.grad_fn for root in roots if getattr(root, "grad_fn", None) is not None))
