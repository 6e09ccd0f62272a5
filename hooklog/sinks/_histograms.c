/* `_fit` of histograms.py for one float32 draw, without numpy's hundred passes over the edges.
 *
 * That file defines the method and gives its reasons. Each function here is named for its twin, and a test holds
 * the two to the same bytes.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdint.h>

typedef struct {
    const float *values;
    int64_t size;
} Draw;

typedef struct {
    double *edges, *below, *weights, *lightest;
    int64_t count;
} Table;

static int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

static double at(Draw draw, int64_t place) { return draw.values[place < draw.size ? most(place, 0) : draw.size - 1]; }

static int64_t count_up_to(Draw draw, double edge) {
    int64_t start = 0;
    for (int64_t length = draw.size; length > 1; length -= length / 2)
        start += draw.values[start + length / 2] <= edge ? length / 2 : 0;
    return start + (draw.values[start] <= edge);
}

/* Keeps `row` in order. Numbers come nearly in order, so few are moved. */
static void insert(double *row, int64_t length, double number) {
    for (; length && row[length - 1] > number; length--) row[length] = row[length - 1];
    row[length] = number;
}

static void span(Draw draw, int fold, double tail_share, double too_far, double *low, double *high) {
    int64_t last = draw.size - 1, tail = fold && draw.size >= 64 ? most(1, (int64_t)(draw.size * tail_share)) : 0;
    double bulk_low = at(draw, tail), bulk_high = at(draw, last - tail), width = bulk_high - bulk_low;
    *low = width > 0 && bulk_low - at(draw, 0) > too_far * width ? bulk_low - width / 2 : at(draw, 0);
    *high = width > 0 && at(draw, last) - bulk_high > too_far * width ? bulk_high + width / 2 : at(draw, last);
}

static void add_edge(Table *table, double edge, double low, double high) {
    insert(table->edges, table->count++, (edge < low ? low : edge > high ? high : edge) + 0.0);
}

/* The uniform edges go in among the quantiles, to keep them nearly in order. */
static void inner_edges(Table *table, Draw draw, double low, double high, int64_t bins) {
    int64_t quantiles = most(1, bins * 11 / 16 - 1), reach = most(1, draw.size / 200);
    int64_t cells = most(0, bins - quantiles - 3) + 1, cell = 1;
    for (int64_t quantile = 1; quantile <= quantiles; quantile++) {
        int64_t place = most(quantile * draw.size / (quantiles + 1) - 1, 0);
        double value = at(draw, place);
        int repeats = value == at(draw, place + reach) || (value == at(draw, place - reach) && place > 0);
        if (repeats) add_edge(table, nextafter(value - (high * 1e-12 - low * 1e-12), -INFINITY), low, high);
        add_edge(table, repeats ? value : value / 2 + at(draw, place + 1) / 2, low, high);
        for (; cell < cells; cell++) {
            double share = cell * (1.0 / cells), edge = low * (1 - share) + high * share;
            if (edge > value && quantile < quantiles) break;
            add_edge(table, edge, low, high);
        }
    }
}

static void without_repeats(Table *table) {
    int64_t kept = 1;
    for (int64_t place = 1; place < table->count; place++)
        if (table->edges[place] != table->edges[kept - 1]) table->edges[kept++] = table->edges[place];
    table->count = kept;
}

static void widen_gaps(Table *table, Draw draw) {
    double *edges = table->edges, *below = table->below, full = (double)most(4, draw.size / 100);
    for (int64_t place = 0; place + 1 < table->count; place++) {
        double own = below[place] - (place ? below[place - 1] : 0), next = below[place + 1] - below[place];
        if (own > full && !next && below[place + 1] < draw.size)
            edges[place] = fmin(edges[place], nextafter(at(draw, (int64_t)below[place] - 1), INFINITY));
        if (!own && below[place] < draw.size && next > full)
            edges[place] = fmax(edges[place], nextafter(at(draw, (int64_t)below[place]), -INFINITY));
    }
}

static void thin(Table *table, int64_t bins) {
    double *below = table->below, *weights = table->weights;
    while (table->count > bins) {
        int64_t inner = table->count - 1, excess = table->count - bins, candidates = 0, kept = 0;
        double least = INFINITY;
        for (int64_t place = 0; place < inner; place++) {
            weights[place] = below[place + 1] + (place % 2 + place / (2.0 * bins)) / 2 - (place ? below[place - 1] : 0);
            least = fmin(least, weights[place]);
        }
        double bound = fmax(2 * least, 2 * below[inner] / bins), before = weights[inner] = INFINITY;
        for (int64_t place = 0; place < inner; place++) {
            double own = weights[place];
            if (own <= bound && own < before && own < weights[place + 1]) insert(table->lightest, candidates++, own);
            else weights[place] = INFINITY;
            before = own;
        }
        if (!candidates) return;
        double heaviest = table->lightest[(candidates < excess ? candidates : excess) - 1];
        for (int64_t place = 0; place <= inner; place++)
            if (weights[place] > heaviest) {
                table->edges[kept] = table->edges[place];
                below[kept++] = below[place];
            }
        table->count = kept;
    }
}

static PyObject *fit_draw(Draw draw, double finite, int64_t bins, int fold, double tail_share, double too_far) {
    int64_t room = 2 * bins + 2;
    double *memory = PyMem_Malloc(4 * (size_t)room * sizeof(double)), low, high;
    if (!memory) return PyErr_NoMemory();
    Table table = {memory, memory + room, memory + 2 * room, memory + 3 * room, 0};
    span(draw, fold, tail_share, too_far, &low, &high);
    inner_edges(&table, draw, low, high, bins);
    add_edge(&table, high, low, high);
    without_repeats(&table);
    for (int64_t place = 0; place < table.count; place++)
        table.below[place] = (double)(table.edges[place] == high ? draw.size : count_up_to(draw, table.edges[place]));
    widen_gaps(&table, draw);
    thin(&table, bins);
    double scale = finite / draw.size;
    for (int64_t place = table.count - 1; place >= 0; place--)
        table.below[place] = table.below[place] * scale - (place ? table.below[place - 1] * scale : 0);
    Py_ssize_t length = (Py_ssize_t)(table.count * sizeof(double));
    PyObject *fitted = Py_BuildValue("ddy#y#", low, high + 0.0, table.edges, length, table.below, length);
    PyMem_Free(memory);
    return fitted;
}

static PyObject *fit(PyObject *module, PyObject *arguments) {
    Py_buffer view;
    float least, greatest;
    double finite, tail_share, too_far;
    int bins, fold;
    if (!PyArg_ParseTuple(arguments, "w*ffdipdd", &view, &least, &greatest, &finite, &bins, &fold, &tail_share, &too_far))
        return NULL;
    float *values = view.buf;
    int64_t size = view.len / (Py_ssize_t)sizeof(float);
    PyObject *fitted = NULL;
    if (size < 2 || bins < 1) PyErr_SetString(PyExc_ValueError, "a histogram needs two values and a bucket");
    else {
        values[0] = least;
        values[size - 1] = greatest;
        fitted = fit_draw((Draw){values, size}, finite, bins, fold, tail_share, too_far);
    }
    PyBuffer_Release(&view);
    return fitted;
}

#if !PY_LITTLE_ENDIAN
#error "event files hold little-endian doubles"
#endif

static PyMethodDef functions[] = {{"fit", fit, METH_VARARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_histograms", NULL, -1, functions};

PyMODINIT_FUNC PyInit__histograms(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    /* There is no state but the caller's own draw. */
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
