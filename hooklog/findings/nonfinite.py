"""Where NaN or inf was born: the input, a parameter, a layer's forward or its backward."""

import math
from operator import attrgetter

from hooklog.findings.origins import forward_origin, origin_behind
from hooklog.findings.trace import Row, Symptom, Trace, is_inside
from hooklog.probes.gradients import OUTPUT_GRAD_NORM
from hooklog.probes.inputs import MODEL_INPUT
from hooklog.probes.weights import WEIGHT_NORM
from hooklog.stats.records import Report

KIND = "nonfinite"
INPUT = "input"
CHECK_THE_DATA = "Check the data and its preprocessing."
CHECK_THE_FORWARD = "Look there for a log, root or division at zero, an overflow, or a fully masked softmax."
CHECK_THE_BACKWARD = "Look there for a root, norm or power at zero, or a torch.where over an infinite branch."

_Found = tuple[str, str] | None


def find(trace: Trace, last_finite_step: int | None, has_flight_recorder: bool) -> Symptom | None:
    found = _in_the_forward(trace) or _in_the_backward(trace) or _in_a_parameters_gradient(trace) or _unseen(trace)
    if found is None:
        return None
    layer, evidence = found
    if last_finite_step is None:
        when = "No earlier sample was finite."
    elif trace.step - last_finite_step == 1:
        when = f"All was finite at step {last_finite_step}."
    else:
        when = (
            f"All was finite at step {last_finite_step} and is not at {trace.step}, so it may have begun elsewhere "
            "in between."
        )
        if not has_flight_recorder:
            when += " Run with flight_recorder=20 to learn the exact step and layer."
    return Symptom(KIND, layer, trace.position_of(layer), f"{evidence} {when}")


def overflows_at_any_scale(report: Report) -> bool:
    """A scaler's ordinary overflow ends after a few halvings."""
    return report.overflowed and report.scale is not None and report.scale < 1


def _in_the_forward(trace: Trace) -> _Found:
    if not any(map(attrgetter("nonfinite"), trace.summaries.values())):
        return None
    seen = [(row, row.summary) for row in trace.rows if row.summary is not None]
    nonfinite = [summary.nonfinite > 0 for _, summary in seen]
    poisoned = [summary.poisoned for _, summary in seen]
    # A mask's -inf is harmless. It counts only where it runs on into the loss.
    poisoned[-1] |= nonfinite[-1] and not _are_finite([row.gradient or 0.0 for row in trace.rows])
    position = forward_origin(poisoned, nonfinite)
    if position is None:
        return None
    row, summary = seen[position]
    inputs = trace.report[MODEL_INPUT].values()
    if any(given.poisoned or (given.nonfinite and position == 0) for given in inputs):
        count = sum(given.nonfinite for given in inputs)
        return INPUT, f"The model's input holds non-finite values ({count:,}). {CHECK_THE_DATA}"
    advice = "It is float16: try bfloat16." if row.output.dtype == "float16" else CHECK_THE_FORWARD
    return _in_a_parameter(trace, row) or (
        trace.name_of(row),
        f"Its forward gives non-finite values ({summary.nonfinite:,} of {summary.size:,}), and no layer before it "
        f"gives any. {advice}",
    )


def _in_a_parameter(trace: Trace, row: Row) -> _Found:
    """Given the first row whose output is non-finite."""
    parameters, layer = trace.report.facts.parameters, row.layer.name
    broken = [name for name, norm in trace.report[WEIGHT_NORM].items() if not math.isfinite(norm)]
    own = [name for name in broken if parameters[name].layer == layer or is_inside(name, layer)]
    if not own and len(broken) != 1:
        return None
    # A lone one need belong to no layer's output: a table of positions, say.
    name = (own or broken)[0]
    if not own and trace.position_of(parameters[name].layer) > row.position and parameters[name].layer != "model":
        return None
    spread = f" It has spread to {len(broken):,} parameters in all." if len(broken) > 1 else ""
    return trace.name_of(row) if own else parameters[name].layer, (
        f"The parameter {name} is non-finite.{spread} An earlier update or a load put it there: try a lower "
        "learning rate or gradient clipping."
    )


def _in_the_backward(trace: Trace) -> _Found:
    if math.isfinite(sum(trace.report[OUTPUT_GRAD_NORM].values())):
        return None
    row = next((row for row in reversed(trace.rows) if row.gradient and not math.isfinite(row.gradient)), None)
    if row is None:
        return None
    layer, place = origin_behind(trace, row, lambda after: not _are_finite(trace.parameter_gradients_of(after.layer)))
    return layer, f"The outputs are finite, but the gradient turns non-finite {place}. {CHECK_THE_BACKWARD}"


def _in_a_parameters_gradient(trace: Trace) -> _Found:
    norms = trace.parameter_gradients
    if math.isfinite(sum(norms.values())):
        return None
    name = next((name for name in reversed(norms) if not math.isfinite(norms[name])), None)
    if name is None:
        return None
    return trace.report.facts.parameters[name].layer, (
        f"The gradient of {name} is non-finite, though all recorded outputs and their gradients are finite. "
        f"{CHECK_THE_BACKWARD}"
    )


def _unseen(trace: Trace) -> _Found:
    """A sample keeps no gradients of a step that a scaler skipped."""
    if not overflows_at_any_scale(trace.report) or not trace.rows:
        return None
    return trace.name_of(trace.rows[-1]), (
        f"The GradScaler still overflows at a scale of {trace.report.scale:.3g}, so the loss or some gradient before "
        "this last layer is non-finite at any scale."
    )


def _are_finite(norms: list[float]) -> bool:
    return all(map(math.isfinite, norms))
