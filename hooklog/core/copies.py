"""What a hooked module carries in its `__dict__` besides the hooks, and how copies of it come out clean.

`deepcopy` and pickle look their methods up on the instance. So for as long as a module is hooked, its instance
has versions of them that show the class's own a `__dict__` with nothing of hooklog's in it.
"""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from hooklog.core import internals

_MARKS = "_hooklog_marks"


def mark(module: nn.Module, key: int, reference: "weakref.ref[nn.Module]", may_compile: bool) -> None:
    """`key` is that of one watcher's hooks. Several watchers may share a module."""
    state = vars(module)
    marks = state.get(_MARKS)
    if marks is None:
        marks = state[_MARKS] = _Marks(reference)
        state["__reduce_ex__"], state["__deepcopy__"] = marks.reduce, marks.deepcopy
    marks.keys.add(key)
    if may_compile and "forward" not in state:
        # Dynamo guards on this key, though not on empty hook tables. With it present, the twin graph runs.
        state["forward"] = marks.forward = module.forward
        state[internals.REPLICATE] = marks.replicate


def unmark(module: nn.Module, key: int) -> None:
    state = vars(module)
    if (marks := state.get(_MARKS)) is not None:
        marks.keys.discard(key)
        if not marks.keys:
            marks.remove_from(state)


class _Marks:
    __slots__ = ("_module", "forward", "keys")

    def __init__(self, module: "weakref.ref[nn.Module]") -> None:
        self._module = module
        self.keys: set[int] = set()
        self.forward: Any = None

    def remove_from(self, state: dict[str, Any]) -> None:
        del state[_MARKS], state["__reduce_ex__"], state["__deepcopy__"]
        if self.forward is not None:
            del state[internals.REPLICATE]
            # accelerate may have put its own in the meantime.
            if state.get("forward") is self.forward:
                del state["forward"]

    def reduce(self, protocol: int) -> Any:
        with self._clean(keep_hooks=False) as module:
            return module.__reduce_ex__(protocol)

    def deepcopy(self, memo: dict[int, Any]) -> nn.Module:
        with self._clean(keep_hooks=False) as module:
            return copy.deepcopy(module, memo)

    def replicate(self) -> Any:
        """DataParallel's replicas keep the hooks. With our `forward` they would run the original's weights."""
        with self._clean(keep_hooks=True) as module:
            return getattr(module, internals.REPLICATE)()

    @contextmanager
    def _clean(self, keep_hooks: bool) -> Iterator[nn.Module]:
        module = self._module()
        assert module is not None, "these methods are reached only through the module"
        state = vars(module)
        clean = dict(state)
        self.remove_from(clean)
        if not keep_hooks:
            clean.update({table: state[table].copy() for table in internals.HOOK_TABLES})
            for key in self.keys:
                internals.unhook_module(clean, key)
        object.__setattr__(module, "__dict__", clean)
        try:
            yield module
        finally:
            object.__setattr__(module, "__dict__", state)
