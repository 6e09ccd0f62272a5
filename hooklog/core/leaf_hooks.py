"""Hooks on a model's parameters, for as long as some sample listens. They tell only that a backward came by."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hooklog.core import internals, topology
from hooklog.core.selection import Selection, Slot

Listener = Callable[[int, Tensor | None], None]
"""Gets a parameter's id and its gradient, and must not raise."""


class LeafHooks:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._listeners: tuple[Listener, ...] = ()
        self._key = -id(self)
        self.hooked: dict[int, Slot] = {}

    def add(self, listener: Listener) -> None:
        self._listeners += (listener,)
        self.hooked = {}
        reach = self._reach
        for slot in self._selection.all_parameters:
            parameter = slot.get()
            if parameter is not None and not torch.nn.parameter.is_lazy(parameter):
                self.hooked[id(parameter)] = slot
                internals.hook_leaf(parameter, self._key, partial(reach, id(parameter)))

    def remove(self, listener: Listener) -> None:
        """The hooks stay until `tidy`, since the very next step may want them."""
        self._listeners = tuple(other for other in self._listeners if other != listener)

    def tidy(self) -> None:
        if not self._listeners:
            for slot in self.hooked.values():
                if (parameter := slot.get()) is not None and not torch.nn.parameter.is_lazy(parameter):
                    internals.unhook_leaf(parameter, self._key)
            self.hooked = {}

    def sees(self, parameter: Tensor) -> bool:
        """Whether its hook would have fired. FSDP2 trains a gathered copy, and replaced ones have no hook."""
        return id(parameter) in self.hooked and not (topology.is_dtensor(parameter) or internals.hidden_by(parameter))

    @internals.never_compiled
    def _reach(self, identity: int, gradient: Tensor | None) -> None:
        for listener in self._listeners:
            listener(identity, gradient)
