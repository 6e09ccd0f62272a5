"""Read what the model and torch's losses are given in a sampled step. `stats.batch` makes statistics of it."""

import math
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from hooklog.core.capture.calls import Call
from hooklog.core.capture.delivery import Delivery
from hooklog.core.capture.graph import OutputMarks
from hooklog.core.capture.layer_log import LayerLog
from hooklog.core.capture.outputs import named_tensors
from hooklog.core.model import topology
from hooklog.core.reduce import layouts
from hooklog.evidence import loss_calls
from hooklog.probes.batch import ARGUMENT_VALUES, FIRST_ROWS, SPREAD
from hooklog.probes.probe import Source
from hooklog.problems import users_line
from hooklog.stats.batch import ArgumentReading, LossReading, ModelReading
from hooklog.stats.class_targets import may_line_up
from hooklog.stats.ledger import Channel, Ledger
from hooklog.stats.readings import Data

# Three micro-batches show whether they differ. The bounds keep a step's readings to a few megabytes.
_MOST_MODEL_CALLS, _MOST_ARGUMENTS, _MOST_LOSS_CALLS, _MOST_EMBEDDINGS = 3, 8, 8, 8
# Class targets are copied whole up to this many. Of a loss's input, the first rows up to this many values are.
_MOST_TARGETS, _MOST_OF_AN_INPUT = 2**18, 4096
# The dimension that holds the classes, of an input with a batch.
_CLASS_AXES = {"cross_entropy": 1, "nll_loss": 1, "ctc_loss": -1}


class BatchLog:
    """Keeps the calls that a backward of the model then goes through, and so none of validation or of other models."""

    def __init__(self, delivery: Delivery, layers: LayerLog) -> None:
        self._delivery, self._run, self._marks = delivery, layers.guarded, OutputMarks()
        self.reads_spread = False
        self.model_calls: list[ModelReading] = []
        self.loss_calls: list[LossReading] = []
        self._model_call: ModelReading | None = None
        self._awaited: deque[tuple[str, LossReading]] = deque(maxlen=_MOST_LOSS_CALLS)
        """The losses since the last backward, each with its mark in the graph."""
        self._embedded: deque[tuple[Tensor, int]] = deque(maxlen=_MOST_EMBEDDINGS)
        self._heard = 0
        self.threads: set[int] = set()
        """Those that have called the model. A loss on any other thread is another model's."""
        layers.on_model_call, layers.on_embedding = self.model_called, self.tokens_embedded
        loss_calls.listen(self._hear, True)

    def close(self) -> None:
        loss_calls.listen(self._hear, False)
        self._embedded.clear()

    def model_called(self, call: Call) -> None:
        if len(self.model_calls) < _MOST_MODEL_CALLS:
            self._run("reading the model's arguments", self._read_model_call, call)

    def _read_model_call(self, call: Call) -> None:
        if len(call.args) == 1 and not call.kwargs and isinstance(call.args[0], Tensor):
            named = [("0", call.args[0])]
        else:
            found = named_tensors({**{str(at): value for at, value in enumerate(call.args)}, **call.kwargs})[0]
            named = [(suffix[1:] or "0", tensor) for suffix, tensor in found]
        floats = [tensor for _, tensor in named if tensor.is_floating_point()]
        known = floats[0] if len(floats) == 1 and not self.model_calls else None
        arguments = [self._of_the_model(name, tensor, tensor is known) for name, tensor in named[:_MOST_ARGUMENTS]]
        self._model_call = ModelReading(arguments, any(tensor.requires_grad for tensor in floats))

    def _of_the_model(self, name: str, tensor: Tensor, is_known: bool) -> ArgumentReading:
        values = [] if is_known else self._read(Source.ARGUMENT, ARGUMENT_VALUES, name, tensor)
        spread = self._read(Source.EARLY_ARGUMENT, SPREAD, name, tensor) if self.reads_spread else []
        return ArgumentReading(name, *_outline(tensor), values, None, next(iter(spread), None), is_known)

    def _read(self, source: Source, channel: Channel[Any], name: str, tensor: Tensor, **beside: Any) -> list[Any]:
        """Each call's readings are kept apart, since a rule holds one argument against another."""
        ledger = Ledger()
        if _is_plain(tensor):
            self._delivery.deliver(source, ledger, name, tensor, beside=beside)
        return ledger.entries[channel].get(name, [])

    def _first_rows(self, name: str, tensor: Tensor, most: int, class_axis: int | None = None) -> Data | None:
        return next(
            iter(self._read(Source.LOSS_ARGUMENT, FIRST_ROWS, name, tensor, most=most, class_axis=class_axis)), None
        )

    def tokens_embedded(self, call: Call) -> None:
        """Autograd keeps the tokens unchanged until the backward, so they are copied only if a loss wants them."""
        for ids in call.inputs()[:1]:
            if ids.dim() == 2 and not (ids.is_floating_point() or ids.is_nested):
                self._embedded.append((ids, call.layer.vocabulary))

    def _hear(self, function: str, arguments: Mapping[str, Any]) -> None:
        if len(self.loss_calls) < _MOST_LOSS_CALLS and threading.get_ident() in self.threads:
            self._run("reading a loss's arguments", self._read_loss_call, function, arguments)

    def _read_loss_call(self, function: str, arguments: Mapping[str, Any]) -> None:
        given, target = next(iter(arguments.values())), arguments.get("target", arguments.get("targets"))
        tensors = [tensor for tensor in (given, target) if isinstance(tensor, Tensor)]
        trained = next((tensor for tensor in tensors if tensor.grad_fn is not None), None)
        if trained is None or not isinstance(given, Tensor):
            return
        self._heard += 1
        self._marks.add(mark := str(self._heard), trained)
        settings = {name: value for name, value in arguments.items() if isinstance(value, int | float | str)}
        if arguments.get("weight") is not None:
            settings["weight"] = True
        if arguments.get("reduce") is False:
            settings["reduction"] = "none"
        axis = _CLASS_AXES[function] % given.dim() if function in _CLASS_AXES and given.dim() else None
        of_input = ArgumentReading(
            "input", *_outline(given), part=self._first_rows("input", given, _MOST_OF_AN_INPUT, axis)
        )
        of_target, embedded = None, []
        if isinstance(target, Tensor):
            has_classes = axis is not None and "ignore_index" in settings
            of_target = self._of_a_target(target, axis if has_classes else None)
            if has_classes and of_target.part is not None and not target.is_floating_point():
                embedded = self._tokens_for(target.numel(), given.shape[axis or 0])
        self._awaited.append((mark, LossReading(function, users_line(), settings, axis, of_input, of_target, embedded)))

    def _of_a_target(self, target: Tensor, class_axis: int | None) -> ArgumentReading:
        reading = ArgumentReading("target", *_outline(target))
        are_indices = class_axis is not None and not target.is_floating_point()
        most = _MOST_TARGETS if are_indices else _MOST_OF_AN_INPUT
        if math.prod(reading.shape) <= most:
            return reading._replace(part=self._first_rows("target", target, most))
        part = None if class_axis is None or are_indices else self._first_rows("target", target, most, class_axis)
        return reading._replace(values=self._read(Source.ARGUMENT, ARGUMENT_VALUES, "target", target), part=part)

    def _tokens_for(self, targets: int, classes: int) -> list[Data]:
        fitting = (ids for ids, size in tuple(self._embedded) if may_line_up(targets, classes, tuple(ids.shape), size))
        return [copy for ids in fitting if (copy := self._first_rows("tokens", ids, ids.numel())) is not None]

    def backward_ended(self, nodes: Iterable[Any]) -> None:
        """`nodes` are those of its graph that stand before the loss."""
        awaited = tuple(self._awaited)  # another thread may be in the same model's next forward
        marks = {mark for node in nodes for mark in self._marks.names_of(node)} if awaited else ()
        self.loss_calls += [call for mark, call in awaited if mark in marks]
        self._awaited = deque((entry for entry in awaited if entry[0] not in marks), _MOST_LOSS_CALLS)
        if self._model_call is not None:
            self.model_calls.append(self._model_call)
        self._model_call = None
        self._embedded.clear()


def _outline(tensor: Tensor) -> tuple[tuple[int, ...], str]:
    return layouts.shape_of(tensor), layouts.dtype_name(tensor.dtype)


def _is_plain(tensor: Tensor) -> bool:
    """Of any other kind of tensor only the shape and the type are given."""
    if type(tensor) not in layouts.ORDINARY_TYPES or not (layouts.has_values(tensor) and layouts.can_be_sliced(tensor)):
        return False
    is_real = tensor.dtype in layouts.PLAIN_FLOATS or not (tensor.is_floating_point() or tensor.is_complex())
    return is_real and not tensor.is_quantized and tensor.numel() > 0 and topology.is_whole(tensor)
