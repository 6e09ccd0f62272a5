from collections.abc import Callable

import torch

from hooklog.stats.readings import Reader
from hooklog.stats.summary import Array

def reader(most: int, places_of: Callable[[int], Array], tensor: torch.Tensor, /) -> Reader | None:
    """None unless the tensor is a plain, contiguous float32 one on the CPU, and not empty.

    One of over `most` values is drawn from at `places_of(size)`, which are int64 and in rising order.
    """

def set_up(
    tensor_type: type,
    parameter_type: type,
    float32: torch.dtype,
    strided: torch.layout,
    address_of_parallel_for: int,
    /,
) -> None:
    """The kernels include no header of PyTorch's or numpy's, so one build serves all their releases."""
