"""Where NaN or inf was born: the input, a parameter, a layer's forward or its backward."""

import math
from collections.abc import Sequence
from operator import attrgetter, itemgetter

from hooklog.findings.loss_history import Onset
from hooklog.findings.origins import forward_origin, origin_behind
from hooklog.findings.trace import INPUT, LOSS, LayerRow, Symptom, Trace, is_inside
from hooklog.findings.wrong_loss import layer_before, producer_of
from hooklog.probes.gradients import OUTPUT_GRAD_NORM
from hooklog.probes.weights import WEIGHT_NORM
from hooklog.stats.evidence import LAYER_OPERATIONS, MODEL_INPUT, Operation
from hooklog.stats.records import Report

KIND = "nonfinite"
CHECK_THE_DATA = "Check the data and its preprocessing."
CHECK_THE_RANGE = "It is float16, which overflows at 65,504: try bfloat16."
CHECK_THE_FORWARD = "Look there for a log, root or division at zero, an overflow, or a fully masked softmax."
ONE_ROW = (
    "That step's batch has only one row, whose standard deviation or variance is NaN. Look in the loss for a "
    "normalisation over the batch, as of advantages, and drop or skip such a batch."
)
CHECK_THE_BACKWARD = "Look there for a root, norm or power at zero, or a torch.where over an infinite branch."

LOSS_WAS_FINITE = "The loss has been finite at every step so far."

_IN_THE_TARGET = "The target"

_LEAST_FLOAT16 = 6e-8
# Where a batch has so few targets that count, another has none within some thousands of steps.
_FEW_TARGETS = 8

Birth = tuple[str, str]
"""The layer and the evidence."""


def find(trace: Trace) -> Birth | None:
    """The layer is `loss` where it has spread too far to tell."""
    found = (
        _in_the_forward(trace)
        or _in_the_loss(trace)
        or _in_the_backward(trace)
        or _in_a_parameters_gradient(trace)
        or _unseen(trace)
    )
    if found is None or found[0] in (INPUT, LOSS):
        return found
    norms, parameters = trace.report[WEIGHT_NORM], trace.report.facts.parameters
    broken = [name for name, norm in norms.items() if not math.isfinite(norm)]
    if len({parameters[name].layer for name in broken}) > 1:
        return LOSS, f"By step {trace.step} it has spread to {len(broken):,} parameters."
    is_old = trace.nonfinite_loss_at is not None and trace.nonfinite_loss_at < trace.step
    return (LOSS, f"At step {trace.step} it is still there.") if is_old and not norms else found


def describe(
    trace: Trace,
    sample: Trace,
    found: Birth | None,
    onset: Onset | None,
    last_finite_step: int | None,
    has_flight_recorder: bool,
) -> Symptom:
    """`sample` is the latest, which knows the loop where `trace` only carries losses."""
    layer, evidence = found or (LOSS, "")
    if onset is not None:
        when = story(onset)
    elif last_finite_step is None:
        when = "No earlier sample was finite."
    elif trace.step - last_finite_step == 1:
        when = f"All was finite at step {last_finite_step}."
    elif trace.loss is not None and math.isfinite(trace.loss):
        when = LOSS_WAS_FINITE
    else:
        when = (
            f"All was finite at step {last_finite_step} and is not at {trace.step}, so it may have begun elsewhere "
            "in between."
        )
    if onset is not None and onset.step != trace.step and layer != LOSS:
        evidence = f"At step {trace.step}, {evidence[0].lower()}{evidence[1:]}"
    if has_diverged(onset, layer):
        parts = [when, advice_on_divergence(sample), evidence]
    elif layer == LOSS and not evidence.startswith(_IN_THE_TARGET):
        parts = [
            when,
            _in_the_batch(trace, sample, onset) or known_cause(sample, layer) or advice_on_the_loss(sample),
            evidence,
        ]
    else:
        parts = [evidence, when]
    is_placed = found is not None and onset is not None and onset.step == trace.step
    if not (has_flight_recorder or is_placed) and (layer == LOSS or "elsewhere" in when):
        parts.append("Run with flight_recorder=20 to learn the exact step and layer.")
    return Symptom(KIND, layer, trace.position_of(layer), " ".join(filter(None, parts)), onset and onset.step)


def story(onset: Onset) -> str:
    start = f"The loss is first non-finite at step {onset.step}"
    if not onset.before:
        return f"{start}, the first that was watched."
    last = "{1:.3g} at step {0}".format(*onset.before[-1])
    if onset.was_climbing:
        step, least = min(onset.before, key=itemgetter(1))
        return f"{start}. It had been climbing, from {least:.3g} at step {step} to {last}."
    return f"{start}. It leapt there from {last}."


def has_diverged(onset: Onset | None, layer: str) -> bool:
    return onset is not None and onset.was_climbing and layer != INPUT


def advice_on_divergence(trace: Trace) -> str:
    return f"Training has diverged: lower the learning rate, warm it up, or clip before {trace.the_update}."


def advice_on_the_loss(trace: Trace) -> str:
    return (
        "Look at that step's batch for a NaN, an empty example or a fully masked attention row, and in the loss of "
        f"{trace.the_backward} for a log, root or division at zero."
    )


def _in_the_batch(trace: Trace, sample: Trace, onset: Onset | None) -> str:
    """What is known of that very step's batch, where it accounts for a NaN."""
    if onset is None:
        return ""
    seen = trace.evidence.nonfinite_loss
    is_unusual = not onset.before or any((_rows_of(graph) or 1) > 1 for graph in sample.evidence.before_the_loss)
    return ONE_ROW if seen and seen.step == onset.step and _rows_of(seen.graph) == 1 and is_unusual else ""


def _rows_of(graph: Sequence[Operation]) -> int | None:
    """Those of the last layer's output."""
    last = next((operation for operation in graph if operation.name in LAYER_OPERATIONS), None)
    return last.shapes[0][0] if last is not None and last.shapes and last.shapes[0] else None


def known_cause(sample: Trace, layer: str) -> str:
    """What a sample shows of the optimizer or the loss that gives NaNs sooner or later, if anything."""
    settings = [group for optimizer in sample.report.facts.optimizers for group in optimizer["groups"]]
    eps = min((group["eps"] for group in settings if isinstance(group.get("eps"), float)), default=1.0)
    if "float16" in sample.evidence.weight_dtypes.values() and eps < _LEAST_FLOAT16 and layer != INPUT:
        return (
            f"The weights are float16, in which the optimizer's eps of {eps:g} is 0, so {sample.the_update} divides "
            "by zero. Keep them in float32 and use autocast, or raise eps."
        )
    for graph in sample.evidence.before_the_loss if layer == LOSS else ():
        for log in (operation for operation in graph if operation.name == "Log"):
            source = producer_of(graph, log, past={"Rsub", "ToCopy", "View"})
            if source is not None and source.name in ("Sigmoid", "Softmax"):
                return (
                    f"The loss of {sample.the_backward} takes the log of the {source.name.lower()} from "
                    f"{layer_before(graph, source)}, which can round to 0 or 1. Use a loss on logits, or clamp it."
                )
    for call in sample.batch.loss_calls if layer == LOSS else ():
        if (counts := call.classes) and counts.counted < min(_FEW_TARGETS, counts.ignored) and not call.may_mask:
            return (
                f"At step {sample.step} all but {counts.counted} of the {counts.size:,} targets of {call} are ignored. "
                "In a batch with none left their mean is 0/0, so look at that step's labels."
            )
    return ""


def overflows_at_any_scale(report: Report) -> bool:
    """A scaler's ordinary overflow ends after a few halvings."""
    return report.overflowed and report.scale is not None and report.scale < 1


def _in_the_forward(trace: Trace) -> Birth | None:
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
    return _in_a_parameter(trace, row) or (
        trace.name_of(row),
        f"Its forward gives non-finite values ({summary.nonfinite:,} of {summary.size:,}), and no layer before it "
        f"gives any. {advice_on_the_forward(row)}",
    )


def advice_on_the_forward(row: LayerRow) -> str:
    return CHECK_THE_RANGE if row.output.dtype == "float16" else CHECK_THE_FORWARD


def _in_a_parameter(trace: Trace, row: LayerRow) -> Birth | None:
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


def _in_the_loss(trace: Trace) -> Birth | None:
    """Given that the outputs are finite."""
    if math.isfinite(trace.loss or 0.0) or trace.nonfinite_loss_at != trace.step or not trace.summaries:
        return None
    for call in trace.batch.loss_calls:
        if call.target is not None and call.target.nonfinite:
            return (
                LOSS,
                f"{_IN_THE_TARGET} of {call} holds non-finite values ({call.target.nonfinite:,}). {CHECK_THE_DATA}",
            )
    return LOSS, "Every layer's output is finite at that step, so it is born in the loss."


def _in_the_backward(trace: Trace) -> Birth | None:
    if math.isfinite(sum(trace.report[OUTPUT_GRAD_NORM].values())):
        return None
    row = next((row for row in reversed(trace.rows) if row.gradient and not math.isfinite(row.gradient)), None)
    if row is None:
        return None
    layer, place = origin_behind(trace, row, lambda after: not _are_finite(trace.parameter_gradients_of(after.layer)))
    return layer, f"The outputs are finite, but the gradient turns non-finite {place}. {CHECK_THE_BACKWARD}"


def _in_a_parameters_gradient(trace: Trace) -> Birth | None:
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


def _unseen(trace: Trace) -> Birth | None:
    """A sample keeps no gradients of a step that a scaler skipped."""
    if not overflows_at_any_scale(trace.report) or not trace.rows:
        return None
    return trace.name_of(trace.rows[-1]), (
        f"The GradScaler still overflows at a scale of {trace.report.scale:.3g}, so the loss or some gradient before "
        "this last layer is non-finite at any scale."
    )


def _are_finite(norms: list[float]) -> bool:
    return all(map(math.isfinite, norms))
