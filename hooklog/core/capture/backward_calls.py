"""Notice each call of `backward` and `autograd.grad` in the process, for as long as anyone listens."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from hooklog.core import internals

Ending = Callable[[], None] | None


class BackwardObserver(Protocol):
    def backward_begins(self, roots: Sequence[Any], gradients: Sequence[Any], accumulates: bool) -> Ending:
        """`accumulates` is False for `autograd.grad`. What comes back is called when the call ends."""


_observers: tuple[BackwardObserver, ...] = ()


def observe(observer: BackwardObserver, is_on: bool) -> None:
    """Observers are told in the order in which they came."""
    global _observers
    others = tuple(other for other in _observers if other is not observer)
    _observers = (*others, observer) if is_on else others
    if _observers:
        _RUN_BACKWARD.apply()
    else:
        _RUN_BACKWARD.undo()


@internals.transparent_to_dynamo
def _run_backward(*args: Any, **kwargs: Any) -> Any:
    endings: list[Callable[[], None]] = []
    try:
        _begin(endings, args, kwargs)
        return _RUN_BACKWARD.stock(*args, **kwargs)
    finally:
        if endings:
            _end(endings)


_RUN_BACKWARD = internals.Patch(
    internals.RUN_BACKWARD, "the loss is not recorded, and autograd.grad passes count as backwards", _run_backward
)


@internals.never_compiled
def _begin(endings: list[Callable[[], None]], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    roots, gradients = (args[0], args[1]) if len(args) > 1 else ((), ())
    for observer in () if internals.is_tracing() else _observers:
        if ending := observer.backward_begins(roots, gradients, kwargs.get("accumulate_grad", False)):
            endings.append(ending)


@internals.never_compiled
def _end(endings: list[Callable[[], None]]) -> None:
    for ending in endings:
        ending()
