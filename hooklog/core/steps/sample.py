"""One sampled step, capture or flight record, from its first hook to its `Snapshot`."""

import enum
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from hooklog.core import internals
from hooklog.core.capture.backward import Backward, Backwards
from hooklog.core.capture.contributions import Contributions
from hooklog.core.capture.layer_log import LayerLog
from hooklog.core.capture.parameter_log import ParameterLog
from hooklog.core.capture.passes import Passes
from hooklog.core.probes.meters import FlightMeter, FullMeter
from hooklog.core.steps.clock import Targets
from hooklog.core.steps.tools import Tools
from hooklog.core.steps.updates import Update
from hooklog.stats.readings import Data, Ledger, PendingCopy, host
from hooklog.stats.records import Facts, Segment, Snapshot


class Purpose(enum.Enum):
    STEP = enum.auto()
    STEP_BY_HAND = enum.auto()
    """The user ends it, and may update the parameters with no optimizer."""
    CAPTURE = enum.auto()
    FLIGHT = enum.auto()


class Sample:
    def __init__(
        self, tools: Tools, purpose: Purpose, always_training: Callable[[], bool], on_progress: Callable[[], None]
    ) -> None:
        """`on_progress` is called as each pass begins and each backward ends."""
        self._tools, self._on_progress = tools, on_progress
        self._is_flight = is_flight = purpose is Purpose.FLIGHT
        self.backwards = Backwards(tools, self._backward_begins, self._backward_ended)
        meter = FlightMeter() if is_flight else FullMeter(tools.config)
        self.layers = LayerLog(tools, meter, self.backwards, Passes(always_training, self._pass_begins))
        self._contributions = Contributions(tools, follows_updates=purpose is not Purpose.CAPTURE)
        by_hand = purpose is Purpose.STEP_BY_HAND
        self.parameters = None if is_flight else ParameterLog(tools, self.layers.kept.ledger, by_hand)
        self.backward_count = 0
        self.updated_by: set[int] = set()
        """The ids of the optimizers whose update it took."""
        self.holds_parameters = False
        """One of them holds the model's own parameters, and not only copies."""
        self.overflowed = False
        """Known without a sync. A fused optimizer on a device tells only once the copy lands."""
        self.failures_before = tools.problems.failures
        self._unscaled_from: Data | None = None
        self._segments: list[Segment] = []
        self._found_inf: list[Data] = []
        self._began = time.time()
        self.backwards.attach()

    @property
    def is_empty(self) -> bool:
        return not (self.layers.kept.outputs or self.backward_count or self.updated_by)

    @property
    def has_layers(self) -> bool:
        return bool(self.layers.kept.outputs or self.layers.passes.frozen.outputs)

    @property
    def has_gradients(self) -> bool:
        return bool(self.backward_count) or self.backwards.saw_autograd_grad

    @property
    def progress(self) -> tuple[int, int]:
        return self.layers.passes.count, self.backward_count

    def _pass_begins(self) -> None:
        self._tools.topology.look_for_wrappers()
        self._on_progress()

    def _backward_begins(self) -> None:
        if self.backward_count:
            self._contributions.before_backward()
        elif not self._is_flight:
            # The forward itself may have made parameters.
            self._tools.selection.refresh()

    def _backward_ended(self, backward: Backward) -> None:
        self.backward_count += 1
        self._unscaled_from = None
        self.layers.backward_ended(backward, self._contributions.add(backward))
        if self.parameters is not None:
            self.parameters.backward_ended(backward)
        self._on_progress()

    def unscales(self, scaler: Any) -> None:
        """The loop may go on to step the optimizer itself, and the scaler is then not seen again."""
        if self.backward_count and self._unscaled_from is None:
            self._unscaled_from = self._scale_of(scaler)

    def update_begins(self, targets: Targets) -> None:
        cleared = self._contributions.find_cleared(targets.held)
        if self.parameters is not None:
            # Gradients assigned from `autograd.grad`, or an optimizer that steps within the backward.
            by_hand = (self.backwards.saw_autograd_grad and not self.backward_count) or internals.backward_id() != -1
            self.parameters.update_begins(targets, cleared, by_hand)

    def update_ended(self, update: Update, targets: Targets, is_own: bool) -> None:
        """An update that is not its own belongs to the step before, or to another model under the same scaler."""
        gradients = Ledger()
        if is_own or self._is_flight:
            self._contributions.use(targets.names, is_final=not self._is_flight)
        else:
            self._contributions.discard(targets.names)
        if is_own and self.parameters is not None:
            self.updated_by.add(id(update.optimizer))
            self.holds_parameters |= bool(targets.held)
            self.parameters.update_ended(targets, gradients, update.stepped)
        if update.scaler is not None and (is_own or (self._contributions.lack_a_scale and not targets.names)):
            flags = list(map(self._tools.measure.copy, internals.found_inf(update.scaler, update.given_to_scaler)))
            self._found_inf += flags
            self.overflowed |= not update.stepped or any(
                not isinstance(flag, PendingCopy) and host(flag).any() for flag in flags
            )
        self._give_scale(gradients, update.scaler)

    def clock_ticked(self) -> None:
        """Forwards from here on are the next step's. Their gradients may yet feed another optimizer of this one."""
        self.layers.measures_calls = False
        self._contributions.clock_ticked()
        if self.parameters is not None:
            self.parameters.clock_ticked()

    def _scale_of(self, scaler: Any) -> Data | None:
        scale = internals.loss_scale(scaler)
        return None if scale is None else self._tools.measure.copy(scale)

    def _give_scale(self, gradients: Ledger, scaler: Any) -> None:
        if not (gradients.entries or self._contributions.lack_a_scale):
            return
        scale = self._unscaled_from if scaler is None or self._unscaled_from is not None else self._scale_of(scaler)
        if scaler is not None and scale is None:
            self._contributions.drop_unscaled()
            return
        self._contributions.set_scale(scale)
        if gradients.entries:
            self._segments.append(Segment(gradients, scale))

    def finish(self, step: int, label: str, unclaimed: Collection[str], scaler: Any) -> Snapshot:
        """`unclaimed` are parameters with no optimizer to wait for, whose last gradient counts all the same."""
        now, layers, selection, gradients = time.time(), self.layers, self._tools.selection, Ledger()
        if not self._contributions.reached_parameters:
            layers.passes.frozen.join(layers.kept)
        facts = Facts(step, now, now - self._began, label, layers.kept.outputs)
        if self.parameters is not None:
            facts.orphans = self.parameters.finish(unclaimed, gradients)
            facts.parameters = selection.described_parameters()
            facts.unreached = self.parameters.unreached() if self.backward_count else frozenset()
            facts.gradients_whole = self.parameters.whole
            facts.peers, facts.tensor_parallel = self._tools.topology.describe(selection.modules())
        if label and scaler is not None and (gradients.entries or self._contributions.lack_a_scale):
            self._contributions.drop_unscaled()
            self._tools.problems.warn(
                "capture scale",
                "a backward inside a capture may or may not have been scaled by this run's GradScaler, so its "
                "gradients are left out. Put scaler.step() inside the capture too.",
            )
        else:
            self._give_scale(gradients, scaler)
        snapshot = Snapshot(
            facts, layers.kept.ledger, self._segments, self._found_inf, layers.incomplete, self._is_flight
        )
        snapshot.complete = partial(self._contributions.hand_over().add_to, unclaimed, layers.kept.calls)
        return snapshot

    def close(self) -> None:
        self.backwards.detach()
        self.layers.close()
        self._contributions.clear()
        self.parameters, self._segments = None, []
