"""Mistakes in the loop that its evidence shows outright."""

from collections.abc import Iterator

from hooklog.findings.trace import MODEL, Symptom, Trace
from hooklog.problems import listed
from hooklog.stats.evidence import CARRIED_GRAD_NORM

# A loop may take the odd step in eval mode on purpose.
_LEAST_STEPS_IN_EVAL = 3


def stale_gradient(trace: Trace) -> Iterator[Symptom]:
    for name, norm in trace.report[CARRIED_GRAD_NORM].items():
        if norm > 0:
            message = (
                f"As {trace.the_backward} began, {name} still held the gradient that the last update used (norm "
                f"{norm:.3g}), so each update adds up all earlier ones. Call optimizer.zero_grad() in every step."
            )
            yield Symptom("stale_gradient", MODEL, -1, message)
            return


def wrong_mode(trace: Trace) -> Iterator[Symptom]:
    since, layers = trace.evidence.eval_since, trace.evidence.modal_layers
    if since is not None and layers and trace.step - since >= _LEAST_STEPS_IN_EVAL:
        message = (
            f"The model was in train mode, and has trained in eval mode since step {since}, which turns off dropout "
            f"and batch statistics in {listed(layers)}. Call model.train() after validation, before "
            f"{trace.the_backward}."
        )
        yield Symptom("wrong_mode", layers[0], -1, message, since)


def optimizer_reset(trace: Trace) -> Iterator[Symptom]:
    if (reset := trace.evidence.reset) is not None and reset.step not in trace.fresh_starts:
        lost = f"after {reset.updates:,} steps" if reset.updates > 1 else "right after the step before"
        message = (
            f"{reset.optimizer} began again with no state {lost}, on the same parameters and settings, so its next "
            f"updates are far too large. Make it once, or call load_state_dict() on it before {trace.the_update}."
        )
        yield Symptom("optimizer_reset", MODEL, -1, message, reset.step)


def unregistered_layers(trace: Trace) -> Iterator[Symptom]:
    if names := trace.evidence.unregistered:
        message = (
            f"Gradients reach {listed(names)}, which the model keeps in a plain list or dict. They are not among "
            "model.parameters(), and no optimizer holds them. Use nn.ModuleList or nn.ModuleDict."
        )
        yield Symptom("not_updated", names[0], -1, message)
