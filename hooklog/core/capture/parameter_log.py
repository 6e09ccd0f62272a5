"""The parameters' figures of one sample.

A parameter's own hook sees a partial, rank-local gradient, and by the optimizer's step it may be clipped. So
gradients are read when each backward ends, and the last reading counts once the parameter's optimizer steps.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from hooklog.core.capture.backward import Backward
from hooklog.core.capture.parameter_reader import ParameterReader
from hooklog.core.model import topology
from hooklog.probes.gradients import GRAD_NORM
from hooklog.probes.probe import Source
from hooklog.probes.registry import Probes
from hooklog.probes.weights import WEIGHT, WEIGHT_NORM
from hooklog.stats.accumulators import norms_of
from hooklog.stats.ledger import Ledger
from hooklog.stats.readings import PendingCopy


@dataclass
class Targets:
    """The model's parameters that one optimizer updates, by their slots' names."""

    held: dict[str, Tensor] = field(default_factory=dict)
    copied: set[str] = field(default_factory=set)
    """No optimizer holds these, and this one holds what look like their copies: master or offloaded weights."""
    copies: list[Tensor] = field(default_factory=list)

    @property
    def names(self) -> Collection[str]:
        return self.held.keys() | self.copied if self.copied else self.held.keys()


class ParameterLog:
    def __init__(
        self, reader: ParameterReader, probes: Probes, ledger: Ledger, updated_by_hand: bool, diagnoses: bool
    ) -> None:
        """`ledger` takes weights and updates. Gradients go to whichever ledger has their loss scale."""
        self.reader, self._selection, self._channels, self._ledger = reader, reader.selection, probes.channels, ledger
        self._updated_by_hand, self._diagnoses = updated_by_hand, diagnoses
        self._weighs, self._updates = probes.want(Source.WEIGHT), probes.want(Source.UPDATE)
        self._shows_weights = WEIGHT in probes.channels[Source.WEIGHT]
        self.wants_stepped = probes.want(Source.STEPPED_GRADIENT)
        self._copy_names: dict[int, str] = {}
        self._latest: Ledger | None = None
        self._at_tick: Ledger | None = None
        self._before: dict[str, Tensor] = {}
        self._reached: set[str] = set()
        self.consumed: set[str] = set()
        """Those that the last backward reached, and left no gradient in."""
        self._copied: set[str] = set()
        self._weighed: set[str] = set()
        self.settled: set[str] = set()
        """Those whose figures are final."""

    @property
    def awaits_copy_back(self) -> bool:
        """An optimizer has updated copies, and the model's own parameters change when the loop copies them back."""
        return not self._copied.isdisjoint(self._before)

    def present(self, among: Collection[str] | None = None) -> dict[str, Tensor]:
        """The parameters that can be read and are not settled. `among` holds slots' names."""
        return self.reader.present(among, but=self.settled)

    def backward_ended(self, backward: Backward) -> None:
        self._latest = None
        parameters = self.present()
        gradients = _gradients_of(parameters)
        reached = self._named(backward.reached)
        self._reached |= reached | self._named(backward.unsure).intersection(gradients)
        self.consumed = reached.intersection(parameters).difference(gradients)
        self._latest = latest = self._read_gradients(gradients)
        if self._updated_by_hand:
            self._weigh(parameters)
        elif self._diagnoses and (is_finite := _are_finite(latest)) is not True:
            # To tell a NaN that lay in a parameter from one that a layer made. On a device that is done for every
            # sample, so frozen weights are spared: under LoRA they are nearly all of the model.
            self._read_weight_norms(
                {name: found for name, found in parameters.items() if found.requires_grad or is_finite is False}
            )

    def _named(self, slots: set[str]) -> set[str]:
        return {name for name, slot in self._selection.parameters.items() if slot.name in slots} if slots else set()

    def update_begins(self, targets: Targets, cleared: set[str], gradients_set_by_hand: bool) -> None:
        if cleared and self._latest is not None:
            for name in self._named(cleared):
                for named in self._latest.entries.values():
                    named.pop(name, None)
        if gradients_set_by_hand:
            self._latest = self._read_gradients(_gradients_of(self.present(targets.names)))
        if self._weighs:
            self._weigh(self.present(targets.names), again=True)

    def read_stepped(self, targets: Targets, stepping: Collection[int], into: Ledger) -> None:
        """`stepping` holds the ids of the tensors that an optimizer is about to update."""
        tensors = self.present(targets.held)
        for copy in targets.copies:
            tensors[self._copy_names.setdefault(id(copy), f"copy {len(self._copy_names)}")] = copy
        given = _gradients_of({name: tensor for name, tensor in tensors.items() if id(tensor) in stepping})
        self.reader.read(into, given, self._channels[Source.STEPPED_GRADIENT])

    def update_ended(self, targets: Targets, gradients: Ledger, stepped: bool) -> None:
        parameters = self.present(targets.names)
        self._settle(parameters, self._latest, gradients)
        self._copied |= self._named(targets.copied).intersection(parameters)
        if stepped:
            parameters = {name: found for name, found in parameters.items() if name not in self._copied}
            self._read_updates(parameters)
        for name in self._before.keys() & parameters:
            del self._before[name]

    def clock_ticked(self) -> None:
        self._at_tick = self._latest

    def finish(self, unclaimed: Collection[str], gradients: Ledger) -> frozenset[str]:
        """Settle those that no optimizer holds. The ones that a backward reached come back."""
        self._weigh(self.present())
        parameters = self.present(unclaimed) if unclaimed else {}
        self._settle(parameters, self._at_tick or self._latest, gradients)
        if self._updated_by_hand:
            self._read_updates(parameters)
        self._read_updates(self._look_up(self._copied))
        self._before = {}
        orphans = frozenset(self._reached.intersection([*parameters, *self._copied]))
        if self._diagnoses and self._latest is not None:
            # If these move between samples, they are trained after all: on other steps, or through copies.
            self._read_weight_norms(self._look_up(orphans | self.unreached()))
        return orphans

    def unreached(self) -> frozenset[str]:
        return frozenset(
            name for name, found in self._look_up(self.settled - self._reached).items() if found.requires_grad
        )

    def _look_up(self, names: Collection[str]) -> dict[str, Tensor]:
        slots = self._selection.parameters
        return {name: found for name in names if name in slots and (found := slots[name].get()) is not None}

    def _read_weight_norms(self, parameters: dict[str, Tensor]) -> None:
        if not self._shows_weights:
            unread = {name: found for name, found in parameters.items() if name not in self._weighed}
            self._weighed.update(unread)
            self.reader.read(self._ledger, unread, [WEIGHT_NORM], quietly=True)

    def _settle(self, parameters: dict[str, Tensor], reading: Ledger | None, into: Ledger) -> None:
        self.settled.update(parameters)
        if reading is None:
            return
        for channel, named in reading.entries.items():
            into.add_all(channel, {name: named[name] for name in parameters if name in named})
        into.placements.update({key: place for key, place in reading.placements.items() if key[1] in parameters})
        elsewhere = [name for name in parameters if name in self.consumed] if self.consumed else []
        if elsewhere and GRAD_NORM in self._channels[Source.PARAMETER_GRADIENT]:
            self.reader.note_consumed(elsewhere)

    def _read_gradients(self, gradients: dict[str, Tensor]) -> Ledger:
        ledger = Ledger()
        self.reader.read(ledger, gradients, self._channels[Source.PARAMETER_GRADIENT])
        return ledger

    def _weigh(self, parameters: dict[str, Tensor], again: bool = False) -> None:
        if not self._weighs:
            return
        parameters = {name: found for name, found in parameters.items() if again or name not in self._weighed}
        self._weighed.update(parameters)
        self.reader.read(self._ledger, parameters, self._channels[Source.WEIGHT], quietly=not self._shows_weights)
        for name, parameter in parameters.items() if self._updates else ():
            if parameter.requires_grad:
                values = topology.local(parameter)[0]
                self._before[name] = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)

    def _read_updates(self, parameters: dict[str, Tensor]) -> None:
        if not self._before:
            return
        changed = {name: topology.local(found) for name, found in parameters.items() if name in self._before}
        changes = {name: self._before.pop(name).sub_(values) for name, (values, _) in changed.items()}
        self.reader.read(self._ledger, changes, channels := self._channels[Source.UPDATE])
        places = {name: place for name, (_, place) in changed.items() if place is not None}
        self._ledger.placements.update({(channel, name): places[name] for channel in channels for name in places})


def _gradients_of(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: gradient for name, parameter in parameters.items() if (gradient := parameter.grad) is not None}


def _are_finite(gradients: Ledger) -> bool | None:
    """None where it cannot be told: only the host, holding whole gradients, can."""
    norms = gradients.entries.get(GRAD_NORM, {})
    parts = list(chain.from_iterable(norms.values()))
    if gradients.placements or any(isinstance(part, PendingCopy) for part in parts):
        return None
    return math.isfinite(sum(norms_of(parts)))
