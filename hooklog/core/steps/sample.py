"""One sampled step, capture or flight record, from its first hook to its `Snapshot`."""

import enum
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from hooklog.core import internals, patches
from hooklog.core.capture.backward_calls import BackwardCall
from hooklog.core.capture.backward_passes import BackwardPasses
from hooklog.core.capture.contributions import Contribution, Contributions
from hooklog.core.capture.delivery import Delivery
from hooklog.core.capture.fate import BackwardPass, Used, scale_of
from hooklog.core.capture.layer_log import LayerLog
from hooklog.core.capture.parameter_log import ParameterLog, Targets
from hooklog.core.capture.parameter_reader import ParameterReader
from hooklog.core.capture.passes import Passes
from hooklog.core.guard import Guard
from hooklog.core.model.selection import Selection
from hooklog.core.model.topology import Topology
from hooklog.core.reduce.measure import Measure
from hooklog.core.steps.observer import SampleObserver
from hooklog.core.steps.updates import Update
from hooklog.probes.probe import Source
from hooklog.probes.registry import Probes
from hooklog.stats.ledger import Ledger
from hooklog.stats.readings import Data, Number, PendingCopy, host
from hooklog.stats.records import Facts, Segment, Snapshot

_NOTHING_RECORDED = (
    "a sampled step recorded no layer, though the model trained. Likely causes: its layers ran without gradients "
    "or through .forward(), which skips hooks; a CUDA graph or TorchScript replayed them; or a functional "
    "copy of the model ran in its place."
)
_COMPILED_AUTOGRAD = (
    "compiled autograd runs no hook as it is, so the gradients at layers are left out. The loss and the parameters' "
    "gradients are still recorded. To see the rest, run the backward pass outside compiled autograd."
)


class Purpose(enum.Enum):
    """What a sample is taken for."""

    STEP = enum.auto()
    STEP_BY_HAND = enum.auto()
    """A step that the user ends, who may update the parameters with no optimizer."""
    CAPTURE = enum.auto()
    FLIGHT = enum.auto()


class Sample:
    """Collects the figures of its layers and parameters, as passes and updates are reported to it."""

    def __init__(
        self,
        purpose: Purpose,
        probes: Probes,
        selection: Selection,
        topology: Topology,
        measure: Measure,
        backwards: BackwardPasses,
        guard: Guard,
        always_training: Callable[[], bool],
        on_progress: Callable[[], None],
    ) -> None:
        """`on_progress` is called as each pass begins and each backward ends."""
        self._selection, self._topology, self._measure, self._on_progress = selection, topology, measure, on_progress
        self._run, self._problems, self._backwards = guard.run, guard.problems, backwards
        self._is_flight, self._is_step = purpose is Purpose.FLIGHT, purpose in (Purpose.STEP, Purpose.STEP_BY_HAND)
        self.delivery = delivery = Delivery(probes, measure, guard.problems)
        self._contributions = Contributions(probes, guard.problems, purpose is not Purpose.CAPTURE)
        self.layers = LayerLog(delivery, guard, self._join, Passes(always_training, self._pass_begins))
        self.parameters: ParameterLog | None = None
        if not self._is_flight:
            reader = ParameterReader(selection, topology.deepspeed, delivery, guard.problems)
            self.parameters = ParameterLog(reader, delivery, self.layers.kept.ledger, purpose is Purpose.STEP_BY_HAND)
        self.observer = SampleObserver()
        self.backward_count = 0
        self.updated_by: set[int] = set()
        """The ids of the optimizers whose update this sample took."""
        self.holds_parameters = False
        """One of those optimizers holds the model's own parameters, and not only copies."""
        self.overflowed = False
        """Known without a sync. A fused optimizer on a device tells only once the copy lands."""
        self.failures_before = guard.problems.failures
        self.lapses_before = patches.restore(), Guard.interruptions
        self._autograd_grad_calls = backwards.autograd_grad_calls
        self._latest: BackwardPass | None = None
        """The pass after which the parameters' gradients were last read, unless they have been read by hand since."""
        self._unscaled: set[int] = set()
        """The ids of the optimizers whose gradients a scaler has unscaled."""
        self._has_ticked = False
        self._segments: list[Segment] = []
        self._stepped: dict[int, Segment] = {}
        """The gradients that each optimizer was given, by its id."""
        self._found_inf: list[Data] = []
        self._began = time.time()
        backwards.listen(self, True)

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
        self.observer.pass_begins()
        self._on_progress()

    @property
    def is_in_a_backward(self) -> bool:
        return any(backward.call is not None for backward in self._contributions.by_pass.copy())

    @property
    def _saw_autograd_grad(self) -> bool:
        return self._backwards.autograd_grad_calls > self._autograd_grad_calls

    def _join(self) -> Contribution | None:
        return self._contributions.by_pass.get(self._backwards.join())  # type: ignore[arg-type]

    def backward_begins(self, backward: BackwardPass) -> None:
        self._contributions.by_pass[backward] = Contribution()
        self._run("looking at a backward pass", self.observer.backward_begins)

    def backward_ended(self, backward: BackwardPass, kept: BackwardPass, call: BackwardCall) -> None:
        with self.layers.lock:
            self.backward_count += 1
            contribution, sites = self._contributions.end(backward, kept)
            if self._topology.deepspeed.scales_the_loss:
                contribution.ledger = Ledger()
            self.layers.backward_ended(sites, contribution, self._contributions.count_on(backward))
            self._latest, self._unscaled = kept, set()
            if self.parameters is not None:
                self.parameters.lose_gradients() if call.is_abandoned else self.parameters.backward_ended(backward)
        if call.is_compiled:
            self._problems.warn("compiled autograd", _COMPILED_AUTOGRAD)
        if call.has_returned:
            self._run("looking at a backward pass", self.observer.backward_ended, backward, call.roots)
        self._on_progress()

    def cut_short(self) -> None:
        """The sample ends before every optimizer has stepped, so no total norm is the whole model's."""
        if self.parameters is not None:
            self.parameters.reader.whole = False

    def stop_following_backwards(self) -> None:
        self._backwards.listen(self, False)

    def unscales(self, optimizer: Any) -> None:
        self._unscaled.add(id(optimizer))

    def update_begins(
        self, update: Update, targets: Targets, rates: Mapping[str, Any], cleared: set[str], is_assigned: bool
    ) -> None:
        """`cleared` are parameters whose gradient is gone. `is_assigned` says that the loop has put others there."""
        if self._is_step and id(update.optimizer) not in self.updated_by:
            self.delivery.deliver_all(Source.LEARNING_RATE, self.layers.kept.ledger, rates)
            self._run("reading weights", self.observer.update_begins, update, targets, bool(cleared))
        if self.parameters is not None:
            # Gradients assigned from `autograd.grad`, or an optimizer that steps within the backward.
            is_mixed = is_assigned and any(
                not one.held.isdisjoint(targets.names) for one in self._contributions.by_pass
            )
            is_assigned |= self._saw_autograd_grad and not self.backward_count
            by_hand = (is_assigned and not is_mixed) or internals.backward_id() != -1
            self.parameters.update_begins(targets, by_hand, is_mixed)
            if by_hand:
                self._latest = BackwardPass(None, (), 0)
                self._latest.scale = 1.0 if id(update.optimizer) in self._unscaled else None
            if self.parameters.wants_stepped and id(update.optimizer) not in self.updated_by:
                self._stepped[id(update.optimizer)] = Segment(Ledger(), None)
                read = partial(self._read_stepped, id(update.optimizer), update.given_to_scaler, targets)
                update.readers += (partial(self._run, "reading gradients", read),)

    def _read_stepped(self, key: int, given_to_scaler: Any, targets: Targets, optimizer: Any) -> None:
        """`optimizer` is about to use its gradients. It may be one inside the update's own."""
        if self.parameters is not None:
            ledger = self._stepped[key].ledger
            self.parameters.read_stepped(targets, internals.parameter_ids(optimizer), ledger)
            # A scaler leaves it to a fused optimizer to divide the scale out.
            scale = getattr(given_to_scaler, "grad_scale", None)
            self._stepped[key] = Segment(ledger, None if scale is None else self._measure.copy(scale))

    def update_ended(self, update: Update, targets: Targets, used: Used, is_own: bool) -> None:
        """An update that is not its own belongs to the step before, or to another model under the same scaler."""
        gradients = Ledger()
        self.observer.update_ended(targets, is_own)
        if is_own or self._is_flight:
            self._contributions.use(used, targets.names, is_final=not self._is_flight)
        if is_own and self.parameters is not None:
            self.updated_by.add(id(update.optimizer))
            self._segments += filter(None, [self._stepped.pop(id(update.optimizer), None)])
            self.holds_parameters |= bool(targets.held)
            self.parameters.update_ended(update.optimizer, targets, gradients, update.stepped)
        if update.scaler is not None and (is_own or (self.backward_count and not targets.names)):
            flags = list(map(self._measure.copy, internals.found_inf(update.scaler, update.given_to_scaler)))
            self._found_inf += flags
            self.overflowed |= not update.stepped or any(
                not isinstance(flag, PendingCopy) and host(flag).any() for flag in flags
            )
        self._add_gradients(gradients, update.scaler)

    def updated_by_hand(self, used: Used) -> None:
        self._contributions.use(used, (), is_final=False)

    def clock_ticked(self) -> None:
        """Forwards from here on are the next step's. Their gradients may yet feed another optimizer of this one."""
        if self.lacks_layers and (self.backward_count or self._saw_autograd_grad):
            self._problems.warn("nothing recorded", _NOTHING_RECORDED)
        self.layers.measures_calls, self._has_ticked = False, True
        self._contributions.clock_ticked()
        if self.parameters is not None:
            self.parameters.clock_ticked()

    def _add_gradients(self, gradients: Ledger, scaler: Any) -> None:
        """Add the parameters' gradients, under the loss scale of the pass that left them."""
        if gradients.entries:
            scale: Number | None = None if self._latest is None else self._latest.scale
            scale = scale_of(scaler, self._measure) if scale is None and scaler is not None else scale
            self._segments.append(Segment(gradients, scale))

    def finish(self, step: int, label: str, unclaimed: Collection[str], scaler: Any) -> Snapshot:
        """`unclaimed` are parameters with no optimizer to wait for, whose last gradient counts all the same."""
        now, layers, selection, gradients = time.time(), self.layers, self._selection, Ledger()
        if not self._contributions.ever_reached:
            layers.passes.frozen.join(layers.kept)
        facts = Facts(step, now, now - self._began, label, layers.kept.outputs)
        if self.parameters is not None:
            facts.orphans = self.parameters.finish(unclaimed, gradients)
            facts.parameters = selection.described_parameters()
            facts.unreached = self.parameters.unreached() if self.backward_count else frozenset()
            facts.gradients_whole = self.parameters.reader.whole
            facts.peers, facts.tensor_parallel = self._topology.describe(selection.modules())
        self.observer.finish(facts)
        if label and scaler is not None and (self._contributions.drop_unscaled() or gradients.entries):
            self._problems.warn(
                "capture scale",
                "a backward inside a capture may or may not have been scaled by this run's GradScaler, so its "
                "gradients are left out. Put scaler.step() inside the capture too.",
            )
        else:
            self._contributions.scale_the_rest(scaler, self._measure)
            self._add_gradients(gradients, scaler)
        snapshot = Snapshot(
            facts, layers.kept.ledger, self._segments, self._found_inf, self.delivery.incomplete, self._is_flight
        )
        self.observer.add_to(snapshot)
        settled = self._contributions.settle(unclaimed, self._has_ticked)
        snapshot.complete = partial(self._contributions.add_to, settled, layers.kept.calls)
        return snapshot

    def close(self) -> None:
        self.stop_following_backwards()
        self.layers.close()
        self._contributions.clear()
        self.observer.close()
        self.parameters, self.observer, self._segments = None, SampleObserver(), []
