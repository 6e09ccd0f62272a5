"""A row of figures for each layer, the folding of repeated blocks, and the layers that differ from their siblings."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

from hooklog.schema import metrics
from hooklog.schema.metrics import Metric, menu_order
from hooklog.view.catalog import ModelPart
from hooklog.view.changes import Change
from hooklog.view.figures import Figures, points_by_name, value_at

_LEAST_SIBLINGS = 3
_ODD_FACTOR, _ODD_SHARE = 5, 0.3


@dataclass(frozen=True)
class ReportRow:
    layer: ModelPart
    step: int | None
    values: dict[Metric, float]


@dataclass(frozen=True)
class Group:
    name: str
    rows: list[ReportRow]

    def has(self, wanted: list[Metric]) -> bool:
        return any(metric in row.values for row in self.rows for metric in wanted)

    def value(self, metric: Metric) -> float | None:
        """The median, unless that would hide NaN or inf."""
        found = [row.values[metric] for row in self.rows if metric in row.values]
        if found and metric.base == metrics.ACTIVATION_NONFINITE:
            return sum(found)
        return next((value for value in found if not math.isfinite(value)), median(found) if found else None)


def layer_rows(figures: Figures, step: int | None = None) -> list[ReportRow]:
    """At `step`, or each at its latest sample. Modules of which only parameters were recorded come last."""
    catalog = figures.catalog
    owned: dict[str, list[ModelPart]] = defaultdict(list)
    for parameter in catalog.parameters.values():
        for name in (parameter.layer, *(other for other in parameter.tied if other in catalog.layers)):
            owned[name].append(parameter)
    series = {metric: points_by_name(figures, metric.name) for metric in catalog.sampled}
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


def folded(rows: list[ReportRow], most: int) -> list[Group]:
    """Repeated blocks as one group each, and coarser groups for as long as there are more than `most`."""
    groups: list[Group] = []
    for pattern, least in _ways_to_fold(rows):
        if len(groups := _grouped(rows, pattern, least)) <= most:
            break
    return groups


def _ways_to_fold(rows: list[ReportRow]) -> Iterator[tuple[Callable[[str], str], int]]:
    # The layers of a plain Sequential are no blocks, so they stay apart while there is room.
    yield (lambda name: _numbered(name) if "." in name else name), _LEAST_SIBLINGS
    yield _numbered, 2
    yield _without_digits, 2
    deepest = max((row.layer.name.count(".") for row in rows), default=0)
    for depth in range(deepest, -1, -1):
        yield partial(_enclosing, depth), 2


def _enclosing(depth: int, name: str) -> str:
    return ".".join([*_without_digits(name).split(".")[:-1][:depth], "**"])


def _numbered(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.:])", "*", name)


def _without_digits(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def _grouped(rows: list[ReportRow], pattern: Callable[[str], str], least: int) -> list[Group]:
    keys = [(pattern(row.layer.name), row.layer.class_name) for row in rows]
    members: dict[tuple[str, str | None], list[ReportRow]] = defaultdict(list)
    for key, row in zip(keys, rows):
        members[key].append(row)
    groups = []
    for key, row in zip(keys, rows):
        if len(members[key]) < least:
            groups.append(Group(row.layer.name, [row]))
        elif members[key][0] is row:
            # A wider pattern than its members need would say less of them.
            exact, *others = {_numbered(member.layer.name) for member in members[key]}
            groups.append(Group(key[0] if others else exact, members[key]))
    return groups


def standouts(rows: list[ReportRow], shown: list[Group]) -> list[Change]:
    """Each folded layer that is far from its siblings, by the figure in which it is furthest. The oddest first."""
    hidden = {row.layer.name for group in shown if len(group.rows) > 1 for row in group.rows}
    columns = sorted({metric for row in rows for metric in row.values}, key=menu_order)
    found: list[Change] = []
    # A layer is held against its closest kin: the same layer of other blocks, if there are such.
    for groups in (_grouped(rows, _numbered, _LEAST_SIBLINGS), _grouped(rows, _without_digits, _LEAST_SIBLINGS), shown):
        for group in groups:
            if len(group.rows) > 1 and (judged := hidden & {row.layer.name for row in group.rows}):
                found += [odd for metric in columns for odd in _odd_ones(group, metric) if odd.part.name in judged]
                hidden -= judged
    oddest: dict[str, Change] = {}
    for odd in sorted(found, key=lambda odd: -odd.score):
        oddest.setdefault(odd.part.name, odd)
    return list(oddest.values())


def _odd_ones(group: Group, metric: Metric) -> Iterator[Change]:
    is_count = metric.base == metrics.ACTIVATION_NONFINITE
    values = [row.values.get(metric, 0.0 if is_count else None) for row in group.rows]
    finite = sorted(value for value in values if value is not None and math.isfinite(value))
    if not finite or metric.kind == "signed":
        return
    usual = finite[(len(finite) - 1) // 2]
    for row, value in zip(group.rows, values):
        if value is None or value == usual:
            continue
        if not math.isfinite(value) or (is_count and not usual):
            score = math.inf
        elif metric.kind == "share":
            score = _ODD_FACTOR * abs(value - usual) / _ODD_SHARE
        else:
            score = max(value / usual, usual / value) if value and usual else 1e6
        if score >= _ODD_FACTOR:
            yield Change(row.layer, metric, value, usual, score)
