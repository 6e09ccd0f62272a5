"""Are evaluation's inputs scaled unlike training's?"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hooklog.check.arguments import is_plain
from hooklog.check.results import Result, found, not_checked, not_decided, passed

_MOST_ROWS, _MOST_OF_A_ROW, _LEAST_VALUES = 256, 4096, 32
# The commonest slip, 0 to 1 against -1 to 1, changes the spread by a factor of 2.
_OTHER_SCALE = 1.75
# Training's own batches must agree within this factor, and their means within this share of the spread.
_STEADY, _STEADY_MEAN = 1.5, 0.75
# A figure is that of pure noise within this many standard errors.
_ERRORS = 4
# A normal distribution has this share of its values within one standard deviation, and a uniform one has the second.
_NORMAL_CORE, _UNIFORM_CORE = 0.6827, 0.5774


class Scale(NamedTuple):
    """Statistics of one input tensor."""

    step: int
    shape: tuple[int, ...]
    mean: float
    std: float
    row_stds: tuple[float, float, float]
    """The least, the median and the most that one example's values spread."""
    is_made_up: bool
    """It is a constant, or what `randn` or `rand` gives, as for an export, a summary or a sampler's start."""


def scale_of(tensor: Tensor, step: int) -> Scale | None:
    is_data = tensor.is_floating_point() and not tensor.requires_grad and tensor.dim() > 1
    if not (is_data and is_plain(tensor) and tensor.numel() >= _LEAST_VALUES):
        return None
    rows = tensor[:: len(tensor) // _MOST_ROWS + 1].flatten(1)
    rows = rows[:, :: rows.shape[1] // _MOST_OF_A_ROW | 1].cpu().double()
    mean, std, stds = float(rows.mean()), float(rows.std()), rows.std(1, correction=0)
    if not math.isfinite(std):
        return None
    core, error = float(((rows - mean).abs() < std).double().mean()), _ERRORS / math.sqrt(rows.numel())
    is_noise = any(
        abs(mean - centre) < error * spread and abs(std - spread) < error * spread and abs(core - share) < error / 2
        for centre, spread, share in ((0, 1, _NORMAL_CORE), (0.5, 12**-0.5, _UNIFORM_CORE))
    )
    row_stds = float(stds.min()), float(stds.median()), float(stds.max())
    return Scale(step, tuple(tensor.shape), mean, std, row_stds, is_noise or not std)


def check(training: Sequence[Scale], evaluation: Scale | None) -> Result:
    """Both are of one argument of one module."""
    if evaluation is None:
        return not_checked("no evaluation has run yet")
    if len(training) < 2 or not all(scale.std for scale in training):
        return not_checked("the training batches are too few to compare it with")
    means, stds = sorted(scale.mean for scale in training), sorted(scale.std for scale in training)
    mean, std = means[len(means) // 2], stds[len(stds) // 2]
    figures = (
        f"a mean of {evaluation.mean:.3g} and a standard deviation of {evaluation.std:.3g}, against {mean:.3g} and "
        f"{std:.3g} in training"
    )
    if 1 / _OTHER_SCALE < evaluation.std / std < _OTHER_SCALE:
        is_shifted = not means[0] - std < evaluation.mean < means[-1] + std
        return not_decided(f"they have {figures}, which may be drift") if is_shifted else passed()
    if evaluation.is_made_up:
        return not_decided("the only evaluation was on pure noise or a constant")
    is_steady = stds[-1] <= _STEADY * stds[0] and means[-1] - means[0] <= _STEADY_MEAN * std
    # A batch of one class, or of one noise level, is unlike the whole, but its examples are like some in training.
    least, most = min(scale.row_stds[0] for scale in training), max(scale.row_stds[2] for scale in training)
    is_far = not stds[0] / 10 < evaluation.std < 10 * stds[-1]
    if not (is_far or is_steady) or (least <= evaluation.row_stds[1] <= most and not is_far):
        return not_decided(f"they have {figures}, but training's own inputs vary as widely")
    return found(
        "input",
        f"In the first evaluation the model's input has {figures}. So it is evaluated on data unlike any that it has "
        "learnt from. Give both the same normalisation.",
    )
