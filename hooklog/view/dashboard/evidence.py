"""The cell of the heatmap that shows a finding, or the reason that there is none."""

from typing import NamedTuple

from hooklog.schema import documents, metrics
from hooklog.schema.documents import Finding
from hooklog.schema.metrics import Metric, Phase
from hooklog.view.catalog import RunCatalog
from hooklog.view.figures import Figures, value_at
from hooklog.view.grid import BORROWED, NONFINITE, PRESENT, build_grid

_ANY_KIND = (metrics.ACTIVATION_STD, metrics.GRAD_OUTPUT_NORM, metrics.GRAD_NORM)


class FindingCell(NamedTuple):
    """Where the tab goes when a finding is clicked."""

    metric: str | None
    name: str | None
    """None where no cell shows it."""
    note: str = ""
    curve: str | None = None
    """For a finding that names no layer: the curve of the whole model to look at, or "" for the loss."""
    changes: bool = False
    """Whether what changed most at its step bears on it."""


def evidence_for(figures: Figures, finding: Finding) -> FindingCell:
    catalog, layer, step = figures.catalog, finding.layer, finding.step
    kind = documents.KIND_TABLE.get(finding.kind, documents.FindingKind("", _ANY_KIND))
    if kind.curves and (shown_curve := _curve_that_shows(figures, finding, kind.curves)):
        metric_name = next((name for name in kind.shown_by if name in catalog.metrics), None)
        note = f"This finding names no layer. The strip shows the {shown_curve.title.lower()}."
        return FindingCell(metric_name, None, note, shown_curve.name)
    is_nonfinite = finding.kind == "nonfinite"
    # A layer that returns several tensors has a row for each, and a finding may also name a parameter.
    parts = [*catalog.layers.values(), *catalog.parameters.values()]
    named = {part.name for part in parts if layer in (part.name, part.layer, part.layer.partition(":")[0])}
    if finding.kind == "router_collapse":
        named = _router_of(catalog, layer) or named
    no_row = f"The heatmap has no row for {layer}"
    elsewhere, fallback = None, None
    for metric in (catalog.metrics[name] for name in kind.shown_by if name in catalog.metrics):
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
    if elsewhere is not None:
        return elsewhere
    if not named and layer.endswith("loss"):
        return FindingCell(fallback, None, f"{no_row}. What changed most at step {step} is listed instead.", "", True)
    if not named:
        return FindingCell(fallback, None, f"{no_row}. The strip shows the loss.", "")
    reason = f"the run has no figure of {layer} at that step in which it would show"
    if figures.is_thinned:
        reason = "TensorBoard keeps a random part of a long run's points, and has dropped these. "
        reason += f"`hooklog report RUN --step {step}` reads them all"
    return FindingCell(fallback, None, f"No cell shows this finding at step {step}: {reason}.")


def _router_of(catalog: RunCatalog, layer: str) -> set[str]:
    """Where the model's own `forward` chooses, the finding names the gate, and the load stands under `model`."""
    routers = catalog.recorded.get(metrics.ROUTER_MAX_LOAD, set())
    models = {f"{prefix}model" for prefix in catalog.prefixes if layer.startswith(prefix)}
    return routers & {layer} or routers & models


def _curve_that_shows(figures: Figures, finding: Finding, choices: tuple[str, ...]) -> Metric | None:
    """The first that has fallen to next to nothing at the finding's step, or else the first that the run has."""
    prefix = finding.layer.removesuffix("model")
    own = {owner.metric.base: tag for tag, owner in figures.catalog.curves.items() if owner.prefix == prefix}
    found = figures.points(own.values())
    held = [base for base in choices if own.get(base) in found]

    def has_fallen(base: str) -> bool:
        # The stepped norm may have been small from the start, and is then small beside the norm before clipping.
        points, made = found[own[base]], found.get(own.get(metrics.TOTAL_GRAD_NORM, ""))
        usual = value_at(made, finding.step) if base == metrics.STEPPED_GRAD_NORM else points[1].max()
        return (now := value_at(points, finding.step)) is not None and usual is not None and now <= usual / 30

    return next((metrics.OF_MODEL[base] for base in [*filter(has_fallen, held), *held]), None)
