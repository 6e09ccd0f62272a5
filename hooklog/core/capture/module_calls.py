"""See the calls of watched modules, with nothing on the modules.

While a sample listens, `nn.Module.__call__` is wrapped. Hooks in a module's own tables would be copied with it,
carried over by quantization and fusion, refused by TorchScript, and would turn off fused transformer layers.

Only Dynamo needs something on the instance, and it is there only while a compiled call runs: the module's observers,
which it can trace without guarding on which module this is, and a `forward`, which fails the guards of the
unwatched graph.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from hooklog import taps
from hooklog.core import internals, patches
from hooklog.core.capture import dynamo
from hooklog.core.capture.calls import Call
from hooklog.core.guard import Guard

_MARK = "_hooklog_mark"


class CallObserver(Protocol):
    """Hears of one module's calls: by `begin` and `end` in eager code, and by the `trace_` pair under Dynamo."""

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
    thread: int

    def refresh(self) -> None: ...


class Follower(Protocol):
    """A feature that hears of the eager calls of all modules, sampled or not. Compiled graphs stay as they are."""

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gives None, or an object that `end` gets back with the call's `output` set on it."""

    def end(self, call: Any) -> None: ...


@runtime_checkable
class TracedFollower(Follower, Protocol):
    """A follower that also has a part in compiled graphs."""

    def to_trace(self) -> Iterable[tuple[nn.Module, Any]]:
        """As a compiled call begins: modules, each with an object that has `trace_begin` and `trace_end`."""


_listening: tuple[Watched, ...] = ()
_followers: tuple[Follower, ...] = ()
_traced_followers: tuple[TracedFollower, ...] = ()
open_watchers: list[Any] = []
_tap_route: Callable[[str, object], None] | None = None
"""Where taps go while any sample listens."""
_eager_calls: set[int] = set()
"""One entry for each call of a watched module that is under way."""
_passing_through: set[int] = set()
"""The threads that are inside a call of whose inner calls nobody wants to hear."""


# Each copy of `_call` has its own of these.
_stock: Any = None
_is_live: Any = None
_is_live_when_traced: Any = None


@patches.MODULE_CALL.wrap_with
def _wrap(stock: Callable[..., Any], is_live: Callable[[], bool]) -> Callable[..., Any]:
    """A copy of `_call` with globals of its own.

    Dynamo would guard on a closure by way of `Module.__call__`, and compile each unwatched model again once the
    wrapper is gone.
    """
    when_traced: Callable[[], bool] = dynamo.run_while_tracing(lambda: is_live())
    own = {"_stock": stock, "_is_live": is_live, "_is_live_when_traced": when_traced}
    shared = {name: value for name, value in globals().items() if name != "__name__"}
    wrapper = FunctionType(_call.__code__, shared | own)
    wrapper.__module__ = __name__
    return wrapper


@internals.transparent_to_dynamo
def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        mark = module.__dict__.get(_MARK)
        observers = () if mark is None or not _is_live_when_traced() else mark.observers
        for observer in observers:
            observer.trace_begin(module, args, kwargs)
        output = _stock(module, *args, **kwargs)
        for observer in observers:
            observer.trace_end(args, kwargs, output)
        return output
    if _passing_through and threading.get_ident() in _passing_through:
        return _stock(module, *args, **kwargs)
    calls: list[tuple[Follower, Any]] = []
    output = None
    try:
        if _is_live():
            _begin(calls, module, args, kwargs, _stock)
        output = _stock(module, *args, **kwargs)
    finally:
        try:
            if calls:
                _end(calls, output)
        except KeyboardInterrupt:
            Guard.interruptions += 1
            raise
    return output


@internals.never_compiled
def _begin(
    calls: list[tuple[Follower, Any]], module: nn.Module, args: Any, kwargs: dict[str, Any], stock: object
) -> None:
    # A follower may open a capture, which must hear of this call from its beginning to its end.
    for follower in _followers:
        if (call := follower.begin(module, args, kwargs)) is not None:
            calls.append((follower, call))
    heard = 0
    for watched in () if internals.aside.is_on else _listening:
        # A module of another thread's model is no sign that this one's forward has begun.
        if watched.may_have_changed and (id(module) in watched.by_module or watched.thread == threading.get_ident()):
            watched.refresh()
        observer, called = watched.by_module.get(id(module)), module
        if observer is None or observer.module() is not module:
            # A wrapper that was made before `__call__` was wrapped runs its module past us.
            called = dynamo.called_directly(module, stock)
            observer = (
                watched.by_module.get(id(called)) if called is not module else _observer_of_replica(watched, module)
            )
        if observer is not None:
            calls.insert(heard, (observer, observer.begin(called, args, kwargs)))
            heard += 1
    if heard:
        _eager_calls.add(id(calls))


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
def _end(calls: list[tuple[Follower, Any]], output: Any) -> None:
    _eager_calls.discard(id(calls))
    if _marks.modules and not _eager_calls:
        _marks.compiled_call_ends()
    for observer, call in calls:
        call.output = output
        observer.end(call)


class _Mark:
    """Stands on a module while a compiled call runs, so that Dynamo finds the module's observers."""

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
    if mark is not None:
        dynamo.note_changed_attributes(module)


class _Marks:
    """The marks that are on modules. They go on as a compiled call begins, and stay between one forward's blocks."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []

    @property
    def wants_twins(self) -> bool:
        return bool(_listening)

    @contextmanager
    def as_on_the_other_kind_of_step(self) -> Iterator[None]:
        with patches.lock:
            listening = _listening
            _set_listening(() if listening else tuple(open_watchers))
            try:
                yield
            finally:
                _set_listening(listening)

    def compiled_call_begins(self) -> None:
        if _listening or _traced_followers:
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
        with patches.lock:
            if self.modules or dynamo.is_exporting():
                return
            for watched in _listening:
                for key, observer in watched.by_module.items():
                    if (module := observer.module()) is not None and key == id(module):
                        self._mark(module).observers += (observer,)
            for follower in _traced_followers:
                for module, observer in follower.to_trace():
                    self._mark(module).observers += (observer,)

    def _mark(self, module: nn.Module) -> _Mark:
        state = vars(module)
        if state.get(_MARK) is None:
            self.modules.append(module)
            state[_MARK] = _Mark(None if "forward" in state else state.setdefault("forward", module.forward))
            dynamo.note_changed_attributes(module)
        return state[_MARK]  # type: ignore[no-any-return]

    def _take_off(self) -> None:
        with patches.lock:
            while self.modules:
                _unmark(self.modules.pop())


_marks = _Marks()


def open_for(watched: Watched, tap_route: Callable[[str, object], None]) -> None:
    global _tap_route
    with patches.lock:
        _tap_route = tap_route
        open_watchers.append(watched)
        dynamo.observe(_marks)


def close_for(watched: Watched) -> None:
    with patches.lock:
        if watched in open_watchers:
            open_watchers.remove(watched)
        if not open_watchers:
            dynamo.stop_observing(_marks)


def listen(watched: Watched, is_on: bool) -> None:
    """Call it again when the observers have changed."""
    with patches.lock:
        others = tuple(other for other in _listening if other is not watched)
        _set_listening((*others, watched) if is_on else others)


def follow(follower: Follower, is_on: bool) -> None:
    global _followers, _traced_followers
    with patches.lock:
        others = tuple(other for other in _followers if other is not follower)
        _followers = (*others, follower) if is_on else others
        _passing_through.clear()
        patches.MODULE_CALL.apply() if _followers or _listening else patches.MODULE_CALL.undo()
        if isinstance(follower, TracedFollower):
            _traced_followers = tuple(one for one in _followers if isinstance(one, TracedFollower))
            _set_listening(_listening)


def pass_through(is_on: bool) -> None:
    """A follower needs no more of this thread's calls for now. If it is alone, they then cost next to nothing."""
    if not is_on:
        return _passing_through.discard(threading.get_ident())
    with patches.lock:
        if len(_followers) == 1 and not _listening:
            _passing_through.add(threading.get_ident())


def _set_listening(listening: tuple[Watched, ...]) -> None:
    global _listening
    _passing_through.clear()
    _listening, taps.route = listening, _tap_route if listening else None
    patches.MODULE_CALL.apply() if _listening or _followers else patches.MODULE_CALL.undo()
    if _listening or _traced_followers:
        dynamo.look_for_compiles()
    if not _listening:
        _eager_calls.clear()
    _marks.renew()
