"""The layers' figures of one sample: what each call took and gave, and the gradients that came back to it."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hooklog.core import internals, layouts, topology
from hooklog.core.backward import Backward, Backwards
from hooklog.core.calls import Call, Event, Kind
from hooklog.core.gradient_hooks import hook_gradient
from hooklog.core.meters import Meter
from hooklog.core.passes import CallStack, Pass, Verdict, verdict
from hooklog.core.selection import MAX_LAYERS
from hooklog.core.tools import Tools
from hooklog.figures.readings import Channel, Ledger, Placement
from hooklog.figures.records import Layer, Output

_FOLD_AFTER = 512
_MAX_NAMES = 2 * MAX_LAYERS

_CHANNELS = {
    Kind.OUTPUT: (Channel.OUTPUT, Channel.OUTPUT_UNITS, Channel.OUTPUT_NORM),
    Kind.INPUT: (Channel.INPUT,),
    Kind.MODEL_INPUT: (Channel.MODEL_INPUT, Channel.MODEL_INPUT_NORM),
    Kind.OUTPUT_GRADIENT: (Channel.OUTPUT_GRAD, Channel.OUTPUT_GRAD_NORM, Channel.GRAD_UNITS),
    Kind.INPUT_GRADIENT: (Channel.INPUT_GRAD_NORM,),
}
_GRADIENT_OF = {Kind.OUTPUT: Kind.OUTPUT_GRADIENT, Kind.INPUT: Kind.INPUT_GRADIENT}


class _Site:
    """One tensor whose gradient is awaited. With no `kind` it only shows that a backward reached its pass."""

    __slots__ = ("backwards", "kind", "name", "origin")

    def __init__(self, kind: Kind | None, name: str, origin: Pass) -> None:
        self.kind, self.name, self.origin = kind, name, origin
        self.backwards = 0


class LayerLog:
    def __init__(
        self,
        tools: Tools,
        meter: Meter,
        backwards: Backwards,
        always_training: Callable[[], bool],
        on_progress: Callable[[], None],
    ) -> None:
        self._on_progress = on_progress
        self._tools, self._meter, self._backwards, self._always_training = (
            tools,
            meter,
            backwards,
            always_training,
        )
        self.kept = Pass()
        self.spoiled: set[tuple[Channel, str]] = set()
        self.passes = 0
        self._open = True
        self._stack = CallStack()
        self._lock = threading.RLock()
        self._calls: Counter[tuple[Kind, str]] = Counter()
        self._gradients: Counter[tuple[Kind, str]] = Counter()
        self._deferred: Counter[tuple[Kind, str]] = Counter()
        self._compiled_passes: deque[Pass] = deque(maxlen=64)
        self._leaf_hooks: list[Any] = []
        self._first_called: str | None = None

    @property
    def is_running(self) -> bool:
        """Whether this thread is inside the model."""
        return bool(self._stack.calls) or self._always_training()

    def has_seen(self, name: str) -> bool:
        return (Kind.OUTPUT, name) in self._calls or (Kind.OUTPUT, name) in self._deferred

    def close(self) -> None:
        """Graphs that the user keeps still point here, so let go of everything."""
        self._open = False
        self._remove_leaf_hooks()
        self.kept.ledger, self.kept.outputs = Ledger(), {}
        self._compiled_passes.clear()

    # Eager calls.

    def enter(self, call: Call) -> None:
        if internals.backward_id() == -1:
            stack = self._stack
            if not stack.calls:
                self._begin_pass(call)
            stack.calls.append(call.caller)
        if call.recorded and self._meter.wants_inputs:
            first = next((tensor for tensor in call.inputs() if layouts.has_values(tensor)), None)
            if first is not None:
                self._see(Kind.INPUT, call.layer.name, call.layer, first, tuple)

    def leave(self, call: Call, outputs: Sequence[tuple[str, Tensor]]) -> None:
        stack = self._stack
        forward = internals.backward_id() == -1
        if forward and stack.calls and stack.calls[-1] is call.caller:
            stack.calls.pop()
        elif forward and not stack.calls:
            self._begin_pass(call)
        if call.recorded:
            for suffix, tensor in outputs:
                self._see(Kind.OUTPUT, call.layer.name + suffix, call.layer, tensor, call.inputs)
        if forward and not stack.calls:
            ended, stack.current = stack.current, None
            if ended is not None and ended is not self.kept:
                for tensor in call.outputs():
                    self._await_gradient(_Site(None, "", ended), tensor, call.inputs)

    def _begin_pass(self, call: Call) -> None:
        stack = self._stack
        stack.current = self._pass_for(verdict(torch.is_grad_enabled(), call.training))
        stack.will_recompute = stack.current is None and internals.in_reentrant_checkpoint()
        if stack.current is not None and self._is_first_called(call.layer.name):
            for tensor in call.inputs():
                if tensor.is_floating_point():
                    self._measure(Kind.MODEL_INPUT, stack.current.ledger, call.layer.name, tensor, None)

    def _pass_for(self, judged: Verdict) -> Pass | None:
        self._tools.topology.look_for_ddp()
        if judged is Verdict.KEEP or self._always_training():
            self.passes += 1
            if not self.passes % 1000:
                self._on_progress()
            return self.kept
        return Pass() if judged is Verdict.TENTATIVE else None

    def _is_first_called(self, name: str) -> bool:
        """Under Lightning the model's children are each outermost, and only the first one's input is the model's."""
        self._first_called = self._first_called or name
        return name == self._first_called

    def _see(self, kind: Kind, name: str, layer: Layer, tensor: Tensor, inputs: Callable[[], Sequence[Tensor]]) -> None:
        origin = self._stack.current
        if internals.backward_id() != -1:
            # A checkpoint's recomputation. Of the two forwards, exactly one's gradient hook will fire.
            self._backwards.join()
            origin = self.kept
            if self._deferred[kind, name] > 0:
                self._deferred[kind, name] -= 1
                self._record(kind, origin, name, layer, tensor, None)
        elif origin is not None:
            self._record(kind, origin, name, layer, tensor, None)
        else:
            if self._stack.will_recompute:
                self._deferred[kind, name] += 1
            return
        if kind is Kind.INPUT or self._meter.wants_gradients:
            self._await_gradient(_Site(_GRADIENT_OF[kind], name, origin), tensor, inputs)

    def _await_gradient(self, site: _Site, tensor: Tensor, inputs: Callable[[], Sequence[Tensor]]) -> None:
        if tensor.requires_grad and internals.SEES_BACKWARD:
            receive = partial(self._tools.shield.run, "measuring a gradient", self._receive, site)
            if (handle := hook_gradient(tensor, receive, inputs)) is not None:
                self._leaf_hooks.append(handle)

    def _remove_leaf_hooks(self) -> None:
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    # Calls inside a compiled graph.

    def compiled(self, event: Event) -> None:
        kind, name = event.kind, event.layer.name + event.suffix
        if kind in (Kind.OUTPUT_GRADIENT, Kind.INPUT_GRADIENT):
            wanted = event.recorded and (
                self._meter.wants_inputs if kind is Kind.INPUT_GRADIENT else self._meter.wants_gradients
            )
            site = _Site(kind if wanted else None, name, self._compiled_pass_reached(event))
            self._receive(site, event.tensor, event.placement)
            return
        if internals.backward_id() != -1:
            self._backwards.join()
            if self._deferred[kind, name] > 0 and event.tensor is not None:
                self._deferred[kind, name] -= 1
                self._record(kind, self.kept, name, event.layer, event.tensor, event.placement)
            return
        stack = self._stack
        origin = stack.current if stack.calls else self._compiled_pass(event)
        if origin is None and (stack.will_recompute if stack.calls else internals.in_reentrant_checkpoint()):
            self._deferred[kind, name] += 1
        if origin is None or event.tensor is None:
            return
        if kind is Kind.MODEL_INPUT:
            if not stack.calls and self._is_first_called(name):
                self._measure(kind, origin.ledger, name, event.tensor, event.placement)
        elif event.recorded and (kind is Kind.OUTPUT or self._meter.wants_inputs):
            self._record(kind, origin, name, event.layer, event.tensor, event.placement)

    def _compiled_pass(self, event: Event) -> Pass | None:
        origin = self._pass_for(event.verdict)
        if origin is None or origin is self.kept:
            return origin
        if event.begins_pass or not self._compiled_passes:
            self._compiled_passes.append(origin)
        return self._compiled_passes[-1]

    def _compiled_pass_reached(self, event: Event) -> Pass:
        """A compiled backward does not say which forward it belongs to. Autograd takes the latest first."""
        name = event.layer.name + event.suffix
        if event.kind is Kind.OUTPUT_GRADIENT and event.verdict is Verdict.TENTATIVE:
            taken = self._backwards.join().claimed
            for origin in reversed(self._compiled_passes):
                if origin.ledger is not self.kept.ledger and name in origin.outputs and (origin, name) not in taken:
                    taken.add((origin, name))
                    return origin
        return self.kept

    # Measuring.

    def _record(
        self, kind: Kind, origin: Pass, name: str, layer: Layer, tensor: Tensor, place: Placement | None
    ) -> None:
        if not layouts.has_values(tensor) or not (tensor.numel() or place):
            return
        if name not in origin.outputs and kind is Kind.OUTPUT:
            if len(origin.outputs) >= _MAX_NAMES:
                self._tools.problems.warn(
                    "names", f"one step has over {_MAX_NAMES:,} outputs and taps. The rest are left out."
                )
                return
            origin.outputs[name] = Output(layer, layouts.shape_of(tensor), str(tensor.dtype).removeprefix("torch."))
        self._measure(kind, origin.ledger, name, tensor, place, layer)

    def _receive(self, site: _Site, gradient: Tensor | None, place: Placement | None = None) -> None:
        if not self._open or internals.is_transformed():
            return
        backward = self._backwards.join()
        backward.sites.append(site)
        if site.kind is None:
            return
        if gradient is None:
            self._spoil(site.kind, site.name)
            self._tools.problems.warn(
                "view",
                f"{site.name} gives or takes a view that is then changed in place, and autograd keeps no gradient "
                "for such a view. Its gradient figures are left out. Use the out-of-place operation to see them.",
            )
        elif layouts.has_values(gradient) and (gradient.numel() or place):
            self._measure(site.kind, backward.ledger, site.name, gradient, place)

    def _measure(
        self, kind: Kind, ledger: Ledger, name: str, tensor: Tensor, place: Placement | None, *layer: Layer
    ) -> None:
        try:
            values, own_place = topology.local(tensor)
            with self._lock:
                if kind is Kind.OUTPUT:
                    self._meter.output(ledger, name, values, own_place or place, *layer)
                else:
                    getattr(self._meter, kind.value)(ledger, name, values, own_place or place)
                if layer:
                    self._calls[kind, name] += 1
                self.keep_small(ledger)
        except topology.PartialTensorError:
            self._spoil(kind, name)
            self._tools.problems.warn("partial", topology.PARTIAL.format(name=name))
        except Exception as error:
            self._spoil(kind, name)
            self._tools.problems.fail_now("measuring a tensor", error, subject=name)

    def keep_small(self, ledger: Ledger) -> None:
        if ledger.repeats > _FOLD_AFTER and ledger.repeats > 4 * len(self.kept.outputs):
            with self._lock:
                self._tools.transfer.send()
                self._tools.transfer.land()
                ledger.fold(self._tools.config.histogram_values)

    def _spoil(self, kind: Kind, name: str) -> None:
        self.spoiled.update((channel, name) for channel in _CHANNELS[kind])

    def backward_ended(self, backward: Backward) -> None:
        """It was a real one: its passes are training passes."""
        with self._lock:
            for site in backward.sites:
                site.origin.join(self.kept)
                if site.kind is not None:
                    site.backwards += 1
                    self._gradients[site.kind, site.name] += 1
                    calls = self._calls[Kind.OUTPUT if site.kind is Kind.OUTPUT_GRADIENT else Kind.INPUT, site.name]
                    if site.backwards > 1 or 0 < calls < self._gradients[site.kind, site.name]:
                        self._spoil(site.kind, site.name)
                        self._tools.problems.warn(
                            "two backwards",
                            f"several backwards in one step reach the same output of {site.name}. The norm of their "
                            "sum cannot be had from their norms, so output gradients of such layers are left out. "
                            "Add the losses and call backward once to see them.",
                        )
            self.keep_small(self.kept.ledger)
