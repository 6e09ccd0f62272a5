"""One sampled step, capture or flight record, from its first hook to its `Snapshot`."""

import time
from collections.abc import Callable
from typing import Any

from hooklog.core import internals
from hooklog.core.backward import Backward, Backwards
from hooklog.core.layer_log import LayerLog
from hooklog.core.meters import FlightMeter, FullMeter
from hooklog.core.parameters import ParameterLog
from hooklog.core.passes import Passes
from hooklog.core.tools import Tools
from hooklog.core.updates import Update
from hooklog.figures.readings import Data, Later, Ledger, host
from hooklog.figures.records import Facts, Segment, Snapshot


class Sample:
    def __init__(
        self,
        tools: Tools,
        always_training: Callable[[], bool],
        on_progress: Callable[[], None],
        is_flight: bool = False,
        updated_by_hand: bool = False,
    ) -> None:
        """`on_progress` is called as each pass begins and each backward ends."""
        self._tools, self._on_progress, self._is_flight = tools, on_progress, is_flight
        self.backwards = Backwards(tools, self._backward_ended)
        meter = FlightMeter() if is_flight else FullMeter(tools.config)
        self.layers = LayerLog(tools, meter, self.backwards, Passes(always_training, self._pass_begins))
        self.parameters = None if is_flight else ParameterLog(tools, self.layers.kept.ledger, updated_by_hand)
        self.backward_count = 0
        self.updated = False
        self.overflowed = False
        """Known without a sync. A fused optimizer on a device tells only once the copy lands."""
        self.failures_before = tools.problems.failures
        self._saw_autograd_grad = False
        self._gradients = Ledger()
        self._segments: list[Segment] = []
        self._found_inf: list[Data] = []
        self._began = time.time()
        self.backwards.attach()

    @property
    def is_empty(self) -> bool:
        return not (self.layers.kept.outputs or self.backward_count or self.updated)

    def _pass_begins(self) -> None:
        self._tools.topology.look_for_wrappers()
        self._on_progress()

    def _backward_ended(self, backward: Backward) -> None:
        if not backward.accumulates:
            self._saw_autograd_grad = True
            return
        self.backward_count += 1
        self.layers.backward_ended(backward)
        if not self._tools.topology.deepspeed.scales_the_loss:
            self._gradients.absorb(backward.ledger)
        self.layers.keep_small(self._gradients)
        if self.parameters is not None:
            self.parameters.backward_ended(backward)
        self._on_progress()

    def update_begins(self, update: Update) -> None:
        if self.parameters is not None:
            # Gradients assigned from `autograd.grad`, or an optimizer that steps within the backward.
            by_hand = (self._saw_autograd_grad and not self.backward_count) or internals.backward_id() != -1
            self.parameters.update_begins(update.optimizer, by_hand)

    def update_ended(self, update: Update, settles_parameters: bool) -> None:
        """A loss scale changes only after an update, so all gradients since the last one share this one's."""
        if settles_parameters and self.parameters is not None:
            self.updated = True
            self.parameters.update_ended(update.optimizer, self._gradients, update.stepped)
        if update.scaler is not None and (settles_parameters or self._gradients.entries):
            flags = [self._tools.measure.copy(flag) for flag in internals.found_inf(update.scaler, update.optimizer)]
            self._found_inf += flags
            self.overflowed |= not update.stepped or any(
                not isinstance(flag, Later) and host(flag).any() for flag in flags
            )
        self._close_segment(update.scaler)

    def _close_segment(self, scaler: Any) -> None:
        gradients, self._gradients = self._gradients, Ledger()
        scale = None if scaler is None else internals.loss_scale(scaler)
        if not gradients.entries or (scaler is not None and scale is None):
            return
        if scale is None and self._segments and self._segments[-1].scale is None:
            self._segments[-1].ledger.absorb(gradients)
            self.layers.keep_small(self._segments[-1].ledger)
        else:
            self._segments.append(Segment(gradients, None if scale is None else self._tools.measure.copy(scale)))

    def finish(self, step: int, label: str, leftovers: list[str], scaler: Any, scale_is_unknown: bool) -> Snapshot:
        """`leftovers` are parameters that no optimizer has updated, whose last gradient counts all the same."""
        now = time.time()
        facts = Facts(step, now, now - self._began, label, self.layers.kept.outputs)
        if self.parameters is not None:
            facts.orphans = self.parameters.finish(leftovers, self._gradients)
            facts.parameters = self._tools.selection.described_parameters()
            facts.unreached = self.parameters.unreached() if self.backward_count else frozenset()
            facts.gradients_whole = self.parameters.whole
            facts.peers, facts.tensor_parallel = self._tools.topology.describe(self._tools.selection.modules())
        if scale_is_unknown and self._gradients.entries:
            self._tools.problems.warn(
                "capture scale",
                "a backward inside a capture may or may not have been scaled by this run's GradScaler, so its "
                "gradients are left out. Put scaler.step() inside the capture too.",
            )
        else:
            self._close_segment(scaler)
        ledger = self.layers.kept.ledger
        return Snapshot(facts, ledger, self._segments, self._found_inf, self.layers.spoiled, self._is_flight)

    def close(self) -> None:
        self.backwards.detach()
        self.layers.close()
        self.parameters, self._gradients, self._segments = None, Ledger(), []
