"""What the model and its losses were given in a sampled step: the readings, and the statistics that are kept of them.

The readings hold some of the user's data, and are dropped here. Only statistics go on to the rules and the run.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hooklog.stats import class_targets, summary
from hooklog.stats.accumulators import VALUES
from hooklog.stats.class_targets import ClassTargets
from hooklog.stats.readings import Data, Drawn, host
from hooklog.stats.summary import Array, Summary

# Shares that were rounded to 16 bits add up to 1 within this.
ROUNDING = 0.02

_Setting = bool | int | float | str


class ArgumentReading(NamedTuple):
    """One tensor, as the training thread leaves it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    values: Sequence[Drawn] = ()
    part: Data | None = None
    """The tensor's first few rows, or all of it, with its dimensions kept."""
    spread: Data | None = None
    is_the_models_input: bool = False
    """The tensor is the model's only floating-point argument, whose values have been read already."""


class ModelReading(NamedTuple):
    """One call of the model."""

    arguments: list[ArgumentReading]
    wants_gradient: bool


class LossReading(NamedTuple):
    """One call of a loss."""

    function: str
    line: str
    settings: Mapping[str, _Setting]
    class_axis: int | None
    input: ArgumentReading
    target: ArgumentReading | None
    embedded: list[Data]
    """The tokens that may go with its targets."""


class BatchReading(NamedTuple):
    """The readings of a step's first few calls of the model and of its losses."""

    model_calls: list[ModelReading]
    loss_calls: list[LossReading]
    end_tokens: tuple[int, ...]


class ClassSums(NamedTuple):
    """The sums over the classes, in an argument's first rows. Each pair is the least and the greatest sum."""

    classes: int
    plain: tuple[float, float]
    of_exponentials: tuple[float, float]
    log_softmax_axes: tuple[int, ...]
    """The other dimensions along which the exponentials add up to 1."""


class Argument(NamedTuple):
    """One tensor's statistics. They cover its finite values, and are NaN where none was read."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    low: float = math.nan
    high: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    nonfinite: int = 0
    is_whole: bool = False
    """The statistics are of all its values, and not of its first rows."""
    sums: ClassSums | None = None
    spread: float | None = None
    """The most that any one feature differs between two examples."""

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


class ModelCall(NamedTuple):
    """What the model was given."""

    arguments: list[Argument]
    wants_gradient: bool
    """The loop asks for the gradient of an input, as an attack or a generator does."""

    @property
    def fingerprint(self) -> tuple[tuple[float, float], ...]:
        """Two batches with other values all but surely differ in this."""
        return tuple((given.mean, given.std) for given in self.arguments if not math.isnan(given.mean))


class LossCall(NamedTuple):
    """What one of torch's losses was given."""

    function: str
    line: str
    settings: Mapping[str, _Setting]
    """The loss's plain arguments, and `weight=True` if it has weights."""
    input: Argument
    target: Argument | None
    classes: ClassTargets | None
    """Counts over all of its targets, where those are class indices."""
    drawn_classes: ClassTargets | None = None
    """The same over a draw, where the targets are too many to copy."""

    @property
    def may_mask(self) -> bool:
        """Some places may not count: by a weight of 0, or by a mask on the unreduced loss."""
        return self.settings.get("reduction") == "none" or "weight" in self.settings

    def __str__(self) -> str:
        return f"{self.function} at {self.line}" if self.line else self.function


class Batch(NamedTuple):
    """The statistics of a step's first few calls of the model and of its losses. Not every sample has read them."""

    model_calls: Sequence[ModelCall] = ()
    loss_calls: Sequence[LossCall] = ()

    def rows(self) -> list[dict[str, Any]]:
        """For the run's `batch` document: the model's first call, and each loss once for each pair of shapes."""
        rows = [_row("model", given) for call in self.model_calls[:1] for given in call.arguments]
        distinct = {(call.function, call.input.shape[1:], call.line): call for call in reversed(self.loss_calls)}
        for call in reversed(distinct.values()):
            rows.append(_row(call.function, call.input))
            if call.target is not None:
                rows.append(_row(call.function, call.target) | _shares(call.classes or call.drawn_classes))
        return rows


def _row(owner: str, given: Argument) -> dict[str, Any]:
    row: dict[str, Any] = {"of": owner, "name": given.name, "shape": list(given.shape), "dtype": given.dtype}
    if given.is_whole and math.isfinite(given.mean + given.std):
        number = float if given.is_float else int
        row |= {"min": number(given.low), "max": number(given.high), "mean": given.mean, "std": given.std}
    return row | {"nonfinite": given.nonfinite} if given.is_whole and given.nonfinite else row


def _shares(counts: ClassTargets | None) -> dict[str, Any]:
    if counts is None or not counts.size:
        return {}
    shares: dict[str, Any] = {"ignored": counts.ignored / counts.size, "classes": counts.classes}
    if counts.counted:
        shares |= {"commonest": counts.commonest, "commonest_share": counts.commonest_count / counts.counted}
    return shares


def describe(reading: BatchReading, models_input: Summary | None) -> Batch:
    """On the background thread, once the copies have landed."""
    model_calls = [
        ModelCall([_argument(given, models_input) for given in call.arguments], call.wants_gradient)
        for call in reading.model_calls
    ]
    return Batch(model_calls, [_loss_call(call, reading.end_tokens) for call in reading.loss_calls])


def _summary(readings: Sequence[Drawn]) -> Summary | None:
    return summary.pool(VALUES.figures(readings), None) if readings else None


def _argument(given: ArgumentReading, models_input: Summary | None = None, class_axis: int | None = None) -> Argument:
    found = models_input if given.is_the_models_input else _summary(given.values)
    part, is_whole = None if given.part is None else host(given.part), found is not None
    if found is None and part is not None:
        found, is_whole = _described(part), part.shape == given.shape
    sums = None if part is None or class_axis is None else _class_sums(part, given.shape, class_axis)
    spread = None if given.spread is None else host(given.spread).item()
    return _with_figures(given, found, is_whole)._replace(sums=sums, spread=spread)


def _described(values: Array) -> Summary | None:
    return summary.describe_all([values.ravel()])[0] if values.size else None


def _with_figures(given: ArgumentReading, found: Summary | None, is_whole: bool) -> Argument:
    if found is None:
        return Argument(*given[:3])
    return Argument(*given[:3], found.low, found.high, found.mean, found.std, found.nonfinite, is_whole)


def _class_sums(part: Array, shape: tuple[int, ...], axis: int) -> ClassSums:
    with np.errstate(all="ignore"):
        plain = part.sum(axis)
        # Only log-probabilities are looked at so, and those are never positive.
        if part.max() > ROUNDING:
            return ClassSums(shape[axis], (plain.min(), plain.max()), (math.nan, math.nan), ())
        shares = np.exp(part)
        whole = (other for other, size in enumerate(shape) if other != axis and part.shape[other] == size > 1)
        axes = tuple(other for other in whole if np.abs(shares.sum(other) - 1).max() <= ROUNDING)
        totals = shares.sum(axis)
    return ClassSums(shape[axis], (plain.min(), plain.max()), (totals.min(), totals.max()), axes)


def _loss_call(call: LossReading, end_tokens: tuple[int, ...]) -> LossCall:
    target, axis, ignore_index = call.target, call.class_axis, call.settings.get("ignore_index")
    described = LossCall(*call[:3], _argument(call.input, class_axis=axis), None, None)
    if target is None:
        return described
    if axis is None or not isinstance(ignore_index, int) or "float" in target.dtype:
        is_soft = target.shape == call.input.shape
        return described._replace(target=_argument(target, class_axis=axis if is_soft else None))
    classes = call.input.shape[axis]
    if target.part is not None:
        indices = host(target.part)
        embedded = [*map(host, call.embedded)]
        counts = class_targets.count(indices, classes, ignore_index, embedded, end_tokens)
        return described._replace(
            target=_with_figures(target, _described(indices[indices != ignore_index]), True), classes=counts
        )
    found = _summary(target.values)
    drawn = None if found is None else class_targets.count(found.draw, classes, ignore_index, (), ())
    # The range would take in the ignored ones.
    is_true = drawn is not None and not drawn.ignored
    return described._replace(target=_with_figures(target, found, is_true), drawn_classes=drawn)
