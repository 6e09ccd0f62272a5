"""The model's input is far from unit scale or hardly varies, and nothing normalises it."""

import math
from collections.abc import Iterator
from itertools import islice

from hooklog.config import Thresholds
from hooklog.findings.trace import INPUT, LayerRow, Symptom, Trace, is_normalisation
from hooklog.stats.evidence import MODEL_INPUT
from hooklog.stats.records import Role

# An input that never reaches this is lost beside a usual bias.
_TINY = 1e-3
# A normalisation among this many first layers takes care of the scale.
_FIRST_LAYERS = 4
# A layer at a usual initialisation passes on at least this share of its input's size.
_PASSED_ON = 0.25
# An input whose examples differ by less than this share of its size is as good as a constant.
_HARDLY = 0.02


class InputScale:
    """Inputs that change their scale part-way are an exploding activation."""

    def __init__(self, limits: Thresholds) -> None:
        self._limit = limits.input_scale
        self._was_fine = False

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        if self._was_fine:
            return
        given = next((summary for summary in trace.report[MODEL_INPUT].values() if summary.has_statistics), None)
        start = _first_layers(trace)
        first = next((row for row in start if row.layer.role is not Role.OTHER), None)
        self._was_fine = True
        if given is None or first is None or first.summary is None or any(is_normalisation(row.layer) for row in start):
            return
        # The first layer shows whether the model's own code has rescaled the input, or uses only a part of it.
        is_large = given.rms >= self._limit and first.summary.rms >= _PASSED_ON * self._limit
        if is_large or (0 < given.peak < _TINY and first.position == 0 and first.summary.rms < 1):
            self._was_fine = False
            message = (
                f"The model's input runs from {given.low:.3g} to {given.high:.3g}, with a typical size of "
                f"{given.rms:.3g}, and nothing normalises it: {first.name} gives values of about "
                f"{first.summary.rms:.3g}. Standardise each feature before the line that calls the model."
            )
            yield Symptom("input_scale", INPUT, -1, message)


def _first_layers(trace: Trace) -> list[LayerRow]:
    return list(islice(map(trace.row, trace.report.facts.outputs), _FIRST_LAYERS))


class ConstantInput:
    """All examples are nearly the same, within each of two batches and between them.

    One batch alone may repeat one example by right, as a group of rollouts does.
    """

    def __init__(self, limits: Thresholds) -> None:
        self._first: tuple[int, float] | None = None
        """The step and the mean of a first batch that hardly varied."""

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        arguments = [given for call in trace.batch.model_calls[:1] for given in call.arguments if given.is_whole]
        sizes = [math.hypot(given.mean, given.std) for given in arguments]
        is_flat = (given.spread is not None and given.spread <= _HARDLY * size for given, size in zip(arguments, sizes))
        if not (arguments and all(is_flat)):
            return
        given, (since, mean) = arguments[0], self._first or (trace.step, arguments[0].mean)
        self._first = since, mean
        # A batch norm takes the constant off, and scales what is left up.
        is_mended = given.spread and any("BatchNorm" in row.layer.class_name for row in _first_layers(trace))
        if since < trace.step and abs(given.mean - mean) <= (given.spread or 0.0) and not is_mended:
            message = (
                f"The model's input hardly varies. At step {trace.step} it runs from {given.low:.3g} to "
                f"{given.high:.3g}, and no feature differs between examples by more than {given.spread:.3g}. Look in "
                "the preprocessing for a second division by 255, a cast to integers, or one example that is repeated."
            )
            yield Symptom("input_scale", INPUT, -1, message, since)
