"""A session lives as long as its model, ends with the process, and is inert in a forked child.

Any thread may watch, close or collect a model, and the collector can interrupt any line here. A lock would deadlock
with it, so the tables are changed by single dict operations, and read through copies.
"""

import atexit
import contextlib
import gc
import importlib
import multiprocessing.util
import os
import threading
import weakref
from dataclasses import dataclass
from typing import Protocol

from torch import nn

from hooklog.core import patches
from hooklog.core.guard import running_guards
from hooklog.core.steps.stepper import Stepper
from hooklog.problems import Problems

MAX_IDLE_WATCHERS = 10
_PILING_UP = (
    "{count} watchers are still open on models that have stopped training, and each keeps a thread and slows every "
    "step. Call watcher.close() when a model is done, or use `with hooklog.watch(...)`. An on_finding or on_sample "
    "function that refers to its model keeps that model in memory until then."
)


class Output(Protocol):
    """What this module needs of a session's queue to its background thread."""

    is_launched: bool

    @property
    def is_working(self) -> bool: ...
    @property
    def must_close_before_threads(self) -> bool: ...


class Living(Protocol):
    """What this module needs of a session."""

    problems: Problems
    stepper: Stepper

    @property
    def outbox(self) -> Output: ...
    def close(self, unattended: bool = False, waits: bool = True) -> None: ...
    def abandon(self) -> None: ...
    def wait(self) -> None: ...


@dataclass
class _Life:
    """What ties an open session to its model."""

    finalizer: "weakref.finalize[[Living], nn.Module]"
    step_seen: int | None = None
    """The session's step when another model was last watched."""


_sessions: dict[Living, _Life] = {}
_closing: dict[Living, None] = {}
"""Closed sessions that may still be writing."""
collected: dict[Living, None] = {}
"""Open sessions whose model has gone. The next end of a step, or of a session, closes them."""
_failures: list[Exception] = []
_registered_in = 0
_has_warned = False


def watched() -> list[tuple[Living, nn.Module]]:
    return [(session, alive[0]) for session, life in _sessions.copy().items() if (alive := life.finalizer.peek())]


def end_session_of(model: nn.Module) -> None:
    for session in [session for session, its_model in watched() if its_model is model]:
        session.close()


def begin(model: nn.Module, session: Living) -> None:
    if not session.outbox.is_launched:
        _warn_of_a_pile(session.problems)
    finalizer = weakref.finalize(model, _after_collection, session)
    finalizer.atexit = False
    _sessions[session] = _Life(finalizer)
    _register_exit_handlers()


def _after_collection(session: Living) -> None:
    collected[session] = None
    close_collected()


def close_collected() -> None:
    """Closing has to wait where the collector has interrupted hooklog's own work.

    That work may be half way through a change to the tables that all watchers share. Or it may hold a sample's lock,
    which another thread awaits with the shared lock in hand.
    """
    for session in () if patches.is_held() or running_guards() else collected.copy():
        if collected.pop(session, True) is None:
            # Another model's training step may be under way, and must not wait for the disk.
            session.close(unattended=True, waits=False)


def _warn_of_a_pile(problems: Problems) -> None:
    """The members of an ensemble are no pile: they have yet to train, or go on training."""
    global _has_warned
    idle = []
    for session, life in _sessions.copy().items():
        before, life.step_seen = life.step_seen, session.stepper.numbers.step
        has_trained = session.stepper.first_ended is not None
        if has_trained and before == life.step_seen and not session.outbox.is_launched:
            idle.append(life.finalizer)
    # A model in a reference cycle only waits for the collector.
    if len(idle) >= MAX_IDLE_WATCHERS and not _has_warned and _collect_garbage():
        count = sum(finalizer.alive for finalizer in idle)
        if count >= MAX_IDLE_WATCHERS:
            _has_warned = True
            problems.warn("pile", _PILING_UP.format(count=count))


def _collect_garbage() -> bool:
    """Whether a full collection ran. `gc.collect` does nothing while another thread is inside a collection."""
    before = gc.get_stats()[-1]["collections"]
    gc.collect()
    return bool(gc.get_stats()[-1]["collections"] > before)


def end(session: Living, has_waited: bool) -> None:
    global _has_warned
    if not has_waited:
        for closed in _closing.copy():
            if not closed.outbox.is_working:
                _closing.pop(closed, None)
        _closing[session] = None
    if (life := _sessions.pop(session, None)) is not None:
        life.finalizer.detach()
    _has_warned &= bool(_sessions)


def _register_exit_handlers() -> None:
    global _registered_in
    if _registered_in == os.getpid():
        return
    _registered_in = os.getpid()
    # Registered late, so that it runs before the handlers of whatever the user set up first.
    atexit.register(close_all)
    # A multiprocessing child leaves without running atexit.
    multiprocessing.util.Finalize(None, close_all, exitpriority=10)
    # Thread pools refuse work before atexit runs, and s3fs and gcsfs need one. Their own handler is registered at
    # import, and later ones run first. Both calls raise if the main thread has ended already.
    with contextlib.suppress(RuntimeError):
        importlib.import_module("concurrent.futures.thread")
        threading._register_atexit(_close_remote_runs)  # type: ignore[attr-defined]


def _close_remote_runs() -> None:
    _close([session for session in _sessions.copy() if session.outbox.must_close_before_threads])


def close_all() -> None:
    _close(list(_sessions.copy()))
    failures, _failures[:] = _failures[:], []
    if failures:
        raise failures[0]


def _close(sessions: list[Living]) -> None:
    """Failures are left for `close_all` to raise: one raised while threads shut down would skip waiting for them."""
    for session in sessions:
        try:
            session.close(unattended=True)
        except Exception as error:
            _failures.append(error)
    for session in _closing.copy():
        session.wait()
        _closing.pop(session, None)


def _abandon_all() -> None:
    _closing.clear()
    collected.clear()
    for session in _sessions.copy():
        session.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
