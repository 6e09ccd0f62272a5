"""What is measured of each tensor that a hook sees: all that `record` asks for, or one norm for the flight recorder."""

from typing import Protocol

from torch import Tensor

from hooklog.config import Config
from hooklog.core import layouts
from hooklog.core.calls import Kind
from hooklog.core.measure import Measure
from hooklog.figures.readings import Channel, Later, Ledger, Placement, Units, Values, host
from hooklog.figures.records import Layer, Role

# GELU and SiLU never reach zero. A unit that stays between this and zero passes nothing of use.
_SMOOTH_FLOOR = -0.01


_HAVE_UNITS = (Role.AFFINE, Role.RECTIFIER, Role.SMOOTH_RECTIFIER)

CHANNELS = {
    Kind.OUTPUT: (Channel.OUTPUT, Channel.OUTPUT_UNITS, Channel.OUTPUT_NORM),
    Kind.INPUT: (Channel.INPUT,),
    Kind.MODEL_INPUT: (Channel.MODEL_INPUT, Channel.MODEL_INPUT_NORM),
    Kind.OUTPUT_GRADIENT: (Channel.OUTPUT_GRAD, Channel.OUTPUT_GRAD_NORM, Channel.GRAD_UNITS),
    Kind.INPUT_GRADIENT: (Channel.INPUT_GRAD_NORM,),
}
"""All that some meter may write for each kind of tensor."""


class Meter(Protocol):
    wants_gradients: bool
    wants_inputs: bool

    def measure(
        self, kind: Kind, ledger: Ledger, name: str, tensor: Tensor, place: Placement | None, layer: Layer | None
    ) -> None:
        """The tensor is detached and local. `layer` comes with outputs."""


class FullMeter:
    def __init__(self, measure: Measure, config: Config) -> None:
        self._measure = measure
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
        self, kind: Kind, ledger: Ledger, name: str, tensor: Tensor, place: Placement | None, layer: Layer | None
    ) -> None:
        if kind is Kind.OUTPUT:
            if self._activations and layer is not None:
                self._output(ledger, name, tensor, place, layer)
        elif kind is Kind.OUTPUT_GRADIENT:
            self._output_gradient(ledger, name, tensor, place)
        elif kind is Kind.INPUT:
            ledger.add(Channel.INPUT, name, self._measure.values(tensor), place)
        elif kind is Kind.INPUT_GRADIENT:
            ledger.add(Channel.INPUT_GRAD_NORM, name, self._measure.norm(tensor), place)
        elif self._diagnoses:
            ledger.add(Channel.MODEL_INPUT, name, self._measure.values(tensor), place)

    def _output(self, ledger: Ledger, name: str, tensor: Tensor, place: Placement | None, layer: Layer) -> None:
        readings = self._measure.values(tensor)
        ledger.add(Channel.OUTPUT, name, readings, place)
        if place is not None and place.shards > 1:
            return
        axis = self._unit_axis(layer, tensor)
        if axis is None:
            return
        floor = _SMOOTH_FLOOR if layer.role is Role.SMOOTH_RECTIFIER else None
        first = readings[0]
        if isinstance(first, Values) and first.figures is None and first.size == tensor.numel():
            units = Units(first.draw, axis, None if floor is None else first.draw, floor or 0.0)
            surely_on = False
        else:
            units = self._measure.units(tensor, axis, floor)
            surely_on = not isinstance(units.high, Later) and host(units.high).min() > 0
        ledger.add(Channel.OUTPUT_UNITS, name, [units], place)
        if layer.role is Role.AFFINE and not surely_on:
            self._may_be_dead[name] = (tensor.dim(), axis)

    def _unit_axis(self, layer: Layer, tensor: Tensor) -> int | None:
        """The axis of features or channels, where dead units have a meaning."""
        if layer.role not in _HAVE_UNITS or tensor.dtype not in layouts.PLAIN_FLOATS or not layouts.is_dense(tensor):
            return None
        shape = tensor.shape
        if len(shape) < 2 or len(shape) < -(layer.unit_axis or 0):
            return None
        if layer.unit_axis is not None:
            if len(shape) > 2 and len(self._axis_by_shape) < 1000:
                self._axis_by_shape[shape] = layer.unit_axis
            return layer.unit_axis
        # An activation function has the units of the layer that fed it. Three dimensions alone are ambiguous.
        return self._axis_by_shape.get(shape, None if len(shape) == 3 else 1)

    def _output_gradient(self, ledger: Ledger, name: str, tensor: Tensor, place: Placement | None) -> None:
        measure = self._measure
        rank, axis = self._may_be_dead.get(name, (None, 0))
        # A Linear's gradient may come in the shape of its base, with the leading axes joined.
        has_units = (rank == tensor.dim() or (axis == -1 and tensor.dim() == 2)) and layouts.is_dense(tensor)
        whole = measure.copy(tensor) if (has_units or self._histograms) and measure.is_small(tensor) else None
        if self._norms:
            ledger.add(Channel.OUTPUT_GRAD_NORM, name, measure.norm(tensor) if whole is None else [whole], place)
        if self._histograms:
            readings = measure.values(tensor) if whole is None else [Values(tensor.numel(), whole)]
            ledger.add(Channel.OUTPUT_GRAD, name, readings, place)
        if has_units:
            units = measure.units(tensor, axis, floor=0.0) if whole is None else Units(whole, axis, whole)
            ledger.add(Channel.GRAD_UNITS, name, [units], place)


class FlightMeter:
    wants_gradients = True
    wants_inputs = False

    def __init__(self, measure: Measure) -> None:
        self._norm = measure.norm

    def measure(
        self, kind: Kind, ledger: Ledger, name: str, tensor: Tensor, place: Placement | None, layer: Layer | None
    ) -> None:
        ledger.add(_FLIGHT_CHANNELS[kind], name, self._norm(tensor), place)


_FLIGHT_CHANNELS = {
    Kind.OUTPUT: Channel.OUTPUT_NORM,
    Kind.MODEL_INPUT: Channel.MODEL_INPUT_NORM,
    Kind.OUTPUT_GRADIENT: Channel.OUTPUT_GRAD_NORM,
}
