"""What each of torch's losses takes, by its documentation, and the rule that holds each call to that."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hooklog.findings.trace import LOSS, Symptom, Trace
from hooklog.stats.batch import ROUNDING, Argument, LossCall

# Noisy labels for a GAN, and masks after a cubic resize, overshoot 0 and 1 by up to this much.
_OVERSHOOT = 0.25


class Domain(NamedTuple):
    """The values that an argument may hold."""

    name: str
    breach: Callable[[Argument], str]
    """What is wrong with an argument, in words that follow its name. Empty if nothing is."""
    remedy: str
    may_be_masked: bool = False
    """Places that a weight or a later mask leaves out may hold anything."""


def _range(given: Argument) -> str:
    return f"runs from {given.low:.3g} to {given.high:.3g}"


def _between(low: float, high: float, margin: float) -> Callable[[Argument], str]:
    return lambda given: _range(given) if given.low < low - margin or given.high > high + margin else ""


def _is_one(total: float) -> bool:
    return abs(total - 1) <= ROUNDING


def _no_logits(given: Argument) -> str:
    if given.sums is None:
        return ""
    if given.sums.classes == 1:
        return "has only one class, so the loss is 0 whatever the model does"
    is_softmax = given.low >= 0 and given.low < given.high and all(map(_is_one, given.sums.plain))
    return "holds probabilities, which add up to 1" if is_softmax else ""


def _no_log_probabilities(given: Argument) -> str:
    """Sums that are not 1 are left alone: a focal loss weighs the log-probabilities first."""
    if given.high > ROUNDING:
        return _range(given)
    if given.sums is not None and given.sums.log_softmax_axes and not all(map(_is_one, given.sums.of_exponentials)):
        return f"is a log_softmax over dimension {given.sums.log_softmax_axes[0]}, which does not hold the classes"
    return ""


def _no_distribution(given: Argument) -> str:
    """Sums below 1 are left alone: they are how a soft target is masked, or cut to its likeliest classes."""
    if given.sums is None or not given.is_float:
        return ""
    if given.low < -ROUNDING:
        return _range(given)
    return (
        f"adds up to as much as {given.sums.plain[1]:.3g} over the classes"
        if given.sums.plain[1] > 1 + _OVERSHOOT
        else ""
    )


def _no_signs(given: Argument) -> str:
    """A 0 beside both signs is a tie, on purpose."""
    return _range(given) if given.low < -1 or given.high > 1 or (given.low == 0 and given.high == 1) else ""


LOGITS = Domain("logits, one for each class", _no_logits, "Give it the last layer's output as it is")
LOG_PROBABILITIES = Domain(
    "log-probabilities", _no_log_probabilities, "Apply log_softmax over the classes first", may_be_masked=True
)
DISTRIBUTION = Domain(
    "class indices, or probabilities that add up to 1",
    _no_distribution,
    "Normalise each row, or use a binary cross entropy for several labels",
)
SHARES = Domain(
    "values from 0 to 1",
    _between(0, 1, _OVERSHOOT),
    "Rescale them, as by dividing a mask by 255, or leave out those that mean 'unknown'",
    may_be_masked=True,
)
PROBABILITIES = Domain(
    "probabilities", _between(0, 1, _OVERSHOOT), "Apply softmax first, or pass log_target=True with log-probabilities"
)
LOG_TARGET = Domain("log-probabilities", _between(-math.inf, 0, ROUNDING), "Apply log_softmax, or drop log_target")
SIGNS = Domain("1 or -1", _no_signs, "Turn labels of 0 and 1 into signs with 2 * y - 1", may_be_masked=True)
COUNTS = Domain("counts of 0 or more", _between(0, math.inf, 0), "Do not standardise them", may_be_masked=True)
RATES = Domain("rates of 0 or more", _between(0, math.inf, 0), "Pass log_input=True, or apply softplus first")


class Takes(NamedTuple):
    """None stands for any values, and for what torch itself refuses with an error."""

    input: Domain | None = None
    target: Domain | None = None
    one_shape: bool = False
    """The loss compares place by place, and broadcasts in silence."""
    if_set: Mapping[tuple[str, bool], "Takes"] = {}
    """What holds in its place under a setting."""


DOMAINS = {
    "cross_entropy": Takes(LOGITS, DISTRIBUTION),
    "nll_loss": Takes(LOG_PROBABILITIES),
    "ctc_loss": Takes(LOG_PROBABILITIES),
    "kl_div": Takes(
        LOG_PROBABILITIES._replace(may_be_masked=False),
        PROBABILITIES,
        one_shape=True,
        if_set={("log_target", True): Takes(LOG_PROBABILITIES._replace(may_be_masked=False), LOG_TARGET, True)},
    ),
    "binary_cross_entropy": Takes(target=SHARES),
    "binary_cross_entropy_with_logits": Takes(target=SHARES),
    "multilabel_soft_margin_loss": Takes(target=SHARES, one_shape=True),
    "soft_margin_loss": Takes(target=SIGNS),
    "hinge_embedding_loss": Takes(target=SIGNS, one_shape=True),
    "margin_ranking_loss": Takes(target=SIGNS, one_shape=True),
    "cosine_embedding_loss": Takes(target=SIGNS),
    "poisson_nll_loss": Takes(None, COUNTS, True, if_set={("log_input", False): Takes(RATES, COUNTS, True)}),
    **dict.fromkeys(
        ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "gaussian_nll_loss"), Takes(one_shape=True)
    ),
    **dict.fromkeys(("multi_margin_loss", "multilabel_margin_loss", "triplet_margin_loss"), Takes()),
}


def out_of_domain(trace: Trace) -> Iterator[Symptom]:
    """A wrong input is `wrong_loss`, at the layer that made it. A wrong target is `wrong_targets`."""
    layer = trace.name_of(trace.head) if trace.head else LOSS
    for call in trace.batch.loss_calls:
        takes = DOMAINS.get(call.function, Takes())
        takes = next((other for (key, value), other in takes.if_set.items() if call.settings.get(key) == value), takes)
        if message := _breach(call, "input", call.input, takes.input) or (takes.one_shape and _broadcast(call)):
            yield Symptom("wrong_loss", layer, -1, message)
        if message := _breach(call, "target", call.target, takes.target):
            yield Symptom("wrong_targets", LOSS, -1, message)


def _breach(call: LossCall, role: str, given: Argument | None, domain: Domain | None) -> str:
    if given is None or domain is None or (domain.may_be_masked and call.may_mask):
        return ""
    breach = domain.breach(given)
    return breach and f"The {role} of {call} {breach}. It must hold {domain.name}. {domain.remedy}."


def _broadcast(call: LossCall) -> str:
    """An unreduced loss may be a matrix of all pairs on purpose."""
    if call.target is None or call.settings.get("reduction") == "none":
        return ""
    shapes = call.input.shape, call.target.shape
    spread = np.broadcast_shapes(*shapes)
    if math.prod(spread) <= max(map(math.prod, shapes)):
        return ""
    return (
        f"The input of {call} has the shape {shapes[0]} and the target {shapes[1]}. They broadcast to {spread}, so "
        "each output is held against other examples' targets. Give both one shape."
    )
