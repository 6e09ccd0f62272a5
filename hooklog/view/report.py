"""`hooklog report`: a run's findings and each layer's latest figures, as text or JSON."""

import json
import math
import textwrap
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from hooklog import tags
from hooklog.metrics import BY_NAME
from hooklog.view.catalog import Layer
from hooklog.view.run import Run

Row = dict[str, Any]

_HEADINGS = {
    tags.ACTIVATION_MEAN: "mean",
    tags.ACTIVATION_STD: "std",
    tags.ACTIVATION_MIN: "min",
    tags.ACTIVATION_MAX: "max",
    tags.ACTIVATION_ZEROS: "zeros",
    tags.DEAD_UNITS: "dead",
    tags.ACTIVATION_NONFINITE: "non-finite",
    tags.GRAD_OUTPUT_NORM: "output grad",
    tags.GRAD_NORM: "param grad",
    tags.WEIGHT_NORM: "weights",
}
_SHARES = (tags.ACTIVATION_ZEROS, tags.DEAD_UNITS)


def as_json(run: Run) -> str:
    # JSON has no NaN or inf, and null already means "not recorded".
    layers = [{key: str(value) if _is_nonfinite(value) else value for key, value in row.items()} for row in _rows(run)]
    findings = [asdict(finding) for finding in run.findings]
    return json.dumps({"run": run.path, "steps": run.steps, "findings": findings, "layers": layers}, indent=2)


def as_text(run: Run) -> str:
    span = f" from {run.steps[0]} to {run.steps[-1]}" if run.steps else ""
    counts = f"{_count(len(run.layers), 'layer')}, {_count(len(run.steps), 'sampled step')}{span}"
    lines = [f"{run.path}: {counts}", ""]
    lines.append(f"{_count(len(run.findings), 'finding')}:" if run.findings else "No findings.")
    for finding in run.findings:
        lines.append(f"  step {finding.step}: {finding.kind} in {finding.layer}")
        lines += textwrap.wrap(finding.message, 100, initial_indent="    ", subsequent_indent="    ")
    if run.steps:
        lines += ["", "Each layer at its latest sample:", *_table(run)]
    return "\n".join(map(_printable, lines))


def _rows(run: Run) -> list[Row]:
    """One for each layer, then one for each module of which only parameters were recorded."""
    owned: dict[str, list[str]] = defaultdict(list)
    for parameter in run.catalog.parameters.values():
        owned[parameter.layer].append(parameter.name)
    layers = [
        *run.catalog.layers.values(),
        *(Layer(name) for name in owned if name not in run.catalog.layers),
    ]
    return [_row(run, layer, owned[layer.name]) for layer in layers]


def _row(run: Run, layer: Layer, parameters: list[str]) -> Row:
    series = {
        metric: [
            run.scalars(tags.tag(metric, name))
            for name in (parameters if BY_NAME[metric].of_parameters else [layer.name])
            if name in run.catalog.recorded.get(metric, ())
        ]
        for metric in _HEADINGS
    }
    # All from one step: a healthy figure from before a layer turned NaN would mislead.
    step = max((max(points) for parts in series.values() for points in parts), default=None)
    row: Row = {"name": layer.name, "class": layer.class_name, "shape": layer.shape, "step": step}
    for metric, parts in series.items():
        values = [points[step] for points in parts if step in points]
        row[metric] = None if not values else values[0] if len(values) == 1 else math.hypot(*values)
    return row


def _table(run: Run) -> list[str]:
    rows = [row for row in _rows(run) if row["step"] is not None or row["name"] in run.catalog.layers]
    metrics = [metric for metric in _HEADINGS if any(row[metric] is not None for row in rows)]
    flagged = {finding.layer for finding in run.findings}
    cells = [["", "layer", "class", "step", *(_HEADINGS[metric] for metric in metrics)]]
    for row in rows:
        start = ["!" if row["name"] in flagged else "", row["name"], row["class"] or "-"]
        figures = [_figure(key, row[key]) for key in ("step", *metrics)]
        cells.append([_printable(str(cell)) for cell in start + figures])
    widths = [max(map(len, column)) for column in zip(*cells)]
    return [
        "  ".join(
            cell.ljust(width) if column < 3 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths))
        )
        for line in cells
    ]


def _figure(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    if key in ("step", tags.ACTIVATION_NONFINITE):
        return f"{value:.0f}"
    return f"{value:.0%}" if key in _SHARES else f"{value:.3g}"


def _is_nonfinite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _printable(text: str) -> str:
    """A name must not break the table or send commands to the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
