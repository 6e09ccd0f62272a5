"""Read many parameters or gradients at once, and say why where one cannot be read."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from hooklog.core import internals
from hooklog.core.model import topology
from hooklog.core.model.deepspeed import DeepSpeed
from hooklog.core.model.selection import Selection
from hooklog.core.reduce import layouts
from hooklog.core.reduce.measure import Measure
from hooklog.problems import Problems, listed
from hooklog.stats.accumulators import NORM
from hooklog.stats.ledger import Channel, Ledger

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
    def __init__(self, selection: Selection, deepspeed: DeepSpeed, measure: Measure, problems: Problems) -> None:
        self.selection, self._deepspeed, self._measure, self._problems = selection, deepspeed, measure, problems
        self.whole = True
        """No gradient has had to be left out."""

    def present(self, among: Collection[str] | None, but: set[str]) -> dict[str, Tensor]:
        """The recorded parameters that can be read. `among` holds slots' names."""
        found: dict[str, Tensor] = {}
        if but.issuperset(self.selection.parameters):
            return found
        keeper = None if self._deepspeed.engine is None else "DeepSpeed"
        for name, slot in self.selection.parameters.items():
            parameter = None if name in but or not (among is None or slot.name in among) else slot.get()
            if parameter is None or not layouts.has_values(parameter):
                continue
            if (library := keeper or internals.hidden_by(parameter)) is None:
                found[name] = parameter
                continue
            self.whole = False
            self._problems.warn(library, _IN_PIECES[library])
        return found

    def note_consumed(self, names: Sequence[str]) -> None:
        self.whole = False
        self._problems.warn("outside .grad", _CONSUMED.format(names=listed(names)))

    def read(
        self, ledger: Ledger, tensors: Mapping[str, Tensor], channels: Sequence[Channel[Any]], quietly: bool = False
    ) -> None:
        """Each reading replaces any earlier one of its name. `quietly` is for what the user did not ask to see."""
        pieces, places = {}, {}
        for name, tensor in tensors.items() if channels else ():
            try:
                pieces[name], place = topology.local(tensor)
            except topology.PartialTensorError:
                self.whole = False
                self._problems.warn("partial", topology.PARTIAL.format(name=name))
                continue
            if type(pieces[name]) is not Tensor and not self._can_read(name, pieces[name], quietly):
                del pieces[name]
                self.whole &= not channels[0].is_gradient
            elif place is not None:
                places[name] = place
        for channel in channels if pieces else ():
            if channel.accumulator is NORM:
                ledger.entries[channel].update(zip(pieces, self._measure.norms(pieces.values())))
            else:
                ledger.entries[channel].update({name: self._measure.reader(pieces[name]).values() for name in pieces})
            ledger.placements.update({(channel, name): place for name, place in places.items()})

    def _can_read(self, name: str, subclass: Tensor, quietly: bool) -> bool:
        """A quantized weight is often a wrapper that supports few operations, and must not cost the whole sample."""
        kind = type(subclass)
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
