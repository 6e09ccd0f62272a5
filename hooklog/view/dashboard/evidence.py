"""The cell of the heatmap that shows a finding, or the reason that there is none."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from hooklog.schema import documents, metrics, tags
from hooklog.schema.documents import Finding
from hooklog.schema.metrics import Metric, Phase
from hooklog.view.figures import Figures, points_by_name, value_at

_NONFINITE, _NO_GRADIENT = "nonfinite", "no_gradient"
_ANY_KIND = (metrics.ACTIVATION_STD, metrics.GRAD_OUTPUT_NORM, metrics.GRAD_NORM)


class Evidence(NamedTuple):
    metric: str | None
    name: str | None
    """None where no cell shows it."""
    note: str = ""


def evidence_for(figures: Figures, finding: Finding) -> Evidence:
    catalog, step = figures.catalog, finding.step
    kind = documents.KIND_TABLE.get(finding.kind)
    metrics = [catalog.metrics[name] for name in (kind.shown_by if kind else _ANY_KIND) if name in catalog.metrics]
    elsewhere, fallback, is_thinned = None, None, False
    for metric in metrics:
        own = [name for name in catalog.rows(metric) if _is_of(figures, metric, name, finding.layer)]
        if own and finding.kind == _NO_GRADIENT:
            return Evidence(metric.name, own[0])  # an empty row is its evidence
        if finding.kind == _NONFINITE:
            shown = list(_nonfinite_rows(figures, metric, step))
        else:
            shown = [name for name, value in _values(figures, metric.name, own, step).items() if value is not None]
        if found := [name for name in shown if name in own]:
            return Evidence(metric.name, found[0])
        if shown and elsewhere is None:
            name = shown[-1 if metric.phase is Phase.BACKWARD else 0]
            reason = "The model's input has no row" if finding.layer not in catalog.layers else "Its own row is finite"
            elsewhere = Evidence(metric.name, name, f"{reason}. NaN or inf first shows in {name}, at step {step}.")
        if own and metric.is_sampled:
            fallback = fallback or metric.name
        some = figures.points([tags.tag(metric.name, name) for name in own or catalog.rows(metric)[:1]]).values()
        is_thinned |= any(len(steps) >= (figures.thinned_at or math.inf) for steps, _ in some)
    if elsewhere is not None:
        return elsewhere
    if is_thinned:
        reason = (
            "TensorBoard keeps a random part of a long run's points, and has dropped these. "
            f"`hooklog report RUN --step {step}` reads them all"
        )
    else:
        reason = f"the run has no figure of {finding.layer} at that step in which it would show"
    return Evidence(fallback, None, f"No cell shows this finding at step {step}: {reason}.")


def _is_of(figures: Figures, metric: Metric, name: str, layer: str) -> bool:
    owner = figures.catalog.parameters[name].layer if metric.of_parameters else name
    return owner == layer or owner.startswith(f"{layer}:")


def _values(figures: Figures, metric: str, names: list[str], step: int) -> dict[str, float | None]:
    found = figures.points([tags.tag(metric, name) for name in names])
    return {name: value_at(found.get(tags.tag(metric, name)), step) for name in names}


def _nonfinite_rows(figures: Figures, metric: Metric, step: int) -> Iterator[str]:
    if metric.nonfinite_counts:
        counts = _values(figures, metric.nonfinite_counts, figures.catalog.rows(metric), step)
        yield from (name for name, count in counts.items() if count)
    else:
        for name, points in points_by_name(figures, metric).items():
            if not math.isfinite(value_at(points, step) or 0):
                yield name
