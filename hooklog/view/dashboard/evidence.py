"""The cell of the heatmap that shows a finding, or the reason that there is none."""

from typing import NamedTuple

from hooklog.schema import documents, metrics
from hooklog.schema.documents import Finding
from hooklog.schema.metrics import Phase
from hooklog.view.figures import Figures
from hooklog.view.grid import BORROWED, NONFINITE, PRESENT, build_grid

_ANY_KIND = (metrics.ACTIVATION_STD, metrics.GRAD_OUTPUT_NORM, metrics.GRAD_NORM)


class FindingCell(NamedTuple):
    metric: str | None
    name: str | None
    """None where no cell shows it."""
    note: str = ""
    curve: str | None = None
    """For a finding that names no layer: the curve of the whole model to look at, or "" for the loss."""


def evidence_for(figures: Figures, finding: Finding) -> FindingCell:
    catalog, layer, step = figures.catalog, finding.layer, finding.step
    shown_by = kind.shown_by if (kind := documents.KIND_TABLE.get(finding.kind)) else _ANY_KIND
    is_nonfinite = finding.kind == "nonfinite"
    # A layer that returns several tensors has a row for each, and a finding may also name a parameter.
    parts = [*catalog.layers.values(), *catalog.parameters.values()]
    named = {part.name for part in parts if layer in (part.name, part.layer, part.layer.partition(":")[0])}
    no_row = f"The heatmap has no row for {layer}"
    elsewhere, fallback, is_thinned = None, None, False
    for metric in (catalog.metrics[name] for name in shown_by if name in catalog.metrics):
        own = [name for name in catalog.rows(metric) if name in named]
        if metric.kind == "histogram" or (named and not (own or is_nonfinite)):
            continue
        if own and finding.kind == "no_gradient":
            return FindingCell(metric.name, own[0])  # an empty row is its evidence
        grid, sign = build_grid(figures, metric, None if is_nonfinite else own), NONFINITE if is_nonfinite else PRESENT
        is_shown = (grid.states[:, grid.steps == step] & (sign | BORROWED) == sign).any(axis=1)
        shown = [name for name, shows in zip(grid.names, is_shown) if shows]
        if found := [name for name in shown if name in named]:
            return FindingCell(metric.name, found[0])
        if shown and elsewhere is None:
            name = shown[-1 if metric.phase is Phase.BACKWARD else 0]
            reason = "Its own row is finite" if named else no_row
            elsewhere = FindingCell(metric.name, name, f"{reason}. NaN or inf first shows in {name}, at step {step}.")
        fallback = fallback or (metric.name if (own or not named) and metric.is_sampled else None)
        is_thinned |= figures.thinned_at is not None and len(grid.steps) >= figures.thinned_at
    if elsewhere is not None:
        return elsewhere
    if not named:
        curves = [owner.metric.name for owner in catalog.curves.values()]
        curve = next((name for name in shown_by if name in curves and name not in metrics.BY_NAME), "")
        return FindingCell(fallback, None, f"{no_row}. What changed most at step {step} is listed instead.", curve)
    reason = f"the run has no figure of {layer} at that step in which it would show"
    if is_thinned:
        reason = "TensorBoard keeps a random part of a long run's points, and has dropped these. "
        reason += f"`hooklog report RUN --step {step}` reads them all"
    return FindingCell(fallback, None, f"No cell shows this finding at step {step}: {reason}.")
