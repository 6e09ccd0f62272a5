"""Make the first training call again, in eval mode, as often as the experiments need and with one thing changed."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hooklog.check.arguments import Change, is_plain
from hooklog.check.first_call import FirstCall
from hooklog.check.losses import LossCall
from hooklog.check.operations import Lookup, Operation, Operations
from hooklog.check.results import CannotRunError
from hooklog.check.untouched import devices_of, storage_of, untouched
from hooklog.core import internals
from hooklog.core.capture import module_calls
from hooklog.core.capture.calls import Call
from hooklog.core.capture.outputs import inputs_of, named_tensors
from hooklog.core.model import topology
from hooklog.core.model.selection import ROOT
from hooklog.stats.records import Layer

MOST_PASSES = 20


class Crossing(NamedTuple):
    """Tensors on their way into or out of a layer."""

    layer: str
    module: nn.Module
    inputs: list[Tensor]
    outputs: list[Tensor] | None
    """None on the way in."""
    caller: str


@dataclass
class Pass:
    """What one replay gave."""

    outputs: dict[str, Tensor]
    last_output: Tensor | None
    """Of the last layer to run that gave more than one value."""
    operations: list[Operation]
    lookups: list[Lookup]
    losses: list[LossCall]
    rounding: float
    """The spacing of the coarsest type that any layer computed in."""
    is_random: bool
    buffers_read: set[tuple[int, str]]
    """Each as its module's id and its name."""


class Replay:
    """Runs one kept call, and leaves the model and the process as they were."""

    def __init__(self, call: FirstCall, names: dict[int, str]) -> None:
        """`names` are the layers', by the ids of their modules."""
        self.call, self.names, self.passes = call, names, 0
        self._is_verified = False
        # Full precision leaves less rounding to tell from a leak. Some models cannot do without their autocast.
        self._autocasts = [{}, call.autocast] if call.autocast else [{}]

    @property
    def module(self) -> nn.Module:
        if (module := self.call.module()) is None:
            raise CannotRunError("the model has been freed")
        return module

    def run(
        self,
        arguments: Change | None = None,
        lookups: Callable[[int, Tensor], Tensor] | None = None,
        on_crossing: Callable[[Crossing], None] | None = None,
        then: Callable[[Pass], None] | None = None,
        has_other_noise: bool = False,
    ) -> Pass:
        """Each pass starts from the same random state, and so draws the same noise.

        With `then` the pass keeps its graph, and that function runs before the model is put back.
        """
        _refuse_what_needs_other_ranks(self.module)
        while True:
            if self.passes == MOST_PASSES:
                raise CannotRunError(f"the other experiments have used all {MOST_PASSES} forward passes")
            self.passes += 1
            try:
                made = self._run(arguments, lookups or (lambda _, vectors: vectors), on_crossing, then, has_other_noise)
                del self._autocasts[1:]
                return made
            except CannotRunError:
                raise
            except Exception as error:
                reason = _describe(error)
            if len(self._autocasts) == 1:
                raise CannotRunError(reason)
            del self._autocasts[0]

    def _run(self, change: Change | None, lookups: Any, on_crossing: Any, then: Any, has_other_noise: bool) -> Pass:
        module, arguments = self.module, self.call.arguments.copied()
        layers = _Layers(self.names, self.names.get(id(module), ROOT), on_crossing)
        operations = layers.operations = Operations(lambda: layers.open[-1], lookups)
        with self._setting(then is not None), untouched(module, (*arguments.args, *arguments.kwargs.values())) as seen:
            # `eval()` itself may be overridden to merge weights, which would not come back bit for bit.
            for inner in module.modules():
                inner.training = False
            buffers = _buffers(module)
            if has_other_noise:
                _draw_once(module)
            before = _random_states(module)
            args, kwargs, _ = arguments if change is None else arguments.changed(change)
            with layers.followed(), operations:
                output = module.forward(*args, **kwargs) if self.call.is_direct else module(*args, **kwargs)
            made = Pass(
                {name: tensor for name, tensor in named_tensors(output)[0] if is_plain(tensor)},
                layers.last_output,
                operations.seen,
                operations.lookups,
                operations.losses,
                layers.rounding,
                not all(map(torch.equal, before, _random_states(module))),
                {key for key, storage in buffers.items() if storage in seen.read},
            )
            if then is not None:
                then(made)
        expected, given = self.call.first_input, layers.first_input
        if not self._is_verified and expected is not None and not (given is not None and torch.equal(given, expected)):
            raise CannotRunError("the loop calls .forward() directly, which hides its arguments")
        self._is_verified = True
        return made

    @contextmanager
    def _setting(self, with_gradients: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            # Compiled parts would be compiled anew for eval mode, and would hide their layers.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(with_gradients))
            for device in {"cpu", *self.call.autocast}:
                # The loop's own autocast may still be on, and must not find weights in its cache that have no graph.
                dtype = self._autocasts[0].get(device)
                stack.enter_context(torch.autocast(device, dtype, dtype is not None, cache_enabled=False))
            stack.callback(setattr, internals.aside, "is_on", False)
            internals.aside.is_on = True
            yield


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def _describe(error: Exception) -> str:
    if is_out_of_memory(error):
        return "out of memory"
    return f"the forward pass raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"


def _refuse_what_needs_other_ranks(module: nn.Module) -> None:
    modules, parameters = list(module.modules()), list(module.parameters())
    if topology.uses_fsdp2(modules) or any(topology.is_dtensor(one) or internals.hidden_by(one) for one in parameters):
        raise CannotRunError("the weights are sharded")
    if any(one.is_meta for one in parameters):
        raise CannotRunError("the weights are offloaded")
    if any(isinstance(one, nn.parallel.DistributedDataParallel | nn.DataParallel) for one in modules):
        raise CannotRunError("a part of the model has a data-parallel wrapper of its own")
    if other := {device.type for device in devices_of(modules)} - {"cuda", "mps", "xpu"}:
        raise CannotRunError(f"the model is on {other.pop()}")


def _buffers(module: nn.Module) -> dict[tuple[int, str], int]:
    tables = ((id(one), internals.buffers_of(one)) for one in module.modules())
    return {(key, name): storage_of(buffer) for key, table in tables for name, buffer in table.items()}


def _random_states(module: nn.Module) -> list[Tensor]:
    devices = sorted(devices_of(module.modules()), key=str)
    return [torch.get_rng_state(), *(torch.get_device_module(device).get_rng_state(device) for device in devices)]


def _draw_once(module: nn.Module) -> None:
    for device in (torch.device("cpu"), *devices_of(module.modules())):
        torch.rand(8, device=device)


class _Layers:
    """Follows the module calls of one replay."""

    operations: Operations

    def __init__(self, names: dict[int, str], outermost: str, on_crossing: Callable[[Crossing], None] | None) -> None:
        self._names, self._on_crossing, self._thread = names, on_crossing, threading.get_ident()
        self._modules: list[nn.Module] = []
        self.open = [outermost]
        self.rounding = torch.finfo(torch.float32).eps
        self.first_input: Tensor | None = None
        self.last_output: Tensor | None = None

    @contextmanager
    def followed(self) -> Iterator[None]:
        module_calls.follow(self, True)
        try:
            yield
        finally:
            module_calls.follow(self, False)

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        if threading.get_ident() != self._thread or (name := self._names.get(id(module))) is None:
            return None
        inputs = inputs_of(args, kwargs)
        with self._unseen():
            if inputs and self.first_input is None and is_plain(inputs[0]):
                self.first_input = inputs[0].detach().clone()
            self._cross(Crossing(name, module, inputs, None, self.open[-1]))
        self.open.append(name)
        self._modules.append(module)
        return Call(Layer(name, type(module).__name__), False, False, args, kwargs)

    def end(self, call: Call) -> None:
        name, module = self.open.pop(), self._modules.pop()
        with self._unseen():
            outputs = [tensor for tensor in call.outputs() if tensor.is_floating_point() and is_plain(tensor)]
            self.rounding = max([self.rounding, *(torch.finfo(tensor.dtype).eps for tensor in outputs)])
            self.last_output = next((tensor for tensor in outputs if tensor.dim()), self.last_output)
            self._cross(Crossing(name, module, call.inputs(), outputs, self.open[-1]))

    def _cross(self, crossing: Crossing) -> None:
        if self._on_crossing is not None:
            self._on_crossing(crossing._replace(inputs=list(filter(is_plain, crossing.inputs))))

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        self.operations.is_paused = True
        try:
            with internals.without_dispatch_modes(), torch.no_grad():
                yield
        finally:
            self.operations.is_paused = False
