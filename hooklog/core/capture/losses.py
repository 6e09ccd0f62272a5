"""Keep what each backward starts from, at every step, until an update uses its gradients or the loop clears them.

With no hook on anything, only `.grad` can tell whether a backward reached the model and what became of it. Looking
at every parameter would cost too much, so a few stand for all: the witnesses. While each update has just one
backward, not even they are looked at between samples.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from operator import ne
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture.backward_calls import Ending
from hooklog.core.guard import Guard
from hooklog.core.model import topology
from hooklog.core.model.deepspeed import DeepSpeed
from hooklog.core.model.selection import Selection, Slot
from hooklog.core.reduce import layouts
from hooklog.core.reduce.measure import Measure
from hooklog.stats.readings import Number
from hooklog.stats.records import Loss

_WITNESSES, _MOST_WITNESSES = 5, 16
_KEPT_APART, _MOST_PENDING = 256, 4096
_ALL = -1

_BITS = [1 << at for at in range(_MOST_WITNESSES)]

_Mark = tuple[int, int] | None
"""A gradient's identity and version."""


class Losses:
    def __init__(self, selection: Selection, deepspeed: DeepSpeed, measure: Measure, guard: Guard) -> None:
        self._selection, self._deepspeed, self._measure, self._run = selection, deepspeed, measure, guard.run
        self._witnesses: list[Slot] = []
        self._held: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        """The witnesses that each optimizer holds."""
        self._version, self._is_opaque = 0, False
        self._has_chosen_again = False
        """Since the last sample."""
        self._pending: list[Loss] = []
        self._left: list[_Mark] = []
        self._carried = 0
        """The witnesses whose gradient an update has used, and nothing has set to None since."""
        self.is_sampling = False
        self._is_simple = self._zeroes_in_place = False
        self._begun = 0
        """Backwards since the last update, whoever they were for."""
        self.backwards = 0
        """Those that reached the model."""
        self.thrown_away = 0
        """Those in train mode whose gradients were cleared before any update."""
        self.in_train_mode = 0

    def _choose_witnesses(self) -> None:
        """The smallest trainable parameter of each stretch of the model."""
        live = [(slot, found) for slot in self._selection.all_parameters if (found := slot.get()) is not None]
        trained = [(slot, found) for slot, found in live if found.requires_grad or found.grad is not None] or live
        sized = [(slot, found.numel() if layouts.has_values(found) else 0) for slot, found in trained]
        count = min(_WITNESSES, len(sized))
        stretches = (sized[len(sized) * at // count : len(sized) * (at + 1) // count] for at in range(count))
        chosen = [min(stretch, key=lambda entry: entry[1])[0] for stretch in stretches]
        if [slot.name for slot in chosen] != [slot.name for slot in self._witnesses[: len(chosen)]]:
            self._witnesses, self._carried, self._left = chosen, 0, []
            for pending in self._pending:
                pending.reached = _ALL
        self._witnesses[: len(chosen)] = chosen
        self._held.clear()
        self._version = self._selection.version
        # FSDP and DeepSpeed keep gradients where their fate cannot be seen, so there every backward counts.
        self._is_opaque = any(topology.is_dtensor(found) or internals.hidden_by(found) for _, found in trained[-2:])
        self._is_opaque |= topology.uses_fsdp2(self._selection.modules())

    def _marks(self) -> list[_Mark]:
        try:
            return internals.gradient_marks(self._witnesses)
        except (KeyError, AttributeError, RuntimeError):
            # A witness has been removed, or its gradient was made in inference mode.
            gradients = (getattr(slot.get(), "grad", None) for slot in self._witnesses)
            return [None if grad is None else (id(grad), internals.version_of(grad)) for grad in gradients]

    def backward_begins(self, roots: Sequence[Any], gradients: Sequence[Any], accumulates: bool) -> Ending:
        is_outermost = accumulates and internals.backward_id() == -1
        return self._run("keeping the loss", self._begin, roots, gradients) if is_outermost else None

    def _begin(self, roots: Sequence[Any], gradients: Sequence[Any]) -> Ending:
        terms = [self._term(roots[0], gradients[0])] if len(roots) == 1 else [*map(self._term, roots, gradients)]
        loss = Loss(None if None in terms else terms)  # type: ignore[arg-type]
        self._begun += 1
        if self._is_simple and not (self._pending or self.is_sampling):
            self._pending.append(loss)
            self._count()
            return None
        if self._version != self._selection.version:
            self._choose_witnesses()
        marks = self._marks()
        if self._pending and not self._is_opaque and (self._is_simple or marks != self._left):
            self._forget_cleared(marks)
        self._is_simple = False
        self._carried &= sum(compress(_BITS, marks))
        if self._begun == 1:
            self._zeroes_in_place = any(marks)
        if len(self._pending) >= _MOST_PENDING:
            self._pending, loss.terms = [], None
        self._pending.append(loss)
        return partial(self._run, "keeping the loss", self._end, loss, marks)

    def _term(self, root: Any, gradient: Any) -> Number | None:
        """A pipeline stage starts from a whole tensor, and never sees the loss."""
        if type(root) is type(gradient) is Tensor and root.is_cpu and not root.ndim:
            return float(root.tolist().real * gradient.tolist().real)  # type: ignore[attr-defined]
        if not isinstance(root, Tensor) or root.numel() != 1 or not root.is_floating_point():
            return None
        if type(root) is not Tensor:
            if topology.is_dtensor(root):
                if any(placement.is_partial() for placement in root.placements):  # type: ignore[attr-defined]
                    return None
                root, gradient = topology.local(root)[0], topology.local(gradient)[0]
            elif internals.is_fake(root):
                return None
        return None if root.is_meta else self._measure.number(root, times=gradient)

    def _end(self, pending: Loss, before: list[_Mark]) -> None:
        self._left = after = self._marks()
        if pending in self._pending and not (self._is_opaque or self._deepspeed.engine is not None):
            pending.reached = sum(compress(_BITS, map(ne, before, after)))
            if not pending.reached:
                self._pending.remove(pending)
                return
        self._count()
        if len(self._pending) > _KEPT_APART:
            self._add_up(*self._pending[-2:])

    def _add_up(self, earlier: Loss, later: Loss) -> None:
        """Where both are on the host and will share one fate, so that long accumulation takes no more memory."""
        terms: list[Any] = earlier.terms + later.terms if earlier.terms and later.terms else [None]
        is_on_host = all(type(term) is float for term in terms)
        if is_on_host and earlier.reached == later.reached and earlier.scale is later.scale:
            earlier.terms = [sum(terms)]
            self._pending.pop()

    def _count(self) -> None:
        self.backwards += 1
        self.in_train_mode += getattr(self._selection.model(), "training", False)

    def _forget_cleared(self, marks: list[_Mark]) -> None:
        cleared = unsure = 0
        if self._is_simple:
            # Nobody saw what the last backward left.
            self._pending[0].reached = sum(compress(_BITS, marks))
            self._left = [None] * len(marks)
        for at, (slot, old, new) in enumerate(zip(self._witnesses, self._left, marks)):
            if old != new and any(pending.reached >> at & 1 for pending in self._pending):
                gradient = None if new is None else slot.get().grad  # type: ignore[union-attr]
                if gradient is not None and not (gradient.is_cpu and layouts.can_be_sliced(gradient)):
                    # Zeroed or only rescaled: a device could tell only after a sync.
                    unsure |= (self._zeroes_in_place or not self._is_simple) << at
                elif gradient is None or not gradient.any():
                    cleared |= 1 << at
        for pending in self._pending:
            pending.reached &= ~cleared
            if pending.reached and not pending.reached & ~unsure:
                pending.terms = None
        kept = [pending for pending in self._pending if pending.reached]
        if getattr(self._selection.model(), "training", False):
            self.thrown_away += len(self._pending) - len(kept)
        self._pending = kept

    def unscale(self, scaler: Any) -> None:
        """All backwards since the last update share the scaler's present scale."""
        if waiting := [pending for pending in self._pending if pending.scale is None]:
            scale = internals.loss_scale(scaler)
            number = None if scale is None else self._measure.number(scale)
            for pending in waiting:
                pending.scale, pending.terms = number, None if number is None else pending.terms

    def used_by(self, optimizer: Any, scaler: Any) -> list[Loss]:
        """The losses whose gradients this update used."""
        if not self._pending and not self._has_chosen_again:
            self._choose_witnesses()  # the loop may have frozen them all
        self._has_chosen_again = not self.is_sampling and (self._has_chosen_again or not self._pending)
        self._is_simple, self._begun = self._begun == len(self._pending) == 1, 0
        if scaler is not None:
            self.unscale(scaler)
        held = self._held.get(optimizer)
        if held is None:
            held = self._held[optimizer] = self._witnesses_of(optimizer)
        self._carried |= held
        used = self.take(held or _ALL)
        self._is_simple &= bool(used) and self.backwards > 1  # the first shows nothing of how the loop clears
        return used

    def take(self, among: int = _ALL) -> list[Loss]:
        used, self._pending = self._pending, []
        if len(used) != 1 or not used[0].reached & among:
            self._pending = [pending for pending in used if not pending.reached & among]
            used = [pending for pending in used if pending.reached & among]
        return [Loss(None)] if used and self._deepspeed.scales_the_loss else used

    def _witnesses_of(self, optimizer: Any) -> int:
        own = internals.parameter_ids(optimizer)
        held = sum(1 << at for at, slot in enumerate(self._witnesses) if id(slot.get()) in own)
        if not held and len(self._witnesses) < _MOST_WITNESSES:
            slots = (slot for slot in reversed(self._selection.all_parameters) if id(slot.get()) in own)
            if (slot := next(slots, None)) is not None:
                self._witnesses.append(slot)
                del self._left[len(self._witnesses) - 1 :]
                held = 1 << len(self._witnesses) - 1
        return held

    def carried_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Gradients that an update has used already. They may have been zeroed in place since."""
        for at, slot in enumerate(() if self._is_opaque else self._witnesses):
            if self._carried >> at & 1 and (found := slot.get()) is not None and found.grad is not None:
                yield slot.name, found.grad
