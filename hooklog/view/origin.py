"""The layer in which trouble began at a step. A change spreads, so the largest one is seldom the cause.

A wrong pointer costs more than none. So a layer is named only if its figure leapt at that very step, far beyond its own
earlier moves, while what was computed just before it did not.
"""

import math
from typing import NamedTuple

import numpy as np

from hooklog.schema import metrics
from hooklog.schema.metrics import Metric, Phase
from hooklog.view.figures import Figures, Points, value_at

Series = dict[Metric, dict[str, Points]]

# A layer passes these on to the next. A parameter's figures, a mean or a share may leap with no effect on anything.
_PASSED_ON = (
    metrics.ACTIVATION_STD, metrics.ACTIVATION_RMS, metrics.FLIGHT_ACTIVATION_NORM,
    metrics.GRAD_OUTPUT_NORM, metrics.FLIGHT_GRAD_OUTPUT_NORM,
)  # fmt: skip
_HISTORY, _LEAST_HISTORY = 8, 3
# In healthy runs a layer's gradient swings much more than its output.
_LEAST_LEAP = {Phase.FORWARD: math.log(4), Phase.BACKWARD: math.log(10)}
_OVER_OWN_MOVES = 3
_RECENT_LOSSES, _LOSS_LEAP = 100, 2


class Origin(NamedTuple):
    """The layer and figure in which a change began, or the reason that none can be named."""

    words: str
    """What stands before the name, or else why there is none."""
    metric: Metric | None = None
    name: str | None = None


NO_ORIGIN = Origin("No layer stands out as the start of a change.")


def origin_at(figures: Figures, series: Series, step: int, previous: int) -> Origin:
    """`series` has `step`, and `previous` before it."""
    catalog = figures.catalog
    for finding in catalog.findings:
        subjects = [prefix + subject for prefix in catalog.prefixes for subject in ("model", "input")]
        if previous < finding.step <= step and finding.layer in subjects and finding.layer not in catalog.layers:
            return Origin(f"The finding at step {finding.step} gives the cause, which lies in no layer.")
    if (onset := _onset_of_the_loss(figures, previous, step)) is not None:
        return Origin(f"The loss had gone wrong by step {onset}, which was not recorded, so no origin can be told.")
    if any(_is_broken(metric, points, step, previous) for metric, named in series.items() for points in named.values()):
        return _origin_of_nonfinite(figures, series, step, previous)
    if not any(
        points[0].searchsorted(step) >= _LEAST_HISTORY for named in series.values() for points in named.values()
    ):
        return Origin("That is too few to tell a leap from ordinary growth.")
    for phase, least in _LEAST_LEAP.items():
        chain = [(metric, name, *_leap(points, step)) for metric, name, points in _chain(figures, series, phase)]
        for at, (metric, name, leap, own_moves) in enumerate(chain):
            # An expert that gets no token has a gradient of 0, and is none the worse for it.
            if leap >= max(least, _OVER_OWN_MOVES * own_moves) and (phase is Phase.FORWARD or leap < math.inf):
                upstream = [move for _, other, move, _ in chain[:at] if other != name and not math.isnan(move)]
                if not upstream:
                    return _at_the_start(metric, name)
                # Growth that builds up over many layers begins in none of them.
                return Origin("begins in", metric, name) if leap - max(upstream) >= least else NO_ORIGIN
        # Gradients follow the outputs, so they tell nothing once those have moved.
        if any(leap >= least / 2 for _, _, leap, _ in chain):
            break
    return NO_ORIGIN


def _chain(
    figures: Figures, series: Series, phase: Phase, any_figure: bool = False
) -> list[tuple[Metric, str, Points]]:
    """In the order of computing."""
    found = [
        (metric, name, points)
        for metric, named in series.items()
        if metric.phase is phase and (any_figure or metric.base in _PASSED_ON)
        for name, points in named.items()
    ]
    direction = -1 if phase is Phase.BACKWARD else 1
    return sorted(found, key=lambda link: direction * figures.catalog.parts(link[0])[link[1]].depth)


def _at_the_start(metric: Metric, name: str) -> Origin:
    if metric.phase is Phase.FORWARD:
        return Origin("begins in or before", metric, name)
    return Origin("The gradient has changed from the last layer on, so the cause lies in the loss or the batch.")


def _leap(points: Points, step: int) -> tuple[float, float]:
    """How far a figure lies outside its recent values, and its largest recent move. Both are logarithms of factors."""
    value, earlier = value_at(points, step), points[1][: points[0].searchsorted(step)][-_HISTORY:]
    if (
        value is None
        or not math.isfinite(value)
        or not len(earlier)
        or not (np.isfinite(earlier) & (earlier > 0)).all()
    ):
        return math.nan, math.nan
    level, levels = math.log(value) if value > 0 else -math.inf, np.log(earlier)
    own_moves = abs(np.diff(levels)).max() if len(levels) >= _LEAST_HISTORY else math.inf
    return max(0.0, level - levels.max(), levels.min() - level), own_moves


def _is_broken(metric: Metric, points: Points, step: int, previous: int) -> bool:
    """Whether NaN or inf is new at this step. A mask's -inf is always there."""
    if metric.base == metrics.ACTIVATION_NONFINITE:
        return value_at(points, step) is not None and value_at(points, previous) is None
    now, before = value_at(points, step), value_at(points, previous)
    return now is not None and not math.isfinite(now) and (before is None or math.isfinite(before))


def _origin_of_nonfinite(figures: Figures, series: Series, step: int, previous: int) -> Origin:
    for finding in figures.catalog.findings:
        if finding.kind == "nonfinite" and finding.step < step and finding.step >= previous:
            return Origin(f"NaN or inf was there by step {finding.step}, so it does not begin here.")
    for phase in Phase:
        chain = [
            link for link in _chain(figures, series, phase, any_figure=True) if value_at(link[2], step) is not None
        ]
        for metric, name, points in chain:
            if _is_broken(metric, points, step, previous):
                is_first = name == chain[0][1] and phase is not Phase.UPDATE
                return _at_the_start(metric, name) if is_first else Origin("begins in", metric, name)
    return NO_ORIGIN


def _onset_of_the_loss(figures: Figures, previous: int, step: int) -> int | None:
    """The first step before `step` at which the loss leapt since `previous`, or from which it has been non-finite."""
    for tag in figures.catalog.losses():
        steps, values = figures.curve(tag)[0]
        since, until = steps.searchsorted([previous + 1, step])
        is_finite = np.isfinite(values[:until])
        if until and not is_finite[-1]:
            return int(steps[np.flatnonzero(is_finite)[-1] + 1 if is_finite.any() else 0])
        recent = values[:since][is_finite[:since]][-_RECENT_LOSSES:]
        if len(recent) >= _LEAST_HISTORY:
            top = recent.max() + max(_LOSS_LEAP * np.ptp(recent), abs(recent.max()) / 10)
            for at in np.flatnonzero(values[since:until] > top)[:1]:
                return int(steps[since + at])
    return None
