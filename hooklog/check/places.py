"""Where a batch's examples and positions may lie in a tensor, going by its shape alone."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def up_to(count: int) -> Tensor:
    """On the host, whatever the script has made the default device."""
    return torch.arange(count, device="cpu")


def of_examples(shape: Sequence[int], count: int) -> Iterator[Tensor]:
    """Each way to read the shape, as a tensor that broadcasts to it and holds every element's example."""
    numbers = up_to(count)
    for axis, size in enumerate(shape):
        if size == count:
            yield _along(numbers, shape, axis)
    if shape and shape[0] > count and shape[0] % count == 0:
        yield _along(numbers.repeat_interleave(shape[0] // count), shape, 0)
        yield _along(numbers.repeat(shape[0] // count), shape, 0)


def of_positions(shape: Sequence[int], count: int, length: int) -> Iterator[Tensor]:
    """The same for sequences, with `example * length + position`. The tensor may lack each sequence's last."""
    for kept in (length, length - 1) if length > 2 else (length,):
        numbers = up_to(count * length).view(count, length)[:, :kept]
        for axis in (axis for axis, size in enumerate(shape) if size == kept):
            # The examples lie on another axis, perhaps each with several heads.
            others = [size if other != axis else -1 for other, size in enumerate(shape)]
            for examples in of_examples(others, count) if count > 1 else [up_to(1)[0]]:
                yield examples * length + _along(up_to(kept), shape, axis)
        if shape and shape[0] == count * kept and count > 1:
            yield _along(numbers.flatten(), shape, 0)
            yield _along(numbers.T.flatten(), shape, 0)


def _along(values: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    return values.view([-1 if other == axis else 1 for other in range(len(shape))])


def covering(shape: Sequence[int], chosen: Tensor) -> list[Tensor]:
    """`chosen` has a flag for each example, or for each position of each. It comes back once for each reading."""
    readings = of_examples(shape, len(chosen)) if chosen.dim() == 1 else of_positions(shape, *chosen.shape)
    return [chosen.flatten()[numbers] for numbers in readings]


def fills_the_ends(flags: Tensor) -> bool:
    """As padding does. Runs of one length in every row may be places for the model to fill in."""
    runs, steps = flags.sum(1), flags.int().diff(dim=1)
    return bool(runs.min() < runs.max() < flags.shape[1] and ((steps >= 0).all() or (steps <= 0).all()))
