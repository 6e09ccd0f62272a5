"""The layers' figures of one sample: what each call took and gave, and the gradients that came back to it."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture.backward import Backward, Backwards
from hooklog.core.capture.calls import GRADIENT_OF, Call, Event
from hooklog.core.capture.contributions import Contribution
from hooklog.core.capture.gradient_hooks import hook_gradient
from hooklog.core.capture.passes import Pass, Passes, Verdict, verdict
from hooklog.core.guard import Guard
from hooklog.core.model import topology
from hooklog.core.model.selection import MAX_LAYERS
from hooklog.core.reduce import layouts
from hooklog.core.reduce.measure import Measure
from hooklog.probes.probe import Source
from hooklog.probes.registry import Probes
from hooklog.stats.ledger import Channel, Ledger, Placement
from hooklog.stats.readings import Data, Reader
from hooklog.stats.records import Layer, Output

_FOLD_AFTER = 256
_MAX_NAMES = 2 * MAX_LAYERS
_OUTPUT = Source.OUTPUT  # quicker to look up

_CHANGED_VIEW = (
    "{name} gives or takes a view that is then changed in place, and autograd keeps no gradient for such a view. "
    "Its gradient figures are left out. Use the out-of-place operation to see them."
)

Inputs = Callable[[], Sequence[Tensor]]


class _Site:
    """One tensor whose gradient is awaited. With no `kind` it only shows that a backward reached its pass."""

    __slots__ = ("kind", "leaf", "log", "name", "origin", "reached_by", "recomputed_in")

    def __init__(self, log: "LayerLog", kind: Source | None, name: str, origin: Pass, recomputed_in: int = -1) -> None:
        self.log = log
        self.kind, self.name = kind, name
        self.origin, self.recomputed_in = origin, recomputed_in
        self.reached_by: tuple[Contribution, ...] = ()
        self.leaf: tuple[Any, ...] | None = None

    def receive(self, gradient: Tensor | None) -> None:
        self.log.guarded("measuring a gradient", self.log.receive, self, gradient, None)


class LayerLog:
    def __init__(self, probes: Probes, measure: Measure, guard: Guard, backwards: Backwards, passes: Passes) -> None:
        self._probes, self._reading, self._backwards, self.passes = probes, measure, backwards, passes
        self.guarded, self._problems, self._kernel_reader = guard.run, guard.problems, measure.kernel_reader
        self._wants_inputs, self._wants_gradients = probes.want(Source.INPUT), probes.want(Source.OUTPUT_GRADIENT)
        self.records_operations = probes.want(Source.ATTENTION) or probes.want(Source.ROUTING)
        self.kept = passes.kept
        self.incomplete: set[tuple[Channel[Any], str]] = set()
        self.on_output: Callable[[Ledger, str, Tensor], None] | None = None
        self._open = True
        self._lock = threading.RLock()
        self.measures_calls = True
        """Once it is off, later forwards belong to another update, and only their gradients are still wanted."""
        self._ran_in: dict[tuple[Source, str], int] = {}
        """The backward inside which each layer was last recorded, or -1."""
        self._deferred: Counter[tuple[Source, str]] = Counter()
        """Forwards that were passed over, to be recorded when a reentrant checkpoint runs them again."""
        self._leaf_hooks: dict[tuple[Any, ...], Any] = {}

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
        self._open, self.on_output = False, None
        while self._leaf_hooks:
            self._leaf_hooks.popitem()[1].remove()
        self.passes.clear()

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
        if task == -1 and not calls:
            ended, stack.current = stack.current, None
            if ended is not None and ended is not self.kept:
                for tensor in call.outputs():
                    self._await_gradient(_Site(self, None, "", ended), tensor, call.inputs)

    def _begin_pass(self, call: Call) -> None:
        begun = self.passes.begin(verdict(torch.is_grad_enabled(), call.training))
        if begun is not None and self.passes.takes_the_models_input(call.layer.name):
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
            self._await_gradient(_Site(self, kind, name, origin, task), tensor, inputs)

    def _see_in_backward(self, kind: Source, name: str, layer: Layer, tensor: Tensor, place: Placement | None) -> None:
        if self._is_new_in_backward(kind, name):
            self._measure(kind, self.kept, name, tensor, place, layer)

    def _is_new_in_backward(self, kind: Source, name: str) -> bool:
        """A checkpoint runs a forward again. GradCache runs one for the first time with gradients."""
        self._backwards.join()
        task, earlier = internals.backward_id(), self._ran_in.get((kind, name))
        if self._deferred[kind, name] > 0:
            self._deferred[kind, name] -= 1
            task = -1
        elif kind is Source.MODEL_INPUT or earlier == -1 or (earlier != task and self._backwards.is_running(earlier)):
            return False
        self._ran_in[kind, name] = task
        return True

    def operation(
        self, kind: Source, layer: Layer, has_output: bool, read: Callable[[], Data | None], judged: Verdict | None
    ) -> None:
        """Attention or routing inside a layer. `judged` comes from a compiled graph."""
        name, stack = layer.name, self.passes.stack
        if not (self._probes.want(kind) and self.measures_calls):
            return
        if internals.backward_id() != -1:
            origin = self.kept if self._is_new_in_backward(kind, name) else None
        elif (origin := stack.current if judged is None else self.passes.of_graph(judged, False)) is None:
            self._deferred[kind, name] += stack.will_recompute
        else:
            self._ran_in[kind, name] = -1
        try:
            if origin is None or (reading := read()) is None:
                return
        except Exception as error:
            self._mark_incomplete(kind, name)
            return self._problems.fail_now(f"measuring {kind.value}", error, subject=name)
        with self._lock:
            if not has_output:  # it needs a place in the list of layers all the same
                origin.outputs.setdefault(name, Output(layer, (), ""))
            for channel in self._probes.channels[kind]:
                origin.ledger.add(channel, name, [reading])
        self.keep_small(origin.ledger)

    def _await_gradient(self, site: _Site, tensor: Tensor, inputs: Inputs) -> None:
        if not (tensor.requires_grad and internals.SEES_BACKWARD):
            return
        handle = hook_gradient(tensor, site.receive, inputs)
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
        if event.verdict is Verdict.TENTATIVE:
            origin = self.passes.reached_in_graph((kind, name), self._backwards.join().claimed)
        wanted = self._wants_gradients if kind is Source.OUTPUT else self._wants_inputs
        self.receive(_Site(self, kind if wanted else None, name, origin), event.tensor, event.placement)

    # Measuring.

    def receive(self, site: _Site, gradient: Tensor | None, place: Placement | None) -> None:
        # A reentrant checkpoint differentiates its recomputation in a nested backward. Any other uses the first
        # forward's graph, which has its hooks already.
        is_own_backward = site.recomputed_in != -1 and site.recomputed_in == internals.backward_id()
        if not self._open or is_own_backward or internals.is_transformed():
            return
        backward = self._backwards.join()
        backward.sites.append(site)
        if site.kind is None:
            return
        if gradient is None:
            self._mark_incomplete(GRADIENT_OF[site.kind], site.name)
            self._problems.warn("view", _CHANGED_VIEW.format(name=site.name))
        elif not internals.is_batched(gradient):  # as in a vectorised jacobian, which is no step's backward
            self._measure(GRADIENT_OF[site.kind], backward, site.name, gradient, place)

    def _measure(
        self,
        kind: Source,
        owner: Pass | Backward,
        name: str,
        tensor: Tensor,
        place: Placement | None,
        layer: Layer | None = None,
    ) -> None:
        """`layer` comes with a call's input or output, whose owner is its pass."""
        ledger = owner.ledger
        try:
            reader: Reader | None = self._kernel_reader(tensor)
            if reader is None and not (layouts.has_values(tensor) and (tensor.numel() or place)):
                return
            with self._lock:
                if isinstance(owner, Pass) and not self.measures_calls:
                    owner.calls[kind, name] += 1
                    return
                if layer and isinstance(owner, Pass) and not self._note_call(kind, owner, name, layer, tensor):
                    return
                if reader is None:
                    values, own_place = topology.local(tensor)
                    reader, place = self._reading.reader(values), own_place or place
                for measure in self._probes.measurers[kind]:
                    measure(kind, ledger, name, reader, place, layer)
                if kind is _OUTPUT and self.on_output is not None:
                    self.on_output(ledger, name, tensor)
            if ledger.repeats > _FOLD_AFTER:
                self.keep_small(ledger)
        except topology.PartialTensorError:
            self._mark_incomplete(kind, name)
            self._problems.warn("partial", topology.PARTIAL.format(name=name))
        except Exception as error:
            self._mark_incomplete(kind, name)
            self._problems.fail_now("measuring a tensor", error, subject=name)

    def _note_call(self, kind: Source, origin: Pass, name: str, layer: Layer, tensor: Tensor) -> bool:
        """False where there is no room for another name."""
        if kind is _OUTPUT and name not in origin.outputs:
            if len(origin.outputs) >= _MAX_NAMES:
                message = f"one step has over {_MAX_NAMES:,} outputs and taps. The rest are left out."
                self._problems.warn("names", message)
                return False
            origin.outputs[name] = Output(layer, layouts.shape_of(tensor), layouts.dtype_name(tensor.dtype))
        origin.calls[kind, name] += 1
        return True

    def keep_small(self, ledger: Ledger) -> None:
        if ledger.repeats > max(_FOLD_AFTER, 8 * len(self.kept.outputs or self.passes.frozen.outputs)):
            with self._lock:
                self._reading.fold(ledger)

    def _mark_incomplete(self, kind: Source, name: str) -> None:
        self.incomplete.update((channel, name) for channel in self._probes.channels[kind])

    def backward_ended(self, backward: Backward, contribution: Contribution) -> None:
        """It filled `.grad`, so the passes that it reached are training passes."""
        with self._lock:
            pool = self.kept if contribution.reached else self.passes.frozen
            for site in backward.sites:
                if site.origin.ledger is not self.kept.ledger:
                    site.origin.join(pool)
            # A leaf may come again in the next micro-batch, and will get a new hook there.
            fired = {site.leaf for site in backward.sites} if self._leaf_hooks else ()
            for leaf in [leaf for leaf in self._leaf_hooks if leaf in fired or leaf[0] != -1]:
                self._leaf_hooks.pop(leaf).remove()
            arrivals = contribution.arrivals
            for site in backward.sites:
                if site.kind is not None:
                    key = (site.kind, site.name)
                    arrivals[key] += 1
                    if site.reached_by:
                        contribution.overlaps.update((key, earlier) for earlier in site.reached_by)
                    site.reached_by = (*site.reached_by[-7:], contribution)
            self.keep_small(pool.ledger)
            self.keep_small(contribution.ledger)
