// What the thread pool needs from the operating system and the processor.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

// Semaphores rather than condition variables, whose signal can wait for a preempted thread.
#ifdef __APPLE__
#include <dispatch/dispatch.h>

typedef dispatch_semaphore_t semaphore;
static inline void semaphore_init(semaphore *s) { *s = dispatch_semaphore_create(0); }
static inline void semaphore_free(semaphore *s) { dispatch_release(*s); }
static inline void semaphore_give(semaphore *s) { dispatch_semaphore_signal(*s); }
static inline void semaphore_take(semaphore *s) {
    dispatch_semaphore_wait(*s, DISPATCH_TIME_FOREVER);
}
#else
#include <errno.h>
#include <semaphore.h>

typedef sem_t semaphore;
static inline void semaphore_init(semaphore *s) { sem_init(s, 0, 0); }
static inline void semaphore_free(semaphore *s) { sem_destroy(s); }
static inline void semaphore_give(semaphore *s) { sem_post(s); }
static inline void semaphore_take(semaphore *s) {
    while (sem_wait(s) != 0 && errno == EINTR) continue;
}
#endif

static inline int64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

// Entering IEEE mode returns the mode to restore afterwards.
#if defined(__x86_64__)
#include <xmmintrin.h>

typedef unsigned float_mode;
static inline void float_mode_restore(float_mode mode) { _mm_setcsr(mode); }
static inline float_mode float_mode_enter_ieee(void) {
    float_mode mode = _mm_getcsr();
    _mm_setcsr(0x1f80);
    return mode;
}
static inline void spin_pause(void) { _mm_pause(); }
#elif defined(__aarch64__)
typedef uint64_t float_mode;
static inline void float_mode_restore(float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
static inline float_mode float_mode_enter_ieee(void) {
    float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    float_mode_restore(0);
    return mode;
}
static inline void spin_pause(void) { __asm__ volatile("isb"); }
#else
#include <fenv.h>

typedef fenv_t float_mode;
static inline void float_mode_restore(float_mode mode) { fesetenv(&mode); }
static inline float_mode float_mode_enter_ieee(void) {
    float_mode mode;
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    return mode;
}
static inline void spin_pause(void) {}
#endif
