/* One read of a float32 tensor on the CPU gives all its figures, where PyTorch's operations take a read for each.
 *
 * These functions trust the addresses that they are given. Only kernels.py may call them.
 * Sums are in double, where squares of floats neither overflow nor vanish.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __FAST_MATH__
#error "with -ffast-math a NaN would go unseen"
#endif

/* A block has sums of its own. So rounding never builds up, and no figure depends on the number of threads. */
#define BLOCK 16384
/* With less to do than this, waking a thread costs more than it saves. */
#define BLOCKS_FOR_A_THREAD 4
/* Separate sums, which a compiler may keep in vector registers without changing the order of any addition. */
#define LANES 16

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#endif
#endif
#ifndef VECTORISED
#define VECTORISED
#endif

/* Of the finite values alone. `spread` is the sum of their squared distances from the mean. */
typedef struct {
    double low, high, mean, spread;
    int64_t finite;
    int poisoned;
} Figures;

typedef struct {
    const float *values;
    int64_t size;
    const int64_t *places;
    float *draw;
    int64_t drawn;
    Figures *blocks;
} Job;

typedef void (*Work)(int64_t first_block, int64_t end_block, void *job);
typedef int32_t (*ParallelFor)(int64_t first, int64_t end, int64_t grain, Work work, void *job);

/* `torch_parallel_for`. Threads of our own would fight PyTorch's, which spin between operations. */
static ParallelFor parallel_for;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t count_blocks(const Job *job) { return (job->size + BLOCK - 1) / BLOCK; }

/* Fills `job->blocks`, which the caller frees. False once an error is set. */
static int run(Work work, Job *job) {
    int64_t blocks = count_blocks(job);
    if (blocks < 1) {
        PyErr_SetString(PyExc_ValueError, "there are no values");
        return 0;
    }
    job->blocks = PyMem_Malloc((size_t)blocks * sizeof(Figures));
    if (!job->blocks) {
        PyErr_NoMemory();
        return 0;
    }
    if (blocks <= BLOCKS_FOR_A_THREAD) {
        work(0, blocks, job);
        return 1;
    }
    Py_BEGIN_ALLOW_THREADS
    if (!parallel_for || parallel_for(0, blocks, BLOCKS_FOR_A_THREAD, work, job)) work(0, blocks, job);
    Py_END_ALLOW_THREADS
    return 1;
}

/* Norms. */

VECTORISED static double sum_of_squares(const float *values, int64_t size) {
    double lanes[2 * LANES] = {0}, total = 0;
    int64_t at = 0;
    for (; at + 2 * LANES <= size; at += 2 * LANES)
        for (int lane = 0; lane < 2 * LANES; lane++) lanes[lane] += (double)values[at + lane] * values[at + lane];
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

static PyObject *norm(PyObject *module, PyObject *arguments) {
    unsigned long long address;
    long long size;
    if (!PyArg_ParseTuple(arguments, "KL", &address, &size)) return NULL;
    Job job = {(const float *)(uintptr_t)address, size};
    if (!run(square_blocks, &job)) return NULL;
    double total = 0;
    for (int64_t block = 0; block < count_blocks(&job); block++) total += job.blocks[block].spread;
    PyMem_Free(job.blocks);
    return PyFloat_FromDouble(sqrt(total));
}

/* Statistics. Sums are of distances from one of the values, so that a large mean cannot swallow the spread. */

static Figures from_sums(double low, double high, double origin, double sum, double squares, int64_t count) {
    return (Figures){low, high, origin + sum / count, squares - sum * sum / count, count, 0};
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

VECTORISED static Figures describe_block(const float *values, int64_t size) {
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

VECTORISED static double share_of_zeros(const float *values, int64_t size) {
    int64_t zeros = 0;
    for (int64_t at = 0; at < size; at++) zeros += values[at] == 0;
    return (double)zeros / size;
}

static PyObject *describe(PyObject *module, PyObject *arguments) {
    unsigned long long address, places;
    long long size, drawn;
    if (!PyArg_ParseTuple(arguments, "KLKL", &address, &size, &places, &drawn)) return NULL;
    PyObject *draw = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(drawn * sizeof(float)));
    if (!draw) return NULL;
    Job job = {(const float *)(uintptr_t)address, size, (const int64_t *)(uintptr_t)places,
               (float *)PyBytes_AS_STRING(draw), drawn};
    if (!run(describe_blocks, &job)) {
        Py_DECREF(draw);
        return NULL;
    }
    Figures all = job.blocks[0];
    for (int64_t block = 1; block < count_blocks(&job); block++) all = joined(all, job.blocks[block]);
    PyMem_Free(job.blocks);
    double std = all.finite ? sqrt(fmax(all.spread, 0) / all.finite) : NAN;
    if (!all.finite) all.low = all.high = all.mean = NAN;
    return Py_BuildValue("N(ddddLNd)", draw, all.low, all.high, all.mean, std, size - (long long)all.finite,
                         PyBool_FromLong(all.poisoned), share_of_zeros(job.draw, drawn));
}

/* Units. Each is read only until it shows itself on, which in a healthy layer takes a few values. */

static int is_on(const float *values, int64_t size, float lowest) {
    for (int64_t at = 0; at < size; at++)
        if (!((values[at] <= 0) & (values[at] >= lowest))) return 1;
    return 0;
}

static PyObject *units_on(PyObject *module, PyObject *arguments) {
    unsigned long long address;
    long long size, units, run_length;
    float lowest;
    if (!PyArg_ParseTuple(arguments, "KLLLf", &address, &size, &units, &run_length, &lowest)) return NULL;
    int64_t *off = PyMem_Malloc((size_t)units * sizeof(int64_t)), count = units;
    if (!off) return PyErr_NoMemory();
    for (int64_t unit = 0; unit < units; unit++) off[unit] = unit;
    for (int64_t start = 0; start < size && count; start += units * run_length) {
        const float *values = (const float *)(uintptr_t)address + start;
        int64_t still = 0;
        for (int64_t at = 0; at < count; at++) {
            off[still] = off[at];
            still += !is_on(values + off[at] * run_length, run_length, lowest);
        }
        count = still;
    }
    PyObject *on = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)units);
    if (on) {
        memset(PyBytes_AS_STRING(on), 1, (size_t)units);
        for (int64_t at = 0; at < count; at++) PyBytes_AS_STRING(on)[off[at]] = 0;
    }
    PyMem_Free(off);
    return on;
}

static PyObject *share_threads(PyObject *module, PyObject *address) {
    parallel_for = (ParallelFor)PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"norm", norm, METH_VARARGS},
    {"describe", describe, METH_VARARGS},
    {"units_on", units_on, METH_VARARGS},
    {"share_threads", share_threads, METH_O},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, 0, functions};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
