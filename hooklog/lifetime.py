"""A session lives as long as its model, ends with the process, and is inert in a forked child."""

import atexit
import multiprocessing.util
import os
import weakref
from typing import Protocol

from torch import nn


class Living(Protocol):
    def close(self, unattended: bool = False, waits: bool = True) -> None: ...
    def abandon(self) -> None: ...
    def wait(self) -> None: ...


_sessions: dict[int, tuple[Living, "weakref.finalize[[], nn.Module]"]] = {}
_closing: list[Living] = []
_registered_in = 0


def watched_models() -> list[nn.Module]:
    return [alive[0] for _, finalizer in list(_sessions.values()) if (alive := finalizer.peek())]


def end_session_of(model: nn.Module) -> None:
    if id(model) in _sessions:
        _sessions[id(model)][0].close()


def begin(model: nn.Module, session: Living) -> None:
    global _registered_in
    # The collector may run in the middle of another model's training step, which must not wait for the disk.
    finalizer = weakref.finalize(model, lambda: session.close(unattended=True, waits=False))
    finalizer.atexit = False
    _sessions[id(model)] = (session, finalizer)
    if _registered_in != os.getpid():
        _registered_in = os.getpid()
        # Registered late, so that it runs before the handlers of whatever the user set up first.
        atexit.register(close_all)
        # A multiprocessing child leaves without running atexit.
        multiprocessing.util.Finalize(None, close_all, exitpriority=10)


def end(session: Living, has_waited: bool) -> None:
    for key, (living, finalizer) in list(_sessions.items()):
        if living is session:
            finalizer.detach()
            del _sessions[key]
    if not has_waited:
        _closing[:] = [*_closing[-15:], session]


def close_all() -> None:
    failure = None
    for session, _ in list(_sessions.values()):
        try:
            session.close(unattended=True)
        except Exception as error:
            failure = failure or error
    while _closing:
        _closing.pop().wait()
    if failure is not None:
        raise failure


def _abandon_all() -> None:
    _closing.clear()
    for session, _ in list(_sessions.values()):
        session.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
