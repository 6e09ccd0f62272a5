"""Trace a fault back to the layer where it starts. Samples and the flight recorder share this."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hooklog.findings.trace import LayerRow, Trace, is_inside
from hooklog.stats.records import Role
from hooklog.stats.summary import Summary

# Not PyTorch's own, but as harmless.
_LIBRARY_LAYERS = ("Conv1D", "Activation", "RMSNorm", "T5LayerNorm")


class Origin(NamedTuple):
    layer: str
    place: str
    """In words that follow a verb: "between a and b"."""


def forward_origin(
    trace: Trace, names: Sequence[str], poisoned: Sequence[bool], nonfinite: Sequence[bool]
) -> int | None:
    """The position where NaN or +inf first shows, or of the -inf that led straight up to it."""
    position = next((index for index, flag in enumerate(poisoned) if flag), None)
    while position and nonfinite[position - 1] and trace.feeds(names[position - 1], names[position]):
        position -= 1
    return position


def origin_behind(trace: Trace, row: LayerRow, is_odd: Callable[[LayerRow], bool] = lambda _: False) -> Origin:
    """A backward meets a fault first at the output in `row`.

    So it arose in the layer that it feeds, or in code between the two. A layer of a known kind only passes
    gradients on, unless its other figures are odd as well.
    """
    affected, consumer = trace.name_of(row), trace.consumer_of(row)
    if consumer is None:
        return Origin(affected, f"in the loss or other code after {affected}")
    name, layer = trace.name_of(consumer), consumer.layer
    if is_inside(affected, layer.name):
        return Origin(affected, f"in the code of {name} that follows {affected}")
    is_known = layer.stock or layer.class_name.endswith(_LIBRARY_LAYERS)
    if is_known and not is_odd(consumer):
        return Origin(affected, f"between {affected} and {name} (in a function or hook on that output)")
    return Origin(name, f"in the backward of {name}, or in code between {affected} and it")


def origin_of_change(trace: Trace, row: LayerRow, factor: float) -> Origin:
    """Where the gradient was multiplied by about `factor`, given that `row` is the last to show it."""
    return origin_behind(
        trace, row, lambda consumer: _scales_forward_too(row, consumer, factor) or _is_unstable(trace, consumer, factor)
    )


def _scales_forward_too(row: LayerRow, consumer: LayerRow, factor: float) -> bool:
    """Weights that are far too large or small act alike in both directions."""
    given, made = row.summary, consumer.summary
    if given is None or made is None:
        return False
    if factor > 1:
        # A normalisation scales any small input up, so it is to blame only if that accounts for the whole factor.
        least = factor / 3 if "Norm" in consumer.layer.class_name else min(30, factor**0.5)
        return made.std > least * given.std
    return made.std < max(1 / 30, factor**0.5) * given.std or (_is_bias_alone(made) and not _is_bias_alone(given))


def _is_bias_alone(summary: Summary) -> bool:
    """A layer that ignores its input repeats the same few values for every example."""
    values = summary.draw[summary.draw != 0]
    if not summary.std > 0:
        return True
    return 4 * np.unique(np.round(values / summary.std, 3)).size < min(values.size, 2000)


def _is_unstable(trace: Trace, row: LayerRow, factor: float) -> bool:
    """A recurrence that blows a gradient up does so for its own weights too."""
    if factor < 1 or row.layer.role is Role.AFFINE or row.summary is None:
        return False
    most = (row.gradient or 0.0) * row.summary.rms * math.sqrt(row.summary.size)
    return max(trace.parameter_gradients_of(row.layer), default=0.0) > most
