"""One sampled step, capture or flight record, from its first hook to its `Snapshot`."""

import enum
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from hooklog.config import Config
from hooklog.core import internals
from hooklog.core.capture.backward import Backward, Backwards
from hooklog.core.capture.contributions import Contributions
from hooklog.core.capture.layer_log import LayerLog
from hooklog.core.capture.leaf_hooks import LeafHooks
from hooklog.core.capture.parameter_log import ParameterLog, Targets
from hooklog.core.capture.parameter_reader import ParameterReader
from hooklog.core.capture.passes import Passes
from hooklog.core.guard import Guard
from hooklog.core.model.selection import Selection
from hooklog.core.model.topology import Topology
from hooklog.core.reduce.measure import Measure
from hooklog.core.steps.inspection import Inspection, Inspector
from hooklog.core.steps.updates import Update
from hooklog.probes.flight import Flight
from hooklog.probes.learning_rates import RATE
from hooklog.probes.registry import Probes
from hooklog.stats.ledger import Ledger
from hooklog.stats.readings import Data, PendingCopy, host
from hooklog.stats.records import Facts, Segment, Snapshot

_NOTHING_RECORDED = (
    "a sampled step recorded no layer, though the model trained. Likely causes: its layers ran without gradients "
    "or through .forward(), which skips hooks; a CUDA graph or TorchScript replayed them; or a functional "
    "copy of the model ran in its place."
)


class Purpose(enum.Enum):
    STEP = enum.auto()
    STEP_BY_HAND = enum.auto()
    """The user ends it, and may update the parameters with no optimizer."""
    CAPTURE = enum.auto()
    FLIGHT = enum.auto()


class Sample:
    def __init__(
        self,
        purpose: Purpose,
        config: Config,
        selection: Selection,
        topology: Topology,
        measure: Measure,
        leaf_hooks: LeafHooks,
        guard: Guard,
        inspector: Inspector,
        always_training: Callable[[], bool],
        on_progress: Callable[[], None],
    ) -> None:
        """`on_progress` is called as each pass begins and each backward ends."""
        self._selection, self._topology, self._measure, self._on_progress = selection, topology, measure, on_progress
        self._guard, self._problems = guard, guard.problems
        self._is_flight = purpose is Purpose.FLIGHT
        probes = Probes(config, [Flight]) if self._is_flight else Probes(config)
        self.backwards = Backwards(selection, leaf_hooks, guard, self._backward_begins, self._backward_ended)
        self.layers = LayerLog(probes, measure, guard, self.backwards, Passes(always_training, self._pass_begins))
        self._contributions = Contributions(
            selection, topology.deepspeed, probes, measure, guard.problems, purpose is not Purpose.CAPTURE
        )
        self.parameters: ParameterLog | None = None
        if not self._is_flight:
            reader = ParameterReader(selection, topology.deepspeed, measure, guard.problems)
            by_hand, diagnoses = purpose is Purpose.STEP_BY_HAND, config.diagnose is not False
            self.parameters = ParameterLog(reader, probes, self.layers.kept.ledger, by_hand, diagnoses)
        self._is_step = purpose in (Purpose.STEP, Purpose.STEP_BY_HAND)
        self.inspection: Inspection | None = None
        if self._is_step and config.diagnose is not False:
            self.inspection = Inspection(inspector, self.layers.kept.ledger)
            self.layers.on_output = self.inspection.output_seen
        self.backward_count = 0
        self.updated_by: set[int] = set()
        """The ids of the optimizers whose update it took."""
        self.holds_parameters = False
        """One of them holds the model's own parameters, and not only copies."""
        self.overflowed = False
        """Known without a sync. A fused optimizer on a device tells only once the copy lands."""
        self.failures_before = guard.problems.failures
        self._unscaled_from: Data | None = None
        self._segments: list[Segment] = []
        self._stepped: dict[int, Segment] = {}
        """The gradients that each optimizer was given, by its id."""
        self._found_inf: list[Data] = []
        self._began = time.time()
        self.backwards.attach()

    @property
    def is_empty(self) -> bool:
        return not (self.layers.kept.outputs or self.backward_count or self.updated_by)

    @property
    def lacks_layers(self) -> bool:
        return not (self.layers.kept.outputs or self.layers.passes.frozen.outputs) and bool(self._selection.layers)

    @property
    def progress(self) -> tuple[int, int]:
        return self.layers.passes.count, self.backward_count

    def _pass_begins(self) -> None:
        self._topology.look_for_wrappers()
        if self.inspection is not None:
            self.inspection.pass_begins()
        self._on_progress()

    def _backward_begins(self, roots: Sequence[Any]) -> None:
        if self.inspection is not None:
            self._guard.run("reading the graph", self.inspection.backward_begins, roots)
        if self.backward_count:
            self._contributions.before_backward()
        elif not self._is_flight:
            # The forward itself may have made parameters.
            self._selection.refresh()

    def _backward_ended(self, backward: Backward) -> None:
        self.backward_count += 1
        self._unscaled_from = None
        if self.inspection is not None:
            self.inspection.reached |= backward.reached
        self.layers.backward_ended(backward, self._contributions.add(backward))
        if self.parameters is not None:
            self.parameters.backward_ended(backward)
        self._on_progress()

    def unscales(self, scaler: Any) -> None:
        """The loop may go on to step the optimizer itself, and the scaler is then not seen again."""
        if self.backward_count and self._unscaled_from is None:
            self._unscaled_from = self._scale_of(scaler)

    def update_begins(self, update: Update, targets: Targets, rates: Mapping[str, Any]) -> None:
        cleared = self._contributions.find_cleared(targets.held)
        if self._is_step and id(update.optimizer) not in self.updated_by:
            for name, rate in rates.items():
                number = self._measure.number(rate) if torch.is_tensor(rate) else float(rate)
                self.layers.kept.ledger.entries[RATE][name] = [number]
            if self.inspection is not None:
                self._guard.run("reading weights", self.inspection.update_begins, update, targets, bool(cleared))
        if self.parameters is not None:
            # Gradients assigned from `autograd.grad`, or an optimizer that steps within the backward.
            by_hand = (self.backwards.saw_autograd_grad and not self.backward_count) or internals.backward_id() != -1
            self.parameters.update_begins(targets, cleared, by_hand)
            if self.parameters.wants_stepped and id(update.optimizer) not in self.updated_by:
                self._stepped[id(update.optimizer)] = Segment(Ledger(), None)
                read = partial(self._read_stepped, id(update.optimizer), update.given_to_scaler, targets)
                update.readers += (partial(self._guard.run, "reading gradients", read),)

    def _read_stepped(self, key: int, given_to_scaler: Any, targets: Targets, optimizer: Any) -> None:
        """`optimizer` is about to use its gradients. It may be one inside the update's own."""
        if self.parameters is not None:
            ledger = self._stepped[key].ledger
            self.parameters.read_stepped(targets, internals.parameter_ids(optimizer), ledger)
            # A scaler leaves it to a fused optimizer to divide the scale out.
            scale = getattr(given_to_scaler, "grad_scale", None)
            self._stepped[key] = Segment(ledger, None if scale is None else self._measure.copy(scale))

    def update_ended(self, update: Update, targets: Targets, is_own: bool) -> None:
        """An update that is not its own belongs to the step before, or to another model under the same scaler."""
        gradients = Ledger()
        if self.inspection is not None:
            self.inspection.update_ended(targets, is_own)
        if is_own or self._is_flight:
            self._contributions.use(targets.names, is_final=not self._is_flight)
        else:
            self._contributions.discard(targets.names)
        if is_own and self.parameters is not None:
            self.updated_by.add(id(update.optimizer))
            self._segments += filter(None, [self._stepped.pop(id(update.optimizer), None)])
            self.holds_parameters |= bool(targets.held)
            self.parameters.update_ended(targets, gradients, update.stepped)
        if update.scaler is not None and (is_own or (self._contributions.lack_a_scale and not targets.names)):
            flags = list(map(self._measure.copy, internals.found_inf(update.scaler, update.given_to_scaler)))
            self._found_inf += flags
            self.overflowed |= not update.stepped or any(
                not isinstance(flag, PendingCopy) and host(flag).any() for flag in flags
            )
        self._give_scale(gradients, update.scaler)

    def clock_ticked(self) -> None:
        """Forwards from here on are the next step's. Their gradients may yet feed another optimizer of this one."""
        if self.lacks_layers and (self.backward_count or self.backwards.saw_autograd_grad):
            self._problems.warn("nothing recorded", _NOTHING_RECORDED)
        self.layers.measures_calls = False
        self._contributions.clock_ticked()
        if self.parameters is not None:
            self.parameters.clock_ticked()

    def _scale_of(self, scaler: Any) -> Data | None:
        scale = internals.loss_scale(scaler)
        return None if scale is None else self._measure.copy(scale)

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
        now, layers, selection, gradients = time.time(), self.layers, self._selection, Ledger()
        if not self._contributions.reached_parameters:
            layers.passes.frozen.join(layers.kept)
        facts = Facts(step, now, now - self._began, label, layers.kept.outputs)
        if self.parameters is not None:
            facts.orphans = self.parameters.finish(unclaimed, gradients)
            facts.parameters = selection.described_parameters()
            facts.unreached = self.parameters.unreached() if self.backward_count else frozenset()
            facts.gradients_whole = self.parameters.reader.whole
            facts.peers, facts.tensor_parallel = self._topology.describe(selection.modules())
        if self.inspection is not None:
            facts.evidence = self.inspection.finish()
        if label and scaler is not None and (gradients.entries or self._contributions.lack_a_scale):
            self._contributions.drop_unscaled()
            self._problems.warn(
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
        self.parameters, self.inspection, self._segments = None, None, []
