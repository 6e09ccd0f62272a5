/* The arithmetic of _kernels.c, which knows neither Python nor PyTorch.
 *
 * Sums are in double, where squares of floats neither overflow nor vanish. `describe_quickly` takes short ones in
 * float, and says when they cannot be trusted.
 */

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __FAST_MATH__
#error "with -ffast-math a NaN would go unseen"
#endif

/* A block has sums of its own. So rounding never builds up, and no figure depends on the number of threads. */
#define BLOCK 16384
/* Separate sums, which a compiler may keep in vector registers without changing the order of any addition. */
#define LANES 16

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#endif
#endif
#ifndef VECTORISED
#define VECTORISED
#endif

/* Asks for the 2 * LANES values that lie two pages on, since the processor's own prefetching stops at a page's end. An
 * address past the tensor does no harm. */
static inline void fetch_ahead(const float *values) {
#ifdef __GNUC__
    __builtin_prefetch((const void *)((uintptr_t)values + 8192));
    __builtin_prefetch((const void *)((uintptr_t)values + 8192 + LANES * sizeof(float)));
#endif
}

/* Of the finite values alone. `spread` is the sum of their squared distances from the mean. */
typedef struct {
    double low, high, mean, spread;
    int64_t finite;
    int poisoned;
} Figures;

/* With no `places`, the draw is all the values. */
typedef struct {
    const float *values;
    int64_t size;
    const int64_t *places;
    float *draw;
    int64_t drawn;
    Figures *blocks;
} Job;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t count_blocks(const Job *job) { return (job->size + BLOCK - 1) / BLOCK; }

/* Norms. */

VECTORISED static double sum_of_squares(const float *values, int64_t size) {
    double lanes[2 * LANES] = {0}, total = 0;
    int64_t at = 0;
    for (; at + 2 * LANES <= size; at += 2 * LANES) {
        fetch_ahead(values + at);
        for (int lane = 0; lane < 2 * LANES; lane++) lanes[lane] += (double)values[at + lane] * values[at + lane];
    }
    for (; at < size; at++) total += (double)values[at] * values[at];
    for (int lane = 0; lane < 2 * LANES; lane++) total += lanes[lane];
    return total;
}

static void square_blocks(int64_t first, int64_t end, void *given) {
    const Job *job = given;
    for (int64_t block = first; block < end; block++) {
        int64_t start = block * BLOCK;
        job->blocks[block].spread = sum_of_squares(job->values + start, least(BLOCK, job->size - start));
    }
}

/* Statistics. Sums are of distances from one of the values, so that a large mean cannot swallow the spread. */

static Figures from_sums(double low, double high, double origin, double sum, double squares, int64_t count) {
    return (Figures){low, high, origin + sum / count, squares - sum * sum / count, count, 0};
}

static Figures joined(Figures a, Figures b) {
    Figures both = a.finite ? a : b;
    both.poisoned = a.poisoned | b.poisoned;
    if (a.finite && b.finite) {
        both.finite = a.finite + b.finite;
        double apart = b.mean - a.mean, share = (double)b.finite / both.finite;
        both.low = fmin(a.low, b.low);
        both.high = fmax(a.high, b.high);
        both.mean = a.mean + apart * share;
        both.spread = a.spread + b.spread + apart * apart * share * a.finite;
    }
    return both;
}

static Figures describe_finite(const float *values, int64_t size) {
    double low = INFINITY, high = -INFINITY, origin = 0, sum = 0, squares = 0;
    int64_t count = 0;
    int poisoned = 0;
    for (int64_t at = 0; at < size; at++) {
        double value = values[at];
        if (!isfinite(value)) {
            poisoned |= value != -INFINITY;
            continue;
        }
        if (!count++) origin = value;
        low = value < low ? value : low;
        high = value > high ? value : high;
        sum += value - origin;
        squares += (value - origin) * (value - origin);
    }
    Figures figures = from_sums(low, high, origin, sum, squares, count);
    figures.poisoned = poisoned;
    return figures;
}

VECTORISED static Figures describe_in_double(const float *values, int64_t size) {
    float lows[LANES], highs[LANES];
    double sums[LANES] = {0}, squares[LANES] = {0}, origin = values[0];
    for (int lane = 0; lane < LANES; lane++) lows[lane] = highs[lane] = values[0];
#define TAKE(value, lane)                                            \
    {                                                                \
        double distance = (value) - origin;                          \
        lows[lane] = lows[lane] < (value) ? lows[lane] : (value);    \
        highs[lane] = highs[lane] > (value) ? highs[lane] : (value); \
        sums[lane] += distance;                                      \
        squares[lane] += distance * distance;                        \
    }
    int64_t at = 0;
    for (; at + LANES <= size; at += LANES)
#pragma GCC unroll 1 /* Once it is unrolled, GCC no longer vectorises the extremes. */
        for (int lane = 0; lane < LANES; lane++) TAKE(values[at + lane], lane)
    for (; at < size; at++) TAKE(values[at], 0)
    for (int lane = 1; lane < LANES; lane++) {
        lows[0] = lows[0] < lows[lane] ? lows[0] : lows[lane];
        highs[0] = highs[0] > highs[lane] ? highs[0] : highs[lane];
        sums[0] += sums[lane];
        squares[0] += squares[lane];
    }
    if (!isfinite(squares[0])) return describe_finite(values, size);
    return from_sums(lows[0], highs[0], origin, sums[0], squares[0], size);
}

/* A float sum of this many values for each lane is good to 7 digits. */
#define STRIP (32 * LANES)

/* Half the work, since nothing is widened but each strip's sums. `size` is whole strips. False where floats overflow,
 * vanish or lose the spread. */
VECTORISED static int describe_quickly(const float *values, int64_t size, Figures *figures) {
    float lows[LANES], highs[LANES], origin = values[0];
    double sums[LANES] = {0}, squares[LANES] = {0};
    for (int lane = 0; lane < LANES; lane++) lows[lane] = highs[lane] = origin;
    for (const float *strip = values; strip < values + size; strip += STRIP) {
        float own_sums[LANES] = {0}, own_squares[LANES] = {0};
#pragma GCC unroll 1
        for (const float *row = strip; row < strip + STRIP; row += 2 * LANES) {
            fetch_ahead(row);
#pragma GCC unroll 1
            for (int lane = 0; lane < LANES; lane++) {
                /* Two at a time, which halves each chain of additions. */
                float a = row[lane], b = row[LANES + lane], low = a < b ? a : b, high = a > b ? a : b;
                lows[lane] = lows[lane] < low ? lows[lane] : low;
                highs[lane] = highs[lane] > high ? highs[lane] : high;
                a -= origin, b -= origin;
                own_sums[lane] += a + b;
                own_squares[lane] += a * a + b * b;
            }
        }
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) sums[lane] += own_sums[lane], squares[lane] += own_squares[lane];
    }
    for (int lane = 1; lane < LANES; lane++) {
        lows[0] = lows[0] < lows[lane] ? lows[0] : lows[lane];
        highs[0] = highs[0] > highs[lane] ? highs[0] : highs[lane];
        sums[0] += sums[lane];
        squares[0] += squares[lane];
    }
    *figures = from_sums(lows[0], highs[0], origin, sums[0], squares[0], size);
    return isfinite(squares[0]) && squares[0] > 1e-25 && figures->spread > squares[0] / 16;
}

static Figures describe_block(const float *values, int64_t size) {
    Figures figures;
    int64_t most = size - size % STRIP;
    if (!most || !describe_quickly(values, most, &figures)) return describe_in_double(values, size);
    return most == size ? figures : joined(figures, describe_in_double(values + most, size - most));
}

/* The number of places before `start`. */
static int64_t count_places(const Job *job, int64_t start) {
    int64_t low = 0, high = job->drawn;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (job->places[middle] < start) low = middle + 1;
        else high = middle;
    }
    return low;
}

static void describe_blocks(int64_t first, int64_t end, void *given) {
    const Job *job = given;
    int64_t next = job->places ? count_places(job, first * BLOCK) : 0;
    for (int64_t block = first; block < end; block++) {
        int64_t start = block * BLOCK, size = least(BLOCK, job->size - start);
        job->blocks[block] = describe_block(job->values + start, size);
        /* The block is still in cache. */
        if (!job->places) memcpy(job->draw + start, job->values + start, (size_t)size * sizeof(float));
        else
            for (; next < job->drawn && job->places[next] < start + size; next++)
                job->draw[next] = job->values[job->places[next]];
    }
}

VECTORISED static double share_of_zeros(const float *values, int64_t size) {
    int64_t zeros = 0;
    for (int64_t at = 0; at < size; at++) zeros += values[at] == 0;
    return (double)zeros / size;
}

/* Units. Each is read only until it shows itself on, which in a healthy layer takes a few values. */

static int is_on(const float *values, int64_t size, float lowest) {
    for (int64_t at = 0; at < size; at++)
        if (!((values[at] <= 0) & (values[at] >= lowest))) return 1;
    return 0;
}

/* Leaves the units that are off at the start of `off`, and gives their number. Each has `run` values in a row. */
static int64_t find_off(const float *values, int64_t size, int64_t units, int64_t run, float lowest, int64_t *off) {
    int64_t count = units;
    for (int64_t unit = 0; unit < units; unit++) off[unit] = unit;
    for (int64_t start = 0; start < size && count; start += units * run) {
        int64_t still = 0;
        for (int64_t at = 0; at < count; at++) {
            off[still] = off[at];
            still += !is_on(values + start + off[at] * run, run, lowest);
        }
        count = still;
    }
    return count;
}
