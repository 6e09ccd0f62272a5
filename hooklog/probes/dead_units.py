"""Which of each layer's features or channels never came on in the step."""

import numpy as np

from hooklog.config import Config
from hooklog.probes.probe import Figures, Probe, Source
from hooklog.schema import metrics
from hooklog.stats.accumulators import UNITS, is_surely_all_on
from hooklog.stats.ledger import Channel, Ledger, Placement
from hooklog.stats.readings import Reader
from hooklog.stats.records import Layer, Report, Role

OUTPUT_UNITS = Channel("output units", UNITS)
GRAD_UNITS = Channel("gradient units", UNITS, is_gradient=True)

# GELU and SiLU never reach zero. A unit that stays between this and zero passes nothing of use.
_SMOOTH_FLOOR = -0.01
# Hooks use these for every tensor, and before Python 3.12 looking up an Enum's member is slow.
_AFFINE, _SMOOTH = Role.AFFINE, Role.SMOOTH_RECTIFIER
_HAVE_UNITS = (_AFFINE, Role.RECTIFIER, _SMOOTH)


class UnitActivity(Probe):
    record = "activations"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._with_gradient_values = "gradient_histograms" in config.record
        self.takes = {Source.OUTPUT: (OUTPUT_UNITS,)}
        if self._with_gradient_values or "gradients" in config.record:
            self.takes = {**self.takes, Source.OUTPUT_GRADIENT: (GRAD_UNITS,)}
        self._axis_by_shape: dict[tuple[int, ...], int] = {}
        self._may_be_dead: dict[str, tuple[int, int]] = {}
        """The rank and unit axis of each affine output whose gradient must settle the matter."""

    def measure(
        self, source: Source, ledger: Ledger, name: str, reader: Reader, place: Placement | None, layer: Layer | None
    ) -> None:
        if layer is not None:
            has_units = layer.role in _HAVE_UNITS and (place is None or place.shards == 1)
            if has_units and (axis := self._unit_axis(layer, reader.shape)) is not None:
                units = reader.units(axis, _SMOOTH_FLOOR if layer.role is _SMOOTH else None, True)
                ledger.add(OUTPUT_UNITS, name, [units], place)
                if layer.role is _AFFINE and not is_surely_all_on(units):
                    self._may_be_dead[name] = (len(reader.shape), axis)
        elif name in self._may_be_dead:
            rank, axis = self._may_be_dead[name]
            # A Linear's gradient may come in the shape of its base, with the leading axes joined.
            if len(reader.shape) == rank or (axis == -1 and len(reader.shape) == 2):
                ledger.add(GRAD_UNITS, name, [reader.units(axis, 0.0, self._with_gradient_values)], place)

    def _unit_axis(self, layer: Layer, shape: tuple[int, ...]) -> int | None:
        """The axis of features or channels, where dead units have a meaning."""
        if len(shape) < 2 or len(shape) < -(layer.unit_axis or 0):
            return None
        if layer.unit_axis is not None:
            if len(shape) > 2 and len(self._axis_by_shape) < 1000:
                self._axis_by_shape[shape] = layer.unit_axis
            return layer.unit_axis
        # An activation function has the units of the layer that fed it. Three dimensions alone are ambiguous.
        return self._axis_by_shape.get(shape, None if len(shape) == 3 else 1)

    @staticmethod
    def figures(report: Report) -> Figures:
        shares = {}
        for name, on in report[OUTPUT_UNITS].items():
            count = np.count_nonzero(on)
            if count < on.size and report.facts.outputs[name].layer.role is _AFFINE:
                # Never positive is no fault in itself (logits are often so): no gradient must pass, too.
                passing = report[GRAD_UNITS].get(name)
                if passing is None or passing.size != on.size:
                    continue
                count = np.count_nonzero(on | passing)
            if on.size:
                shares[name] = 1 - int(count) / on.size
        yield metrics.DEAD_UNITS, shares
