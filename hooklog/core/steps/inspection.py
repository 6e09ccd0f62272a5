"""Gather a sampled step's evidence for the rules: the graph, a few corners of tensors, and the running statistics."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture.graph import Graph
from hooklog.core.capture.losses import Losses
from hooklog.core.capture.parameter_log import Targets
from hooklog.core.model import topology
from hooklog.core.model.landmarks import Landmarks
from hooklog.core.reduce import layouts
from hooklog.core.reduce.measure import Measure
from hooklog.core.steps.updates import Update
from hooklog.problems import users_line
from hooklog.stats import evidence
from hooklog.stats.evidence import LoopEvidence
from hooklog.stats.ledger import Ledger
from hooklog.stats.readings import Norm

_ROWS, _COLUMNS = 16, 32
_MOST_BACKWARDS = 4
# Units that are copies of each other are so from the start.
_FIRST_SAMPLES = 2
# The whole graph is read again only when other layers have run, which experts do at every step.
_MOST_GRAPHS = 8


class Inspector:
    """What one watcher's inspections share."""

    def __init__(self, landmarks: Landmarks, losses: Losses, measure: Measure) -> None:
        self.landmarks, self.losses, self.measure = landmarks, losses, measure
        self.samples = 0
        self.graphs: dict[tuple[int, int], Mapping[str, tuple[str, ...]]] = {}
        self.consumers: Mapping[str, tuple[str, ...]] = {}


class Inspection:
    def __init__(self, inspector: Inspector, ledger: Ledger) -> None:
        self._shared, self._ledger = inspector, ledger
        self._landmarks, self._measure = inspector.landmarks, inspector.measure
        self.evidence = LoopEvidence()
        self._graph = Graph()
        self._calls: dict[str, int] = defaultdict(int)
        self._backwards = 0
        self.reached: set[str] = set()
        self._carried: dict[str, list[Norm]] = defaultdict(list)
        self._means_before: dict[str, Tensor] | None = None
        self._first_corners: dict[str, Tensor] = {}
        inspector.samples += 1

    def pass_begins(self) -> None:
        if self._means_before is None:
            self._landmarks.refresh()
            self._means_before = {
                name: norm.running_mean[:_COLUMNS].clone() for name, norm in self._landmarks.batch_norms(few=True)
            }

    def output_seen(self, ledger: Ledger, name: str, tensor: Tensor) -> None:
        self._graph.note_output(name, tensor)
        self._calls[name] += 1
        is_first = name in self._landmarks.ends and name not in ledger.entries[evidence.OUTPUT_CORNER]
        if is_first and (corner := _corner(tensor)) is not None:
            ledger.add(evidence.OUTPUT_CORNER, name, [self._measure.copy(corner)])

    def backward_begins(self, roots: Sequence[Any]) -> None:
        carried = dict(self._shared.losses.carried_gradients())
        self._carried = defaultdict(list, {name: norms for name, norms in self._carried.items() if name in carried})
        for name, norm in zip(carried, self._measure.norms(carried.values())):
            self._carried[name] += norm
        if self._backwards >= _MOST_BACKWARDS or not self._calls:
            return
        self.evidence.backward_line = users_line()
        self.evidence.before_the_loss.append(self._graph.before_the_loss(roots))
        graphs, key = self._shared.graphs, (self._backwards, hash(tuple(self._calls)))
        if key not in graphs and len(graphs) < _MOST_GRAPHS:
            graphs[key] = self._graph.consumers(roots)
        if found := graphs.get(key):
            self.evidence.consumers = {**found, **self.evidence.consumers} if self.evidence.consumers else found
        if not self._backwards:
            self._read_running_stats()
            if self._shared.samples == 1:
                self._first_corners = {name: corner.clone() for name, corner in self._weight_corners().items()}
        self._backwards += 1

    def _read_running_stats(self) -> None:
        for name, norm in self._landmarks.batch_norms(few=True):
            before, count = (self._means_before or {}).get(name), self._calls.get(name, 0)
            if before is not None and count and norm.training and norm.momentum:
                rows = torch.stack([before, norm.running_mean[:_COLUMNS], norm.running_var[:_COLUMNS]])
                self._ledger.add(evidence.RUNNING_STATS, name, [self._measure.copy(rows)])
                self.evidence.momenta[name] = 1 - (1 - norm.momentum) ** count

    def _weight_corners(self, among: Collection[str] | None = None) -> dict[str, Tensor]:
        weights = self._landmarks.weights()
        return {
            name: corner
            for name, weight in weights.items()
            if (among is None or name in among) and (corner := _corner(weight)) is not None
        }

    def update_begins(self, update: Update, targets: Targets, found_cleared: bool) -> None:
        if found_cleared and all(parameter.grad is None for parameter in targets.held.values()):
            self.evidence.cleared_before_update = True
        self.evidence.update_line = self.evidence.update_line or users_line()
        # It rounds in a way of its own, and small updates add up.
        compensates = any(
            re.search("kahan|compensat|master", str(key)) for key in internals.state_names(update.optimizer)
        )
        is_shared = topology.is_distributed()
        for name, weight in self._landmarks.weights().items():
            is_narrow = weight.element_size() == 2 and not compensates
            is_wanted = is_narrow or is_shared or self._shared.samples <= _FIRST_SAMPLES
            if not is_wanted or name not in targets.held or name in self.evidence.weight_dtypes:
                continue
            if (corner := _corner(weight)) is not None:
                self.evidence.weight_dtypes[name] = layouts.dtype_name(weight.dtype) if is_narrow else ""
                of_gradient = None if weight.grad is None else _corner(weight.grad)
                copies = self._measure.copies([corner] if of_gradient is None else [corner, of_gradient])
                for channel, copy in zip((evidence.WEIGHT_CORNER, evidence.GRAD_CORNER), copies):
                    self._ledger.add(channel, name, [copy])
                if is_shared and self._landmarks.is_replicated(name):
                    self._ledger.add(evidence.REPLICA_CORNERS, name, copies[:1])

    def update_ended(self, targets: Targets, is_own: bool) -> None:
        for name in self._carried.keys() & targets.held.keys():
            norms = self._carried.pop(name)
            # A loop that assigns gradients from elsewhere overwrites the old ones.
            if is_own and name in self.reached:
                self._ledger.add(evidence.CARRIED_GRAD_NORM, name, norms)

    def with_no_update(self, backwards: int) -> tuple[LoopEvidence, Ledger]:
        """For a loop in which no optimizer steps. It may still be moving the weights by hand."""
        ledger = Ledger()
        for name, corner in self._weight_corners(self._first_corners).items():
            ledger.add(evidence.WEIGHT_CORNER, name, [self._measure.copy(corner - self._first_corners[name])])
        return LoopEvidence(self.evidence.backward_line, backwards_with_no_update=backwards), ledger

    def finish(self) -> LoopEvidence:
        variances = {name: norm.running_var for name, norm in self._landmarks.batch_norms()}
        self._ledger.add_all(evidence.RUNNING_VAR_NORM, dict(zip(variances, self._measure.norms(variances.values()))))
        self._shared.consumers = self.evidence.consumers
        return self.evidence


def _corner(tensor: Tensor) -> Tensor | None:
    """Rows are examples or units. Of further dimensions it takes the middle, which is seldom padding."""
    if tensor.dim() < 2 or tensor.dtype not in layouts.PLAIN_FLOATS:
        return None
    if not (layouts.can_be_sliced(tensor) and tensor.numel() and topology.is_whole(tensor)):
        return None
    corner = tensor.detach()[:_ROWS, :_COLUMNS]
    if corner.dim() > 2:
        corner = corner[(slice(None), slice(None), *(slice(size // 2, size // 2 + 4) for size in corner.shape[2:]))]
    return corner
