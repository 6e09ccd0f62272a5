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
    endings: list[Ending] = []
    try:
        _begin(endings, args, kwargs.get("accumulate_grad", False))
        return _RUN_BACKWARD.stock(*args, **kwargs)
    finally:
        _end(endings)


_RUN_BACKWARD = internals.Patch(
    internals.RUN_BACKWARD, "the loss is not recorded, and autograd.grad passes count as backwards", _run_backward
)


@internals.never_compiled
def _begin(endings: list[Ending], args: tuple[Any, ...], accumulates: bool) -> None:
    roots, gradients = args[:2] if len(args) > 1 else ((), ())
    for observer in () if internals.is_tracing() else _observers:
        endings.append(observer.backward_begins(roots, gradients, accumulates))


@internals.never_compiled
def _end(endings: list[Ending]) -> None:
    for ending in filter(None, endings):
        ending()
