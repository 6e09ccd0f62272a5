"""The interface of a probe: which tensors it wants, what it takes from each, and which metrics come of that.

No probe imports torch, since the report and the Layers tab read their metrics. A tensor's own methods are enough.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

import numpy as np

from hooklog.stats.accumulators import NORM
from hooklog.stats.ledger import Channel, Ledger, Placement
from hooklog.stats.readings import Reader
from hooklog.stats.records import Layer, Report
from hooklog.stats.summary import Array

Tensor = Any


class Source(Enum):
    """The tensors that a probe may ask for."""

    OUTPUT = "output"
    INPUT = "input"
    MODEL_INPUT = "model_input"
    OUTPUT_GRADIENT = "output_gradient"
    INPUT_GRADIENT = "input_gradient"
    ATTENTION = "attention"
    """A table with a column for each head, made from drawn queries. The whole matrix is never built."""
    ROUTING = "routing"
    """The sum of the tokens' entropies, the number of tokens, and then each expert's assignments."""
    WEIGHT = "weight"
    """A parameter, before the update."""
    UPDATE = "update"
    PARAMETER_GRADIENT = "parameter_gradient"
    """A parameter's `.grad`, as the last backward left it."""
    STEPPED_GRADIENT = "stepped_gradient"
    OPTIMIZER_STATE = "optimizer_state"
    """After the update: a parameter's gradient, with its state and its group's settings `beside` it."""
    LEARNING_RATE = "learning_rate"
    BUFFER = "buffer"
    """The running variance of each batch norm, as the step ends."""

    # `hooklog.evidence` chooses these few for the rules.
    LAST_OUTPUT = "last_output"
    CHOSEN_WEIGHT = "chosen_weight"
    CHOSEN_GRADIENT = "chosen_gradient"
    REPLICATED_WEIGHT = "replicated_weight"
    SUSPECT_WEIGHT = "suspect_weight"
    UNSTEPPED_WEIGHT = "unstepped_weight"
    CARRIED_GRADIENT = "carried_gradient"
    RUNNING_MEAN = "running_mean"
    ARGUMENT = "argument"
    """An argument of the model, or a loss's target that is too large to copy."""
    EARLY_ARGUMENT = "early_argument"
    """An argument of the model, in the first samples."""
    LOSS_ARGUMENT = "loss_argument"
    """A loss's input or target, or the tokens that go with its targets."""

    # A compiled graph says by these that it has a tensor which it cannot deliver.
    UNREAD_OUTPUT = "unread_output"
    UNSENT_OUTPUT = "unsent_output"

    # Enum's own hash is Python code, and hooks look a source up for every tensor.
    __hash__ = object.__hash__


class Settings(Protocol):
    """What a probe reads of the watcher's options."""

    @property
    def record(self) -> Sequence[str]: ...
    @property
    def diagnose(self) -> object: ...


Takes = Mapping[Source, tuple[Channel[Any], ...]]
Figures = Iterator[tuple[str, Mapping[str, Any]]]
"""Pairs of a metric and its figure for each name: a number, or a `Summary` where the metric is a histogram."""
Seen = Mapping[Source, Sequence[Any]]
"""For one layer or parameter, a float64 array from each of a step's calls, on all ranks."""
Truth = Mapping[str, float | Array]
"""Each metric's value. That of a histogram is all the values that it counts."""


def joined(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.zeros(0), *(array.ravel() for array in arrays)])


class Probe:
    """Takes the fused reads of a tensor: its norm, its drawn values with their statistics, and which units are on.

    One is made for each sample. How its readings pool over calls and ranks is said by their channels.
    """

    record = ""
    """The value of the `record` option that turns it on. With none it serves the rules, and `diagnose` does."""
    metrics: tuple[str, ...] = ()
    takes: Takes

    def __init__(self, settings: Settings) -> None:
        self.is_on = self.record in settings.record if self.record else settings.diagnose is not False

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

    @staticmethod
    def reference(seen: Seen) -> Truth:
        """The same figures, worked out plainly. The tests hold `figures` to them."""
        return {}


@dataclass(slots=True)
class Context:
    """What a `TensorProbe` is told of the tensor that it is handed."""

    name: str
    layer: Layer | None
    is_shard: bool
    """Other ranks hold the rest of the tensor."""
    beside: Mapping[str, Any]
    """What the source delivers with the tensor. Tensors of the same shape come cut to the same piece."""
    survey: Any = None


class CannotTakeError(Exception):
    """Raised by `take` for a tensor that lacks what the probe needs. Its message is one warning."""


class TensorProbe(Probe):
    """A probe that is handed the tensor itself: detached, dense, on its device, with autocast off, and read-only."""

    source: Source
    channel: Channel[Any]
    in_pieces = True
    """`take` gets float32 pieces of a bounded size, so that its temporaries stay small. Each gives one reading."""
    takes_integers = False

    @property
    def takes(self) -> Takes:  # type: ignore[override]
        return {self.source: (self.channel,)}

    def key(self, name: str) -> str:
        """The name under which a tensor's readings are kept."""
        return name

    def survey(self, whole: Tensor, context: Context) -> Any:
        """Look at the whole tensor before its pieces. `take` finds the result in `context.survey`."""

    def take(self, tensor: Tensor, context: Context) -> Tensor | Sequence[Tensor] | None:
        """A small tensor on the same device, or several of one shape, which arrive stacked. Nothing may wait."""
        raise NotImplementedError
