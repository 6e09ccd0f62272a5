"""Where in a tensor a histogram's values are drawn.

One place is chosen in each of `count` equal strata. A fixed offset within the stratum would alias with the channel
count, so the offsets are a shuffle of evenly spread ones: every channel then gets its share. The randomness is a
hash, made on the tensor's device, so no generator is touched and nothing is copied.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial

import torch
from torch import Tensor

from hooklog.stats.summary import Array

_CACHE_BYTES = 2**23
_CPU = torch.device("cpu")


class Draws:
    """Gives the indices at which a tensor is drawn, and caches them by size, device and stream."""

    def __init__(self) -> None:
        self._cache: dict[Hashable, Tensor] = {}
        self._bytes = 0

    def places(self, size: int, device: torch.device, count: int, salt: int, stream: Hashable) -> Tensor:
        """Rising indices to draw. `salt` keeps the chunks of one tensor from all being drawn at the same places."""
        key = (size, count, salt, device, stream)
        places = self._cache.get(key)
        if places is None:
            strata, ranks, noise = self.shuffle(device, count, salt, stream)
            offsets = (ranks * size + noise % size) // count
            places = self._keep(key, (strata * size + offsets) // count)
        return places

    def shuffle(self, device: torch.device, count: int, salt: int, stream: Hashable) -> Tensor:
        """What does not depend on the size: a row each of the strata, their offsets' ranks, and noise."""
        key = (count, salt, device, stream)
        shuffle = self._cache.get(key)
        if shuffle is None:
            strata = torch.arange(count, device=device)
            noise = _hash(strata + (salt * count + 1))
            shuffle = self._keep(key, torch.stack([strata, noise.argsort(), noise]))
        return shuffle

    def on_host(self, count: int, salt: int, size: int) -> Array:
        return self.places(size, _CPU, count, salt, None).numpy()

    def on_host_by_size(self, count: int) -> Callable[[int], Array]:
        """`on_host` for whole tensors, which runs no Python for a size that it has met."""
        return lru_cache(_CACHE_BYTES // (8 * count))(partial(self.on_host, count, 0))

    def _keep(self, key: Hashable, value: Tensor) -> Tensor:
        if self._bytes > _CACHE_BYTES:
            self._cache, self._bytes = {}, 0
        self._cache[key] = value
        self._bytes += max(value.nbytes, 1024)
        return value


def _hash(numbers: Tensor) -> Tensor:
    """Rounds of multiply and fold, in 31 bits so that int64 never overflows."""
    for multiplier in (0x5BD1E995, 0x2C1B3C6D, 0x297A2D39):
        numbers = (numbers * multiplier) & 0x7FFFFFFF
        numbers = numbers ^ (numbers >> 15)
    return numbers
