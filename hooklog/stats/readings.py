"""What a hook leaves behind for a tensor."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from hooklog.stats.summary import Array, Summary


class NotLandedError(RuntimeError):
    """A reading's copy to the host has failed."""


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
class Stretch:
    """A part of a `PendingCopy`, along its first axis. With a `dtype`, its ends count bytes."""

    whole: PendingCopy
    start: int
    stop: int
    dtype: type | None = None

    @property
    def nbytes(self) -> int:
        return 0 if self.whole.array is None else host(self).nbytes


Data = Array | PendingCopy | Stretch
Number = float | Data


def host(data: Data) -> Array:
    """16-bit floats cross as they are, and become float32 here."""
    if isinstance(data, Stretch):
        whole = host(data.whole)
        if data.dtype is None:
            return whole[data.start : data.stop]
        return whole.view(np.uint8)[data.start : data.stop].view(data.dtype)
    if not isinstance(data, PendingCopy):
        return data
    array = data.array
    if array is None:
        raise NotLandedError("its figures never left the device")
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
    figures: RowFigures | Stretch | None = None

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


PACKED_HEAD = struct.Struct("=3q5d")
_FLOAT32 = np.dtype(np.float32)


def unpacked(packed: bytes) -> Summary:
    """The C kernels give figures and draw as one string of bytes, which costs a hook no Python and no collection."""
    size, nonfinite, poisoned, low, high, mean, std, zeros = PACKED_HEAD.unpack_from(packed)
    draw = np.frombuffer(packed, _FLOAT32, -1, PACKED_HEAD.size)
    return Summary(size, draw, low, high, mean, std, nonfinite, poisoned > 0, zeros)


Drawn = Values | Summary | bytes
# A norm reading is the norm itself, or any vector that has that norm.
Norm = float | ScaledNorm | Data
# Units that were looked at on the spot are bytes: 1 for each that is on, else 0.
Reading = Drawn | Units | bytes | Norm


class Reader(Protocol):
    """Measures one tensor, and must not outlive the hook that made it.

    Ask for what is wanted in the order of the methods, since each may come free with those before it.
    """

    shape: tuple[int, ...]
    """Empty unless it is a dense tensor of floats, the only kind that has units."""

    def units(self, axis: int, floor: float | None, with_values: bool, /) -> Units | bytes:
        """Which units along `axis` rise above 0, or fall below `floor`. `with_values` says that `values` comes next."""

    def values(self) -> list[Drawn]: ...

    def norm(self) -> list[Norm]: ...


def is_on_host(reading: Reading) -> bool:
    # A reading's draw is the last of it to be sent.
    if isinstance(reading, Values):
        reading = reading.draw
    elif isinstance(reading, Units):
        reading = reading.high
    elif isinstance(reading, ScaledNorm):
        reading = reading.factors
    if isinstance(reading, Stretch):
        reading = reading.whole
    return not isinstance(reading, PendingCopy) or reading.array is not None
