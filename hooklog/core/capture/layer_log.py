"""The layers' figures of one sample: what each call took and gave, and the gradients that came back to it."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture import backward_calls
from hooklog.core.capture.calls import GRADIENT_OF, Call, Event
from hooklog.core.capture.contributions import Contribution
from hooklog.core.capture.delivery import Delivery
from hooklog.core.capture.gradient_hooks import hook_gradient
from hooklog.core.capture.graph import OutputMarks
from hooklog.core.capture.passes import Pass, Passes, Verdict, verdict
from hooklog.core.guard import Guard
from hooklog.core.model.selection import MAX_LAYERS
from hooklog.core.reduce import layouts
from hooklog.probes.probe import Source
from hooklog.stats.ledger import Ledger, Placement
from hooklog.stats.records import Layer, Output

_FOLD_AFTER = 256
# A pass in eval mode may come first, and prove to be no training pass.
_FIRST_CALLS = 4
_MAX_NAMES = 2 * MAX_LAYERS
_OUTPUT = Source.OUTPUT  # quicker to look up

_TOO_MANY_NAMES = f"one step has over {_MAX_NAMES:,} outputs and taps. The rest are left out."
_CHANGED_VIEW = (
    "{name} gives or takes a view that is then changed in place, and autograd keeps no gradient for such a view. "
    "Its gradient figures are left out. Use the out-of-place operation to see them."
)
_NESTED = (
    "autograd.grad reaches {name} from inside a backward pass, as in a neural ODE's adjoint. What it carries need not "
    "be the loss's gradient, so the gradients at such layers are left out. grad_norm is still recorded. To see them, "
    "backpropagate through the solver, or use torch.utils.checkpoint."
)

Inputs = Callable[[], Sequence[Tensor]]
Join = Callable[[], Contribution | None]
"""Gives the contribution of the backward pass that is running this hook, if the sample has a part in that pass."""


class _Site:
    """One tensor whose gradient is awaited. With no `kind` it only shows that a backward reached its pass."""

    __slots__ = ("kind", "leaf", "name", "origin", "reached_by", "recomputed_in")

    def __init__(self, kind: Source | None, name: str, origin: Pass, recomputed_in: int = -1) -> None:
        self.kind, self.name = kind, name
        self.origin, self.recomputed_in = origin, recomputed_in
        self.reached_by: tuple[Contribution, ...] = ()
        self.leaf: tuple[Any, ...] | None = None


class LayerLog:
    """Hands the tensors of one sample's calls, and their gradients, to the probes."""

    def __init__(self, delivery: Delivery, guard: Guard, join: Join, passes: Passes) -> None:
        self._delivery, self._deliver, self._join, self.passes = delivery, delivery.deliver, join, passes
        self.guarded, self._problems, probes = guard.run, guard.problems, delivery.probes
        self._wants_inputs, self._wants_gradients = probes.want(Source.INPUT), probes.want(Source.OUTPUT_GRADIENT)
        self.records_operations = probes.want(Source.ATTENTION) or probes.want(Source.ROUTING)
        self.kept = passes.kept
        self.marks: OutputMarks | None = None
        self.on_model_call: Callable[[Call], None] | None = None
        self.on_embedding: Callable[[Call], None] | None = None
        self.last_layers: Collection[str] = ()
        """The first outputs of each are delivered a second time, as `Source.LAST_OUTPUT`."""
        self._open = True
        self.lock = threading.RLock()
        """Guards the sample's ledgers, where several threads run passes through one model."""
        self.measures_calls = True
        """Once this is False, later forwards belong to another update, and only their gradients are still wanted."""
        self._ran_in: dict[tuple[Source, str], int] = {}
        """The backward inside which each layer was last recorded, or -1."""
        self._deferred: Counter[tuple[Source, str]] = Counter()
        """Forwards that were passed over, to be recorded when a reentrant checkpoint runs them again."""
        self._leaf_hooks: dict[tuple[Any, ...], Any] = {}
        self._joined: dict[int, Contribution] = {}
        """What `join` has given for each backward that is running, by its graph task."""

    @property
    def is_running(self) -> bool:
        return self.passes.is_running

    @property
    def may_record(self) -> bool:
        """False where the pass that this thread is in is known to be left out."""
        return self.passes.stack.current is not None or internals.backward_id() != -1

    def has_seen(self, name: str) -> bool:
        return name in self.kept.outputs or (Source.OUTPUT, name) in self._deferred or self.passes.has_tentative

    def close(self) -> None:
        """Graphs that the user keeps still point here, so let go of everything."""
        self._open, self.marks, self.on_model_call, self.on_embedding = False, None, None, None
        while self._leaf_hooks:
            self._leaf_hooks.popitem()[1].remove()
        self.passes.clear()
        self._joined.clear()

    # Eager calls.

    def enter(self, call: Call) -> None:
        task = internals.backward_id()
        if task == -1:
            stack = self.passes.stack
            if not stack.calls:
                self._begin_pass(call)
            stack.calls.append(call)
        if call.recorded and self._wants_inputs:
            first = next((tensor for tensor in call.inputs() if layouts.has_values(tensor)), None)
            if first is not None:
                self._see(Source.INPUT, call.layer.name, call.layer, first, tuple, task)

    def leave(self, call: Call, outputs: Sequence[tuple[str, Tensor]]) -> None:
        stack, task = self.passes.stack, internals.backward_id()
        calls = stack.calls
        if task == -1:
            if not calls:
                self._begin_pass(call)
            elif calls[-1] is call:
                calls.pop()
        if call.recorded:
            for suffix, tensor in outputs:
                self._see(_OUTPUT, call.layer.name + suffix, call.layer, tensor, call.inputs, task)
        if call.layer.vocabulary and self.on_embedding is not None and stack.current is not None:
            self.on_embedding(call)
        if task == -1 and not calls:
            ended, stack.current = stack.current, None
            if ended is not None and ended is not self.kept:
                for tensor in call.outputs():
                    self._await_gradient(_Site(None, "", ended), tensor, call.inputs)

    def _begin_pass(self, call: Call) -> None:
        begun = self.passes.begin(verdict(torch.is_grad_enabled(), call.training))
        if begun is not None and self.passes.takes_the_models_input(call.layer.name):
            if self.on_model_call is not None and self.measures_calls:
                self.on_model_call(call)
            for tensor in call.inputs():
                if tensor.is_floating_point():
                    self._measure(Source.MODEL_INPUT, begun, call.layer.name, tensor, None)

    def _see(self, kind: Source, name: str, layer: Layer, tensor: Tensor, inputs: Inputs, task: int) -> None:
        stack = self.passes.stack
        origin = stack.current
        if task != -1:
            origin = self.kept
            self._see_in_backward(kind, name, layer, tensor, None)
        elif origin is not None:
            self._ran_in[kind, name] = -1
            self._measure(kind, origin, name, tensor, None, layer)
            if not torch.is_grad_enabled() and internals.in_reentrant_checkpoint():
                return  # its gradient will pass through the recomputation
        else:
            self._deferred[kind, name] += stack.will_recompute
            return
        if self._wants_gradients or kind is Source.INPUT:
            self._await_gradient(_Site(kind, name, origin, task), tensor, inputs)

    def _see_in_backward(self, kind: Source, name: str, layer: Layer, tensor: Tensor, place: Placement | None) -> None:
        if self._is_new_in_backward(kind, name):
            self._measure(kind, self.kept, name, tensor, place, layer)

    def _is_new_in_backward(self, kind: Source, name: str) -> bool:
        """A checkpoint runs a forward again. GradCache runs one for the first time with gradients."""
        self._join()
        task, earlier = internals.backward_id(), self._ran_in.get((kind, name))
        if self._deferred[kind, name] > 0:
            self._deferred[kind, name] -= 1
            task = -1
        elif kind is Source.MODEL_INPUT or earlier == -1 or (earlier != task and backward_calls.is_running(earlier)):
            return False
        self._ran_in[kind, name] = task
        return True

    def operation(
        self, kind: Source, layer: Layer, has_output: bool, read: Callable[[], Tensor | None], judged: Verdict | None
    ) -> None:
        """Attention or routing inside a layer. `judged` comes from a compiled graph."""
        name, stack = layer.name, self.passes.stack
        if not (self._delivery.probes.want(kind) and self.measures_calls):
            return
        if internals.backward_id() != -1:
            origin = self.kept if self._is_new_in_backward(kind, name) else None
        elif (origin := stack.current if judged is None else self.passes.of_graph(judged, False)) is None:
            self._deferred[kind, name] += stack.will_recompute
        else:
            self._ran_in[kind, name] = -1
        try:
            if origin is None or (table := read()) is None:
                return
        except Exception as error:
            self._delivery.lose(kind, name)
            return self._problems.fail_now(f"measuring {kind.value}", error, subject=name)
        with self.lock:
            if not has_output:  # it needs a place in the list of layers all the same
                origin.outputs.setdefault(name, Output(layer, (), ""))
            self._deliver(kind, origin.ledger, name, table)
        self.keep_small(origin.ledger)

    def _await_gradient(self, site: _Site, tensor: Tensor, inputs: Inputs) -> None:
        if not (tensor.requires_grad and internals.SEES_BACKWARD):
            return
        handle = hook_gradient(tensor, partial(self.guarded, "measuring a gradient", self.receive, site), inputs)
        if handle is None:
            return
        # A leaf, such as a parameter that a layer returns, has one gradient however many calls show it.
        site.leaf = (site.recomputed_in, id(tensor), site.kind, site.name)
        if (earlier := self._leaf_hooks.pop(site.leaf, None)) is not None:
            earlier.remove()
        self._leaf_hooks[site.leaf] = handle

    # Calls inside a compiled graph.

    def compiled(self, event: Event) -> None:
        kind, name, tensor = event.kind, event.layer.name + event.suffix, event.tensor
        if kind in GRADIENT_OF.values():
            self._compiled_gradient(event, name)
        elif tensor is None or (kind is Source.INPUT and not self._wants_inputs):
            return
        elif internals.backward_id() != -1:
            self._see_in_backward(kind, name, event.layer, tensor, event.placement)
        elif (origin := self.passes.of_graph(event.verdict, event.begins_pass)) is None:
            self._deferred[kind, name] += self.passes.stack.will_recompute
        elif kind is not Source.MODEL_INPUT:
            self._ran_in[kind, name] = -1
            self._measure(kind, origin, name, tensor, event.placement, event.layer)
        elif not self.passes.stack.calls and self.passes.takes_the_models_input(name):
            self._measure(kind, origin, name, tensor, event.placement)

    def _compiled_gradient(self, event: Event, name: str) -> None:
        kind = Source.OUTPUT if event.kind is Source.OUTPUT_GRADIENT else Source.INPUT
        origin = self.kept
        if event.verdict is Verdict.TENTATIVE and (backward := self._join()) is not None:
            origin = self.passes.reached_in_graph((kind, name), backward.claimed)
        wanted = self._wants_gradients if kind is Source.OUTPUT else self._wants_inputs
        self.receive(_Site(kind if wanted else None, name, origin), event.tensor, event.placement)

    # Measuring.

    def receive(self, site: _Site, gradient: Tensor | None, place: Placement | None = None) -> None:
        # A reentrant checkpoint differentiates its recomputation in a nested backward. Any other uses the first
        # forward's graph, which has its hooks already.
        task = internals.backward_id()
        if not self._open or site.recomputed_in == task != -1 or internals.is_transformed():
            return
        if (backward := self._joined.get(task)) is None:
            if (backward := self._join()) is None:
                return self._pass_over(site)
            self._joined[task] = backward
        backward.sites.append(site)
        if site.kind is None:
            return
        kind = GRADIENT_OF[site.kind]
        if gradient is None:
            self._delivery.lose(kind, site.name)
            self._problems.warn("view", _CHANGED_VIEW.format(name=site.name))
        # A batched gradient is a vectorised jacobian's, which is no step's backward.
        elif not internals.is_batched(gradient) and layouts.has_values(gradient) and (gradient.numel() or place):
            with self.lock:
                self._deliver(kind, backward.ledger, site.name, gradient, place)
            if backward.ledger.repeats > _FOLD_AFTER:
                self.keep_small(backward.ledger)

    def _pass_over(self, site: _Site) -> None:
        """The gradient is of no pass that this sample has a part in."""
        call = backward_calls.current()
        if site.kind is not None and call and call.outer and not (call.accumulates or call.creates_graph):
            self._delivery.lose(GRADIENT_OF[site.kind], site.name)
            self._problems.warn("nested", _NESTED.format(name=site.name))

    def _measure(
        self, kind: Source, origin: Pass, name: str, tensor: Tensor, place: Placement | None, layer: Layer | None = None
    ) -> None:
        """`layer` comes with a call's input or output, and not with the model's input."""
        if not (layouts.has_values(tensor) and (tensor.numel() or place)):
            return
        ledger = origin.ledger
        with self.lock:
            if kind is _OUTPUT and layer and self.measures_calls and name not in origin.outputs:
                if len(origin.outputs) >= _MAX_NAMES:
                    return self._problems.warn("names", _TOO_MANY_NAMES)
                origin.outputs[name] = Output(layer, layouts.shape_of(tensor), layouts.dtype_name(tensor.dtype))
            if layer:
                origin.calls[kind, name] += 1
            if not self.measures_calls:
                return
            self._deliver(kind, ledger, name, tensor, place, layer)
            if kind is _OUTPUT and self.marks is not None:
                self.marks.add(name, tensor)
                if name in self.last_layers and self.marks.calls[name] <= _FIRST_CALLS and layouts.is_dense(tensor):
                    self._deliver(Source.LAST_OUTPUT, ledger, name, tensor, place)
        if ledger.repeats > _FOLD_AFTER:
            self.keep_small(ledger)

    def keep_small(self, ledger: Ledger) -> None:
        if ledger.repeats > max(_FOLD_AFTER, 8 * len(self.kept.outputs or self.passes.frozen.outputs)):
            with self.lock:
                self._delivery.measure.fold(ledger)

    def backward_ended(self, sites: list[_Site], contribution: Contribution, is_training: bool) -> None:
        """The backward filled `.grad`, so the forward passes that it reached are training passes."""
        with self.lock:
            self._joined.clear()
            pool = self.kept if is_training else self.passes.frozen
            for site in sites:
                if site.origin.ledger is not self.kept.ledger:
                    site.origin.join(pool)
            # A leaf may come again in the next micro-batch, and will get a new hook there.
            fired = {site.leaf for site in sites} if self._leaf_hooks else ()
            for leaf in [leaf for leaf in self._leaf_hooks if leaf in fired or leaf[0] != -1]:
                self._leaf_hooks.pop(leaf).remove()
            arrivals = contribution.arrivals
            for site in sites:
                if site.kind is not None:
                    key = (site.kind, site.name)
                    arrivals[key] += 1
                    if site.reached_by:
                        contribution.overlaps.update((key, earlier) for earlier in site.reached_by)
                    site.reached_by = (*site.reached_by[-7:], contribution)
            self.keep_small(pool.ledger)
            self.keep_small(contribution.ledger)
