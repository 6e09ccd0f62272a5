"""`hooklog report`: what was found in this run, and what happened at this step? As text, Markdown or JSON."""

import re
from dataclasses import asdict

import numpy as np

from hooklog.errors import RunError
from hooklog.problems import listed
from hooklog.schema import metrics
from hooklog.schema.bad_steps import BadStep
from hooklog.schema.documents import Finding
from hooklog.schema.metrics import OF_MODEL, Metric
from hooklog.schema.names import printable
from hooklog.view import markdown, text
from hooklog.view.batch import batches_of
from hooklog.view.catalog import EVALUATION_LOSS
from hooklog.view.changes import Change, Changes, changes_at
from hooklog.view.events import StoredRun
from hooklog.view.figures import Figures, Points, value_at
from hooklog.view.layer_tables import layer_tables
from hooklog.view.owners import STEP_COUNTS, Owner
from hooklog.view.precision import precision_of
from hooklog.view.rows import ReportRow, layer_rows
from hooklog.view.verdict import verdict_of

# Programs rely on exactly these.
_JSON_FIGURES = (
    "activation_mean", "activation_std", "activation_min", "activation_max", "activation_zeros", "dead_units",
    "activation_nonfinite", "grad_output_norm", "grad_norm", "weight_norm",
)  # fmt: skip

# The most lines of the screen that each part takes. The tables have the rest.
_FINDING_LINES, _CURVE_LINES, _CHANGE_LINES, _BATCH_LINES = 14, 6, 11, 6
_LEAST_TABLE_LINES = 10
_MOST_BAD_STEPS, _MOST_EXAMPLES = 2, 12
_SPARK_WIDTH = 48
_PRECISION_KEYS = ("largest", "outliers", "fp8_underflow")


def as_json(run: StoredRun, step: int | None = None, whole: bool = False) -> str:
    def entry(row: ReportRow, label: str = "") -> dict[str, object]:
        values = {metric.base: value for metric, value in row.values.items()}
        facts = {"name": row.layer.name, "class": row.layer.class_name, "shape": row.layer.shape, "step": row.step}
        return {
            **facts,
            **({} if label else {name: values.get(name) for name in _JSON_FIGURES}),
            **(values if whole else {}),
        }

    def change_entry(change: Change) -> dict[str, object]:
        place = {"step": changes and changes.step, "layer": change.part.layer, "name": change.part.name}
        return place | {"metric": change.metric.name, "value": change.value, "usual": change.usual}

    catalog, changes = run.catalog, _changes(run, step)
    report: dict[str, object] = {"run": run.path, "steps": run.steps, "findings": list(map(asdict, catalog.findings))}
    report["layers"] = list(map(entry, layer_rows(run, None if changes is None else changes.step)))
    if changes is not None:
        report["changes"] = list(map(change_entry, changes.ranked))
        report["origin"] = changes.origin and change_entry(changes.origin)
    if run.bad_steps:
        report["bad_steps"] = [asdict(one) for one in run.bad_steps if step in (None, one.step)]
    if precisions := precision_of(run):
        report["precision"] = [
            {"capture": label or None}
            | {key: [one._asdict() for one in found] for key, found in zip(_PRECISION_KEYS, lists)}
            for label, *lists in precisions
        ]
    if whole:
        verdict = verdict_of(run)
        report |= {"verdict": verdict.headline, "not_checked": verdict.unseen}
        report |= {"source": catalog.source, "settings": catalog.settings}
        report["batch"] = [
            {"prefix": at, "step": step, "tensors": rows} for at, (step, rows) in catalog.batches.items()
        ]
        report["captures"] = {
            label: [entry(row, label) for row in _captured(run, held)] for label, held in catalog.captured().items()
        }
    return text.as_json(report)


def as_text(run: StoredRun, step: int | None = None, whole: bool = False) -> str:
    """One screen, unless the `whole` is wanted."""
    catalog, counts = run.catalog, _extent(run)
    path = run.path if whole else text.shortened(run.path, text.WIDTH - len(counts) - 2)
    lines = [f"{path}: {counts}", *text.wrapped("".join(_source(run)))[: None if whole else 2], ""]
    if catalog.findings:
        lines += [f"{text.count(len(catalog.findings), 'finding')}:", *_findings(catalog.findings, whole)]
    else:
        verdict = verdict_of(run)
        lines += text.wrapped(verdict.headline)[:3] + text.cut_to(
            text.wrapped(verdict.limits), None if whole else 4, "…"
        )
    changes = _changes(run, step)
    lines += _counts(run) + _bad_steps(run.bad_steps, step, whole) + _course(run, step, changes, whole)
    lines += _tables(run, changes, None if whole else text.HEIGHT - len(lines))
    return "\n".join(map(printable if whole else text.clipped, lines))


def as_markdown(run: StoredRun, step: int | None = None, whole: bool = False) -> str:
    """For a pull request. The tables are folded away, and keep their columns in a code block."""
    verdict, changes = verdict_of(run), _changes(run, step)
    parts = [f"### hooklog report of {markdown.code(run.path)}", f"**{markdown.plain(verdict.headline)}**"]
    if findings := run.catalog.findings:
        parts.append("\n".join(map(_finding_in_markdown, findings)))
    else:
        parts.append(markdown.plain(verdict.limits))
    parts.append(
        markdown.plain(". ".join([_extent(run), *_source(run)]) + "." + "".join(f" {one}" for one in _counts(run)))
    )
    cut = printable if whole else text.clipped
    if course := (_bad_steps(run.bad_steps, step, whole) + _course(run, step, changes, whole))[1:]:
        parts.append(markdown.block(map(cut, course)))
    if tables := _tables(run, changes, None if whole else text.HEIGHT)[1:]:
        parts += ["<details><summary>Layers</summary>", markdown.block(map(cut, tables)), "</details>"]
    return "\n\n".join(parts)


def _finding_in_markdown(finding: Finding) -> str:
    kind, layer = markdown.code(finding.kind), markdown.code(finding.layer)
    return f"- Step {finding.step}: {kind} in {layer}. {markdown.plain(finding.message)}"


def _extent(run: StoredRun) -> str:
    span = f" from {run.steps[0]} to {run.steps[-1]}" if run.steps else ""
    return f"{text.count(len(run.catalog.layers), 'layer')}, {text.count(len(run.steps), 'sampled step')}{span}"


def _source(run: StoredRun) -> list[str]:
    """Runs of early versions know only hooklog's own version, which is not worth a line."""
    known = run.catalog.source
    parts = [value if name == "script" else f"{name} {value}" for name, value in known.items()]
    return [", ".join(parts)] if len(known) > 1 else []


def _changes(run: StoredRun, step: int | None) -> Changes | None:
    check_step(run, step)
    return None if step is None else changes_at(run, step)


def check_step(run: StoredRun, step: int | None) -> None:
    if step is None:
        return
    found = run.points([*run.catalog.owned, *run.catalog.curves])
    ends = [int(end) for steps, _ in found.values() for end in (steps[0], steps[-1])]
    ends += [one.step for one in run.catalog.bad_steps]
    if not ends or not min(ends) <= step <= max(ends):
        held = f"steps {min(ends)} to {max(ends)}" if ends else "no step yet"
        raise RunError(f"{run.path} has no step {step}. It holds {held}.")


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


def _bad_steps(kept: list[BadStep], step: int | None, whole: bool) -> list[str]:
    """Those of the step that was asked for in full, and the others by their steps."""
    shown, lines = [one for one in kept if one.step == step or (whole and step is None)], []
    for one in shown if whole else shown[:_MOST_BAD_STEPS]:
        whose = f" of {one.prefix.rstrip('.')}" * bool(one.prefix) + f" on rank {one.rank}" * (".rank-" in one.path)
        lines.append(f"The batch{whose} at step {one.step} ({one.kind}):")
        order = listed(one.examples, len(one.examples) if whole else _MOST_EXAMPLES)
        lines += text.wrapped(f"{one.message} Worst first: {order}." if order else one.message, "  ")
        lines.append(f"  {one.path if whole else text.shortened(one.path, text.WIDTH - 2)}")
    if len(shown) > _MOST_BAD_STEPS and not whole:
        lines.append(f"  and {len(shown) - _MOST_BAD_STEPS} more, which --all gives")
    if others := list(dict.fromkeys(one.step for one in kept if one not in shown)):
        which = f"step{'s' * (len(others) > 1)} {listed(others, _MOST_EXAMPLES)}"
        lines += text.wrapped(f"Batches were kept at {which}. --step {others[0]} shows the worst examples.")
    return ["", *lines] if lines else []


def _counts(figures: Figures) -> list[str]:
    counted = {tag: owner for tag, owner in figures.catalog.curves.items() if owner.metric.base in STEP_COUNTS}
    found = figures.points(counted)
    parts = [f"{counted[tag].prefix}{counted[tag].metric.title}: {found[tag][1][-1]:.0f}." for tag in found]
    return [" ".join(parts)] if parts else []


def _course(figures: Figures, step: int | None, changes: Changes | None, whole: bool) -> list[str]:
    parts = [
        _curves(figures, step, whole),
        _batch(figures, whole) if changes is None else _changed(changes, step, whole),
    ]
    parts += [_precision(figures, whole)] if changes is None else []
    return [line for part in parts if part for line in ("", *part)]


def _batch(figures: Figures, whole: bool) -> list[str]:
    lines = []
    for title, rows in batches_of(figures.catalog):
        lines += [f"{title}:", *text.table([["", *row] for row in rows], left=3)]
    return text.cut_to(lines, None if whole else _BATCH_LINES, "  and {} more, which --all gives")


def _precision(figures: Figures, whole: bool) -> list[str]:
    """One screen has room for the samples' table, or else the first capture's."""
    lines, found = [], precision_of(figures)
    for precision in found if whole else found[:1]:
        cells = [
            ["", heading * (not at), worst.layer, words, f"step {worst.step}"]
            for heading, layers in precision.lists()
            for at, (worst, words) in enumerate(layers)
        ]
        lines += [f"{precision.title}:", *text.table(cells, left=5, name_column=None if whole else 2)] if cells else []
    return lines


def _curves(figures: Figures, step: int | None, whole: bool) -> list[str]:
    curves = {tag: owner for tag, owner in figures.catalog.curves.items() if owner.metric.base not in STEP_COUNTS}
    found = figures.points(curves)
    remarks = _take_out_the_plain(curves, found)
    if not found:
        return remarks
    first, last = min(int(at[0]) for at, _ in found.values()), max(int(at[-1]) for at, _ in found.values())
    width, cells = min(_SPARK_WIDTH, last - first + 1), []
    for tag, (steps, values) in found.items():
        prefix, metric, name = curves[tag]
        if not np.isfinite(values).all():
            extreme = f"non-finite at step {steps[np.isfinite(values).argmin()]}"
        elif metric.base == EVALUATION_LOSS:
            extreme = f"lowest {values.min():.3g} at step {steps[values.argmin()]}"
        else:
            extreme = f"peak {values.max():.3g} at step {steps[values.argmax()]}"
        now = None if step is None else value_at((steps, values), step)
        course = f"{values[0]:.3g} to {values[-1]:.3g}" if now is None else f"{now:.3g} at step {step}"
        title = prefix + metric.title.lower() if metric in OF_MODEL.values() else name
        cells.append(
            [text.shortened(title, 24), text.sparkline((steps, values), first, last, width), f"{course}, {extreme}"]
        )
    lines = text.table(cells, left=3)
    lines = lines if whole else text.cut_to(lines, _CURVE_LINES - len(remarks), "and {} more curves, which --all gives")
    if step is not None and first <= step <= last:
        indent = max(text.width_of(title) for title, _, _ in cells) + 2
        lines.insert(1, " " * (indent + int(text.place_of(np.array([step]), first, last, width)[0])) + "^")
    return lines + remarks


def _take_out_the_plain(curves: dict[str, Owner], found: dict[str, Points]) -> list[str]:
    """A constant learning rate, or a stepped norm that only repeats the gradient norm, needs words and no row."""
    rates, remarks = [], []
    for tag, (steps, values) in list(found.items()):
        prefix, metric, _ = curves[tag]
        if re.fullmatch(rf"{metrics.LEARNING_RATE}(\.\d+)*", metric.base):
            twins = [other for other in found if curves[other].metric.base == metrics.LEARNING_RATE and other != tag]
            if (values == values[0]).all():
                rates.append(f"{values[0]:.3g}" + f" in {prefix.rstrip('.')}" * bool(prefix))
                del found[tag]
            elif any(_are_equal(found[other], (steps, values)) for other in twins if curves[other].prefix == prefix):
                del found[tag]
        elif metric.base == metrics.STEPPED_GRAD_NORM:
            made = found.get(tag.removesuffix(metrics.STEPPED_GRAD_NORM) + metrics.TOTAL_GRAD_NORM)
            if made is not None and _are_equal(made, (steps, values)):
                remarks.append(f"The {prefix}optimizer got the same gradient norm.")
                del found[tag]
    if rates := list(dict.fromkeys(rates)):
        remarks.insert(0, f"The learning rate{'s stay' if rates[1:] else ' stays'} at {', '.join(rates)}.")
    return [" ".join(remarks)] if remarks else []


def _are_equal(one: Points, other: Points) -> bool:
    """Two readings of one norm differ by rounding."""
    return np.array_equal(one[0], other[0]) and np.allclose(one[1], other[1], rtol=1e-3, atol=0, equal_nan=True)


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
        name = text.shortened(origin.part.name, 60)
        lines.append(f"It {changes.origin_lead} {name}: {cells(origin)[2]} {origin.amount}.")
    return lines


def _tables(run: StoredRun, changes: Changes | None, room: int | None) -> list[str]:
    """The samples' table, and then each capture's for as long as there is room. Each follows an empty line."""
    catalog, step = run.catalog, None if changes is None else changes.step
    rows = layer_rows(run, step) if run.steps else []
    wanted = [
        (
            [row for row in rows if row.step is not None or (changes is None and row.layer.name in catalog.layers)],
            catalog.sampled,
            "at its latest sample" if changes is None else f"at step {step}",
        )
    ]
    for label, held in catalog.captured().items() if changes is None else ():
        wanted.append((_captured(run, held), held, f"in its latest {label} capture"))
    wanted = [table for table in wanted if table[0]]
    lines: list[str] = []
    for index, (own, recorded, when) in enumerate(wanted):
        left = None if room is None else room - len(lines) - 1 - (index + 1 < len(wanted))
        if index and left is not None and left < _LEAST_TABLE_LINES // 2:
            labels = ", ".join(held[0].label for _, held, _ in wanted[index:])
            return [*lines, f"--all gives the captures too: {labels}."]
        if left is not None and not run.steps:
            left = max(min(left, _LEAST_TABLE_LINES), left // (len(wanted) - index))
        lines += ["", *layer_tables(catalog, own, recorded, when, left)]
    return lines


def _captured(run: StoredRun, held: list[Metric]) -> list[ReportRow]:
    return [row for row in layer_rows(run, shown=held) if row.step is not None]
