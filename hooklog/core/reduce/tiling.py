"""How the Triton kernel walks a tensor: its axes as columns, rows, planes and blocks, and each program's share."""

import math
from functools import lru_cache
from typing import NamedTuple

# Values in one load, where the layout allows it.
VECTOR = 8
_AXES = 4


class Tile(NamedTuple):
    """The block of values that one Triton program loads at a time."""

    rows: int
    columns: int
    programs: int
    """About how many programs share a large tensor."""


class _Axis(NamedTuple):
    """One axis of a tensor, or several that lie together in memory."""

    length: int
    stride: int
    has_units: bool = False


_NO_AXIS = _Axis(1, 0)


class Walk(NamedTuple):
    """The launch grid and the arguments with which the kernels cover one tensor."""

    size: int
    units: int
    programs: int
    vector: int
    arguments: tuple[int, ...]
    """The arguments of `read_tiles`, from `width` to `unit_rows`."""
    memory_order: tuple[int, ...]
    """The arguments of `finish`, from `length0` to `stride3`."""


@lru_cache(maxsize=4096)
def plan(
    shape: tuple[int, ...], strides: tuple[int, ...], axis: int | None, is_aligned: bool, tile: Tile
) -> Walk | None:
    """`axis` has the units. None for a tensor with more than four axes that cannot be joined."""
    given = [_Axis(*pair, index == axis) for index, pair in enumerate(zip(shape, strides))]
    axes = _joined(given)
    if len(axes) > _AXES:
        return None
    units = 0 if axis is None else shape[axis]
    columns, *others = axes
    # A program keeps to one tile of units, so they must lie along a tile's columns or rows.
    others.sort(key=lambda other: not other.has_units)
    rows = others.pop(0) if others else _NO_AXIS
    planes, blocks = sorted([*others, _NO_AXIS, _NO_AXIS][:2], key=lambda other: -other.length)
    size, last_width = math.prod(shape), columns.length
    if rows is _NO_AXIS and not units:
        # A flat run is folded into rows, of which the last may be short.
        rows, last_width = _Axis(-(-size // tile.columns), tile.columns * columns.stride), (size - 1) % tile.columns + 1
        columns = _Axis(tile.columns, columns.stride)

    tiles = (-(-columns.length // tile.columns), -(-rows.length // tile.rows), planes.length)
    grid = _shares(tiles, (columns.has_units, rows.has_units, False), tile.programs)
    spans = (columns.length, last_width, rows.stride, planes.stride, blocks.stride)
    vector = VECTOR if is_aligned and columns.stride == 1 and not any(span % VECTOR for span in spans) else 1
    arguments = (
        *(span // vector for span in spans),
        *(columns.stride, rows.length, planes.length, blocks.length),
        *grid,
        *(units * columns.has_units, units * rows.has_units),
    )
    in_memory = [*_joined([_Axis(length, stride) for length, stride, _ in given]), *[_NO_AXIS] * _AXES][:_AXES]
    memory_order = (*(own.length for own in in_memory[:-1]), *(own.stride for own in in_memory))
    return Walk(size, units, grid[0] * grid[1] * grid[2], vector, arguments, memory_order)


def _joined(axes: list[_Axis]) -> list[_Axis]:
    """The axes from the innermost out, with neighbours in memory made one. An expanded axis goes outermost."""
    joined: list[_Axis] = []
    present = (axis for axis in axes if axis.length > 1 or axis.has_units)
    for axis in sorted(present, key=lambda axis: (axis.length == 1, axis.stride == 0, axis.stride)):
        last = joined[-1] if joined else None
        if last and not (last.has_units or axis.has_units) and axis.stride == last.length * last.stride:
            joined[-1] = _Axis(last.length * axis.length, last.stride)
        else:
            joined.append(axis)
    return joined or [_NO_AXIS]


def _shares(tiles: tuple[int, ...], has_units: tuple[bool, ...], programs: int) -> list[int]:
    """How many programs lie along each axis. Along that of the units each tile has its own."""
    spare = max(1, programs // max(count if own else 1 for count, own in zip(tiles, has_units)))
    shares = []
    for count, own in zip(tiles, has_units):
        turns = 1 if own else -(-count // spare)
        shares.append(-(-count // turns))
        spare //= 1 if own else shares[-1]
    return shares
