"""Follow each backward pass that reaches one model, until an update uses its gradients or the loop clears them.

A pass belongs to the model whose hooks it runs, so no `.grad` is read on behalf of another model's backward, which may
be another thread's. It leaves gradients in the parameters that it reaches. Each is then used by an optimizer, or is
found cleared as the next pass or update begins. While a sample listens every parameter is followed, and otherwise only
the witnesses.
"""

import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hooklog.core import internals, patches
from hooklog.core.capture import backward_calls, graph
from hooklog.core.capture.backward_calls import BackwardCall
from hooklog.core.capture.fate import BackwardPass, PendingPasses, Used, loss_terms, mark_of
from hooklog.core.capture.leaf_hooks import LeafHooks, Witnesses
from hooklog.core.capture.lone_pass import LonePass
from hooklog.core.guard import Guard
from hooklog.core.model.deepspeed import DeepSpeed
from hooklog.core.model.selection import Selection
from hooklog.core.reduce.measure import Measure
from hooklog.stats.readings import Number

# Between two samples, the graphs of this many passes that missed every witness are searched in vain, and then no more.
_SEARCHES = 4
_is_traced = torch.compiler.is_dynamo_compiling


class PassListener(Protocol):
    """A sample. It hears of the passes that begin while it listens."""

    def backward_begins(self, backward: BackwardPass) -> None:
        """In the pass's first hook, before any gradient has reached a parameter."""

    def backward_ended(self, backward: BackwardPass, kept: BackwardPass, call: BackwardCall) -> None:
        """`kept` is the pass itself, or an earlier one with the same fate, which now stands for both."""


class BackwardPasses:
    """Finds one model's passes among the process's calls of `backward`, and adds them to `pending`."""

    def __init__(self, selection: Selection, deepspeed: DeepSpeed, measure: Measure, guard: Guard) -> None:
        self._selection, self._deepspeed, self._measure, self._run = selection, deepspeed, measure, guard.run
        self.pending = PendingPasses(selection, measure)
        self.witnesses = Witnesses(selection)
        self._hooks = LeafHooks(self._reach)
        self.unhook = self._hooks.remove
        self.listeners: tuple[PassListener, ...] = ()
        self.onlookers: tuple[PassListener, ...] = ()
        """Features that hear of every pass as listeners do, though no more parameters are followed for them."""
        self.thread = threading.get_ident()
        """The thread that last updated the model. Where no hook can tell whose a pass is, this decides."""
        self.is_between_steps = False
        """True between a Trainer's steps, where a learning-rate finder makes passes and then restores the weights."""
        self.count = self.in_train_mode = self.autograd_grad_calls = 0
        self.on_nonfinite: Callable[[Sequence[Any]], None] | None = None
        """Is given the roots of a pass whose loss is on the host, and is the first in a row to be non-finite."""
        self._is_finite = True
        self._searches_left, self._may_have_changed = _SEARCHES, False
        self._asked: dict[str, Any] = {}
        """The marks of the parameters whose gradient `autograd.grad` has returned, which the loop may assign."""
        self._answers: list[weakref.ref[Tensor]] = []
        self.lone: LonePass | None = None
        self._has_company = False
        """Another thread has called `backward`."""

    def expect_lone_passes(self, names: frozenset[str]) -> None:
        """Take the shortcut for as long as the loop goes on as it has. `names` are the optimizer's parameters."""
        is_plain = not (self.listeners or self._asked or self._has_company or self.witnesses.are_sharded)
        is_plain = is_plain and not self.onlookers and self._deepspeed.engine is None and internals.backward_id() == -1
        if is_plain and self.pending.is_empty and self.witnesses.version == self._selection.version:
            self.lone = LonePass(self.witnesses) if names.issuperset(self.witnesses) else None

    def leave_the_shortcut(self) -> None:
        lone, self.lone = self.lone, None
        if lone is not None:
            lone.join(self.pending)

    def listen(self, listener: PassListener, is_on: bool) -> None:
        self.leave_the_shortcut()
        others = tuple(other for other in self.listeners if other is not listener)
        self.listeners = (*others, listener) if is_on else others
        if is_on:
            self._searches_left, self._may_have_changed = _SEARCHES, True
        elif not others:
            self.pending.keep_only(self.witnesses.keys())

    @property
    def _followed(self) -> Any:
        return self._selection.all_parameters if self.listeners else self.witnesses

    # Each call in the process, on its own thread.

    def call_begins(self, call: BackwardCall) -> None:
        if not call.accumulates or (self.is_between_steps and not self.listeners):
            return
        lone = self.lone
        if call.thread != self.thread:
            self._has_company = True
            if lone is not None and lone.call is not None:
                return  # hooks cannot be put on parameters whose backward is running
        elif lone and not (lone.is_made or lone.call or call.is_compiled or self._has_company) and lone.begin(call):
            return
        self._run("following a backward", self._prepare, call)

    def _prepare(self, call: BackwardCall) -> None:
        if call.thread == self.thread:
            self.leave_the_shortcut()
        is_own_thread = call.thread == self.thread
        if is_own_thread and self._may_have_changed and self.listeners:
            self._selection.refresh()  # the forward itself may have made parameters
        if is_own_thread and self.witnesses.version != self._selection.version:
            self.witnesses = Witnesses(self._selection)
        if call.is_compiled:
            self._search(call)
            return
        self._hooks.attach(self._followed)
        if is_own_thread and (self.witnesses.are_sharded or self._deepspeed.engine is not None):
            self._begin(call)

    def call_ended(self, call: BackwardCall) -> None:
        if (lone := self.lone) is not None and lone.call is call and lone.end():
            self.count += 1
            self.in_train_mode += getattr(self._selection.model(), "training", False)
            lone.terms = self._run("keeping the loss", self._loss_of, call) if call.has_returned else None
            if not call.has_returned:
                self._run("following a backward", self._keep_a_raised_one, lone, call)
        elif self in call.passes:
            self._run("following a backward", self._end, call)
        elif not call.has_returned or (self.is_between_steps and not self.listeners):
            return
        elif not call.accumulates:
            self._run("following autograd.grad", self._note_answers, call)
        elif call.thread == self.thread and self._searches_left and not (self.listeners or call.is_compiled):
            self._run("following a backward", self._search_after_a_miss, call)

    def _keep_a_raised_one(self, lone: LonePass, call: BackwardCall) -> None:
        self.lone = None
        if call.is_abandoned:
            self.pending.add_unknown(set(self.witnesses), "raised")
        elif (backward := lone.join(self.pending)) is not None:
            backward.fault = "raised"

    def _search(self, call: BackwardCall) -> bool:
        """Read the graph itself for the parameters that it reaches."""
        leaves = graph.leaf_ids(call.roots) if call.thread == self.thread else set()
        leaves = leaves.intersection(map(id, call.inputs)) if call.inputs else leaves
        if reached := {name for name, found in self._selection.live().items() if id(found) in leaves}:
            self.witnesses.cover(reached)
            self._begin(call).held.update(reached.intersection(self._followed) or reached)
        return bool(reached)

    def _search_after_a_miss(self, call: BackwardCall) -> None:
        self._selection.refresh()
        if self._search(call):
            self._end(call)
        else:
            self._searches_left -= 1

    # This model's passes.

    @internals.never_compiled
    def _reach(self, name: str, gradient: Tensor | None) -> None:
        if not _is_traced() and gradient is not None and (call := backward_calls.current()) is not None:
            backward = call.passes.get(self) or self._run("following a backward", self.join)
            if backward is not None:
                backward.held.add(name)

    def join(self) -> BackwardPass | None:
        """The pass that is running this hook, which is therefore the model's. None under `autograd.grad`."""
        call = backward_calls.current()
        if call is None or not call.accumulates or call.is_compiled:
            return None
        call = call.outer or call
        return call.passes.get(self) or self._begin(call)

    def _begin(self, call: BackwardCall) -> BackwardPass:
        # With several devices, several of autograd's threads may come here at once.
        with patches.lock:
            if self not in call.passes:
                self._may_have_changed = False
                self.leave_the_shortcut()
                if self._asked:
                    self._notice_assignments()
                backward = self.pending.begin(call, self.listeners, self.witnesses)
                backward.is_hidden = self.witnesses.are_hidden or self._deepspeed.engine is not None
                for listener in (*self.onlookers, *self.listeners):
                    listener.backward_begins(backward)
                call.passes[self] = backward
        return call.passes[self]  # type: ignore[no-any-return]

    def _end(self, call: BackwardCall) -> None:
        backward: BackwardPass = call.passes.pop(self)
        if not (backward.listeners or self.witnesses.keys() >= backward.held):
            self.witnesses.cover(backward.held)
            # Other threads' passes have kept a sample's hooks on.
            backward.held.intersection_update(self.witnesses)
        backward.reached = backward.held.union(backward.reached)
        if backward.is_hidden:
            backward.held.clear()
        elif backward.listeners or self.witnesses.are_sharded:
            followed = self._followed if call.has_returned and not call.is_compiled else {}
            for slot in map(followed.__getitem__, followed.keys() - backward.reached):
                if (found := slot.get()) is not None and found.requires_grad and self._hooks.may_have_missed(found):
                    backward.held.add(slot.name)
            self.witnesses.cover(backward.held)
        if backward.is_hidden or backward.held or backward.reached:
            self.count += 1
            self.in_train_mode += getattr(self._selection.model(), "training", False)
            if not backward.is_counted and call.has_returned and not self._deepspeed.scales_the_loss:
                backward.terms = self._loss_of(call)
        with patches.lock:
            kept = self.pending.end(backward, call, self.witnesses.are_sharded)
        if self._asked:
            self._asked = self._marks(self._asked) if any(answer() is not None for answer in self._answers) else {}
        for onlooker in self.onlookers:
            onlooker.backward_ended(backward, kept, call)
        listeners, backward.listeners = backward.listeners, ()
        for listener in listeners:
            if listener in self.listeners:
                listener.backward_ended(backward, kept, call)

    def _loss_of(self, call: BackwardCall) -> list[Number] | None:
        terms = loss_terms(call, self._measure)
        if terms and type(terms[0]) is float and math.isfinite(terms[0]) != self._is_finite:
            self._is_finite = not self._is_finite
            if not self._is_finite and self.on_nonfinite is not None:
                self.on_nonfinite(call.roots)
        return terms

    # Gradients that the loop takes from `autograd.grad`.

    def _note_answers(self, call: BackwardCall) -> None:
        wanted = set(map(id, call.inputs))
        asked = [name for name, slot in self._followed.items() if id(slot.get()) in wanted]
        self.autograd_grad_calls += bool(asked) or call.thread == self.thread
        # With `create_graph` they go into a penalty, whose backward brings the true gradient.
        if asked and not call.creates_graph:
            self.leave_the_shortcut()
            self._asked = self._marks(asked) | self._asked
            self._answers = [weakref.ref(answer) for answer in call.results if answer is not None]

    def _marks(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: mark_of(self._selection.all_parameters.get(name)) for name in names}

    def _notice_assignments(self) -> bool:
        """Whether any has changed by other means than a backward. Clipping would change the others too."""
        # The pass that is beginning may have filled the gradients of parameters that have no hook.
        marks = self._marks(self._asked.keys() & self._followed.keys())
        changed = {name for name, mark in marks.items() if mark and mark != self._asked[name]}
        if is_assigned := bool(changed) and not self.pending.has_changed(but=self._asked):
            self.pending.add_unknown(changed, "assigned")
        return is_assigned

    def note_unseen(self) -> None:
        """Some passes may have gone past hooklog."""
        self.leave_the_shortcut()
        # A loop that updates by hand may have cleared its gradients already.
        names = {name for name, slot in self._followed.items() if mark_of(slot) or self.pending.holds(name)}
        self.pending.add_unknown(names, "unseen")

    # Updates.

    def update_begins(self, names: Collection[str]) -> tuple[set[str], bool]:
        """The optimizer's parameters whose gradient is gone, and whether any was assigned by hand."""
        if self.pending.under_way or (self.lone and self.lone.call):
            backward_calls.end_abandoned_calls()
        self.thread = threading.get_ident()
        self.leave_the_shortcut()
        is_assigned = bool(self._asked) and self._notice_assignments()
        if self._asked:
            self._asked = {name: mark for name, mark in self._asked.items() if name not in names}
        return self.pending.drop_missing(names), is_assigned

    def note_scale(self, scaler: Any, names: Collection[str] | None) -> None:
        self.leave_the_shortcut()
        self.pending.note_scale(scaler, names)

    def use(self, names: Collection[str] | None, scaler: Any) -> Used:
        """An update has used these parameters' gradients, or with None all."""
        self.leave_the_shortcut()
        if names is not None and self.witnesses.keys().isdisjoint(names):
            self.witnesses.cover(names)
            # No witness can speak for this optimizer yet.
            names = names if self.listeners else None
        return self.pending.use(names, scaler)
