"""What the rules see: one step's layers in execution order, from a sample or the flight recorder."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from operator import attrgetter
from typing import NamedTuple

from hooklog.probes.activations import OUTPUT
from hooklog.probes.gradients import GRAD_NORM, OUTPUT_GRAD_NORM
from hooklog.schema import metrics
from hooklog.stats.records import Layer, Output, Report, Role
from hooklog.stats.summary import Summary

# What a finding names in place of a layer.
INPUT, LOSS, MODEL = "input", "loss", "model"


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
class LayerRow:
    """One output of one layer."""

    name: str
    position: int
    layer: Layer
    output: Output
    summary: Summary | None
    gradient: float | None


class Trace:
    """Rules screen a sample by its plain figures. Rows are made only for one that looks odd."""

    def __init__(self, report: Report, nonfinite_loss_at: int | None = None) -> None:
        self.evidence, self.nonfinite_loss_at = report.facts.evidence, nonfinite_loss_at
        self.report, self.step = report, report.facts.step
        self.dead_units: dict[str, float] = report.figures[metrics.DEAD_UNITS]
        self.summaries = report[OUTPUT]
        self.parameter_gradients = report[GRAD_NORM]
        self._norms = norms = report[OUTPUT_GRAD_NORM]
        self._names = list(report.facts.outputs)
        self._end_of_body = self._find_end_of_body()
        self.body_outputs = list(islice(report.facts.outputs.items(), self._end_of_body))
        self.graded_names = [name for name, output in self.body_outputs if output.shape and name in norms]
        self.gradients = list(map(norms.__getitem__, self.graded_names))
        self.largest_gradient = max(self.gradients, default=0.0)
        self.head = self.row(self.graded_names[-1]) if self.graded_names else None
        self.pull = pull(self.gradients[-1], self.head.output) if self.head else 0.0
        """The loss's pull on the model's output, or 0 where that is not known."""

    @property
    def loss(self) -> float | None:
        """The latest step's that has one."""
        return next((row.values[metrics.LOSS] for row in self.report.scalars[::-1] if metrics.LOSS in row.values), None)

    @property
    def the_backward(self) -> str:
        return _at("backward()", self.evidence.backward_line)

    @property
    def the_update(self) -> str:
        return _at("optimizer.step()", self.evidence.update_line)

    @property
    def last_leaf(self) -> LayerRow | None:
        """The last layer to run that encloses no other."""
        names = self._names
        ends = (at for at in reversed(range(len(names))) if not (at and is_inside(names[at - 1], names[at])))
        return next((self.row(names[at], at) for at in ends), None)

    def row(self, name: str, position: int | None = None) -> LayerRow:
        output = self.report.facts.outputs[name]
        position = self._positions[name] if position is None else position
        return LayerRow(name, position, output.layer, output, self.summaries.get(name), self._norms.get(name))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return dict(zip(self._names, count()))

    @cached_property
    def rows(self) -> list[LayerRow]:
        return list(map(self.row, self._names, count()))

    @cached_property
    def body(self) -> list[LayerRow]:
        """Up to the last layer with weights. What follows (a softmax, a loss) goes to extremes as a model converges."""
        return [row for row in self.rows[: self._end_of_body] if row.output.shape]

    @cached_property
    def graded(self) -> list[LayerRow]:
        return [row for row in self.body if row.gradient is not None]

    @cached_property
    def weighted(self) -> set[str]:
        return {parameter.layer for parameter in self.report.facts.parameters.values()}

    def _find_end_of_body(self) -> int:
        outputs = self.report.facts.outputs
        for position in reversed(range(len(outputs))):
            layer, shape, _ = outputs[self._names[position]]
            if shape and (layer.role is Role.AFFINE or self._has_weights_alone(layer.name, position)):
                return position + 1
        return len(outputs)

    def _has_weights_alone(self, layer: str, position: int) -> bool:
        """It has weights, and encloses no other layer."""
        before = self.report.facts.outputs[self._names[position - 1]].layer.name if position else ""
        return layer != "model" and not is_inside(before, layer) and layer in self.weighted

    def name_of(self, row: LayerRow) -> str:
        """A layer's second output is reported under the layer, if that name is in the run."""
        return row.layer.name if row.layer.name in self.report.facts.outputs else row.name

    def position_of(self, layer: str) -> int:
        return next((row.position for row in self.rows if row.layer.name == layer), -1)

    def after(self, row: LayerRow) -> Iterator[LayerRow]:
        return map(self.rows.__getitem__, range(row.position + 1, len(self.rows)))

    def consumer_of(self, row: LayerRow) -> LayerRow | None:
        """The layer that it feeds and that a gradient reached. Without the graph, the next such one to run."""
        fed = self.evidence.consumers.get(row.name)
        later = self.after(row) if fed is None else (self.row(name) for name in fed if name in self._positions)
        reached = (other for other in later if other.gradient is not None and other.layer != row.layer)
        if fed is None:
            return next(reached, None)
        # A residual block is fed too, through its skip. Of the rest, PyTorch's own are the least likely at fault.
        rows = list(reached)
        innermost = (one for one in rows if not any(is_inside(other.name, one.layer.name) for other in rows))
        return min(innermost, key=attrgetter("layer.stock", "position"), default=None)

    def feeds(self, earlier: str, later: str) -> bool:
        """True where the graph does not say otherwise."""
        return later in self.evidence.consumers.get(earlier, (later,))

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


def _at(call: str, line: str) -> str:
    return f"{call} at {line}" if line else call


def is_inside(name: str, outer: str) -> bool:
    return name.startswith(f"{outer}.")
