"""`hooklog report` on a folder of several runs: a row for each."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from hooklog.errors import RunError
from hooklog.problems import listed
from hooklog.schema import metrics
from hooklog.schema.documents import Finding
from hooklog.schema.names import printable
from hooklog.view import markdown, text
from hooklog.view.catalog import EVALUATION_LOSS
from hooklog.view.events import StoredRun
from hooklog.view.figures import Points, points_by_name
from hooklog.view.folders import StoredFile
from hooklog.view.verdict import verdict_of

_SETTINGS_WIDTH, _NAME_WIDTH = 44, 28


@dataclass
class SweepRow:
    """What is kept of one run, so that only one is in memory at a time. A figure that it lacks is None."""

    run: str
    name: str
    """The run's path below the sweep's folder."""
    error: str | None = None
    """Why it could not be read."""
    settings: dict[str, Any] = field(default_factory=dict)
    samples: int = 0
    last_step: int | None = None
    last_loss: float | None = None
    last_evaluation_loss: float | None = None
    peak_grad_norm: float | None = None
    largest_activation: float | None = None
    largest_activation_layer: str | None = None
    findings: list[Finding] = field(default_factory=list)
    verdict: str = ""
    not_checked: list[str] = field(default_factory=list)


def read_sweep(root: str, runs: list[list[StoredFile]]) -> list[SweepRow]:
    """Each row keeps only the settings that differ between the runs."""
    rows = []
    for files in runs:
        path = files[0].run
        rows.append(row := SweepRow(path, path.removeprefix(root).lstrip("/\\")))
        try:
            _fill(row, StoredRun(files))
        except (RunError, OSError) as error:
            row.error = str(error)
    known = [row.settings for row in rows if row.error is None]
    differing = [
        name
        for name in dict.fromkeys(name for settings in known for name in settings)
        if any(settings.get(name) != known[0].get(name) for settings in known)
    ]
    for row in rows:
        row.settings = {name: row.settings.get(name) for name in differing}
    return rows


def _fill(row: SweepRow, run: StoredRun) -> None:
    def curves(base: str) -> list[Points]:
        return list(run.points([tag for tag, owner in catalog.curves.items() if owner.metric.base == base]).values())

    catalog, verdict = run.catalog, verdict_of(run)
    row.findings, row.samples = catalog.findings, len(run.steps)
    row.verdict, row.not_checked = verdict.brief, verdict.unseen
    row.settings = catalog.settings | catalog.source
    # Under a warm-up the rate as first seen is next to 0, and the scheduler keeps the one that was asked for.
    for name in [name for name in row.settings if name.endswith(".initial_lr")]:
        row.settings[name.removesuffix("initial_lr") + "lr"] = row.settings.pop(name)
    row.settings["parameters"] = sum(math.prod(part.shape or ()) for part in catalog.parameters.values())
    losses, norms = curves(metrics.LOSS), curves(metrics.TOTAL_GRAD_NORM)
    row.last_step = max(run.steps[-1:] + [int(steps[-1]) for steps, _ in losses], default=None)
    row.last_loss = float(losses[0][1][-1]) if losses else None
    row.last_evaluation_loss = next((float(values[-1]) for _, values in curves(EVALUATION_LOSS)), None)
    row.peak_grad_norm = float(np.max([values.max() for _, values in norms])) if norms else None
    extremes = [points_by_name(run, metric) for metric in (metrics.ACTIVATION_MAX, metrics.ACTIVATION_MIN)]
    if sizes := [(float(abs(values).max()), name) for named in extremes for name, (_, values) in named.items()]:
        row.largest_activation, row.largest_activation_layer = max(sizes, key=lambda size: size[0])


def as_json(root: str, rows: list[SweepRow]) -> str:
    return text.as_json({"sweep": root, "runs": list(map(asdict, rows))})


def as_text(root: str, rows: list[SweepRow], whole: bool = False) -> str:
    """A run's first finding is never cut, so a line may be wider than the report's."""
    cells, notes = _table(rows, whole)
    for line in cells if not whole else ():
        line[0] = text.shortened(line[0], _NAME_WIDTH)
    table = text.table([line[:-1] for line in cells], left=1)
    width = max(map(text.width_of, table))
    table = [line + " " * (width + 2 - text.width_of(line)) + row[-1] for line, row in zip(table, cells)]
    wrapped = [line for note in notes for line in text.wrapped(note)]
    return "\n".join(map(printable, [f"{root}: {_summary(rows)}", "", *table, "", *wrapped]))


def as_markdown(root: str, rows: list[SweepRow], whole: bool = False) -> str:
    cells, notes = _table(rows, whole)
    heading = f"### hooklog report of {markdown.code(root)}\n\n**{_summary(rows)}**"
    return "\n\n".join([heading, markdown.table(cells), *map(markdown.plain, notes)])


def _summary(rows: list[SweepRow]) -> str:
    unread = sum(row.error is not None for row in rows)
    found = sum(bool(row.findings) for row in rows)
    return f"{len(rows):,} runs, {found or 'none'} with findings" + f", {unread} unreadable" * bool(unread)


def _table(rows: list[SweepRow], whole: bool) -> tuple[list[list[str]], list[str]]:
    """The heading and a row of cells for each run, and the notes below them."""
    settings, left_out = _setting_columns(rows, whole)
    figures = {
        "last step": ["-" if row.last_step is None else str(row.last_step) for row in rows],
        "last loss": [_number(row.last_loss) for row in rows],
        "eval loss": [_number(row.last_evaluation_loss) for row in rows],
        "peak grad": [_number(row.peak_grad_norm) for row in rows],
        "max output": [_number(row.largest_activation) for row in rows],
    }
    if set(figures["eval loss"]) == {"-"}:
        del figures["eval loss"]
    columns = [("run", [row.name for row in rows]), *settings, *figures.items()]
    columns.append(("first finding", list(map(_outcome, rows))))
    notes = [f"These settings differ too, and --all gives them: {listed(left_out, 5)}."] if left_out else []
    notes += [row.error for row in rows if row.error]
    if unseen := [row.not_checked for row in rows if row.error is None and not row.findings]:
        in_all = [part for part in unseen[0] if all(part in other for other in unseen)]
        notes.append(f"Not checked: {'; '.join(in_all)}.")
        if any(len(own) > len(in_all) for own in unseen):
            notes.append("More was off in some runs, as their own reports say.")
    notes.append("For one run's findings and layers, give its folder to hooklog report.")
    return [list(line) for line in zip(*([name, *cells] for name, cells in columns))], notes


def _setting_columns(rows: list[SweepRow], whole: bool) -> tuple[list[tuple[str, list[str]]], list[str]]:
    """The optimizer's come first, and one that only repeats another, as a second group's does, is left out."""
    columns: dict[str, list[str]] = {}
    for name in sorted(rows[0].settings, key=lambda name: ("optimizer" not in name, not name.endswith("lr"))):
        cells = [_setting(row.settings[name]) for row in rows]
        stem = name.rpartition(".")[2]
        if whole or not any(other.endswith(stem) and cells == own for other, own in columns.items()):
            columns[name] = cells if whole else [text.clipped(cell, 14) for cell in cells]
    shown, left_out, room = [], [], math.inf if whole else _SETTINGS_WIDTH
    for name, cells in columns.items():
        heading = name if whole else name.removeprefix("optimizer.")
        if (width := 2 + max(map(text.width_of, [heading, *cells]))) <= room:
            shown.append((heading, cells))
            room -= width
        else:
            left_out.append(name)
    return shown, left_out


def _setting(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_setting, value)) or "-"
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _outcome(row: SweepRow) -> str:
    if not row.findings:
        return "cannot be read" if row.error else row.verdict
    first, more = row.findings[0], f", and {len(row.findings) - 1} more" * (len(row.findings) > 1)
    return f"step {first.step}: {first.kind} in {text.shortened(first.layer, 40)}{more}"
