"""The two launches that measure a tensor: `read_tiles` reads it once, and `finish` joins what its programs found.

Sums are in float64, where squares of float32 values neither overflow nor vanish, and are joined in a fixed order.
Sizes and strides are 64-bit arguments that Triton is told not to specialise on, so no new shape compiles anything.
Loops use `while`, since the interpreter turns the counter of a `for` into 32 bits.
"""

import inspect

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
# What each program leaves in the scratch buffer, as the bits of float64s. The units' stamps come after all of them.
# WORST is 2 after a NaN, and else 1 after +inf.
COUNT, LOW, HIGH, MEAN, SPREAD, WORST, SQUARES, SLOTS = map(tl.constexpr, range(8))
# The result is this many float64s, then the draw in float32, then a byte for each unit.
FIGURES = tl.constexpr(7)


def kernel(function):
    parameters = inspect.signature(function).parameters
    numbers = [name for name, parameter in parameters.items() if parameter.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=["source", *numbers])


@kernel
def read_tiles(
    source,
    scratch,
    stamp: tl.int64,
    floor,
    width: tl.int64,
    last_width: tl.int64,
    row_stride: tl.int64,
    plane_stride: tl.int64,
    block_stride: tl.int64,
    column_stride: tl.int64,
    height: tl.int64,
    planes: tl.int64,
    blocks: tl.int64,
    across: tl.int64,
    down: tl.int64,
    deep: tl.int64,
    unit_columns: tl.int64,
    unit_rows: tl.int64,
    DESCRIBES: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Programs form a grid of `across` × `down` × `deep` over the tiles. Without DESCRIBES it sums only squares.

    `width` to `block_stride` count in VECTORs, which is how the compiler learns that it may load that many at once.
    """
    program = tl.program_id(0).to(tl.int64)
    first_column = program % across * COLUMNS
    first_row = program // across % down * ROWS
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets = rows.to(tl.int64) * row_stride * VECTOR + (
        columns if VECTOR > 1 else columns.to(tl.int64) * column_stride
    )

    counts = _fold(tl.zeros((ROWS, COLUMNS), tl.int32), tl.sum, VECTOR)
    sums, squares, worst = counts.to(tl.float64), counts.to(tl.float64), counts
    lows, highs = counts.to(tl.float32) + INF, counts.to(tl.float32) - INF
    on = tl.zeros((ROWS, COLUMNS), tl.int1)
    # Sums are of distances from one of the values, so that a large mean cannot swallow the spread.
    origin = tl.full((), -INF, tl.float32)

    block = program * 0
    while block < blocks:
        plane = program // across // down
        while plane < planes:
            row = first_row
            while row < height:
                first = (block * block_stride + plane * plane_stride + row * row_stride) * VECTOR
                last_row = _within(height - 1 - row, ROWS)
                column = first_column
                while column < width.to(tl.int64) * VECTOR:
                    if VECTOR > 1:
                        start = tl.multiple_of(source + first + column, 16)
                    else:
                        start = source + first + column * column_stride
                    ends = tl.where(rows < last_row, _within(width - column // VECTOR, COLUMNS), 0)
                    ends = tl.where(rows == last_row, _within(last_width - column // VECTOR, COLUMNS), ends)
                    inside = columns < ends * VECTOR
                    values = _load(start + offsets, inside, VECTOR)
                    on = on | ~((values <= 0) & (values >= floor))
                    if DESCRIBES:
                        finite = inside & (tl.abs(values) < INF)
                        high = _fold(tl.where(finite, values, -INF), tl.max, VECTOR)
                        if origin == -INF:
                            origin = tl.max(high)
                        highs = tl.maximum(highs, high)
                        lows = tl.minimum(lows, _fold(tl.where(finite, values, INF), tl.min, VECTOR))
                        counts += _fold(finite.to(tl.int32), tl.sum, VECTOR)
                        kinds = tl.where(values != values, 2, tl.where(values == INF, 1, 0))
                        worst = tl.maximum(worst, _fold(kinds, tl.max, VECTOR))
                        distances = tl.where(finite, values.to(tl.float64) - origin.to(tl.float64), 0.0)
                        sums += _fold(distances, tl.sum, VECTOR)
                    else:
                        distances = values.to(tl.float64)
                    squares += _fold(distances * distances, tl.sum, VECTOR)
                    column += across * COLUMNS
                row += down * ROWS
            plane += deep
        block += 1

    own = scratch + program * SLOTS
    total = tl.sum(squares)
    if DESCRIBES:
        count = tl.sum(counts.to(tl.float64))
        shift = tl.sum(sums) / tl.maximum(count, 1.0)
        mean = tl.where(count > 0, origin.to(tl.float64) + shift, 0.0)
        spread = tl.maximum(total - shift * shift * count, 0.0)
        total = spread + mean * mean * count
        _put(own + COUNT, count)
        _put(own + LOW, tl.min(lows))
        _put(own + HIGH, tl.max(highs))
        _put(own + MEAN, mean)
        _put(own + SPREAD, spread)
        _put(own + WORST, tl.max(worst))
    _put(own + SQUARES, total)

    # A unit that is on gets this call's stamp, which no earlier use of the memory can have left. So the buffer
    # needs no clearing, and programs that share a unit need no atomics.
    stamps = scratch + tl.num_programs(0).to(tl.int64) * SLOTS
    if unit_columns > 0:
        column_units = first_column + tl.arange(0, COLUMNS)
        tl.store(stamps + column_units, stamp, (column_units < unit_columns) & (tl.max(on.to(tl.int32), 0) > 0))
    if unit_rows > 0:
        row_units = first_row + tl.arange(0, ROWS)
        tl.store(stamps + row_units, stamp, (row_units < unit_rows) & (tl.max(on.to(tl.int32), 1) > 0))


@kernel
def finish(
    source,
    scratch,
    shuffle,
    result,
    stamp: tl.int64,
    programs: tl.int64,
    size: tl.int64,
    drawn: tl.int64,
    units: tl.int64,
    length0: tl.int64,
    length1: tl.int64,
    length2: tl.int64,
    stride0: tl.int64,
    stride1: tl.int64,
    stride2: tl.int64,
    stride3: tl.int64,
    BLOCK: tl.constexpr,
):
    """Each program draws a BLOCK of values and settles a BLOCK of units. With nothing `drawn`, only the norm is due."""
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    draw = (result + FIGURES).to(tl.pointer_type(tl.float32))
    is_drawn = indices < drawn
    places = indices
    if (drawn > 0) & (drawn < size):
        # As in `Draws.places`, but for any size with no launch of its own.
        ranks = tl.load(shuffle + drawn + indices, is_drawn, other=0)
        noise = tl.load(shuffle + drawn + drawn + indices, is_drawn, other=0)
        places = (indices * size + (ranks * size + noise % size) // drawn) // drawn
    offsets = places % length0 * stride0
    places = places // length0
    offsets += places % length1 * stride1
    places = places // length1
    offsets += places % length2 * stride2 + places // length2 * stride3
    tl.store(draw + indices, tl.load(source + offsets, is_drawn, other=0.0).to(tl.float32), is_drawn)

    is_unit = indices < units
    on = tl.load(scratch + programs.to(tl.int64) * SLOTS + indices, is_unit, other=0) == stamp
    tl.store((draw + drawn).to(tl.pointer_type(tl.int8)) + indices, on.to(tl.int8), is_unit)

    if tl.program_id(0) == 0:
        _join(scratch, result, programs, size, drawn > 0, BLOCK)


@triton.jit
def _join(scratch, result, programs, size, describes, BLOCK: tl.constexpr):
    """The figures are: norm, least, greatest, mean, deviation, non-finite count, and whether it has NaN or +inf."""
    counts = tl.zeros((BLOCK,), tl.float64)
    sums, squares, spreads, worst = counts, counts, counts, counts
    lows, highs = counts + INF, counts - INF
    described = tl.where(describes, programs, 0)
    start = tl.full((), 0, tl.int64)
    while start < programs:
        others = start + tl.arange(0, BLOCK)
        own, is_described = scratch + others * SLOTS, others < described
        count = _get(own + COUNT, is_described)
        counts += count
        sums += count * _get(own + MEAN, is_described)
        lows = tl.where(count > 0, tl.minimum(lows, _get(own + LOW, is_described)), lows)
        highs = tl.where(count > 0, tl.maximum(highs, _get(own + HIGH, is_described)), highs)
        worst = tl.maximum(worst, _get(own + WORST, is_described))
        squares += _get(own + SQUARES, others < programs)
        start += BLOCK
    norm = tl.sqrt(tl.sum(squares))

    if describes:
        finite = tl.sum(counts)
        mean = tl.sum(sums) / tl.maximum(finite, 1.0)
        start = tl.full((), 0, tl.int64)
        while start < programs:
            others = start + tl.arange(0, BLOCK)
            own, is_program = scratch + others * SLOTS, others < programs
            apart = _get(own + MEAN, is_program) - mean
            spreads += _get(own + SPREAD, is_program) + apart * apart * _get(own + COUNT, is_program)
            start += BLOCK
        nonfinite, kind = size.to(tl.float64) - finite, tl.max(worst)
        norm = tl.where(nonfinite > 0, norm + INF, norm)
        norm = tl.where(kind == 2, norm - INF, norm)  # which is NaN
        tl.store(result + 1, tl.min(lows))
        tl.store(result + 2, tl.max(highs))
        tl.store(result + 3, mean)
        tl.store(result + 4, tl.sqrt(tl.sum(spreads) / tl.maximum(finite, 1.0)))
        tl.store(result + 5, nonfinite)
        tl.store(result + 6, kind)
    tl.store(result, norm)


@triton.jit
def _load(places, inside, VECTOR: tl.constexpr):
    """An unaligned tile is loaded flat, which lays each warp along a row.

    Where Triton 3.6 cannot tell which axis is contiguous, it lays a warp down a column. No two loads then coalesce,
    and `_fold` crosses threads, which takes so many registers that some spill.
    """
    if VECTOR > 1:
        values = tl.load(places, inside, other=0.0)
    else:
        flat = tl.load(tl.reshape(places, (places.numel,)), tl.reshape(inside, (places.numel,)), other=0.0)
        values = tl.reshape(flat, places.shape)
    return values.to(tl.float32)


@triton.jit
def _fold(tile, reduce: tl.constexpr, VECTOR: tl.constexpr):
    """Reduce eight values that one thread holds. Running sums for each value would use up a GPU's registers."""
    if VECTOR > 1:
        return reduce(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 8, 8)), 2)
    else:
        return reduce(tl.reshape(tile, (8, tile.shape[0] // 8, tile.shape[1])), 0)


@triton.jit
def _within(count, most: tl.constexpr):
    return tl.maximum(tl.minimum(count, most), 0).to(tl.int32)


@triton.jit
def _put(place, value):
    tl.store(place, value.to(tl.float64).to(tl.int64, bitcast=True))


@triton.jit
def _get(places, mask):
    return tl.load(places, mask, other=0).to(tl.float64, bitcast=True)
