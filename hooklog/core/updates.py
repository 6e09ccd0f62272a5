"""Notice every attempted update in the process, with no argument from the user.

Optimizers are seen through PyTorch's global step hooks. A step that a GradScaler skips fires none of them, so
`GradScaler.step` is wrapped as well. Both are in place only while a watcher lives.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hooklog.core import internals


@dataclass(slots=True)
class Update:
    optimizer: Any
    scaler: Any = None
    stepped: bool = False
    """The optimizer's own `step` ran. A fused one runs even when its gradients overflowed."""
    inner_steps: int = 0


class UpdateListener(Protocol):
    def update_begins(self, update: Update) -> None: ...
    def update_ended(self, update: Update) -> None: ...


class _OpenUpdates(threading.local):
    def __init__(self) -> None:
        self.stack: list[Update] = []
        self.notifying = False


_open = _OpenUpdates()
_listeners: list[UpdateListener] = []
_handles: list[Any] = []
_scaler_step: Any = None


def _outside_graphs(function: Callable[..., None]) -> Callable[..., None]:
    """`torch.compiler.disable`, without its several microseconds on each eager call."""
    disabled, is_traced = torch.compiler.disable(function), torch.compiler.is_dynamo_compiling

    @internals.never_compiled
    def call(*arguments: Any) -> None:
        (disabled if is_traced() else function)(*arguments)

    return call if internals.RECORDS_COMPILED else disabled


def listen(listener: UpdateListener) -> None:
    global _scaler_step
    _listeners.append(listener)
    if not _handles:
        _handles.extend(
            [register_optimizer_step_pre_hook(_before_step), register_optimizer_step_post_hook(_after_step)]
        )
    if _scaler_step is None:
        _scaler_step = _watched(torch.amp.GradScaler.step)
        torch.amp.GradScaler.step = _scaler_step  # type: ignore[method-assign]


def stop_listening(listener: UpdateListener, tidy: bool) -> None:
    """`tidy` must be False where an optimizer may be in the middle of running its hooks."""
    global _scaler_step
    if listener in _listeners:
        _listeners.remove(listener)
    if tidy and not _listeners and not _open.notifying:
        _open.stack.clear()
        while _handles:
            _handles.pop().remove()
        if torch.amp.GradScaler.step is _scaler_step:
            torch.amp.GradScaler.step = vars(_scaler_step)["__wrapped__"]  # type: ignore[method-assign]
            _scaler_step = None


def _end(update: Update) -> None:
    """Every listener hears of it, even if a user's `on_finding` function raises in an earlier one."""
    if internals.is_capturing():
        return
    failure = None
    _open.notifying = True
    try:
        for listener in tuple(_listeners):
            try:
                listener.update_ended(update)
            except Exception as error:
                failure = failure or error
    finally:
        _open.notifying = False
    if failure is not None:
        raise failure


@_outside_graphs
def _before_step(optimizer: Any, *_: Any) -> None:
    stack = _open.stack
    if stack and stack[-1].scaler is None and internals.optimizer_steps_on_stack() == 1:
        stack.clear()  # an earlier step raised, and never reached its second hook
    if stack and (stack[-1].scaler is not None or _is_part_of(optimizer, stack[-1].optimizer)):
        stack[-1].inner_steps += 1
    else:
        _begin(Update(optimizer))


@_outside_graphs
def _after_step(*_: Any) -> None:
    if stack := _open.stack:
        stack[-1].stepped = True
        if stack[-1].inner_steps:
            stack[-1].inner_steps -= 1
        else:
            _end(stack.pop())


def _begin(update: Update) -> None:
    for listener in tuple(_listeners):
        listener.update_begins(update)
    _open.stack.append(update)


def parameter_ids(*optimizers: Any) -> set[int]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(parameter) for group in groups for parameter in group["params"]}


def _is_part_of(inner: Any, outer: Any) -> bool:
    """A subclass that calls `super().step()`, or a wrapper such as ZeroRedundancyOptimizer, makes one update."""
    if inner is outer:
        return True
    owned = parameter_ids(outer)
    return all(id(parameter) in owned for group in inner.param_groups for parameter in group["params"][:1])


def _watched(step: Any) -> Any:
    @functools.wraps(step)
    def watched_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return step(scaler, optimizer, *args, **kwargs)
        _scaler_begins(scaler, optimizer)
        try:
            result = step(scaler, optimizer, *args, **kwargs)
        except BaseException:
            _scaler_ends(False)
            raise
        _scaler_ends(True)
        return result

    return watched_step


@_outside_graphs
def _scaler_begins(scaler: Any, optimizer: Any) -> None:
    _open.stack.clear()
    _begin(Update(optimizer, scaler))


@_outside_graphs
def _scaler_ends(completed: bool) -> None:
    if _open.stack:
        update = _open.stack.pop()
        if completed:
            _end(update)
