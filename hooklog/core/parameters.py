"""The parameters' figures of one sample.

A parameter's own hook sees a partial, rank-local gradient, and by the optimizer's step it may be clipped. So
gradients are read when each backward ends, and the last reading counts once the parameter's optimizer steps.
"""

import math
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hooklog.core import internals, layouts, topology
from hooklog.core.backward import Backward
from hooklog.core.tools import Tools
from hooklog.core.updates import parameter_ids
from hooklog.figures.readings import Channel, Ledger
from hooklog.problems import listed

_IN_PIECES = {
    "FSDP1": "FSDP1 keeps parameters and gradients in pieces, so their figures are left out. Activations and output "
    "gradients are still recorded. DDP and FSDP2 are supported in full.",
    "DeepSpeed": "DeepSpeed keeps parameters and gradients in pieces, so their figures are left out. Activations are "
    "still recorded, and so are output gradients unless it scales the loss for fp16.",
}


class ParameterLog:
    def __init__(self, tools: Tools, ledger: Ledger, updated_by_hand: bool) -> None:
        """`ledger` takes weights and updates. Gradients go to whichever ledger has their loss scale."""
        self._tools, self._ledger, self._updated_by_hand = tools, ledger, updated_by_hand
        self._slots = tools.selection.parameters
        record = tools.config.record
        self._gradient_norms, self._gradient_values = "gradients" in record, "gradient_histograms" in record
        self._weights, self._updates = "weights" in record, "updates" in record
        self._latest: Ledger | None = None
        self._at_tick: Ledger | None = None
        self._before: dict[str, Tensor] = {}
        self._reached: set[str] = set()
        self._weighed: set[str] = set()
        self.settled: set[str] = set()
        """Those whose figures are final."""
        self.whole = True

    def present(self, optimizers: Iterable[Any] | None = None) -> dict[str, Tensor]:
        """The parameters that can be read and are not settled. With `optimizers`, only theirs."""
        found: dict[str, Tensor] = {}
        if len(self.settled) == len(self._slots):
            return found
        owned = None if optimizers is None else parameter_ids(*optimizers)
        keeper = None if self._tools.topology.deepspeed.engine is None else "DeepSpeed"
        for name, slot in self._slots.items():
            parameter = None if name in self.settled else slot.get()
            if parameter is None or not (owned is None or id(parameter) in owned) or not layouts.has_values(parameter):
                continue
            if (library := keeper or internals.hidden_by(parameter)) is None:
                found[name] = parameter
                continue
            self.whole = False
            self._tools.problems.warn(library, _IN_PIECES[library])
        return found

    def backward_ended(self, backward: Backward) -> None:
        self._latest = None
        parameters = self.present()
        gradients = _gradients_of(parameters)
        self._reached.update(
            name
            for name, parameter in parameters.items()
            if id(parameter) in backward.reached or (name in gradients and not self._tools.leaf_hooks.sees(parameter))
        )
        self._latest = latest = self._read_gradients(gradients)
        if self._updated_by_hand:
            self._weigh(parameters)
        elif self._tools.config.thresholds is not None and not self._weights and _may_be_nonfinite(latest):
            # To tell a NaN that lay in a parameter from one that a layer made.
            unread = {name: found for name, found in parameters.items() if name not in self._weighed}
            self._weighed.update(unread)
            self._read(self._ledger, unread, Channel.WEIGHT_NORM, None)

    def update_begins(self, optimizer: Any, gradients_set_by_hand: bool) -> None:
        if gradients_set_by_hand:
            self._latest = self._read_gradients(_gradients_of(self.present([optimizer])))
        if self._weights or self._updates:
            self._weigh(self.present([optimizer]), again=True)

    def update_ended(self, optimizer: Any, gradients: Ledger, stepped: bool) -> None:
        parameters = self.present([optimizer])
        self._settle(parameters, self._latest, gradients)
        if stepped:
            self._read_updates(parameters)
        for name in self._before.keys() & parameters:
            del self._before[name]

    def clock_ticked(self) -> None:
        self._at_tick = self._latest

    def finish(self, names: Collection[str], gradients: Ledger) -> frozenset[str]:
        """Settle `names`, which no optimizer has updated. Those among them that have a gradient come back."""
        present = self.present()
        self._weigh(present)
        parameters = {name: present[name] for name in names if name in present}
        self._settle(parameters, self._at_tick or self._latest, gradients)
        if self._updated_by_hand:
            self._read_updates(parameters)
        self._before = {}
        return frozenset(name for name in parameters if name in self._reached)

    def unreached(self) -> frozenset[str]:
        slots = self._slots
        return frozenset(
            name for name in self.settled - self._reached if getattr(slots[name].get(), "requires_grad", False)
        )

    def _settle(self, parameters: dict[str, Tensor], reading: Ledger | None, into: Ledger) -> None:
        self.settled.update(parameters)
        if reading is None:
            return
        for channel, named in reading.entries.items():
            into.add_all(channel, {name: named[name] for name in parameters if name in named})
        into.placements.update({key: place for key, place in reading.placements.items() if key[1] in parameters})
        read = reading.entries.get(Channel.PARAMETER_GRAD_NORM, {})
        elsewhere = [
            name
            for name, found in parameters.items()
            if name in self._reached and name not in read and found.grad is None
        ]
        if elsewhere and self._gradient_norms:
            self.whole = False
            self._tools.problems.warn(
                "outside .grad",
                f"a backward reached {listed(elsewhere)} and left nothing in .grad, as when DeepSpeed ZeRO keeps "
                "gradients elsewhere. Their grad_norm is left out.",
            )

    def _read_gradients(self, gradients: dict[str, Tensor]) -> Ledger:
        ledger = Ledger()
        norms = Channel.PARAMETER_GRAD_NORM if self._gradient_norms else None
        self._read(ledger, gradients, norms, Channel.PARAMETER_GRAD if self._gradient_values else None)
        return ledger

    def _weigh(self, parameters: dict[str, Tensor], again: bool = False) -> None:
        if not (self._weights or self._updates):
            return
        parameters = {name: found for name, found in parameters.items() if again or name not in self._weighed}
        for name in self._weighed.intersection(parameters):
            for channel in (Channel.WEIGHT_NORM, Channel.WEIGHT):
                self._ledger.entries[channel].pop(name, None)
        self._weighed.update(parameters)
        self._read(self._ledger, parameters, Channel.WEIGHT_NORM, Channel.WEIGHT if self._weights else None)
        for name, parameter in parameters.items() if self._updates else ():
            if parameter.requires_grad:
                values = topology.local(parameter)[0]
                self._before[name] = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)

    def _read_updates(self, parameters: dict[str, Tensor]) -> None:
        if not self._before:
            return
        changed = {name: topology.local(found) for name, found in parameters.items() if name in self._before}
        changes = [self._before.pop(name).sub_(values) for name, (values, _) in changed.items()]
        for (name, (_, place)), norm in zip(changed.items(), self._tools.measure.norms(changes)):
            self._ledger.add(Channel.UPDATE_NORM, name, norm, place)

    def _read(self, ledger: Ledger, tensors: dict[str, Tensor], norms: Channel | None, values: Channel | None) -> None:
        pieces, places = {}, {}
        for name, tensor in tensors.items():
            try:
                pieces[name], place = topology.local(tensor)
            except topology.PartialTensorError:
                self.whole = False
                self._tools.problems.warn("partial", topology.PARTIAL.format(name=name))
                continue
            if place is not None:
                places[name] = place
        measure = self._tools.measure
        if norms is not None:
            ledger.add_all(norms, dict(zip(pieces, measure.norms(pieces.values()))))
            ledger.placements.update({(norms, name): place for name, place in places.items()})
        if values is not None:
            for name, piece in pieces.items():
                ledger.add(values, name, measure.reader(piece).values(), places.get(name))


def _gradients_of(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: gradient for name, parameter in parameters.items() if (gradient := parameter.grad) is not None}


def _may_be_nonfinite(gradients: Ledger) -> bool:
    """Only the host, holding whole gradients, can rule it out."""
    norms = gradients.entries.get(Channel.PARAMETER_GRAD_NORM, {})
    parts = list(chain.from_iterable(norms.values()))
    return bool(gradients.placements) or not (set(map(type, parts)) <= {float} and math.isfinite(sum(parts)))
