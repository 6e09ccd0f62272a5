"""Where NaN or inf was born: the input, a parameter, a layer's forward or its backward."""

import math

from hooklog.figures.readings import Channel
from hooklog.findings.origins import forward_origin, gradient_origin
from hooklog.findings.trace import Symptom, Trace

KIND = "nonfinite"
INPUT = "input"
CHECK_THE_DATA = "Check the data and its preprocessing."
CHECK_THE_FORWARD = "Look there for a log, root or division at zero, an overflow, or a fully masked softmax."
CHECK_THE_BACKWARD = "Look there for a root, norm or power at zero, or a torch.where over an infinite branch."


def find(trace: Trace, has_flight_recorder: bool) -> Symptom | None:
    located = _locate(trace)
    if located is None:
        return None
    layer, evidence = located
    last = trace.past.last_finite_step
    if last is None:
        when = "This is the first sample."
    elif trace.step - last == 1:
        when = f"All was finite at step {last}."
    else:
        when = f"All was finite at step {last} and is not at {trace.step}, so it may have begun elsewhere in between."
        if not has_flight_recorder:
            when += " Run with flight_recorder=20 to learn the exact step and layer."
    return Symptom(KIND, layer, trace.position_of(layer), f"{evidence} {when}")


def _locate(trace: Trace) -> tuple[str, str] | None:
    report, rows = trace.report, [row for row in trace.rows if row.summary is not None]
    summaries = [row.summary for row in rows if row.summary is not None]
    gradients = [row for row in trace.rows if row.gradient is not None]
    bad_gradients = [row for row in gradients if not math.isfinite(row.gradient or 0.0)]
    bad_parameters = [name for name, norm in trace.parameter_gradients.items() if not math.isfinite(norm)]
    # A mask's -inf is harmless. It counts only where it runs on into the loss.
    poisoned = [summary.poisoned for summary in summaries]
    if summaries and summaries[-1].nonfinite and bad_gradients:
        poisoned[-1] = True
    position = forward_origin(poisoned, [summary.nonfinite > 0 for summary in summaries])
    if position is None and not bad_gradients and not bad_parameters:
        if report.overflowed and report.scale is not None and report.scale < 1 and trace.rows:
            return trace.name_of(trace.rows[-1]), (
                f"The GradScaler still overflows at a scale of {report.scale:.3g}, so the loss or its gradient is "
                "non-finite at any scale. Run a step in float32 to see the layer."
            )
        return None

    inputs = report.values[Channel.MODEL_INPUT].values()
    if any(summary.poisoned or (summary.nonfinite and position == 0) for summary in inputs):
        count = sum(summary.nonfinite for summary in inputs)
        return INPUT, f"The model's input holds {count:,} non-finite values. {CHECK_THE_DATA}"

    weights = [name for name, norm in report.norms[Channel.WEIGHT_NORM].items() if not math.isfinite(norm)]
    if position is not None:
        row, summary = rows[position], summaries[position]
        own = [name for name in weights if _belongs_to(report.facts.parameters[name].layer, row.output.layer.name)]
        if own:
            spread = f" So are {len(weights) - 1:,} others: it has spread." if len(weights) > 1 else ""
            return trace.name_of(row), (
                f"The parameter {own[0]} is non-finite.{spread} An earlier update or a load put it there: try a "
                "lower learning rate or gradient clipping."
            )
        advice = "It is float16: try bfloat16." if row.output.dtype == "float16" else CHECK_THE_FORWARD
        return trace.name_of(row), (
            f"Its forward gives {summary.nonfinite:,} non-finite values of {summary.size:,}, and no layer before it "
            f"gives any. {advice}"
        )
    if bad_gradients:
        last = bad_gradients[-1]
        after = next((row for row in gradients if row.position > last.position), None)
        layer, place = gradient_origin(
            trace.name_of(last), None if after is None else (trace.name_of(after), after.output.layer)
        )
        return (
            layer,
            f"The outputs are finite, but the gradient turns non-finite {place}. {CHECK_THE_BACKWARD}",
        )
    name = bad_parameters[-1]
    return report.facts.parameters[name].layer, (
        f"The gradient of {name} is non-finite, though all recorded outputs and their gradients are finite. "
        f"{CHECK_THE_BACKWARD}"
    )


def _belongs_to(owner: str, layer: str) -> bool:
    return owner == layer or owner.startswith(f"{layer}.")
