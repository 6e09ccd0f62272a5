"""The interface of a probe: which tensors it wants, what it takes from each, and which metrics come of that."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from hooklog.config import Config
from hooklog.stats.accumulators import NORM
from hooklog.stats.ledger import Channel, Ledger, Placement
from hooklog.stats.readings import Reader
from hooklog.stats.records import Layer, Report


class Source(Enum):
    """The tensors that a probe may ask for."""

    OUTPUT = "output"
    INPUT = "input"
    MODEL_INPUT = "model_input"
    OUTPUT_GRADIENT = "output_gradient"
    INPUT_GRADIENT = "input_gradient"
    UNREAD_OUTPUT = "unread_output"
    # Operations inside a layer. Each is reduced on the spot to the one reading that its channel takes.
    ATTENTION = "attention"
    ROUTING = "routing"
    # Parameters are read many at once, so these do not pass through `Probe.measure`.
    WEIGHT = "weight"
    UPDATE = "update"
    PARAMETER_GRADIENT = "parameter_gradient"
    STEPPED_GRADIENT = "stepped_gradient"

    # Enum's own hash is Python code, and hooks look a source up for every tensor.
    __hash__ = object.__hash__


Takes = Mapping[Source, tuple[Channel[Any], ...]]
Figures = Iterator[tuple[str, Mapping[str, Any]]]
"""Pairs of a metric and its figure for each name: a number, or a `Summary` where the metric is a histogram."""


class Probe:
    """One is made for each sample. How its readings pool over calls and ranks is said by their channels."""

    record = ""
    """The value of the `record` option that turns it on."""
    takes: Takes

    def __init__(self, config: Config) -> None:
        self.is_on = self.record in config.record

    def measure(
        self, source: Source, ledger: Ledger, name: str, reader: Reader, place: Placement | None, layer: Layer | None
    ) -> None:
        """In a hook, where nothing may wait for the device. `layer` comes with a module's input or output."""
        for channel in self.takes[source]:
            ledger.add(channel, name, reader.norm() if channel.accumulator is NORM else reader.values(), place)

    @staticmethod
    def figures(report: Report) -> Figures:
        """On the background thread, once calls and ranks are pooled. Channels that were not taken are empty."""
        return iter(())
