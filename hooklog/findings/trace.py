"""What the rules see: one step's layers in execution order, and what each was like before."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from hooklog.figures.readings import Channel
from hooklog.figures.records import Output, Report
from hooklog.figures.summary import Summary

_REMEMBERED = 8


class Symptom(NamedTuple):
    kind: str
    layer: str
    position: int
    """In execution order."""
    message: str
    since: int | None = None
    """The first step that showed it, where that is not this one."""


@dataclass(slots=True)
class History:
    magnitudes: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    gradients: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    shares: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    """Its gradient as a share of the step's largest."""
    first_dead: tuple[float, int] | None = None
    last_saturated: float | None = None
    began_at_zero: bool = False
    """Behind a zero-initialised layer a gradient starts from nothing, and its growth means nothing."""

    @property
    def usual_magnitude(self) -> float:
        return statistics.median(self.magnitudes)

    def note_gradient(self, norm: float, largest: float) -> None:
        if math.isfinite(norm):
            self.began_at_zero |= not self.gradients and norm == 0
            self.gradients.append(norm)
            if 0 < largest < math.inf:
                self.shares.append(norm / largest)


@dataclass(slots=True)
class Row:
    name: str
    position: int
    output: Output
    summary: Summary | None
    gradient: float | None
    history: History
    magnitude: float | None
    """The root mean square, capped by the maximum so that a mask's huge negative values do not count."""


class Past:
    """What is remembered between samples."""

    def __init__(self) -> None:
        self.layers: dict[str, History] = {}
        self.parameters: dict[str, History] = {}
        self.largest_gradient = 0.0
        self.largest_parameter_gradient = 0.0
        self.step: int | None = None
        self.last_finite_step: int | None = None


class Trace:
    def __init__(self, report: Report, dead_units: dict[str, float], past: Past) -> None:
        self.report, self.dead_units, self.past = report, dead_units, past
        self.step = report.facts.step
        self.parameter_gradients = report.norms[Channel.PARAMETER_GRAD_NORM]
        summaries, gradients = report.values[Channel.OUTPUT], report.norms[Channel.OUTPUT_GRAD_NORM]
        weighted = {parameter.layer for parameter in report.facts.parameters.values()}
        self.rows: list[Row] = []
        self.head = -1
        """The last layer with parameters. What follows it (a softmax, a loss) changes as the model converges."""
        for position, (name, output) in enumerate(report.facts.outputs.items()):
            summary = summaries.get(name)
            magnitude = None
            if summary is not None and summary.has_statistics and output.shape and "float" in output.dtype:
                magnitude = min(summary.rms, max(summary.high, 0.0))
            history = past.layers.get(name) or past.layers.setdefault(name, History())
            self.rows.append(Row(name, position, output, summary, gradients.get(name), history, magnitude))
            if output.layer.name in weighted and output.shape:
                self.head = position
        if self.head < 0:
            self.head = len(self.rows) - 1
        self.graded = [row for row in self.rows[: self.head + 1] if row.gradient is not None and row.output.shape]
        """The rows whose gradients can be compared."""
        self.largest_gradient = max((row.gradient or 0.0 for row in self.graded), default=0.0)

    def name_of(self, row: Row) -> str:
        """A layer's second output is reported under the layer, if that name is in the run."""
        layer = row.output.layer.name
        return layer if layer in self.report.facts.outputs else row.name

    def position_of(self, layer: str) -> int:
        return next((row.position for row in self.rows if row.output.layer.name == layer), -1)

    def remember(self) -> None:
        past = self.past
        for row in self.rows:
            if row.magnitude is not None:
                row.history.magnitudes.append(row.magnitude)
            if row.gradient is not None:
                row.history.note_gradient(row.gradient, self.largest_gradient)
            if row.history.first_dead is None and row.name in self.dead_units:
                row.history.first_dead = (self.dead_units[row.name], self.step)
        for name, norm in self.parameter_gradients.items():
            (past.parameters.get(name) or past.parameters.setdefault(name, History())).note_gradient(norm, 0.0)
        past.largest_gradient = max(past.largest_gradient, self.largest_gradient)
        past.largest_parameter_gradient = max(past.largest_parameter_gradient, *self.parameter_gradients.values(), 0.0)
        past.step = self.step
