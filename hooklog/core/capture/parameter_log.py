"""The parameters' figures of one sample.

A parameter's own hook sees a partial, rank-local gradient, and by the optimizer's step it may be clipped. So
gradients are read when each backward ends, and the last reading counts once the parameter's optimizer steps.
"""

import math
from collections.abc import Collection
from itertools import chain

import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture.backward import Backward
from hooklog.core.model import topology
from hooklog.core.reduce import layouts
from hooklog.core.steps.clock import Targets
from hooklog.core.steps.tools import Tools
from hooklog.problems import listed
from hooklog.stats.readings import Channel, Ledger, PendingCopy, norms_of

_IN_PIECES = {
    "FSDP1": "FSDP1 keeps parameters and gradients in pieces, so their figures are left out. Activations and output "
    "gradients are still recorded. DDP and FSDP2 are supported in full.",
    "DeepSpeed": "DeepSpeed keeps parameters and gradients in pieces, so their figures are left out. Activations are "
    "still recorded, and so are output gradients unless it scales the loss for fp16.",
}
_UNREADABLE = (
    "{name} is a {kind}, a tensor subclass whose values hooklog cannot read. Figures of such tensors are left out."
)

_readable: dict[type, bool] = {}


class ParameterLog:
    def __init__(self, tools: Tools, ledger: Ledger, updated_by_hand: bool) -> None:
        """`ledger` takes weights and updates. Gradients go to whichever ledger has their loss scale."""
        self._tools, self._ledger, self._updated_by_hand = tools, ledger, updated_by_hand
        self._selection = tools.selection
        record = tools.config.record
        self._gradient_norms, self._gradient_values = "gradients" in record, "gradient_histograms" in record
        self._weights, self._updates = "weights" in record, "updates" in record
        self._latest: Ledger | None = None
        self._at_tick: Ledger | None = None
        self._before: dict[str, Tensor] = {}
        self._reached: set[str] = set()
        self._consumed: set[str] = set()
        self._copied: set[str] = set()
        self._weighed: set[str] = set()
        self.settled: set[str] = set()
        """Those whose figures are final."""
        self.whole = True

    @property
    def awaits_copy_back(self) -> bool:
        """An optimizer has updated copies, and the model's own parameters change when the loop copies them back."""
        return not self._copied.isdisjoint(self._before)

    def present(self, among: Collection[str] | None = None) -> dict[str, Tensor]:
        """The parameters that can be read and are not settled. `among` holds slots' names."""
        found: dict[str, Tensor] = {}
        if self.settled.issuperset(self._selection.parameters):
            return found
        keeper = None if self._tools.topology.deepspeed.engine is None else "DeepSpeed"
        for name, slot in self._selection.parameters.items():
            parameter = None if name in self.settled or not (among is None or slot.name in among) else slot.get()
            if parameter is None or not layouts.has_values(parameter):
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
        reached = self._named(backward.reached)
        self._reached |= reached | self._named(backward.unsure).intersection(gradients)
        self._consumed = reached.intersection(parameters).difference(gradients)
        self._latest = latest = self._read_gradients(gradients)
        if self._updated_by_hand:
            self._weigh(parameters)
        elif self._tools.config.thresholds is not None and (is_finite := _are_finite(latest)) is not True:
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
        if self._weights or self._updates:
            self._weigh(self.present(targets.names), again=True)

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
        if self._tools.config.thresholds is not None:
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
        if not self._weights:
            unread = {name: found for name, found in parameters.items() if name not in self._weighed}
            self._weighed.update(unread)
            self._read(self._ledger, unread, Channel.WEIGHT_NORM, None)

    def _settle(self, parameters: dict[str, Tensor], reading: Ledger | None, into: Ledger) -> None:
        self.settled.update(parameters)
        if reading is None:
            return
        for channel, named in reading.entries.items():
            into.add_all(channel, {name: named[name] for name in parameters if name in named})
        into.placements.update({key: place for key, place in reading.placements.items() if key[1] in parameters})
        elsewhere = [name for name in parameters if name in self._consumed] if self._consumed else []
        if elsewhere and self._gradient_norms:
            self.whole = False
            self._tools.problems.warn(
                "outside .grad",
                f"a backward reached {listed(elsewhere)} and left nothing in .grad, as when LOMO uses gradients up "
                "inside the backward or DeepSpeed ZeRO keeps them elsewhere. Their grad_norm is left out.",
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
        is_wanted = norms is not Channel.WEIGHT_NORM or self._weights
        for name, tensor in tensors.items():
            try:
                pieces[name], place = topology.local(tensor)
            except topology.PartialTensorError:
                self.whole = False
                self._tools.problems.warn("partial", topology.PARTIAL.format(name=name))
                continue
            if type(pieces[name]) is not Tensor and not self._can_read(name, pieces[name], is_wanted):
                del pieces[name]
                self.whole &= norms is not Channel.PARAMETER_GRAD_NORM
            elif place is not None:
                places[name] = place
        measure = self._tools.measure
        if norms is not None:
            ledger.add_all(norms, dict(zip(pieces, measure.norms(pieces.values()))))
            ledger.placements.update({(norms, name): place for name, place in places.items()})
        if values is not None:
            for name, piece in pieces.items():
                ledger.add(values, name, measure.reader(piece).values(), places.get(name))

    def _can_read(self, name: str, subclass: Tensor, is_wanted: bool) -> bool:
        """A quantized weight is often a wrapper that supports few operations, and must not cost the whole sample."""
        kind = type(subclass)
        if kind not in _readable:
            try:
                self._tools.measure.reader(subclass).values()
                self._tools.measure.norms([subclass])
                _readable[kind] = True
            except Exception:
                _readable[kind] = False
        if not _readable[kind] and is_wanted:
            self._tools.problems.warn(kind, _UNREADABLE.format(name=name, kind=kind.__name__))
        return _readable[kind]


def _gradients_of(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: gradient for name, parameter in parameters.items() if (gradient := parameter.grad) is not None}


def _are_finite(gradients: Ledger) -> bool | None:
    """None where it cannot be told: only the host, holding whole gradients, can."""
    norms = gradients.entries.get(Channel.PARAMETER_GRAD_NORM, {})
    parts = list(chain.from_iterable(norms.values()))
    if gradients.placements or any(isinstance(part, PendingCopy) for part in parts):
        return None
    return math.isfinite(sum(norms_of(parts)))
