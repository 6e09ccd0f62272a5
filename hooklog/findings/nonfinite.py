"""Where NaN or inf was born: the input, a parameter, a layer's forward or its backward."""

import math
from operator import attrgetter

from hooklog.findings.loss_history import Onset
from hooklog.findings.origins import forward_origin, origin_behind
from hooklog.findings.trace import INPUT, LOSS, LayerRow, Symptom, Trace, is_inside
from hooklog.findings.wrong_loss import layer_before, producer_of
from hooklog.probes.gradients import OUTPUT_GRAD_NORM
from hooklog.probes.inputs import MODEL_INPUT
from hooklog.probes.weights import WEIGHT_NORM
from hooklog.stats.records import Report

KIND = "nonfinite"
CHECK_THE_DATA = "Check the data and its preprocessing."
CHECK_THE_FORWARD = "Look there for a log, root or division at zero, an overflow, or a fully masked softmax."
CHECK_THE_BACKWARD = "Look there for a root, norm or power at zero, or a torch.where over an infinite branch."

_LEAST_FLOAT16 = 6e-8

_Found = tuple[str, str] | None


def find(trace: Trace) -> _Found:
    """The layer and the evidence. The layer is `loss` where it has spread too far to tell."""
    found = _in_the_forward(trace) or _in_the_backward(trace) or _in_a_parameters_gradient(trace) or _unseen(trace)
    if found is None or found[0] == INPUT:
        return found
    norms, parameters = trace.report[WEIGHT_NORM], trace.report.facts.parameters
    broken = [name for name, norm in norms.items() if not math.isfinite(norm)]
    if len({parameters[name].layer for name in broken}) > 1:
        return LOSS, f"By step {trace.step} it has spread to {len(broken):,} parameters."
    is_old = trace.nonfinite_loss_at is not None and trace.nonfinite_loss_at < trace.step
    return (LOSS, f"At step {trace.step} it is still there.") if is_old and not norms else found


def describe(
    trace: Trace, found: _Found, onset: Onset | None, last_finite_step: int | None, has_flight_recorder: bool
) -> Symptom:
    layer, evidence = found or (LOSS, "")
    if onset is not None:
        when = _story(onset)
    elif last_finite_step is None:
        when = "No earlier sample was finite."
    elif trace.step - last_finite_step == 1:
        when = f"All was finite at step {last_finite_step}."
    elif trace.loss is not None and math.isfinite(trace.loss):
        when = "The loss has been finite at every step so far."
    else:
        when = (
            f"All was finite at step {last_finite_step} and is not at {trace.step}, so it may have begun elsewhere "
            "in between."
        )
    has_diverged = onset is not None and onset.was_climbing and layer != INPUT
    parts = [when, _advice(trace, onset), evidence] if layer == LOSS or has_diverged else [evidence, when]
    if not has_flight_recorder and (layer == LOSS or "elsewhere" in when):
        parts.append("Run with flight_recorder=20 to learn the exact step and layer.")
    return Symptom(KIND, layer, trace.position_of(layer), " ".join(filter(None, parts)), onset and onset.step)


def _story(onset: Onset) -> str:
    start = f"The loss is first non-finite at step {onset.step}"
    if not onset.before:
        return f"{start}, the first that was watched."
    if onset.was_climbing:
        return f"{start}. It had been climbing, from {min(onset.before):.3g} to {onset.before[-1]:.3g}."
    return f"{start}. It leapt there from a healthy {onset.before[-1]:.3g}."


def _advice(trace: Trace, onset: Onset | None) -> str:
    if onset is not None and onset.was_climbing:
        return f"Training has diverged: lower the learning rate, warm it up, or clip before {trace.the_update}."
    settings = [group for optimizer in trace.report.facts.optimizers for group in optimizer["groups"]]
    eps = min((group["eps"] for group in settings if isinstance(group.get("eps"), float)), default=1.0)
    if "float16" in trace.evidence.weight_dtypes.values() and eps < _LEAST_FLOAT16:
        return (
            f"The weights are float16, in which the optimizer's eps of {eps:g} is 0, so {trace.the_update} divides "
            "by zero. Keep them in float32 and use autocast, or raise eps."
        )
    for graph in trace.evidence.before_the_loss:
        for log in (operation for operation in graph if operation.name == "Log"):
            if (source := producer_of(graph, log, {"Rsub", "ToCopy", "View"})) and source.name in (
                "Sigmoid",
                "Softmax",
            ):
                return (
                    f"The loss of {trace.the_backward} takes the log of the {source.name.lower()} from "
                    f"{layer_before(graph, source)}, which can round to 0 or 1. Use a loss on logits, or clamp it."
                )
    return (
        f"Look at that step's batch for a NaN, an empty example or a fully masked attention row, and in the loss of "
        f"{trace.the_backward} for a log, root or division at zero."
    )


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
    position = forward_origin(trace, [row.name for row, _ in seen], poisoned, nonfinite)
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


def _in_a_parameter(trace: Trace, row: LayerRow) -> _Found:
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
    return trace.name_of(row) if own else parameters[name].layer, (
        f"The parameter {name} is non-finite, and no other layer's is. A load, or a change made outside the "
        "optimizer, may have put it there."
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
