"""Counts over a loss's class targets, and how they line up with the tokens that the model embedded."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hooklog.stats.summary import Array

# Targets are held against the tokens from their own place to this many places on, as far as extra heads predict.
_FURTHEST = 4
# A vocabulary is often padded in the embedding or in the head, but not to twice its size.
_SAME_VOCABULARY = 2


class Agreement(NamedTuple):
    """Of the targets that could be held against a token, how many were that token."""

    same: int = 0
    compared: int = 0

    @property
    def share(self) -> float:
        return self.same / self.compared if self.compared else 0.0


class Sequences(NamedTuple):
    """Counts over targets that stand one to each embedded token."""

    shape: tuple[int, ...]
    """The shape of the embedded tokens."""
    ahead: tuple[Agreement, ...]
    """Agreement with the token in the target's own place, one place on, and so on."""
    padding: int
    """Targets in runs of the commonest one that fill rows up to one length."""
    ends_taught: int
    """Targets that are an end-of-text token."""
    ends_ignored: int
    """Rows whose targets stop just short of such a token."""


class ClassTargets(NamedTuple):
    """Counts over one call's targets. They hold none of the data."""

    size: int
    ignored: int
    classes: int
    commonest: int | None
    commonest_count: int
    sequences: Sequences | None

    @property
    def counted(self) -> int:
        return self.size - self.ignored


def may_line_up(targets: int, classes: int, shape: tuple[int, ...], vocabulary: int) -> bool:
    """Whether so many targets may be tokens, one for each that an embedding was given or for all but the last."""
    first, second = shape
    is_one_vocabulary = max(vocabulary, classes) <= _SAME_VOCABULARY * min(vocabulary, classes)
    return is_one_vocabulary and first * second - targets in (0, first, second)


def count(
    targets: Array, classes: int, ignore_index: int, embedded: Sequence[Array], ends: Sequence[int]
) -> ClassTargets:
    """`ends` are the model's end-of-text tokens, where it names any."""
    values, counts = np.unique(targets[targets != ignore_index], return_counts=True)
    if not values.size:
        return ClassTargets(targets.size, targets.size, classes, None, 0, None)
    commonest = int(values[counts.argmax()])
    layouts = [layout for ids in embedded for layout in _as_rows(targets, ids)]
    sequences = None
    if layouts:
        agreements = [
            [_agreement(*layout, ahead, ignore_index) for ahead in range(_FURTHEST + 1)] for layout in layouts
        ]
        rows, ids = layouts[max(range(len(layouts)), key=lambda at: agreements[at][1].same)]
        sequences = Sequences(
            ids.shape,
            tuple(max(alike, key=lambda agreement: agreement.same) for alike in zip(*agreements)),
            max(_padding(own, commonest) for own, _ in layouts),
            int(counts[np.isin(values, ends)].sum()),
            _ends_ignored(rows, ids, ignore_index, ends) if ends else 0,
        )
    return ClassTargets(
        targets.size, targets.size - int(counts.sum()), classes, commonest, int(counts.max()), sequences
    )


def _as_rows(targets: Array, ids: Array) -> Iterator[tuple[Array, Array]]:
    """Each way to read both as a row for each sequence, with the batch first or second. Targets may lack the last."""
    first, second = ids.shape
    for lacking in (0, 1):
        if targets.size == first * (second - lacking):
            yield targets.reshape(first, -1), ids
        if targets.size == (first - lacking) * second:
            yield targets.reshape(-1, second).T, ids.T


def _agreement(rows: Array, ids: Array, ahead: int, ignore_index: int) -> Agreement:
    tokens = ids[:, ahead : ahead + rows.shape[1]]
    own = rows[:, : tokens.shape[1]]
    is_counted = own != ignore_index
    return Agreement(int(np.count_nonzero((own == tokens) & is_counted)), int(np.count_nonzero(is_counted)))


def _padding(rows: Array, token: int) -> int:
    """Runs of one length in every row are part of the task, as the blanks of a memory test are."""
    is_token = rows == token
    runs = (np.logical_and.accumulate(side, axis=1).sum(1) for side in (is_token, is_token[:, ::-1]))
    return max((int(lengths.sum()) for lengths in runs if _are_padding(lengths, rows.shape[1])), default=0)


def _are_padding(lengths: Array, width: int) -> bool:
    """A row that is all one token is no padded sequence."""
    return bool(lengths.min() < lengths.max() < width)


def _ends_ignored(rows: Array, ids: Array, ignore_index: int, ends: Sequence[int]) -> int:
    is_counted = rows != ignore_index
    last = rows.shape[1] - 1 - is_counted[:, ::-1].argmax(1)
    # The last target is the token one place on, so the first token that is no target is two places on.
    ended = np.flatnonzero(is_counted.any(1) & (last + 2 < ids.shape[1]))
    return int(np.isin(ids[ended, last[ended] + 2], ends).sum())
