"""The model's input is far from unit scale, and nothing normalises it."""

from collections.abc import Iterator
from itertools import islice

from hooklog.config import Thresholds
from hooklog.findings.trace import INPUT, Symptom, Trace
from hooklog.probes.inputs import MODEL_INPUT
from hooklog.stats.records import Role

_TINY = 1e-3


class InputScale:
    """Inputs that change their scale part-way are an exploding activation."""

    def __init__(self, limits: Thresholds) -> None:
        self._limit = limits.input_scale
        self._was_fine = False

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        if self._was_fine:
            return
        given = next((summary for summary in trace.report[MODEL_INPUT].values() if summary.has_statistics), None)
        start = list(islice(map(trace.row, trace.report.facts.outputs), 4))
        first = next((row for row in start if row.layer.role is not Role.OTHER), None)
        self._was_fine = True
        if (
            given is None
            or first is None
            or first.summary is None
            or any("Norm" in row.layer.class_name for row in start)
        ):
            return
        # The first layer shows whether the model's own code has rescaled the input, or uses only a part of it.
        is_large = given.rms >= self._limit and first.summary.rms >= self._limit / 4
        if is_large or (0 < given.peak < _TINY and first.position == 0 and first.summary.rms < 1):
            self._was_fine = False
            message = (
                f"The model's input runs from {given.low:.3g} to {given.high:.3g}, with a typical size of "
                f"{given.rms:.3g}, and nothing normalises it: {first.name} gives values of about "
                f"{first.summary.rms:.3g}. Standardise each feature before the line that calls the model."
            )
            yield Symptom("input_scale", INPUT, -1, message)
