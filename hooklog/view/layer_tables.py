"""The report's tables: the layers at one sample, those unlike their siblings, and each capture."""

import math
from collections import defaultdict

from hooklog.schema.metrics import Metric
from hooklog.view import precision, text
from hooklog.view.catalog import RunCatalog
from hooklog.view.changes import Change
from hooklog.view.rows import Group, ReportRow, folded, standouts

# Where names are long, these columns give way in this order. Then go any others but those that stay.
_SPARE = ("activation_min", "activation_mean", "activation_zeros", "grad_input_norm", "weight_norm", "activation_max")
_STAYING = ("activation_std", "dead_units", "activation_nonfinite", "grad_output_norm", "grad_norm", "update_ratio")
# Most layers have these. Any other row of `record`, such as one of attention, gets a table of its own.
_COMMON_RECORDS = ("activations", "gradients", "inputs", "weights", "updates")
_STANDOUT_LINES = 7
_MORE_ROWS = "   … {} more rows, which --all gives"


def layer_tables(
    catalog: RunCatalog, rows: list[ReportRow], recorded: list[Metric], when: str, room: int | None
) -> list[str]:
    """With no limit to the `room`, nothing is folded or cut."""
    flagged = {finding.layer for finding in catalog.findings if not recorded or not recorded[0].label}
    tables: dict[str | None, list[Metric]] = defaultdict(list)
    for metric in recorded:
        # On one screen, the few worst layers stand for the figures of precision.
        if metric.record != precision.RECORD or room is None:
            tables[None if metric.record in _COMMON_RECORDS else metric.record or "the user's"].append(metric)
    if recorded and not tables:
        return ["--all gives each layer's figures of precision."]
    main = tables.pop(None, [])
    groups = [Group(row.layer.name, [row]) for row in rows] if room is None else folded(catalog, rows, room - 2)
    below: list[str] = []
    for own in tables.values():
        share = room and max(3, room // 3 // len(tables) - 1)
        below += ["", *_table([group for group in groups if group.has(own)], own, flagged, share)]
    if room:
        below = below if room - len(below) >= 4 else []
        room -= len(below)
        groups = folded(catalog, rows, room - 2)
        if (odd := standouts(catalog, rows, groups)) and (most := min(len(odd), _STANDOUT_LINES, room // 3 - 1)) > 0:
            room -= most + 2
            groups = folded(catalog, rows, room - 2)
            cells = [["", one.part.name, _against_siblings(one)] for one in standouts(catalog, rows, groups)]
            listed = text.cut_to(text.table(cells, left=3, name_column=1), most, "  and {} more")
            below += ["", "Unlike their siblings:", *listed]
    heading = f"Each layer {when}:"
    if len(groups) < len(rows):
        heading = f"Layers {when.replace(' its ', ' their ')}. A row with * is the median of n; --all gives each:"
    groups = [group for group in groups if group.has(main) or not group.has(recorded)]
    return [heading, *_table(groups, main, flagged, room and room - 1), *below]


def _against_siblings(odd: Change) -> str:
    value, usual = (text.figure(odd.metric, one) for one in (odd.value, odd.usual))
    ratio = f" ({odd.amount})" if odd.value and odd.usual and math.isfinite(odd.score) else ""
    return f"{odd.metric.heading or odd.metric.title.lower()} {value} against {usual}{ratio}"


def _table(groups: list[Group], shown: list[Metric], flagged: set[str], room: int | None) -> list[str]:
    def is_flagged(group: Group) -> bool:
        return any(row.layer.name in flagged for row in group.rows)

    def column(metric: Metric) -> list[str]:
        return [metric.heading or metric.title.lower(), *(text.figure(metric, group.value(metric)) for group in groups)]

    def step_of(group: Group) -> str:
        return str(max((row.step for row in group.rows if row.step is not None), default="-"))

    left_out, gap = [], 0
    if room and len(groups) >= room:
        # The rows with findings stay, and then those nearest to either end of the model.
        last = len(groups) - 1
        kept = sorted(range(len(groups)), key=lambda at: (not is_flagged(groups[at]), min(at, last - at)))[: room - 2]
        gap = min(set(range(len(groups))) - set(kept))
        left_out, groups = [_MORE_ROWS.format(len(groups) - len(kept))], [groups[at] for at in sorted(kept)]
    classes = [str(group.rows[0].layer.class_name or "-") for group in groups]
    columns = {
        "mark": ["", *("!" * is_flagged(group) for group in groups)],
        "layer": ["layer", *(group.name for group in groups)],
        "class": ["class", *(text.clipped(name, 14) if room else name for name in classes)],
    }
    if any(len(group.rows) > 1 for group in groups):
        columns["n"] = ["n", *(str(len(group.rows)) for group in groups)]
    columns["step"] = ["step", *map(step_of, groups)]
    columns |= {metric.base: column(metric) for metric in shown if any(group.has([metric]) for group in groups)}
    others = [metric.base for metric in shown if metric.record in _COMMON_RECORDS and metric.base not in _STAYING]
    for spare in ["step"] * (len(set(columns["step"])) == 2) + [*_SPARE, *others] if room else ():
        if sum(2 + min(56, max(map(text.width_of, cells))) for cells in columns.values()) - 2 > text.WIDTH:
            columns.pop(spare, None)
    lines = text.table(list(zip(*columns.values())), left=3, name_column=1 if room else None) if groups else []
    return lines[: gap + 1] + left_out + lines[gap + 1 :]
