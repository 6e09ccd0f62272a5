"""See the calls of watched modules, with nothing on the modules.

While a sample listens, `nn.Module.__call__` is wrapped. Hooks in a module's own tables would be copied with it,
carried over by quantization and fusion, refused by TorchScript, and would turn off fused transformer layers.

Only Dynamo needs something on the instance, and it is there only while a compiled call runs: the module's observers,
which it can trace without guarding on which module this is, and a `forward`, which fails the guards of the
unwatched graph.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from hooklog import taps
from hooklog.core import internals
from hooklog.core.capture import dynamo
from hooklog.core.capture.calls import Call

_MARK = "_hooklog_mark"


class CallObserver(Protocol):
    def module(self) -> nn.Module | None: ...
    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call: ...
    def end(self, call: Call) -> None: ...
    def trace_begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...
    def trace_end(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None: ...


class Watched(Protocol):
    """One watcher's modules."""

    by_module: dict[int, Any]
    """By the id of each module, and of what it shares with its replicas."""
    may_have_changed: bool

    def refresh(self) -> None: ...


_listening: tuple[Watched, ...] = ()
open_watchers: list[Any] = []
_tap_route: Callable[[str, object], None] | None = None
"""Where taps go while any sample listens."""
_eager_calls: list[None] = []
"""One entry for each call of a watched module that is under way."""


@internals.transparent_to_dynamo
def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        mark = module.__dict__.get(_MARK)
        observers = () if mark is None else mark.observers
        for observer in observers:
            observer.trace_begin(module, args, kwargs)
        output = _CALL.stock(module, *args, **kwargs)
        for observer in observers:
            observer.trace_end(args, kwargs, output)
        return output
    calls = _begin(module, args, kwargs)
    if not calls:
        return _CALL.stock(module, *args, **kwargs)
    output = None
    try:
        output = _CALL.stock(module, *args, **kwargs)
    finally:
        _end(calls, output)
    return output


_CALL = internals.Patch("torch.nn:Module.__call__", "layers are not recorded", _call)


@internals.never_compiled
def _begin(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[CallObserver, Call]]:
    calls = []
    for watched in _listening:
        if watched.may_have_changed:
            watched.refresh()
        observer, called = watched.by_module.get(id(module)), module
        if observer is None or observer.module() is not module:
            # A wrapper that was made before `__call__` was wrapped runs its module past us.
            called = dynamo.called_directly(module, _CALL.stock)
            observer = (
                watched.by_module.get(id(called)) if called is not module else _observer_of_replica(watched, module)
            )
        if observer is not None:
            calls.append((observer, observer.begin(called, args, kwargs)))
    if calls:
        _eager_calls.append(None)
    return calls


def _observer_of_replica(watched: Watched, module: nn.Module) -> CallObserver | None:
    shared = internals.shared_with_replicas(module)
    observer: CallObserver | None = watched.by_module.get(id(shared))
    if (
        observer is None
        or (original := observer.module()) is None
        or internals.shared_with_replicas(original) is not shared
    ):
        return None
    # Made inside a compiled call, it would run the original's `forward`.
    _unmark(module)
    return observer


@internals.never_compiled
def _end(calls: list[tuple[CallObserver, Call]], output: Any) -> None:
    _eager_calls.pop()
    if _marks.modules and not _eager_calls:
        _marks.compiled_call_ends()
    for observer, call in calls:
        call.output = output
        observer.end(call)


class _Mark:
    def __init__(self, forward: Any) -> None:
        self.forward = forward
        self.observers: tuple[CallObserver, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _unmark(module: nn.Module) -> None:
    state = vars(module)
    mark = state.pop(_MARK, None)
    if mark is not None and mark.forward is not None and state.get("forward") is mark.forward:
        del state["forward"]


class _Marks:
    """Marks go on as a compiled call begins. They stay between the compiled blocks of one forward."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self._lock = threading.RLock()

    @property
    def wants_twins(self) -> bool:
        return bool(_listening)

    @contextmanager
    def as_on_the_other_kind_of_step(self) -> Iterator[None]:
        listening = _listening
        _set_listening(() if listening else tuple(open_watchers))
        try:
            yield
        finally:
            _set_listening(listening)

    def compiled_call_begins(self) -> None:
        if _listening:
            for watched in _listening:
                if watched.may_have_changed:
                    watched.refresh()
            self._put_on()

    def compiled_call_ends(self) -> None:
        if self.modules and not (dynamo.running or _eager_calls):
            self._take_off()

    def renew(self) -> None:
        self._take_off()
        if dynamo.running:
            self._put_on()

    def _put_on(self) -> None:
        with self._lock:
            if self.modules or dynamo.is_exporting():
                return
            for watched in _listening:
                for key, observer in watched.by_module.items():
                    if (module := observer.module()) is not None and key == id(module):
                        self._mark(module).observers += (observer,)

    def _mark(self, module: nn.Module) -> _Mark:
        state = vars(module)
        if state.get(_MARK) is None:
            self.modules.append(module)
            state[_MARK] = _Mark(None if "forward" in state else state.setdefault("forward", module.forward))
            dynamo.note_new_attribute(module)
        return state[_MARK]  # type: ignore[no-any-return]

    def _take_off(self) -> None:
        with self._lock:
            while self.modules:
                _unmark(self.modules.pop())


_marks = _Marks()


def open_for(watched: Watched, tap_route: Callable[[str, object], None]) -> None:
    global _tap_route
    _tap_route = tap_route
    open_watchers.append(watched)
    dynamo.observe(_marks)


def close_for(watched: Watched) -> None:
    if watched in open_watchers:
        open_watchers.remove(watched)
    if not open_watchers:
        dynamo.stop_observing(_marks)


def listen(watched: Watched, is_on: bool) -> None:
    """Call it again when the observers have changed."""
    others = tuple(other for other in _listening if other is not watched)
    _set_listening((*others, watched) if is_on else others)


def _set_listening(listening: tuple[Watched, ...]) -> None:
    global _listening
    _listening, taps.route = listening, _tap_route if listening else None
    if _listening:
        _CALL.apply()
    else:
        _CALL.undo()
    _marks.renew()
