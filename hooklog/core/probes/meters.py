"""What is measured of each tensor that a hook sees: all that `record` asks for, or one norm for the flight recorder."""

from typing import Protocol

from hooklog.config import Config
from hooklog.core.capture.calls import Source
from hooklog.core.reduce.measure import Reader
from hooklog.stats.readings import Channel, Ledger, Placement, is_surely_all_on
from hooklog.stats.records import Layer, Role

# GELU and SiLU never reach zero. A unit that stays between this and zero passes nothing of use.
_SMOOTH_FLOOR = -0.01

# Hooks use these for every tensor, and before Python 3.12 looking up an Enum's member is slow.
_OUTPUT, _OUTPUT_GRADIENT, _AFFINE, _SMOOTH = Source.OUTPUT, Source.OUTPUT_GRADIENT, Role.AFFINE, Role.SMOOTH_RECTIFIER

_HAVE_UNITS = (Role.AFFINE, Role.RECTIFIER, Role.SMOOTH_RECTIFIER)

CHANNELS = {
    Source.OUTPUT: (Channel.OUTPUT, Channel.OUTPUT_UNITS, Channel.OUTPUT_NORM),
    Source.INPUT: (Channel.INPUT,),
    Source.MODEL_INPUT: (Channel.MODEL_INPUT, Channel.MODEL_INPUT_NORM),
    Source.OUTPUT_GRADIENT: (Channel.OUTPUT_GRAD, Channel.OUTPUT_GRAD_NORM, Channel.GRAD_UNITS),
    Source.INPUT_GRADIENT: (Channel.INPUT_GRAD_NORM,),
}
"""All that some meter may write for each kind of tensor."""


class Meter(Protocol):
    wants_gradients: bool
    wants_inputs: bool

    def measure(
        self, kind: Source, ledger: Ledger, name: str, reader: Reader, place: Placement | None, layer: Layer | None
    ) -> None:
        """`layer` comes with outputs."""


class FullMeter:
    def __init__(self, config: Config) -> None:
        self._activations = "activations" in config.record
        self._norms = "gradients" in config.record
        self._histograms = "gradient_histograms" in config.record
        self._diagnoses = config.thresholds is not None
        self.wants_gradients = self._norms or self._histograms
        self.wants_inputs = "inputs" in config.record
        self._axis_by_shape: dict[tuple[int, ...], int] = {}
        self._may_be_dead: dict[str, tuple[int, int]] = {}
        """The rank and unit axis of each affine output whose gradient must settle the matter."""

    def measure(
        self, kind: Source, ledger: Ledger, name: str, reader: Reader, place: Placement | None, layer: Layer | None
    ) -> None:
        if kind is _OUTPUT:
            if self._activations and layer is not None:
                self._output(ledger, name, reader, place, layer)
        elif kind is _OUTPUT_GRADIENT:
            self._output_gradient(ledger, name, reader, place)
        elif kind is Source.INPUT:
            ledger.add(Channel.INPUT, name, reader.values(), place)
        elif kind is Source.INPUT_GRADIENT:
            ledger.add(Channel.INPUT_GRAD_NORM, name, reader.norm(), place)
        elif self._diagnoses:
            ledger.add(Channel.MODEL_INPUT, name, reader.values(), place)

    def _output(self, ledger: Ledger, name: str, reader: Reader, place: Placement | None, layer: Layer) -> None:
        has_units = layer.role in _HAVE_UNITS and (place is None or place.shards == 1)
        if has_units and (axis := self._unit_axis(layer, reader.shape)) is not None:
            units = reader.units(axis, _SMOOTH_FLOOR if layer.role is _SMOOTH else None, True)
            ledger.add(Channel.OUTPUT_UNITS, name, [units], place)
            if layer.role is _AFFINE and not is_surely_all_on(units):
                self._may_be_dead[name] = (len(reader.shape), axis)
        ledger.add(Channel.OUTPUT, name, reader.values(), place)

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

    def _output_gradient(self, ledger: Ledger, name: str, reader: Reader, place: Placement | None) -> None:
        if name in self._may_be_dead:
            rank, axis = self._may_be_dead[name]
            # A Linear's gradient may come in the shape of its base, with the leading axes joined.
            if len(reader.shape) == rank or (axis == -1 and len(reader.shape) == 2):
                ledger.add(Channel.GRAD_UNITS, name, [reader.units(axis, 0.0, self._histograms)], place)
        if self._histograms:
            ledger.add(Channel.OUTPUT_GRAD, name, reader.values(), place)
        if self._norms:
            ledger.add(Channel.OUTPUT_GRAD_NORM, name, reader.norm(), place)


class FlightMeter:
    wants_gradients = True
    wants_inputs = False

    def measure(
        self, kind: Source, ledger: Ledger, name: str, reader: Reader, place: Placement | None, layer: Layer | None
    ) -> None:
        ledger.add(_FLIGHT_CHANNELS[kind], name, reader.norm(), place)


_FLIGHT_CHANNELS = {
    Source.OUTPUT: Channel.OUTPUT_NORM,
    Source.MODEL_INPUT: Channel.MODEL_INPUT_NORM,
    Source.OUTPUT_GRADIENT: Channel.OUTPUT_GRAD_NORM,
}
