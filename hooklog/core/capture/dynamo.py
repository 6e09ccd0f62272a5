"""Every private call into torch.compile: seeing compiled calls, and keeping twin graphs out of the user's way.

None of Dynamo's or Inductor's settings is changed. Where a twin must be treated differently, the function that
decides is wrapped, and it gives its usual answer for every other graph.
"""

import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from types import FrameType
from typing import Any, Protocol, cast

import torch
from torch import nn

from hooklog.core.internals import MISSING, NO_COMPILE, Function, Patch, find, never_compiled, transparent_to_dynamo

_eval_frame = find("torch._dynamo:eval_frame", NO_COMPILE)
_OptimizedModule = find("torch._dynamo.eval_frame:OptimizedModule", NO_COMPILE, ())
_tracing_context = find("torch._guards:TracingContext.try_get", NO_COMPILE)
_compile_id = find("torch._guards:CompileContext.current_compile_id", NO_COMPILE)
_cache_entries = find("torch._C:_dynamo.eval_frame._debug_get_cache_entry_list", NO_COMPILE)
keep_in_graph = find("torch.fx.node:has_side_effect", NO_COMPILE)
CALL_BACKEND = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"
"""Each finished graph goes through it."""
_SETS_GUARDS_FIRST = torch.__version__ >= "2.7"


def opaque_to_dynamo(function: Function) -> Function:
    """Dynamo puts one call to it in the graph, and AOTAutograd traces inside."""
    return cast(Function, torch.compiler.allow_in_graph(function))


def run_while_tracing(function: Function) -> Function:
    """Dynamo calls it for real, once, and keeps the result as a constant."""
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


def note_new_attribute(module: nn.Module) -> None:
    """On Python 3.13.0, Dynamo skips its guards on a module's attributes until one of the module's tables changes."""
    for table in (module._modules, module._parameters) if sys.version_info[:3] == (3, 13, 0) else ():
        if type(table) is dict:
            table[""] = None
            del table[""]


# Compiled calls.


class Observer(Protocol):
    @property
    def wants_twins(self) -> bool: ...
    def as_on_the_other_kind_of_step(self) -> AbstractContextManager[None]: ...
    def compiled_call_begins(self) -> None: ...
    def compiled_call_ends(self) -> None: ...


_observers: list[Observer] = []
running: set[FrameType] = set()
"""The calls of compiled functions that are under way, on any thread."""
_twins: dict[int, object] = {}
"""The compile ids of twins, by identity: equal ids come again after `torch.compiler.reset`."""


def is_running_code_of(module: str) -> bool:
    """Whether a compiled function from this Python module is under way."""
    return any(getattr(frame.f_locals.get("fn"), "__module__", "") == module for frame in tuple(running))


@transparent_to_dynamo
def _choose_callback(callback: Any) -> Any:
    """Dynamo calls this as a compiled call begins, before it checks any guard."""
    caller = sys._getframe(1)
    if callback is not None and not caller.f_code.co_name.startswith("__"):
        _call_begins(caller)
    chosen = _CHOOSE_CALLBACK.stock(callback)
    if chosen is callback or _eval_frame._stance.stance != "fail_on_recompile":
        return chosen

    def compile_or_fail(frame: Any, *arguments: Any, **options: Any) -> Any:
        return (callback if _has_a_counterpart(frame) else chosen)(frame, *arguments, **options)

    vars(compile_or_fail).update(vars(chosen))
    return compile_or_fail


@never_compiled
def _call_begins(caller: FrameType) -> None:
    running.add(caller)
    for observer in _observers:
        observer.compiled_call_begins()


def _has_a_counterpart(frame: Any) -> bool:
    """Each step of the user's warm-up compiled one graph of a pair. Unwatched, it would serve this call too."""
    entries = _cache_entries(frame.f_code)
    if entries and all(map(_is_twin, entries)) and not _wants_twins():
        return True
    for observer in _observers:
        with observer.as_on_the_other_kind_of_step():
            if any(entry.guard_manager.check(frame.f_locals) for entry in entries):
                return True
    return False


@transparent_to_dynamo
def _restore_guards(prior: bool) -> Any:
    """Dynamo calls this from the same frame as the call ends, and once before `_choose_callback` (in 2.6, after)."""
    caller = sys._getframe(1)
    if caller in running and (_SETS_GUARDS_FIRST or "prior_skip_guard_eval_unsafe" in caller.f_locals):
        _call_ends(caller)
    return _RESTORE_GUARDS.stock(prior)


@never_compiled
def _call_ends(caller: FrameType) -> None:
    running.discard(caller)
    for observer in _observers:
        observer.compiled_call_ends()


def _count_graphs(frame: Any, entries: Any, *total: int) -> Any:
    """Twins count toward the recompile limit among themselves, and the user's own graphs likewise."""
    if isinstance(entries, list):
        counted = [entry for entry in entries if _is_twin(entry) == _wants_twins()]
        return _COUNT_GRAPHS.stock(frame, counted, *(count - len(entries) + len(counted) for count in total))
    # Older releases chain the entries.
    size, entry = _COUNT_GRAPHS.stock(frame, entries), entries
    while entry is not None:
        if _is_twin(entry) != _wants_twins():
            size.num_cache_entries -= 1
            size.num_cache_entries_with_same_id_matched_objs -= 1
        entry = entry.next
    return size


def _wants_twins() -> bool:
    return any(observer.wants_twins for observer in _observers)


def _is_twin(entry: Any) -> bool:
    return id(entry.compile_id) in _twins


_CHOOSE_CALLBACK = Patch("torch._dynamo.eval_frame:_callback_from_stance", NO_COMPILE, _choose_callback)
_RESTORE_GUARDS = Patch("torch._dynamo.eval_frame:set_skip_guard_eval_unsafe", NO_COMPILE, _restore_guards)
_COUNT_GRAPHS = Patch(
    "torch._dynamo.convert_frame:compute_cache_size", "sampled steps use up Dynamo's recompile limit", _count_graphs
)
RECORDS_COMPILED = NO_COMPILE not in MISSING.values()


def observe(observer: Observer) -> None:
    if RECORDS_COMPILED and observer not in _observers:
        _observers.append(observer)
        for patch in (_CHOOSE_CALLBACK, _RESTORE_GUARDS, _COUNT_GRAPHS):
            patch.apply()


def stop_observing(observer: Observer) -> None:
    if observer in _observers:
        _observers.remove(observer)
    # Twins stay in Dynamo's cache, where they must go on being told apart.
    if not (_observers or _twins):
        running.clear()
        for patch in (_CHOOSE_CALLBACK, _RESTORE_GUARDS, _COUNT_GRAPHS):
            patch.undo()


# Twins.


def note_twin(op: object) -> None:
    """The frame that Dynamo is tracing records through `op`."""
    compile_id = _compile_id()
    _twins[id(compile_id)] = compile_id
    _keep_in_place(op)


def traces_a_twin() -> bool:
    return id(_compile_id()) in _twins


@cache
def _keep_in_place(op: object) -> None:
    # Inductor before torch 2.13 does not heed `keep_in_graph`, and drops any op whose result is unused.
    if torch.__version__ < "2.13" and (kernel := find("torch._inductor.ir:FallbackKernel", NO_COMPILE)):
        has_side_effects = kernel.has_side_effects
        kernel.has_side_effects = lambda self: self.op_overload is op or has_side_effects(self)

    # To make fewer CUDA graphs, it moves ops that cannot be in one to the end. Every recorded tensor would live on.
    def unless_recording(reorder: Callable[..., Any]) -> Callable[..., Any]:
        def reordered(scheduler: Any, nodes: list[Any]) -> Any:
            records = any(getattr(node.node, "op_overload", None) is op for node in nodes)
            return nodes if records else reorder(scheduler, nodes)

        return reordered

    scheduler = find("torch._inductor.scheduler:Scheduler", NO_COMPILE)
    for name in ("maybe_reorder_for_minimizing_partition", "reorder_for_partition_with_simple_dependency"):
        if hasattr(scheduler, name):
            setattr(scheduler, name, unless_recording(getattr(scheduler, name)))
