"""Know when a backward begins and ends, and whether it is one that fills `.grad`."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hooklog.core import internals, topology
from hooklog.core.selection import Selection, Slot
from hooklog.core.shield import Shield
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

    def __init__(self, selection: Selection, shield: Shield, ended: Callable[[Backward], None]) -> None:
        self._selection, self._shield, self._ended = selection, shield, ended
        self._lock = threading.RLock()
        self._current = Backward()
        # Autograd holds each task's callback, and drops it uncalled when the backward raises.
        self._tasks: weakref.WeakValueDictionary[int, Callable[[], None]] = weakref.WeakValueDictionary()
        self._latest_task = -1
        self._hooked: dict[int, Slot] = {}
        self._key = -id(self)

    def attach(self) -> None:
        for slot in self._selection.all_parameters:
            parameter = slot.get()
            if parameter is not None and not torch.nn.parameter.is_lazy(parameter):
                self._hooked[id(parameter)] = slot
                hook = partial(self._shield.run, "following a backward", self._reach, id(parameter))
                internals.hook_leaf(parameter, self._key, hook)

    def detach(self) -> None:
        for slot in self._hooked.values():
            if (parameter := slot.get()) is not None and not torch.nn.parameter.is_lazy(parameter):
                internals.unhook_leaf(parameter, self._key)
        self._hooked = {}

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

    def sees(self, parameter: Tensor) -> bool:
        """Whether its hook would have fired. FSDP2 trains a gathered copy, and replaced ones have no hook."""
        return id(parameter) in self._hooked and not (topology.is_dtensor(parameter) or internals.hidden_by(parameter))

    def _reach(self, identity: int, gradient: Tensor | None) -> None:
        if not self._hooked or internals.is_transformed() or not internals.SEES_BACKWARD:
            return
        backward = self.join()
        if not backward.accumulates:
            backward.accumulates = internals.leaf_will_accumulate()
        if gradient is not None:
            backward.reached.add(identity)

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
            backward.accumulates = not trainable or not all(map(self.sees, trainable))
        self._ended(backward)
