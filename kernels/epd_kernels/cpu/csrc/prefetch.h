// Asks for memory before it is needed. What another core has just written can be as far away as
// main memory, so a few rows of activations are worth prefetching too.
#pragma once

#include "vec.h"

// Takes an integer, because the address may lie past the end of an array.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }

INLINE void prefetch_floats(const float *first, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) prefetch((uintptr_t)(first + i));
}

// For data that should not push the rest, such as Python's, out of the caches.
INLINE void prefetch_once(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 0); }

// For choices that have been measured to pay only on AMD's cores.
INLINE bool is_amd(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}
