"""Find the layer where a NaN was born, by running the stopped step again on weights that are still intact."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hooklog.bad_steps.replaying import buffers_kept, run_calls
from hooklog.core import internals
from hooklog.core.capture import module_calls
from hooklog.core.capture.outputs import inputs_of, named_tensors
from hooklog.core.model import topology
from hooklog.core.model.selection import ROOT, walk
from hooklog.core.reduce import layouts
from hooklog.findings import nonfinite


class Birth(NamedTuple):
    """The layer in which a NaN or inf first showed when a stopped step ran again."""

    layer: str
    evidence: str
    flags: Tensor | None = None
    """Where the first tensor to show it is non-finite."""


def can_run_alone(model: nn.Module) -> bool:
    """False where a forward pass would wait for other ranks, which have no reason to make one."""
    if not topology.is_distributed():
        return True
    is_sharded = topology.uses_fsdp2(model.modules()) or not all(map(topology.is_whole, model.parameters()))
    holds_a_group = (
        isinstance(one, nn.SyncBatchNorm)
        or any(isinstance(value, torch.distributed.ProcessGroup) for value in vars(one).values())
        for one in model.modules()
    )
    return not (is_sharded or any(holds_a_group))


def in_a_parameter(named: Mapping[str, tuple[str, Tensor]]) -> Birth | None:
    """Each parameter comes with its layer."""
    broken = [name for name, (_, parameter) in named.items() if _first_poisoned([topology.local(parameter)[0]])]
    if not broken:
        return None
    more = f" So were {len(broken) - 1:,} more." if broken[1:] else ""
    return Birth(
        named[broken[0]][0],
        f"The parameter {broken[0]} was non-finite before this step.{more} A load, an earlier update, or a change made "
        "outside the optimizer may have put it there.",
    )


def find(model: nn.Module, calls: Sequence[Mapping[str, Any]], in_the_backward: bool) -> Birth | None:
    """None if this forward pass, and with `in_the_backward` its backward, stay finite."""
    tracker = _Tracker(model, in_the_backward)
    with _unnoticed(), buffers_kept(model), ExitStack() as stack:
        module_calls.follow(tracker, True)
        stack.callback(module_calls.follow, tracker, False)
        outputs = _floats(run_calls(model, calls, unwraps=True))
        if not in_the_backward:
            return tracker.birth if _first_poisoned(outputs, or_below=True) else None
        stack.close()
        outputs = [tensor for tensor in outputs if tensor.requires_grad]
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # Whatever the loss sent back, an infinite derivative turns it into inf or NaN.
        torch.autograd.grad(outputs, trained, list(map(torch.ones_like, outputs)), allow_unused=True)
    return tracker.birth


@contextmanager
def _unnoticed() -> Iterator[None]:
    was_aside, internals.aside.is_on = internals.aside.is_on, True
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        internals.aside.is_on = was_aside


def _floats(value: Any) -> list[Tensor]:
    found = (tensor for _, tensor in named_tensors(value)[0])
    return [tensor for tensor in found if tensor.is_floating_point() and layouts.is_dense(tensor)]


def _first_poisoned(tensors: Sequence[Tensor | None], or_below: bool = False) -> tuple[Tensor, Tensor] | None:
    """A tensor and its flags. A mask's -inf is harmless, so that counts only with `or_below`."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype in layouts.PLAIN_FLOATS and layouts.is_dense(tensor):
            values = tensor.detach()
            if (flags := ~values.isfinite() if or_below else values.isnan() | values.isposinf()).any():
                return tensor, flags.cpu()
    return None


@dataclass
class _Call:
    """One module's call in the pass that is run again."""

    name: str
    inputs: list[Tensor]
    was_given_minus_inf: bool
    output: Any = None


class _Tracker:
    """Follows one replay from layer to layer, and keeps the first sign of a non-finite value."""

    def __init__(self, model: nn.Module, follows_gradients: bool) -> None:
        self._names = {id(module): name or ROOT for name, module, *_ in reversed(list(walk(model)))}
        self._follows_gradients, self._thread = follows_gradients, threading.get_ident()
        self._stack: list[_Call] = []
        self._claimed: set[Any] = set()
        self._previous = ""
        self._born: Birth | None = None
        self._minus_inf: Birth | None = None
        """Where the -inf arose that the latest layers have handed on."""

    @property
    def birth(self) -> Birth | None:
        return self._born or self._minus_inf

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if id(module) not in self._names or threading.get_ident() != self._thread or self._born:
            return None
        name, inputs = self._names[id(module)], inputs_of(args, kwargs)
        around = self._stack[-1].name if self._stack else None
        given = None if self._follows_gradients else _first_poisoned(inputs[:1], or_below=True)
        if self._follows_gradients:
            self._claim(inputs, around or ROOT)
        elif around is not None:
            place = f"between {self._previous} and {name}" if self._previous else f"before {name}"
            self._look(inputs, given, around, f"Its own code {place} gives non-finite values")
        self._stack.append(call := _Call(name, inputs, given is not None))
        return call

    def end(self, call: Any) -> None:
        self._stack.pop()
        outputs, is_innermost = _floats(call.output), not self._previous.startswith(f"{call.name}.")
        if self._follows_gradients:
            self._claim(outputs, call.name)
        elif not self._born:
            own_code = self._previous and (call.name == ROOT or not is_innermost)
            what = f"Its own code after {self._previous}" if own_code else "Its forward"
            self._look(outputs, _first_poisoned(outputs[:1], True), call.name, f"{what} gives non-finite values")
        self._previous = call.name

    def _look(self, tensors: list[Tensor], in_the_stream: tuple[Tensor, Tensor] | None, layer: str, what: str) -> None:
        """A NaN that follows straight on a -inf was born with it."""
        if (found := _first_poisoned(tensors)) is not None:
            self._born = self._minus_inf or _described(layer, what, *found)
        elif in_the_stream is None:
            self._minus_inf = None
        elif self._minus_inf is None:
            self._minus_inf = _described(layer, what, *in_the_stream)

    def _claim(self, tensors: Sequence[Tensor], layer: str) -> None:
        """The operations behind these tensors that no earlier call has made are this layer's."""
        waiting = [tensor.grad_fn for tensor in tensors]
        while waiting:
            if (node := waiting.pop()) is not None and node not in self._claimed and node.next_functions:
                self._claimed.add(node)
                node.register_hook(partial(self._after_node, layer, type(node).__name__.partition("Backward")[0]))
                waiting += [producer for producer, _ in node.next_functions]

    def _after_node(self, layer: str, operation: str, made: Sequence[Tensor | None], _: object) -> None:
        if self._born is None and (found := _first_poisoned(made, or_below=True)) is not None:
            evidence = f"The outputs are finite, but the gradient turns non-finite in the backward of its {operation}."
            self._born = Birth(layer, f"{evidence} {nonfinite.CHECK_THE_BACKWARD}", found[1])


def _described(layer: str, what: str, tensor: Tensor, flags: Tensor) -> Birth:
    advice = nonfinite.CHECK_THE_RANGE if tensor.dtype is torch.float16 else nonfinite.CHECK_THE_FORWARD
    counts = f"({int(flags.sum()):,} of {flags.numel():,})"
    return Birth(layer, f"{what} {counts}, and no layer before it gives any. {advice}", flags)
