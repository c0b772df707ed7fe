/* Causal attention in bfloat16, with float32 scores. Torch's takes longer than a block's matrices. */
#include "bfloat16.h"

#ifdef HAVE_BFLOAT16
/* 2^x for x ≤ 0, to about 1e-5, which is far finer than the bfloat16 that it becomes. */
TARGET INLINE __m512 power_of_two(__m512 x) {
    x = _mm512_max_ps(_mm512_set1_ps(-200.0f), x); /* in this order a NaN stays one */
    __m512 whole = _mm512_roundscale_ps(x, 0), f = x - whole;
    __m512 p = (((f * 0.009618129f + 0.05583828f) * f + 0.2402265f) * f + 0.6931367f) * f + 1.0f;
    return _mm512_scalef_ps(p, whole);
}

/* Weights for the first `visible` of `span` scores, not yet divided by their sum, which it returns. */
TARGET INLINE float soften(float *scores, uint16_t *weights, int64_t visible, int64_t span, float scale) {
    for (int64_t key = visible; key < span; key++) scores[key] = -INFINITY;
    __m512 largest = _mm512_set1_ps(-INFINITY), total = _mm512_setzero_ps();
    for (int64_t key = 0; key < span; key += 16) largest = _mm512_max_ps(largest, _mm512_load_ps(scores + key));
    const float peak = _mm512_reduce_max_ps(largest), factor = scale * 1.44269504f;
    for (int64_t key = 0; key < span; key += PANEL) {
        __m512 left = power_of_two((_mm512_load_ps(scores + key) - peak) * factor);
        __m512 right = power_of_two((_mm512_load_ps(scores + key + 16) - peak) * factor);
        total += left + right;
        _mm512_store_si512(weights + key, (__m512i)_mm512_cvtne2ps_pbh(right, left));
    }
    return _mm512_reduce_add_ps(total);
}

/* ROWS queries from position `first` on, against panels of keys and of values. */
TARGET static void attend(const uint32_t *queries, const uint32_t *keys, const uint32_t *values,
                          uint16_t *out, int64_t out_stride, float *scores, int64_t first,
                          int64_t length, int64_t width, float scale) {
    const int64_t span = (first / PANEL + 1) * PANEL, pairs = width / 2;
    uint16_t *weights = (uint16_t *)(scores + ROWS * span);
    float totals[ROWS];
    Sums sums;
    for (int64_t key = 0; key < span; key += PANEL) {
        multiply_words(queries, pairs, 1, keys + key * pairs, pairs, sums);
        UNROLL for (int r = 0; r < ROWS; r++) {
            _mm512_store_ps(scores + r * span + key, sums[r][0]);
            _mm512_store_ps(scores + r * span + key + 16, sums[r][1]);
        }
    }
    for (int r = 0; r < ROWS; r++)
        totals[r] = soften(scores + r * span, weights + r * span, first + r + 1, span, scale);
    for (int64_t column = 0; column < width; column += PANEL) {
        multiply_words((uint32_t *)weights, span / 2, 1, values + column * length / 2, span / 2, sums);
        UNROLL for (int r = 0; r < ROWS; r++) {
            __m512bh row = _mm512_cvtne2ps_pbh(sums[r][1] / totals[r], sums[r][0] / totals[r]);
            _mm512_storeu_si512(out + r * out_stride + column, (__m512i)row);
        }
    }
}

/* q [batch, heads, length, width]; k and v the same with `shared` heads; out [batch, length, heads,
   width]. `length` and `width` are multiples of PANEL. Returns 0 if memory ran out. */
EXPORT int quant_attention(const uint32_t *q, const uint32_t *k, const uint16_t *v, uint16_t *out,
                           int64_t batch, int64_t heads, int64_t shared, int64_t length,
                           int64_t width, float scale, int threads) {
    const int64_t pairs = width / 2, size = length * pairs, scratch = ROWS * length * 3 / 2;
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        uint32_t *keys = aligned_alloc(64, (2 * size + scratch) * sizeof(uint32_t));
        int64_t packed = -1;
        failed = !keys;
#pragma omp for schedule(static)
        for (int64_t job = 0; job < 2 * batch * heads; job++) { /* two halves even out odd heads */
            if (failed) continue;
            const int64_t head = job / 2, source = head / (heads / shared);
            uint32_t *values = keys + size;
            if (source != packed) {
                for (int64_t key = 0; key < length; key++)
                    for (int64_t p = 0; p < pairs; p++)
                        keys[(key / PANEL * pairs + p) * PANEL + key % PANEL] = k[source * size + key * pairs + p];
                for (int64_t column = 0; column < width; column += PANEL)
                    pair_rows(values + column * length / 2, length / 2, v + 2 * source * size + column,
                              width, length, PANEL);
                packed = source;
            }
            for (int64_t first = job % 2 * ROWS; first < length; first += 2 * ROWS)
                attend(q + head * size + first * pairs, keys, values,
                       out + ((head / heads * length + first) * heads + head % heads) * width,
                       heads * width, (float *)(values + size), first, length, width, scale);
        }
        free(keys);
    }
    return !failed;
}
#endif
