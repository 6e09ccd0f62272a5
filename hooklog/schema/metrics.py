"""The table of metrics. A new row is all that `read`, the report, the diff and the Layers tab need to show one."""

import re
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import Literal

# A magnitude spans decades, a signed value has a meaningful zero, a share runs from 0 to 1, and an index has no size.
Kind = Literal["magnitude", "signed", "share", "index", "histogram"]
Subject = Literal["layer", "parameter", "model"]


class Phase(Enum):
    """The part of a step that a figure comes from, in the order in which they run."""

    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2


@dataclass(frozen=True)
class Metric:
    """What stands before a tag's slash, or after `overview/` for a figure of the whole model."""

    base: str
    title: str
    subject: Subject
    kind: Kind
    phase: Phase
    record: str | None
    """The value of the `record` option that turns it on, if one does."""
    meaning: str
    heading: str = ""
    """A short name for a column of the report, where the title is too long."""
    when: Literal["sample", "incident", "any step"] = "sample"
    of_finite_values: bool = False
    """It describes only the finite part of a layer's output."""
    label: str = ""
    """A capture's label."""

    @property
    def name(self) -> str:
        return self.sibling(self.base)

    @property
    def of_parameters(self) -> bool:
        return self.subject == "parameter"

    @property
    def is_sampled(self) -> bool:
        """Captures, the flight recorder and the loss are written at steps of their own."""
        return not self.label and self.when == "sample"

    @property
    def nonfinite_counts(self) -> str | None:
        """The metric that says where this one leaves values out."""
        return self.sibling(ACTIVATION_NONFINITE) if self.of_finite_values else None

    def sibling(self, base: str) -> str:
        return f"{self.label}_{base}" if self.label else base


TABLE: list[Metric] = []
_FORWARD, _BACKWARD, _UPDATE = Phase


def _row(metric: Metric) -> str:
    """Add a metric to the table, and give its name. Stored runs depend on the spelling."""
    TABLE.append(metric)
    return metric.base


# In the order of the tab's menu and the report's columns.
# fmt: off
ACTIVATION_STD = _row(Metric(
    "activation_std", "Activation std", "layer", "magnitude", _FORWARD, "activations",
    "The standard deviation of the layer's output.", "std", of_finite_values=True))
ACTIVATION_RMS = _row(Metric(
    "activation_rms", "Activation RMS", "layer", "magnitude", _FORWARD, "activations",
    "The root mean square of the layer's output.", "rms", of_finite_values=True))
ACTIVATION_MEAN = _row(Metric(
    "activation_mean", "Activation mean", "layer", "signed", _FORWARD, "activations",
    "The mean of the layer's output.", "mean", of_finite_values=True))
ACTIVATION_MIN = _row(Metric(
    "activation_min", "Activation min", "layer", "signed", _FORWARD, "activations",
    "The least value of the layer's output.", "min", of_finite_values=True))
ACTIVATION_MAX = _row(Metric(
    "activation_max", "Activation max", "layer", "signed", _FORWARD, "activations",
    "The greatest value of the layer's output.", "max", of_finite_values=True))
ACTIVATION_ZEROS = _row(Metric(
    "activation_zeros", "Zeros", "layer", "share", _FORWARD, "activations",
    "The share of the layer's output that is exactly 0.", "zeros", of_finite_values=True))
DEAD_UNITS = _row(Metric(
    "dead_units", "Dead units", "layer", "share", _FORWARD, "activations",
    "The share of features or channels that never came on in the step.", "dead", of_finite_values=True))
ACTIVATION_NONFINITE = _row(Metric(
    "activation_nonfinite", "Non-finite values", "layer", "magnitude", _FORWARD, "activations",
    "How many values of the layer's output are NaN or infinite.", "non-finite"))
GRAD_OUTPUT_NORM = _row(Metric(
    "grad_output_norm", "Output gradient norm", "layer", "magnitude", _BACKWARD, "gradients",
    "The norm of the loss's gradient at the layer's output.", "output grad"))
GRAD_INPUT_NORM = _row(Metric(
    "grad_input_norm", "Input gradient norm", "layer", "magnitude", _BACKWARD, "inputs",
    "The norm of the loss's gradient at the layer's first input.", "input grad"))
GRAD_NORM = _row(Metric(
    "grad_norm", "Parameter gradient norm", "parameter", "magnitude", _BACKWARD, "gradients",
    "The norm of the parameter's gradient, before clipping.", "param grad"))
WEIGHT_NORM = _row(Metric(
    "weight_norm", "Weight norm", "parameter", "magnitude", _UPDATE, "weights",
    "The norm of the parameter before the step's update.", "weights"))
UPDATE_RATIO = _row(Metric(
    "update_ratio", "Update ratio", "parameter", "magnitude", _UPDATE, "updates",
    "The norm of the step's update over the norm of the parameter.", "update"))
ATTENTION_MAX_LOGIT = _row(Metric(
    "attention_max_logit", "Attention max logit", "layer", "magnitude", _FORWARD, "attention",
    "The greatest scaled attention logit that the mask lets through.", "max logit"))
ATTENTION_ENTROPY = _row(Metric(
    "attention_entropy", "Attention entropy", "layer", "magnitude", _FORWARD, "attention",
    "The mean entropy of a query's attention weights, in nats.", "entropy"))
ATTENTION_MIN_HEAD_ENTROPY = _row(Metric(
    "attention_min_head_entropy", "Attention entropy, least head", "layer", "magnitude", _FORWARD, "attention",
    "The mean entropy of a query's attention weights in the head where it is least.", "least head"))
ROUTER_MAX_LOAD = _row(Metric(
    "router_max_load", "Busiest expert's load", "layer", "share", _FORWARD, "routing",
    "The busiest expert's share of the step's assignments.", "max load"))
ROUTER_IDLE_EXPERTS = _row(Metric(
    "router_idle_experts", "Idle experts", "layer", "share", _FORWARD, "routing",
    "The share of experts that got no token in the step.", "idle"))
ROUTER_ENTROPY = _row(Metric(
    "router_entropy", "Router entropy", "layer", "magnitude", _FORWARD, "routing",
    "The mean entropy of the gate's shares for a token, in nats.", "gate entropy"))
FLIGHT_ACTIVATION_NORM = _row(Metric(
    "flight_activation_norm", "Activation norm (flight recorder)", "layer", "magnitude", _FORWARD, None,
    "The norm of the layer's output, at each step up to one that went wrong.", when="incident"))
FLIGHT_GRAD_OUTPUT_NORM = _row(Metric(
    "flight_grad_output_norm", "Output gradient norm (flight recorder)", "layer", "magnitude", _BACKWARD, None,
    "The norm of the gradient at the layer's output, at each step up to one that went wrong.", when="incident"))
ACTIVATIONS = _row(Metric(
    "activations", "Activations", "layer", "histogram", _FORWARD, "activations",
    "The values of the layer's output."))
INPUTS = _row(Metric(
    "inputs", "Inputs", "layer", "histogram", _FORWARD, "inputs",
    "The values of the layer's first input."))
GRAD_OUTPUTS = _row(Metric(
    "grad_outputs", "Output gradients", "layer", "histogram", _BACKWARD, "gradient_histograms",
    "The values of the gradient at the layer's output."))
ROUTER_LOAD = _row(Metric(
    "router_load", "Load by expert", "layer", "histogram", _FORWARD, "routing",
    "The step's assignments, with a bucket for each expert."))
WEIGHTS = _row(Metric(
    "weights", "Weights", "parameter", "histogram", _UPDATE, "weights",
    "The values of the parameter before the step's update."))
GRADS = _row(Metric(
    "grads", "Gradients", "parameter", "histogram", _BACKWARD, "gradient_histograms",
    "The values of the parameter's gradient."))
LOSS = _row(Metric(
    "loss", "Loss", "model", "signed", _FORWARD, None,
    "The loss that the step differentiated.", when="any step"))
TOTAL_GRAD_NORM = _row(Metric(
    "grad_norm", "Gradient norm", "model", "magnitude", _BACKWARD, "gradients",
    "The norm of all recorded parameters' gradients together, before clipping."))
STEPPED_GRAD_NORM = _row(Metric(
    "stepped_grad_norm", "Stepped gradient norm", "model", "magnitude", _UPDATE, "gradients",
    "The norm of the gradients that the optimizer was given, after clipping or any other change."))
LEARNING_RATE = _row(Metric(
    "learning_rate", "Learning rate", "model", "magnitude", _UPDATE, None,
    "The learning rate of the first optimizer's first group."))
DROPPED_STEPS = _row(Metric(
    "dropped_steps", "Dropped samples", "model", "magnitude", _UPDATE, None,
    "How many samples so far were lost to a full queue or a failure.", when="any step"))
OVERFLOW_STEPS = _row(Metric(
    "overflow_steps", "Skipped steps", "model", "magnitude", _UPDATE, None,
    "How many sampled steps so far a GradScaler skipped.", when="any step"))
# fmt: on

BY_NAME = {metric.name: metric for metric in TABLE if metric.subject != "model"}
OF_MODEL = {metric.name: metric for metric in TABLE if metric.subject == "model"}


def declare(metric: Metric) -> str:
    """Add a probe's own metric of layers or parameters to the table, and give its name."""
    BY_NAME[metric.name] = metric
    parse_metric.cache_clear()
    return _row(metric)


@lru_cache(maxsize=1024)
def parse_metric(name: str) -> Metric | None:
    """The metric of layers or parameters that `name` spells. None for one such as the `train` of `train/loss`."""
    if name in BY_NAME:
        return BY_NAME[name]
    if match := re.fullmatch(f"([a-z0-9_]+?)_({'|'.join(BY_NAME)})", name):
        label, base = match.groups()
        return replace(BY_NAME[base], label=label, title=f"{BY_NAME[base].title} ({label})")
    return None


def menu_order(metric: Metric) -> tuple[str, int]:
    """A metric of the user's own comes last."""
    return metric.label, [*BY_NAME, metric.base].index(metric.base)
