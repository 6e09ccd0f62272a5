"""Choose what the rules look at in a sampled step: the graph, a few weights and outputs, and the running statistics.

The tensors go to the probes in `hooklog.probes.evidence`. What is no tensor goes into the step's `LoopEvidence`.
"""

import math
import re
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture.backward_passes import BackwardPasses
from hooklog.core.capture.fate import BackwardPass
from hooklog.core.capture.graph import OutputMarks
from hooklog.core.capture.parameter_log import ParameterLog, Targets
from hooklog.core.model import topology
from hooklog.core.model.selection import Selection
from hooklog.core.reduce import layouts
from hooklog.core.steps.clock import Clock
from hooklog.core.steps.observer import Observer, SampleObserver
from hooklog.core.steps.sample import Sample
from hooklog.core.steps.updates import Update
from hooklog.evidence import loss_graph
from hooklog.evidence.batch_log import BatchLog
from hooklog.evidence.chosen_parts import ChosenParts
from hooklog.evidence.loop_history import LoopHistory
from hooklog.probes.gradients import GRAD_NORM
from hooklog.probes.probe import Source
from hooklog.probes.weights import WEIGHT_NORM
from hooklog.problems import users_line
from hooklog.stats.accumulators import norms_of
from hooklog.stats.batch import BatchReading
from hooklog.stats.evidence import CARRIED_GRAD_NORM, LoopEvidence, NonfiniteLoss, Operation
from hooklog.stats.ledger import Ledger
from hooklog.stats.readings import Norm, is_on_host
from hooklog.stats.records import Facts, Snapshot

_MOST_BACKWARDS = 4
# Units that are copies of each other, and an input that hardly varies, are so from the start.
_FIRST_SAMPLES = 2
# Reading a batch adds a few percent to a small model's sampled step, and its faults last. So where samples come thick
# and fast, after the first few it is read only once in this many steps.
_SAMPLES_WITH_A_BATCH, _STEPS_BETWEEN_BATCHES = 4, 8
# The whole graph is read again only when other layers have run, which experts do at every step.
_MOST_GRAPHS = 8
# An optimizer with such state adds small updates up by Kahan summation, or in master weights, so none rounds away.
_COMPENSATING_STATE = re.compile("kahan|compensat|master")


class Inspector(Observer):
    """Gathers one watcher's evidence, and holds what its samples share."""

    def __init__(self, selection: Selection, clock: Clock, passes: BackwardPasses) -> None:
        self.parts, self.clock, self.passes = ChosenParts(selection), clock, passes
        self.history = LoopHistory(getattr(selection.model(), "training", False))
        self.samples = 0
        self.has_validated = False
        """A sample has seen the model run in eval mode with no gradients."""
        self._before_a_nan: list[Operation] | None = None
        self._steps_to_a_batch = 0
        passes.on_nonfinite = self._read_a_nans_graph
        self.graphs: dict[tuple[int, int], Mapping[str, tuple[str, ...]]] = {}
        self.consumers: Mapping[str, tuple[str, ...]] = {}

    def observe(self, sample: Sample) -> SampleObserver:
        reads_batch = self.samples < _SAMPLES_WITH_A_BATCH or self._steps_to_a_batch <= 0
        self._steps_to_a_batch = _STEPS_BETWEEN_BATCHES if reads_batch else self._steps_to_a_batch
        return Inspection(self, sample, reads_batch)

    def update_ended(self, update: Update, step: int) -> None:
        self.history.note_update(update.optimizer, update.had_state, step)

    def step_ended(self, step: int) -> None:
        self.history.note_modes(step, self.passes.count, self.passes.in_train_mode, self.has_validated)
        self._steps_to_a_batch -= 1
        if self._before_a_nan is not None:
            self.history.nonfinite_loss, self._before_a_nan = NonfiniteLoss(step, self._before_a_nan), None

    def _read_a_nans_graph(self, roots: Sequence[Any]) -> None:
        self._before_a_nan, self._steps_to_a_batch = loss_graph.before_the_loss(roots, OutputMarks())[0], 0

    def restart(self) -> None:
        self.history = LoopHistory()

    def complete(self, snapshot: Snapshot) -> None:
        if snapshot.is_flight:
            snapshot.facts.evidence.consumers = self.consumers
        else:
            self.add_history(snapshot.facts.evidence)

    def add_history(self, evidence: LoopEvidence) -> None:
        evidence.reset, evidence.eval_since = self.history.reset, self.history.eval_since
        evidence.rate_stairs, evidence.nonfinite_loss = self.history.rate_stairs, self.history.nonfinite_loss
        if evidence.eval_since is not None:
            evidence.modal_layers = self.parts.modal_layers()


class Inspection(SampleObserver):
    """Gathers one sampled step's evidence."""

    def __init__(self, inspector: Inspector, sample: Sample, reads_batch: bool) -> None:
        assert sample.parameters is not None
        self._shared, self._parts, self._sample = inspector, inspector.parts, sample
        self._parameters: ParameterLog = sample.parameters
        self._delivery, self._kept = sample.delivery, sample.layers.kept
        self._marks = sample.layers.marks = OutputMarks()
        self.evidence = LoopEvidence()
        self._has_begun, self._backwards = False, 0
        self._reached: set[str] = set()
        self._carried: dict[str, list[Norm]] = {}
        self._thrown_away_before, self._has_updated = inspector.passes.pending.thrown_away, False
        self._batch = BatchLog(sample.delivery, sample.layers) if reads_batch else None

    def _deliver(self, source: Source, name: str, tensor: Tensor | None, **beside: Any) -> None:
        if tensor is not None and layouts.can_be_sliced(tensor) and topology.is_whole(tensor):
            self._delivery.deliver(source, self._kept.ledger, name, tensor, beside=beside)

    def pass_begins(self) -> None:
        self._shared.has_validated |= not torch.is_grad_enabled() and self._parts.is_in_eval_mode
        if self._batch is not None:
            self._batch.threads.add(threading.get_ident())
        if not self._has_begun:
            self._has_begun = True
            self._shared.samples += 1
            if self._batch is not None:
                self._batch.reads_spread = self._shared.samples <= _FIRST_SAMPLES
            self._parts.refresh()
            self._sample.layers.last_layers = self._parts.ends
            for name, norm in self._parts.batch_norms(few=True):
                self._deliver(Source.RUNNING_MEAN, name, norm.running_mean)

    def backward_begins(self) -> None:
        self._read_carried_gradients()
        if self._backwards or not self._marks.calls:
            return
        for name, norm in self._parts.batch_norms(few=True):
            if (count := self._marks.calls[name]) and norm.training and norm.momentum:
                self._deliver(Source.RUNNING_MEAN, name, norm.running_mean, variance=norm.running_var)
                self.evidence.momenta[name] = 1 - (1 - norm.momentum) ** count
        for name, weight in self._parts.weights().items() if self._shared.samples == 1 else ():
            self._deliver(Source.UNSTEPPED_WEIGHT, name, weight)

    def _read_carried_gradients(self) -> None:
        """Read the gradients that an update has used already. They may have been zeroed in place since."""
        passes, now = self._shared.passes, Ledger()
        names = () if passes.witnesses.are_sharded else passes.pending.carried
        carried: dict[str, Any] = {name: getattr(passes.witnesses[name].get(), "grad", None) for name in names}
        self._delivery.deliver_all(Source.CARRIED_GRADIENT, now, carried)
        norms = now.entries[CARRIED_GRAD_NORM]
        self._carried = {name: self._carried.get(name, []) + norm for name, norm in norms.items()}

    def backward_ended(self, backward: BackwardPass, roots: Sequence[Any]) -> None:
        self._reached.update(backward.reached)
        # `hooklog diff` compares the norms that the first sample has.
        if (are_finite := _are_finite(self._parameters.latest)) is not True or self._shared.samples == 1:
            # To tell a NaN that lay in a parameter from one that a layer made. On a device that is done for every
            # sample, so frozen weights are spared: under LoRA they are nearly all of the model.
            present = self._parameters.present()
            self._suspect([name for name in present if present[name].requires_grad or are_finite is False])
        if self._backwards >= _MOST_BACKWARDS or not self._marks.calls:
            return
        self.evidence.backward_line = users_line()
        operations, nodes = loss_graph.before_the_loss(roots, self._marks)
        self.evidence.before_the_loss.append(operations)
        if self._batch is not None:
            self._batch.backward_ended(nodes)
        graphs, key = self._shared.graphs, (self._backwards, hash(tuple(self._marks.calls)))
        if key not in graphs and len(graphs) < _MOST_GRAPHS:
            graphs[key] = loss_graph.consumers(roots, self._marks)
        if found := graphs.get(key):
            self.evidence.consumers = {**found, **self.evidence.consumers} if self.evidence.consumers else found
        self._backwards += 1

    def _suspect(self, names: Collection[str]) -> None:
        weighed = self._kept.ledger.entries[WEIGHT_NORM]
        unread = self._parameters.look_up([name for name in names if name not in weighed])
        self._parameters.reader.read(Source.SUSPECT_WEIGHT, self._kept.ledger, unread, quietly=True)

    def update_begins(self, update: Update, targets: Targets, found_cleared: bool) -> None:
        if found_cleared and all(parameter.grad is None for parameter in targets.held.values()):
            self.evidence.cleared_before_update = True
        self.evidence.update_line = self.evidence.update_line or users_line()
        self._note_update(update)
        compensates = any(_COMPENSATING_STATE.search(str(key)) for key in internals.state_names(update.optimizer))
        is_shared = topology.is_distributed()
        for name, weight in self._parts.weights().items():
            is_narrow = weight.element_size() == 2 and not compensates
            is_wanted = is_narrow or is_shared or _shows_weights(self._shared.samples)
            if not is_wanted or name not in targets.held or name in self.evidence.weight_dtypes:
                continue
            if weight.dtype in layouts.PLAIN_FLOATS and topology.is_whole(weight):
                self.evidence.weight_dtypes[name] = layouts.dtype_name(weight.dtype) if is_narrow else ""
                self._deliver(Source.CHOSEN_WEIGHT, name, weight)
                self._deliver(Source.CHOSEN_GRADIENT, name, weight.grad)
                if is_shared and self._parts.is_replicated(name):
                    self._deliver(Source.REPLICATED_WEIGHT, name, weight)

    def _note_update(self, update: Update) -> None:
        found, is_first, self._has_updated = self.evidence, not self._has_updated, True
        if is_first:
            found.backwards = self._sample.backward_count
            found.cleared_backwards = self._shared.passes.pending.thrown_away - self._thrown_away_before
        if is_first or found.is_all_frozen:
            held = (parameter for group in update.optimizer.param_groups for parameter in group["params"])
            found.is_all_frozen = not any(one.requires_grad for one in held) and self._parts.is_all_frozen

    def update_ended(self, targets: Targets, is_own: bool) -> None:
        for name in self._carried.keys() & targets.held.keys():
            norms = self._carried.pop(name)
            # A loop that assigns gradients from elsewhere overwrites the old ones.
            if is_own and name in self._reached:
                self._kept.ledger.add(CARRIED_GRAD_NORM, name, norms)

    def without_an_update(self, step: int) -> Snapshot:
        """The loop may still be moving the weights by hand."""
        evidence = LoopEvidence(self.evidence.backward_line, backwards_with_no_update=self._sample.backward_count)
        snapshot = Snapshot(Facts(step, time.time(), 0.0, evidence=evidence, has_no_sample=True))
        for name, weight in self._parts.weights().items():
            if layouts.can_be_sliced(weight) and topology.is_whole(weight):
                self._delivery.deliver(Source.UNSTEPPED_WEIGHT, snapshot.ledger, name, weight)
        return snapshot

    def finish(self, facts: Facts) -> None:
        if self._parameters.latest is not None:
            # If these move between samples, they are trained after all: on other steps, or through copies.
            self._suspect(facts.orphans | facts.unreached)
        variances = {name: norm.running_var for name, norm in self._parts.batch_norms()}
        self._delivery.deliver_all(Source.BUFFER, self._kept.ledger, variances)
        facts.evidence, self._shared.consumers = self.evidence, self.evidence.consumers
        self._shared.add_history(self.evidence)
        self.evidence.containers, self.evidence.optional = self._parts.containers, self._parts.optional
        strays = self._parts.strays() if self._sample.holds_parameters else {}
        self.evidence.unregistered = tuple(name for name in strays if not self._shared.clock.holds_any(strays[name]))

    def add_to(self, snapshot: Snapshot) -> None:
        if self._batch is not None:
            snapshot.batch = BatchReading(self._batch.model_calls, self._batch.loss_calls, self._parts.end_tokens)

    def close(self) -> None:
        if self._batch is not None:
            self._batch.close()


def _shows_weights(sample: int) -> bool:
    """The first samples do, and then ever fewer, which is enough to tell whether the weights have moved at all."""
    return sample <= _FIRST_SAMPLES + 1 or sample.bit_count() == 1


def _are_finite(gradients: Ledger | None) -> bool | None:
    """None where it cannot be told: only the host, holding whole gradients, can."""
    norms = [] if gradients is None else list(chain.from_iterable(gradients.entries.get(GRAD_NORM, {}).values()))
    if gradients is not None and gradients.placements:
        return None
    is_known = set(map(type, norms)) <= {float} or all(map(is_on_host, norms))
    return math.isfinite(sum(norms_of(norms))) if is_known else None
