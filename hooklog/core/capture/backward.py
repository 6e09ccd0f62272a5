"""Know when a backward begins and ends, and whether it is one that fills `.grad`."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from hooklog.core import internals
from hooklog.core.capture.leaf_hooks import LeafHooks
from hooklog.core.guard import Guard
from hooklog.core.model.selection import Selection
from hooklog.stats.ledger import Ledger


class Backward:
    """What one backward has measured, held back until it is known to count."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.sites: list[Any] = []
        self.reached: set[str] = set()
        """The parameters that it reached, by their slots' names."""
        self.unsure: set[str] = set()
        """Those that it may have reached with no hook firing."""
        self.claimed: Counter[Hashable] = Counter()
        """For a listener that must match this backward's gradients to forwards by their order."""


class Backwards:
    """Reentrant checkpoints and threads run several graph tasks at once. Together they are one `Backward`."""

    def __init__(
        self,
        selection: Selection,
        leaf_hooks: LeafHooks,
        guard: Guard,
        begins: Callable[[Sequence[Any]], None],
        ended: Callable[[Backward], None],
    ) -> None:
        """Neither function is called for `autograd.grad`. `begins` is for any model's backward, `ended` for ours."""
        self._selection, self._guard, self._leaf_hooks = selection, guard, leaf_hooks
        self._begins, self._ended = begins, ended
        self._lock = threading.RLock()
        self._current = Backward()
        # Autograd holds each task's callback, and drops it uncalled when the backward raises.
        self._tasks: weakref.WeakValueDictionary[int, Callable[[], None]] = weakref.WeakValueDictionary()
        self._latest_task = -1
        self.saw_autograd_grad = False

    def attach(self) -> None:
        self._leaf_hooks.add(self)

    def detach(self) -> None:
        self._leaf_hooks.remove(self)

    @property
    def under_way(self) -> bool:
        return bool(self._tasks)

    def is_running(self, task: int | None) -> bool:
        return task is not None and task in self._tasks

    def join(self) -> Backward:
        """The backward that is calling this hook."""
        task = internals.backward_id()
        if task != self._latest_task:
            with self._lock:
                if task not in self._tasks:
                    if not self._tasks:
                        self._current = Backward()
                    callback = self._tasks[task] = partial(self._guard.run, "reading gradients", self._end, task)
                    internals.after_backward(callback)
                self._latest_task = task
        return self._current

    def call_begins(self, roots: Sequence[Any], accumulates: bool) -> None:
        if accumulates:
            self._begins(roots)
        else:
            self.saw_autograd_grad = True

    def reach(self, parameter: str) -> None:
        if internals.backward_id() != self._latest_task:
            self._guard.run("following a backward", self.join)
        self._current.reached.add(parameter)

    def _end(self, task: int) -> None:
        with self._lock:
            self._tasks.pop(task, None)
            if self._tasks:
                return
            backward, self._current = self._current, Backward()
        if self._leaf_hooks.accumulates:
            parameters, may_have_missed = self._selection.live(), self._leaf_hooks.may_have_missed
            backward.unsure = {
                name
                for name in parameters.keys() - backward.reached
                if parameters[name].requires_grad and may_have_missed(parameters[name])
            }
            self._ended(backward)
