/* Holds threads.h to its promises. Prints the first that is broken, and exits with 1. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "threads.h"

#define CHECK(claim) ((claim) ? (void)0 : (printf("line %d: %s\n", __LINE__, #claim), exit(1)))

enum { THREADS = 4, JOBS = 50 };

/* No job ends before all have begun, so this hangs unless each has a thread of its own. */
static void meet(void *begun, int64_t index, int thread) {
    atomic_fetch_add((atomic_int *)begun, 1);
    while (atomic_load((atomic_int *)begun) < THREADS) sched_yield();
}

static void run_at_once(void) { parallel_for(THREADS, THREADS, meet, &(atomic_int){0}); }

typedef struct {
    int threads, is_nested, runs[JOBS], by_thread[THREADS];
} Tally;

static void run_each_once(int threads, int jobs, int is_nested);

static void count(void *context, int64_t index, int thread) {
    Tally *tally = context;
    CHECK(0 <= thread && thread < tally->threads);
    tally->runs[index]++, tally->by_thread[thread]++;
    if (!tally->is_nested && !index) run_each_once(2, 5, 1);
}

static void run_each_once(int threads, int jobs, int is_nested) {
    Tally tally = {threads, is_nested};
    parallel_for(threads, jobs, count, &tally);
    int total = 0;
    for (int index = 0; index < JOBS; index++) CHECK(tally.runs[index] == (index < jobs));
    for (int thread = 0; thread < THREADS; thread++) total += tally.by_thread[thread];
    CHECK(total == jobs);
}

static void take_steps(void *context, Thread thread) {
    int *items = context;
    for (int step = 1; step < 4; step++) {
        FOR_SHARE(item, thread, JOBS) items[item]++;
        barrier(thread);
        for (int item = 0; item < JOBS; item++) CHECK(items[item] == step);
        barrier(thread);
    }
}

static void *call_often(void *unused) {
    for (int round = 0; round < 40; round++) {
        run_each_once(1 + round % THREADS, round, 0);
        parallel_region(1 + round % THREADS, take_steps, (int[JOBS]){0});
    }
    return NULL;
}

int main(int count, char **arguments) {
    alarm(120);
    run_at_once();
    call_often(NULL);
    pthread_t callers[3];
    for (int i = 0; i < 3; i++) pthread_create(callers + i, NULL, call_often, NULL);
    if (count > 1 && !strcmp(arguments[1], "fork")) { /* while those are at work */
        if (!fork()) alarm(120), run_at_once(), call_often(NULL), _exit(0);
        int status;
        CHECK(wait(&status) > 0 && status == 0);
    }
    for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
    run_at_once();
    return 0;
}
