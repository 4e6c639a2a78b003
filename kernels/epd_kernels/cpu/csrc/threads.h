// A thread pool for cores that other processes use too.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct thread_pool thread_pool;

// `scratch` is the running thread's own, aligned to 64 bytes and uninitialised.
typedef void task_fn(const void *context, int64_t task, void *scratch);

// `threads` counts the caller. Returns null if the system refuses.
thread_pool *pool_create(int threads);
void pool_destroy(thread_pool *);
int pool_threads(const thread_pool *);

// Runs tasks 0 to `count - 1`, each once, rounding to nearest and keeping subnormals whatever the
// caller's floating-point mode. A thread tends to get consecutive tasks. Several threads may call
// at once. Returns false if scratch memory ran out.
bool pool_run(thread_pool *, task_fn *, const void *context, int64_t count, size_t scratch_bytes);
