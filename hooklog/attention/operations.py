"""See the operations inside a model's calls, where attention and routing happen, and measure those.

Eager code runs under a torch function mode for as long as a sample listens to the model. Dynamo never meets the mode:
`graph_operations` looks through the graphs that it traces.
"""

import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hooklog.attention import expert_figures, head_figures, sites
from hooklog.attention.flow import Flow
from hooklog.attention.operation_kinds import name_of
from hooklog.attention.sites import Deliver, Scope, Site
from hooklog.core import internals, patches
from hooklog.core.capture import dynamo
from hooklog.core.capture.calls import CallListener
from hooklog.core.capture.passes import Verdict
from hooklog.core.guard import Guard
from hooklog.core.model import topology
from hooklog.core.model.selection import Member
from hooklog.core.reduce import layouts
from hooklog.core.reduce.measure import Measure
from hooklog.probes.probe import Source

MULTI_HEAD = "multi_head_attention_forward"
_HAS_A_RESULT_TO_FOLLOW = {"setitem", "item", "tolist", "index", "int"}
_WARNINGS = {
    "hidden": (
        "the attention in {name} runs where hooklog cannot look, as in FlexAttention, an outside kernel or a fused "
        "inference path, so its figures are left out. To have them, call hooklog.tap_attention(query, key) there."
    ),
    "compiled": (
        "torch.compile ran {name} in a way that hooklog cannot follow throughout, as after a graph break, so any "
        "attention or routing that is its own may be left out. The modules inside it are recorded."
    ),
}


class Operations:
    """Follows the operations inside one watcher's modules, and delivers what it finds to the samples."""

    def __init__(
        self, rows: Collection[str], measure: Measure, guard: Guard, listeners: Callable[[], Iterable[CallListener]]
    ) -> None:
        self._rows, self._measure, self.guard = rows, measure, guard
        self._listeners = listeners
        self._thread = _Thread(self)

    @property
    def listeners(self) -> list[CallListener]:
        """The samples that record operations. The flight recorder does not, so other steps stay free of the mode."""
        return [listener for listener in self._listeners() if listener.records_operations]

    @property
    def flow(self) -> Flow:
        return self._thread.flow

    def enter(self, member: Member, module: nn.Module) -> bool:
        """Whether `leave` must follow. The guard would hide the stack of modes, so this runs outside it."""
        thread = self._thread
        if thread.flow.read is not None:
            self.guard.run("recording routing", thread.flow.calls, member.layer.name)
        if not (member.encloses and self.listeners) or internals.is_tracing():
            return False
        expects = sites.expectation(member.layer.class_name)
        if suspended.stacks or dynamo.is_compiled_in_place(module):
            expects = "compiled" if expects or internals.children_of(module) else ""
        if thread.pushed_at is None and not suspended.stacks:
            thread.pushed_at = len(thread.flow.scopes)
            internals.set_function_modes([*internals.function_mode_stack(), thread.mode])
            _keep_fast_paths([thread.mode], True)
        thread.flow.scopes.append(Scope(member, expects))
        return True

    def leave(self, has_ended_well: bool) -> None:
        thread = self._thread
        depth = len(thread.flow.scopes) - 1
        if thread.pushed_at == depth:
            thread.pushed_at = None
            internals.set_function_modes([mode for mode in internals.function_mode_stack() if mode is not thread.mode])
            _keep_fast_paths([thread.mode], False)
        self.guard.run("looking for attention", thread.flow.leave, has_ended_well)
        del thread.flow.scopes[depth:]

    def see(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if (flow := self._thread.flow).scopes:
            self.guard.run("looking for attention and routing", flow.see, name, args, kwargs, result)

    def found(self, site: Site) -> None:
        if self._thread.flow.scopes:
            self.guard.run("recording attention", self._thread.flow.found, site)

    def take(self, site: Site, at_once: bool) -> Deliver:
        read = None
        if at_once and self._wants(site) and any(listener.may_record for listener in self.listeners):
            reading, site = self._read(site), Site(site.kind)
            read = lambda: reading  # noqa: E731
        elif at_once:
            site = Site("hidden" if self._is_foreign(site) else site.kind)
        return lambda scope: self._record(scope.owner, site, None, read)

    def from_graph(self, member: Member | None, site: Site, verdict: Verdict) -> None:
        """With no `member`, the site belongs to the eager call around the graph."""
        scopes = self.flow.scopes
        if scopes:
            scopes[-1].has_any = True
            if member is None and site.kind == "hidden" and scopes[-1].has_attention:
                return
            scopes[-1].has_attention |= member is None and site.kind not in ("choice", *_WARNINGS)
        if member is not None or scopes:
            self.guard.run("recording in a compiled graph", self._record, member or scopes[-1].owner, site, verdict)

    def _is_foreign(self, site: Site) -> bool:
        """Whether the site has a tensor whose rows cannot be drawn, such as a nested one or a DTensor."""
        return not all(tensor is None or is_plain(tensor) for tensor in site.tensors)

    def _wants(self, site: Site) -> bool:
        is_wanted = ("routing" if site.kind == "choice" else "attention") in self._rows or site.kind == "compiled"
        return is_wanted and not internals.is_tracing() and not self._is_foreign(site)

    def _record(
        self, member: Member, site: Site, verdict: Verdict | None, read: Callable[[], Tensor | None] | None = None
    ) -> None:
        if self._is_foreign(site) and site.kind != "choice":
            site = Site("hidden")
        if not (member.is_included and self._wants(site)):
            return
        if site.kind in _WARNINGS:
            if internals.backward_id() == -1 and any(listener.may_record for listener in self.listeners):
                self.guard.problems.warn(("unseen", site.kind), _WARNINGS[site.kind].format(name=member.layer.name))
            return
        source, read = Source.ROUTING if site.kind == "choice" else Source.ATTENTION, read or partial(self._read, site)
        for listener in self.listeners:
            listener.operation(source, member.layer, member.recorded, read, verdict)

    def _read(self, site: Site) -> Tensor | None:
        tensors: list[Any] = [tensor if tensor is None else tensor.detach() for tensor in site.tensors]
        if not tensors or not all(layouts.has_values(one) and one.numel() for one in tensors[:2] if one is not None):
            return None
        if site.kind == "choice":
            return expert_figures.of_choice(*tensors, *site.options)
        if site.kind == "softmax":
            (logits, peaks), (dim, heads) = tensors, site.options
            logits = logits.movedim(dim, -1)
            figures = head_figures.of_logits(self._measure.rows(logits, head_figures.ROWS), logits, peaks, heads)
        else:
            (query, key, mask), (scale, corner, window) = tensors, site.options
            shift = {"": None, "UPPER_LEFT": 0, "LOWER_RIGHT": key.shape[-2] - query.shape[-2]}[corner]
            rows = self._measure.rows(query, head_figures.ROWS)
            figures = head_figures.of_query_and_key(rows, query, key, mask, scale, shift, window)
        return figures


def is_plain(tensor: Tensor) -> bool:
    return layouts.is_dense(tensor) and not topology.is_dtensor(tensor)


class _Thread(threading.local):
    """What one thread has seen of the forward pass that it is in."""

    def __init__(self, operations: Operations) -> None:
        self.flow, self.mode = Flow(operations.take), _Mode(operations)
        self.pushed_at: int | None = None
        """The depth of the call that entered the mode."""


class _Mode(TorchFunctionMode):
    """Runs each torch function as it is, and then shows it to `Operations`."""

    def __init__(self, operations: Operations) -> None:
        self.operations = operations

    @internals.transparent_to_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name == MULTI_HEAD and all(kind in layouts.ORDINARY_TYPES for kind in types):
            return multi_head(self.operations.found, *args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, (Tensor, tuple, list)) or name in _HAS_A_RESULT_TO_FOLLOW:
            self.operations.see(name, args, kwargs, result)
        return result


def multi_head(found: Callable[[Site], None], *args: Any, **kwargs: Any) -> Any:
    """To a mode and to Dynamo, `nn.MultiheadAttention` is one operation. This runs its own code, and looks on."""

    def dot_product(*given: Any, **options: Any) -> Tensor:
        result = functional.scaled_dot_product_attention(*given, **options)
        found(sites.dot_product(*given, **options))
        return result

    def softmax(logits: Tensor, dim: int) -> Tensor:
        found(Site("softmax", (logits, None), (dim, args[4] if len(args) > 4 else kwargs["num_heads"])))
        return functional.softmax(logits, dim=dim)

    names = {"has_torch_function": lambda _: False, "scaled_dot_product_attention": dot_product, "softmax": softmax}
    copy = FunctionType(_STOCK.__code__, {**_STOCK.__globals__, **names}, MULTI_HEAD, _STOCK.__defaults__)
    return copy(*args, **kwargs)


_STOCK = functional.multi_head_attention_forward


@patches.HAS_TORCH_FUNCTION.replace_with
def _has_torch_function(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under any mode, PyTorch's transformer layers would leave their fused inference path, which rounds differently."""
    stack = internals.function_mode_stack()
    internals.set_function_modes([mode for mode in stack if not isinstance(mode, _Mode)])
    try:
        return stock(*args, **kwargs)
    finally:
        internals.set_function_modes(stack)


_on: set[_Mode] = set()


def _keep_fast_paths(modes: list[_Mode], are_on: bool) -> None:
    with patches.lock:
        _on.update(modes) if are_on else _on.difference_update(modes)
        patches.HAS_TORCH_FUNCTION.apply() if _on else patches.HAS_TORCH_FUNCTION.undo()


class _Suspended(threading.local):
    """Takes the modes off while a compiled call runs. Dynamo would trace them, and guard on them."""

    wants_twins = False

    def __init__(self) -> None:
        self.stacks: list[list[Any]] = []

    def as_on_the_other_kind_of_step(self) -> AbstractContextManager[None]:
        return nullcontext()

    def compiled_call_begins(self) -> None:
        stack = internals.function_mode_stack()
        self.stacks.append(stack)
        if ours := [mode for mode in stack if isinstance(mode, _Mode)]:
            internals.set_function_modes([mode for mode in stack if mode not in ours])
            _keep_fast_paths(ours, False)
            for mode in ours if dynamo.is_running_code_of("torch.nn.attention.flex_attention") else ():
                mode.operations.flow.scopes[-1].has_hidden = True

    def compiled_call_ends(self) -> None:
        stack = self.stacks.pop() if self.stacks else []
        if ours := [mode for mode in stack if isinstance(mode, _Mode)]:
            internals.set_function_modes(stack)
            _keep_fast_paths(ours, True)


suspended = _Suspended()
