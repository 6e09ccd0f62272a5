"""What stands between the model and the loss is not what the loss expects."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain

from hooklog.config import Thresholds
from hooklog.findings.loss_domains import out_of_domain
from hooklog.findings.trace import LOSS, Symptom, Trace
from hooklog.stats.evidence import Operation

KIND = "wrong_loss"
logger = logging.getLogger("hooklog")

# Operations that only move or cast values.
_PASS_ON = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Transpose", "T", "Permute", "Clone"}
_PASS_ON |= {"ToCopy", "Slice", "Select", "Index", "IndexSelect", "Alias", "Copy"}
# These join the outputs of replicas or micro-batches. "Gather" is DataParallel's, and `torch.gather` has one input.
_JOINS = {"Gather", "Cat", "Stack"}
_SQUASHES = {"Softmax": "softmax", "Sigmoid": "sigmoid", "Relu": "ReLU", "ReLU": "ReLU"}
_WANTS = {
    "LogSoftmax": ("Cross entropy wants logits", _SQUASHES.keys()),
    "BinaryCrossEntropyWithLogits": ("Binary cross entropy with logits wants logits", _SQUASHES.keys()),
    "NllLoss": ("nll_loss wants log-probabilities", {"Softmax"}),
}
_ELEMENTWISE_LOSSES = {"MseLoss", "SmoothL1Loss", "HuberLoss"}
_COMPILED = "CompiledFunction"
_HIDDEN = (
    "hooklog: torch.compile hides its part of the graph. There the wrong_loss rule is off, but for a last layer that "
    "feeds an uncompiled loss, and blame follows the order in which layers ran."
)


class WrongLoss:
    """Reads the operations before the loss in autograd's graph, and then the values that torch's losses were given."""

    def __init__(self, limits: Thresholds) -> None:
        self._has_told = False
        self._out_of_domain: list[Symptom] = []
        """As of the last sample that read a loss's arguments."""

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        """The graph names the operation to remove, so it speaks first. Each kind is given once."""
        if trace.report.facts.has_no_sample:
            return iter(())
        if trace.batch.loss_calls:
            self._out_of_domain = list(out_of_domain(trace))
        found: dict[str, Symptom] = {}
        for symptom in chain(self._in_the_graph(trace), self._out_of_domain):
            found.setdefault(symptom.kind, symptom)
        return iter(found.values())

    def _in_the_graph(self, trace: Trace) -> Iterator[Symptom]:
        for graph in trace.evidence.before_the_loss:
            if not self._has_told and any(operation.name == _COMPILED for operation in graph):
                self._has_told = True
                logger.warning(_HIDDEN)
            for operation in graph:
                if found := _squashed(trace, graph, operation) or _broadcast(trace, graph, operation):
                    yield found
                    return


def producer_of(graph: Sequence[Operation], operation: Operation, past: set[str] = _PASS_ON) -> Operation | None:
    """What made the operation's first input. Of joined parts, what made the first, if all were made alike."""
    return _maker(graph, graph[operation.inputs[0]], past) if operation.inputs else None


def _maker(graph: Sequence[Operation], operation: Operation, past: set[str]) -> Operation | None:
    while operation.name in past:
        if not operation.inputs:
            return None
        operation = graph[operation.inputs[0]]
    if operation.name not in _JOINS:
        return operation
    makers = [_maker(graph, graph[at], past) for at in dict.fromkeys(operation.inputs)]
    return makers[0] if len({maker and maker.name for maker in makers}) == 1 else operation


def layer_before(graph: Sequence[Operation], operation: Operation) -> str:
    while operation.layer is None and operation.inputs:
        operation = graph[operation.inputs[0]]
    return operation.layer or LOSS


def _squashed(trace: Trace, graph: Sequence[Operation], loss: Operation) -> Symptom | None:
    if loss.name not in _WANTS or (producer := producer_of(graph, loss)) is None:
        return None
    name, layer = producer.name, layer_before(graph, producer)
    place = f"The output of {layer} is" if producer.layer else f"After {layer} comes"
    if name == _COMPILED and (last := trace.last_leaf) is not None and last.output.shape in loss.shapes[1:]:
        name, layer, place = last.layer.class_name, last.name, f"The output of {last.name} is"
    wants, wrong = _WANTS[loss.name]
    # Distillation compares the distributions of rectified features on purpose.
    is_features = loss.name == "LogSoftmax" and not any(other.name.startswith("NllLoss") for other in graph)
    if name not in wrong or (is_features and _SQUASHES[name] == "ReLU"):
        return None
    remedy = "Use log_softmax" if loss.name == "NllLoss" else f"Remove the {_SQUASHES[name]}"
    message = f"{wants}. {place} a {_SQUASHES[name]}, which feeds it. {remedy} before the loss of {trace.the_backward}."
    return Symptom(KIND, layer, -1, message)


def _broadcast(trace: Trace, graph: Sequence[Operation], loss: Operation) -> Symptom | None:
    spread: Operation | None = loss
    if loss.name in ("Mean", "Sum") and loss.inputs and graph[loss.inputs[0]].name in ("Abs", "Pow"):
        spread = producer_of(graph, graph[loss.inputs[0]], past=set())
        # A pairwise loss subtracts two things that both have gradients.
        if spread is None or spread.name != "Sub" or len(spread.inputs) != 1:
            return None
        if graph[spread.inputs[0]].name == "Expand":
            spread = graph[spread.inputs[0]]
    elif loss.name not in _ELEMENTWISE_LOSSES or (spread := producer_of(graph, loss, past={"ToCopy"})) is None:
        return None
    if (
        spread is None
        or spread.name not in ("Expand", "Sub")
        or (spread.name == "Sub" and loss.name in _ELEMENTWISE_LOSSES)
    ):
        return None
    result, given = (*spread.shapes, (), ())[:2]
    if len(result) != 2 or not 1 < result[0] == result[1] or given not in ((result[0], 1), (result[0],)):
        return None
    other = (result[0],) if len(given) == 2 else (result[0], 1)
    message = (
        f"The loss broadcasts an output of shape {given} against a target of {other} to {result}, so each output is "
        f"pulled to the mean of all targets. Give both one shape in the loss of {trace.the_backward}."
    )
    return Symptom(KIND, layer_before(graph, spread), -1, message)
