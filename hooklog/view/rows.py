"""A row of figures for each layer, the folding of repeated blocks, and the layers that differ from their siblings."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import median, mode

import numpy as np

from hooklog.schema import metrics
from hooklog.schema.metrics import Metric, Phase, menu_order
from hooklog.view import precision
from hooklog.view.blocks import LEAST_KIN, Role, far_off, places_of
from hooklog.view.catalog import ModelPart, RunCatalog
from hooklog.view.changes import Change
from hooklog.view.figures import Figures, points_by_name, value_at


@dataclass(frozen=True)
class ReportRow:
    """One layer's figures at one step."""

    layer: ModelPart
    step: int | None
    values: dict[Metric, float]


@dataclass(frozen=True)
class Group:
    """One line of the report's table: a layer, or the same layer of repeated blocks."""

    name: str
    rows: list[ReportRow]

    def has(self, wanted: list[Metric]) -> bool:
        return any(metric in row.values for row in self.rows for metric in wanted)

    def value(self, metric: Metric) -> float | None:
        """The median, unless that would hide NaN or inf. Of indices, the commonest."""
        found = [row.values[metric] for row in self.rows if metric in row.values]
        if found and metric.base == metrics.ACTIVATION_NONFINITE:
            return sum(found)
        if found and metric.kind == "index":
            return mode(found)
        return next((value for value in found if not math.isfinite(value)), median(found) if found else None)


def layer_rows(figures: Figures, step: int | None = None, shown: list[Metric] | None = None) -> list[ReportRow]:
    """At `step`, or each at its latest sample. Modules of which only parameters were recorded come last."""
    catalog = figures.catalog
    owned: dict[str, list[ModelPart]] = defaultdict(list)
    for parameter in catalog.parameters.values():
        for name in (parameter.layer, *(other for other in parameter.tied if other in catalog.layers)):
            owned[name].append(parameter)
    series = {metric: points_by_name(figures, metric.name) for metric in shown or catalog.sampled}
    rows = []
    for layer in [*catalog.layers.values(), *(ModelPart(name, name) for name in owned if name not in catalog.layers)]:
        largest_first = [one.name for one in sorted(owned[layer.name], key=lambda one: -math.prod(one.shape or ()))]
        parts = {
            metric: [named[name] for name in (largest_first if metric.of_parameters else [layer.name]) if name in named]
            for metric, named in series.items()
        }
        # All from one step: a healthy figure from before a layer turned NaN would mislead.
        ends = [int(steps[-1]) for found in parts.values() for steps, _ in found]
        at = max(ends, default=None) if step is None else step
        values = {}
        for metric, found in parts.items():
            if at is not None and (own := [value for one in found if (value := value_at(one, at)) is not None]):
                values[metric] = math.hypot(*own) if len(own) > 1 and metric.base.endswith("norm") else own[0]
        rows.append(ReportRow(layer, at if values else None, values))
    return rows


def folded(catalog: RunCatalog, rows: list[ReportRow], most: int) -> list[Group]:
    """The same layer of repeated blocks as one group. With over `most` groups, pairs and single layers fold too."""
    enclosing = {row.layer.name[: dot.start()] for row in rows for dot in re.finditer(r"\.", row.layer.name)}
    for is_crowded in (False, True):
        places, kin = places_of(catalog, is_crowded), defaultdict[Role, list[ReportRow]](list)
        for row in rows:
            kin[places[row.layer.name].role].append(row)
        groups = []
        for row in rows:
            role, block = places[row.layer.name]
            # The layers of a plain Sequential are no blocks, so they stay apart while there is room.
            is_lone = len(role.structures) == 1 and block not in enclosing
            if len(kin[role]) < (2 if is_crowded else LEAST_KIN) or (is_lone and not is_crowded):
                groups.append(Group(row.layer.name, [row]))
            elif kin[role][0] is row:
                groups.append(Group(role.pattern, kin[role]))
        if len(groups) <= most:
            break
    return groups


def standouts(catalog: RunCatalog, rows: list[ReportRow], shown: list[Group]) -> list[Change]:
    """Each folded layer that is far from its kin, in the order of computing, so that a cause precedes its effects."""
    hidden = {row.layer.name for group in shown if len(group.rows) > 1 for row in group.rows}
    names, found = [row.layer.name for row in rows], []
    strict, loose = (places_of(catalog, loosely) for loosely in (False, True))
    places = {name: strict[name] if strict[name].block else loose[name] for name in names}
    for metric in sorted({metric for row in rows for metric in row.values}, key=menu_order):
        # The table of precision names its own worst layers.
        if metric.kind == "signed" or metric.record == precision.RECORD:
            continue
        absent = 0.0 if metric.base == metrics.ACTIVATION_NONFINITE else math.nan
        own = [row.values.get(metric) for row in rows]
        values = np.array([[absent if value is None else math.inf if math.isnan(value) else value] for value in own])
        is_far, against = far_off(names, values, metric, places)
        for at in np.flatnonzero(is_far):
            if names[at] in hidden and (value := own[at]) is not None:
                score = math.inf if not math.isfinite(value) or not absent else 1.0
                order = metric.phase.value, -at if metric.phase is Phase.BACKWARD else at
                found.append((order, Change(rows[at].layer, metric, value, float(values[against[at], 0]), score)))
    first: dict[str, Change] = {}
    for _, odd in sorted(found, key=lambda entry: entry[0]):
        first.setdefault(odd.part.name, odd)
    return list(first.values())
