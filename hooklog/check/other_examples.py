"""Does one example's output depend on the others in its batch?

Many models mix rows on purpose. So a dependence is a finding only with evidence that it is a mistake.
"""

import math
from typing import NamedTuple

from torch import Tensor, nn

from hooklog.check import places
from hooklog.check.dependence import Culprit, Dependence, Leak
from hooklog.check.operations import BATCH_NORM, RESHAPE, SOFTMAX, TABLE, Operation
from hooklog.check.results import PASSED, CannotRunError, Result, found, not_decided
from hooklog.check.subject import Subject

_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)
# Reversing the batch must change an example's output by this share of what varying the others did.
_ORDER_MATTERS = 0.1


class Outcome(NamedTuple):
    """The result, and whether the rows mix, which would look like any other leak too."""

    result: Result
    mixes: bool = False


def check(subject: Subject, are_samples: bool) -> Outcome:
    """`are_samples` says that each step has brought as many new rows, unlike a fixed graph or a single sequence."""
    axis = subject.batch_axis
    experiment, leak = _vary_the_others(subject, axis or 0)
    if not isinstance(leak, Leak):
        return Outcome(leak)
    if axis is None and (doubt := _of_an_unknown_layout(subject)):
        return Outcome(not_decided(doubt), mixes=True)
    axis = axis or 0
    count = subject.source.shape[axis]
    culprit = experiment.first_layer(places.up_to(count) == count // 2)
    return Outcome(_Mixing(subject, axis, leak, culprit).judge(are_samples), mixes=True)


def _vary_the_others(subject: Subject, axis: int) -> tuple[Dependence, Leak | Result]:
    source, graded = subject.source, subject.graded.take(subject.base)
    if (count := source.shape[axis]) < 2:
        raise CannotRunError("the batch has one example")
    if source.values.dim() > axis and bool((source.values == source.values.narrow(axis, 0, 1)).all()):
        raise CannotRunError("the batch's examples are all the same")
    chosen = places.up_to(count) == count // 2
    if (tokens := subject.next_tokens) is not None:
        readings = [chosen[tokens.numbers // tokens.predicts.shape[1]]]
    elif count in graded.shape[: max(1, graded.dim() - 1)] or len(graded) == math.prod(source.shape[:-1]):
        readings = places.covering(graded.shape, chosen)
    else:
        raise CannotRunError("the output has no row for each example")
    others = (~chosen).view([-1 if other == axis else 1 for other in range(len(source.shape))])
    experiment = Dependence(subject, source, others, lambda values: values.roll(1, axis))
    return experiment, experiment.test(readings)


def _of_an_unknown_layout(subject: Subject) -> str:
    try:
        other = _vary_the_others(subject, 1)[1]
    except CannotRunError:
        return "the input's first axis mixes, which is right if it is one sequence"
    if isinstance(other, Result) and other.status == PASSED:
        return "the input's first axis mixes and its second does not, which is right if the sequence comes first"
    # There is one output for each example and both axes are as long, so whichever is the batch does mix.
    shape, graded = subject.source.shape, subject.graded.take(subject.base)
    if isinstance(other, Leak) and shape[0] == shape[1] and graded.dim() <= 2 and len(graded) == shape[0]:
        return ""
    return "both of the input's first axes mix, which is right only if it is one example"


class _Mixing:
    """Tells a mistake from a design, where the examples are known to mix."""

    def __init__(self, subject: Subject, axis: int, leak: Leak, culprit: Culprit) -> None:
        self._subject, self._axis, self._leak, self._culprit = subject, axis, leak, culprit
        self._count, self._has_positions = subject.source.shape[axis], len(subject.source.shape) > 2
        is_whole = culprit.module is subject.replay.module
        self._operations = [
            one for one in subject.base.operations if is_whole or f"{one.layer}.".startswith(f"{culprit.layer}.")
        ]
        self._reached = leak.gradient.movedim(axis, 0).flatten(1).any(1)

    def judge(self, are_samples: bool) -> Result:
        layer = self._culprit.layer
        if any(one.kind == BATCH_NORM and one.layer == layer for one in self._operations):
            return not_decided(f"{layer} is a batch norm that has no running statistics")
        if self._reached.sum() < 2:
            return not_decided("the model returns the examples in another order")
        advice = self._known_mistake()
        if advice is None and self._subject.next_tokens is None and (design := self._design(are_samples)):
            return not_decided(f"{layer} mixes the rows {design}")
        advice = advice or "Look there for a view() in place of a transpose(), or a mean or softmax over dim 0."
        message = (
            f"In eval mode, changing the other examples of the batch changes one example's output, first in {layer}."
        )
        return found(layer, f"{message} {advice}")

    def _known_mistake(self) -> str | None:
        if moved := self._moves_the_batch():
            return f"A tensor of {moved[0]} is reshaped to {moved[1]}. Move the batch's axis with transpose() first."
        for one in self._operations:
            if one.kind == SOFTMAX and self._is_over_the_batch(one):
                return f"A softmax over dim {one.detail} of {one.shape} runs across the examples. Give it another dim."
        module, shape = self._culprit.module, self._culprit.input_shape
        if isinstance(module, _SEQUENCE_LAYERS) and self._has_positions and len(shape) == 3:
            length, batch = shape[1::-1] if module.batch_first else shape[:2]
            # With a batch of one, the rows may be meant as one sequence.
            if length == self._count and batch > 1:
                return (
                    f"With batch_first={module.batch_first} it reads the {length} examples in {shape} as one sequence. "
                    f"Set batch_first={not module.batch_first}, or transpose its input."
                )
        return None

    def _moves_the_batch(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """A reshape keeps the examples whole only if as many elements stand ahead of their axis as before."""
        merged: dict[int, tuple[int, ...]] = {}
        for _, _, old, new in (one for one in self._operations if one.kind == RESHAPE):
            start = old if self._count in old else merged.get(math.prod(new))
            if self._count in old and self._count not in new:
                merged[math.prod(old)] = old
            elif self._count in new and start and self._sizes_ahead(start).isdisjoint(self._sizes_ahead(new)):
                return start, new
        return None

    def _sizes_ahead(self, shape: tuple[int, ...]) -> set[int]:
        return {math.prod(shape[:axis]) for axis, size in enumerate(shape) if size == self._count}

    def _is_over_the_batch(self, softmax: Operation) -> bool:
        """One weight for each row is a ranking or a pooling over a set."""
        if softmax.detail != self._axis or softmax.shape[self._axis] != self._count:
            return False
        is_output = softmax.shape == self._leak.change.shape
        return math.prod(softmax.shape) > self._count and (self._has_positions or is_output)

    def _design(self, are_samples: bool) -> str | None:
        reached = self._reached.nonzero().flatten()
        if any(one.kind == TABLE and one.detail == self._count for one in self._operations):
            return "through a matrix or indices, as a graph network does"
        if not (are_samples and self._has_positions) or isinstance(self._culprit.module, _SEQUENCE_LAYERS):
            return "of what may be one graph, set or sequence"
        if self._reached[self._count // 2] and reached[-1] - reached[0] + 1 == len(reached) < self._count:
            return "with their neighbours, as in one sequence"
        return None if self._order_matters() else "in no order, as a statistic of the batch or a contrastive loss does"

    def _order_matters(self) -> bool:
        """What mixes a batch on purpose treats its examples alike, or groups of them that a reversal keeps whole."""
        subject, axis, count = self._subject, self._axis, self._count
        tensors = [tensor for tensor in subject.arguments.values() if tensor.numel() > 1]
        if subject.base.is_random or any(tensor.shape[min(axis, tensor.dim() - 1)] != count for tensor in tensors):
            return False

        def reverse(_: str, tensor: Tensor) -> Tensor:
            return tensor.flip(min(axis, tensor.dim() - 1)) if tensor.numel() > 1 else tensor

        before, after = subject.graded.take(subject.base), subject.graded.take(subject.replay.run(reverse))
        chosen = places.up_to(count) == count // 2
        for flags, reversed_flags in zip(*(places.covering(before.shape, one) for one in (chosen, chosen.flip(0)))):
            # A table of each example against all others is reversed along both axes.
            old, new = (
                tensor.cpu().masked_select(where).float().nan_to_num(0, 0, 0).sort().values
                for tensor, where in ((before, flags), (after, reversed_flags))
            )
            least = max(_ORDER_MATTERS * self._leak.change.norm().item(), 8 * subject.base.rounding * old.norm().item())
            if (new - old).norm() <= least:
                return False
        return True
