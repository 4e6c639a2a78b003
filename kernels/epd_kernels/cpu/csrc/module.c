// The Python module: its runtimes, its recordings and the packing of weights.
#include "binding.h"
#include "supported.h"

#define MAX_THREADS 1024

FUNCTION(replay) {
    arguments in = {items, count, 0};
    const runtime *r = next_runtime(&in);
    const runtime *recording = next_runtime(&in);
    if (!finished(&in)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    status result = run_calls(r->kernels, r->pool, &recording->recorded);
    PyEval_RestoreThread(thread);
    return report(result);
}

FUNCTION(packed_bytes) {
    arguments in = {items, count, 0};
    packed_weight w = next_weight(&in);
    if (!finished(&in)) return NULL;
    return PyLong_FromLongLong(weight_groups(&w) * group_bytes(&w));
}

FUNCTION(pack) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    packed_weight w = next_weight(&in);
    stored_weight source;
    source.values = next_address(&in);
    source.format = next_int(&in);
    source.scales = next_address(&in);
    source.zeros = next_address(&in);
    source.group_size = next_int(&in);
    if (!finished(&in)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    pack_weight(r->pool, &w, &source);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

FUNCTION(fits_bf16) {
    arguments in = {items, count, 0};
    const uint32_t *float_bits = next_address(&in);
    int64_t elements = next_int(&in);
    if (!finished(&in)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool fits = fits_bf16(float_bits, elements);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(fits);
}

FUNCTION(instruction_sets) {
    const kernel_table *tables[MAX_TABLES];
    int found = supported_kernels(tables);
    PyObject *names = PyTuple_New(found);
    for (int i = 0; names && i < found; i++) {
        PyObject *name = PyUnicode_FromString(tables[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) != 0) Py_CLEAR(names);
    }
    return names;
}

static void destroy_runtime(PyObject *capsule) {
    runtime *r = PyCapsule_GetPointer(capsule, CAPSULE);
    if (r->pool) pool_destroy(r->pool);
    free(r->recorded.calls);
    free(r);
}

FUNCTION(create_recording) {
    runtime *r = calloc(1, sizeof *r);
    if (!r) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(r, CAPSULE, destroy_runtime);
    if (!capsule) free(r);
    return capsule;
}

FUNCTION(create_runtime) {
    arguments in = {items, count, 0};
    int64_t threads = next_int(&in);
    const char *name = PyUnicode_AsUTF8AndSize(next(&in), NULL);
    if (!finished(&in)) return NULL;
    if (threads < 1 || threads > MAX_THREADS) {
        return PyErr_Format(PyExc_ValueError, "threads must be from 1 to %d", MAX_THREADS);
    }
    const kernel_table *tables[MAX_TABLES], *kernels = NULL;
    for (int i = 0, found = supported_kernels(tables); i < found; i++) {
        if (strcmp(tables[i]->name, name) == 0) kernels = tables[i];
    }
    if (!kernels) return PyErr_Format(PyExc_ValueError, "this CPU has no instruction set %s", name);
    runtime *r = malloc(sizeof *r);
    if (!r) return PyErr_NoMemory();
    *r = (runtime){.kernels = kernels, .pool = pool_create((int)threads)};
    PyObject *capsule = r->pool ? PyCapsule_New(r, CAPSULE, destroy_runtime)
                                : PyErr_Format(PyExc_OSError, "cannot start the kernels' threads");
    if (!capsule) {
        if (r->pool) pool_destroy(r->pool);
        free(r);
    }
    return capsule;
}

static PyMethodDef methods[] = {
    METHOD(instruction_sets),
    METHOD(create_runtime),
    METHOD(create_recording),
    METHOD(replay),
    METHOD(fits_bf16),
    METHOD(packed_bytes),
    METHOD(pack),
    {0},
};

static int add_operations(PyObject *module) { return PyModule_AddFunctions(module, operations); }

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_operations}, {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods, .m_slots = slots,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
