"""Hand a tensor to the probes that want its source, and keep what they take. It knows no statistic."""

from collections.abc import Mapping
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hooklog.core.model import topology
from hooklog.core.reduce import layouts
from hooklog.core.reduce.measure import Measure
from hooklog.probes.probe import CannotTakeError, Context, Source, TensorProbe
from hooklog.probes.registry import Probes
from hooklog.problems import Problems
from hooklog.stats.ledger import Channel, Ledger, Placement
from hooklog.stats.records import Layer

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Delivery:
    """One sample's probes, and the way to them."""

    def __init__(self, probes: Probes, measure: Measure, problems: Problems) -> None:
        self.probes, self.measure, self._problems = probes, measure, problems
        self._kernel_reader, self._measurers, self._taking = measure.kernel_reader, probes.measurers, probes.taking
        self.incomplete: set[tuple[Channel[Any], str]] = set()
        """Entries that lack a part, and must not be written."""

    def deliver(
        self,
        source: Source,
        ledger: Ledger,
        name: str,
        tensor: Tensor,
        place: Placement | None = None,
        layer: Layer | None = None,
        beside: Mapping[str, Any] = _NOTHING,
    ) -> None:
        """No reference to the tensor is kept. One that cannot be measured costs only its own figures."""
        try:
            if measurers := self._measurers[source]:
                if (reader := self._kernel_reader(tensor)) is None:
                    values, own_place = topology.local(tensor)
                    reader, place = self.measure.reader(values), own_place or place
                for measure in measurers:
                    measure(source, ledger, name, reader, place, layer)
            if self._taking[source]:
                self._hand_over(source, ledger, name, tensor, place, layer, beside)
        except topology.PartialTensorError:
            self.lose(source, name)
            self._problems.warn("partial", topology.PARTIAL.format(name=name))
        except Exception as error:
            self.lose(source, name)
            self._problems.fail_now("measuring a tensor", error, subject=name)

    def deliver_all(self, source: Source, ledger: Ledger, tensors: Mapping[str, Tensor | float]) -> None:
        """`deliver` for tensors that come once in a step. Where only their norms are wanted, one launch serves all."""
        channels = self.probes.channels[source]
        if not self.probes.want_only_norms(source):
            for name, tensor in tensors.items():
                self.deliver(source, ledger, name, tensor)  # type: ignore[arg-type]
            return
        pieces: dict[str, Any] = dict(tensors)
        for name, tensor in tensors.items() if channels else ():
            if type(tensor) is float:
                ledger.entries[channels[0]][name] = [pieces.pop(name)]
            elif type(tensor) is not Tensor or tensor.requires_grad:
                self._take_local_piece(source, ledger, name, pieces)
        for channel in channels if pieces else ():
            ledger.entries[channel].update(zip(pieces, self.measure.norms(pieces.values())))

    def _take_local_piece(self, source: Source, ledger: Ledger, name: str, pieces: dict[str, Tensor]) -> None:
        try:
            pieces[name], place = topology.local(pieces[name])
        except topology.PartialTensorError:
            del pieces[name]
            self.lose(source, name)
            return self._problems.warn("partial", topology.PARTIAL.format(name=name))
        if place is not None:
            ledger.placements.update({(channel, name): place for channel in self.probes.channels[source]})

    def lose(self, source: Source, name: str) -> None:
        self.incomplete.update((channel, name) for channel in self.probes.channels[source])
        self.incomplete.update((probe.channel, probe.key(name)) for probe in self._taking[source])

    def _hand_over(
        self,
        source: Source,
        ledger: Ledger,
        name: str,
        tensor: Tensor,
        place: Placement | None,
        layer: Layer | None,
        beside: Mapping[str, Any],
    ) -> None:
        values, own_place = topology.local(tensor)
        place, device = own_place or place, values.device.type
        beside = {key: topology.local(one)[0] if isinstance(one, Tensor) else one for key, one in beside.items()}
        context = Context(name, layer, place is not None and place.shards > 1, beside)
        is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        with torch.no_grad(), torch.autocast(device, enabled=False) if is_cast else nullcontext():
            dense = layouts.for_probes(values)
            for probe in self._taking[source]:
                if dense.dtype not in layouts.PLAIN_FLOATS and not probe.takes_integers:
                    continue
                try:
                    if readings := self._take(probe, dense, context, beside):
                        ledger.add(probe.channel, probe.key(name), readings, place)
                except CannotTakeError as refusal:
                    self.incomplete.add((probe.channel, probe.key(name)))
                    self._problems.warn(str(refusal), str(refusal))
                except Exception as error:
                    self.incomplete.add((probe.channel, probe.key(name)))
                    self._problems.fail_now("measuring a tensor", error, subject=name)

    def _take(self, probe: TensorProbe, tensor: Tensor, context: Context, beside: Mapping[str, Any]) -> list[Any]:
        context.beside = beside
        context.survey = probe.survey(tensor, context)
        alike = {key: one for key, one in beside.items() if isinstance(one, Tensor) and one.shape == tensor.shape}
        readings: list[Any] = []
        # On the host, small arrays that stayed alive between the pieces would keep the heap from reusing their memory.
        as_lists = probe.in_pieces and tensor.is_cpu
        for piece, *others in layouts.pieces(tensor, *alike.values()) if probe.in_pieces else [[tensor]]:
            context.beside = {**beside, **dict(zip(alike, others))} if others else beside
            if (small := probe.take(piece, context)) is not None:
                small = small if isinstance(small, Tensor) else torch.stack(tuple(small))
                readings.append(small.tolist() if as_lists else self.measure.copy(small))
                del small
        return [np.array(reading, np.float64) for reading in readings] if as_lists else readings
