"""Does an output depend on positions that a mask or a list of lengths marks as padding?"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hooklog.check import places
from hooklog.check.dependence import Culprit, Dependence, Leak, shuffled
from hooklog.check.operations import ATTENTION, CONVOLUTION, GROUP_NORM, SOFTMAX
from hooklog.check.results import CannotRunError, Result, found, not_checked, not_decided
from hooklog.check.subject import Source, Subject


class _Padded(NamedTuple):
    """An input of the model, with the positions that a mask or lengths mark as padding."""

    source: Source
    batch_axis: int
    is_padding: Tensor
    """For each example and position."""


def check(subject: Subject, entangled: Result | None) -> Result:
    """`entangled` is the result where another dependence would show here too."""
    if (padded := next(_padded_sources(subject), None)) is None:
        return not_checked("the first batch has no padding that a mask or lengths mark")
    if entangled is not None:
        return entangled
    source, axis, is_padding = padded
    experiment = Dependence(subject, source, is_padding.movedim(0, axis)[..., None], shuffled)
    leak = experiment.test(_real_outputs(subject, padded))
    if not isinstance(leak, Leak):
        return leak
    is_row = places.up_to(len(is_padding)) == (leak.gradient.norm(dim=-1).movedim(axis, 0) * is_padding).sum(1).argmax()
    culprit = experiment.first_layer(~is_padding & is_row[:, None])
    kinds = {one.kind for one in subject.base.operations if one.layer == culprit.layer}
    if kinds & {CONVOLUTION, GROUP_NORM}:
        return not_decided(f"padding reaches {culprit.layer}, and a convolution or normalisation takes no mask")
    if _is_zero(subject, padded) and not _weighs_positions(culprit, kinds):
        return not_decided(f"padding reaches {culprit.layer}, but its vectors are zero, and may add nothing")
    return found(
        culprit.layer,
        f"{int(is_padding.sum()):,} positions of the batch are masked as padding, and changing them changes the other "
        f"outputs, first in {culprit.layer}. So an example's result depends on how far it is padded. See that the mask "
        "reaches that layer, that it is not inverted, and that any pooling leaves the padding out.",
    )


def _padded_sources(subject: Subject) -> Iterator[_Padded]:
    """Libraries differ on whether True means padding. It is whichever fills the rows' ends with one value."""
    for source in (source for source in subject.sources if len(source.shape) == 3):
        for axis in (0, 1):
            values = source.values.cpu().movedim(axis, 0)
            for flags in (flags for mask in subject.masks for flags in _readings(mask, *values.shape[:2])):
                if places.fills_the_ends(flags) and _is_one_value(values[flags]) and not _is_one_value(values[~flags]):
                    yield _Padded(source, axis, flags)


def _readings(mask: Tensor, count: int, length: int) -> Iterator[Tensor]:
    if mask.shape == (count,) and 0 < mask.min() < mask.max() <= length:
        yield places.up_to(length) >= mask[:, None]
    for table in (mask, mask.T) if mask.dim() == 2 else ():
        if table.shape == (count, length):
            yield from (table == table.min(), table == table.max())


def _is_one_value(values: Tensor) -> bool:
    return bool((values == values[0]).all())


def _real_outputs(subject: Subject, padded: _Padded) -> list[Tensor]:
    graded, tokens, is_real = subject.graded, subject.next_tokens, ~padded.is_padding
    shape = graded.take(subject.base).shape
    counted = torch.tensor(True, device="cpu") if graded.grades is None else graded.grades.counted
    if tokens is not None:
        return [counted & is_real.flatten()[tokens.numbers] if tokens.source.key == padded.source.key else counted]
    if readings := places.covering(shape, is_real):
        return [counted & reading for reading in readings]
    if len(shape) <= 2 and shape[0] == len(is_real):
        return [counted]
    raise CannotRunError("the outputs of the padding cannot be told from the others")


def _is_zero(subject: Subject, padded: _Padded) -> bool:
    source = padded.source
    value = source.values.cpu().movedim(padded.batch_axis, 0)[padded.is_padding][0]
    return not (value if isinstance(source.key, str) else subject.base.lookups[source.key].table[int(value)]).any()


def _weighs_positions(culprit: Culprit, kinds: set[str]) -> bool:
    """There a vector of zeros still takes its share."""
    return bool(kinds & {ATTENTION, SOFTMAX}) or isinstance(culprit.module, nn.RNNBase)
