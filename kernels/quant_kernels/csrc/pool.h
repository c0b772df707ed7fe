/* The part of threads.c that stands in for OpenMP: workers that last as long as the process. */

enum {
    MOST_THREADS = 256,
    SPINS = 2000, /* some tens of microseconds, which is about what waking a thread costs */
};

static void work(int index);

#ifdef _WIN32
typedef SRWLOCK Mutex;
typedef CONDITION_VARIABLE Condition;
#define lock AcquireSRWLockExclusive
#define unlock ReleaseSRWLockExclusive
#define sleep_on(condition, mutex) SleepConditionVariableSRW(condition, mutex, INFINITE, 0)
#define wake_all WakeAllConditionVariable
#define relax YieldProcessor

static void initialize(Mutex *mutex, Condition *condition) {
    InitializeSRWLock(mutex);
    InitializeConditionVariable(condition);
}

static DWORD WINAPI worker_main(void *index) { return work((int)(intptr_t)index), 0; }

static int start_worker(int index) {
    HANDLE worker = CreateThread(NULL, 0, worker_main, (void *)(intptr_t)index, 0, NULL);
    return worker && (CloseHandle(worker), 1);
}
#else
#include <pthread.h>

typedef pthread_mutex_t Mutex;
typedef pthread_cond_t Condition;
#define lock pthread_mutex_lock
#define unlock pthread_mutex_unlock
#define sleep_on pthread_cond_wait
#define wake_all pthread_cond_broadcast

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void initialize(Mutex *mutex, Condition *condition) {
    pthread_mutex_init(mutex, NULL);
    pthread_cond_init(condition, NULL);
}

static void *worker_main(void *index) { return work((int)(intptr_t)index), NULL; }

static int start_worker(int index) {
    pthread_t worker;
    if (pthread_create(&worker, NULL, worker_main, (void *)(intptr_t)index)) return 0;
    return pthread_detach(worker), 1;
}
#endif

/* Something that happens again and again, and that threads wait for. */
typedef struct {
    Counter times, sleepers;
    Mutex mutex;
    Condition condition;
} Event;

static void reset(Event *event) {
    event->times = event->sleepers = 0;
    initialize(&event->mutex, &event->condition);
}

/* Return once it has happened more than `times` times. */
static void await(Event *event, int64_t times) {
    for (int spin = 0; spin < SPINS; spin++, relax())
        if (load(&event->times) > times) return;
    lock(&event->mutex);
    add(&event->sleepers, 1);
    while (load(&event->times) <= times) sleep_on(&event->condition, &event->mutex);
    add(&event->sleepers, -1);
    unlock(&event->mutex);
}

static void announce(Event *event) {
    add(&event->times, 1);
    if (!load(&event->sleepers)) return;
    lock(&event->mutex);
    wake_all(&event->condition);
    unlock(&event->mutex);
}

static struct {
    Counter callers;             /* the one that finds none here has the pool */
    int workers;                 /* numbered from 1, as the caller is thread 0 */
    void (*body)(void *, Thread);
    void *context;
    int count;
    Event starts[MOST_THREADS];  /* one each, so that a region wakes only the workers that it uses */
    Counter arrived;
    Event all_arrived;
} pool;

#ifndef _WIN32
/* Only the thread that forks lives on in the child, which so starts workers of its own. */
static void forget_workers(void) { pool.callers = pool.arrived = pool.workers = 0; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }
#endif

static void wait_for_all(int count) {
    const int64_t times = load(&pool.all_arrived.times);
    if (add(&pool.arrived, 1) < count - 1) {
        await(&pool.all_arrived, times);
    } else {
        add(&pool.arrived, -count);
        announce(&pool.all_arrived);
    }
}

static void work(int index) {
    for (int64_t regions = 0;; regions++) {
        await(pool.starts + index, regions);
        const Thread thread = {index, pool.count};
        pool.body(pool.context, thread);
        wait_for_all(thread.count);
    }
}

/* Start workers until there are `threads` with the caller, or the system refuses. Returns how many. */
static int grow(int threads) {
    if (!pool.workers) reset(&pool.all_arrived);
    while (pool.workers + 1 < threads && pool.workers + 1 < MOST_THREADS) {
        reset(pool.starts + pool.workers + 1);
        if (!start_worker(pool.workers + 1)) break;
        pool.workers++;
    }
    return threads <= pool.workers ? threads : pool.workers + 1;
}

/* A caller that finds the pool at work runs alone: the cores are taken, and it may be a worker. */
static void run_on_several(int threads, void (*body)(void *, Thread), void *context) {
    if (add(&pool.callers, 1)) {
        add(&pool.callers, -1);
        body(context, (Thread){0, 1});
        return;
    }
    const Thread caller = {0, grow(threads)};
    pool.body = body, pool.context = context, pool.count = caller.count;
    for (int index = 1; index < caller.count; index++) announce(pool.starts + index);
    body(context, caller);
    wait_for_all(caller.count);
    add(&pool.callers, -1);
}
