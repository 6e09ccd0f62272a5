"""Where in a tensor a histogram's values are drawn.

One place is chosen at random in each of `count` equal strata: a fixed stride would alias with the channel
count. The randomness is a hash, made on the tensor's device, so no generator is touched and nothing is copied.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

_CACHE_BYTES = 2**23


class Draws:
    def __init__(self) -> None:
        self._cache: dict[Hashable, Tensor] = {}

    def places(self, flat: Tensor, count: int, salt: int, stream: Hashable) -> Tensor:
        """`salt` keeps the chunks of one tensor from all being drawn at the same places."""
        size = flat.numel()
        key = (size, count, salt, flat.device, stream)
        places = self._cache.get(key)
        if places is None:
            if len(self._cache) * count * 8 > _CACHE_BYTES or len(self._cache) > 1024:
                self._cache.clear()
            strata = torch.arange(count, device=flat.device)
            places = self._cache[key] = (strata * size + _hash(strata + (salt * count + 1)) % size) // count
        return places


def _hash(numbers: Tensor) -> Tensor:
    """Rounds of multiply and fold, in 31 bits so that int64 never overflows."""
    for multiplier in (0x5BD1E995, 0x2C1B3C6D, 0x297A2D39):
        numbers = (numbers * multiplier) & 0x7FFFFFFF
        numbers = numbers ^ (numbers >> 15)
    return numbers
