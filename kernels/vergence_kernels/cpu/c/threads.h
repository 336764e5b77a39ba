// Shares a kernel's tasks between the calling thread and some helpers.
//
// A decode step is hundreds of kernels of some 50 microseconds each. OpenMP would end each with a barrier for every
// thread, asleep or descheduled as it may be. Here the caller starts at once and waits only for tasks that were taken.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "vectors.h"

typedef void Task(const void *job, i64 index);
typedef const char *Refusal;  // what a kernel returns: null, or which of its indices is out of range

enum { WORTH_SHARING = 1 << 15 };  // numbers
enum { PATIENCE_NS = 500000, STACK_BYTES = 8 << 20 };  // an idle helper looks for work this long, and then sleeps

static struct {
    pthread_mutex_t in_use, sleeping;
    pthread_cond_t wake;
    Task *task;
    const void *job;
    i64 count, helpers;
    _Atomic i64 threads, sleepers;
    _Alignas(128) _Atomic i64 untaken;
    _Alignas(128) _Atomic i64 unfinished;
} pool = {.in_use = PTHREAD_MUTEX_INITIALIZER, .sleeping = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

// Takes runs of neighbouring tasks, ever shorter, so that memory is read in long streams and all end together.
static void take_tasks(void) {
    for (i64 left = pool.untaken; left > 0; left = pool.untaken) {
        i64 taken = pieces(left, 2 * pool.threads);
        if (!atomic_compare_exchange_weak(&pool.untaken, &left, left - taken)) continue;
        for (i64 index = 0; index < taken; index++) pool.task(pool.job, pool.count - left + index);
        pool.unfinished -= taken;
    }
}

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (i64)1000000000 + now.tv_nsec;
}

static int has_work(i64 helper) { return pool.untaken > 0 && helper < pool.threads; }

static void *help(void *number) {
    for (i64 helper = (intptr_t)number;; take_tasks()) {
        for (i64 since = nanoseconds(); !has_work(helper) && nanoseconds() - since < PATIENCE_NS;) sched_yield();
        if (has_work(helper)) continue;
        pthread_mutex_lock(&pool.sleeping);
        pool.sleepers++;
        if (!has_work(helper)) do pthread_cond_wait(&pool.wake, &pool.sleeping); while (helper >= pool.threads);
        pool.sleepers--;
        pthread_mutex_unlock(&pool.sleeping);
    }
    return NULL;
}

static int start_helper(i64 number) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int failed = pthread_create(&thread, &attributes, help, (void *)(intptr_t)number);
    pthread_attr_destroy(&attributes);
    return !failed;
}

// Runs `task(job, 0)` to `task(job, count - 1)`. While another engine of the process has the helpers, it does so alone.
static void share(Task *task, const void *job, i64 count, i64 threads) {
    if (threads < 2 || count < 2 || pthread_mutex_trylock(&pool.in_use)) {
        for (i64 index = 0; index < count; index++) task(job, index);
        return;
    }
    pool.task = task, pool.job = job, pool.count = count, pool.threads = threads;
    while (pool.helpers < threads - 1 && start_helper(pool.helpers + 1)) pool.helpers++;
    pool.unfinished = count;
    pool.untaken = count;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.sleeping);
        pthread_mutex_unlock(&pool.sleeping);
        pthread_cond_broadcast(&pool.wake);
    }
    take_tasks();
    for (i64 since = nanoseconds(); pool.unfinished;)
        if (nanoseconds() - since > PATIENCE_NS / 10) sched_yield();  // perhaps to the helper that is waited for
    pthread_mutex_unlock(&pool.in_use);
}

// A task for each row, shared only if there is enough to do.
INLINE void share_rows(Task *task, const void *job, i64 rows, i64 width, i64 threads) {
    share(task, job, rows, rows * width < WORTH_SHARING ? 1 : threads);
}
