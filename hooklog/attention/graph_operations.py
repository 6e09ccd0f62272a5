"""Find attention and routing in a graph that Dynamo has traced, and add an op that records each.

The model's calls leave marks in a twin, which say whose operations lie between them. The finished graph is then
followed as eager code would be, on the fake tensors of its nodes.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from hooklog import taps
from hooklog.attention import operations, sites
from hooklog.attention.flow import Flow
from hooklog.attention.operation_kinds import name_of
from hooklog.attention.operations import Operations
from hooklog.attention.sites import Deliver, Scope, Site
from hooklog.core import internals, patches
from hooklog.core.capture import compiled, dynamo
from hooklog.core.capture.passes import Verdict

_open: list[Operations] = []


class AllOperations(Operations):
    """`Operations` in eager code and in compiled graphs alike, as the core's hooks know it."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        with patches.lock:
            _open.append(self)
            taps.attention_route = _route
            dynamo.observe(operations.suspended, patches.CALL_BACKEND)

    def close(self) -> None:
        with patches.lock:
            if self in _open:
                _open.remove(self)
            if not _open:
                taps.attention_route = None
                operations.suspended.stacks.clear()  # an error of Dynamo's own can leave one
                dynamo.stop_observing(operations.suspended)

    @staticmethod
    def marks_for(class_name: str) -> tuple[str, Callable[[Tensor, str, int], None], Callable[[], None]]:
        return sites.expectation(class_name), call_begins, call_ends


@internals.never_compiled
def _route(*given: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for own in _open:
            own.see(sites.HANDED, given, {}, None)
    elif compiled.is_wanted():
        compiled.current_verdict()  # which makes this graph a twin
        handed_over(*given)


# These functions only mark places in a graph. They are gone once AOTAutograd has traced the graph.


@dynamo.opaque_to_dynamo
def call_begins(token: Tensor, expects: str, judged: int) -> None:
    pass


@dynamo.opaque_to_dynamo
def call_ends() -> None:
    pass


@dynamo.opaque_to_dynamo
def handed_over(*given: Any) -> None:
    pass


_SCHEMA = "(Tensor?[] tensors, Tensor token, str described) -> ()"


@torch.library.custom_op("hooklog::record_site", mutates_args=(), schema=_SCHEMA, **compiled.OUTSIDE_CUDA_GRAPHS)
def _record_site(tensors: Sequence[Tensor | None], token: Tensor, described: str) -> None:
    kind, options, judged = json.loads(described)
    site, hook = Site(kind, tuple(tensors), tuple(options)), compiled.owner_of(token)
    for own in _open if hook is None else filter(None, [hook.operations]):
        own.from_graph(hook and hook.member, site, Verdict(judged))


_record_site.register_fake(lambda *_: None)
if dynamo.RECORDS_COMPILED:
    dynamo.keep_in_graph(torch.ops.hooklog.record_site.default)


def _emit(token: Tensor | None, judged: int, kind: str, tensors: Any, options: Any) -> None:
    if not all(tensor is None or operations.is_plain(tensor) for tensor in tensors):
        kind, tensors = "compiled" if kind == "choice" else "hidden", ()
    described = json.dumps([kind, [_fixed(option) for option in options], judged])
    token = torch.full((), -1, device="cpu") if token is None else token
    torch.ops.hooklog.record_site.default([None if one is None else one.detach() for one in tensors], token, described)


def _fixed(option: Any) -> Any:
    return (
        int(option)
        if isinstance(option, torch.SymInt)
        else float(option)
        if isinstance(option, torch.SymFloat)
        else option
    )


def _multi_head(token: Tensor | None, judged: int, /, *args: Any, **kwargs: Any) -> Any:
    return operations.multi_head(lambda site: _emit(token, judged, *site), *args, **kwargs)


class _Pass:
    """One walk over a traced graph, which inserts a recording op for each attention and router in it."""

    def __init__(self, module: fx.GraphModule, outer: Scope, may_add: bool) -> None:
        """`outer` takes the sites that no marked call encloses. Without `may_add` it only hears of them."""
        self._module, self._outer, self._may_add = module, outer, may_add
        self._flow = Flow(self._take)
        self._nodes: dict[int, fx.Node] = {}
        """The graph's nodes, by the id of their fake tensors."""
        self._node: Any = None

    def run(self) -> None:
        scopes = self._flow.scopes
        scopes.append(Scope((None, int(Verdict.KEEP))))
        for node in list(self._module.graph.nodes):
            self._node = node
            if node.target is call_begins:
                token, expects, judged = node.args
                scopes.append(Scope((token, judged), expects))
            elif node.target is call_ends:
                self._flow.leave()
            elif node.op == "get_attr" and isinstance(inner := getattr(self._module, node.target, 0), fx.GraphModule):
                # Such as a checkpointed function. No token of this graph can be named there.
                _Pass(inner, scopes[-1], self._may_add and len(scopes) == 1).run()
            elif node.op in ("call_function", "call_method"):
                self._see(node)
            if isinstance(value := _value(node), Tensor):
                self._nodes[id(value)] = node
        self._outer.has_any |= scopes[0].has_any
        self._flow.leave()
        self._module.recompile()

    def _see(self, node: fx.Node) -> None:
        name, scope = name_of(node.target), self._flow.scopes[-1]
        if name == operations.MULTI_HEAD and (self._may_add or scope.owner[0] is not None):
            node.target, node.args = _multi_head, (*scope.owner, *node.args)
            scope.has_attention = scope.has_any = True
            dynamo.note_twin()
        elif not str(getattr(node.target, "__module__", "")).startswith("hooklog."):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), _value)
            self._flow.see(name, args, kwargs, _value(node))
        elif node.target is handed_over:
            self._flow.see(sites.HANDED, fx.node.map_arg(node.args, _value), {}, None)

    def _take(self, site: Site, at_once: bool) -> Deliver:
        before, inputs = self._node, [None if one is None else self._nodes[id(one)] for one in site.tensors]

        def deliver(scope: Scope) -> None:
            if scope.owner[0] is None and not self._may_add:
                self._outer.has_hidden = True
                return
            with self._module.graph.inserting_before(before):
                arguments = (*scope.owner, site.kind, inputs, [_fixed(option) for option in site.options])
                self._module.graph.call_function(_emit, arguments).meta["example_value"] = None
            dynamo.note_twin()

        return deliver


def _value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


@patches.CALL_BACKEND.replace_with
def _compile(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Each graph that Dynamo has finished goes through this, on its way to the backend."""
    try:
        if listening := [own for own in _open if own.listeners]:
            _look_through(next(one for one in (*args, *kwargs.values()) if isinstance(one, fx.GraphModule)), listening)
    except Exception as error:
        patches.CALL_BACKEND.give_up(error)
    return stock(*args, **kwargs)


def _look_through(module: fx.GraphModule, listening: list[Operations]) -> None:
    # A graph that calls no module has no twin. It serves unsampled steps too, so nothing may be added to it.
    outer = Scope(None)
    listening[0].guard.run("looking through a compiled graph", _Pass(module, outer, dynamo.traces_a_twin()).run)
    for own in listening if outer.has_hidden else ():
        for scope in own.flow.scopes[-1:]:
            scope.has_hidden = True
