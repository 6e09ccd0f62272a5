"""What the rules see: one sample's layers in execution order. And what they give back: symptoms."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from hooklog.figures.readings import Channel
from hooklog.figures.records import Layer, Output, Report, Role
from hooklog.figures.summary import Summary


class Symptom(NamedTuple):
    kind: str
    layer: str
    position: int
    """In execution order."""
    message: str
    since: int | None = None
    """The first step that showed it, where that is not this one."""
    tentative: bool = False
    """Healthy runs pass through such figures, so the next sample must show it too."""
    sudden: bool = False
    """It came between two samples, so it is no slow consequence of an older finding."""


@dataclass(slots=True)
class Row:
    """One output of one layer."""

    name: str
    position: int
    layer: Layer
    output: Output
    summary: Summary | None
    gradient: float | None


class Trace:
    def __init__(self, report: Report, dead_units: dict[str, float]) -> None:
        self.report, self.dead_units, self.step = report, dead_units, report.facts.step
        summaries, gradients = report.values[Channel.OUTPUT], report.norms[Channel.OUTPUT_GRAD_NORM]
        self.rows = [
            Row(name, position, output.layer, output, summaries.get(name), gradients.get(name))
            for position, (name, output) in enumerate(report.facts.outputs.items())
        ]
        self.weighted = {parameter.layer for parameter in report.facts.parameters.values()}
        self.body = [row for row in self.rows[: self._end_of_body()] if row.output.shape]
        """Up to the last layer with weights. What follows (a softmax, a loss) goes to extremes as a model converges."""
        self.graded = [row for row in self.body if row.gradient is not None]
        self.gradients = [row.gradient or 0.0 for row in self.graded]
        self.parameter_gradients = report.norms[Channel.PARAMETER_GRAD_NORM]

    def _end_of_body(self) -> int:
        for row in reversed(self.rows):
            is_weighted = row.layer.name in self.weighted and not self._encloses_others(row)
            if row.output.shape and (is_weighted or row.layer.role is Role.AFFINE):
                return row.position + 1
        return len(self.rows)

    def _encloses_others(self, row: Row) -> bool:
        name = row.layer.name
        return name == "model" or (row.position > 0 and is_inside(self.rows[row.position - 1].layer.name, name))

    @property
    def pull(self) -> float:
        """The loss's pull on the model's output, or 0 where that is not known."""
        return pull(self.gradients[-1], self.graded[-1].output) if self.graded else 0.0

    def name_of(self, row: Row) -> str:
        """A layer's second output is reported under the layer, if that name is in the run."""
        return row.layer.name if row.layer.name in self.report.facts.outputs else row.name

    def position_of(self, layer: str) -> int:
        return next((row.position for row in self.rows if row.layer.name == layer), -1)

    def consumer_of(self, row: Row) -> Row | None:
        """The next other layer that a gradient reached."""
        later = self.rows[row.position + 1 :]
        return next((other for other in later if other.gradient is not None and other.layer != row.layer), None)

    def parameter_gradients_of(self, layer: Layer) -> list[float]:
        parameters = self.report.facts.parameters
        return [norm for name, norm in self.parameter_gradients.items() if parameters[name].layer == layer.name]


Rule = Callable[[Trace], Iterable[Symptom]]


class Recent:
    """One figure for each layer, over the latest few samples."""

    def __init__(self, samples: int = 8) -> None:
        self._samples: deque[dict[str, float]] = deque(maxlen=samples)

    def add(self, figures: dict[str, float]) -> None:
        if figures:
            self._samples.append(figures)

    @property
    def latest(self) -> dict[str, float]:
        return self._samples[-1] if self._samples else {}

    @property
    def oldest(self) -> dict[str, float]:
        return self._samples[0] if self._samples else {}

    def of(self, name: str) -> list[float]:
        return [figures[name] for figures in self._samples if name in figures]


def pull(gradient: float, output: Output) -> float:
    """An output's gradient, free of the batch size.

    It is at most √2 under a mean cross-entropy, and about twice the error under a mean squared error.
    """
    return gradient * math.sqrt(math.prod(output.shape[:-1] or output.shape))


def is_inside(name: str, outer: str) -> bool:
    return name.startswith(f"{outer}.")
