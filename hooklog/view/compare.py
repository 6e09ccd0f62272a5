"""`hooklog.diff`: where two runs part, and what else differs between them."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hooklog.errors import RunError
from hooklog.problems import listed
from hooklog.schema import metrics
from hooklog.schema.metrics import BY_NAME, Metric, Phase
from hooklog.schema.names import printable
from hooklog.view import diff_report
from hooklog.view.catalog import RunCatalog
from hooklog.view.figures import Mask, Steps, Values
from hooklog.view.grid import build_grid
from hooklog.view.parting import Difference, Table, find_parting
from hooklog.view.run import Run, figures_of, read
from hooklog.view.uncompared import not_compared

TOLERANCE = 1e-3
# Beside the other layers' figures, a difference this small is float32's rounding.
_ROUNDING = 1e-6
# The accuracy of a share of drawn values.
_DRAWN_ERROR = 0.02
# Weights that were made alike on two machines may round differently.
_SAME_WEIGHTS = 1e-5


@dataclass(frozen=True, repr=False)
class Diff:
    """What `hooklog.diff` found. As a string it is the text of `hooklog diff`.

    Attributes:
        steps: The steps that both runs sampled.
        first: If they differ, where they begin to: the first such layer in execution order, outputs before gradients.
            Its size may be below the tolerance.
        origin: Where the outputs agree at that step and gradients do not, the first of those in the backward pass.
        loss_step: The first step, sampled or not, at which the losses differ.
        largest: The largest difference of each layer that has one, from the largest down.
        settings: The options and optimizer settings that differ, each with both values.
        layers: The layers and parameters that differ in class or shape, or are None in one run.
        not_compared: What one run has and the other lacks, in words. With `strict`, any of it is a disagreement.
        starting_weights: The parameters that are known to differ before the first common step's update.
        after: The layer that ran just before the output of `first`, and agrees.
        faint: If the runs agree, where they begin to differ by more than rounding, if they do.
        source: The script, commit and versions that differ.
    """

    a: str
    b: str
    tolerance: float
    steps: list[int]
    first: Difference | None
    origin: Difference | None
    loss_step: int | None
    largest: list[Difference]
    settings: dict[str, tuple[Any, Any]]
    layers: dict[str, tuple[str | None, str | None]]
    strict: bool = False
    not_compared: list[str] = field(default_factory=list)
    starting_weights: list[str] = field(default_factory=list)
    after: str | None = None
    faint: Difference | None = None
    source: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)

    @property
    def agree(self) -> bool:
        return self.first is None and not (self.strict and self.not_compared)

    @property
    def step(self) -> int | None:
        return None if self.first is None else self.first.step

    @property
    def layer(self) -> str | None:
        return None if self.first is None else self.first.layer

    def __str__(self) -> str:
        return diff_report.as_text(self)

    def __repr__(self) -> str:
        """A bare `assert found.agree` shows this."""
        return f"<Diff: {printable(diff_report.headline(self)).rstrip(':.')}>"


def diff(
    a: Run | str | os.PathLike[str],
    b: Run | str | os.PathLike[str],
    *,
    tolerance: float = TOLERANCE,
    strict: bool = False,
) -> Diff:
    """Compare two runs, or their folders, on the steps and layers that both recorded.

    Figures agree if they differ by no more than `tolerance` of the larger. With `strict`, the runs also disagree if
    anything could not be compared. Raises `RunError` if a run cannot be read, or the two have no step or no layer in
    common.
    """
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a number from 0 up, such as 0.01 for 1%, not {tolerance!r}.")
    one, other = (run if isinstance(run, Run) else read(run) for run in (a, b))
    steps = _common_steps(one, other)
    settings = _unequal(one.catalog.settings, other.catalog.settings)
    layers = _unequal(_outline(one.catalog), _outline(other.catalog))
    same_draws = not any(name.endswith("histogram_values") for name in settings)
    comparison = _Comparison(one, other, np.array(steps), tolerance, same_draws)
    tables, of_model = comparison.of_layers(), list(comparison.of_model())
    largest = _largest(tables, tolerance)
    first, origin, after = find_parting(tables, tolerance) or (None, None, None)
    of_the_whole = min(of_model, key=lambda found: found.step, default=None)
    if of_the_whole and not largest and (first is None or of_the_whole.step < first.step):
        first, origin, after = of_the_whole, None, None
    differ = bool(largest or of_model)
    return Diff(
        one.path,
        other.path,
        tolerance,
        steps,
        first=first if differ else None,
        origin=origin if differ else None,
        loss_step=min((found.step for found in of_model if found.metric == metrics.LOSS), default=None),
        largest=largest,
        settings=settings,
        layers=layers,
        strict=strict,
        not_compared=list(not_compared(figures_of(one), figures_of(other), settings)),
        starting_weights=_starting_weights(one.catalog, other.catalog, tables, steps[0]),
        after=after if differ else None,
        faint=None if differ else origin or first,
        source=_unequal(one.catalog.source, other.catalog.source),
    )


def _largest(tables: list[Table], tolerance: float) -> list[Difference]:
    found = [
        (table.at(row, int(table.sizes[row].argmax())), table.metric.phase.value, table.parts[row].depth)
        for table in tables
        for row in np.flatnonzero((table.sizes > tolerance).any(axis=1)).tolist()
    ]
    by_layer: dict[str | None, Difference] = {}
    for difference, *_ in sorted(found, key=lambda entry: (-entry[0].size, entry[0].step, *entry[1:])):
        by_layer.setdefault(difference.layer, difference)
    return list(by_layer.values())


def _starting_weights(one: RunCatalog, other: RunCatalog, tables: list[Table], step: int) -> list[str]:
    """By the figures that every run notes as it starts, and by `weight_norm` where both runs recorded that."""
    found = set()
    for (at, name), own in one.starts.items():
        # The figures are a whole parameter's norm, or a corner's norm and sum.
        others = other.starts.get((at, name), [])
        is_in_both = at == step and len(own) == len(others)
        if is_in_both and np.abs(np.subtract(own, others)).max() > _SAME_WEIGHTS * max(own[0], others[0]):
            found.add(name)
    for table in tables:
        if table.metric.name == metrics.WEIGHT_NORM:
            differs = (table.sizes[:, 0] > _SAME_WEIGHTS) & table.has[0][:, 0] & table.has[1][:, 0]
            found |= {table.parts[row].name for row in np.flatnonzero(differs)}
    return [name for name in one.parameters if name in found]


def _common_steps(one: Run, other: Run) -> list[int]:
    if not (steps := sorted(set(one.steps) & set(other.steps))):
        held = " and ".join(f"{run.path} has {listed(run.steps, 4) or 'none'}" for run in (one, other))
        raise RunError(f"The runs have no sampled step in common: {held}. Record both with the same `every`.")
    if set(one.layers).isdisjoint(other.layers) and set(one.parameters).isdisjoint(other.parameters):
        held = " and ".join(f"{run.path} has {printable(listed(run.layers)) or 'none'}" for run in (one, other))
        raise RunError(f"The runs have no layer in common: {held}. Record both with the same `prefix` and `include`.")
    return steps


class _Comparison:
    """Lays two runs' figures side by side at their common steps, and sizes each difference."""

    def __init__(self, one: Run, other: Run, steps: Steps, tolerance: float, same_draws: bool) -> None:
        self._runs, self._steps, self._tolerance, self._same_draws = (one, other), steps, tolerance, same_draws
        self._catalog = one.catalog

    def of_layers(self) -> list[Table]:
        tables = []
        for metric in filter(self._is_in_both, (BY_NAME | self._catalog.metrics).values()):
            parts = self._catalog.parts(metric)
            names = [name for name in parts if name in self._runs[1].catalog.parts(metric)]
            (a, has_a), (b, has_b) = (self._table(run, metric, names) for run in self._runs)
            sizes = self._sizes(metric, names, a, b, has_a, has_b)
            tables.append(Table(metric, [parts[name] for name in names], self._steps, (a, b), (has_a, has_b), sizes))
        if not any(has.any() for table in tables for has in table.has):
            raise RunError("The runs recorded no figure of a layer in common. Record both with the same `record`.")
        return tables

    def of_model(self) -> Iterator[Difference]:
        """The first difference of each figure of the whole model."""
        one, other = self._runs
        for tag in sorted(one.catalog.curves.keys() & other.catalog.curves.keys() & one.catalog.owned.keys()):
            _, metric, name = one.catalog.curves[tag]
            # A norm over all recorded parameters changes with the filters alone, and a logged value may be a time.
            if metric.base == metrics.LOSS or (metric.is_sampled and set(one.parameters) == set(other.parameters)):
                (steps_a, a), (steps_b, b) = (figures_of(run).points([tag])[tag] for run in self._runs)
                steps, in_a, in_b = np.intersect1d(steps_a, steps_b, return_indices=True)
                a, b = a[in_a], b[in_b]
                sizes = _relative(a, b, np.maximum(abs(a), abs(b)))
                for at in np.flatnonzero(sizes > self._tolerance)[:1]:
                    yield Difference(
                        int(steps[at]), None, name, metric.base, float(a[at]), float(b[at]), float(sizes[at])
                    )

    def _is_in_both(self, metric: Metric) -> bool:
        if not metric.is_sampled or metric.kind == "histogram":
            return False
        # A count is written only when above zero.
        needed = {metric.name, metrics.ACTIVATION_STD} if metric.base == metrics.ACTIVATION_NONFINITE else {metric.name}
        return all(needed & run.catalog.metrics.keys() for run in self._runs)

    def _table(self, run: Run, metric: Metric, names: list[str]) -> tuple[Values, Mask]:
        """The figures at the common steps, and which of them the run has."""
        grid, shape = build_grid(figures_of(run), metric, names), (len(names), len(self._steps))
        values, has = np.zeros(shape), np.zeros(shape, bool)
        _, own, columns = np.intersect1d(grid.steps, self._steps, True, return_indices=True)
        has[:, columns] = grid.states[:, own] != 0
        values[:, columns] = np.where(has[:, columns], grid.values[:, own], 0)
        return values, has

    def _sizes(self, metric: Metric, names: list[str], a: Values, b: Values, has_a: Mask, has_b: Mask) -> Values:
        """Zero where a difference means nothing."""
        least, scale = 0.0, np.maximum(abs(a), abs(b))
        if metric.kind == "share":
            scale = np.ones(a.shape)
            least = _DRAWN_ERROR * (metric.base == metrics.ACTIVATION_ZEROS and not self._same_draws)
        elif metric.kind == "signed" and metric.of_finite_values:
            scale = np.fmax(scale, self._table(self._runs[0], BY_NAME[metrics.ACTIVATION_STD], names)[0])
        sizes = _relative(a, b, scale)
        if metric.kind == "index":
            sizes[a != b] = 1
        elif metric.base == metrics.ACTIVATION_NONFINITE:
            sizes[(a == 0) != (b == 0)] = math.inf
        elif metric.of_parameters and self._tolerance and names:
            # A gradient that is zero in theory, such as that of attention's key bias, is all rounding.
            with np.errstate(invalid="ignore"):
                sizes[np.isfinite(sizes) & (scale < _ROUNDING * np.median(scale, axis=0))] = 0
        lacking = (has_a != has_b) & (not metric.of_finite_values or metric.base == metrics.ACTIVATION_STD)
        for run, has in zip(self._runs, (has_a, has_b)):
            if run.steps[-1] == self._steps[-1] and metric.phase is not Phase.FORWARD and not has[:, -1].any():
                lacking[:, -1] = False  # the run was stopped inside its last step
        return np.where(lacking, math.inf, np.where(has_a & has_b & (sizes > least), sizes, 0))


def _relative(a: Values, b: Values, scale: Values) -> Values:
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        sizes = np.where(np.isfinite(a) & np.isfinite(b), abs(a - b) / scale, math.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, sizes)


def _outline(catalog: RunCatalog) -> dict[str, str]:
    layers = {name: f"{layer.class_name or 'layer'} {layer.shape}" for name, layer in catalog.layers.items()}
    return layers | {name: f"parameter {part.shape}" for name, part in catalog.parameters.items() if name not in layers}


def _unequal(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name)}
