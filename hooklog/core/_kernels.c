/* One read of a float32 tensor on the CPU gives all its figures, where PyTorch's operations take a read for each.
 *
 * This file checks tensors and shares work among threads. _kernels.pyi describes what it offers to Python.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "_kernels.h"

/* Threads. */

/* With less to do than this, waking a thread costs more than it saves. */
#define BLOCKS_FOR_A_THREAD 4

typedef void (*Work)(int64_t first_block, int64_t end_block, void *job);
typedef int32_t (*ParallelFor)(int64_t first, int64_t end, int64_t grain, Work work, void *job);

/* `torch_parallel_for`. Threads of our own would fight PyTorch's, which spin between operations. */
static ParallelFor parallel_for;

/* Fills `job->blocks`, which the caller frees. False once an error is set. */
static int run(Work work, Job *job) {
    int64_t blocks = count_blocks(job);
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

/* A reader of one tensor. */

static PyObject *tensor_type, *parameter_type, *float32, *strided;

enum { IS_CPU, DTYPE, LAYOUT, IS_NESTED, IS_CONTIGUOUS, IS_NEG, DATA_PTR, STORAGE_OFFSET, SHAPE, NAMES };
static PyObject *names[NAMES];

typedef struct {
    PyObject_HEAD
    PyObject *tensor, *shape, *places_of;
    const float *values;
    int64_t size, most;
} Reader;

static PyObject *reader_norm(Reader *self, PyObject *unused) {
    Job job = {self->values, self->size};
    if (!run(square_blocks, &job)) return NULL;
    double total = 0;
    for (int64_t block = 0; block < count_blocks(&job); block++) total += job.blocks[block].spread;
    PyMem_Free(job.blocks);
    return Py_BuildValue("[d]", sqrt(total));
}

/* `PACKED_HEAD` in hooklog/stats/readings.py reads this. */
typedef struct {
    int64_t size, nonfinite, poisoned;
    double low, high, mean, std, zeros;
} Head;

static PyObject *summarize(Job job) {
    PyObject *packed = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(sizeof(Head) + job.drawn * sizeof(float)));
    if (!packed) return NULL;
    job.draw = (float *)(PyBytes_AS_STRING(packed) + sizeof(Head));
    if (!run(describe_blocks, &job)) {
        Py_DECREF(packed);
        return NULL;
    }
    Figures all = job.blocks[0];
    for (int64_t block = 1; block < count_blocks(&job); block++) all = joined(all, job.blocks[block]);
    PyMem_Free(job.blocks);
    double std = all.finite ? sqrt(fmax(all.spread, 0) / all.finite) : NAN, zeros = share_of_zeros(job.draw, job.drawn);
    if (!all.finite) all.low = all.high = all.mean = NAN;
    Head head = {job.size, job.size - all.finite, all.poisoned, all.low, all.high, all.mean, std, zeros};
    memcpy(PyBytes_AS_STRING(packed), &head, sizeof head);
    return Py_BuildValue("[N]", packed);
}

static PyObject *reader_values(Reader *self, PyObject *unused) {
    if (self->size <= self->most) return summarize((Job){self->values, self->size, NULL, NULL, self->size});
    Py_buffer view;
    PyObject *places = PyObject_CallFunction(self->places_of, "L", (long long)self->size), *readings = NULL;
    if (places && !PyObject_GetBuffer(places, &view, PyBUF_SIMPLE)) {
        readings = summarize((Job){self->values, self->size, view.buf, NULL, view.len / (Py_ssize_t)sizeof(int64_t)});
        PyBuffer_Release(&view);
    }
    Py_XDECREF(places);
    return readings;
}

static int64_t length_of(PyObject *shape, Py_ssize_t axis) { return PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis)); }

static PyObject *reader_units(Reader *self, PyObject *arguments) {
    Py_ssize_t axis, rank = PyTuple_GET_SIZE(self->shape);
    PyObject *floor, *with_values;
    if (!PyArg_ParseTuple(arguments, "nOO", &axis, &floor, &with_values)) return NULL;
    float lowest = floor == Py_None ? -INFINITY : (float)PyFloat_AsDouble(floor);
    if (PyErr_Occurred()) return NULL;
    if (axis < -rank || axis >= rank) return PyErr_Format(PyExc_IndexError, "the tensor has no axis %zd", axis);
    axis = (axis + rank) % rank;
    int64_t units = length_of(self->shape, axis), run_length = 1;
    while (++axis < rank) run_length *= length_of(self->shape, axis);

    int64_t *off = PyMem_Malloc((size_t)units * sizeof(int64_t));
    PyObject *on = off ? PyBytes_FromStringAndSize(NULL, (Py_ssize_t)units) : PyErr_NoMemory();
    if (on) {
        memset(PyBytes_AS_STRING(on), 1, (size_t)units);
        int64_t count = find_off(self->values, self->size, units, run_length, lowest, off);
        while (count--) PyBytes_AS_STRING(on)[off[count]] = 0;
    }
    PyMem_Free(off);
    return on;
}

static void reader_free(Reader *self) {
    Py_DECREF(self->tensor);
    Py_DECREF(self->shape);
    Py_DECREF(self->places_of);
    PyObject_Free(self);
}

static PyMethodDef reader_methods[] = {
    {"values", (PyCFunction)reader_values, METH_NOARGS},
    {"norm", (PyCFunction)reader_norm, METH_NOARGS},
    {"units", (PyCFunction)reader_units, METH_VARARGS},
    {NULL},
};
static PyMemberDef reader_members[] = {{"shape", T_OBJECT_EX, offsetof(Reader, shape), READONLY}, {NULL}};
static PyTypeObject reader_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "hooklog.core._kernels.Reader",
    .tp_basicsize = sizeof(Reader),
    .tp_dealloc = (destructor)reader_free,
    .tp_methods = reader_methods,
    .tp_members = reader_members,
};

/* Which tensors get one. */

/* False too if an error is set. It gives up the reference to `found`. */
static int is(PyObject *found, PyObject *wanted) {
    int same = found == wanted;
    Py_XDECREF(found);
    return same;
}

/* 0 too if an error is set. */
static size_t number_from(PyObject *tensor, int method) {
    PyObject *found = PyObject_CallMethodNoArgs(tensor, names[method]);
    size_t number = found ? PyLong_AsSize_t(found) : 0;
    Py_XDECREF(found);
    return PyErr_Occurred() ? 0 : number;
}

/* NULL unless its memory holds exactly its values, as floats and in order. */
static const float *values_of(PyObject *tensor) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    int is_plain = (type == tensor_type || type == parameter_type)
        && is(PyObject_GetAttr(tensor, names[IS_CPU]), Py_True)
        && is(PyObject_GetAttr(tensor, names[DTYPE]), float32)
        && is(PyObject_GetAttr(tensor, names[LAYOUT]), strided)
        && is(PyObject_GetAttr(tensor, names[IS_NESTED]), Py_False)
        && is(PyObject_CallMethodNoArgs(tensor, names[IS_CONTIGUOUS]), Py_True)
        && is(PyObject_CallMethodNoArgs(tensor, names[IS_NEG]), Py_False);
    size_t address = is_plain ? number_from(tensor, DATA_PTR) : 0;
    /* FSDP and offloading free a tensor's storage. Its address is then its offset alone. */
    int has_storage = address && address != sizeof(float) * number_from(tensor, STORAGE_OFFSET);
    /* A wrapper with no memory of its own raises. */
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_RuntimeError)) {
        PyErr_Clear();
        return NULL;
    }
    return has_storage && !PyErr_Occurred() ? (const float *)address : NULL;
}

static PyObject *reader(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "reader takes most, places_of and a tensor");
    int64_t most = PyLong_AsLongLong(given[0]), size = 1;
    const float *values = PyErr_Occurred() ? NULL : values_of(given[2]);
    PyObject *shape = values ? PyObject_GetAttr(given[2], names[SHAPE]) : NULL;
    int has_shape = shape && PyTuple_Check(shape);
    for (Py_ssize_t axis = 0; has_shape && axis < PyTuple_GET_SIZE(shape); axis++) size *= length_of(shape, axis);
    Reader *self = has_shape && size > 0 && !PyErr_Occurred() ? PyObject_New(Reader, &reader_type) : NULL;
    if (!self) {
        Py_XDECREF(shape);
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    self->tensor = Py_NewRef(given[2]);
    self->places_of = Py_NewRef(given[1]);
    self->shape = shape;
    self->values = values;
    self->size = size;
    self->most = most;
    return (PyObject *)self;
}

static PyObject *set_up(PyObject *module, PyObject *arguments) {
    unsigned long long address;
    if (!PyArg_ParseTuple(arguments, "OOOOK", &tensor_type, &parameter_type, &float32, &strided, &address)) return NULL;
    Py_INCREF(arguments); /* which keeps them all alive */
    parallel_for = (ParallelFor)(uintptr_t)address;
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"reader", (PyCFunction)(void (*)(void))reader, METH_FASTCALL},
    {"set_up", set_up, METH_VARARGS},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    const char *spelled[NAMES] = {
        "is_cpu", "dtype", "layout", "is_nested", "is_contiguous", "is_neg", "data_ptr", "storage_offset", "shape",
    };
    for (int name = 0; name < NAMES; name++)
        if (!(names[name] = PyUnicode_InternFromString(spelled[name]))) return NULL;
    PyObject *module = PyType_Ready(&reader_type) ? NULL : PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    /* The globals are set once, during the import, and a reader never changes. */
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
