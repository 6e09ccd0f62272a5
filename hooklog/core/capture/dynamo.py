"""Every private call into torch.compile: seeing compiled calls, and keeping twin graphs out of the user's way.

None of Dynamo's or Inductor's settings is changed. Where a twin must be treated differently, the function that
decides is wrapped, and it gives its usual answer for every other graph. Nothing is wrapped until the process compiles.
"""

import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol, cast

import torch
from torch import nn

from hooklog.core import patches
from hooklog.core.internals import MISSING, NO_COMPILE, Function, find, never_compiled, transparent_to_dynamo

_eval_frame = find("torch._dynamo:eval_frame", NO_COMPILE)
_OptimizedModule = find("torch._dynamo.eval_frame:OptimizedModule", NO_COMPILE, ())
_tracing_context = find("torch._guards:TracingContext.try_get", NO_COMPILE)
_compile_id = find("torch._guards:CompileContext.current_compile_id", NO_COMPILE)
_cache_entries = find("torch._C:_dynamo.eval_frame._debug_get_cache_entry_list", NO_COMPILE)
keep_in_graph = find("torch.fx.node:has_side_effect", NO_COMPILE)
_backends = find("torch._dynamo.eval_frame:cached_backends", NO_COMPILE, {})
_AROUND_CALLS = (patches.COMPILED_CALL_BEGINS, patches.COMPILED_CALL_ENDS)
_IN_INDUCTOR = (
    # Inductor before torch 2.13 does not heed `keep_in_graph`, and drops any op whose result is unused.
    *([patches.HAS_SIDE_EFFECTS] if torch.__version__ < "2.13" else []),
    *([patches.MINIMIZE_PARTITIONS, patches.REORDER_PARTITIONS] if torch.__version__ >= "2.8" else []),
)
RECORDS_COMPILED = all(patch.exists() for patch in _AROUND_CALLS) and NO_COMPILE not in MISSING.values()
_SETS_GUARDS_FIRST = torch.__version__ >= "2.7"


def opaque_to_dynamo(function: Function) -> Function:
    """Dynamo puts one call to the function in the graph, and AOTAutograd traces inside."""
    return cast(Function, torch.compiler.allow_in_graph(function))


def run_while_tracing(function: Function) -> Function:
    """Dynamo calls the function for real, once, and keeps the result as a constant."""
    return cast(Function, torch.compiler.assume_constant_result(function))


def is_exporting() -> bool:
    if hasattr(torch.compiler, "is_exporting"):
        return torch.compiler.is_exporting()
    # torch 2.6 has no flag for it.
    return any(frame.f_globals.get("__name__") == "torch.export._trace" for frame, _ in traceback.walk_stack(None))


def current_trace() -> Any:
    """An object that lives as long as one attempt to trace one frame."""
    return _tracing_context()


def called_directly(wrapper: nn.Module, call: object) -> nn.Module:
    """The module inside a `torch.compile` wrapper that runs it by this `__call__`. Any other module comes back."""
    if isinstance(wrapper, _OptimizedModule):
        state = vars(wrapper)
        bound = getattr(state.get("_forward", state.get("forward")), "_torchdynamo_orig_callable", None)
        if getattr(bound, "__func__", None) is call:
            return cast(nn.Module, bound.__self__)  # type: ignore[union-attr]
    return wrapper


def is_compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def note_changed_attributes(module: nn.Module) -> None:
    """On Python 3.13.0, Dynamo skips its guards on a module's attributes until one of the module's tables changes."""
    for table in (module._modules, module._parameters) if sys.version_info[:3] == (3, 13, 0) else ():
        if type(table) is dict:
            table[""] = None
            del table[""]


# Compiled calls.


class Observer(Protocol):
    """Is told of each call of a compiled function."""

    @property
    def wants_twins(self) -> bool: ...
    def as_on_the_other_kind_of_step(self) -> AbstractContextManager[None]: ...
    def compiled_call_begins(self) -> None: ...
    def compiled_call_ends(self) -> None: ...


_observers: dict[Observer, tuple[patches.Patch, ...]] = {}
"""Each observer, with the further patches that it needs once the process compiles."""
_is_engaged = False
running: set[FrameType] = set()
"""The calls of compiled functions that are under way, on any thread."""
_twins: dict[int, object] = {}
"""The compile ids of twins, by identity: equal ids come again after `torch.compiler.reset`."""


def is_running_code_of(module: str) -> bool:
    """Whether a compiled function from this Python module is under way."""
    return any(getattr(frame.f_locals.get("fn"), "__module__", "") == module for frame in tuple(running))


@patches.COMPILED_CALL_BEGINS.replace_with
@transparent_to_dynamo
def _choose_callback(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo calls this as a compiled call begins, before it checks any guard."""
    chosen = stock(*args, **kwargs)
    try:
        return _call_begins(sys._getframe(2), args[0] if args else kwargs["callback"], chosen)
    except Exception as error:
        _give_up(patches.COMPILED_CALL_BEGINS, error)
        return chosen


@never_compiled
def _call_begins(frame: FrameType, callback: Any, chosen: Any) -> Any:
    caller = _dynamos_own(frame)
    if callback is not None and not caller.f_code.co_name.startswith("__"):
        running.add(caller)
        for observer in tuple(_observers):
            observer.compiled_call_begins()
    if chosen is callback or _eval_frame._stance.stance != "fail_on_recompile":
        return chosen

    def compile_or_fail(frame: Any, *arguments: Any, **options: Any) -> Any:
        return (callback if _has_a_counterpart(frame) else chosen)(frame, *arguments, **options)

    vars(compile_or_fail).update(vars(chosen))
    return compile_or_fail


def _dynamos_own(frame: FrameType) -> FrameType:
    """The frame that called the patched function, past any other library's wrapper of it."""
    while frame.f_globals is not vars(_eval_frame) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _has_a_counterpart(frame: Any) -> bool:
    """Whether the other graph of this pair is cached. Unwatched, that cache entry would serve this call."""
    entries = _cache_entries(frame.f_code)
    if entries and all(map(_is_twin, entries)) and not _wants_twins():
        return True
    for observer in tuple(_observers):
        with observer.as_on_the_other_kind_of_step():
            if any(entry.guard_manager.check(frame.f_locals) for entry in entries):
                return True
    return False


@patches.COMPILED_CALL_ENDS.replace_with
@transparent_to_dynamo
def _restore_guards(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo calls this from the same frame as the call ends, and once before `_choose_callback` (in 2.6, after)."""
    if running:
        _call_ends(sys._getframe(2))
    return stock(*args, **kwargs)


@never_compiled
def _call_ends(frame: FrameType) -> None:
    try:
        caller = _dynamos_own(frame)
        if caller in running and (_SETS_GUARDS_FIRST or "prior_skip_guard_eval_unsafe" in caller.f_locals):
            running.discard(caller)
            for observer in tuple(_observers):
                observer.compiled_call_ends()
    except Exception as error:
        _give_up(patches.COMPILED_CALL_ENDS, error)


@never_compiled
def _give_up(patch: patches.Patch, error: Exception) -> None:
    patch.give_up(error)
    _patch_as_needed()
    for observer in tuple(_observers):
        observer.compiled_call_ends()


@patches.COUNT_GRAPHS.replace_with
def _count_graphs(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Twins count toward the recompile limit among themselves, and the user's own graphs likewise."""
    try:
        frame, entries, *total = args
        if isinstance(entries, list):
            counted = [entry for entry in entries if _is_twin(entry) == _wants_twins()]
            return stock(frame, counted, *(count - len(entries) + len(counted) for count in total), **kwargs)
        # Older releases chain the entries.
        size, entry = stock(*args, **kwargs), entries
        while entry is not None:
            if _is_twin(entry) != _wants_twins():
                size.num_cache_entries -= 1
                size.num_cache_entries_with_same_id_matched_objs -= 1
            entry = entry.next
        return size
    except Exception as error:
        patches.COUNT_GRAPHS.give_up(error)
    return stock(*args, **kwargs)


def _wants_twins() -> bool:
    return any(observer.wants_twins for observer in tuple(_observers))


def _is_twin(entry: Any) -> bool:
    return id(entry.compile_id) in _twins


def observe(observer: Observer, *needs: patches.Patch) -> None:
    with patches.lock:
        _observers[observer] = needs
        _patch_as_needed()
    look_for_compiles()


def stop_observing(observer: Observer) -> None:
    with patches.lock:
        for patch in _observers.pop(observer, ()):
            patch.undo()
        _patch_as_needed()


def look_for_compiles() -> None:
    """For what was compiled before `watch`, or by another way than `torch.compile`."""
    # `torch.compiler.disable`, which every optimizer uses, registers None.
    if not _is_engaged and any(backend is not None for backend in list(_backends.values())):
        _patch_as_needed(compiles=True)


@patches.COMPILE.replace_with
@transparent_to_dynamo
def _compile(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _patch_as_needed(compiles=True)
    return stock(*args, **kwargs)


@never_compiled
def _patch_as_needed(compiles: bool = False) -> None:
    global _is_engaged
    with patches.lock:
        is_wanted = RECORDS_COMPILED and bool(_observers) and all(patch.exists() for patch in _AROUND_CALLS)
        _is_engaged = is_wanted and (_is_engaged or compiles)
        patches.COMPILE.apply() if is_wanted and not _is_engaged else patches.COMPILE.undo()
        for patch in (*_AROUND_CALLS, patches.COUNT_GRAPHS, *(one for needs in _observers.values() for one in needs)):
            patch.apply() if _is_engaged else patch.undo()
        if not _is_engaged:
            running.clear()
        # A twin that an earlier watcher left in the cache may still have its backward to compile.
        for patch in _IN_INDUCTOR:
            patch.apply() if _is_engaged and _twins else patch.undo()


# Twins.


def note_twin() -> None:
    """The frame that Dynamo is tracing records through one of hooklog's ops."""
    compile_id = _compile_id()
    _twins[id(compile_id)] = compile_id
    _patch_as_needed(compiles=True)


def traces_a_twin() -> bool:
    return id(_compile_id()) in _twins


def _records(kernel: Any) -> bool:
    return getattr(getattr(kernel, "op_overload", None), "namespace", None) == "hooklog"


@patches.HAS_SIDE_EFFECTS.replace_with
def _has_side_effects(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return any(map(_records, args[:1])) or stock(*args, **kwargs)


def _unless_recording(patch: patches.Patch) -> None:
    """To make fewer CUDA graphs, Inductor moves ops that cannot be in one to the end. Their tensors would live on."""

    @patch.replace_with
    def reorder(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            nodes = args[1] if args[1:] else kwargs["nodes"]
            if any(_records(node.node) for node in nodes):
                return nodes
        except Exception as error:
            patch.give_up(error)
        return stock(*args, **kwargs)


_unless_recording(patches.MINIMIZE_PARTITIONS)
_unless_recording(patches.REORDER_PARTITIONS)
