/* out += aᵀb for bfloat16, with exact products and float32 accumulation, which torch lacks on a CPU. */
#include "bfloat16.h"

#ifdef HAVE_BFLOAT16
enum { PAIRS = 128, CACHED = 32 /* panels of b, which all of a passes before the next ones */ };
typedef uint32_t Panel[PAIRS * PANEL];

TARGET static void multiply_panels(Panel a, Panel b, float *out, int64_t rows, int64_t columns,
                                   int64_t stride) {
    const uint32_t mask = columns >= PANEL ? ~0u : (1u << columns) - 1;
    for (int first = 0; first < MIN(rows, PANEL); first += ROWS) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            PREFETCH(out + (first + r) * stride);
            PREFETCH(out + (first + r) * stride + 16);
        }
        Sums sums;
        multiply_words(a + first, 1, PANEL, b, PAIRS, sums);
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int half = 0; half < 2; half++) {
                const __mmask16 lanes = first + r < rows ? (__mmask16)(mask >> 16 * half) : 0;
                float *at = out + (first + r) * stride + 16 * half;
                _mm512_mask_storeu_ps(at, lanes, _mm512_maskz_loadu_ps(lanes, at) + sums[r][half]);
            }
    }
}

EXPORT int quant_has_bfloat16(void) { return __builtin_cpu_supports("avx512bf16") != 0; }

typedef struct {
    const void *a, *b;
    float *out;
    int64_t tokens, m, n, a_count, b_count;
    Panel *panels; /* a's, and then b's unless they are the same */
} Gram;

static void sum_products(void *context, Thread thread) {
    const Gram g = *(Gram *)context;
    const int same = !g.b_count;
    Panel *b_panels = same ? g.panels : g.panels + g.a_count;
    for (int64_t first = 0; first < g.tokens; first += 2 * PAIRS) {
        FOR_SHARE(i, thread, g.a_count + g.b_count) {
            const int64_t width = i < g.a_count ? g.m : g.n, column = (i < g.a_count ? i : i - g.a_count) * PANEL;
            const int64_t at = first * width + column, rows = g.tokens - first;
            const void *x = i < g.a_count ? g.a : g.b;
            pair_rows(g.panels[i], PAIRS, (const uint16_t *)x + at, width, rows, width - column);
        }
        barrier(thread);
        for (int64_t start = 0; start < (same ? g.a_count : g.b_count); start += CACHED)
            for (int64_t i = (same ? start : 0) + thread.index; i < g.a_count; i += thread.count)
                for (int64_t j = start; j < MIN(start + CACHED, same ? i + 1 : g.b_count); j++)
                    multiply_panels(g.panels[i], b_panels[j], g.out + (i * g.n + j) * PANEL,
                                    g.m - i * PANEL, g.n - j * PANEL, g.n);
        barrier(thread);
    }
}

/* a [tokens, m], b [tokens, n], out [m, n]. If a is b, only the lower triangle is complete.
   Each sum runs in token order whatever the threads. Returns 0 if memory ran out. */
EXPORT int quant_gram(const void *a, const void *b, float *out, int64_t tokens, int64_t m,
                      int64_t n, int threads) {
    if (!m || !n) return 1;
    const int same = a == b && m == n;
    const int64_t a_count = (m + PANEL - 1) / PANEL, b_count = same ? 0 : (n + PANEL - 1) / PANEL;
    Panel *panels = aligned_alloc(64, (a_count + b_count) * sizeof(Panel));
    if (!panels) return 0;
    parallel_region(threads, sum_products, &(Gram){a, b, out, tokens, m, n, a_count, b_count, panels});
    free(panels);
    return 1;
}
#else
EXPORT int quant_has_bfloat16(void) { return 0; }
#endif
