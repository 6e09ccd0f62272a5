"""`hooklog diff`: a comparison of two runs as one screen of text, or as JSON."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING

from hooklog.problems import listed
from hooklog.schema.metrics import BY_NAME, OF_MODEL, Metric, Phase
from hooklog.view import text
from hooklog.view.owners import users_metric
from hooklog.view.parting import Difference

if TYPE_CHECKING:
    from hooklog.view.compare import Diff

_LARGEST_LINES, _LIST_LINES = 10, 8


def as_json(found: "Diff") -> str:
    fields = {"agree": found.agree, "step": found.step, "layer": found.layer} | asdict(found)
    for key in ("settings", "layers", "source"):
        fields[key] = {name: {"a": a, "b": b} for name, (a, b) in getattr(found, key).items()}
    return text.as_json(fields)


def as_text(found: "Diff") -> str:
    span = f"{text.count(len(found.steps), 'common sample')}, from step {found.steps[0]} to {found.steps[-1]}"
    lines = [f"{side}: {text.shortened(path, text.WIDTH - 3)}" for side, path in (("A", found.a), ("B", found.b))]
    lines += [f"{span}. The tolerance is {_percent(found.tolerance)}.", "", headline(found), *_explanation(found)]
    if found.not_compared:
        lines += ["", "Not compared:", *(f"  {one}" for one in found.not_compared)]
    if found.largest:
        heading = ["", "layer", "figure", "step", "A", "B", "apart"]
        table = text.table([heading, *map(_cells, found.largest[:_LARGEST_LINES])], left=3, name_column=1)
        lines += ["", f"Figures differ in {text.count(len(found.largest), 'layer')}. The largest differences:", *table]
    for title, pairs, absent in (
        ("Settings", found.settings | found.source, "None"),
        ("Layers", found.layers, "absent"),
    ):
        if pairs:
            cells = [
                ["", name, *(text.clipped(absent if value is None else str(value), 34) for value in both)]
                for name, both in pairs.items()
            ]
            table = text.table([["", "", "A", "B"], *cells], left=4, name_column=1)
            lines += ["", f"{title} that differ:"]
            lines += text.cut_to(table, _LIST_LINES, "  and {} more, which --json lists")
    return "\n".join(map(text.clipped, lines))


def headline(found: "Diff") -> str:
    if found.first is None:
        if found.strict and found.not_compared:
            return "The runs do not agree strictly, because not all could be compared."
        return "The runs agree." + " But not all could be compared, which --strict fails on." * bool(found.not_compared)
    if found.layer is None:
        return f"The runs part at step {found.step}, though no recorded layer differs:"
    if found.origin is not None:
        return f"The runs part at step {found.step}, in the gradient of {text.shortened(found.origin.name, 60)}:"
    where = "already in the first layer," if _is_inherited(found) else "in"
    return f"The runs part at step {found.step}, {where} {text.shortened(found.layer, 60)}:"


def _is_inherited(found: "Diff") -> bool:
    """The first layer's output differs, which anything before it may have caused."""
    is_output = found.first is not None and found.layer is not None and _metric_of(found.first).phase is Phase.FORWARD
    return is_output and found.after is None


def _explanation(found: "Diff") -> list[str]:
    lines = []
    if found.first is not None:
        earlier = [step for step in found.steps if step < found.first.step]
        lines.append(f"  {_sentence(shown := found.origin or found.first)}")
        if shown.size <= found.tolerance:
            lines.append(
                "That is within the tolerance and above the noise before it. Later figures exceed the tolerance."
            )
        if found.origin is not None:
            lines.append("Outputs agree there, and this is the first gradient to differ in the backward pass.")
        elif found.after is not None:
            lines.append(
                f"The layer before it agrees: {text.shortened(found.after, 56)}. Look at the code between too."
            )
        elif _is_inherited(found) and earlier:
            lines.append("So the cause may lie in no layer, but in the batch or in an update since the sample before.")
        elif _is_inherited(found) and not found.starting_weights:
            lines.append("So the cause may lie before it, in the batch or in what the runs did before this sample.")
        if earlier:
            lines.append(f"They agree at the sample before, step {earlier[-1]}.")
        if found.layer and found.loss_step is not None:
            lines.append(f"The losses first differ at step {found.loss_step}.")
    elif (faint := found.faint) is not None:
        lines.append(
            f"Within the tolerance they begin to differ at step {faint.step}, in {text.shortened(faint.name, 56)}:"
        )
        lines.append(f"  {_sentence(faint)}")
    if found.starting_weights:
        names = text.shortened(listed(found.starting_weights, 2), 64)
        lines.append(f"Their starting weights already differ at step {found.steps[0]}: {names}.")
    return lines


def _metric_of(difference: Difference) -> Metric:
    return (BY_NAME if difference.layer else OF_MODEL).get(difference.metric) or users_metric(difference.metric)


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
