"""Pass the calls of a model's modules on to the samples that listen."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hooklog.core import internals
from hooklog.core.capture import compiled, dynamo, module_calls
from hooklog.core.capture.calls import Call, CallListener, Event
from hooklog.core.capture.outputs import MAX_DEPTH, MAX_TENSORS, hides_tensors, inputs_of, named_tensors
from hooklog.core.capture.passes import Verdict
from hooklog.core.guard import Guard
from hooklog.core.model.selection import Member, Selection
from hooklog.probes.probe import Source
from hooklog.stats.ledger import Placement
from hooklog.stats.records import Layer

TAP = "tap"
"""The class of a layer that is a tap."""
# The run's list of layers is written again whenever it grows.
_MAX_SAMPLES_WITH_NEW_NAMES = 100

_NEW_NAMES = (
    f"{_MAX_SAMPLES_WITH_NEW_NAMES} samples have each brought new names of taps or outputs, so further ones are left "
    "out, starting with {name}. Use the same names at every step."
)
_TOO_MANY = (
    f"{{name}} returns more than {MAX_TENSORS} tensors, or nests them more than {MAX_DEPTH} deep. The rest are left "
    "out. Exclude the layer, and tap the tensors that you want."
)
_UNREAD = (
    "{name} returns an object that hooklog does not look inside, so the output of such layers is left out. Return a "
    "tensor, tuple, dict or dataclass, or pass the tensor to hooklog.tap, or exclude the layer."
)
_UNSENT = (
    "{name} takes or gives a nested, sparse or Partial tensor inside torch.compile, whose graph cannot hand it over. "
    "Figures of such tensors are left out. Run the layer outside the compiled code, or pass its dense values to "
    "hooklog.tap."
)


class Operations(Protocol):
    """Looks inside the modules' calls, as `hooklog.attention` does."""

    def enter(self, member: Member, module: nn.Module) -> bool:
        """Whether `leave` must follow."""

    def leave(self, has_ended_well: bool) -> None: ...
    def close(self) -> None: ...

    @staticmethod
    def marks_for(class_name: str) -> tuple[str, Callable[[Tensor, str, int], None], Callable[[], None]]:
        """For a traced graph: what to expect in such a module, and the functions that mark its call's two ends."""


class Hooks:
    """One watcher's modules, each with a `ModuleHook`, and the samples that their calls go to."""

    def __init__(self, selection: Selection, guard: Guard, records_inputs: bool) -> None:
        self.operations: Operations | None = None
        self.selection, self.guard, self.records_inputs = selection, guard, records_inputs
        self.listeners: tuple[CallListener, ...] = ()
        self.by_module: dict[int, ModuleHook] = {}
        self._version = 0
        self._names: set[str] = set()
        """The names that the model's structure does not give: taps, and keys of outputs."""
        self._samples_with_new_names, self._has_new_names = 0, False
        self.thread = 0
        """The thread that opened the latest sample."""
        self.attached = self.may_have_changed = self._looked_without_gradients = False

    def look_inside(self, operations: Operations | None) -> None:
        """The modules' hooks take `operations` up when the modules are next selected."""
        before, self.operations = self.operations, operations
        if before is not None:
            before.close()

    def attach(self) -> None:
        selection = self.selection
        if self.attached and self._version == selection.version:
            return
        if self._version != selection.version:
            self._version = selection.version
            self.by_module = {
                id(key): module_hook
                for member in selection.members
                if (module := member.module()) is not None
                for module_hook in [ModuleHook(self, member)]
                for key in (module, internals.shared_with_replicas(module))
            }
        self.attached = True
        module_calls.listen(self, True)

    def detach(self) -> None:
        if self.attached:
            self.attached = False
            module_calls.listen(self, False)

    def expect_changes(self) -> None:
        """A sample opens at the previous update. Loops prune, quantize and swap heads between that and its forward."""
        self.may_have_changed, self._looked_without_gradients = True, False
        self.thread = threading.get_ident()
        self._samples_with_new_names += self._has_new_names
        self._has_new_names = False

    def refresh(self) -> None:
        """Before the sample's first call, and again before its first with gradients: validation may come between."""
        self.may_have_changed = not torch.is_grad_enabled()
        if not (self.may_have_changed and self._looked_without_gradients):
            self._looked_without_gradients = True
            self.guard.run("looking for new layers", self._select_again)

    def _select_again(self) -> None:
        self.selection.refresh()
        self.attach()
        dynamo.look_for_compiles()

    def enter(self, call: Call) -> None:
        if not internals.is_tracing():
            for listener in self.listeners:
                listener.enter(call)

    def leave(self, call: Call) -> None:
        if internals.is_tracing():
            return
        outputs = [("", call.output)]
        if call.recorded and not isinstance(call.output, Tensor):
            outputs, is_cut = named_tensors(call.output)
            if is_cut:
                self.guard.problems.warn("output limits", _TOO_MANY.format(name=call.layer.name))
            elif not outputs and hides_tensors(call.output):
                self.guard.problems.warn("unread output", _UNREAD.format(name=call.layer.name))
        if call.layer.class_name == TAP or not isinstance(call.output, Tensor):
            outputs = [output for output in outputs if self._admits(call.layer, output[0])]
        for listener in self.listeners:
            listener.leave(call, outputs)

    def _admits(self, layer: Layer, suffix: str) -> bool:
        name = layer.name + suffix
        if name in self._names or not (suffix or layer.class_name == TAP):
            return True
        if self._samples_with_new_names >= _MAX_SAMPLES_WITH_NEW_NAMES:
            self.guard.problems.warn("new names", _NEW_NAMES.format(name=name))
            return False
        self._names.add(name)
        self._has_new_names = True
        return True

    def compiled(self, event: Event) -> None:
        if event.kind is Source.UNREAD_OUTPUT:
            self.guard.problems.warn("unread output", _UNREAD.format(name=event.layer.name))
        elif event.kind is Source.UNSENT_OUTPUT:
            self.guard.problems.warn("unsent output", _UNSENT.format(name=event.layer.name + event.suffix))
        elif not internals.is_tracing() and self._admits(event.layer, event.suffix):
            for listener in self.listeners:
                listener.compiled(event)


class ModuleHook:
    """Watches one module. Dynamo traces the `trace_` methods, so they read nothing that differs by block."""

    def __init__(self, hooks: Hooks, member: Member) -> None:
        self._hooks, self.module, self._layer = hooks, member.module, member.layer
        self._run = hooks.guard.run
        self._recorded, self._encloses = member.recorded, member.encloses
        self._records_input = member.recorded and hooks.records_inputs
        self._is_root = member.module() is hooks.selection.model()
        self._token = compiled.token_for(self)
        self.member, self.operations = member, hooks.operations
        self._marks = (
            hooks.operations.marks_for(member.layer.class_name) if hooks.operations and member.encloses else None
        )

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        # The result of another method than `forward` is no output of the layer.
        recorded = self._recorded and not (self._is_root and internals.is_redirected(module))
        call = Call(self._layer, recorded, module.training, args, kwargs)
        if self._records_input and internals.has_pre_hooks(module):
            # Pre-hooks may replace the input, as under tensor parallelism. One more, for this call, sees the result.
            hook = partial(self._after_pre_hooks, call, [threading.get_ident()])
            call.pre_hook = module.register_forward_pre_hook(hook, with_kwargs=True)
        elif self._encloses or self._records_input:
            self._run("recording a layer's input", self._hooks.enter, call)
        if self.operations is not None:
            call.has_scope = self.operations.enter(self.member, module)
        return call

    @internals.never_compiled
    def _after_pre_hooks(self, call: Call, waiting: list[int], _: nn.Module, args: Any, kwargs: Any = None) -> None:
        if threading.get_ident() in waiting:
            waiting.clear()
            call.args, call.kwargs = args, kwargs
            self._run("recording a layer's input", self._hooks.enter, call)

    def end(self, call: Call) -> None:
        if call.has_scope and self.operations is not None:
            self.operations.leave(call.output is not None)
        if call.pre_hook is not None:
            call.pre_hook.remove()
        self._run("recording a layer's output", self._hooks.leave, call)

    def trace_begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not compiled.is_wanted():
            return
        if compiled.enter(torch.is_grad_enabled(), module.training):
            for tensor in inputs_of(args, kwargs):
                if tensor.is_floating_point():
                    compiled.observe(tensor, [], self._token, "model_input", "")
        if self._marks is not None:
            expects, mark_the_start, _ = self._marks
            mark_the_start(self._token, expects, compiled.current_verdict())
        if self._records_input:
            for tensor in [given for given in inputs_of(args, kwargs) if given.dtype is not torch.bool][:1]:
                compiled.observe(tensor, [], self._token, "input", "")

    def trace_end(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not compiled.is_wanted():
            return
        if self._marks is not None:
            self._marks[2]()
        if self._recorded:
            inputs, outputs = inputs_of(args, kwargs), named_tensors(output)[0]
            for suffix, tensor in outputs:
                compiled.observe(tensor, inputs, self._token, "output", suffix)
            if not outputs and hides_tensors(output):
                compiled.note_unread_output(self._token)
        compiled.leave()

    def from_graph(
        self,
        kind: Source,
        suffix: str,
        tensor: Tensor | None,
        place: Placement | None,
        verdict: Verdict,
        begins: bool,
    ) -> None:
        event = Event(kind, self._layer, suffix, tensor, place, verdict, begins)
        self._run("recording in a compiled graph", self._hooks.compiled, event)
