"""Pair each update with the backward passes that it is about to use: their losses, and their micro-batches."""

import copy
import math
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from hooklog.bad_steps.forwards import MAX_STEP_BYTES
from hooklog.bad_steps.micro_batch import MicroBatch
from hooklog.core.capture.backward_calls import BackwardCall
from hooklog.core.capture.fate import BackwardPass, loss_terms
from hooklog.core.reduce.measure import Measure
from hooklog.schema import metrics
from hooklog.stats import reduction
from hooklog.stats.readings import Number, host, is_on_host
from hooklog.stats.records import Loss, StepScalars

# Under a greater scale an ordinary loss overflows float32 as it is scaled.
_SAFE_SCALE = 2.0**64
_MOST_PASSES = 256


@dataclass(eq=False)
class Attempt:
    """One update, made or not."""

    step: int
    optimizer: frozenset[str]
    """The parameters that it trains, by which its losses are told from another optimizer's."""
    has_scaler: bool
    passes: list[tuple[Loss, list[MicroBatch]]] = field(default_factory=list)
    feeds_others: bool = False
    """Those passes have left gradients in parameters that are not this optimizer's."""
    weight: Number = 0.0
    """A sum of some weights before the update, which is NaN once training has died."""
    was_dropped: bool = False
    """Its batch had to give way before its loss was known."""
    was_too_large: bool = False

    @property
    def has_landed(self) -> bool:
        numbers = [number for loss, _ in self.passes for number in (*(loss.terms or ()), loss.scale)]
        norms = [norm for loss, _ in self.passes for check in loss.checks for norms in check for norm in norms]
        return all(is_on_host(one) for one in (self.weight, *numbers, *norms) if one is not None)

    @cached_property
    def loss(self) -> float | None:
        """As `overview/loss` has it. None where it cannot be had truly. Ask only once it `has_landed`."""
        losses = [loss for loss, _ in self.passes]
        value = reduction.step_figures(StepScalars(losses=losses)).values.get(metrics.LOSS)
        return None if value is not None and math.isinf(value) and self.scale > _SAFE_SCALE else value

    @property
    def scale(self) -> float:
        return max((_number(loss.scale) for loss, _ in self.passes if loss.scale is not None), default=1.0)

    @property
    def has_dead_weights(self) -> bool:
        return not math.isfinite(_number(self.weight))

    @property
    def batches(self) -> list[MicroBatch]:
        """In the order of their forward passes."""
        found = {one for loss, batches in self.passes if reduction.counts(loss) for one in batches if one.calls}
        return sorted(found, key=lambda batch: batch.number)

    @property
    def nbytes(self) -> int:
        return sum(batch.nbytes for batch in {one for _, batches in self.passes for one in batches})

    def drop_batches(self) -> None:
        self.was_dropped |= any(batches for _, batches in self.passes)
        self.passes = [(loss, []) for loss, _ in self.passes]


def _number(number: Number) -> float:
    return number if isinstance(number, float) else float(host(number).item())


class Passes:
    """The backward passes whose gradients await an update, each with the micro-batches that it went through."""

    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self._batches: dict[BackwardPass, list[MicroBatch]] = {}
        self._reached: weakref.WeakKeyDictionary[BackwardCall, list[MicroBatch]] = weakref.WeakKeyDictionary()

    def begin(self, backward: BackwardPass) -> None:
        waiting = [one for one in self._batches if (one.held or one.call or one.is_hidden) and not one.is_counted]
        self._batches = {one: self._batches[one] for one in waiting[-_MOST_PASSES:]} | {backward: []}

    def add(self, call: BackwardCall, batch: MicroBatch) -> None:
        """It may come before the core has seen that this call reaches the model."""
        reached = self._reached.setdefault(call, [])
        reached += [] if batch in reached else [batch]

    def end(self, backward: BackwardPass, kept: BackwardPass, call: BackwardCall, latest: MicroBatch | None) -> None:
        """`latest` stands in where no hook has fired, as under compiled autograd."""
        held = {one for batches in self._batches.values() for one in batches}
        room = MAX_STEP_BYTES - sum(one.nbytes for one in held)
        for batch in self._reached.pop(call, None) or filter(None, [latest]):
            batch.is_reached, room = True, room - batch.nbytes * (batch not in held)
            if room >= 0:
                self._batches.setdefault(backward, []).append(batch)
        if kept is not backward:
            self._batches.setdefault(kept, []).extend(self._batches.pop(backward, ()))

    def fill(self, attempt: Attempt, witnesses: Collection[str]) -> None:
        """With those that feed its optimizer. The core's own account of them is left alone."""
        for backward, batches in list(self._batches.items()):
            fed = backward.held if attempt.optimizer.isdisjoint(witnesses) else backward.held & attempt.optimizer
            if (fed or backward.is_hidden) and not backward.is_counted:
                twin = copy.copy(backward)
                if backward.call is not None:  # an optimizer that steps inside the backward
                    twin.terms, batches = loss_terms(backward.call, self._measure), self._reached.get(backward.call, [])
                attempt.passes.append((twin.count(fed), batches))
                attempt.feeds_others |= not backward.held <= attempt.optimizer

    def fill_after(self, attempt: Attempt) -> None:
        """With those that the core has just counted, for a step whose update the loop made by hand."""
        for backward in [one for one in self._batches if one.is_counted]:
            attempt.passes.append((Loss(backward.terms, backward.scale), self._batches.pop(backward)))

    def forget_counted(self) -> None:
        self._batches = {one: batches for one, batches in self._batches.items() if not one.is_counted}

    def clear(self) -> None:
        self._batches = {}
