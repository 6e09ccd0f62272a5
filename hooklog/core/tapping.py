"""Send each `hooklog.tap` to the watcher that it belongs to."""

from typing import Any

import torch
from torch import Tensor

from hooklog import taps
from hooklog.core import compiled, internals
from hooklog.core.calls import Call, Event, Kind
from hooklog.core.hooks import Hooks
from hooklog.core.outputs import named_tensors
from hooklog.core.passes import Verdict
from hooklog.figures.readings import Placement
from hooklog.figures.records import Layer

_live: list[Hooks] = []


def join(hooks: Hooks) -> None:
    _live.append(hooks)


def leave(hooks: Hooks) -> None:
    if hooks in _live:
        _live.remove(hooks)
    update_route()


def update_route() -> None:
    taps.route = _route if any(hooks.attached for hooks in _live) else None


@internals.never_compiled
def _route(name: str, value: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for hooks in _owners(str(name)):
            training = getattr(hooks.tools.selection.model(), "training", True)
            call = Call(None, Layer(str(name), "tap"), True, training, (), {}, value)
            hooks.tools.shield.run("recording a tap", hooks.leave, call)
    elif compiled.is_wanted():
        compiled.enter(torch.is_grad_enabled(), True)
        for suffix, tensor in named_tensors(value)[0]:
            compiled.observe(tensor, [], _TOKEN, "output", f"{name}{suffix}")
        compiled.leave()


def _owners(name: str) -> list[Hooks]:
    live = list(_live)
    if len(live) > 1:
        # No model is running during a backward. There a tap goes to whoever saw its forward.
        backward = internals.backward_id() != -1
        live = [
            hooks
            for hooks in live
            if any(listener.has_seen(name) if backward else listener.is_running for listener in hooks.listeners)
        ]
    return [hooks for hooks in live if hooks.listeners and not hooks.tools.selection.excludes_tap(name)]


class _GraphTaps:
    def from_graph(
        self,
        kind: Kind,
        name: str,
        tensor: Tensor | None,
        place: Placement | None,
        verdict: Verdict,
        begins: bool,
    ) -> None:
        event = Event(kind, Layer(name, "tap"), "", tensor, place, verdict, begins)
        for hooks in _owners(name):
            hooks.tools.shield.run("recording a tap", hooks.compiled, event)


_graph_taps = _GraphTaps()
_TOKEN = compiled.token_for(_graph_taps)
