"""Follow the outermost calls into a model, in every mode and whether or not a step is sampled."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from torch import nn

from hooklog.check.arguments import Arguments, given_to
from hooklog.core import internals
from hooklog.core.capture import module_calls
from hooklog.core.capture.calls import Call
from hooklog.core.guard import Guard
from hooklog.core.model.selection import ROOT, Selection, unwrap, walk
from hooklog.stats.records import Layer


class Listener(Protocol):
    """Hears of each outermost call, under the guard."""

    def call_begins(self, module: nn.Module, arguments: Arguments) -> Callable[[Any], None] | None:
        """What comes back is given the call's output."""


class OutermostCalls:
    """Under Lightning, or where the loop calls a method of the model, the outermost modules are its children."""

    def __init__(self, selection: Selection, guard: Guard, listener: Listener) -> None:
        self._selection, self._guard, self._listener = selection, guard, listener
        self._names: dict[int, str] = {}
        self._version = 0
        self._open: dict[int, Callable[[Any], None] | None] = {}
        """By thread."""
        self.is_on = False

    @property
    def names(self) -> dict[int, str]:
        """The layers', by the ids of their modules."""
        if self._version != self._selection.version and (model := self._selection.model()) is not None:
            self._version = self._selection.version
            self._names = {id(module): name or ROOT for name, module, *_ in reversed(list(walk(model)))}
        return self._names

    def follow(self, is_on: bool) -> None:
        if is_on != self.is_on:
            self.is_on = is_on
            module_calls.follow(self, is_on)

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        if (thread := threading.get_ident()) in self._open:
            return None
        # These two wrappers run the model where no call of it can be seen.
        if internals.is_compiled_wrapper(module) or isinstance(module, nn.DataParallel):
            module = unwrap(module)
        if id(module) not in self.names or internals.is_redirected(module):
            return None
        if internals.backward_id() != -1 or internals.is_tracing():
            return None
        self._open[thread] = self._guard.run("following the model's calls", self._tell, module, args, kwargs)
        return Call(Layer(self.names[id(module)], type(module).__name__), False, module.training, args, kwargs)

    def _tell(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        return self._listener.call_begins(module, given_to(module, args, kwargs))

    def end(self, call: Call) -> None:
        if (on_output := self._open.pop(threading.get_ident(), None)) is not None:
            self._guard.run("following the model's calls", on_output, call.output)

    def direct_call(self) -> tuple[nn.Module, FrameType] | None:
        """The outermost `forward` of the model's that is under way, and so was called past `__call__`."""
        found = None
        for frame in internals.frames_from(sys._getframe()):
            code = frame.f_code
            if code.co_name == "forward" and code.co_argcount:
                owner = frame.f_locals.get(code.co_varnames[0])
                found = (owner, frame) if isinstance(owner, nn.Module) and id(owner) in self.names else found
        return found
