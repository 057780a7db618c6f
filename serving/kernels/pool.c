/* A work-stealing thread pool for tasks of microseconds, on a machine that may be busy.

   An OpenMP barrier waits for every thread, so one that is descheduled stalls all the others, thousands of times in a
   reply. Here the caller waits only for tasks that were started: each thread has a share, and one that runs out steals
   from the far end of another's. Waiting spins briefly and then sleeps. A thread can still be descheduled in the middle
   of a task; when that costs more than the workers save, the caller works alone for a while. */
#define _GNU_SOURCE
#include "kernels.h"

#ifdef HAVE_KERNELS
#include <immintrin.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

enum { MAX_THREADS = 256 };
/* In nanoseconds. */
enum { SPIN = 100000, TRIAL = 60000000, MIN_ALONE = 60000000, MAX_ALONE = 2000000000 };

/* A counter that threads can wait on. */
typedef struct {
    _Alignas(64) atomic_size_t value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Counter;
#define COUNTER {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER}

static Counter jobs_started = COUNTER, tasks_done = COUNTER;
/* The tasks left in each thread's share: the first in the low half, the end in the high half. */
static struct {
    _Alignas(64) _Atomic uint64_t range;
} shares[MAX_THREADS];
static atomic_size_t thread_count = 1;
static pthread_mutex_t caller_lock = PTHREAD_MUTEX_INITIALIZER;
/* Workers read these only after taking a task, when the job cannot end. */
static Task current_task;
static const void *current_context;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void advance(Counter *counter, size_t amount) {
    atomic_fetch_add(&counter->value, amount);
    if (atomic_load(&counter->sleepers)) {
        pthread_mutex_lock(&counter->lock);
        pthread_mutex_unlock(&counter->lock);
        pthread_cond_broadcast(&counter->changed);
    }
}

static void wait_for(Counter *counter, size_t wanted) {
    int64_t deadline = 0;
    for (unsigned turn = 1; atomic_load(&counter->value) < wanted; turn++) {
        _mm_pause();
        if (turn % 32) continue;
        if (!deadline) deadline = nanoseconds() + SPIN;
        if (nanoseconds() < deadline) continue;
        pthread_mutex_lock(&counter->lock);
        atomic_fetch_add(&counter->sleepers, 1);
        while (atomic_load(&counter->value) < wanted) pthread_cond_wait(&counter->changed, &counter->lock);
        atomic_fetch_sub(&counter->sleepers, 1);
        pthread_mutex_unlock(&counter->lock);
    }
}

static bool take_task(size_t share, bool from_front, size_t *index) {
    uint64_t range = atomic_load(&shares[share].range);
    for (;;) {
        uint32_t first = (uint32_t)range, end = range >> 32;
        if (first >= end) return false;
        *index = from_front ? first : end - 1;
        uint64_t rest = from_front ? range + 1 : range - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&shares[share].range, &range, rest)) return true;
    }
}

static void work(size_t self) {
    size_t threads = atomic_load(&thread_count), done = 0, index;
    for (size_t offset = 0; offset < threads; offset++)
        for (; take_task((self + offset) % threads, offset == 0, &index); done++) current_task(current_context, index);
    if (done) advance(&tasks_done, done);
}

#ifdef __linux__
static atomic_int callers_core = -1;

static void note_callers_core(void) {
    int core = sched_getcpu();
    if (callers_core != core) callers_core = core;
}

/* Linux tends to wake a thread on its waker's core. The two then take turns there, for seconds, beside an idle core. */
static void leave_callers_core(void) {
    int core = sched_getcpu();
    cpu_set_t allowed, others;
    if (core < 0 || core != callers_core || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    if ((size_t)CPU_COUNT(&allowed) < thread_count) return;
    others = allowed;
    CPU_CLR(core, &others);
    if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
static void note_callers_core(void) {}
static void leave_callers_core(void) {}
#endif

static void *worker(void *self) {
    for (;;) {
        size_t seen = atomic_load(&jobs_started.value);
        leave_callers_core();
        work((size_t)self);
        wait_for(&jobs_started, seen + 1);
    }
    return NULL;
}

void pool_grow(size_t threads) {
    pthread_mutex_lock(&caller_lock);
    for (size_t self = thread_count; self < min_size(threads, MAX_THREADS); self++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, worker, (void *)self)) break;
        pthread_detach(thread);
        thread_count = self + 1;
    }
    pthread_mutex_unlock(&caller_lock);
}

/* The caller's working and waiting time in the current trial of the workers, and when the next trial may start. */
static int64_t worked, waited, alone_until;
/* Doubles while trials fail, so that a blip costs little and so do the trials on a machine that stays busy. */
static int64_t alone_for = MIN_ALONE;

static void update_backoff(size_t workers, int64_t now) {
    if (worked + waited < TRIAL) return;
    /* A worker saves at most as long as the caller has worked, and on a busy machine about a third of that. */
    if (waited > worked * (int64_t)workers / 3) {
        alone_until = now + alone_for;
        if (alone_for <= MAX_ALONE / 2) alone_for *= 2;
    } else if (alone_for > MIN_ALONE) {
        alone_for /= 2;
    }
    worked = waited = 0;
}

static void run_in_parallel(Task task, const void *context, size_t count, int64_t started) {
    size_t threads = thread_count, all_done = atomic_load(&tasks_done.value) + count;
    current_task = task;
    current_context = context;
    for (size_t i = 0; i < threads; i++)
        atomic_store(&shares[i].range, (uint64_t)(count * (i + 1) / threads) << 32 | count * i / threads);
    note_callers_core();
    advance(&jobs_started, 1);
    work(0);
    int64_t out_of_tasks = nanoseconds();
    wait_for(&tasks_done, all_done);
    int64_t now = nanoseconds();
    worked += out_of_tasks - started;
    waited += now - out_of_tasks;
    update_backoff(threads - 1, now);
}

void pool_run(Task task, const void *context, size_t count) {
    if (count > 1 && thread_count > 1) {
        pthread_mutex_lock(&caller_lock);
        int64_t now = nanoseconds();
        bool together = now >= alone_until;
        if (together) run_in_parallel(task, context, count, now);
        pthread_mutex_unlock(&caller_lock);
        if (together) return;
    }
    for (size_t index = 0; index < count; index++) task(context, index);
}
#endif
