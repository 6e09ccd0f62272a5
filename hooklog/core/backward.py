"""Know when a backward begins and ends, and whether it is one that fills `.grad`."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor

from hooklog.core import internals
from hooklog.core.tools import Tools
from hooklog.figures.readings import Ledger


class Backward:
    """What one backward has measured, held back until it is known to count."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.sites: list[Any] = []
        self.reached: set[int] = set()
        """The ids of the parameters that it reached."""
        self.claimed: Counter[Hashable] = Counter()
        """For a listener that must match this backward's gradients to forwards by their order."""
        self.accumulates: bool | None = None


class Backwards:
    """Reentrant checkpoints and threads run several graph tasks at once. Together they are one `Backward`."""

    def __init__(self, tools: Tools, ended: Callable[[Backward], None]) -> None:
        self._selection, self._shield, self._leaf_hooks = tools.selection, tools.shield, tools.leaf_hooks
        self._ended = ended
        self._lock = threading.RLock()
        self._current = Backward()
        # Autograd holds each task's callback, and drops it uncalled when the backward raises.
        self._tasks: weakref.WeakValueDictionary[int, Callable[[], None]] = weakref.WeakValueDictionary()
        self._latest_task = -1

    def attach(self) -> None:
        self._leaf_hooks.add(self._reach)

    def detach(self) -> None:
        self._leaf_hooks.remove(self._reach)

    @property
    def under_way(self) -> bool:
        return bool(self._tasks)

    def join(self) -> Backward:
        """The backward that is calling this hook."""
        task = internals.backward_id()
        if task != self._latest_task:
            with self._lock:
                if task not in self._tasks:
                    if not self._tasks:
                        self._current = Backward()
                    callback = self._tasks[task] = partial(self._shield.run, "reading gradients", self._end, task)
                    internals.after_backward(callback)
                self._latest_task = task
        return self._current

    def _reach(self, identity: int, gradient: Tensor | None) -> None:
        if internals.backward_id() != self._latest_task or not self._current.accumulates:
            self._shield.run("following a backward", self._classify, None)
        if gradient is not None and self._current.accumulates:
            self._current.reached.add(identity)

    def _classify(self, _: None) -> None:
        if internals.SEES_BACKWARD and not internals.is_transformed():
            backward = self.join()
            backward.accumulates = backward.accumulates or internals.leaf_will_accumulate()

    def _end(self, task: int) -> None:
        with self._lock:
            self._tasks.pop(task, None)
            if self._tasks:
                return
            backward, self._current = self._current, Backward()
        if backward.accumulates is None:
            # It reached no parameter: `autograd.grad` for an input, unless no parameter could have shown.
            parameters = (slot.get() for slot in self._selection.all_parameters)
            trainable = [found for found in parameters if found is not None and found.requires_grad]
            backward.accumulates = not trainable or not all(map(self._leaf_hooks.sees, trainable))
        self._ended(backward)
