"""Which of each layer's features or channels never came on in the step."""

import numpy as np

from hooklog.probes.probe import Figures, Probe, Seen, Settings, Source, Truth
from hooklog.probes.unit_axes import UnitAxes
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
    """Looks at each unit's output, and at its gradient where the output leaves a doubt."""

    record = "activations"
    metrics = (metrics.DEAD_UNITS,)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._with_gradient_values = "gradient_histograms" in settings.record
        self.takes = {Source.OUTPUT: (OUTPUT_UNITS,)}
        if self._with_gradient_values or "gradients" in settings.record:
            self.takes = {**self.takes, Source.OUTPUT_GRADIENT: (GRAD_UNITS,)}
        self._unit_axis = UnitAxes().of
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

    @staticmethod
    def reference(seen: Seen) -> Truth:
        """For outputs whose units come last, and not for a smooth rectifier's."""
        outputs, gradients = (
            np.concatenate([call.reshape(-1, call.shape[-1]) for call in seen[source]])
            for source in (Source.OUTPUT, Source.OUTPUT_GRADIENT)
        )
        is_rectified = outputs.min() >= 0
        return {metrics.DEAD_UNITS: np.mean((outputs <= 0).all(0) & (is_rectified | (gradients == 0).all(0)))}
