/* out += aᵀb for bfloat16 a and b, with exact products and float32 sums, which torch lacks on a CPU. */
#include "kernels.h"

#if defined(HAVE_X86) && (__GNUC__ >= 11 || __clang_major__ >= 17)
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))
enum { PANEL = 32, PAIRS = 128, ROWS = 8 };
typedef uint32_t Panel[PAIRS][PANEL]; /* two tokens to a word, as the dot instruction takes them */

TARGET static void fill_panel(Panel panel, const uint16_t *x, int64_t tokens, int64_t width,
                              int64_t first_column) {
    for (int64_t pair = 0; pair < PAIRS; pair++)
        for (int half = 0; half < PANEL; half += 16) {
            const int64_t left = width - first_column - half;
            const __mmask16 mask = left >= 16 ? 0xffff : left > 0 ? (1 << left) - 1 : 0;
            const uint16_t *at = x + 2 * pair * width + first_column + half;
            __m256i even = _mm256_maskz_loadu_epi16(2 * pair < tokens ? mask : 0, at);
            __m256i odd = _mm256_maskz_loadu_epi16(2 * pair + 1 < tokens ? mask : 0, at + width);
            __m512i high = _mm512_slli_epi32(_mm512_cvtepu16_epi32(odd), 16);
            _mm512_storeu_si512(panel[pair] + half, _mm512_or_si512(_mm512_cvtepu16_epi32(even), high));
        }
}

TARGET static void multiply_panels(Panel a, Panel b, float *out, int64_t rows, int64_t columns,
                                   int64_t stride) {
    const uint32_t mask = columns >= PANEL ? ~0u : (1u << columns) - 1;
    for (int first = 0; first < MIN(rows, PANEL); first += ROWS) {
        __m512 sums[ROWS][2] = {0};
        UNROLL for (int r = 0; r < ROWS; r++) {
            PREFETCH(out + (first + r) * stride);
            PREFETCH(out + (first + r) * stride + 16);
        }
        for (int pair = 0; pair < PAIRS; pair++) {
            __m512bh left = (__m512bh)_mm512_loadu_si512(b[pair]);
            __m512bh right = (__m512bh)_mm512_loadu_si512(b[pair] + 16);
            UNROLL for (int r = 0; r < ROWS; r++) {
                __m512bh value = (__m512bh)_mm512_set1_epi32((int)a[pair][first + r]);
                sums[r][0] = _mm512_dpbf16_ps(sums[r][0], left, value);
                sums[r][1] = _mm512_dpbf16_ps(sums[r][1], right, value);
            }
        }
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int half = 0; half < 2; half++) {
                const __mmask16 lanes = first + r < rows ? (__mmask16)(mask >> 16 * half) : 0;
                float *at = out + (first + r) * stride + 16 * half;
                _mm512_mask_storeu_ps(at, lanes, _mm512_maskz_loadu_ps(lanes, at) + sums[r][half]);
            }
    }
}

EXPORT int quant_has_gram(void) { return __builtin_cpu_supports("avx512bf16") != 0; }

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
            if (i < a_count) fill_panel(a_panels[i], a + first * m, tokens - first, m, i * PANEL);
            else fill_panel(a_panels[i], b + first * n, tokens - first, n, (i - a_count) * PANEL);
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
EXPORT int quant_has_gram(void) { return 0; }
#endif
