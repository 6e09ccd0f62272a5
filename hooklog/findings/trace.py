"""What the rules see: one step's layers in execution order, from a sample or the flight recorder."""

import math
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from operator import attrgetter
from typing import NamedTuple

from hooklog.findings.loss_history import Plateau
from hooklog.probes.activations import OUTPUT
from hooklog.probes.gradients import GRAD_NORM, OUTPUT_GRAD_NORM
from hooklog.schema import metrics
from hooklog.stats.records import Layer, Output, Report, Role
from hooklog.stats.summary import Summary

# What a finding names in place of a layer.
INPUT, LOSS, MODEL = "input", "loss", "model"
# A layer's history is this many of its latest samples: enough for a median, and few enough to follow learning.
_HISTORY = 8
# With this many samples a layer's history is known, and a smaller change from it counts.
SAMPLES_TO_SETTLE = 3


class Symptom(NamedTuple):
    """What a rule sees in one sample. It becomes a finding unless something else explains it."""

    kind: str
    layer: str
    position: int
    """In execution order."""
    message: str
    since: int | None = None
    """The first step that showed it, where that is not this one. The message then says whose step its figures are."""
    tentative: bool = False
    """Healthy runs pass through such figures, so the next sample must show it too."""
    sudden: bool = False
    """The symptom came between two samples, so it is no slow consequence of an older finding."""
    upsets: bool = True
    """A mistake of this sort may drive the layers' figures anywhere, and so explains them."""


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

    def __init__(
        self,
        report: Report,
        nonfinite_loss_at: int | None = None,
        loss: float | None = None,
        fresh_starts: Container[int] = (),
        plateau: Plateau | None = None,
    ) -> None:
        self.batch, self.plateau = report.facts.evidence.batch, plateau
        self.fresh_starts = fresh_starts
        """The steps at which the model began again from untrained weights."""
        self.loss = loss
        """That of the latest step since the last sample that has one."""
        self.evidence, self.nonfinite_loss_at = report.facts.evidence, nonfinite_loss_at
        self.report, self.step = report, report.facts.step
        self.dead_units: dict[str, float] = report.figures[metrics.DEAD_UNITS]
        self.summaries = report[OUTPUT]
        self.parameter_gradients = report[GRAD_NORM]
        self._norms = norms = report[OUTPUT_GRAD_NORM]
        self._names = list(report.facts.outputs)
        self._end_of_body = self._find_end_of_body()
        self.body_outputs = list(islice(report.facts.outputs.items(), self._end_of_body))
        self.graded_names = _graded(self.body_outputs, norms)
        self.gradients = list(map(norms.__getitem__, self.graded_names))
        self.largest_gradient = max(self.gradients, default=0.0)
        self.head = self.row(self.graded_names[-1]) if self.graded_names else None
        self.pull = pull(self.gradients[-1], self.head.output) if self.head else 0.0
        """The loss's pull on the model's output, or 0 where that is not known."""

    @property
    def has_finite_outputs(self) -> bool:
        """But for a mask's -inf. A module that gives the loss itself does not count."""
        outputs = self.report.facts.outputs
        return not any(summary.poisoned and outputs[name].shape for name, summary in self.summaries.items())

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
        return list(map(self.row, self.graded_names))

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
        """Whether the layer has weights, and encloses no other layer."""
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

    def parameter_gradients_of(self, layer: Layer) -> list[float]:
        parameters = self.report.facts.parameters
        return [norm for name, norm in self.parameter_gradients.items() if parameters[name].layer == layer.name]


Rule = Callable[[Trace], Iterable[Symptom]]


class Recent:
    """One figure for each layer, over the latest few samples."""

    def __init__(self) -> None:
        self._samples: deque[dict[str, float]] = deque(maxlen=_HISTORY)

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
    It is 0, for not known, where the output is ragged.
    """
    return 0.0 if -1 in output.shape else gradient * math.sqrt(math.prod(output.shape[:-1] or output.shape))


def _graded(outputs: Iterable[tuple[str, Output]], norms: Mapping[str, float]) -> list[str]:
    """The outputs that have a gradient, in the order in which they were made.

    A block may hand on an earlier tensor beside its own, as T5's do with their position bias. That one's gradient comes
    from all the blocks that use it, so it would seem to grow or vanish in the last of them.
    """
    graded = {name: output.layer.name for name, output in outputs if output.shape and name in norms}
    if list(graded) == list(graded.values()):
        return list(graded)
    first = {norms[name]: name for name in reversed(graded)}
    return [name for name, layer in graded.items() if name in (layer, first.get(norms[name], name)) or not norms[name]]


def _at(call: str, line: str) -> str:
    return f"{call} at {line}" if line else call


def is_inside(name: str, outer: str) -> bool:
    return name.startswith(f"{outer}.")


def is_normalisation(layer: Layer) -> bool:
    return "Norm" in layer.class_name
