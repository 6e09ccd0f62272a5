"""Send each `hooklog.tap` to the watcher that it belongs to."""

from typing import Any

import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture import compiled, module_calls
from hooklog.core.capture.calls import Call, Event
from hooklog.core.capture.hooks import TAP, Hooks
from hooklog.core.capture.outputs import named_tensors
from hooklog.core.capture.passes import Verdict
from hooklog.core.model.selection import printable
from hooklog.probes.probe import Source
from hooklog.stats.ledger import Placement
from hooklog.stats.records import Layer


@internals.never_compiled
def route(name: str, value: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        name = printable(str(name))
        for hooks in _owners(name):
            training = getattr(hooks.selection.model(), "training", True)
            call = Call(Layer(name, TAP), True, training, (), {}, value)
            hooks.guard.run("recording a tap", hooks.leave, call)
    elif compiled.is_wanted():
        compiled.enter(torch.is_grad_enabled(), True)
        for suffix, tensor in named_tensors(value)[0]:
            compiled.observe(tensor, [], _TOKEN, "output", f"{name}{suffix}")
        compiled.leave()


def _owners(name: str) -> list[Hooks]:
    live: list[Hooks] = list(module_calls.open_watchers)
    if len(live) > 1:
        # No model is running during a backward. There a tap goes to whoever saw its forward.
        backward = internals.backward_id() != -1
        live = [
            hooks
            for hooks in live
            if any(listener.has_seen(name) if backward else listener.is_running for listener in hooks.listeners)
        ]
    return [hooks for hooks in live if hooks.listeners and not hooks.selection.excludes_tap(name)]


class _GraphTaps:
    """Receives the taps that a compiled graph records, and sends each to its watcher."""

    def from_graph(
        self,
        kind: Source,
        name: str,
        tensor: Tensor | None,
        place: Placement | None,
        verdict: Verdict,
        begins: bool,
    ) -> None:
        name = printable(name)
        event = Event(kind, Layer(name, TAP), "", tensor, place, verdict, begins)
        for hooks in _owners(name):
            hooks.guard.run("recording a tap", hooks.compiled, event)


_graph_taps = _GraphTaps()
_TOKEN = compiled.token_for(_graph_taps)
