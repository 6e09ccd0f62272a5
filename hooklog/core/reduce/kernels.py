"""The C kernels, which measure a plain float32 tensor on the CPU in one read.

They are built at install where there is a compiler. Without them PyTorch's operations give the same figures, more
slowly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hooklog.core import internals
from hooklog.stats.summary import Array


def no_reader(most: int, places_of: Callable[[int], Array], tensor: Tensor, /) -> Any:
    return None


try:
    from hooklog.core import _kernels
except ImportError:
    ARE_BUILT = False
else:
    ARE_BUILT = True
    _kernels.set_up(Tensor, nn.Parameter, torch.float32, torch.strided, internals.address_of_parallel_for())

reader = _kernels.reader if ARE_BUILT else no_reader
