"""Is the first loss far worse than guessing?"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hooklog.check.losses import OVER_CLASSES, LossCall
from hooklog.check.results import Result, found, not_checked, not_decided, passed

_MOST_ROWS = 256
# Far worse is this many times the loss of guessing, and so much more. Usual initialisations stay well below.
_TIMES, _MORE = 2.0, 5.0
# Under a margin the target's loss is this many times another class's. An untrained model treats them alike.
_MARGIN = 1.5
# Probabilities add up to 1 within this.
_ROUNDING = 0.02


class Reading(NamedTuple):
    """One classification loss, as a mean over examples."""

    function: str
    loss: float
    classes: int
    is_by_design: bool
    """It has a margin, or its classes are the batch's other examples. Both come with a low temperature."""


def read(call: LossCall) -> Reading | None:
    """None for a loss in which guessing has no fixed value."""
    if call.function == "binary_cross_entropy_with_logits" and call.input.shape == call.target.shape:
        logits, shares = (
            _some_rows(tensor.detach().reshape(-1, 1), 64).float() for tensor in (call.input, call.target)
        )
        logits, shares = torch.cat([logits, torch.zeros_like(logits)], 1), torch.cat([shares, 1 - shares], 1)
    elif call.function in OVER_CLASSES and call.input.dim() > 1:
        logits, shares = _rows_of_classes(call)
    else:
        return None
    totals = logits.logsumexp(1, keepdim=True)
    is_sound = len(logits) and shares.min() >= 0 and (shares.sum(1) - 1).abs().max() <= _ROUNDING
    if not is_sound or logits.shape[1] < 2 or (call.function == "nll_loss" and totals.abs().max() > _ROUNDING):
        return None
    each = (totals - logits).nan_to_num()
    terms, classes = (each * shares).sum(1), logits.shape[1]
    has_margin = classes > 2 and bool(terms.median() > _MARGIN * each.median())
    is_in_batch = call.input.dim() == 2 and len(call.input) > 2 and bool((call.target.flatten().diff() == 1).all())
    return Reading(call.function, float(terms.mean()), classes, has_margin or is_in_batch)


def _rows_of_classes(call: LossCall) -> tuple[Tensor, Tensor]:
    logits = call.input.detach().movedim(1, -1)
    if call.class_axis is None:
        shares = call.target.detach().movedim(1, -1)
        return _some_rows(logits.flatten(0, -2)).float(), _some_rows(shares.flatten(0, -2)).float()
    where = tuple(_some_rows((call.target != call.ignore_index).nonzero()).T)
    classes = torch.arange(logits.shape[-1], device=logits.device)
    return logits[where].float(), (call.target[where][:, None] == classes).float()


def _some_rows(rows: Tensor, times: int = 1) -> Tensor:
    return rows[:: len(rows) // (times * _MOST_ROWS) + 1]


def check(reading: Reading | None, is_untrained: bool) -> Result:
    if reading is None:
        return not_checked("no cross entropy of torch's was seen, and only there has guessing a fixed loss")
    if not math.isfinite(reading.loss):
        return not_checked("the first loss is not finite")
    guessing = math.log(reading.classes)
    figures = f"{reading.loss:.3g}, where guessing among {reading.classes:,} classes gives {guessing:.3g}"
    if reading.loss <= _TIMES * guessing + _MORE:
        return passed(figures)
    if reading.is_by_design:
        return not_decided(f"it is {figures}, but the loss has a margin or a temperature")
    if not is_untrained:
        return not_decided(f"it is {figures}, but a pretrained model may be sure and wrong on a new task")
    return found(
        "loss",
        f"The first {reading.function} is {figures}. The weights are untrained, so the logits are far too large. Look "
        "at the last layer's initialisation, above all if it is tied to an embedding, and for a missing final norm.",
    )
