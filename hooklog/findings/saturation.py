"""A tanh or sigmoid is stuck at its ends."""

from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.trace import LayerRow, Symptom, Trace
from hooklog.stats.records import Layer, Role
from hooklog.stats.summary import Summary

# This near its end, a tanh or sigmoid passes on a few hundredths of its best gradient.
_MARGIN = 0.01
# A few values, such as one gate for each example, may all be at an end by right.
_LEAST_VALUES = 16
# Healthy learning raises the share by less than this between two samples, and never by a leap once it has settled.
_SUDDEN_RISE, _LEAP = 0.35, 0.5
_SAMPLES_TO_SETTLE = 2
# A leap counts while this many times more values are free than the threshold leaves.
_MORE_FREE_AFTER_A_LEAP = 1.6
# A slow rise must get halfway from the threshold to 1, or to this many times a low threshold.
_FURTHER_IF_SLOW = 1.2
# Zeros in a gated layer's output count as shut gates once this share of its other values is at the ends.
_GATES_ARE_STUCK = 0.25


class Saturation:
    """Follows the share of each bounded layer's values that lie at its ends."""

    def __init__(self, limits: Thresholds) -> None:
        self._limit = limits.saturation
        self._previous: dict[str, float] = {}
        """Shares above 0."""
        self._previous_step: int | None = None
        self._samples = 0

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        shares, summaries, tanh, sigmoid, high = {}, trace.summaries, Role.TANH, Role.SIGMOID, 1 - _MARGIN
        for name, output in trace.body_outputs:
            role = output.layer.role
            if (role is not tanh and role is not sigmoid) or (summary := summaries.get(name)) is None:
                continue
            low = -high if role is tanh else _MARGIN
            # An LSTM's cell state, its further output, has no ends.
            if (low <= summary.low and summary.high <= high) or name != output.layer.name:
                continue
            if summary.size >= _LEAST_VALUES and output.shape:
                share = shares[name] = _share_at_ends(summary, output.layer, low)
                if share >= self._least(share - self._previous.get(name, 0.0)):
                    yield self._symptom(trace.row(name), share)
        self._previous, self._previous_step = shares, trace.step
        self._samples += 1

    def _least(self, rise: float) -> float:
        """Learning pushes values to the ends too, but slowly, or in its first steps."""
        if self._samples >= _SAMPLES_TO_SETTLE and rise >= _LEAP:
            return 1 - _MORE_FREE_AFTER_A_LEAP * (1 - self._limit)
        if not self._samples or rise >= _SUDDEN_RISE:
            return self._limit
        return min(_FURTHER_IF_SLOW * self._limit, (1 + self._limit) / 2)

    def _symptom(self, row: LayerRow, share: float) -> Symptom:
        before, step = self._previous.get(row.name, 0.0), self._previous_step
        past = "from the first sample" if step is None else f"against {before:.0%} at step {step}"
        return Symptom(
            "saturation",
            row.name,
            row.position,
            f"{share:.0%} of its values are within {_MARGIN} of the ends of its range, {past}, and next to no "
            "gradient passes there. Scale down or normalise what feeds it, or lower the learning rate.",
            sudden=step is not None and share - before >= _SUDDEN_RISE,
        )


def _share_at_ends(summary: Summary, layer: Layer, low: float) -> float:
    draw = summary.draw
    at_ends = int(np.count_nonzero(draw < low) + np.count_nonzero(draw > 1 - _MARGIN))
    if at_ends >= _GATES_ARE_STUCK * draw.size and ("GRU" in layer.class_name or "LSTM" in layer.class_name):
        # A gate that is stuck shut leaves a zero.
        at_ends += int(np.count_nonzero(np.abs(draw) < _MARGIN))
    return at_ends / draw.size
