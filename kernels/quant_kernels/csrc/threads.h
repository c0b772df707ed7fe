/* How every kernel shares its work among threads: OpenMP's in a build that has it, and otherwise a
   pool of our own. A call may get fewer threads than it asks for, so no result may depend on their
   number. Calls may come from several threads at once, and from inside another call. */
#pragma once
#include <stdint.h>

/* Run job(context, index, thread) for each index below `jobs`, and return when all are done. Jobs
   are handed out in order, to whichever thread is free. `thread` is below `threads`, and no two
   running jobs of a call have the same, so it can pick scratch memory. */
void parallel_for(int threads, int64_t jobs, void (*job)(void *context, int64_t index, int thread),
                  void *context);

/* One of the `count` threads of a parallel region. */
typedef struct {
    int index, count;
} Thread;

/* Run body(context, thread) once on each of at most `threads` threads. For many short steps with a
   `barrier` between them, where starting a `parallel_for` for each would cost too much. */
void parallel_region(int threads, void (*body)(void *context, Thread thread), void *context);

/* Wait until every thread of the region has come this far. */
void barrier(Thread thread);

/* A thread's even share of n items is from `share_start` to below `share_end`. */
static inline int64_t share_start(Thread t, int64_t n) { return n * t.index / t.count; }
static inline int64_t share_end(Thread t, int64_t n) { return n * (t.index + 1) / t.count; }

#define FOR_SHARE(item, thread, n) \
    for (int64_t item = share_start(thread, n), item##_end = share_end(thread, n); item < item##_end; item++)
