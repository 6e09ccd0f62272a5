"""The parameters' figures of one sample.

A parameter's own hook sees a partial, rank-local gradient, and by the optimizer's step it may be clipped. So
gradients are read when each backward ends, and the last reading counts once the parameter's optimizer steps.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hooklog.core.capture.delivery import Delivery
from hooklog.core.capture.fate import BackwardPass
from hooklog.core.capture.parameter_reader import ParameterReader
from hooklog.core.model import topology
from hooklog.probes.probe import Source
from hooklog.stats.ledger import Ledger


@dataclass
class Targets:
    """The model's parameters that one optimizer updates, by their slots' names."""

    held: dict[str, Tensor] = field(default_factory=dict)
    copied: set[str] = field(default_factory=set)
    """Parameters that no optimizer holds, of which this one seems to hold copies: master or offloaded weights."""
    copies: list[Tensor] = field(default_factory=list)

    @property
    def names(self) -> Collection[str]:
        return self.held.keys() | self.copied if self.copied else self.held.keys()


class ParameterLog:
    """Reads one sample's parameters and their gradients, each at the moment when it is true."""

    def __init__(self, reader: ParameterReader, delivery: Delivery, ledger: Ledger, updated_by_hand: bool) -> None:
        """`ledger` takes weights and updates. Gradients go to whichever ledger has their loss scale."""
        self.reader, self._selection, self._delivery, self._ledger = reader, reader.selection, delivery, ledger
        self._updated_by_hand, probes = updated_by_hand, delivery.probes
        self._weighs, self._updates = probes.want(Source.WEIGHT), probes.want(Source.UPDATE)
        self.wants_stepped = probes.want(Source.STEPPED_GRADIENT)
        self._copy_names: dict[int, str] = {}
        self.latest: Ledger | None = None
        """The gradients as they were last read."""
        self._at_tick: Ledger | None = None
        self._before: dict[str, Tensor] = {}
        self._reached: set[str] = set()
        self.consumed: set[str] = set()
        """The parameters that the last backward reached, and left no gradient in."""
        self._unknown: set[str] = set()
        """The parameters whose gradient is no longer what was last read."""
        self._copied: set[str] = set()
        self._weighed: set[str] = set()
        self.settled: set[str] = set()
        """The parameters whose figures are final."""

    @property
    def awaits_copy_back(self) -> bool:
        """An optimizer has updated copies, and the model's own parameters change when the loop copies them back."""
        return not self._copied.isdisjoint(self._before)

    def present(self, among: Collection[str] | None = None) -> dict[str, Tensor]:
        """The parameters that can be read and are not settled. `among` holds slots' names."""
        return self.reader.present(among, but=self.settled)

    def backward_ended(self, backward: BackwardPass) -> None:
        self.latest, self._unknown = None, set()
        parameters = self.present()
        gradients = _gradients_of(parameters)
        reached = self._named(backward.reached)
        self._reached |= reached | self._named(backward.held).intersection(gradients)
        self.consumed = reached.intersection(parameters).difference(gradients)
        self.latest = self._read_gradients(gradients)
        if self._updated_by_hand:
            self._weigh(parameters)

    def lose_gradients(self) -> None:
        """What the last backward left was not seen in time."""
        self.latest, self._unknown = None, set(self._selection.parameters)

    def _named(self, slots: Collection[str]) -> set[str]:
        return {name for name, slot in self._selection.parameters.items() if slot.name in slots} if slots else set()

    def update_begins(self, targets: Targets, gradients_set_by_hand: bool, are_mixed: bool) -> None:
        """`are_mixed` says that the loop has added to what a backward left. It may have clipped the sum since."""
        cleared = {name for name, parameter in targets.held.items() if parameter.grad is None}
        self._unknown |= self._named(targets.names) if are_mixed else set()
        if cleared and self.latest is not None:
            for name in self._named(cleared):
                for named in self.latest.entries.values():
                    named.pop(name, None)
        if gradients_set_by_hand:
            self.latest = self._read_gradients(_gradients_of(self.present(targets.names)))
        if self._weighs:
            self._weigh(self.present(targets.names), again=True)

    def read_stepped(self, targets: Targets, stepping: Collection[int], into: Ledger) -> None:
        """`stepping` holds the ids of the tensors that an optimizer is about to update."""
        tensors = self.present(targets.held)
        for copy in targets.copies:
            tensors[self._copy_names.setdefault(id(copy), f"copy {len(self._copy_names)}")] = copy
        given = _gradients_of({name: tensor for name, tensor in tensors.items() if id(tensor) in stepping})
        self.reader.read(Source.STEPPED_GRADIENT, into, given)

    def update_ended(self, optimizer: Any, targets: Targets, gradients: Ledger, stepped: bool) -> None:
        parameters = self.present(targets.names)
        if stepped and self._delivery.probes.want(Source.OPTIMIZER_STATE):
            self._read_state(optimizer, parameters)
        self._settle(parameters, self.latest, gradients)
        self._copied |= self._named(targets.copied).intersection(parameters)
        if stepped:
            parameters = {name: found for name, found in parameters.items() if name not in self._copied}
            self._read_updates(parameters)
        for name in self._before.keys() & parameters:
            del self._before[name]

    def _read_state(self, optimizer: Any, parameters: dict[str, Tensor]) -> None:
        groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
        for name, gradient in _gradients_of(parameters).items():
            state = getattr(optimizer, "state", {}).get(parameters[name], {})
            beside = {**groups.get(id(parameters[name]), {}), **state, "optimizer": type(optimizer).__name__}
            self._delivery.deliver(Source.OPTIMIZER_STATE, self._ledger, name, gradient, beside=beside)

    def clock_ticked(self) -> None:
        self._at_tick = self.latest

    def finish(self, unclaimed: Collection[str], gradients: Ledger) -> frozenset[str]:
        """Settle the parameters that no optimizer holds, and give those of them that a backward reached."""
        self._weigh(self.present())
        parameters = self.present(unclaimed) if unclaimed else {}
        self._settle(parameters, self._at_tick or self.latest, gradients)
        if self._updated_by_hand:
            self._read_updates(parameters)
        self._read_updates(self.look_up(self._copied))
        self._before = {}
        return frozenset(self._reached.intersection([*parameters, *self._copied]))

    def unreached(self) -> frozenset[str]:
        return frozenset(
            name for name, found in self.look_up(self.settled - self._reached).items() if found.requires_grad
        )

    def look_up(self, names: Collection[str]) -> dict[str, Tensor]:
        slots = self._selection.parameters
        return {name: found for name in names if name in slots and (found := slots[name].get()) is not None}

    def _settle(self, parameters: dict[str, Tensor], reading: Ledger | None, into: Ledger) -> None:
        self.settled.update(parameters)
        for name in self._unknown.intersection(parameters):
            self._delivery.lose(Source.PARAMETER_GRADIENT, name)
        if reading is None:
            return
        for channel, named in reading.entries.items():
            into.add_all(channel, {name: named[name] for name in parameters if name in named})
        into.placements.update({key: place for key, place in reading.placements.items() if key[1] in parameters})
        elsewhere = [name for name in parameters if name in self.consumed] if self.consumed else []
        if elsewhere and self._delivery.probes.want(Source.PARAMETER_GRADIENT):
            self.reader.note_consumed(elsewhere)

    def _read_gradients(self, gradients: dict[str, Tensor]) -> Ledger:
        ledger = Ledger()
        self.reader.read(Source.PARAMETER_GRADIENT, ledger, gradients)
        return ledger

    def _weigh(self, parameters: dict[str, Tensor], again: bool = False) -> None:
        if not self._weighs:
            return
        parameters = {name: found for name, found in parameters.items() if again or name not in self._weighed}
        self._weighed.update(parameters)
        self.reader.read(Source.WEIGHT, self._ledger, parameters)
        for name, parameter in parameters.items() if self._updates else ():
            if parameter.requires_grad:
                values = topology.local(parameter)[0]
                self._before[name] = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)

    def _read_updates(self, parameters: dict[str, Tensor]) -> None:
        if not self._before:
            return
        changed = {name: topology.local(found) for name, found in parameters.items() if name in self._before}
        changes = {name: self._before.pop(name).sub_(values) for name, (values, _) in changed.items()}
        self.reader.read(Source.UPDATE, self._ledger, changes)
        channels = self._delivery.probes.channels[Source.UPDATE]
        places = {name: place for name, (_, place) in changed.items() if place is not None}
        self._ledger.placements.update({(channel, name): places[name] for channel in channels for name in places})


def _gradients_of(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: gradient for name, parameter in parameters.items() if (gradient := parameter.grad) is not None}
