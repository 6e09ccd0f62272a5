"""Record from inside a torch.compile graph, with no graph break.

While a sample listens Dynamo compiles a twin of each graph, in which every layer is followed by a call to one
opaque op. The op reads its tensor and returns nothing, so the model's data flow is untouched. Each choice
here avoids a failure of the obvious one:

- A layer is named by a 0-d CPU tensor. A Python int would be guarded on, and each block would recompile.
- The gradient hook is registered behind `allow_in_graph`. When Dynamo traces `register_hook` itself, it drops
  the model's later attribute writes.
- The op declares no mutation and is kept by `has_side_effect`. A mutating op fails on a second forward, and an
  ordered effect fails under DDP.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture import dynamo
from hooklog.core.capture.calls import GRADIENT_OF
from hooklog.core.capture.gradient_hooks import hook_gradient
from hooklog.core.capture.passes import Verdict, verdict
from hooklog.core.model import topology
from hooklog.core.reduce import layouts
from hooklog.probes.probe import Source
from hooklog.stats.ledger import Placement

Receiver = Callable[[Source, str, Tensor | None, Placement | None, Verdict, bool], None]

_receivers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_GRADIENT_OF = {kind.value: gradient.value for kind, gradient in GRADIENT_OF.items()}


def token_for(owner: Any) -> Tensor:
    """What stands for `owner` in a graph. Its `from_graph` method, a `Receiver`, gets what the graph records."""
    number = next(_numbers)
    _receivers[number] = owner
    with torch.inference_mode(False), internals.without_dispatch_modes():
        return torch.tensor(number, device="cpu")


def owner_of(token: Tensor) -> Any:
    return _receivers.get(int(token))


# Replaying a CUDA graph would skip the op's body, so the op must stay out of one.
OUTSIDE_CUDA_GRAPHS = {"tags": [tag]} if (tag := getattr(torch.Tag, "cudagraph_unsafe", None)) is not None else {}
# Spelt out, since torch 2.6 cannot read it from the annotations.
_SCHEMA = "(Tensor? tensor, Tensor token, str kind, str suffix, SymInt[] placement, SymInt judged, bool begins) -> ()"


@torch.library.custom_op("hooklog::record", mutates_args=(), schema=_SCHEMA, **OUTSIDE_CUDA_GRAPHS)
def _record(
    tensor: Tensor | None,
    token: Tensor,
    kind: str,
    suffix: str,
    placement: list[int],
    judged: int,
    begins: bool,
) -> None:
    owner = owner_of(token)
    if owner is not None:
        owner.from_graph(
            Source(kind), suffix, tensor, Placement(*placement) if placement else None, Verdict(judged), begins
        )


_record.register_fake(lambda *_: None)
if dynamo.RECORDS_COMPILED:
    dynamo.keep_in_graph(torch.ops.hooklog.record.default)


def _emit(tensor: Tensor | None, token: Tensor, kind: str, suffix: str, judged: int, begins: bool) -> None:
    values, placement = None, None
    if tensor is not None:
        try:
            values, placement = topology.local(tensor)
        except topology.PartialTensorError:
            kind = Source.UNSENT_OUTPUT.value
    torch.ops.hooklog.record.default(values, token, kind, suffix, list(placement or ()), judged, begins)


@dynamo.opaque_to_dynamo
def _observe(
    tensor: Tensor, inputs: Sequence[Tensor], token: Tensor, kind: str, suffix: str, judged: int, begins: bool
) -> None:
    if tensor.dtype is torch.bool:
        return
    if not layouts.is_dense(tensor):
        return _emit(None, token, Source.UNSENT_OUTPUT.value, suffix, judged, begins) if kind in _GRADIENT_OF else None
    _emit(tensor, token, kind, suffix, judged, begins)
    if tensor.requires_grad and kind in _GRADIENT_OF:
        # A graph's own input is a leaf only while it is traced. A hook on it would stay for good.
        if tensor.grad_fn is None:
            return

        def receive(gradient: Tensor | None) -> None:
            _emit(gradient, token, _GRADIENT_OF[kind], suffix, judged, False)

        hook_gradient(tensor, receive, lambda: inputs)


class _Trace:
    """The calls that Dynamo is inside. This lives beside the trace, where it adds no guard and no side effect."""

    def __init__(self) -> None:
        self.depth = 0
        self.verdict = Verdict.KEEP
        self.recorded = False


_traces: weakref.WeakKeyDictionary[Any, _Trace] = weakref.WeakKeyDictionary()


def _trace() -> _Trace:
    key = dynamo.current_trace()
    if key not in _traces:
        _traces[key] = _Trace()
        dynamo.note_twin()
    return _traces[key]


@dynamo.run_while_tracing
def is_wanted() -> bool:
    """An exported graph outlives the watcher. This must run for real: torch 2.9 traces `is_exporting` as True."""
    return dynamo.RECORDS_COMPILED and not dynamo.is_exporting()


@dynamo.run_while_tracing
def enter(gradients_on: bool, training_mode: bool) -> bool:
    """Whether this call is the outermost."""
    trace = _trace()
    trace.depth += 1
    if trace.depth == 1:
        trace.verdict, trace.recorded = verdict(gradients_on, training_mode), False
    return trace.depth == 1


@dynamo.run_while_tracing
def leave() -> bool:
    trace = _trace()
    trace.depth = max(0, trace.depth - 1)
    return True


@dynamo.run_while_tracing
def current_verdict() -> int:
    return int(_trace().verdict)


@dynamo.run_while_tracing
def _begins_pass() -> bool:
    trace = _trace()
    begins, trace.recorded = not trace.recorded, True
    return begins


def observe(tensor: Tensor, inputs: Sequence[Tensor], token: Tensor, kind: str, suffix: str) -> None:
    """Dynamo traces this, between `enter` and `leave`."""
    _observe(tensor, inputs, token, kind, suffix, current_verdict(), _begins_pass())


def note_unread_output(token: Tensor) -> None:
    """Dynamo traces this, for an output whose tensors cannot be reached."""
    torch.ops.hooklog.record.default(None, token, "unread_output", "", [], 0, False)
