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
from torch.utils.hooks import RemovableHandle

from hooklog.core import internals, patches
from hooklog.core.capture import dynamo


@dataclass(slots=True)
class Update:
    """One attempt of an optimizer to step, from its first hook to its last. A scaler may skip it."""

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
    """Hears of every optimizer's updates in the process, each on the thread that makes it."""

    def scaler_unscales(self, scaler: Any, optimizer: Any, /) -> None: ...
    def update_begins(self, update: Update) -> None: ...
    def update_ended(self, update: Update) -> None: ...


class _OpenUpdates(threading.local):
    """The updates that one thread is inside."""

    def __init__(self) -> None:
        self.stack: list[Update] = []
        self.hooks: list[dict[int, Any]] = []
        """The optimizers' tables of pre-hooks that hold one of ours."""

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().pop(_HOOK_KEY, None)


_HOOK_KEY = -1
_open = _OpenUpdates()
_listeners: tuple[UpdateListener, ...] = ()
_handles: list[RemovableHandle] = []


def _outside_graphs(function: Callable[..., None]) -> Callable[..., None]:
    """`torch.compiler.disable`, without its several microseconds on each eager call."""
    disabled, is_traced = torch.compiler.disable(function), torch.compiler.is_dynamo_compiling

    @internals.never_compiled
    def call(*arguments: Any) -> None:
        (disabled if is_traced() else function)(*arguments)

    return call if dynamo.RECORDS_COMPILED else disabled


def listen(listener: UpdateListener) -> None:
    global _listeners
    with patches.lock:
        _listeners += (listener,)
        if not _handles:
            _handles.append(register_optimizer_step_pre_hook(_before_step))
            _handles.append(register_optimizer_step_post_hook(_after_step))
        patches.SCALER_STEP.apply()
        patches.SCALER_UNSCALE.apply()


def stop_listening(listener: UpdateListener, tidy: bool = True) -> None:
    """Without `tidy`, as in a forked child, the optimizers' hooks stay where they are and do nothing."""
    global _listeners
    with patches.lock:
        _listeners = tuple(other for other in _listeners if other is not listener)
        if _listeners:
            return
        patches.SCALER_STEP.undo()
        patches.SCALER_UNSCALE.undo()
        # An optimizer that has more hooks to run fails if their table changes. Ours then stay, and do nothing.
        is_alone = all(len(handle.hooks_dict_ref() or ()) == 1 for handle in _handles)
        if tidy and not internals.optimizer_steps_on_stack(on_any_thread=not is_alone):
            _open.stack.clear()
            _open.remove_hooks()
            while _handles:
                _handles.pop().remove()


def _end(update: Update) -> None:
    """Every listener hears of the update, even if a user's `on_finding` function raises in an earlier one."""
    failure = None
    for listener in _listeners:
        try:
            listener.update_ended(update)
        except Exception as error:
            failure = failure or error
    if failure is not None:
        raise failure


def refuse(update: Update) -> None:
    """A listener is about to raise, so that the optimizer never steps. The update ends like one that a scaler skips."""
    _open.stack[:] = [other for other in _open.stack if other is not update]
    _end(update)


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

    # `register_step_pre_hook` fails on wrappers, such as Lookahead, that make plain dicts for these tables.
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
    for listener in _listeners:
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


@patches.SCALER_STEP.replace_with
@internals.transparent_to_dynamo
def _scaler_step(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (given := _scaler_and_optimizer(patches.SCALER_STEP, args, kwargs)) is None:
        return stock(*args, **kwargs)
    _scaler_begins(*given)
    try:
        result = stock(*args, **kwargs)
    except BaseException:
        _scaler_ends(False)
        raise
    _scaler_ends(True)
    return result


@patches.SCALER_UNSCALE.replace_with
@internals.transparent_to_dynamo
def _scaler_unscale(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (given := _scaler_and_optimizer(patches.SCALER_UNSCALE, args, kwargs)) is not None:
        _scaler_unscales(*given)
    return stock(*args, **kwargs)


@internals.never_compiled
def _scaler_and_optimizer(patch: patches.Patch, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """None for a scaler that is not enabled."""
    try:
        scaler, optimizer = args[0], args[1] if len(args) > 1 else kwargs["optimizer"]
        return (scaler, optimizer) if scaler.is_enabled() and optimizer.param_groups is not None else None
    except Exception as error:
        patch.give_up(error)
        return None


@_outside_graphs
def _scaler_unscales(scaler: Any, optimizer: Any) -> None:
    for listener in _listeners:
        listener.scaler_unscales(scaler, innermost(optimizer))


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
