/* See threads.h. */
#include "threads.h"

#include <stddef.h>

/* A number that threads share. `add` returns what it held before. */
typedef volatile int64_t Counter;
#ifdef _WIN32
#include <windows.h>
#endif
#ifdef __GNUC__
#define add(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_SEQ_CST)
#define load(counter) __atomic_load_n(counter, __ATOMIC_SEQ_CST)
#else
#define add(counter, amount) InterlockedExchangeAdd64(counter, amount)
#define load(counter) ReadAcquire64(counter)
#endif

#ifdef _OPENMP
#include <omp.h>

static void run_on_several(int threads, void (*body)(void *, Thread), void *context) {
#pragma omp parallel num_threads(threads)
    body(context, (Thread){omp_get_thread_num(), omp_get_num_threads()});
}

static void wait_for_all(int count) {
#pragma omp barrier
}
#else
#include "pool.h"
#endif

void parallel_region(int threads, void (*body)(void *context, Thread thread), void *context) {
    if (threads > 1) run_on_several(threads, body, context);
    else body(context, (Thread){0, 1});
}

void barrier(Thread thread) {
    if (thread.count > 1) wait_for_all(thread.count);
}

typedef struct {
    void (*job)(void *, int64_t, int);
    void *context;
    int64_t jobs;
    Counter next;
} Queue;

static void take_jobs(void *context, Thread thread) {
    Queue *queue = context;
    for (int64_t index; (index = add(&queue->next, 1)) < queue->jobs;)
        queue->job(queue->context, index, thread.index);
}

void parallel_for(int threads, int64_t jobs, void (*job)(void *context, int64_t index, int thread),
                  void *context) {
    Queue queue = {job, context, jobs, 0};
    /* Not the lesser of the two: GNU's OpenMP ends the threads that a region leaves out. */
    parallel_region(jobs > 1 ? threads : 1, take_jobs, &queue);
}
