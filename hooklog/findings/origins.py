"""Trace a fault back to the layer where it starts. Samples and the flight recorder share this."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hooklog.findings.trace import LayerRow, Trace, is_inside, is_normalisation
from hooklog.stats.records import Role
from hooklog.stats.summary import Summary

# A layer that changes the size of its input by this factor is far from any usual initialisation.
_ODD_GAIN = 30
# A normalisation's gain must come within this factor of a change in the gradient to account for it.
_NEAR = 3
# Values that agree to this many decimals of their standard deviation are repeats.
_DECIMALS = 3
# Of this many varied values, or fewer, more than a quarter are distinct at that precision.
_MOST_VALUES, _DISTINCT_SHARE = 2000, 0.25


class Origin(NamedTuple):
    """Where a fault in a gradient starts."""

    layer: str
    place: str
    """In words that follow a verb: "between a and b"."""


def forward_origin(
    trace: Trace, names: Sequence[str], poisoned: Sequence[bool], nonfinite: Sequence[bool]
) -> int | None:
    """The position where NaN or +inf first shows, or of the -inf that led straight up to it."""
    position = next((index for index, flag in enumerate(poisoned) if flag), None)
    while position and (feeder := _nonfinite_feeder(trace, names, nonfinite, position)) is not None:
        position = feeder
    return position


def _nonfinite_feeder(trace: Trace, names: Sequence[str], nonfinite: Sequence[bool], position: int) -> int | None:
    """A residual stream skips layers, so the graph decides. Where it is silent, the layer that ran last feeds this."""
    outputs, is_adjacent = trace.report.facts.outputs, True
    for earlier in reversed(range(position)):
        fed = trace.evidence.consumers.get(names[earlier])
        # A block's further outputs, such as an attention's bias and mask, are no part of the stream.
        if names[earlier] == outputs[names[earlier]].layer.name:
            if nonfinite[earlier] and (is_adjacent if fed is None else names[position] in fed):
                return earlier
            is_adjacent = False
    return None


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
    if layer.stock and not is_odd(consumer):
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
        least = factor / _NEAR if is_normalisation(consumer.layer) else min(_ODD_GAIN, math.sqrt(factor))
        return made.std > least * given.std
    return made.std < max(1 / _ODD_GAIN, math.sqrt(factor)) * given.std or (
        _is_bias_alone(made) and not _is_bias_alone(given)
    )


def _is_bias_alone(summary: Summary) -> bool:
    """A layer that ignores its input repeats the same few values for every example."""
    values = summary.draw[summary.draw != 0]
    if not summary.std > 0:
        return True
    return np.unique(np.round(values / summary.std, _DECIMALS)).size < _DISTINCT_SHARE * min(values.size, _MOST_VALUES)


def _is_unstable(trace: Trace, row: LayerRow, factor: float) -> bool:
    """A recurrence that blows a gradient up does so for its own weights too."""
    if factor < 1 or row.layer.role is Role.AFFINE or row.summary is None:
        return False
    most = (row.gradient or 0.0) * row.summary.rms * math.sqrt(row.summary.size)
    return max(trace.parameter_gradients_of(row.layer), default=0.0) > most
