"""Copy what the model is given at every step, and notice which backward pass goes through each forward."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hooklog.bad_steps import forward_state, rows
from hooklog.bad_steps.arguments import KIND, Outliner, copy_of
from hooklog.bad_steps.in_graphs import TracedModule
from hooklog.bad_steps.micro_batch import Deferred, MicroBatch, SavedCall, outlined
from hooklog.core import internals
from hooklog.core.capture import backward_calls, module_calls
from hooklog.core.capture.backward_calls import BackwardCall
from hooklog.core.capture.gradient_hooks import hook_gradient
from hooklog.core.capture.outputs import inputs_of, named_tensors
from hooklog.core.guard import Guard
from hooklog.core.model import topology
from hooklog.core.model.selection import Selection, unwrap, walk
from hooklog.evidence import loss_calls

MAX_STEP_BYTES, MAX_DEFERRED_BYTES = 256 * 2**20, 32 * 2**20
MAX_BATCHES = 1024
_MOST_CALLS, _MOST_LOSSES = 256, 8
# A loss may stand behind another network, as a generator's does.
_MOST_NODES = 256
_TOO_LARGE = (
    f"one step has over {MAX_STEP_BYTES >> 20} MB of inputs and targets, or over {MAX_BATCHES:,} calls of the model, "
    "so a part of its batch is not kept, and examples are numbered without it. A bad step is still noticed."
)
# These run the model where its own call cannot be seen: in a graph, or as replicas on other threads.
_STAND_INS = ("OptimizedModule", "DataParallel")


class _Part(NamedTuple):
    """The model, or a module in it that has parameters."""

    module: "weakref.ref[nn.Module]"
    name: str
    takes_sequences_first: bool


@dataclass(slots=True)
class _Call:
    """A call that is under way. One inside another has only its `output`."""

    args: Any = ()
    kwargs: Any = None
    batch: MicroBatch | None = None
    output: Any = None
    last_output: Tensor | None = None
    """That of the latest layer inside it."""
    looks_inside: bool = False
    rereads_autocast: bool = False


class _Inside(threading.local):
    """The outermost call into the model that one thread is making."""

    call: _Call | None = None


class Forwards:
    """Follows one model's calls, and makes a `MicroBatch` of each forward pass."""

    def __init__(
        self,
        selection: Selection,
        guard: Guard,
        on_begin: Callable[[], None],
        on_reach: Callable[[BackwardCall, MicroBatch], None],
    ) -> None:
        """`on_begin` is called before a forward pass runs, and `on_reach` inside a backward that goes through one."""
        self._selection, self._run, self._problems = selection, guard.run, guard.problems
        self._on_begin, self._on_reach = on_begin, on_reach
        self._inside, self._key = _Inside(), f"hooklog batch {id(self)}"
        self._version = -1
        self._parts: dict[int, _Part] = {}
        self._modules: list[tuple[str, weakref.ref[nn.Module]]] = []
        self._traced: dict[int, TracedModule] = {}
        self._recent: deque[MicroBatch] = deque()
        """Of this step and the last. A graph's hooks hold them weakly, since a loop may keep its graphs for good."""
        self._open: MicroBatch | None = None
        """The one that further calls of the model's parts belong to."""
        self._outputs: dict[int, tuple[weakref.ref[Tensor], int, dict[str, Any]]] = {}
        """Those of the open one's calls by id, each with its version and what stands for it in a later call."""
        self._has_sequences_first = False
        self._may_hide_outputs = True
        """The model's latest call gave only its loss, so that its last layer has to tell the examples apart."""
        self._step = self._deferred_bytes = 0
        self.has_left_out = self._has_dropped = False

    def follow(self, is_on: bool) -> None:
        module_calls.follow(self, is_on)
        loss_calls.listen(self._hear, is_on)
        self._recent.clear()
        self._open, self._outputs = None, {}

    def close_batch(self) -> MicroBatch | None:
        """A backward has ended. The latest forward pass comes back, unless a backward has gone through it."""
        batch, self._open = self._open, None
        return None if batch is None or batch.is_reached or batch not in self._recent else batch

    def step_ended(self) -> None:
        """A second optimizer's backward may yet go through the latest ones."""
        self._step, self._deferred_bytes = self._step + 1, 0
        if self._inside.call is not None:
            self._leave_the_model()  # Ctrl-C has kept a call from ending
        while self._recent and self._recent[0].step < self._step - 1:
            self._recent.popleft()

    def _look_at_the_model(self) -> None:
        model, self._version = self._selection.model(), self._selection.version
        found = {id(module): (name, module) for name, module, *_ in reversed(list(walk(model)) if model else [])}
        self._modules = [(name, weakref.ref(module)) for name, module in found.values()]
        self._parts = {
            key: _Part(weakref.ref(one), "" if one is model else name, vars(one).get("batch_first") is False)
            for key, (name, one) in found.items()
            if one is model or next(one.parameters(), None) is not None
        }
        self._has_sequences_first = any(part.takes_sequences_first for part in self._parts.values())
        self._traced = {}

    # Each eager call of a module in the process, on its own thread.

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        if (outermost := self._inside.call) is not None:
            return self._begin_inside(outermost, module, args) if outermost.looks_inside else None
        if internals.aside.is_on or forward_state.replay.is_on:
            return None
        if self._version != self._selection.version:
            self._run("looking at the model", self._look_at_the_model)
        if type(module).__name__ in _STAND_INS:
            module = unwrap(module)
        part = self._parts.get(id(module))
        if part is None or part.module() is not module or (not part.name and internals.is_redirected(module)):
            return None
        call = _Call(args, kwargs, self._run("keeping the model's inputs", self._enter, part, args, kwargs))
        if call.batch is not None:
            # accelerate puts its autocast around `forward`, inside the call.
            call.rereads_autocast = "forward" in vars(module) and call.batch.is_whole
            call.looks_inside = call.rereads_autocast or self._has_sequences_first or self._may_hide_outputs
            self._note_layout(call.batch, part, args)
        self._inside.call = call
        module_calls.pass_through(not call.looks_inside)
        return call

    def _begin_inside(self, outermost: _Call, module: nn.Module, args: tuple[Any, ...]) -> _Call | None:
        part, batch = self._parts.get(id(module)), outermost.batch
        if part is None or batch is None or not part.name or internals.aside.is_on:
            return None
        if outermost.rereads_autocast:
            outermost.rereads_autocast, batch.calls[-1].state["autocast"] = False, self._autocast()
            outermost.looks_inside = self._has_sequences_first or self._may_hide_outputs
        self._note_layout(batch, part, args)
        return _Call() if self._may_hide_outputs else None

    def _note_layout(self, batch: MicroBatch, part: _Part, args: tuple[Any, ...]) -> None:
        if part.takes_sequences_first and args and isinstance(args[0], Tensor) and args[0].ndim == 3:
            batch.second = None if args[0].is_nested else args[0].shape[1]

    def end(self, call: _Call) -> None:
        if (outermost := self._inside.call) is not call:
            if outermost is not None and isinstance(call.output, Tensor) and call.output.ndim:
                outermost.last_output = call.output
            return
        self._leave_the_model()
        if call.batch is not None and call.output is not None:
            self._run("looking at the model's output", self._leave, call.batch, call)

    def _leave_the_model(self) -> None:
        self._inside.call = None
        module_calls.pass_through(False)

    def _autocast(self) -> torch.dtype | None:
        return forward_state.autocast_dtype(self._device())

    def _device(self) -> torch.device:
        parameters = (slot.get() for slot in self._selection.all_parameters.values())
        first = next((one for one in parameters if one is not None), None)
        return torch.device("cpu") if first is None else first.device

    def _enter(self, part: _Part, args: tuple[Any, ...], kwargs: dict[str, Any]) -> MicroBatch | None:
        if internals.is_tracing() or torch.is_inference_mode_enabled():
            return None
        # Checkpointing runs a forward again inside the backward. Only the whole model's can be the first with a graph.
        if part.name and internals.backward_id() != -1:
            return None
        if not torch.is_grad_enabled() and not (part.name and getattr(self._selection.model(), "training", False)):
            return None  # a frozen part's input is the batch too, but validation's is not
        call = outlined(part.name, args, kwargs, Outliner(self._link_for) if part.name else Outliner())
        call.state["autocast"] = self._autocast()
        return self._add_call(call)

    def _add_call(self, call: SavedCall) -> MicroBatch:
        batch = self._open
        is_again = batch is not None and not call.has_history and any(one.module == call.module for one in batch.calls)
        if batch is None or not call.module or is_again or (batch.calls and not batch.calls[0].module):
            batch = self._new_batch()
        if len(batch.calls) < _MOST_CALLS and self._has_room(batch, call.tensors):
            call.tensors = list(map(copy_of, call.tensors))
            call.state["random_state"] = forward_state.random_state(self._device())
            call.state["eval_mode"] = [name for name, one in self._modules if not getattr(one(), "training", True)]
            batch.calls.append(call)
        else:
            batch.is_whole = False
        return batch

    def _new_batch(self) -> MicroBatch:
        self._on_begin()
        batch = self._open = MicroBatch(self._step)
        self._outputs = {}
        self._recent.append(batch)
        if len(self._recent) > MAX_BATCHES and self._recent[-1 - MAX_BATCHES].step == self._step:
            self._recent.remove(next(one for one in self._recent if one.step == self._step and not one.is_reached))
            self._has_dropped = True
        return batch

    def _has_room(self, batch: MicroBatch, tensors: Iterable[Tensor]) -> bool:
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        own = [one for one in self._recent if one.step == batch.step]
        # Forward passes that no backward has come to give way first, since validation may have made them.
        while (is_over := size + sum(one.nbytes for one in own) > MAX_STEP_BYTES) and size <= MAX_STEP_BYTES:
            if (spare := next((one for one in own if not one.is_reached and one is not batch), None)) is None:
                break
            own.remove(spare)
            self._recent.remove(spare)
            self._has_dropped = True
        if is_over:
            self._note_left_out()
        else:
            batch.nbytes += size
        return not is_over

    def _note_left_out(self) -> None:
        self.has_left_out = True
        self._problems.warn("large batch", _TOO_LARGE)

    def _link_for(self, tensor: Tensor) -> dict[str, Any] | None:
        known = self._outputs.get(id(tensor)) if self._open is not None else None
        return known[2] if known and known[0]() is tensor and known[1] == internals.version_of(tensor) else None

    def _leave(self, batch: MicroBatch, call: _Call) -> None:
        named = [("", call.output)] if isinstance(call.output, Tensor) else named_tensors(call.output)[0]
        number = len(batch.calls) - 1
        if batch.is_whole and batch.calls[-1].module:
            for place, (_, tensor) in enumerate(named):
                link = {KIND: "output", "call": number, "place": place}
                self._outputs[id(tensor)] = weakref.ref(tensor), internals.version_of(tensor), link
        measured, scalars = rows.worth_measuring([tensor for _, tensor in named])
        self._may_hide_outputs = bool(scalars) and not measured
        if self._may_hide_outputs and call.last_output is not None:
            measured = rows.worth_measuring([call.last_output])[0]
        receive = partial(self._receive, weakref.ref(batch), number)
        inputs = inputs_of(call.args, call.kwargs)
        for tensor in (*measured, *scalars):
            node: Any = tensor.grad_fn
            node.metadata[self._key] = weakref.ref(batch)
            hook_gradient(tensor, receive, lambda: inputs)
        self._measure(batch, measured, scalars, may_defer=True)

    def _measure(
        self, batch: MicroBatch, outputs: Sequence[Tensor], scalars: Sequence[Tensor], may_defer: bool = False
    ) -> None:
        if outputs:
            batch.shapes = [tuple(tensor.shape) for tensor in outputs]
            batch.output_sums = [self._rows(rows.sums, tensor, batch, may_defer) for tensor in outputs]
        if outputs and scalars and batch.calls and batch.is_whole and not batch.losses:
            batch.returned_loss = copy_of(scalars[0])
            batch.guesses = rows.guessed_losses(outputs[0], batch.calls[-1].tensors)

    def _rows(self, reduce: Callable[[Tensor, Any], Any], tensor: Tensor, batch: MicroBatch, may_defer: bool) -> Any:
        """On the host a step is judged at its own update, so holding a tensor until then is cheaper than reading it.

        A compiled graph uses its tensors' memory again, so there nothing is deferred.
        """
        size = tensor.numel() * tensor.element_size()
        if not (may_defer and tensor.is_cpu and self._deferred_bytes + size <= MAX_DEFERRED_BYTES):
            return reduce(tensor, batch.second)
        self._deferred_bytes += size
        return Deferred(reduce, tensor, batch.second)

    # Gradients, on autograd's threads.

    def _receive(self, reference: "weakref.ref[MicroBatch]", number: int, gradient: Tensor | None) -> None:
        if (batch := reference()) is not None:
            self._run("reading the gradient at the model's output", self._reach, batch, number, gradient, True)
        elif self._has_dropped:
            self._note_left_out()

    def _reach(self, batch: MicroBatch, number: int, gradient: Tensor | None, may_defer: bool = False) -> None:
        call = backward_calls.current()
        if call is None or not call.accumulates:
            return
        if self._has_dropped and batch not in self._recent:
            return self._note_left_out()
        batch.is_reached = True
        self._on_reach(call.outer or call, batch)
        is_last_call = number >= max(batch.gradient_norms, default=number)
        if gradient is not None and is_last_call and rows.is_measurable(gradient):
            norms = batch.gradient_norms.setdefault(number, [])
            if len(norms) < 2 * rows.MOST_OUTPUTS:
                norms.append(self._rows(rows.norms, gradient, batch, may_defer))

    # torch's losses.

    def _hear(self, function: str, arguments: Mapping[str, Any]) -> None:
        if self._recent:
            self._run("keeping a loss's targets", self._read_loss, function, arguments)

    def _read_loss(self, function: str, arguments: Mapping[str, Any]) -> None:
        given, target = next(iter(arguments.values())), arguments.get("target", arguments.get("targets"))
        nodes = [one.grad_fn for one in (given, target) if isinstance(one, Tensor) and one.grad_fn is not None]
        batch = nodes and (self._inside.call.batch if self._inside.call else self._batch_behind(nodes))
        if not batch or len(batch.losses) >= _MOST_LOSSES or not batch.calls:
            return
        if not rows.is_measurable(given):
            return
        # The loop may have passed its target first.
        true, copy = target if given.grad_fn else given, None
        if isinstance(true, Tensor) and topology.is_whole(true) and self._has_room(batch, [true]):
            batch.targets.append(copy := copy_of(true))
        # The loop may fill a weight's or a mask's memory again before the step is judged.
        may_defer = copy is not None and true is target and sum(map(torch.is_tensor, arguments.values())) == 2
        settings = {name: copy if may_defer and one is true else one for name, one in list(arguments.items())[1:]}
        batch.losses.append(self._rows(partial(rows.of_a_loss, function, settings), given, batch, may_defer))

    def _batch_behind(self, nodes: list[Any]) -> MicroBatch | None:
        seen = set(nodes)
        for node in nodes:
            if (reference := node.metadata.get(self._key)) is not None:
                return reference()  # type: ignore[no-any-return]
            for producer, _ in node.next_functions if len(nodes) < _MOST_NODES else ():
                if producer is not None and producer not in seen:
                    seen.add(producer)
                    nodes.append(producer)
        return None

    # A compiled function that calls the model.

    def to_trace(self) -> list[tuple[nn.Module, TracedModule]]:
        """Nothing where the model's own call has been seen, so that its graph stays the unwatched one."""
        if self._inside.call or internals.aside.is_on or forward_state.replay.is_on:
            return []
        if self._version != self._selection.version:
            self._run("looking at the model", self._look_at_the_model)
        if not self._traced:
            self._traced = {key: TracedModule(part.name, self._from_graph) for key, part in self._parts.items()}
        return [(one, self._traced[key]) for key, part in self._parts.items() if (one := part.module()) is not None]

    def _from_graph(self, event: str, name: str, tensors: list[Tensor], note: Any) -> None:
        if event == "reach":
            self._run("reading the gradient at the model's output", self._reach_in_a_graph, name, note, *tensors)
        elif self._inside.call or internals.aside.is_on or internals.backward_id() != -1:
            return
        elif event == "enter":
            self._run("keeping the model's inputs", self._add_call, replace(note, module=name, tensors=tensors))
        elif self._open is not None:
            self._run("looking at the model's output", self._measure, self._open, tensors[:note], tensors[note:])

    def _reach_in_a_graph(self, name: str, place: int, gradient: Tensor) -> None:
        """A compiled backward does not say which forward it belongs to. Autograd takes the latest first."""
        task = internals.backward_id()
        for batch in reversed(self._recent):
            number = next((at for at, one in reversed(list(enumerate(batch.calls))) if one.module == name), None)
            if number is not None and batch.reached_in_graphs.get((number, place)) != task:
                batch.reached_in_graphs[number, place] = task
                return self._reach(batch, number, gradient)
