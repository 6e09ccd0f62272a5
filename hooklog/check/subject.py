"""What an unchanged replay shows: the input that can be varied, the output that the loss grades, and their layout."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hooklog.check import places
from hooklog.check.arguments import is_plain
from hooklog.check.first_call import Grades
from hooklog.check.operations import CONVOLUTION
from hooklog.check.replay import Crossing, Pass, Replay
from hooklog.check.results import CannotRunError

# Targets are the next tokens if this share of at least so many are. A few differ at the joins of packed texts.
_NEARLY_ALL, _LEAST_TARGETS = 0.9, 6
_MOST_MASKS = 8


class Source(NamedTuple):
    """An input that can be varied: an argument by its name, or an embedding's vectors by the number of its call."""

    key: str | int
    shape: tuple[int, ...]
    values: Tensor
    """The argument, or the embedding's ids."""

    def options(self, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """For `Replay.run`."""
        kind = "arguments" if isinstance(self.key, str) else "lookups"
        return {kind: lambda key, tensor: change(tensor) if key == self.key else tensor}


class Graded(NamedTuple):
    """A tensor that the loss is computed from."""

    take: Callable[[Pass], Tensor]
    grades: Grades | None


class NextTokens(NamedTuple):
    """An embedding's tokens, each of which is the target at the place before it."""

    source: Source
    batch_axis: int
    graded: Graded
    numbers: Tensor
    """Where each position lies in the graded tensor, as `places.of_positions` gives it."""
    predicts: Tensor
    """For each example and position, whether the loss holds it to the next token."""


class Subject:
    """The kept call as the experiments see it."""

    def __init__(self, replay: Replay) -> None:
        self.replay, self.arguments = replay, replay.call.arguments.tensors()
        self.masks: list[Tensor] = []
        """The tensors that any layer was given and that may mark padding."""
        self._note_masks(list(filter(is_plain, self.arguments.values())))
        self.base = replay.run(on_crossing=self._see)

    def _see(self, crossing: Crossing) -> None:
        if crossing.outputs is None:
            self._note_masks(crossing.inputs)

    def _note_masks(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            is_flat = tensor.dim() == 1 or sum(size > 1 for size in tensor.shape) == 2
            if is_flat and len(self.masks) < _MOST_MASKS and _may_mark_padding(tensor):
                mask = tensor.squeeze().cpu().clone()
                if not any(known.shape == mask.shape and bool((known == mask).all()) for known in self.masks):
                    self.masks.append(mask)

    @cached_property
    def sources(self) -> list[Source]:
        """The first float argument that has features, and the embeddings of what differs between examples."""
        floats = [
            Source(name, tuple(tensor.shape), tensor)
            for name, tensor in self.arguments.items()
            if is_plain(tensor) and tensor.is_floating_point() and tensor.dim() > 1
        ]
        embedded = [
            Source(number, (*ids.shape, table.shape[-1]), ids)
            for number, (_, ids, table) in enumerate(self.base.lookups)
            if ids.dim() and not _holds_positions(ids)
        ]
        return floats[:1] + embedded

    @property
    def source(self) -> Source:
        if self.next_tokens is not None:
            return self.next_tokens.source
        if not self.sources:
            raise CannotRunError("the model is given no float tensor or tokens that can be varied")
        return max(self.sources[:2], key=lambda source: torch.Size(source.shape).numel())

    @cached_property
    def _all_graded(self) -> list[Graded]:
        graded = []
        for (name, shape), grades in self.replay.call.grades.items():
            alike = [key for key, tensor in self.base.outputs.items() if tuple(tensor.shape) == shape]
            for key in [name] if name in alike else alike[:1]:
                graded += [Graded(_output(key), one) for one in grades]
        for number, call in enumerate(self.base.losses):
            grades_of_loss = None
            if (axis := call.class_axis) is not None:
                targets = call.target.cpu().unsqueeze(axis)
                grades_of_loss = Grades(axis, targets != call.ignore_index, (targets,), not call.is_reduced)
            graded.append(Graded(_input_of_loss(number), grades_of_loss))
        for name, tensor in self.base.outputs.items():
            graded += [Graded(_output(name), None)] if tensor.dim() and tensor.is_floating_point() else []
        return graded + ([] if self.base.last_output is None else [Graded(_last_output, None)])

    @property
    def graded(self) -> Graded:
        if not self._all_graded:
            raise CannotRunError("the model returns no tensor that hooklog can read")
        graded = self._all_graded[0] if self.next_tokens is None else self.next_tokens.graded
        if graded.take(self.base).isnan().any():
            raise CannotRunError("the model's output holds NaN")
        return graded

    @cached_property
    def next_tokens(self) -> NextTokens | None:
        embedded = [source for source in self.sources if isinstance(source.key, int) and source.values.dim() == 2]
        readings = (
            reading
            for graded in self._all_graded
            for source in embedded
            for axis in (0, 1)
            for reading in _as_next_tokens(source, axis, graded)
        )
        if (first := next(readings, None)) is None:
            return None
        # An autoencoder first embeds the text for its encoder, with the last token too or in the same table.
        alike = [one for one in readings if one.graded is first.graded]
        table = self.base.lookups[int(first.source.key)].table
        later = (
            one
            for one in alike
            if one.predicts.numel() < first.predicts.numel() or self.base.lookups[int(one.source.key)].table is table
        )
        return next((one for one in later if one.source.key != first.source.key), first)

    @cached_property
    def batch_axis(self) -> int | None:
        """Of the source. None where the examples may lie along either of its first two axes."""
        if self.next_tokens is not None:
            return self.next_tokens.batch_axis
        shape, graded = self.source.shape, self.graded.take(self.base).shape
        is_convolved = any(one.kind == CONVOLUTION and one.shape == shape for one in self.base.operations)
        is_image = len(shape) == 4 and shape[1] in (1, 3)
        if len(shape) == 2 or is_convolved or is_image or "input_ids" in self.arguments:
            return 0
        if len(padded := _padded_axes(self.source.values)) == 1:
            return padded[0]
        # One output for each example has lost the other axis. With a size of 1, that may be the batch's.
        kept = [axis for axis in (0, 1) if shape[axis] in graded[: max(1, len(graded) - 1)]]
        return kept[0] if len(kept) == 1 and min(shape[:2]) > 1 else None


def _output(name: str) -> Callable[[Pass], Tensor]:
    return lambda made: made.outputs[name]


def _input_of_loss(number: int) -> Callable[[Pass], Tensor]:
    return lambda made: made.losses[number].input


def _last_output(made: Pass) -> Tensor:
    assert made.last_output is not None
    return made.last_output


def _may_mark_padding(tensor: Tensor) -> bool:
    """By its two values, or as a list of lengths."""
    if tensor.dim() == 1:
        return not tensor.is_floating_point() and tensor.dtype is not torch.bool
    values = tensor.float()
    return bool(((values == values.min()) ^ (values == values.max())).all())


def _padded_axes(ids: Tensor) -> list[int]:
    """Those along which lie sequences that the commonest token fills up to one length."""
    if ids.dim() != 2 or ids.is_floating_point():
        return []
    is_commonest = ids.cpu() == ids.cpu().flatten().mode().values
    # A token that is rare may stand at the ends by chance.
    is_common = is_commonest.sum() >= _LEAST_TARGETS
    return [axis for axis in (0, 1) if is_common and places.fills_the_ends(is_commonest.movedim(axis, 0))]


def _holds_positions(ids: Tensor) -> bool:
    """Positions and token types say nothing of an example. Both are the same all along some axis."""
    is_counting = ids.dim() == 1 and bool((ids.diff() == 1).all())
    same_along = [axis for axis in range(ids.dim()) if bool((ids == ids.narrow(axis, 0, 1)).all())]
    if is_counting or any(ids.shape[axis] > 1 for axis in same_along) or ids.numel() == 1:
        return True
    return bool(same_along) and bool((ids.flatten().diff() == 1).all())


def _as_next_tokens(source: Source, batch_axis: int, graded: Graded) -> Iterator[NextTokens]:
    if graded.grades is None:
        return
    ids, grades = source.values.cpu().movedim(batch_axis, 0).long(), graded.grades
    following = torch.cat([ids[:, 1:], torch.full_like(ids[:, :1], -1)], 1).flatten()
    # Where a token is followed by itself, a target that is not shifted would agree too.
    is_telling = (following != ids.flatten()) & (following != -1)
    for numbers in places.of_positions(grades.counted.shape, *ids.shape):
        if numbers.numel() != grades.counted.numel():
            continue
        agrees = grades.counted & torch.stack([targets == following[numbers] for targets in grades.targets]).any(0)
        compared = int((grades.counted & is_telling[numbers]).sum())
        if compared >= _LEAST_TARGETS and (agrees & is_telling[numbers]).sum() >= _NEARLY_ALL * compared:
            predicts = ids.new_zeros(ids.numel(), dtype=torch.bool)
            predicts[numbers[agrees]] = True
            yield NextTokens(source, batch_axis, graded, numbers, predicts.view(ids.shape))
