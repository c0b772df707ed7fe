/* The entry points of the solver's kernels. Each returns 0 if memory ran out. */
#include "kernels.h"

/* The first address in `memory` that starts a cache line. */
static float *aligned(char *memory) { return (float *)(memory + -(uintptr_t)memory % 64); }

EXPORT int quant_gemm(const Kernels *kernels, Gemm *g, int threads) {
    char *memory = malloc((g->rows + g->columns + 192) * GEMM_PANEL * sizeof(float));
    if (!memory) return 0;
    g->scratch = aligned(memory);
    parallel_region(threads, g->in_int16 ? kernels->gemm_int16 : kernels->gemm, g);
    free(memory);
    return 1;
}

EXPORT int quant_sweep(const Kernels *kernels, Sweep *s, int threads) {
    parallel_region(threads, kernels->sweep, s);
    return 1;
}

EXPORT int quant_round(const Kernels *kernels, Rounding *r, int threads) {
    parallel_region(MIN(threads, 1 + r->count / 32768), kernels->round_to_table, r);
    return 1;
}

EXPORT int quant_descend(const Kernels *kernels, Descent *d, int threads) {
    char *memory = calloc(threads * DESCENT_TILE + 16, sizeof(float));
    d->moves = malloc(d->rows * sizeof(Moves));
    const int has_memory = memory && d->moves;
    if (has_memory) {
        d->tiles = aligned(memory);
        parallel_region(threads, kernels->descend, d);
    }
    free(memory);
    free(d->moves);
    return has_memory;
}

EXPORT int quant_search(const Kernels *kernels, Search *s, int threads) {
    const int64_t states = (int64_t)1 << s->state_bits;
    threads = MIN(threads, s->rings);
    s->scratch_length = 2 * states + SEARCH_LENGTH + (s->length + 1) * (states >> s->bits) + 32;
    char *memory = malloc(threads * s->scratch_length * sizeof(int16_t) + 64);
    if (!memory) return 0;
    s->scratch = (int16_t *)aligned(memory);
    parallel_region(threads, kernels->search, s);
    free(memory);
    return 1;
}
