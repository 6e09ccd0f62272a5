"""What a hook leaves behind for a tensor, and the ledger that collects it over a step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from hooklog.stats import estimates, summary
from hooklog.stats.summary import Array, Summary


class Channel(Enum):
    """What was measured. A ledger holds one kind of reading under each."""

    # Values.
    OUTPUT = auto()
    INPUT = auto()
    MODEL_INPUT = auto()
    OUTPUT_GRAD = auto()
    PARAMETER_GRAD = auto()
    WEIGHT = auto()
    # Norms.
    OUTPUT_NORM = auto()
    MODEL_INPUT_NORM = auto()
    OUTPUT_GRAD_NORM = auto()
    INPUT_GRAD_NORM = auto()
    PARAMETER_GRAD_NORM = auto()
    WEIGHT_NORM = auto()
    UPDATE_NORM = auto()
    # Units.
    OUTPUT_UNITS = auto()
    GRAD_UNITS = auto()

    # Enum's own hash is Python code, and hooks look a channel up for every tensor.
    __hash__ = object.__hash__


NORMS = frozenset(channel for channel in Channel if channel.name.endswith("_NORM"))
UNITS = frozenset({Channel.OUTPUT_UNITS, Channel.GRAD_UNITS})
PARAMETER_CHANNELS = frozenset(
    {
        Channel.PARAMETER_GRAD,
        Channel.PARAMETER_GRAD_NORM,
        Channel.WEIGHT,
        Channel.WEIGHT_NORM,
        Channel.UPDATE_NORM,
    }
)
LAYER_GRADIENTS = frozenset({Channel.OUTPUT_GRAD, Channel.OUTPUT_GRAD_NORM, Channel.INPUT_GRAD_NORM})
GRADIENTS = LAYER_GRADIENTS | {Channel.PARAMETER_GRAD, Channel.PARAMETER_GRAD_NORM, Channel.GRAD_UNITS}


class PendingCopy:
    """Small tensors that are still on a device. `array` holds them, joined, once their copy has landed."""

    __slots__ = ("__weakref__", "array", "shape", "tensors")

    def __init__(self, tensors: Sequence[Any], shape: tuple[int, ...]) -> None:
        self.tensors = tensors
        self.shape = shape
        self.array: Array | None = None

    @property
    def nbytes(self) -> int:
        return 0 if self.array is None else self.array.nbytes


@dataclass(slots=True)
class Part:
    """A stretch of a flat `PendingCopy`. With a `dtype`, its ends count bytes."""

    whole: PendingCopy
    start: int
    stop: int
    dtype: type | None = None

    @property
    def nbytes(self) -> int:
        return 0 if self.whole.array is None else host(self).nbytes


Data = Array | PendingCopy | Part


def host(data: Data) -> Array:
    """16-bit floats cross as they are, and become float32 here."""
    if isinstance(data, Part):
        whole = host(data.whole)
        if data.dtype is None:
            return whole[data.start : data.stop]
        return whole.view(np.uint8)[data.start : data.stop].view(data.dtype)
    if not isinstance(data, PendingCopy):
        return data
    array = data.array
    if array is None:
        raise RuntimeError("its figures never left the device")
    if array.dtype == np.uint16:  # a bfloat16 is the upper half of a float32
        array = data.array = np.left_shift(array, 16, dtype=np.uint32).view(np.float32)
    elif array.dtype == np.float16:
        array = data.array = array.astype(np.float32)
    return array


class RowFigures(NamedTuple):
    """What PyTorch's operations tell of a tensor on a device, seen as rows of equal length."""

    extremes: PendingCopy
    """The least values of some parts that cover it, then their greatest. A NaN hides both of its part's."""
    moments: PendingCopy
    """Each row's mean, then each one's variance, then each one's count of non-finite values."""


@dataclass(slots=True)
class Values:
    """A draw from a tensor, and its figures from the device.

    The Triton kernel's are final: minimum, maximum, mean, deviation, non-finite count and whether it is poisoned.
    Without `figures` the draw is the whole tensor, and the background thread works them out.
    """

    size: int
    draw: Data
    figures: RowFigures | Part | None = None

    @property
    def nbytes(self) -> int:
        return self.draw.nbytes


@dataclass(slots=True)
class Units:
    """A unit is on where `high` rises above 0 or `low` falls below `floor`, along `axis`."""

    high: Data
    axis: int = -1
    low: Data | None = None
    floor: float = 0.0


@dataclass(slots=True)
class ScaledNorm:
    """Two factors, whose product the device's widest dtype may not hold."""

    factors: PendingCopy

    def product(self) -> float:
        return float(math.prod(host(self.factors).tolist()))


# A norm reading is the norm itself, or any vector that has that norm.
Norm = float | ScaledNorm | Data
# Units that were looked at on the spot are bytes: 1 for each that is on, else 0.
Reading = Values | Summary | Units | bytes | Norm


class Placement(NamedTuple):
    """One of the `shards` pieces of a tensor that the ranks of `group` hold between them."""

    group: int
    shard: int
    shards: int


class Ledger:
    """Readings by channel and name. One name may hold many, which pool."""

    __slots__ = ("entries", "placements", "repeats")

    def __init__(self) -> None:
        self.entries: dict[Channel, dict[str, list[Any]]] = defaultdict(dict)
        self.placements: dict[tuple[Channel, str], Placement] = {}
        self.repeats = 0
        """Readings that joined another under one name since the last fold."""

    def add(self, channel: Channel, name: str, readings: list[Any], placement: Placement | None = None) -> None:
        held = self.entries[channel].setdefault(name, readings)
        if held is not readings:
            held.extend(readings)
            self.repeats += len(readings)
        if placement is not None:
            self.placements[channel, name] = placement

    def add_all(self, channel: Channel, named: dict[str, list[Any]]) -> None:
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
                ready = [reading for reading in readings if _is_on_host(reading)]
                if len(ready) > 1:
                    waiting = [reading for reading in readings if not _is_on_host(reading)]
                    readings[:] = [_pooled(channel, ready, most), *waiting]

    def size_in_bytes(self) -> int:
        """Units are small, or share the array of another reading."""
        held = [*chain.from_iterable(chain.from_iterable(map(dict.values, self.entries.values())))]
        return _BOOKKEEPING_BYTES * len(held) + sum(map(getattr, held, repeat("nbytes"), repeat(0)))


_BOOKKEEPING_BYTES = 300


def _is_on_host(reading: Reading) -> bool:
    # A reading's draw is the last of it to be sent.
    if isinstance(reading, Values):
        reading = reading.draw
    elif isinstance(reading, Units):
        reading = reading.high
    elif isinstance(reading, ScaledNorm):
        reading = reading.factors
    if isinstance(reading, Part):
        reading = reading.whole
    return not isinstance(reading, PendingCopy) or reading.array is not None


def _pooled(channel: Channel, readings: list[Any], most: int | None) -> Reading:
    if channel in NORMS:
        return pool_norms(norms_of(readings))
    if channel in UNITS:
        return Units(pool_units(units_on(readings)))
    return summary.pool(summarize(readings), most)


def norms_of(readings: Sequence[Norm]) -> list[float]:
    plain = [item.product() if isinstance(item, ScaledNorm) else item for item in readings]
    found = iter(summary.norms([host(item) for item in plain if not isinstance(item, float)]))
    return [item if isinstance(item, float) else next(found) for item in plain]


def pool_norms(norms: Sequence[float]) -> float:
    # hypot lets inf win over NaN.
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def units_on(readings: Sequence[Units | bytes]) -> list[Array]:
    """For each reading, which of its units are on."""
    found = iter(_compare_units([reading for reading in readings if isinstance(reading, Units)]))
    return [next(found) if isinstance(reading, Units) else np.frombuffer(reading, bool) for reading in readings]


def _compare_units(readings: Sequence[Units]) -> list[Array]:
    highs = [host(units.high) for units in readings]
    found: list[Any] = [None] * len(readings)
    for positions in summary.batches(highs, [units.axis for units in readings]):
        shape, axis = highs[positions[0]].shape, readings[positions[0]].axis
        others = tuple(other + 1 for other in range(len(shape)) if other != axis % len(shape))
        on: Any = ~(np.array([highs[position] for position in positions]) <= 0).all(axis=others)
        for position, own, are_all_on in zip(positions, on, on.all(axis=1).tolist()):
            units = readings[position]
            if not are_all_on and units.low is not None:
                own |= ~(host(units.low)[None] >= units.floor).all(axis=others).reshape(-1)
            found[position] = own
    return found


def is_surely_all_on(units: Units | bytes) -> bool:
    """As far as a hook can tell with no sync and next to no work."""
    if isinstance(units, bytes):
        return 0 not in units
    return isinstance(units.high, np.ndarray) and units.high.ndim == 1 and bool(units.high.min() > 0)


def pool_units(parts: Sequence[Array]) -> Array:
    """A unit is on if it was in any part. Parts of different widths have no units in common: none come back."""
    if len({part.size for part in parts}) > 1:
        return np.zeros(0, dtype=bool)
    return parts[0] if len(parts) == 1 else np.any(parts, axis=0)


def summarize(readings: Sequence[Values | Summary]) -> list[Summary]:
    whole = [host(item.draw).ravel() for item in readings if isinstance(item, Values) and item.figures is None]
    described = iter(summary.describe_all(whole))
    summaries = []
    for item in readings:
        if isinstance(item, Summary):
            summaries.append(item)
        elif item.figures is None:
            summaries.append(next(described))
        elif isinstance(item.figures, RowFigures):
            summaries.append(estimates.from_rows(item.size, host(item.draw), *map(host, item.figures)))
        else:
            summaries.append(_from_kernel(item.size, host(item.draw), *host(item.figures).tolist()))
    return summaries


def _from_kernel(
    size: int, draw: Array, low: float, high: float, mean: float, std: float, nonfinite: float, poisoned: float
) -> Summary:
    if nonfinite == size:
        low = high = mean = std = math.nan
    elif low == high:
        mean, std = low, 0.0
    return Summary(size, draw, low, high, mean, std, int(nonfinite), poisoned > 0)
