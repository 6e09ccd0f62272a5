"""`hooklog.diff`: where two runs part, and what else differs between them."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hooklog.errors import RunError
from hooklog.problems import listed
from hooklog.schema import metrics
from hooklog.schema.metrics import BY_NAME, Metric, Phase
from hooklog.view.catalog import RunCatalog
from hooklog.view.figures import Mask, Steps, Values
from hooklog.view.grid import build_grid
from hooklog.view.run import Run, figures_of, read

TOLERANCE = 1e-3
# Beside the other layers' figures, a difference this small is float32's rounding.
_ROUNDING = 1e-6
# The accuracy of a share of drawn values.
_DRAWN_ERROR = 0.02


@dataclass(frozen=True)
class Difference:
    """One figure of `name`, a layer or a parameter of `layer`, at one step. A value is None where a run has none.

    `size` runs from 0 to 1, or 2 for opposite signs. It is infinite where only one run has a finite value.
    """

    step: int
    layer: str | None
    name: str
    metric: str
    a: float | None
    b: float | None
    size: float


@dataclass(frozen=True)
class Diff:
    """What `hooklog.diff` found.

    Attributes:
        steps: The steps that both runs sampled.
        first: Where they part: the first layer in execution order at the first such step, outputs before gradients.
        origin: Where the outputs agree at that step and gradients do not, the first of those in the backward pass.
        loss_step: The first step, sampled or not, at which the losses differ.
        largest: The largest difference of each layer that has one, from the largest down.
        settings: The options and optimizer settings that differ, each with both values.
        layers: The layers and parameters that differ in class or shape, or are None in one run.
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

    @property
    def agree(self) -> bool:
        return self.first is None

    @property
    def step(self) -> int | None:
        return None if self.first is None else self.first.step

    @property
    def layer(self) -> str | None:
        return None if self.first is None else self.first.layer


def diff(a: Run | str | os.PathLike[str], b: Run | str | os.PathLike[str], *, tolerance: float = TOLERANCE) -> Diff:
    """Compare two runs, or their folders, on the steps and layers that both recorded.

    Figures agree if they differ by no more than `tolerance` of the larger. Raises `RunError` if a run cannot be
    read, or the two have no step or no layer in common.
    """
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a number from 0 up, such as 0.01 for 1%, not {tolerance!r}.")
    one, other = (run if isinstance(run, Run) else read(run) for run in (a, b))
    steps = _common_steps(one, other)
    settings = _unequal(one.catalog.settings, other.catalog.settings)
    same_draws = not any(name.endswith("histogram_values") for name in settings)
    comparison = _Comparison(one, other, np.array(steps), tolerance, same_draws)
    firsts, largest = comparison.of_layers()
    of_model = list(comparison.of_model())

    step = min((found.step for found in firsts), default=None)
    there = sorted((found for found in firsts if found.step == step), key=comparison.order)
    first = there[0] if there else min(of_model, key=lambda found: found.step, default=None)
    backward = [found for found in there if BY_NAME[found.metric].phase is Phase.BACKWARD]
    origin = backward[-1] if backward and first is backward[0] else None
    loss_step = min((found.step for found in of_model if found.metric == metrics.LOSS), default=None)
    by_layer: dict[str | None, Difference] = {}
    for found in sorted(largest, key=lambda found: (-found.size, found.step, comparison.order(found))):
        by_layer.setdefault(found.layer, found)
    layers = _unequal(_outline(one.catalog), _outline(other.catalog))
    return Diff(
        one.path, other.path, tolerance, steps, first, origin, loss_step, [*by_layer.values()], settings, layers
    )


def _common_steps(one: Run, other: Run) -> list[int]:
    if not (steps := sorted(set(one.steps) & set(other.steps))):
        held = " and ".join(f"{run.path} has {listed(run.steps, 4) or 'none'}" for run in (one, other))
        raise RunError(f"The runs have no sampled step in common: {held}. Record both with the same `every`.")
    if set(one.layers).isdisjoint(other.layers) and set(one.parameters).isdisjoint(other.parameters):
        held = " and ".join(f"{run.path} has {listed(run.layers) or 'none'}" for run in (one, other))
        raise RunError(f"The runs have no layer in common: {held}. Record both with the same `prefix` and `include`.")
    return steps


class _Comparison:
    def __init__(self, one: Run, other: Run, steps: Steps, tolerance: float, same_draws: bool) -> None:
        self._runs, self._steps, self._tolerance, self._same_draws = (one, other), steps, tolerance, same_draws
        self._catalog = one.catalog

    def order(self, found: Difference) -> tuple[int, int]:
        metric = BY_NAME[found.metric]
        return metric.phase.value, self._catalog.parts(metric)[found.name].depth

    def of_layers(self) -> tuple[list[Difference], list[Difference]]:
        """Of each figure that differs: the first difference, and the largest."""
        firsts: list[Difference] = []
        largest: list[Difference] = []
        compared = 0
        for metric in filter(self._is_in_both, BY_NAME.values()):
            names = sorted(self._catalog.parts(metric).keys() & self._runs[1].catalog.parts(metric))
            (a, has_a), (b, has_b) = (self._table(run, metric, names) for run in self._runs)
            compared += int((has_a | has_b).sum())
            sizes = self._sizes(metric, names, a, b, has_a, has_b)
            for row in np.flatnonzero(sizes.any(axis=1)):
                part = self._catalog.parts(metric)[names[row]]
                for found, at in ((firsts, (sizes[row] > 0).argmax()), (largest, sizes[row].argmax())):
                    x, y = (float(value[row, at]) if has[row, at] else None for value, has in ((a, has_a), (b, has_b)))
                    step, size = int(self._steps[at]), float(sizes[row, at])
                    found.append(Difference(step, part.layer, part.name, metric.name, x, y, size))
        if not compared:
            raise RunError("The runs recorded no figure of a layer in common. Record both with the same `record`.")
        return firsts, largest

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
        """Zero where the runs agree."""
        tolerance, scale = self._tolerance, np.maximum(abs(a), abs(b))
        if metric.kind == "share":
            scale = np.ones(a.shape)
            tolerance = max(
                tolerance, _DRAWN_ERROR * (metric.base == metrics.ACTIVATION_ZEROS and not self._same_draws)
            )
        elif metric.kind == "signed":
            scale = np.fmax(scale, self._table(self._runs[0], BY_NAME[metrics.ACTIVATION_STD], names)[0])
        sizes = _relative(a, b, scale)
        if metric.base == metrics.ACTIVATION_NONFINITE:
            sizes[(a == 0) != (b == 0)] = math.inf
        elif metric.of_parameters and tolerance and names:
            # A gradient that is zero in theory, such as that of attention's key bias, is all rounding.
            with np.errstate(invalid="ignore"):
                sizes[np.isfinite(sizes) & (scale < _ROUNDING * np.median(scale, axis=0))] = 0
        lacking = (has_a != has_b) & (not metric.of_finite_values or metric.base == metrics.ACTIVATION_STD)
        for run, has in zip(self._runs, (has_a, has_b)):
            if run.steps[-1] == self._steps[-1] and metric.phase is not Phase.FORWARD and not has[:, -1].any():
                lacking[:, -1] = False  # the run was stopped inside its last step
        return np.where(lacking, math.inf, np.where(has_a & has_b & (sizes > tolerance), sizes, 0))


def _relative(a: Values, b: Values, scale: Values) -> Values:
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        sizes = np.where(np.isfinite(a) & np.isfinite(b), abs(a - b) / scale, math.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, sizes)


def _outline(catalog: RunCatalog) -> dict[str, str]:
    layers = {name: f"{layer.class_name or 'layer'} {layer.shape}" for name, layer in catalog.layers.items()}
    return layers | {name: f"parameter {part.shape}" for name, part in catalog.parameters.items() if name not in layers}


def _unequal(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name)}
