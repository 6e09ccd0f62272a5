"""What changed most at one step, against the steps before it. The report and the tab both rank with this."""

import math
from dataclasses import dataclass
from statistics import median

import numpy as np

from hooklog.schema import metrics
from hooklog.schema.metrics import Metric, Phase
from hooklog.view import text
from hooklog.view.catalog import ModelPart, RunCatalog
from hooklog.view.figures import NO_POINTS, Figures, Points, points_by_name, value_at
from hooklog.view.origin import NO_ORIGIN, Origin, origin_at

_COMPARED = 8
# Scores are logarithms of factors. Changes within 15% of each other count as equal, and the earlier goes first.
_TIE = math.log(1.15)
_LEAST = math.log(1.05)
_TO_OR_FROM_ZERO = math.log(1e6)
_THINNED = Origin("TensorBoard has dropped samples. hooklog report --step reads them all, and can tell an origin.")
_NOT_RECORDED = Origin("Only the flight recorder could tell where a change at that step began.")


@dataclass(frozen=True)
class Change:
    """A figure of a layer or parameter, beside what is usual for it or for its siblings."""

    part: ModelPart
    metric: Metric
    value: float
    usual: float
    score: float

    @property
    def amount(self) -> str:
        if math.isinf(self.score):
            return "non-finite"
        if self.metric.kind == "magnitude":
            return text.factor(self.value, self.usual)
        return ("+" if self.value > self.usual else "") + text.figure(self.metric, self.value - self.usual)


@dataclass(frozen=True)
class Changes:
    """The answer to what changed most at one step, and where that began."""

    step: int | None
    """The step that was looked at: the one asked for, or else the nearest sample."""
    by_flight_recorder: bool
    summary: str
    """What was compared, or why nothing could be."""
    ranked: list[Change]
    """The largest of each layer's changes, from the largest down."""
    origin: Change | None = None
    """The layer in which something began at this very step, if the figures show one."""
    origin_lead: str = ""
    """The words before the origin's name."""


def changes_at(figures: Figures, asked: int) -> Changes:
    flight = [metric for metric in figures.catalog.metrics.values() if metric.when == "incident" and not metric.label]
    series = {metric: points_by_name(figures, metric.name) for metric in flight}
    steps = _steps_of(series)
    by_flight = asked in steps[1:]
    step, lead = asked, "By the flight recorder, against"
    if not by_flight:
        series = {metric: points_by_name(figures, metric.name) for metric in figures.catalog.sampled}
        if not (steps := _steps_of(series)):
            return Changes(None, False, "This run has no sample of its layers.", [])
        # What a step does to the weights shows only after it.
        step = next((sampled for sampled in steps if sampled >= asked), steps[-1])
        lead = "Against"
        if step != asked:
            reason = "was not sampled, or TensorBoard dropped it" if figures.is_thinned else "was not sampled"
            lead = f"Step {asked} {reason}. This is the {'next' if step > asked else 'last'} sample, {step}, against"
    before = [earlier for earlier in steps if earlier < step][-_COMPARED:]
    if not before:
        return Changes(step, False, f"Step {step} is the first sample, so there is nothing to compare it with.", [])
    found = _all_changes(figures.catalog, series, step)
    summary = f"{lead} the {text.count(len(before), 'step' if by_flight else 'sample')} before it."
    ranked = _ranked(_one_for_each_layer(found))
    if not ranked:
        return Changes(step, by_flight, f"{summary} Nothing changed.", [])
    if figures.is_thinned and not by_flight:
        start = _THINNED
    else:
        start = origin_at(figures, series, step, before[-1]) if step == asked else _NOT_RECORDED
    origin = next((one for one in found if (one.metric, one.part.name) == (start.metric, start.name)), None)
    if origin is None:
        return Changes(step, by_flight, f"{summary} {start.words if start.name is None else NO_ORIGIN.words}", ranked)
    return Changes(step, by_flight, summary, ranked, origin, start.words)


def _steps_of(series: dict[Metric, dict[str, Points]]) -> list[int]:
    found = [steps for named in series.values() for steps, _ in named.values()]
    return list(map(int, np.unique(np.concatenate(found)))) if found else []


def _all_changes(catalog: RunCatalog, series: dict[Metric, dict[str, Points]], step: int) -> list[Change]:
    """In the order of computing: outputs from the input on, then gradients from the loss back, then updates."""
    by_base = {metric.base: named for metric, named in series.items()}
    spreads, found = by_base.get(metrics.ACTIVATION_STD, {}), []
    for metric, named in series.items():
        for name, points in named.items() if metric.kind != "index" else ():
            if (value := value_at(points, step)) is None:
                continue
            earlier, spread = _before(points, step), _before(spreads.get(name, NO_POINTS), step)
            if metric.base == metrics.ACTIVATION_NONFINITE and not earlier:
                usual, score = 0.0, math.inf if spread else 0.0
            elif not (finite := [one for one in earlier if math.isfinite(one)]):
                continue
            else:
                usual = median(finite)
                score = _score(
                    metric, value, usual, finite, median(spread) if spread and metric.of_finite_values else 0.0
                )
            if score >= _LEAST:
                found.append(Change(catalog.parts(metric)[name], metric, value, usual, score))

    def order(change: Change) -> tuple[int, int]:
        depth = change.part.depth
        return change.metric.phase.value, -depth if change.metric.phase is Phase.BACKWARD else depth

    return sorted(found, key=order)


def _before(points: Points, step: int) -> list[float]:
    return list(map(float, points[1][: points[0].searchsorted(step)][-_COMPARED:]))


def _score(metric: Metric, value: float, usual: float, earlier: list[float], std: float) -> float:
    def distance(one: float) -> float:
        if one == usual:
            return 0.0
        if metric.kind == "share":
            return math.log1p(10 * abs(one - usual))
        if metric.kind == "signed":
            # A mean near zero may grow a hundredfold and mean nothing beside the spread. Extremes swing with the batch.
            return math.log1p(abs(one - usual) / (max(abs(usual), std) or abs(one))) / 2
        return abs(math.log(one) - math.log(usual)) if one > 0 and usual > 0 else _TO_OR_FROM_ZERO

    # A figure that always swings, such as a gradient that is only rounding noise, must swing further.
    return distance(value) - 2 * median(map(distance, earlier)) if math.isfinite(value) else math.inf


def _one_for_each_layer(found: list[Change]) -> list[Change]:
    """Each layer's largest change, or an earlier one of much the same size: a gradient follows an output."""
    largest = {change.part.layer: change.score for change in sorted(found, key=lambda change: change.score)}
    chosen: dict[str, Change] = {}
    for change in found:
        if change.score >= 0.85 * largest[change.part.layer]:
            chosen.setdefault(change.part.layer, change)
    return list(chosen.values())


def _ranked(found: list[Change]) -> list[Change]:
    levels, level = {}, math.inf
    for score in sorted({change.score for change in found}, reverse=True):
        levels[score] = level = level if score >= level - _TIE else score
    return sorted(found, key=lambda change: -levels[change.score])
