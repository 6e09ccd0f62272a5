"""What the tab's code is told of a run, whether TensorBoard serves it or it stands in a file."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from hooklog.schema import documents
from hooklog.schema.metrics import Metric, Phase
from hooklog.view import colors, text
from hooklog.view.batch import batches_of
from hooklog.view.blocks import far_off, places_of, repeated
from hooklog.view.catalog import ModelPart, RunCatalog
from hooklog.view.changes import Change, changes_at
from hooklog.view.dashboard.networks import networks
from hooklog.view.figures import Figures, Points, Values
from hooklog.view.grid import BORROWED, FAR_OFF, NONFINITE, Grid
from hooklog.view.precision import precision_of
from hooklog.view.verdict import verdict_of

_MOST_CHANGES = 8


def of_runs(names: list[str]) -> dict[str, Any]:
    kinds = {name: kind.meaning for name, kind in documents.KIND_TABLE.items()}
    return {"runs": names, "palette": colors.PALETTE, "kinds": kinds}


def of_run(figures: Figures) -> dict[str, Any]:
    catalog, verdict = figures.catalog, verdict_of(figures)
    metrics, network_of, has_kin = catalog.metrics.values(), networks(catalog), repeated(places_of(catalog))

    def part(entry: ModelPart) -> dict[str, Any]:
        return {**vars(entry), "network": network_of[entry.name], "repeated": entry.name in has_kin}

    return {
        "layers": list(map(part, catalog.layers.values())),
        "parameters": list(map(part, catalog.parameters.values())),
        "overview": [{**_described(owner.metric), "tag": tag} for tag, owner in catalog.curves.items()],
        "findings": [vars(finding) for finding in catalog.findings],
        "bad_steps": [vars(one) for one in catalog.bad_steps],
        "metrics": [_described(metric) for metric in metrics if metric.kind != "histogram"],
        "histograms": [
            {**_described(metric), "names": catalog.rows(metric)} for metric in metrics if metric.kind == "histogram"
        ],
        "verdict": verdict.headline,
        "limits": verdict.limits,
        "batches": [given._asdict() for given in batches_of(catalog)],
        "precision": [
            {
                "title": found.title + " that TensorBoard kept" * (figures.is_thinned and not found.label),
                "lists": [
                    [heading, [[one.layer, words] for one, words in layers]] for heading, layers in found.lists()
                ],
            }
            for found in precision_of(figures)
        ],
        "source": catalog.source,
        "thinned": figures.is_thinned,
    }


def _described(metric: Metric) -> dict[str, Any]:
    fields = ("name", "base", "title", "heading", "kind", "label", "of_parameters", "meaning", "when", "record")
    return {field: getattr(metric, field) for field in fields} | {"backward": metric.phase is Phase.BACKWARD}


def with_far_off(grid: Grid, metric: Metric, catalog: RunCatalog) -> tuple[Grid, dict[str, str]]:
    """The grid with those cells marked that a folded block should show, and by how much each such row is off."""
    values = np.where(grid.states & (NONFINITE | BORROWED), np.nan, grid.values)
    is_far, against = far_off(grid.names, values, metric, places_of(catalog))
    amounts = {}
    for row in np.flatnonzero(is_far.any(axis=1)):
        columns = np.flatnonzero(is_far[row])
        own, others = abs(values[row, columns]), abs(values[against[row], columns])
        with np.errstate(divide="ignore", invalid="ignore"):
            middle = np.argsort(own - others if metric.kind == "share" else own / others)[len(columns) // 2]
        value, other = float(own[middle]), float(others[middle])
        amounts[grid.names[row]] = f"{value - other:+.0%}" if metric.kind == "share" else text.factor(value, other)
    return replace(grid, states=grid.states | is_far * np.uint8(FAR_OFF)), amounts


def packed(grid: Grid, amounts: dict[str, str]) -> bytes:
    """A header's length, the JSON header, the values and the states. A million cells are too slow as JSON."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = grid.values.astype("<f4")
    values = narrow if np.array_equal(narrow, grid.values, equal_nan=True) else grid.values.astype("<f8")
    fields = {"names": grid.names, "steps": grid.steps.tolist(), "width": values.itemsize}
    header = json.dumps(fields | {"amounts": list(amounts.items())}).encode()
    # A typed array must start at a multiple of its width.
    header += b" " * (-(len(header) + 4) % 8)
    return len(header).to_bytes(4, "little") + header + values.tobytes() + grid.states.tobytes()


def extremes(points: Points, places: int) -> Points:
    """Of a long curve, the least and greatest of each stretch, so that no spike is lost. NaN counts as both."""
    steps, values = points
    if len(steps) <= 2 * places:
        return points
    stretches = np.array_split(np.arange(len(steps)), places)
    kept = np.unique([own[pick(values[own])] for own in stretches for pick in (np.argmin, np.argmax)])
    return steps[kept], values[kept]


def by_expert(buckets: Values) -> Values:
    """A bucket for each expert again, where TensorBoard has stretched the outermost busy ones over idle experts."""
    if len(buckets) < 2:
        return buckets
    experts = np.arange(round(buckets[-1, 1] + 0.5))
    counts, first = np.zeros(len(experts)), round(buckets[0, 1] - 0.5)
    counts[first : first + len(buckets)] = buckets[:, 2]
    return np.stack([experts - 0.5, experts + 0.5, counts], 1)


def of_changes(figures: Figures, step: int) -> dict[str, Any]:
    def plain(change: Change) -> dict[str, Any]:
        values = {key: text.figure(change.metric, getattr(change, key)) for key in ("usual", "value")}
        return {"name": change.part.name, "metric": change.metric.name, "amount": change.amount} | values

    found = changes_at(figures, step)
    origin = found.origin and plain(found.origin) | {"lead": found.origin_lead.capitalize()}
    ranked = list(map(plain, found.ranked[:_MOST_CHANGES]))
    return {"step": found.step, "summary": found.summary, "ranked": ranked, "origin": origin}
