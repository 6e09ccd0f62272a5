"""A tanh or sigmoid is stuck at its ends."""

from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.figures.records import Layer, Role
from hooklog.figures.summary import Summary
from hooklog.findings.trace import Symptom, Trace

_BOUNDED = (Role.TANH, Role.SIGMOID)
_LEAST_VALUES = 16
_SUDDEN_RISE = 0.35


class Saturation:
    def __init__(self, limits: Thresholds) -> None:
        self._limit = limits.saturation
        self._previous: dict[str, tuple[float, int]] = {}

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        for row in [row for row in trace.body if row.layer.role in _BOUNDED]:
            summary = row.summary
            # An LSTM's cell state, its further output, has no ends.
            if summary is None or row.name != row.layer.name or summary.size < _LEAST_VALUES:
                continue
            share, before = _share_at_ends(summary, row.layer), self._previous.get(row.name)
            self._previous[row.name] = (share, trace.step)
            if share >= self._limit:
                past = "from the first sample" if before is None else f"against {before[0]:.0%} at step {before[1]}"
                yield Symptom(
                    "saturation",
                    row.name,
                    row.position,
                    f"{share:.0%} of its values are within 0.01 of the ends of its range, {past}, and next to no "
                    "gradient passes there. Scale down or normalise what feeds it, or lower the learning rate.",
                    sudden=before is not None and share - before[0] >= _SUDDEN_RISE,
                )


def _share_at_ends(summary: Summary, layer: Layer) -> float:
    low, high = (-0.99 if layer.role is Role.TANH else 0.01), 0.99
    if low <= summary.low and summary.high <= high:
        return 0.0
    draw = summary.draw
    at_ends = int(np.count_nonzero((draw < low) | (draw > high)))
    if 4 * at_ends >= draw.size and ("GRU" in layer.class_name or "LSTM" in layer.class_name):
        # A gate that is stuck shut leaves a zero.
        at_ends += int(np.count_nonzero(np.abs(draw) < 0.01))
    return at_ends / draw.size
