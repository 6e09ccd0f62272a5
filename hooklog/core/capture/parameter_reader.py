"""Read many parameters or gradients at once, and say why where one cannot be read."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture.delivery import Delivery
from hooklog.core.model import topology
from hooklog.core.model.deepspeed import DeepSpeed
from hooklog.core.model.selection import Selection
from hooklog.core.reduce import layouts
from hooklog.probes.probe import Source
from hooklog.problems import Problems, listed
from hooklog.stats.ledger import Ledger

_IN_PIECES = {
    "FSDP1": "FSDP1 keeps parameters and gradients in pieces, so their figures are left out. Activations and output "
    "gradients are still recorded. DDP and FSDP2 are supported in full.",
    "DeepSpeed": "DeepSpeed keeps parameters and gradients in pieces, so their figures are left out. Activations are "
    "still recorded, and so are output gradients unless it scales the loss for fp16.",
}
_UNREADABLE = (
    "{name} is a {kind}, a tensor subclass whose values hooklog cannot read. Figures of such tensors are left out."
)
_CONSUMED = (
    "a backward reached {names} and left nothing in .grad, as when LOMO uses gradients up inside the backward or "
    "DeepSpeed ZeRO keeps them elsewhere. Their grad_norm is left out."
)

_readable: dict[type, bool] = {}


class ParameterReader:
    """One sample's way to the parameters that hooklog can read."""

    def __init__(self, selection: Selection, deepspeed: DeepSpeed, delivery: Delivery, problems: Problems) -> None:
        self.selection, self._deepspeed, self._problems = selection, deepspeed, problems
        self._delivery, self._measure = delivery, delivery.measure
        self.whole = True
        """No gradient has had to be left out."""

    def present(self, among: Collection[str] | None, but: set[str]) -> dict[str, Tensor]:
        """The recorded parameters that can be read. `among` holds slots' names."""
        slots = self.selection.parameters
        if but.issuperset(slots):
            return {}
        if but or among is not None:
            slots = {
                name: slot for name, slot in slots.items() if name not in but and (among is None or slot.name in among)
            }
        found = internals.parameters_in(slots)
        if not _all_have_values(found.values()):
            found = {name: parameter for name, parameter in found.items() if layouts.has_values(parameter)}
        is_engine = self._deepspeed.engine is not None and bool(found)
        if library := "DeepSpeed" if is_engine else internals.hidden_by(*found.values()):
            self.whole = False
            self._problems.warn(library, _IN_PIECES[library])
            return {name: one for name, one in found.items() if not (is_engine or internals.hidden_by(one))}
        return found

    def note_consumed(self, names: Sequence[str]) -> None:
        self.whole = False
        self._problems.warn("outside .grad", _CONSUMED.format(names=listed(names)))

    def read(self, source: Source, ledger: Ledger, tensors: Mapping[str, Tensor], quietly: bool = False) -> None:
        """Each reading replaces any earlier one of its name. `quietly` is for what the user did not ask to see."""
        if not (channels := self._delivery.probes.channels[source]):
            return
        if not set(map(type, tensors.values())).issubset(layouts.ORDINARY_TYPES):
            readable = {name: tensor for name, tensor in tensors.items() if self._can_read(name, tensor, quietly)}
            self.whole &= len(readable) == len(tensors) or not channels[0].is_gradient
            tensors = readable
        for named in filter(None, map(ledger.entries.get, channels)):
            for name in named.keys() & tensors.keys():
                del named[name]
        self._delivery.deliver_all(source, ledger, tensors)

    def _can_read(self, name: str, tensor: Tensor, quietly: bool) -> bool:
        """A quantized weight is often a wrapper that supports few operations, and must not cost the whole sample."""
        try:
            subclass = topology.local(tensor)[0]
        except topology.PartialTensorError:
            return True  # the delivery names it
        if (kind := type(subclass)) is Tensor:
            return True
        if kind not in _readable:
            try:
                self._measure.reader(subclass).values()
                self._measure.norms([subclass])
                _readable[kind] = True
            except Exception:
                _readable[kind] = False
        if not _readable[kind] and not quietly:
            self._problems.warn(kind, _UNREADABLE.format(name=name, kind=kind.__name__))
        return _readable[kind]


def _all_have_values(tensors: Collection[Tensor]) -> bool:
    """`layouts.has_values` with no call for each. False where it takes that to tell."""
    kinds = {(type(tensor), tensor.dtype, tensor.is_meta) for tensor in tensors}
    return all(
        kind in layouts.ORDINARY_TYPES and dtype is not torch.bool and not is_meta for kind, dtype, is_meta in kinds
    )
