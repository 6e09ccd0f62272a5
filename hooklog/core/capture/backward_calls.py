"""Notice each call of `backward` and `autograd.grad` in the process, and tell a hook which of them it runs in.

On a GPU, hooks run on autograd's own threads, and the calls of several training threads may overlap. So a hook knows
only the number of its graph task, and this module matches tasks to calls.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import Any, Protocol

from torch import Tensor

from hooklog.core import internals, patches
from hooklog.core.guard import Guard


class BackwardCall:
    """One call of `backward` or `autograd.grad`."""

    roots: Sequence[Any] = ()
    gradients: Sequence[Any] = ()
    inputs: Sequence[Any] = ()
    results: Any = None
    accumulates = True
    """The call fills `.grad`, which `autograd.grad` does not."""
    creates_graph = is_compiled = False
    outer: "BackwardCall | None" = None
    """The accumulating call inside which this one was made, as a reentrant checkpoint makes one."""
    thread = 0
    """0 for a backward that was started past the patch, as Megatron's pipeline starts one."""
    task: int | None = None
    marker: Any = None
    has_returned = is_over = False
    is_abandoned = False
    """The call's own frame has gone. One that is ended after that may have had its gradients changed by the loop."""

    def __init__(self) -> None:
        self.passes: dict[object, Any] = {}
        """Each model's `BackwardPass` for this call, by the follower that the call has reached."""


class Follower(Protocol):
    """Hears of the calls of every thread. Only a hook of its own can tell it that a call concerns its model."""

    def call_begins(self, call: BackwardCall) -> None: ...
    def call_ended(self, call: BackwardCall) -> None: ...
    def unhook(self, is_idle: bool) -> None:
        """`is_idle` says that no backward is running on any thread."""


_followers: tuple[Follower, ...] = ()
_running: list[BackwardCall] = []
_by_task: dict[int, BackwardCall] = {}


def follow(follower: Follower, is_on: bool) -> None:
    global _followers
    with patches.lock:
        end_abandoned_calls()
        others = tuple(other for other in _followers if other is not follower)
        _followers = (*others, follower) if is_on and internals.SEES_BACKWARD else others
        follower.unhook(not _running)
        patches.RUN_BACKWARD.apply() if _followers else patches.RUN_BACKWARD.undo()


def current() -> BackwardCall | None:
    """The call whose backward this thread is running."""
    task = internals.backward_id()
    return _by_task.get(task) or (None if task == -1 else _match(task))


def is_running(task: int | None) -> bool:
    return task in _by_task


def _match(task: int, call: BackwardCall | None = None) -> BackwardCall:
    with patches.lock:
        if task not in _by_task:
            waiting = [one for one in reversed(_running) if one.task is None and not one.is_over]
            waiting.sort(key=lambda one: (one.thread != get_ident(), one.marker is not None))
            call = call or next(iter(waiting), None) or _unannounced()
            call.task, _by_task[task] = task, call
        return _by_task[task]


def _unannounced() -> BackwardCall:
    call = BackwardCall()

    def end() -> None:
        call.has_returned = True
        _end(call)

    # Autograd drops the callback uncalled when the backward raises.
    weakref.finalize(end, setattr, call, "is_abandoned", True)
    internals.after_backward(end)
    _running.append(call)
    return call


@patches.RUN_BACKWARD.wrap_with
def _wrap(stock: Callable[..., Any], is_live: Callable[[], bool]) -> Callable[..., Any]:
    @internals.transparent_to_dynamo
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if not is_live():
            return stock(*args, **kwargs)
        call = BackwardCall()
        try:
            _begin(call, args, kwargs)
            call.results = results = stock(*args, **kwargs)
            call.has_returned = True
            return results
        finally:
            # Ctrl-C can land at a call, and not at these assignments.
            call.is_over = True
            try:
                _end(call)
            finally:
                call.is_abandoned = True

    return run_backward


@internals.never_compiled
def _begin(call: BackwardCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if internals.is_tracing():
        return
    try:
        call.roots, call.gradients, _, call.creates_graph, call.inputs = args[:5]
        call.accumulates = kwargs["accumulate_grad"]
    except (KeyError, ValueError) as error:
        return patches.RUN_BACKWARD.give_up(error)
    call.thread, call.is_compiled = get_ident(), internals.compiles_autograd()
    with patches.lock:
        if _running or internals.backward_id() != -1:
            _begin_among_others(call)
        _running.append(call)
        for follower in _followers if call.outer is None else ():
            follower.call_begins(call)


def _begin_among_others(call: BackwardCall) -> None:
    end_abandoned_calls()
    if (around := current()) is not None:
        call.outer = around.outer or (around if around.accumulates else None)
    # A root's own hook runs before any other of its graph. Of the calls under way, at most one has no such marker.
    roots = [root for root in call.roots if isinstance(root, Tensor) and root.requires_grad and not call.is_compiled]
    call.marker = [root.register_hook(partial(_mark, call)) for root in roots]


@internals.never_compiled
def _mark(call: BackwardCall, _: Tensor) -> None:
    if call.task is None:
        _match(internals.backward_id(), call)


@internals.never_compiled
def _end(call: BackwardCall) -> None:
    try:
        for follower in _followers if call.outer is None and (call.thread or call.passes) else ():
            follower.call_ended(call)
        # Only this wrapper sees an update that a scaler skips, and missing one would shift every later step's number.
        patches.SCALER_STEP.put_back()
    except KeyboardInterrupt:
        Guard.interruptions += 1
        raise
    finally:
        with patches.lock:
            if call.task is not None or call.marker:
                _by_task.pop(call.task, None)  # type: ignore[arg-type]
                for handle in call.marker or ():
                    handle.remove()
            if call in _running:
                _running.remove(call)
            for follower in () if _running else _followers:
                follower.unhook(True)


def end_abandoned_calls() -> None:
    """End the calls whose own thread was interrupted before it could."""
    with patches.lock:
        for call in tuple(_running):
            if call.is_abandoned and call.thread in (0, get_ident()):
                call.has_returned = False
                _end(call)
