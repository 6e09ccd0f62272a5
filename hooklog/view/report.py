"""`hooklog report`: is this run healthy, and what happened at this step? As one screen of text, or as JSON."""

import math
from collections import defaultdict
from dataclasses import asdict

import numpy as np

from hooklog.errors import RunError
from hooklog.schema import metrics
from hooklog.schema.documents import Finding
from hooklog.schema.metrics import BY_NAME, OF_MODEL, Metric
from hooklog.view import text
from hooklog.view.changes import Change, Changes, changes_at
from hooklog.view.figures import Figures, value_at
from hooklog.view.owners import STEP_COUNTS
from hooklog.view.rows import Group, ReportRow, folded, layer_rows, standouts
from hooklog.view.run import Run, figures_of

# Programs rely on exactly these.
_JSON_FIGURES = (
    "activation_mean", "activation_std", "activation_min", "activation_max", "activation_zeros", "dead_units",
    "activation_nonfinite", "grad_output_norm", "grad_norm", "weight_norm",
)  # fmt: skip
# Where names are long, these columns give way in this order. Then go any others but those that stay.
_SPARE = ("activation_min", "activation_mean", "activation_zeros", "grad_input_norm", "weight_norm", "activation_max")
_STAYING = (*_JSON_FIGURES, "update_ratio")
# Most layers have these. Any other row of `record`, such as one of attention, gets a table of its own.
_COMMON_RECORDS = ("activations", "gradients", "inputs", "weights", "updates")

# The most lines of the screen that each part takes. The table has the rest.
_FINDING_LINES, _CURVE_LINES, _CHANGE_LINES, _STANDOUT_LINES = 14, 6, 11, 7
_MORE_ROWS = "   and {} more rows, which --all gives"
_SPARK_WIDTH = 48


def as_json(run: Run, step: int | None = None) -> str:
    changes = _changes(run, step)
    layers = [
        {"name": row.layer.name, "class": row.layer.class_name, "shape": row.layer.shape, "step": row.step}
        | {name: row.values.get(BY_NAME[name]) for name in _JSON_FIGURES}
        for row in layer_rows(figures_of(run), None if changes is None else changes.step)
    ]
    report = {"run": run.path, "steps": run.steps, "findings": list(map(asdict, run.findings)), "layers": layers}
    if changes is not None:
        report["changes"] = [
            {"step": changes.step, "layer": change.part.layer, "name": change.part.name, "metric": change.metric.name}
            | {"value": change.value, "usual": change.usual}
            for change in changes.ranked
        ]
    return text.as_json(report)


def as_text(run: Run, step: int | None = None, whole: bool = False) -> str:
    """One screen, unless the `whole` is wanted."""
    figures, changes = figures_of(run), _changes(run, step)
    rows = layer_rows(figures, None if changes is None else changes.step)
    rows = [row for row in rows if row.step is not None or (step is None and row.layer.name in run.catalog.layers)]
    span = f" from {run.steps[0]} to {run.steps[-1]}" if run.steps else ""
    counts = f"{text.count(len(run.layers), 'layer')}, {text.count(len(run.steps), 'sampled step')}{span}"
    path = run.path if whole else text.shortened(run.path, text.WIDTH - len(counts) - 2)
    lines = [f"{path}: {counts}", "", *_verdict(run, rows, whole), *_counts(figures)]
    if curves := _curves(figures, step, whole):
        lines += ["", *curves]
    if changes is not None:
        lines += ["", *_changed(changes, step, whole)]
    if run.steps and rows:
        when = "its latest sample" if changes is None else f"step {changes.step}"
        flagged = {finding.layer for finding in run.findings}
        room = None if whole else text.HEIGHT - len(lines) - 1
        lines += ["", *_layers(rows, run.catalog.sampled, flagged, when, room)]
    return "\n".join(map(text.printable if whole else text.clipped, lines))


def _changes(run: Run, step: int | None) -> Changes | None:
    if step is None:
        return None
    figures = figures_of(run)
    found = figures.points([*run.catalog.owned, *run.catalog.curves])
    ends = [int(end) for steps, _ in found.values() for end in (steps[0], steps[-1])]
    if not ends or not min(ends) <= step <= max(ends):
        held = f"steps {min(ends)} to {max(ends)}" if ends else "no step yet"
        raise RunError(f"{run.path} has no step {step}. It holds {held}.")
    return changes_at(figures, step)


def _verdict(run: Run, rows: list[ReportRow], whole: bool) -> list[str]:
    if run.findings:
        return [f"{text.count(len(run.findings), 'finding')}:", *_findings(run.findings, whole)]
    if not run.steps:
        return ["No findings. Nothing has been sampled yet."]
    if broken := [row for row in rows if not all(map(math.isfinite, row.values.values())) or _is_all_nan(row)]:
        return [
            f"No findings. But NaN or inf is in {text.count(len(broken), 'layer')}, from {broken[0].layer.name} on."
        ]
    if any(value is False for name, value in run.catalog.settings.items() if name.endswith("diagnose")):
        return ["No findings. None were looked for, since diagnose was off."]
    return ["No findings. The run looks healthy."]


def _is_all_nan(row: ReportRow) -> bool:
    return BY_NAME[metrics.ACTIVATION_NONFINITE] in row.values and BY_NAME[metrics.ACTIVATION_STD] not in row.values


def _findings(findings: list[Finding], whole: bool) -> list[str]:
    """The earliest keep their messages for as long as there is room."""
    lines: list[str] = []
    for index, finding in enumerate(findings):
        layer = finding.layer if whole else text.shortened(finding.layer, 80)
        lines.append(f"  step {finding.step}: {finding.kind} in {layer}")
        message = text.wrapped(finding.message, "    ")
        if whole or len(lines) + len(message) + len(findings) - index - 1 <= _FINDING_LINES:
            lines += message
        elif not index:
            lines += text.cut_to(message, 4, "    …")
    return lines if whole else text.cut_to(lines, _FINDING_LINES, "  and {} more, which --all lists")


def _counts(figures: Figures) -> list[str]:
    counted = {tag: owner for tag, owner in figures.catalog.curves.items() if owner.metric.base in STEP_COUNTS}
    found = figures.points(counted)
    parts = [f"{counted[tag].prefix}{counted[tag].metric.title}: {found[tag][1][-1]:.0f}." for tag in found]
    return [" ".join(parts)] if parts else []


def _curves(figures: Figures, step: int | None, whole: bool) -> list[str]:
    curves = {tag: owner for tag, owner in figures.catalog.curves.items() if owner.metric.base not in STEP_COUNTS}
    found = figures.points(curves)
    if not found:
        return []
    first, last = min(int(at[0]) for at, _ in found.values()), max(int(at[-1]) for at, _ in found.values())
    width, cells = min(_SPARK_WIDTH, last - first + 1), []
    for tag, (steps, values) in found.items():
        if np.isfinite(values).all():
            extreme = f"peak {values.max():.3g} at step {steps[values.argmax()]}"
        else:
            extreme = f"non-finite at step {steps[np.isfinite(values).argmin()]}"
        now = None if step is None else value_at((steps, values), step)
        course = f"{values[0]:.3g} to {values[-1]:.3g}" if now is None else f"{now:.3g} at step {step}"
        prefix, metric, name = curves[tag]
        title = prefix + metric.title.lower() if metric in OF_MODEL.values() else name
        cells.append(
            [text.shortened(title, 24), text.sparkline((steps, values), first, last, width), f"{course}, {extreme}"]
        )
    lines = text.table(cells, left=3)
    lines = lines if whole else text.cut_to(lines, _CURVE_LINES, "and {} more curves, which --all gives")
    if step is not None and first <= step <= last:
        indent = max(text.width_of(title) for title, _, _ in cells) + 2
        lines.insert(1, " " * (indent + int(text.place_of(np.array([step]), first, last, width)[0])) + "^")
    return lines


def _changed(changes: Changes, step: int | None, whole: bool) -> list[str]:
    def cells(change: Change) -> list[str]:
        metric = change.metric
        figures = [text.figure(metric, value) for value in (change.usual, change.value)]
        return ["", change.part.name, metric.title.partition(" (")[0].lower(), *figures, change.amount]

    lines = text.wrapped(f"What changed most at step {step}. {changes.summary}")
    if changes.ranked:
        shown = changes.ranked if whole else changes.ranked[: _CHANGE_LINES - 1]
        heading = ["", "layer", "figure", "before", "now", "change"]
        lines += text.table([heading, *map(cells, shown)], left=3, name_column=None if whole else 1)
    if (origin := changes.origin) is not None:
        lines.append(f"It begins in {text.shortened(origin.part.name, 64)}: {cells(origin)[2]} {origin.amount}.")
    return lines


def _layers(rows: list[ReportRow], recorded: list[Metric], flagged: set[str], when: str, room: int | None) -> list[str]:
    """With no limit to the `room`, nothing is folded or cut."""
    tables: dict[str | None, list[Metric]] = defaultdict(list)
    for metric in recorded:
        tables[None if metric.record in _COMMON_RECORDS else metric.record].append(metric)
    main = tables.pop(None, [])
    groups = [Group(row.layer.name, [row]) for row in rows] if room is None else folded(rows, room - 2)
    below: list[str] = []
    for own in tables.values():
        table = _table([group for group in groups if group.has(own)], own, flagged, fits=bool(room))
        below += ["", *text.cut_to(table, room and max(2, room // 3 // len(tables) - 1), _MORE_ROWS)]
    if room:
        room -= len(below)
        if odd := standouts(rows, groups := folded(rows, room - 2)):
            most = min(len(odd), _STANDOUT_LINES, room // 3)
            room -= most + 2
            cells = [["", one.part.name, _against_siblings(one)] for one in standouts(rows, folded(rows, room - 2))]
            listed = text.cut_to(text.table(cells, left=3, name_column=1), most, "  and {} more")
            groups, below = folded(rows, room - 2), [*below, "", "Unlike their siblings:", *listed]
    heading = f"Each layer at {when}:"
    if len(groups) < len(rows):
        heading = f"Layers at {when.replace('its', 'their')}. A row with * is the median of n; --all gives each:"
    groups = [group for group in groups if group.has(main) or not group.has(recorded)]
    return [heading, *text.cut_to(_table(groups, main, flagged, bool(room)), room and room - 1, _MORE_ROWS), *below]


def _against_siblings(odd: Change) -> str:
    value, usual = (text.figure(odd.metric, one) for one in (odd.value, odd.usual))
    ratio = f" ({odd.amount})" if odd.value and odd.usual and math.isfinite(odd.score) else ""
    return f"{odd.metric.heading or odd.metric.title.lower()} {value} against {usual}{ratio}"


def _table(groups: list[Group], shown: list[Metric], flagged: set[str], fits: bool) -> list[str]:
    def column(metric: Metric) -> list[str]:
        return [metric.heading or metric.title.lower(), *(text.figure(metric, group.value(metric)) for group in groups)]

    def step_of(group: Group) -> str:
        return str(max((row.step for row in group.rows if row.step is not None), default="-"))

    classes = [str(group.rows[0].layer.class_name or "-") for group in groups]
    columns = {
        "mark": ["", *("!" * any(row.layer.name in flagged for row in group.rows) for group in groups)],
        "layer": ["layer", *(group.name for group in groups)],
        "class": ["class", *(text.clipped(name, 14) if fits else name for name in classes)],
    }
    if any(len(group.rows) > 1 for group in groups):
        columns["n"] = ["n", *(str(len(group.rows)) for group in groups)]
    columns["step"] = ["step", *map(step_of, groups)]
    columns |= {metric.name: column(metric) for metric in shown if any(group.has([metric]) for group in groups)}
    others = [metric.name for metric in shown if metric.record in _COMMON_RECORDS and metric.name not in _STAYING]
    for spare in ["step"] * (len(set(columns["step"])) == 2) + [*_SPARE, *others] if fits else ():
        if sum(2 + min(56, max(map(text.width_of, cells))) for cells in columns.values()) - 2 > text.WIDTH:
            columns.pop(spare, None)
    return text.table(list(zip(*columns.values())), left=3, name_column=1 if fits else None) if groups else []
