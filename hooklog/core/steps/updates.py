"""Notice every attempted update in the process, with no argument from the user.

Optimizers are seen through PyTorch's global step hooks. A step that a GradScaler skips fires none of them, so
`GradScaler.step` is wrapped as well, and so is `unscale_`. All are in place only while a watcher lives.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hooklog.core import internals
from hooklog.core.capture import dynamo


@dataclass(slots=True)
class Update:
    optimizer: Any
    """The innermost, where one wraps another."""
    scaler: Any = None
    given_to_scaler: Any = None
    stepped: bool = False
    """The optimizer's own `step` ran. A fused one runs even when its gradients overflowed."""
    inner_steps: int = 0
    had_state: bool = True
    readers: tuple[Callable[[Any], None], ...] = ()
    """Each is called with an optimizer as it is about to use its gradients: after its pre-hooks, and its closure."""


class UpdateListener(Protocol):
    def scaler_unscales(self, scaler: Any) -> None: ...
    def update_begins(self, update: Update) -> None: ...
    def update_ended(self, update: Update) -> None: ...


class _OpenUpdates(threading.local):
    def __init__(self) -> None:
        self.stack: list[Update] = []
        self.hooks: list[dict[int, Any]] = []
        """The optimizers' tables of pre-hooks that hold one of ours."""

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().pop(_HOOK_KEY, None)


_HOOK_KEY = -1
_open = _OpenUpdates()
_listeners: list[UpdateListener] = []
_handles: list[Any] = []


def _outside_graphs(function: Callable[..., None]) -> Callable[..., None]:
    """`torch.compiler.disable`, without its several microseconds on each eager call."""
    disabled, is_traced = torch.compiler.disable(function), torch.compiler.is_dynamo_compiling

    @internals.never_compiled
    def call(*arguments: Any) -> None:
        (disabled if is_traced() else function)(*arguments)

    return call if dynamo.RECORDS_COMPILED else disabled


def listen(listener: UpdateListener) -> None:
    _listeners.append(listener)
    if not _handles:
        _handles.extend(
            [register_optimizer_step_pre_hook(_before_step), register_optimizer_step_post_hook(_after_step)]
        )
    _SCALER_STEP.apply()
    _SCALER_UNSCALE.apply()


def stop_listening(listener: UpdateListener, tidy: bool) -> None:
    """`tidy` must be False where an optimizer on another thread may be in the middle of running its hooks."""
    if listener in _listeners:
        _listeners.remove(listener)
    if tidy and not _listeners and not internals.optimizer_steps_on_stack():
        _open.stack.clear()
        _open.remove_hooks()
        while _handles:
            _handles.pop().remove()
        _SCALER_STEP.undo()
        _SCALER_UNSCALE.undo()


def _end(update: Update) -> None:
    """Every listener hears of it, even if a user's `on_finding` function raises in an earlier one."""
    if internals.is_capturing():
        return
    failure = None
    for listener in tuple(_listeners):
        try:
            listener.update_ended(update)
        except Exception as error:
            failure = failure or error
    if failure is not None:
        raise failure


@_outside_graphs
def _before_step(optimizer: Any, *_: Any) -> None:
    stack = _open.stack
    if _open.hooks:
        _open.remove_hooks()
    if stack and stack[-1].scaler is None and internals.optimizer_steps_on_stack() == 1:
        stack.clear()  # an earlier step raised, and never reached its second hook
    if stack and (stack[-1].scaler is not None or _is_part_of(optimizer, stack[-1].optimizer)):
        stack[-1].inner_steps += 1
    else:
        _begin(Update(innermost(optimizer)))
    if stack[-1].readers and (hooks := internals.step_pre_hooks(optimizer)) is not None:
        _after_own_pre_hooks(optimizer, hooks, stack[-1].readers)


def _after_own_pre_hooks(optimizer: Any, hooks: dict[int, Any], readers: Sequence[Callable[[Any], None]]) -> None:
    """Global hooks run first, and the optimizer's own may still change gradients. So one more is added, for once."""

    @internals.never_compiled
    def read() -> None:
        for reader in readers:
            reader(optimizer)

    @internals.never_compiled
    def last_hook(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return read()

        @internals.transparent_to_dynamo
        def closure_then_read(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            read()
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure_then_read}
        return (args[0], closure_then_read, *args[2:]), kwargs

    hooks[_HOOK_KEY] = last_hook
    _open.hooks.append(hooks)


@_outside_graphs
def _after_step(*_: Any) -> None:
    if _open.hooks:
        _open.remove_hooks()
    if stack := _open.stack:
        stack[-1].stepped = True
        if stack[-1].inner_steps:
            stack[-1].inner_steps -= 1
        else:
            _end(stack.pop())


def _begin(update: Update) -> None:
    update.had_state = bool(getattr(update.optimizer, "state", None))
    for listener in tuple(_listeners):
        listener.update_begins(update)
    _open.stack.append(update)


def innermost(optimizer: Any) -> Any:
    """The object that has the groups: accelerate's and Lightning's wrappers, and Lookahead, only lend another's."""
    if "param_groups" in vars(optimizer):
        return optimizer
    return next(
        (inner for inner in internals.wrapped_optimizers(optimizer) if "param_groups" in vars(inner)), optimizer
    )


def _is_part_of(inner: Any, outer: Any) -> bool:
    """A subclass that calls `super().step()`, or a wrapper such as ZeroRedundancyOptimizer, makes one update."""
    if inner is outer:
        return True
    owned = internals.parameter_ids(outer)
    return all(id(parameter) in owned for group in inner.param_groups for parameter in group["params"][:1])


def _scaler_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not scaler.is_enabled():
        return _SCALER_STEP.stock(scaler, optimizer, *args, **kwargs)
    _scaler_begins(scaler, optimizer)
    try:
        result = _SCALER_STEP.stock(scaler, optimizer, *args, **kwargs)
    except BaseException:
        _scaler_ends(False)
        raise
    _scaler_ends(True)
    return result


def _scaler_unscale(scaler: Any, optimizer: Any) -> Any:
    if scaler.is_enabled():
        _scaler_unscales(scaler)
    return _SCALER_UNSCALE.stock(scaler, optimizer)


_NO_SCALER = "gradients under a GradScaler are left scaled"
_SCALER_STEP = internals.Patch("torch.amp:GradScaler.step", _NO_SCALER, _scaler_step)
_SCALER_UNSCALE = internals.Patch("torch.amp:GradScaler.unscale_", _NO_SCALER, _scaler_unscale)


@_outside_graphs
def _scaler_unscales(scaler: Any) -> None:
    for listener in tuple(_listeners):
        listener.scaler_unscales(scaler)


@_outside_graphs
def _scaler_begins(scaler: Any, optimizer: Any) -> None:
    _open.stack.clear()
    _begin(Update(innermost(optimizer), scaler, optimizer))


@_outside_graphs
def _scaler_ends(completed: bool) -> None:
    if _open.stack:
        update = _open.stack.pop()
        if completed:
            _end(update)
