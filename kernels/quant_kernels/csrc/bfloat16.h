/* The bfloat16 matmul, accumulated in float32, that gram.c and attention.c share. */
#pragma once
#include "kernels.h"

#if defined(HAVE_X86) && (__GNUC__ >= 11 || __clang_major__ >= 17)
#define HAVE_BFLOAT16 1
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")))
enum { ROWS = 8, PANEL = 32 };
typedef __m512 Sums[ROWS][2]; /* ROWS × PANEL */

/* Words hold two neighbours along the summed dimension, as the dot instruction takes them.
   sums[r][c] = Σ_p a[r * a_row + p * a_pair] · b[p * PANEL + c], over `pairs` words p. */
TARGET INLINE void multiply_words(const uint32_t *a, int64_t a_row, int64_t a_pair,
                                  const uint32_t *b, int64_t pairs, Sums sums) {
    UNROLL for (int r = 0; r < ROWS; r++) sums[r][0] = sums[r][1] = _mm512_setzero_ps();
    for (int64_t pair = 0; pair < pairs; pair++, a += a_pair, b += PANEL) {
        __m512bh left = (__m512bh)_mm512_loadu_si512(b), right = (__m512bh)_mm512_loadu_si512(b + 16);
        UNROLL for (int r = 0; r < ROWS; r++) {
            __m512bh value = (__m512bh)_mm512_set1_epi32((int)a[r * a_row]);
            sums[r][0] = _mm512_dpbf16_ps(sums[r][0], left, value);
            sums[r][1] = _mm512_dpbf16_ps(sums[r][1], right, value);
        }
    }
}

/* Words [pairs, PANEL] from the first columns of x [rows, columns], two rows to a word.
   Zeros stand for what lies outside x. */
TARGET static void pair_rows(uint32_t *panel, int64_t pairs, const uint16_t *x, int64_t stride,
                             int64_t rows, int64_t columns) {
    for (int64_t pair = 0; pair < pairs; pair++)
        for (int half = 0; half < PANEL; half += 16) {
            const int64_t left = columns - half;
            const __mmask16 mask = left >= 16 ? 0xffff : left > 0 ? (1 << left) - 1 : 0;
            const uint16_t *at = x + 2 * pair * stride + half;
            __m256i even = _mm256_maskz_loadu_epi16(2 * pair < rows ? mask : 0, at);
            __m256i odd = _mm256_maskz_loadu_epi16(2 * pair + 1 < rows ? mask : 0, at + stride);
            __m512i high = _mm512_slli_epi32(_mm512_cvtepu16_epi32(odd), 16);
            _mm512_storeu_si512(panel + pair * PANEL + half,
                                _mm512_or_si512(_mm512_cvtepu16_epi32(even), high));
        }
}
#endif
