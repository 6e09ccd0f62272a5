"""Notice the calls of torch's losses, with their arguments, while a sample listens.

A loss may be a module, or a function that the user imported before `watch`, so replacing the functions would miss
many. But nearly all of them look up `get_enum` as they run, to turn their `reduction` into a number. That one is
replaced, and the loss's arguments are its caller's.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch

from hooklog.core import internals, patches
from hooklog.core.patches import Function

Listener = Callable[[str, Mapping[str, Any]], None]
"""Takes the loss function's name, and its arguments by name, in order."""

_listeners: tuple[Listener, ...] = ()
_FUNCTIONAL = vars(torch.nn.functional)
_PATCHES = (patches.LOSS_REDUCTION, patches.MULTILABEL_LOSS, patches.GAUSSIAN_LOSS)


def listen(listener: Listener, is_on: bool) -> None:
    global _listeners
    with patches.lock:
        others = tuple(other for other in _listeners if other != listener)
        _listeners = (*others, listener) if is_on else others
        for patch in _PATCHES:
            patch.apply() if _listeners else patch.undo()


def _is_training() -> bool:
    """A loss inside a backward is a checkpoint's second run of it."""
    is_real = not internals.is_tracing() and internals.tracing_context() is None
    return is_real and torch.is_grad_enabled() and internals.backward_id() == -1


def _as_stock_to_torchscript(wrapper: Any, stock: Function) -> Function:
    wrapper.__prepare_scriptable__ = lambda: stock
    return wrapper  # type: ignore[no-any-return]


@patches.LOSS_REDUCTION.wrap_with
def _around_get_enum(stock: Function, is_live: Callable[[], bool]) -> Function:
    @internals.never_compiled
    def get_enum(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and is_live() and _is_training():
            _tell_of_caller(sys._getframe(1))
        return stock(*args, **kwargs)

    return _as_stock_to_torchscript(get_enum, stock)


def _tell_of_caller(frame: FrameType | None) -> None:
    # `size_average` goes through one more function of torch's, and another library's wrapper may stand between.
    for _, caller in zip(range(4), internals.frames_from(frame)):
        if caller.f_globals is _FUNCTIONAL:
            code, given = caller.f_code, caller.f_locals
            arguments = {name: given.get(name) for name in code.co_varnames[: code.co_argcount]}
            for listener in _listeners:
                listener(code.co_name, arguments)
            return


def _around_a_loss(stock: Function, is_live: Callable[[], bool]) -> Function:
    """A wrapper for a loss function that applies its reduction by itself."""

    @internals.never_compiled
    def loss(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and is_live() and _is_training():
            bound = inspect.signature(stock).bind(*args, **kwargs)
            bound.apply_defaults()
            for listener in _listeners:
                listener(stock.__name__, bound.arguments)
        return result

    return _as_stock_to_torchscript(loss, stock)


patches.MULTILABEL_LOSS.wrap_with(_around_a_loss)
patches.GAUSSIAN_LOSS.wrap_with(_around_a_loss)
