// The caller works through its own job, and workers that happen to be running join in. There is
// no barrier and no lock: a job waits only for tasks that have been started.
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "platform.h"

#define MAX_JOBS 8     // callers at once; any more queue
#define SPIN_NS 50000  // bridges the Python between two operations
#define OWN_CACHE_LINE _Alignas(128)

typedef struct {
    void *data;
    size_t bytes;
} scratch_space;

// The tasks that one thread takes first, so that it reads its weights as one stream.
typedef struct {
    OWN_CACHE_LINE _Atomic int64_t next;
    int64_t end;
} task_range;

// Decrementing a positive `unclaimed` earns one task. The job cannot end before that task does,
// so its other fields are safe to read from then on, and only then.
typedef struct {
    OWN_CACHE_LINE _Atomic int64_t unclaimed;
    _Atomic int64_t unfinished;  // tasks, plus one until the caller sleeps
    OWN_CACHE_LINE task_fn *run;
    const void *context;
    size_t scratch_bytes;
    task_range *ranges;  // [threads]
    atomic_bool failed, in_use;
    scratch_space caller_scratch;
    semaphore finished;
} job;

typedef struct {
    thread_pool *pool;
    int index;
    pthread_t thread;
} worker;

struct thread_pool {
    job jobs[MAX_JOBS];
    int threads, started;
    pid_t process;
    worker *workers;
    atomic_bool stopping;
    OWN_CACHE_LINE atomic_int sleepers;
    semaphore wake;
    OWN_CACHE_LINE semaphore free_jobs;
};

static void *allocate_aligned(size_t bytes) {
    void *data;
    return posix_memalign(&data, 128, bytes) == 0 ? data : NULL;
}

static bool reserve(scratch_space *scratch, size_t bytes) {
    if (bytes <= scratch->bytes) return true;
    free(scratch->data);
    scratch->data = allocate_aligned(bytes);
    scratch->bytes = scratch->data ? bytes : 0;
    return scratch->data != NULL;
}

static bool run_one_task(thread_pool *pool, job *j, int thread, scratch_space *scratch) {
    if (atomic_load(&j->unclaimed) <= 0 || atomic_fetch_sub(&j->unclaimed, 1) <= 0) return false;
    int64_t task;
    for (int i = thread;; i = (i + 1) % pool->threads) {
        task_range *range = &j->ranges[i];
        if (atomic_load(&range->next) >= range->end) continue;
        task = atomic_fetch_add(&range->next, 1);
        if (task < range->end) break;
    }
    if (reserve(scratch, j->scratch_bytes)) {
        j->run(j->context, task, scratch->data);
    } else {
        atomic_store(&j->failed, true);
    }
    if (atomic_fetch_sub(&j->unfinished, 1) == 1) semaphore_give(&j->finished);
    return true;
}

static bool has_work(thread_pool *pool) {
    for (int i = 0; i < MAX_JOBS; i++) {
        if (atomic_load(&pool->jobs[i].unclaimed) > 0) return true;
    }
    return atomic_load(&pool->stopping);
}

static bool remove_sleeper(thread_pool *pool) {
    int sleepers = atomic_load(&pool->sleepers);
    while (sleepers > 0) {
        if (atomic_compare_exchange_weak(&pool->sleepers, &sleepers, sleepers - 1)) return true;
    }
    return false;
}

static void wake_workers(thread_pool *pool, int64_t count) {
    while (count-- > 0 && remove_sleeper(pool)) semaphore_give(&pool->wake);
}

// A worker yields as it polls. On a shared core it then loses its turn between tasks, where
// nobody waits for it, and it never keeps the caller off the core.
static void wait_for_work(thread_pool *pool) {
    for (int64_t deadline = clock_ns() + SPIN_NS; clock_ns() < deadline; sched_yield()) {
        if (has_work(pool)) return;
    }
    atomic_fetch_add(&pool->sleepers, 1);
    // A job posted just before the increment woke nobody.
    if (has_work(pool) && remove_sleeper(pool)) return;
    semaphore_take(&pool->wake);
}

static void *work(void *argument) {
    worker *self = argument;
    thread_pool *pool = self->pool;
    scratch_space scratch = {0};
    float_mode_enter_ieee();
    while (!atomic_load(&pool->stopping)) {
        bool worked = false;
        for (int i = 0; i < MAX_JOBS; i++) {
            worked |= run_one_task(pool, &pool->jobs[i], self->index, &scratch);
        }
        if (!worked) wait_for_work(pool);
    }
    free(scratch.data);
    return NULL;
}

static job *acquire_job(thread_pool *pool) {
    semaphore_take(&pool->free_jobs);
    for (int i = 0;; i = (i + 1) % MAX_JOBS) {
        if (!atomic_exchange(&pool->jobs[i].in_use, true)) return &pool->jobs[i];
    }
}

// Sleeping frees this core for a worker that was preempted in the middle of a task.
static void wait_for_started_tasks(job *j) {
    for (int64_t deadline = clock_ns() + SPIN_NS; clock_ns() < deadline; spin_pause()) {
        if (atomic_load(&j->unfinished) == 1) return;
    }
    if (atomic_fetch_sub(&j->unfinished, 1) != 1) semaphore_take(&j->finished);
}

static bool share(thread_pool *pool, job *j, int64_t count) {
    int64_t threads = pool->threads;
    for (int i = 0; i < threads; i++) {
        int64_t first = (count * i + threads - 1) / threads;
        atomic_store_explicit(&j->ranges[i].next, first, memory_order_relaxed);
        j->ranges[i].end = (count * (i + 1) + threads - 1) / threads;
    }
    atomic_store_explicit(&j->failed, false, memory_order_relaxed);
    atomic_store_explicit(&j->unfinished, count + 1, memory_order_relaxed);
    atomic_store(&j->unclaimed, count);
    wake_workers(pool, count - 1);
    while (run_one_task(pool, j, 0, &j->caller_scratch)) continue;
    wait_for_started_tasks(j);
    return !atomic_load(&j->failed);
}

bool pool_run(thread_pool *pool, task_fn *run, const void *context, int64_t count,
              size_t scratch_bytes) {
    job *j = acquire_job(pool);
    float_mode mode = float_mode_enter_ieee();
    bool ok = reserve(&j->caller_scratch, scratch_bytes);
    if (ok && count > 1 && pool->threads > 1) {
        j->run = run;
        j->context = context;
        j->scratch_bytes = scratch_bytes;
        ok = share(pool, j, count);
    } else if (ok) {
        for (int64_t task = 0; task < count; task++) run(context, task, j->caller_scratch.data);
    }
    float_mode_restore(mode);
    atomic_store(&j->in_use, false);
    semaphore_give(&pool->free_jobs);
    return ok;
}

// Workers block every signal, so that a signal interrupts a thread that can handle it.
static bool start_workers(thread_pool *pool) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    while (pool->started < pool->threads - 1) {
        worker *w = &pool->workers[pool->started];
        *w = (worker){.pool = pool, .index = pool->started + 1};
        if (pthread_create(&w->thread, NULL, work, w) != 0) break;
        pool->started++;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return pool->started == pool->threads - 1;
}

thread_pool *pool_create(int threads) {
    thread_pool *pool = allocate_aligned(sizeof *pool);
    if (!pool) return NULL;
    memset(pool, 0, sizeof *pool);
    pool->threads = threads;
    pool->process = getpid();
    pool->workers = calloc((size_t)threads, sizeof(worker));
    semaphore_init(&pool->wake);
    semaphore_init(&pool->free_jobs);
    bool ok = pool->workers != NULL;
    for (job *j = pool->jobs; j < pool->jobs + MAX_JOBS; j++) {
        j->ranges = allocate_aligned((size_t)threads * sizeof(task_range));
        ok &= j->ranges != NULL;
        semaphore_init(&j->finished);
        semaphore_give(&pool->free_jobs);
    }
    if (ok && start_workers(pool)) return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(thread_pool *pool) {
    if (pool->process != getpid()) return;  // a forked child has no workers to join
    atomic_store(&pool->stopping, true);
    for (int i = 0; i < pool->started; i++) semaphore_give(&pool->wake);
    for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
    for (job *j = pool->jobs; j < pool->jobs + MAX_JOBS; j++) {
        free(j->ranges);
        free(j->caller_scratch.data);
        semaphore_free(&j->finished);
    }
    semaphore_free(&pool->wake);
    semaphore_free(&pool->free_jobs);
    free(pool->workers);
    free(pool);
}

int pool_threads(const thread_pool *pool) { return pool->threads; }
