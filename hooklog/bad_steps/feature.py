"""Join the parts of `keep_bad_steps` and `stop_on_bad_step` to a watcher's steps.

`forwards` copies each batch, `attempts` pairs it with the update that uses it, `judge` or `stopper` looks at that
update's loss, and `keeper` writes the file and the finding.
"""

import math
from collections import deque
from functools import partial
from typing import Any

from hooklog.bad_steps.attempts import Attempt, Passes
from hooklog.bad_steps.forwards import MAX_STEP_BYTES, Forwards
from hooklog.bad_steps.judge import Judge
from hooklog.bad_steps.keeper import Keeper
from hooklog.bad_steps.stopper import Stopper
from hooklog.config import Thresholds
from hooklog.core.capture.backward_calls import BackwardCall
from hooklog.core.capture.fate import BackwardPass
from hooklog.core.model import topology
from hooklog.core.reduce import layouts
from hooklog.core.steps import updates
from hooklog.core.steps.numbering import StepEnd
from hooklog.core.steps.observer import Observer
from hooklog.core.steps.updates import Update
from hooklog.features import SessionParts
from hooklog.findings import loss_spike
from hooklog.findings.trace import LOSS
from hooklog.stats.readings import Number
from hooklog.stats.records import Snapshot

# The steps whose loss a device has yet to tell keep their batches, within these bounds.
MAX_HELD_STEPS, MAX_HELD_BYTES = 8, 2 * MAX_STEP_BYTES
_WITNESSED_VALUES = 1024
_BY_HAND = (
    "no optimizer makes this loop's updates, so stop_on_bad_step has none to stop. Bad steps are still kept. Update "
    "through a torch optimizer to stop them."
)


def begin(parts: SessionParts) -> Observer:
    return BadSteps(parts)


class BadSteps(Observer):
    """Hears of one model's forward passes, backward passes and updates."""

    def __init__(self, parts: SessionParts) -> None:
        self._parts, self._run, self._backwards = parts, parts.guard.run, parts.recorder.backwards
        self._measure, self._transfer = parts.recorder.readings
        limits = parts.config.thresholds or Thresholds()
        minds_spikes = not limits.mutes(loss_spike.KIND, LOSS, parts.config.tag_prefix)
        self._keeper = Keeper(parts.outbox, parts.guard.problems)
        self._new_judge = partial(Judge, limits.loss_spike if minds_spikes else None, self._keeper.keep)
        self._judge, self._passes = self._new_judge(), Passes(self._measure)
        self._stopper = Stopper(parts, self._keeper) if parts.config.stop_on_bad_step else None
        self._forwards = Forwards(parts.selection, parts.guard, self._forward_begins, self._passes.add)
        self._updates = _Updates(self)
        self._unjudged: deque[Attempt] = deque()
        self._has_updated = False

    def start(self) -> None:
        self._forwards.follow(True)
        self._backwards.onlookers += (self,)
        updates.listen(self._updates)

    def stop(self, is_tidy: bool) -> None:
        updates.stop_listening(self._updates, is_tidy)
        self._backwards.onlookers = tuple(one for one in self._backwards.onlookers if one is not self)
        self._forwards.follow(False)
        if is_tidy:
            self._passes.clear()
            self._unjudged.clear()
            self._judge, self._stopper = self._new_judge(), None

    def restart(self) -> None:
        self._unjudged.clear()
        self._judge = self._new_judge()

    # Forward and backward passes.

    def _forward_begins(self) -> None:
        if self._stopper is not None:
            self._stopper.forward_begins()

    def backward_begins(self, backward: BackwardPass) -> None:
        self._passes.begin(backward)
        if self._stopper is not None:
            self._stopper.backward_begins()

    def backward_ended(self, backward: BackwardPass, kept: BackwardPass, call: BackwardCall) -> None:
        self._passes.end(backward, kept, call, self._forwards.close_batch())

    # Updates.

    def update_begins(self, update: Update) -> None:
        # A Trainer's learning-rate finder makes the loss explode on purpose, between the steps.
        if self._backwards.is_between_steps or not self._run("following an optimizer", self._trains_model, update):
            return
        if self._stopper is not None and self._stopper.is_on:
            self._stopper.meet_the_ranks()
        if update.scaler is not None:
            return self._before(update)
        # An optimizer that calls its closure again, as LBFGS does, has changed the weights by then.
        waiting = [update]
        update.readers += (lambda _: self._before(waiting.pop()) if waiting else None,)

    def _trains_model(self, update: Update) -> bool:
        return self._parts.clock.note_stepping(update.optimizer).trains_model

    def _before(self, update: Update) -> None:
        """The gradients are final, and nothing has been changed."""
        if (attempt := self._run("following an optimizer", self._attempt_of, update)) is None:
            return
        stopper = self._stopper
        if stopper is not None and stopper.is_on and (error := stopper.verdict(update, attempt, self._judge)):
            updates.refuse(update)
            raise error
        self._run("judging a step", self._add, attempt)

    def _attempt_of(self, update: Update) -> Attempt:
        clock, self._has_updated = self._parts.clock, True
        known = clock.note_stepping(update.optimizer)
        clock.names_held(update.optimizer, known)
        if update.scaler is not None:
            self._backwards.pending.note_scale(update.scaler, known.names)
        after_clock = (
            self._parts.steps.ends is StepEnd.OPTIMIZER and known.after_clock and not clock.is_clock(update.optimizer)
        )
        numbers = self._parts.stepper.numbers
        step = numbers.current() - bool(after_clock and numbers.counter is None)
        attempt = Attempt(step, known.names, update.scaler is not None)
        self._passes.fill(attempt, self._backwards.witnesses)
        if not (attempt.has_landed and math.isfinite(attempt.loss or 0.0)):
            attempt.weight = self._some_weights()
        attempt.was_too_large = self._forwards.has_left_out
        return attempt

    def _some_weights(self) -> Number:
        """Those of an early layer, which a NaN anywhere reaches within a step."""
        for parameter in (slot.get() for slot in self._backwards.witnesses.values()):
            has_values = parameter is not None and parameter.is_floating_point() and layouts.has_values(parameter)
            if parameter is not None and has_values and layouts.can_be_sliced(own := topology.local(parameter)[0]):
                return self._measure.number(own.flatten()[:_WITNESSED_VALUES].float().sum())
        return 0.0

    def _add(self, attempt: Attempt) -> None:
        if attempt.passes:
            self._unjudged.append(attempt)
            if not attempt.has_landed:
                self._transfer.send()
        self._catch_up()

    def _catch_up(self, wait: bool = False) -> None:
        if self._unjudged and not self._unjudged[0].has_landed:
            self._transfer.land(wait)
        # A reading that is neither here nor on its way has failed, and must not hold up the rest.
        while self._unjudged and (self._unjudged[0].has_landed or not self._transfer.in_flight):
            self._judge.add(self._unjudged.popleft(), topology.is_distributed())
        held = [attempt for attempt in self._unjudged if not attempt.was_dropped]
        while len(held) > MAX_HELD_STEPS or (held and sum(one.nbytes for one in held) > MAX_HELD_BYTES):
            held.pop(0).drop_batches()
        self._keeper.hand_over(wait)

    def step_ended(self, step: int) -> None:
        if self._parts.steps.ends is StepEnd.USER and not self._has_updated:
            self._run("judging a step", self._add_an_update_by_hand, step)
        self._has_updated = False
        self._passes.forget_counted()
        self._forwards.step_ended()
        if self._stopper is not None:
            self._stopper.step_ended()

    def _add_an_update_by_hand(self, step: int) -> None:
        attempt = Attempt(step, frozenset(), has_scaler=False, was_too_large=self._forwards.has_left_out)
        self._passes.fill_after(attempt)
        if attempt.passes and self._stopper is not None:
            self._parts.guard.problems.warn(_BY_HAND, _BY_HAND)
        self._add(attempt)

    def complete(self, snapshot: Snapshot) -> None:
        """The rules are about to judge an open leap by what has followed it, and the batch should be there first."""
        if not (snapshot.is_flight or snapshot.facts.is_interim):
            self._run("keeping a bad step", self._settle, False)

    def flush(self, is_last: bool) -> None:
        self._run("keeping a bad step", self._settle, True)

    def _settle(self, wait: bool) -> None:
        self._catch_up(wait)
        self._judge.settle()
        self._keeper.hand_over(wait)


class _Updates:
    """`updates` and `Observer` both have an `update_ended`, with other arguments."""

    def __init__(self, feature: BadSteps) -> None:
        self.update_begins = feature.update_begins

    def scaler_unscales(self, scaler: Any, optimizer: Any, /) -> None:
        pass

    def update_ended(self, update: Update) -> None:
        pass
