"""What each metric means, and the kind of scale that shows it best."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from hooklog import tags

# A magnitude spans decades, a signed value has a meaningful zero, and a share runs from 0 to 1.
Kind = Literal["magnitude", "signed", "share", "histogram"]


@dataclass(frozen=True)
class Metric:
    """The part of a tag before the slash. A capture's metric has a `label`, and `base` is without it."""

    name: str
    base: str
    title: str
    kind: Kind
    label: str = ""

    @property
    def of_parameters(self) -> bool:
        return self.base in tags.PARAMETER_SCALARS + tags.PARAMETER_HISTOGRAMS

    @property
    def is_sampled(self) -> bool:
        """Captures and the flight recorder write at steps of their own."""
        return not self.label and self.base not in _FLIGHT

    @property
    def nonfinite_counts(self) -> str | None:
        """The metric that says where this one describes only the finite part of a tensor."""
        if self.base not in _OF_ACTIVATIONS:
            return None
        return self.sibling(tags.ACTIVATION_NONFINITE)

    def sibling(self, base: str) -> str:
        return f"{self.label}_{base}" if self.label else base


_FLIGHT = (tags.FLIGHT_ACTIVATION_NORM, tags.FLIGHT_GRAD_OUTPUT_NORM)
_OF_ACTIVATIONS = (
    tags.ACTIVATION_STD,
    tags.ACTIVATION_MEAN,
    tags.ACTIVATION_MIN,
    tags.ACTIVATION_MAX,
    tags.ACTIVATION_ZEROS,
    tags.DEAD_UNITS,
)

# In the order of the metric switch.
_TABLE: list[tuple[str, str, Kind]] = [
    (tags.ACTIVATION_STD, "Activation std", "magnitude"),
    (tags.ACTIVATION_MEAN, "Activation mean", "signed"),
    (tags.ACTIVATION_MIN, "Activation min", "signed"),
    (tags.ACTIVATION_MAX, "Activation max", "signed"),
    (tags.ACTIVATION_ZEROS, "Zeros", "share"),
    (tags.DEAD_UNITS, "Dead units", "share"),
    (tags.ACTIVATION_NONFINITE, "Non-finite values", "magnitude"),
    (tags.GRAD_OUTPUT_NORM, "Output gradient norm", "magnitude"),
    (tags.GRAD_INPUT_NORM, "Input gradient norm", "magnitude"),
    (tags.GRAD_NORM, "Parameter gradient norm", "magnitude"),
    (tags.WEIGHT_NORM, "Weight norm", "magnitude"),
    (tags.UPDATE_RATIO, "Update ratio", "magnitude"),
    (tags.FLIGHT_ACTIVATION_NORM, "Activation norm (flight recorder)", "magnitude"),
    (tags.FLIGHT_GRAD_OUTPUT_NORM, "Output gradient norm (flight recorder)", "magnitude"),
    (tags.ACTIVATIONS, "Activations", "histogram"),
    (tags.INPUTS, "Inputs", "histogram"),
    (tags.GRAD_OUTPUTS, "Output gradients", "histogram"),
    (tags.WEIGHTS, "Weights", "histogram"),
    (tags.GRADS, "Gradients", "histogram"),
]
_METRICS = {name: Metric(name, name, title, kind) for name, title, kind in _TABLE}
_CAPTURED = re.compile(f"([a-z0-9_]+?)_({'|'.join(_METRICS)})")


def parse_metric(name: str) -> Metric | None:
    """None for a name that is not hooklog's, such as the `train` of `train/loss`."""
    if name in _METRICS:
        return _METRICS[name]
    if match := _CAPTURED.fullmatch(name):
        label, base = match.groups()
        return replace(_METRICS[base], name=name, label=label, title=f"{_METRICS[base].title} ({label})")
    return None


def menu_order(metric: Metric) -> tuple[str, int]:
    return metric.label, list(_METRICS).index(metric.base)
