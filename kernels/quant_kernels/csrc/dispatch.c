/* The entry points: each picks an instruction set's kernels and shares the work among threads. */
#include "kernels.h"

/* The kernels of the named instruction set, or NULL if this build or this processor lacks it. */
EXPORT const Kernels *quant_kernels(const char *name) {
#ifdef HAVE_X86
    if (!strcmp(name, "avx512_vnni") && __builtin_cpu_supports("avx512vnni") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return &kernels_avx512;
    if (!strcmp(name, "avx2") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &kernels_avx2;
#endif
#ifdef HAVE_NEON
    if (!strcmp(name, "neon")) return &kernels_neon;
#endif
    return strcmp(name, "portable") ? NULL : &kernels_portable;
}

EXPORT int quant_is_threaded(void) {
#ifdef _OPENMP
    return 1;
#else
    return 0;
#endif
}

/* y [batch, tiles * TILE] = x [batch, inputs] times the weight. Returns 0 if memory ran out. */
EXPORT int quant_matmul(const Kernels *kernels, const Weight *w, const float *x, float *y,
                        int64_t batch, int threads) {
    const int64_t steps = w->groups * w->steps;
    Step *rounded = malloc(CHUNK * steps * sizeof(Step));
    if (!rounded) return 0;
#pragma omp parallel num_threads(threads)
    for (int64_t first = 0; first < batch; first += CHUNK) {
        const int64_t count = MIN(CHUNK, batch - first);
#pragma omp for schedule(static)
        for (int64_t row = 0; row < count; row++)
            kernels->round_row(w, x + (first + row) * w->inputs, rounded + row * steps);
#pragma omp for schedule(static)
        for (int share = 0; share < threads; share++)
            kernels->multiply_tiles(w, w->tiles * share / threads, w->tiles * (share + 1) / threads,
                                    rounded, count, y + first * w->tiles * TILE);
    }
    free(rounded);
    return 1;
}

/* Fetch every cache line and do nothing else, which measures the memory's bandwidth. */
EXPORT int quant_read(const uint8_t *bytes, int64_t count, int threads) {
    enum { STREAMS = 8 };
    const int64_t length = (count / STREAMS - 1024) / 64 * 64; /* the gap spreads them over cache sets */
    int seen = 0;
#pragma omp parallel for schedule(static) num_threads(threads) reduction(| : seen)
    for (int64_t i = 0; i < length; i += 64)
        UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            PREFETCH(bytes + stream * length + i + 1024);
            seen |= bytes[stream * length + i];
        }
    return seen;
}

EXPORT void quant_sweep(const Kernels *kernels, const Sweep *s, int threads) {
    const int64_t strips = (s->rows + SWEEP_STRIP - 1) / SWEEP_STRIP;
    const int64_t each = s->trials ? s->trials : 1;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t job = 0; job < strips * each; job++)
        kernels->sweep_strip(s, job / each * SWEEP_STRIP, s->trials ? job % each : -1);
}
