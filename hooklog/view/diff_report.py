"""`hooklog diff`: a comparison of two runs as one screen of text, or as JSON."""

import math
from dataclasses import asdict

from hooklog.schema.metrics import BY_NAME, OF_MODEL, Metric
from hooklog.view import text
from hooklog.view.compare import Diff, Difference

_LARGEST_LINES, _LIST_LINES = 15, 14


def as_json(found: Diff) -> str:
    fields = {"agree": found.agree, "step": found.step, "layer": found.layer} | asdict(found)
    for key in ("settings", "layers"):
        fields[key] = {name: {"a": a, "b": b} for name, (a, b) in getattr(found, key).items()}
    return text.as_json(fields)


def as_text(found: Diff) -> str:
    span = f"{text.count(len(found.steps), 'common sample')}, from step {found.steps[0]} to {found.steps[-1]}"
    lines = [f"{side}: {text.shortened(path, text.WIDTH - 3)}" for side, path in (("A", found.a), ("B", found.b))]
    lines += [f"{span}. The tolerance is {_percent(found.tolerance)}.", "", *_parting(found)]
    if found.largest:
        heading = ["", "layer", "figure", "step", "A", "B", "apart"]
        table = text.table([heading, *map(_cells, found.largest[:_LARGEST_LINES])], left=3, name_column=1)
        lines += ["", f"Figures differ in {text.count(len(found.largest), 'layer')}. The largest differences:", *table]
    for title, pairs, absent in (("Settings", found.settings, "None"), ("Layers", found.layers, "absent")):
        if pairs:
            cells = [
                ["", name, *(text.clipped(absent if value is None else str(value), 34) for value in both)]
                for name, both in pairs.items()
            ]
            table = text.table([["", "", "A", "B"], *cells], left=4, name_column=1)
            lines += ["", f"{title} that differ:"]
            lines += text.cut_to(table, _LIST_LINES, "  and {} more, which --json lists")
    return "\n".join(map(text.clipped, lines))


def _parting(found: Diff) -> list[str]:
    if found.first is None:
        return ["The runs agree."]
    place = f", in {text.shortened(found.layer, 80)}" if found.layer else ", though no recorded layer differs"
    lines = [f"The runs part at step {found.step}{place}:", f"  {_sentence(found.first)}"]
    if found.origin is not None and found.origin.layer != found.layer:
        lines.append(
            f"Outputs agree there. Going backward, gradients first differ in {text.shortened(found.origin.name, 56)}:"
        )
        lines.append(f"  {_sentence(found.origin)}")
    if earlier := [step for step in found.steps if step < found.first.step]:
        lines.append(f"They agree at the sample before, step {earlier[-1]}.")
    if found.layer and found.loss_step is not None:
        lines.append(f"The losses first differ at step {found.loss_step}.")
    return lines


def _metric_of(difference: Difference) -> Metric:
    return (BY_NAME if difference.layer else OF_MODEL)[difference.metric]


def _sentence(difference: Difference) -> str:
    _, name, title, _, a, b, size = _cells(difference)
    of = f" of {name.rpartition('.')[2]}" if _metric_of(difference).of_parameters else ""
    a, b = ("not recorded" if value == "-" else value for value in (a, b))
    return f"{title}{of} is {a} in A and {b} in B" + (f", {size} apart." if math.isfinite(difference.size) else ".")


def _cells(difference: Difference) -> list[str]:
    metric = _metric_of(difference)
    digits = min(9, max(4, 2 - math.floor(math.log10(min(1, difference.size)))))
    values = [text.figure(metric, value, digits) for value in (difference.a, difference.b)]
    size = _percent(difference.size) if math.isfinite(difference.size) else "-"
    return ["", difference.name, metric.title.lower(), str(difference.step), *values, size]


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
