// The Python module. Tensors arrive as addresses and strides; _native.pyi names the arguments.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

#define CAPSULE "epd_kernels.cpu.runtime"
#define MAX_THREADS 1024

// Below this many elements an operation takes microseconds, and getting the GIL back can take
// far longer.
#define HOLD_GIL_BELOW 32768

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

static PyObject *next(arguments *in) {
    return in->used++ < in->count ? in->items[in->used - 1] : Py_None;
}

static int64_t next_int(arguments *in) { return PyLong_AsLongLong(next(in)); }
static float next_float(arguments *in) { return (float)PyFloat_AsDouble(next(in)); }
static void *next_address(arguments *in) { return PyLong_AsVoidPtr(next(in)); }
static runtime *next_runtime(arguments *in) { return PyCapsule_GetPointer(next(in), CAPSULE); }

static matrix next_matrix(arguments *in) {
    matrix m;
    m.data = next_address(in);
    m.stride = next_int(in);
    return m;
}

static head_rows next_head_rows(arguments *in) {
    head_rows x;
    x.data = next_address(in);
    x.token_stride = next_int(in);
    x.head_stride = next_int(in);
    return x;
}

static kv_pool next_kv_pool(arguments *in) {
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

static packed_weight next_weight(arguments *in) {
    packed_weight w;
    w.panels = next_address(in);
    w.format = next_int(in);
    w.inputs = next_int(in);
    w.outputs = next_int(in);
    w.gated = next_int(in);
    return w;
}

static bool finished(const arguments *in) {
    if (in->used != in->count) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", in->used, in->count);
    }
    return !PyErr_Occurred();
}

static PyObject *report(status result) {
    static const char *const problems[] = {
        [BAD_SLOT] = "a slot is outside the pool",
        [BAD_BLOCK] = "a block table names a block outside the pool",
        [BAD_STARTS] = "starts must rise from 0 to the number of rows",
        [BAD_CONTEXT] = "a context is shorter than its queries or longer than its block table",
        [BAD_TOKEN] = "a token is outside the vocabulary",
        [BAD_COUNT_ROW] = "count_rows names a row outside the counts",
    };
    if (result == OK) Py_RETURN_NONE;
    if (result == NO_MEMORY) return PyErr_NoMemory();
    PyErr_SetString(PyExc_ValueError, problems[result]);
    return NULL;
}

static PyObject *perform(runtime *r, const call *c, bool release_gil) {
    if (!r->pool) return report(append_call(&r->recorded, c));
    PyThreadState *thread = release_gil ? PyEval_SaveThread() : NULL;
    status result = run_call(r->kernels, r->pool, c);
    if (thread) PyEval_RestoreThread(thread);
    return report(result);
}

#define FUNCTION(name) \
    static PyObject *py_##name(PyObject *module, PyObject *const *items, Py_ssize_t count)

#define RETURN_RESULT_OF(operation, release_gil) \
    if (!finished(&in)) return NULL;             \
    return perform(r, &(call){.kind = CALL_##operation, .operation = a}, release_gil)

FUNCTION(linear) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    linear_args a;
    a.weight = next_weight(&in);
    a.scales = next_address(&in);
    a.bias = next_address(&in);
    a.activation = next_int(&in);
    a.rows = next_int(&in);
    a.x = next_matrix(&in);
    a.residual = next_matrix(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(linear, a.rows * a.weight.inputs * a.weight.outputs >= HOLD_GIL_BELOW);
}

FUNCTION(norm) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    norm_args a;
    a.weight = next_address(&in);
    a.bias = next_address(&in);
    a.width = next_int(&in);
    a.eps = next_float(&in);
    a.rows = next_int(&in);
    a.x = next_matrix(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(norm, a.rows * a.width >= HOLD_GIL_BELOW);
}

FUNCTION(rope) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    rope_args a = {0};
    a.tokens = next_int(&in);
    a.heads = next_int(&in);
    a.pool.dim = next_int(&in);
    a.q = next_head_rows(&in);
    a.cos = next_matrix(&in);
    a.sin = next_matrix(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(rope_write_kv, a.tokens * a.heads * a.pool.dim >= HOLD_GIL_BELOW);
}

FUNCTION(rope_write_kv) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    rope_args a;
    a.tokens = next_int(&in);
    a.heads = next_int(&in);
    a.q = next_head_rows(&in);
    a.k = next_head_rows(&in);
    a.v = next_head_rows(&in);
    a.cos = next_matrix(&in);
    a.sin = next_matrix(&in);
    a.pool = next_kv_pool(&in);
    a.slots = next_address(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(rope_write_kv, a.tokens * a.heads * a.pool.dim >= HOLD_GIL_BELOW);
}

FUNCTION(paged_attention) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    paged_args a;
    a.tokens = next_int(&in);
    a.heads = next_int(&in);
    a.q = next_head_rows(&in);
    a.pool = next_kv_pool(&in);
    a.sequences = next_int(&in);
    a.starts = next_address(&in);
    a.context_lens = next_address(&in);
    a.tables = next_address(&in);
    a.table_stride = next_int(&in);
    a.table_width = next_int(&in);
    a.scale = next_float(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(paged_attention, true);
}

FUNCTION(varlen_attention) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    varlen_args a;
    a.tokens = next_int(&in);
    a.heads = next_int(&in);
    a.dim = next_int(&in);
    a.q = next_head_rows(&in);
    a.k = next_head_rows(&in);
    a.v = next_head_rows(&in);
    a.segments = next_int(&in);
    a.starts = next_address(&in);
    a.scale = next_float(&in);
    a.workspace = next_address(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(varlen_attention, true);
}

FUNCTION(penalise) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    penalise_args a;
    a.rows = next_int(&in);
    a.vocabulary = next_int(&in);
    a.logits = next_matrix(&in);
    a.sequences = next_int(&in);
    a.counts = next_address(&in);
    a.counts_stride = next_int(&in);
    a.count_rows = next_address(&in);
    a.repetition = next_address(&in);
    a.frequency = next_address(&in);
    a.presence = next_address(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(penalise, a.rows * a.vocabulary >= HOLD_GIL_BELOW);
}

FUNCTION(sample) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    sample_args a;
    a.rows = next_int(&in);
    a.vocabulary = next_int(&in);
    a.logits = next_matrix(&in);
    a.temperature = next_address(&in);
    a.top_k = next_address(&in);
    a.top_p = next_address(&in);
    a.min_p = next_address(&in);
    a.noise_keys = next_address(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(sample, a.rows * a.vocabulary >= HOLD_GIL_BELOW);
}

FUNCTION(logprobs) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    logprobs_args a;
    a.rows = next_int(&in);
    a.vocabulary = next_int(&in);
    a.logits = next_matrix(&in);
    a.tokens = next_address(&in);
    a.top = next_int(&in);
    a.chosen = next_address(&in);
    a.top_ids = next_address(&in);
    a.top_logprobs = next_address(&in);
    RETURN_RESULT_OF(logprobs, a.rows * a.vocabulary >= HOLD_GIL_BELOW);
}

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
    const void *source = next_address(&in);
    int64_t source_format = next_int(&in);
    if (!finished(&in)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    pack_weight(r->pool, &w, source, source_format);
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

// This CPU's instruction sets, the fastest first. There are at most three.
static int supported_kernels(const kernel_table **tables) {
    int found = 0;
#if defined(__x86_64__)
    // Every CPU with AVX2 and FMA has F16C too.
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
        tables[found++] = &kernels_avx512;
    }
    if (avx2) tables[found++] = &kernels_avx2;
#elif defined(__aarch64__)
    tables[found++] = &kernels_neon;
#endif
    tables[found++] = &kernels_portable;
    return found;
}

FUNCTION(instruction_sets) {
    const kernel_table *tables[3];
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
    const kernel_table *tables[3], *kernels = NULL;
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

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))py_##name, METH_FASTCALL, NULL}

static PyMethodDef methods[] = {
    METHOD(instruction_sets),
    METHOD(create_runtime),
    METHOD(create_recording),
    METHOD(replay),
    METHOD(fits_bf16),
    METHOD(packed_bytes),
    METHOD(pack),
    METHOD(linear),
    METHOD(norm),
    METHOD(rope),
    METHOD(rope_write_kv),
    METHOD(paged_attention),
    METHOD(varlen_attention),
    METHOD(penalise),
    METHOD(sample),
    METHOD(logprobs),
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
