// Reads the arguments of a call from Python. Tensors arrive as addresses and strides, and
// _native.pyi names the arguments.
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

#define CAPSULE "epd_kernels.cpu.runtime"

// One that has no pool is a recording: it keeps the calls that it is given, and runs none.
typedef struct {
    const kernel_table *kernels;
    thread_pool *pool;
    call_list recorded;
} runtime;

// Hands out a call's arguments in order. A failure leaves an exception set, for `finished`.
typedef struct {
    PyObject *const *items;
    Py_ssize_t count, used;
} arguments;

static inline PyObject *next(arguments *in) {
    return in->used++ < in->count ? in->items[in->used - 1] : Py_None;
}

static inline int64_t next_int(arguments *in) { return PyLong_AsLongLong(next(in)); }
static inline float next_float(arguments *in) { return (float)PyFloat_AsDouble(next(in)); }
static inline void *next_address(arguments *in) { return PyLong_AsVoidPtr(next(in)); }

static inline runtime *next_runtime(arguments *in) {
    return PyCapsule_GetPointer(next(in), CAPSULE);
}

static inline matrix next_matrix(arguments *in) {
    matrix m;
    m.data = next_address(in);
    m.stride = next_int(in);
    return m;
}

static inline head_rows next_head_rows(arguments *in) {
    head_rows x;
    x.data = next_address(in);
    x.token_stride = next_int(in);
    x.head_stride = next_int(in);
    return x;
}

static inline kv_pool next_kv_pool(arguments *in) {
    kv_pool pool;
    pool.data = next_address(in);
    pool.block_stride = next_int(in);
    pool.blocks = next_int(in);
    pool.heads = next_int(in);
    pool.block_size = next_int(in);
    pool.dim = next_int(in);
    pool.head_stride = pool.block_size * pool.dim;
    pool.value_offset = pool.heads * pool.head_stride;
    return pool;
}

static inline state_batch next_state_batch(arguments *in) {
    state_batch batch;
    batch.data = next_address(in);
    batch.slot_stride = next_int(in);
    batch.slots = next_int(in);
    batch.tokens = next_int(in);
    batch.sequences = next_int(in);
    batch.starts = next_address(in);
    batch.sources = next_address(in);
    batch.targets = next_address(in);
    return batch;
}

static inline packed_weight next_weight(arguments *in) {
    packed_weight w;
    w.panels = next_address(in);
    w.format = next_int(in);
    w.inputs = next_int(in);
    w.outputs = next_int(in);
    w.gated = next_int(in);
    w.span = next_int(in);
    w.scales = next_address(in);
    return w;
}

static inline bool finished(const arguments *in) {
    if (in->used != in->count) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", in->used, in->count);
    }
    return !PyErr_Occurred();
}

static inline PyObject *report(status result) {
    static const char *const problems[] = {
        [BAD_SLOT] = "a slot is outside the pool",
        [BAD_BLOCK] = "a block table names a block outside the pool",
        [BAD_STARTS] = "starts must rise from 0 to the number of rows",
        [BAD_CONTEXT] = "a context is shorter than its queries or longer than its block table",
        [BAD_LAST_VISIBLE] = "last_visible falls, or is before its query or past the context",
        [BAD_TOKEN] = "a token is outside the vocabulary",
        [BAD_COUNT_ROW] = "count_rows names a row outside the counts",
        [BAD_EXPERT] = "a row names an expert that does not exist",
        [SHARED_TARGET] = "a target slot is also a source, or the target of another token",
    };
    if (result == OK) Py_RETURN_NONE;
    if (result == NO_MEMORY) return PyErr_NoMemory();
    PyErr_SetString(PyExc_ValueError, problems[result]);
    return NULL;
}

#define FUNCTION(name) \
    static PyObject *py_##name(PyObject *module, PyObject *const *items, Py_ssize_t count)

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))py_##name, METH_FASTCALL, NULL}

extern PyMethodDef operations[];
