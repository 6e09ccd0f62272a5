"""Every function of PyTorch that hooklog replaces, and how a replacement lives beside other libraries' own.

Another library may wrap, save or restore the same function at any time. So nothing here trusts its own memory of what
is installed. Each wrapper calls the one function that it was made around, which rules out a cycle, and only the
outermost of hooklog's wrappers does any work, which rules out counting a call twice.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from hooklog.core import internals
from hooklog.errors import HookLogError, HookLogWarning

Function = Callable[..., Any]
MakeWrapper = Callable[[Function, Callable[[], bool]], Function]
"""Takes the function to wrap, and a test of whether this wrapper is the one that should do hooklog's work."""

lock = threading.RLock()
"""For the patches, and for the lists of watchers that decide which of them are applied."""
is_held: Callable[[], bool] = lock._is_owned  # type: ignore[attr-defined]
"""Whether this thread holds the lock. The collector runs on that thread too, so the lock does not keep it out."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

# A library that wraps anew at every step would otherwise leave a wrapper behind for each.
_MOST_WRAPPERS = 16

TABLE: list["Patch"] = []
_applied: tuple["Patch", ...] = ()
_lapses = 0
"""How often a patch has been found displaced or broken, so that calls may have gone unseen."""


class Patch:
    """One function of PyTorch's, with hooklog's wrapper around it for as long as it is applied."""

    def __init__(self, path: str, loses: str) -> None:
        """`path` is `module:attribute`. `loses` ends the warning that is given where the patch cannot work."""
        self.path, self.name, self.loses = path, path.replace(":", "."), loses
        self.displaced_at = 0
        """What `restore` returned when it last found another function in this one's place."""
        self._attribute = self.name.rpartition(".")[2]
        self._owner: Any = None
        self._make: MakeWrapper | None = None
        self._wrapped: dict[Function, Function] = {}
        """What each of hooklog's wrappers calls."""
        self._outermost: Function | None = None
        self._reached_through: object = None
        """Another library's function that is installed, and has been seen to call hooklog's."""
        self._is_applied = False
        TABLE.append(self)

    def wrap_with(self, make: MakeWrapper) -> MakeWrapper:
        self._make = make
        return make

    def replace_with(self, replacement: Function) -> Function:
        """A decorator. `replacement` takes the wrapped function, and then that function's own arguments."""

        def make(stock: Function, is_live: Callable[[], bool]) -> Function:
            @functools.wraps(stock, ("__name__", "__doc__"), ())
            @internals.transparent_to_dynamo
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return replacement(stock, *args, **kwargs) if is_live() else stock(*args, **kwargs)

            return wrapper

        self._make = make
        return replacement

    def exists(self) -> bool:
        """Whether this release of torch has the function, in a form that has not failed."""
        if self._owner is None and self.name not in internals.MISSING and internals.find(self.path, self.loses):
            self._owner = internals.find(self.path[: -len(self._attribute) - 1], self.loses)
        return self.name not in internals.MISSING

    def apply(self) -> None:
        global _applied
        with lock:
            if self._is_applied:
                return
            if not self.exists():
                return _note_a_lapse()
            self._install()
            self._is_applied, _applied = True, (*_applied, self)

    def undo(self) -> None:
        """Where another library has wrapped hooklog's wrapper, that one stays, and passes calls through."""
        global _applied
        with lock:
            self._is_applied, _applied = False, tuple(patch for patch in _applied if patch is not self)
            while self._owner is not None and _is_among(installed := self._installed(), self._wrapped):
                setattr(self._owner, self._attribute, self._wrapped[installed])

    def give_up(self, error: Exception) -> None:
        """The wrapper's own work has failed, as it may when a new release changes the function's arguments."""
        if isinstance(error, HookLogError | HookLogWarning):
            raise error  # which `strict`, or a filter of warnings, has asked for
        internals.MISSING[self.name] = self.loses
        self.undo()
        _note_a_lapse()

    def _installed(self) -> Any:
        return getattr(self._owner, self._attribute, None)

    def _install(self) -> None:
        found = self._installed()
        if not _is_among(found, self._wrapped):
            # Dynamo guards on the wrapper, so the same function gets the same wrapper again.
            known = next((wrapper for wrapper, stock in self._wrapped.items() if stock is found), None)
            setattr(self._owner, self._attribute, found := known or self._new_wrapper(found))
        self._outermost = found

    def _new_wrapper(self, stock: Function) -> Function:
        @internals.never_compiled
        def is_live() -> bool:
            if not self._is_applied:
                return False
            installed = getattr(self._owner, self._attribute, None)
            if installed is wrapper:
                self._outermost = wrapper
            elif self._outermost is wrapper and installed is not self._reached_through and self._is_calling(installed):
                self._reached_through = installed
            return self._outermost is wrapper

        assert self._make is not None
        wrapper = self._make(stock, is_live)
        if len(self._wrapped) == _MOST_WRAPPERS:
            self._wrapped.popitem()
        self._wrapped[wrapper] = stock
        return wrapper

    def _is_calling(self, installed: Any) -> bool:
        """Another thread may have installed the function since this call of the wrapper began."""
        if _is_among(installed, self._wrapped.values()):
            return False
        code = getattr(installed, "__code__", None)
        return code is None or any(frame.f_code is code for frame in internals.frames_from(sys._getframe()))

    def put_back(self) -> None:
        """`restore` for this patch alone."""
        if self._is_applied and getattr(self._owner, self._attribute, None) is not self._outermost:
            with lock:
                self._restore()

    def _restore(self) -> None:
        installed = self._installed()
        if not self._is_applied or installed is self._reached_through:
            return
        if installed is None:
            return self.give_up(AttributeError(self.name))
        if not _is_among(installed, self._wrapped):
            _note_a_lapse()
            self.displaced_at = _lapses
        self._install()


def _is_among(function: object, wrappers: Iterable[Function]) -> bool:
    """Compare by identity, since another library's callable need not be hashable."""
    return any(function is wrapper for wrapper in tuple(wrappers))


def _note_a_lapse() -> None:
    global _lapses
    _lapses += 1


def restore() -> int:
    """Put back each wrapper that calls no longer reach. The count that comes back rises when any call was missed."""
    for patch in _applied:
        if getattr(patch._owner, patch._attribute, None) is not patch._outermost:
            with lock:
                patch._restore()
    return _lapses


_NO_SCALER = "gradients under a GradScaler are left scaled"
_NO_COMPILE = internals.NO_COMPILE
_KEPT_ALIVE = "under CUDA graphs a sampled step keeps its recorded tensors alive"
_NO_TARGETS = "what a loss is given is not checked"
_NO_LAUNCH = "hooklog run begins at a model's second step, and does not notice a restored optimizer"
_DYNAMO, _INDUCTOR = internals.DYNAMO, internals.INDUCTOR
_SCHEDULER = f"{_INDUCTOR}.scheduler:Scheduler"

# docs/compatibility.md says when each is applied, and why no public hook will do.
MODULE_CALL = Patch("torch.nn:Module.__call__", "layers are not recorded")
RUN_BACKWARD = Patch(
    "torch.autograd:_engine_run_backward", "the loss is not recorded, and autograd.grad passes count as backwards"
)
SCALER_STEP = Patch("torch.amp:GradScaler.step", _NO_SCALER)
SCALER_UNSCALE = Patch("torch.amp:GradScaler.unscale_", _NO_SCALER)
COMPILE = Patch("torch:compile", "the first sample after compiling may record no layer")
COMPILED_CALL_BEGINS = Patch(f"{_DYNAMO}.eval_frame:_callback_from_stance", _NO_COMPILE)
COMPILED_CALL_ENDS = Patch(f"{_DYNAMO}.eval_frame:set_skip_guard_eval_unsafe", _NO_COMPILE)
COUNT_GRAPHS = Patch(f"{_DYNAMO}.convert_frame:compute_cache_size", "sampled steps use up Dynamo's recompile limit")
CALL_BACKEND = Patch(
    f"{_DYNAMO}.output_graph:OutputGraph.call_user_compiler",
    "attention and routing inside torch.compile are not recorded",
)
HAS_SIDE_EFFECTS = Patch(f"{_INDUCTOR}.ir:FallbackKernel.has_side_effects", _NO_COMPILE)
MINIMIZE_PARTITIONS = Patch(f"{_SCHEDULER}.maybe_reorder_for_minimizing_partition", _KEPT_ALIVE)
REORDER_PARTITIONS = Patch(f"{_SCHEDULER}.reorder_for_partition_with_simple_dependency", _KEPT_ALIVE)
HAS_TORCH_FUNCTION = Patch("torch.overrides:has_torch_function", "recording attention may turn off fused layers")
LOSS_REDUCTION = Patch("torch.nn._reduction:get_enum", _NO_TARGETS)
MULTILABEL_LOSS = Patch("torch.nn.functional:multilabel_soft_margin_loss", _NO_TARGETS)
GAUSSIAN_LOSS = Patch("torch.nn.functional:gaussian_nll_loss", _NO_TARGETS)
OPTIMIZER_INIT = Patch("torch.optim:Optimizer.__init__", _NO_LAUNCH)
OPTIMIZER_SETSTATE = Patch("torch.optim:Optimizer.__setstate__", _NO_LAUNCH)
MODULE_TRAIN = Patch("torch.nn:Module.train", "check=True sees no evaluation that comes after its first steps")
LOAD_STATE_DICT = Patch("torch.nn:Module.load_state_dict", "hooklog check does not see what a checkpoint matched")
TO_EMPTY = Patch("torch.nn:Module.to_empty", "hooklog check knows an unfilled buffer only by its values")
