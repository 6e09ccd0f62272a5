"""Hook the model's parameters for just as long as a call of `backward` runs.

The hooks tell only that the backward came by. Left on a parameter between calls, they would be in the way of
pickling it, and of the user's own hooks once PyTorch swaps its contents in a conversion.
"""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture import backward_calls
from hooklog.core.guard import Guard
from hooklog.core.model import topology
from hooklog.core.model.selection import Selection
from hooklog.core.reduce import layouts


class BackwardListener(Protocol):
    def call_begins(self, roots: Sequence[Any], accumulates: bool) -> None:
        """`accumulates` is False for `autograd.grad`."""

    def reach(self, parameter: str) -> None:
        """It must not raise."""


class LeafHooks:
    def __init__(self, selection: Selection, guard: Guard) -> None:
        self._selection, self._guard = selection, guard
        self.listeners: tuple[BackwardListener, ...] = ()
        self._in_call: tuple[BackwardListener, ...] = ()
        """A sample that opens in the middle of a backward has no part in it."""
        self._key = -id(self)
        self._lock = threading.RLock()
        self._depth = 0
        self._hooked: list[Tensor] = []
        self._seen: set[int] = set()
        self.accumulates = True
        """Whether the calls under way fill `.grad`. A backward that went past this class is taken to."""

    def add(self, listener: BackwardListener) -> None:
        self._listen((*self.listeners, listener))

    def remove(self, listener: BackwardListener) -> None:
        self._in_call = tuple(other for other in self._in_call if other is not listener)
        self._listen(tuple(other for other in self.listeners if other is not listener))

    def _listen(self, listeners: tuple[BackwardListener, ...]) -> None:
        self.listeners = listeners
        backward_calls.observe(self, bool(listeners))

    def backward_begins(self, roots: Sequence[Any], _: Sequence[Any], accumulates: bool) -> backward_calls.Ending:
        """Reentrant checkpoints nest calls, and threads overlap them."""
        with self._lock:
            self._depth += 1
            if self._depth == 1 or (accumulates and not self.accumulates):
                self.accumulates, self._in_call = accumulates, self.listeners
                try:
                    self._guard.run("following a backward", self._attach, roots)
                except BaseException:
                    self._end()
                    raise
        return self._end

    def _attach(self, roots: Sequence[Any]) -> None:
        for listener in self._in_call:
            listener.call_begins(roots, self.accumulates)
        if self.accumulates and internals.SEES_BACKWARD:
            for name, parameter in self._selection.live().items():
                if parameter.requires_grad and layouts.has_values(parameter):
                    self._hooked.append(parameter)
                    if internals.hook_leaf(parameter, self._key, partial(self._reach, name)):
                        self._seen.add(id(parameter))

    def _end(self) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self.accumulates, self._in_call, self._seen = True, (), set()
                while self._hooked:
                    internals.unhook_leaf(self._hooked.pop(), self._key)

    def may_have_missed(self, parameter: Tensor) -> bool:
        """Whether the backward under way may have reached it with no hook firing. FSDP trains a gathered copy."""
        if topology.is_dtensor(parameter) or internals.hidden_by(parameter):
            return True
        return id(parameter) not in self._seen and parameter.grad is not None

    @internals.never_compiled
    def _reach(self, parameter: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            for listener in self._in_call:
                listener.reach(parameter)
