/* out += aᵀb for bfloat16 a and b, with exact products and float32 sums, which torch lacks on a CPU. */
#include "bfloat16.h"

#ifdef HAVE_BFLOAT16
enum { PAIRS = 128 };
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

/* a [tokens, m], b [tokens, n], out [m, n]. If a is b, only the lower triangle is complete.
   Each sum runs in token order whatever the threads. Returns 0 if memory ran out. */
EXPORT int quant_gram(const uint16_t *a, const uint16_t *b, float *out, int64_t tokens, int64_t m,
                      int64_t n, int threads) {
    const int same = a == b && m == n;
    const int64_t a_count = (m + PANEL - 1) / PANEL, b_count = same ? 0 : (n + PANEL - 1) / PANEL;
    Panel *a_panels = aligned_alloc(64, (a_count + b_count) * sizeof(Panel));
    if (!a_panels) return 0;
    Panel *b_panels = same ? a_panels : a_panels + a_count;
#pragma omp parallel num_threads(threads)
    for (int64_t first = 0; first < tokens; first += 2 * PAIRS) {
#pragma omp for schedule(static)
        for (int64_t i = 0; i < a_count + b_count; i++) {
            const int64_t width = i < a_count ? m : n, column = (i < a_count ? i : i - a_count) * PANEL;
            const uint16_t *x = (i < a_count ? a : b) + first * width + column;
            pair_rows(a_panels[i], PAIRS, x, width, tokens - first, width - column);
        }
#pragma omp for schedule(static, 1)
        for (int64_t i = 0; i < a_count; i++)
            for (int64_t j = 0; j < (same ? i + 1 : b_count); j++)
                multiply_panels(a_panels[i], b_panels[j], out + (i * n + j) * PANEL,
                                m - i * PANEL, n - j * PANEL, n);
    }
    free(a_panels);
    return 1;
}
#else
EXPORT int quant_has_bfloat16(void) { return 0; }
#endif
