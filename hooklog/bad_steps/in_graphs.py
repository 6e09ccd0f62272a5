"""Keep a call of the model that a compiled function makes, where no Python runs.

`torch.compile(model)` needs none of this. For a compiled train step, or a compiled LightningModule, the graph gets an
op at each end of the outermost call and one for the gradient. `core.capture.compiled` gives the reasons for its form.
"""

import pickle
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hooklog.bad_steps import forward_state, rows
from hooklog.bad_steps.arguments import KIND, UNSAVED, Outliner
from hooklog.bad_steps.micro_batch import outlined
from hooklog.core.capture import compiled, dynamo
from hooklog.core.capture.gradient_hooks import hook_gradient
from hooklog.core.capture.outputs import inputs_of, named_tensors

_SCHEMA = "(Tensor[] tensors, Tensor token, str event, str note) -> ()"

_depths: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()


class TracedModule:
    """Stands for one module in a graph. Dynamo traces the `trace_` methods."""

    def __init__(self, name: str, tell: Callable[..., None]) -> None:
        self.name, self.tell = name, tell
        self._token = compiled.token_for(self)

    def trace_begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if compiled.is_wanted() and _go_deeper(1) == 1 and (torch.is_grad_enabled() or module.training):
            _enter(self._token, _plain(list(args)), _plain(kwargs))

    def trace_end(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if compiled.is_wanted() and _go_deeper(-1) == 0 and torch.is_grad_enabled():
            _leave(self._token, [tensor for _, tensor in named_tensors(output)[0]], inputs_of(args, kwargs))


@dynamo.run_while_tracing
def _go_deeper(by: int) -> int:
    depth = _depths.setdefault(dynamo.current_trace(), [0])
    depth[0] += by
    return depth[0]


def _plain(value: Any) -> Any:
    """What a node of a graph can be given. Of any other object it gets the tensors."""
    if value is None or isinstance(value, (Tensor, bool, int, float, str)):
        return value
    if type(value) is list:
        return [_plain(item) for item in value]
    if type(value) is tuple:
        return tuple([_plain(item) for item in value])
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    return {KIND: UNSAVED, "class": type(value).__name__, "tensors": [one for _, one in named_tensors(value)[0]]}


def _as_given(value: Any) -> Any:
    """A graph turns lists and dicts into frozen classes of its own."""
    if isinstance(value, dict):
        return {key: _as_given(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_as_given, value))
    return value


@dynamo.opaque_to_dynamo
def _enter(token: Tensor, args: Any, kwargs: Any) -> None:
    call = outlined("", _as_given(args), _as_given(kwargs), Outliner())
    tensors, call.tensors = call.tensors, []
    call.state["autocast"] = forward_state.autocast_dtype(tensors[0].device) if tensors else None
    _emit(tensors, token, "enter", call)


@dynamo.opaque_to_dynamo
def _leave(token: Tensor, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    measured, scalars = rows.worth_measuring(outputs)
    _emit([*measured, *scalars], token, "leave", len(measured))
    for place, tensor in enumerate(measured):
        hook_gradient(tensor, partial(_reach, token, place), lambda: inputs)


def _reach(token: Tensor, place: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        _emit([gradient], token, "reach", place)


def _emit(tensors: Sequence[Tensor], token: Tensor, event: str, note: object) -> None:
    torch.ops.hooklog.keep.default([tensor.detach() for tensor in tensors], token, event, pickle.dumps(note).hex())


@torch.library.custom_op("hooklog::keep", mutates_args=(), schema=_SCHEMA, **compiled.OUTSIDE_CUDA_GRAPHS)
def _keep(tensors: list[Tensor], token: Tensor, event: str, note: str) -> None:
    if (traced := compiled.owner_of(token)) is not None:
        traced.tell(event, traced.name, tensors, pickle.loads(bytes.fromhex(note)))


_keep.register_fake(lambda *_: None)
if dynamo.RECORDS_COMPILED:
    dynamo.keep_in_graph(torch.ops.hooklog.keep.default)
