// An operation together with its arguments, and lists of them that can be run again.
#pragma once

#include <stdlib.h>

#include "kernels.h"

#define AS_KIND(name, type) CALL_##name,
#define AS_MEMBER(name, type) type name;
#define AS_CASE(name, type) case CALL_##name: return kernels->name(pool, &c->name);

typedef struct {
    enum { EACH_OPERATION(AS_KIND) } kind;
    union { EACH_OPERATION(AS_MEMBER) };
} call;

typedef struct {
    call *calls;
    size_t count;
} call_list;

static inline status run_call(const kernel_table *kernels, thread_pool *pool, const call *c) {
    switch (c->kind) { EACH_OPERATION(AS_CASE) }
    __builtin_unreachable();
}

static inline status append_call(call_list *list, const call *c) {
    call *calls = realloc(list->calls, (list->count + 1) * sizeof *calls);
    if (!calls) return NO_MEMORY;
    list->calls = calls;
    list->calls[list->count++] = *c;
    return OK;
}

// Stops at the first call that fails.
static inline status run_calls(const kernel_table *kernels, thread_pool *pool,
                               const call_list *list) {
    status result = OK;
    for (size_t i = 0; i < list->count && result == OK; i++) {
        result = run_call(kernels, pool, &list->calls[i]);
    }
    return result;
}
