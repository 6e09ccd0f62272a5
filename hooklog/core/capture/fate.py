"""The backward passes whose gradients are waiting for an update, and what becomes of each."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture.backward_calls import BackwardCall
from hooklog.core.model import topology
from hooklog.core.model.selection import Selection, Slot
from hooklog.core.reduce import layouts
from hooklog.core.reduce.measure import Measure
from hooklog.stats.accumulators import is_zero
from hooklog.stats.readings import Norm, Number, is_on_host
from hooklog.stats.records import Loss

# Past this many passes with fates of their own, the oldest become one whose figures are unknown.
_MOST_PASSES = 256
_MOST_TERMS = 4096

Mark = tuple[int, int, int]
"""A parameter's id, its gradient's, and that gradient's version. Any change but one through `.data` changes it."""


class BackwardPass:
    """One model's part in one call of `backward`, or in several calls that share one fate."""

    terms: list[Number] | None = None
    """The scalars that the pass started from, which are the loss. None where that cannot be had truly."""
    scale: Number | None = None
    scaler: Any = None
    reached: Collection[str] = frozenset()
    """The parameters whose hooks the pass ran."""
    rewritten: Sequence[tuple[str, list[Norm]]] = ()
    """The pass's gradients that were changed in place before the next pass, with norms still on a device."""
    fault = ""
    """Why the pass's figures do not cover all its gradients: "raised", "assigned", "unseen" or "many"."""
    is_counted = is_hidden = False
    calls = 1
    _earlier: Loss | None = None

    def __init__(self, call: BackwardCall | None, listeners: Sequence[Any], step: int) -> None:
        self.call, self.listeners, self.step = call, listeners, step
        self.held: set[str] = set()
        """The parameters whose `.grad` still holds this pass's gradient."""

    def count(self, fed: Collection[str]) -> Loss:
        """The pass's loss, for the first update that uses it. `fed` are the parameters through which this one does."""
        checks = [[norm for name, norm in self.rewritten if name == one] for one in fed] if self.rewritten else ()
        loss = Loss(self.terms, self.scale, checks, self._earlier)
        if checks and all(checks):
            self._earlier = loss  # only the device knows yet whether this update has used it
        else:
            self.is_counted = self.fault != "unseen"  # which may stand for several passes
        return loss


Used = list[tuple[BackwardPass, set[str]]]
"""The passes that an update used, each with the parameters through which it did."""


class PendingPasses:
    """One model's backward passes that await an update, oldest first. Parameters go by their slots' names."""

    def __init__(self, selection: Selection, measure: Measure) -> None:
        self._selection, self._measure = selection, measure
        self._passes: list[BackwardPass] = []
        self._left: dict[str, Mark] = {}
        """How the last pass left each gradient that one holds."""
        self.carried: set[str] = set()
        """The witnesses whose gradient an update has used, and nothing has set to None since."""
        self.under_way = self._step = 0
        self.thrown_away = 0
        """Passes in train mode whose gradients were cleared before any update."""

    def begin(self, call: BackwardCall, listeners: Sequence[Any], witnesses: dict[str, Slot]) -> BackwardPass:
        # Another thread's pass through the same model is changing the gradients as it goes.
        if self._left and not self.under_way:
            self._drop_cleared()
        if self.carried:
            self.carried = {name for name in self.carried if name in witnesses and mark_of(witnesses[name])}
        if len(self._passes) >= _MOST_PASSES:
            oldest, second = self._passes.pop(0), self._passes[0]
            second.held |= oldest.held
            second.terms, second.fault, second.rewritten = None, "many", ()
        self._passes.append(backward := BackwardPass(call, listeners, self._step))
        self.under_way += 1
        return backward

    def end(self, backward: BackwardPass, call: BackwardCall, is_sharded: bool) -> BackwardPass:
        """Gives the pass that stands for this one from now on: itself, or an earlier one with the same fate."""
        self.under_way = max(0, self.under_way - 1)
        backward.call, slots = None, self._selection.all_parameters
        if call.is_abandoned:
            left, left_any = {name: _changed(slots.get(name)) for name in backward.held}, False
        else:
            left = {
                name: (id(parameter), id(gradient), internals.version_of(gradient))
                for name, parameter in self._look_up(backward.held).items()
                if (gradient := parameter.grad) is not None
            }
            left_any = bool(left)
        for name in backward.held.difference(left):
            self._left.pop(name, None)
        self._left.update(left)
        if not call.has_returned:
            backward.fault = "raised"
        elif not (left_any or is_sharded or backward.is_hidden):
            backward.terms = None  # hooks used the gradients up, as under LOMO
        if len(self._passes) > 1 and self._passes[-1] is backward and _share_a_fate(self._passes[-2], backward):
            self._passes.pop()
            kept = self._passes[-1]
            kept.terms, kept.calls = _joined(kept.terms, backward.terms), kept.calls + 1
            return kept
        if not (backward.held or backward.is_hidden) and backward in self._passes:
            self._passes.remove(backward)
        return backward

    def _look_up(self, names: Collection[str]) -> dict[str, Tensor]:
        slots = self._selection.all_parameters
        return internals.parameters_in({name: slots[name] for name in names if name in slots})

    def add_ended(self, terms: list[Number] | None, left: dict[str, Any]) -> BackwardPass:
        self._passes.append(ended := BackwardPass(None, (), self._step))
        ended.terms, ended.held = terms, set(left)
        self._left.update(left)
        return ended

    @property
    def is_empty(self) -> bool:
        return not self._passes

    def holds(self, name: str) -> bool:
        return name in self._left

    def add_unknown(self, names: set[str], fault: str) -> None:
        """These parameters have gradients from something other than a pass that was seen."""
        self._passes.append(unknown := BackwardPass(None, (), self._step))
        unknown.held, unknown.fault = names, fault
        self._left.update({name: _changed(self._selection.all_parameters[name]) for name in names})

    def has_changed(self, but: Collection[str]) -> bool:
        slots = self._selection.all_parameters
        return any(mark_of(slots.get(name)) not in (left, None) for name, left in self._left.items() if name not in but)

    def _drop_cleared(self) -> None:
        """A gradient that has changed in place was zeroed, or only clipped. Its norm tells, but a device's not yet."""
        slots, cleared, changed = self._selection.all_parameters, set(), {}
        for name, left in self._left.items():
            parameter = slots[name].get() if name in slots else None
            # FSDP swaps a gathered copy in and out.
            if id(parameter) != left[0] or parameter is None:
                continue
            if (gradient := parameter.grad) is None:
                cleared.add(name)
            elif (id(gradient), internals.version_of(gradient)) != left[1:] and (own := _local(gradient)) is not None:
                changed[name], self._left[name] = own, (left[0], id(gradient), internals.version_of(gradient))
        unsure = []
        for name, norm in zip(changed, self._measure.norms(changed.values())):
            if not all(map(is_on_host, norm)):
                unsure.append((name, norm))
            elif is_zero(norm):
                cleared.add(name)
        for backward in self._passes if unsure else ():
            backward.rewritten = [*backward.rewritten, *(check for check in unsure if check[0] in backward.held)]
        if cleared:
            self._drop(cleared)

    def drop_missing(self, names: Collection[str]) -> set[str]:
        """Forget the gradients that are None as an update begins. A change in place counts as clipping there."""
        cleared = {
            name
            for name, parameter in self._look_up(self._left).items()
            if parameter.grad is None and name in names and id(parameter) == self._left[name][0]
        }
        if cleared:
            self._drop(cleared)
        return cleared

    def _drop(self, cleared: set[str]) -> None:
        self._left = {name: left for name, left in self._left.items() if name not in cleared}
        for backward in self._passes:
            backward.held -= cleared
        gone = [one for one in self._passes if not (one.held or one.call or one.is_hidden)]
        if getattr(self._selection.model(), "training", False):
            self.thrown_away += sum(one.calls for one in gone if not (one.is_counted or one.fault))
        self._passes = [one for one in self._passes if one not in gone]

    def forget(self) -> None:
        """Ctrl-C may have left any pending pass half updated."""
        self._passes, self._left, self.under_way = [], {}, 0

    def keep_only(self, witnesses: Collection[str]) -> None:
        """No sample listens any more, so a pass matters only until its loss has been counted."""
        self._passes = [backward for backward in self._passes if backward.call or not backward.is_counted]
        for backward in self._passes:
            backward.held.intersection_update(witnesses)
        held = set().union(*(backward.held for backward in self._passes))
        self._left = {name: left for name, left in self._left.items() if name in held}

    def note_scale(self, scaler: Any, names: Collection[str] | None) -> None:
        """A scale changes only after an update, so these parameters' passes were made under the present one."""
        scale: Number | None = None
        for backward in self._passes:
            is_concerned = names is None or backward.is_hidden or not backward.held.isdisjoint(names)
            if is_concerned and (backward.scaler is None or (names and backward.scaler is not scaler)):
                scale = scale_of(scaler, self._measure) if scale is None else scale
                backward.scale, backward.scaler = scale, scaler

    def use(self, names: Collection[str] | None, scaler: Any) -> Used:
        if scaler is not None:
            self.note_scale(scaler, names)
        used, kept = [], []
        for backward in self._passes:
            fed = {*backward.held} if names is None else backward.held.intersection(names)
            if fed or backward.is_hidden:
                used.append((backward, fed))
                backward.held -= fed
                if backward.call is not None:  # an optimizer that steps inside the backward
                    backward.reached = fed.union(backward.reached)
                    backward.terms = loss_terms(backward.call, self._measure)
                for name in fed:
                    self._left.pop(name, None)
                self.carried |= fed
            if backward.held or backward.call is not None:
                kept.append(backward)
        self._passes = kept
        return used

    def step_ended(self) -> None:
        """A pass that has been counted can still feed an optimizer that steps after the clock, but none later."""
        self._step += 1
        if self._passes:
            self._passes = [one for one in self._passes if not one.is_counted or one.step >= self._step - 1]


def mark_of(slot: Slot | None) -> Mark | None:
    parameter = None if slot is None else slot.get()
    if parameter is None or (gradient := parameter.grad) is None:
        return None
    return id(parameter), id(gradient), internals.version_of(gradient)


def _changed(slot: Slot | None) -> Mark:
    """A mark that no gradient has."""
    return id(slot and slot.get()), 0, 0


def scale_of(scaler: Any, measure: Measure) -> Number:
    """The loss scale, or 0 where it cannot be had. Gradients under a scale of 0 are left out."""
    scale = internals.loss_scale(scaler)
    return 0.0 if scale is None else measure.number(scale)


def _local(gradient: Tensor) -> Tensor | None:
    try:
        return topology.local(gradient)[0]
    except topology.PartialTensorError:
        return None


def _share_a_fate(earlier: BackwardPass, later: BackwardPass) -> bool:
    is_open = not (earlier.is_counted or later.is_counted or earlier.call or earlier.rewritten or earlier.scaler)
    return is_open and not (earlier.fault or later.fault) and earlier.held == later.held


def _joined(earlier: list[Number] | None, later: list[Number] | None) -> list[Number] | None:
    if earlier is None or later is None or len(earlier) >= _MOST_TERMS:
        return None
    terms: list[Any] = earlier + later
    return [sum(terms)] if type(terms[0]) is float and all(type(term) is float for term in terms) else terms


def loss_terms(call: BackwardCall, measure: Measure) -> list[Number] | None:
    """None where a root is a whole tensor, as in a pipeline stage, which never sees the loss."""
    terms: list[Number] = []
    for root, gradient in zip(call.roots, call.gradients):
        if type(root) is type(gradient) is Tensor and root.is_cpu and not root.ndim:
            terms.append(float(root.tolist().real * gradient.tolist().real))  # type: ignore[attr-defined]
        elif isinstance(root, Tensor) and root.numel() == 1 and root.is_floating_point() and layouts.has_values(root):
            try:
                terms.append(measure.number(topology.local(root)[0], times=topology.local(gradient)[0]))
            except topology.PartialTensorError:
                return None
        else:
            return None
    return terms or None
