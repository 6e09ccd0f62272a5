"""Read autograd's graph behind a backward: which layers feed which, and what stands before the loss."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from hooklog.core import internals
from hooklog.core.capture.graph import OutputMarks, nodes_of, producers_behind
from hooklog.stats.evidence import LAYER_OPERATIONS, Operation

_MOST_OPERATIONS = 64
# A residual stream feeds every later block. The nearest are enough.
_MOST_CONSUMERS = 4
_WEIGHTED = (*LAYER_OPERATIONS, "Bmm", "Embedding", "AccumulateGrad")
_WITH_SHAPES = ("Expand", "Sub", "LogSoftmax", "BinaryCrossEntropyWithLogits", *LAYER_OPERATIONS)


def before_the_loss(roots: Sequence[Any], marks: OutputMarks) -> tuple[list[Operation], list[Any]]:
    """Breadth first, back to the last layers with weights. With the operations come their nodes."""
    nodes = nodes_of(roots)
    places = {node: at for at, node in enumerate(nodes)}
    operations = []
    for node in nodes:
        name = type(node).__name__.partition("Backward")[0]
        edges = [] if name in _WEIGHTED else [edge for edge in node.next_functions if edge[0] is not None]
        for producer, _ in edges:
            if producer not in places and len(nodes) < _MOST_OPERATIONS:
                places[producer] = len(nodes)
                nodes.append(producer)
        layer = next(iter(marks.names_of(node)), None)
        shapes = [internals.node_shape(*edge) for edge in ((node, 0), *edges)] if name in _WITH_SHAPES else []
        inputs = tuple(places[producer] for producer, _ in edges if producer in places)
        start = internals.slice_start(node) if name == "Slice" else 0
        operations.append(Operation(name, inputs, layer, tuple(shapes), start))
    return operations, nodes


def consumers(roots: Sequence[Any], marks: OutputMarks) -> dict[str, tuple[str, ...]]:
    """For each output that the loss depends on, the nearest layers that it feeds. None where only the loss does."""
    producers = producers_behind(roots)
    users = Counter(producer for of_node in producers.values() for producer in of_node)
    ready = [node for node in nodes_of(roots) if not users[node]]
    feeds: dict[Any, tuple[str, ...]] = {}
    found: dict[str, tuple[str, ...]] = {}
    # A node comes up after all that use it.
    for node in ready:
        nearest = feeds.pop(node, ())
        for name in reversed(marks.names_of(node) if producers[node] else ()):
            found[name], nearest = nearest, (name,)
        for producer in producers[node]:
            feeds[producer] = tuple(dict.fromkeys(nearest + feeds.get(producer, ())))[:_MOST_CONSUMERS]
            users[producer] -= 1
            if not users[producer]:
                ready.append(producer)
    return found
