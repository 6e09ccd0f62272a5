"""Forward hooks, on a model's modules for as long as some sample listens."""

from typing import Any

import torch
from torch import Tensor, nn

from hooklog.core import compiled, copies, internals
from hooklog.core.calls import REDIRECTED, Call, Event, Kind, Listener
from hooklog.core.outputs import MAX_DEPTH, MAX_TENSORS, inputs_of, named_tensors
from hooklog.core.passes import Verdict
from hooklog.core.selection import Member
from hooklog.core.tools import Tools
from hooklog.figures.readings import Placement


class Hooks:
    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        self.listeners: tuple[Listener, ...] = ()
        self._probes: list[Probe] = []
        self._version = 0
        self.attached = self._may_compile = False
        self._attachments = 0

    def attach(self) -> None:
        """Attach to the modules selected now, after any hooks of the user's."""
        selection = self.tools.selection
        # Until the first pass nobody can know whether the model will be compiled.
        may_compile = internals.RECORDS_COMPILED and (not self._attachments or internals.has_compiled())
        is_unchanged = self.attached and (self._version, self._may_compile) == (selection.version, may_compile)
        if is_unchanged and all(probe.is_in_place() for probe in self._probes):
            return
        self.detach()
        if self._version != selection.version:
            self._version = selection.version
            self._probes = [Probe(self, member) for member in selection.members] if internals.HOOKS_MODULES else []
        self.attached, self._may_compile = True, may_compile
        self._attachments += 1
        # Room for the next twin, in case the user's own graphs have reached the limit.
        internals.shift_recompile_limits(1)
        for probe in self._probes:
            probe.attach(may_compile)

    def detach(self) -> None:
        if self.attached:
            self.attached = False
            internals.shift_recompile_limits(-1)
            for probe in self._probes:
                probe.detach()

    def enter(self, call: Call) -> None:
        if not internals.is_tracing():
            for listener in self.listeners:
                listener.enter(call)

    def leave(self, call: Call) -> None:
        if internals.is_tracing():
            return
        outputs, cut = [("", call.output)], False
        if not isinstance(call.output, Tensor):
            outputs, cut = named_tensors(call.output) if call.recorded else ([], False)
        if cut:
            self.tools.problems.warn(
                "output limits",
                f"{call.layer.name} returns more than {MAX_TENSORS} tensors, or nests them more than {MAX_DEPTH} "
                "deep. The rest are left out. Exclude the layer, and tap the tensors that you want.",
            )
        for listener in self.listeners:
            listener.leave(call, outputs)

    def compiled(self, event: Event) -> None:
        if not internals.is_tracing():
            for listener in self.listeners:
                listener.compiled(event)


class Probe:
    """The hooks of one module. Dynamo traces `before` and `after`, so they read nothing that differs by block."""

    def __init__(self, hooks: Hooks, member: Member) -> None:
        self._hooks, self._module, self._layer = hooks, member.module, member.layer
        self._run = hooks.tools.shield.run
        self._key = -id(hooks)
        self._recorded = member.recorded
        self._records_input = member.recorded and "inputs" in hooks.tools.config.record
        self._enters = member.encloses or self._records_input
        self._is_root = member.module() is hooks.tools.selection.model()
        self._token = compiled.token_for(self)

    @internals.never_compiled
    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_dynamo_compiling():
            caller = REDIRECTED if self._is_root and internals.is_redirected(module) else self
            call = Call(caller, self._layer, self._recorded and caller is self, module.training, args, kwargs)
            self._run("recording a layer's input", self._hooks.enter, call)
        elif compiled.is_wanted():
            self._trace_entry(module, args, kwargs)

    @internals.never_compiled
    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            call = Call(self, self._layer, self._recorded, module.training, args, kwargs, output)
            self._run("recording a layer's output", self._hooks.leave, call)
        elif compiled.is_wanted():
            if not self._enters:
                self._trace_entry(module, args, kwargs)
            if self._recorded:
                inputs = inputs_of(args, kwargs)
                for suffix, tensor in named_tensors(output)[0]:
                    compiled.observe(tensor, inputs, self._token, "output", suffix)
            compiled.leave()

    def _trace_entry(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if compiled.enter(torch.is_grad_enabled(), module.training):
            for tensor in inputs_of(args, kwargs):
                if tensor.is_floating_point():
                    compiled.observe(tensor, [], self._token, "model_input", "")
        if self._records_input:
            for tensor in [given for given in inputs_of(args, kwargs) if given.dtype is not torch.bool][:1]:
                compiled.observe(tensor, [], self._token, "input", "")

    def from_graph(
        self,
        kind: Kind,
        suffix: str,
        tensor: Tensor | None,
        place: Placement | None,
        verdict: Verdict,
        begins: bool,
    ) -> None:
        event = Event(kind, self._layer, suffix, tensor, place, verdict, begins)
        self._run("recording in a compiled graph", self._hooks.compiled, event)

    def attach(self, may_compile: bool) -> None:
        if (module := self._module()) is None:
            return
        if may_compile:
            internals.keep_uncompiled(module)
        internals.hook_module(vars(module), self._key, self.before if self._enters else None, self.after)
        copies.mark(module, self._key, self._module, may_compile)

    def is_in_place(self) -> bool:
        return (module := self._module()) is None or internals.is_hooked_last(vars(module), self._key)

    def detach(self) -> None:
        if (module := self._module()) is not None:
            internals.unhook_module(vars(module), self._key)
            copies.unmark(module, self._key)
