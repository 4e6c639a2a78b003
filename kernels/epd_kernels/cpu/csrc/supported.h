// Which instruction sets this CPU has. The build defines WITH_* for each newer one that it made.
#pragma once

#include "kernels.h"

#define MAX_TABLES 5

#if defined(WITH_AVX_VNNI)
#include <cpuid.h>

// Most versions of clang cannot ask `__builtin_cpu_supports` about it.
static bool has_avx_vnni(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4;
}
#elif defined(WITH_NEON_DOT) && defined(__linux__)
#include <sys/auxv.h>

static bool has_neon_dot(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(WITH_NEON_DOT) && defined(__APPLE__)
static bool has_neon_dot(void) { return true; }
#elif defined(WITH_NEON_DOT)
static bool has_neon_dot(void) { return false; }
#endif

// Lists them, the fastest first, and returns their number.
static int supported_kernels(const kernel_table *tables[MAX_TABLES]) {
    int found = 0;
#if defined(__x86_64__)
    // Every CPU with AVX2 and FMA has F16C too.
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
#ifdef WITH_AVX512_VNNI
        if (__builtin_cpu_supports("avx512vnni")) tables[found++] = &kernels_avx512_vnni;
#endif
        tables[found++] = &kernels_avx512;
    }
#ifdef WITH_AVX_VNNI
    if (avx2 && has_avx_vnni()) tables[found++] = &kernels_avx_vnni;
#endif
    if (avx2) tables[found++] = &kernels_avx2;
#elif defined(__aarch64__)
#ifdef WITH_NEON_DOT
    if (has_neon_dot()) tables[found++] = &kernels_neon_dot;
#endif
    tables[found++] = &kernels_neon;
#endif
    tables[found++] = &kernels_portable;
    return found;
}
