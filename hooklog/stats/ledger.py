"""The ledger that collects a step's readings, and the channels under which it keeps them."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, NamedTuple

from hooklog.stats.accumulators import Accumulator, Figure
from hooklog.stats.readings import is_on_host

_BOOKKEEPING_BYTES = 300


@dataclass(frozen=True, eq=False)
class Channel(Generic[Figure]):
    """One thing that a probe takes from each tensor."""

    name: str
    accumulator: Accumulator[Figure]
    is_gradient: bool = False
    """The reading is divided by the loss scale, and dropped from a step that overflowed."""
    of_parameters: bool = False
    """Data-parallel ranks hold copies of one tensor, where otherwise each has a part of the batch."""

    def __post_init__(self) -> None:
        _by_name[self.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


_by_name: dict[str, Channel[Any]] = {}


def _named(name: str) -> Channel[Any]:
    return _by_name[name]


class Placement(NamedTuple):
    """One of the `shards` pieces of a tensor that the ranks of `group` hold between them."""

    group: int
    shard: int
    shards: int


class Ledger:
    """Readings by channel and name. One name may hold many, which pool."""

    __slots__ = ("entries", "placements", "repeats")

    def __init__(self) -> None:
        self.entries: dict[Channel[Any], dict[str, list[Any]]] = defaultdict(dict)
        self.placements: dict[tuple[Channel[Any], str], Placement] = {}
        self.repeats = 0
        """Readings that joined another under one name since the last fold."""

    def add(self, channel: Channel[Any], name: str, readings: list[Any], placement: Placement | None = None) -> None:
        held = self.entries[channel].setdefault(name, readings)
        if held is not readings:
            held.extend(readings)
            self.repeats += len(readings)
        if placement is not None:
            self.placements[channel, name] = placement

    def add_all(self, channel: Channel[Any], named: dict[str, list[Any]]) -> None:
        """The ledger may keep `named` itself."""
        if named and channel not in self.entries:
            self.entries[channel] = named
            return
        for name, readings in named.items():
            self.add(channel, name, readings)

    def absorb(self, other: "Ledger") -> None:
        for channel, named in other.entries.items():
            self.add_all(channel, named)
        self.placements.update(other.placements)
        self.repeats += other.repeats

    def fold(self, most: int | None) -> None:
        """Pool the readings that are on the host, so that memory stays flat however often a layer runs."""
        self.repeats = 0
        for channel, named in self.entries.items():
            for readings in named.values():
                ready = [reading for reading in readings if is_on_host(reading)]
                if len(ready) > 1:
                    waiting = [reading for reading in readings if not is_on_host(reading)]
                    readings[:] = [channel.accumulator.pool(channel.accumulator.figures(ready), most), *waiting]

    def size_in_bytes(self) -> int:
        """Units from a device are not counted: they are small, or share the array of another reading."""
        held = [*chain.from_iterable(chain.from_iterable(map(dict.values, self.entries.values())))]
        sizes = [len(it) if type(it) is bytes else getattr(it, "nbytes", 0) for it in held if type(it) is not float]
        return _BOOKKEEPING_BYTES * len(held) + sum(sizes)
