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

/* Panels of x [length, 2 * pairs], for sums along its rows. */
TARGET static void pack_across(uint32_t *panels, const uint32_t *x, int64_t length, int64_t pairs) {
    for (int64_t row = 0; row < length; row++)
        for (int64_t p = 0; p < pairs; p++)
            panels[(row / PANEL * pairs + p) * PANEL + row % PANEL] = x[row * pairs + p];
}

/* Panels of x [length, head_dim], for sums along its columns. */
TARGET static void pack_down(uint32_t *panels, const void *x, int64_t length, int64_t head_dim) {
    for (int64_t column = 0; column < head_dim; column += PANEL)
        pair_rows(panels + column * length / 2, length / 2, (const uint16_t *)x + column, head_dim, length, PANEL);
}

/* Weights for the first `visible` of `span` scores, not yet divided by their sum, which it returns. */
TARGET INLINE float soften(float *scores, uint16_t *weights, int64_t visible, int64_t span,
                           float scale, float *log_total) {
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
    const float sum = _mm512_reduce_add_ps(total);
    *log_total = peak * factor + log2f(sum);
    return sum;
}

/* ROWS queries from position `first` on, against panels of keys and of values. */
TARGET static void attend(const uint32_t *queries, const uint32_t *keys, const uint32_t *values,
                          uint16_t *out, int64_t out_stride, float *scores, int64_t first,
                          int64_t length, int64_t head_dim, float scale, float *logsumexp) {
    const int64_t span = (first / PANEL + 1) * PANEL, pairs = head_dim / 2;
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
        totals[r] = soften(scores + r * span, weights + r * span, first + r + 1, span, scale, logsumexp + r);
    for (int64_t column = 0; column < head_dim; column += PANEL) {
        multiply_words((uint32_t *)weights, span / 2, 1, values + column * length / 2, span / 2, sums);
        UNROLL for (int r = 0; r < ROWS; r++) {
            __m512bh row = _mm512_cvtne2ps_pbh(sums[r][1] / totals[r], sums[r][0] / totals[r]);
            _mm512_storeu_si512(out + r * out_stride + column, (__m512i)row);
        }
    }
}

/* The arguments of either pass, and `each` words of scratch memory for each thread. */
typedef struct {
    const uint32_t *q, *k, *v, *slope;
    const float *deltas;
    void *out;
    float *logsumexp;
    int64_t batch, heads, kv_heads, length, head_dim;
    float scale;
    int64_t each;
    uint32_t *scratch;
} Call;

/* Run `body` on two jobs a head, which evens out odd heads. Returns 0 if memory ran out. */
static int run(Call *call, void (*body)(void *, Thread), int threads) {
    call->scratch = aligned_alloc(64, threads * call->each * sizeof(uint32_t));
    if (!call->scratch) return 0;
    parallel_region(threads, body, call);
    free(call->scratch);
    return 1;
}

TARGET static void forward(void *context, Thread thread) {
    const Call *c = context;
    const int64_t heads = c->heads, length = c->length, head_dim = c->head_dim;
    const int64_t pairs = head_dim / 2, size = length * pairs;
    uint32_t *keys = c->scratch + thread.index * c->each, *values = keys + size;
    int64_t packed = -1;
    FOR_SHARE(job, thread, 2 * c->batch * heads) {
        const int64_t head = job / 2, source = head / (heads / c->kv_heads);
        if (source != packed) {
            pack_across(keys, c->k + source * size, length, pairs);
            pack_down(values, c->v + source * size, length, head_dim);
            packed = source;
        }
        for (int64_t first = job % 2 * ROWS; first < length; first += 2 * ROWS)
            attend(c->q + head * size + first * pairs, keys, values,
                   (uint16_t *)c->out + ((head / heads * length + first) * heads + head % heads) * head_dim,
                   heads * head_dim, (float *)(values + size), first, length, head_dim, c->scale,
                   c->logsumexp + head * length + first);
    }
}

/* q [batch, heads, length, head_dim]; k and v the same with `kv_heads` heads; out [batch, length, heads,
   head_dim]; logsumexp [batch, heads, length], to base 2. `length` and `head_dim` are multiples of PANEL.
   Returns 0 if memory ran out. */
EXPORT int quant_attention(const uint32_t *q, const uint32_t *k, const uint32_t *v, uint16_t *out,
                           float *logsumexp, int64_t batch, int64_t heads, int64_t kv_heads, int64_t length,
                           int64_t head_dim, float scale, int threads) {
    Call call = {q, k, v, NULL, NULL, out, logsumexp, batch, heads, kv_heads, length, head_dim, scale,
                 length * head_dim + ROWS * length * 3 / 2};
    return run(&call, forward, threads);
}

/* One side of a head: queries and the output's gradient, or keys and values. */
typedef struct {
    const uint32_t *rows[2];
    uint32_t *across[2], *down[2];
} Side;

/* out [ROWS, head_dim] = factor · weights [ROWS, low to high] times those rows of `down`. */
TARGET static void weigh_rows(float *out, const uint16_t *weights, const uint32_t *down, int64_t low,
                              int64_t high, int64_t length, int64_t head_dim, float factor) {
    Sums sums;
    for (int64_t column = 0; column < head_dim; column += PANEL) {
        multiply_words((const uint32_t *)(weights + low), length / 2, 1,
                       down + (column * length + low * PANEL) / 2, (high - low) / 2, sums);
        UNROLL for (int r = 0; r < ROWS; r++) {
            _mm512_storeu_ps(out + r * head_dim + column, sums[r][0] * factor);
            _mm512_storeu_ps(out + r * head_dim + column + 16, sums[r][1] * factor);
        }
    }
}

/* P and dS = P (dP − δ) between ROWS positions of `own` from `first` on, and positions `low` to
   `high` of `other`: each [ROWS, length]. They are computed once from each side, which costs less
   than transposing them. */
TARGET static void score_gradients(const Side *own, const Side *other, int by_query, int64_t first,
                                   int64_t low, int64_t high, int64_t length, int64_t pairs,
                                   const float *logsumexp, const float *deltas, float scale,
                                   uint16_t *p, uint16_t *ds) {
    const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    Sums scores, slopes;
    for (int64_t at = low; at < high; at += PANEL) {
        multiply_words(own->rows[0] + first * pairs, pairs, 1, other->across[0] + at * pairs, pairs, scores);
        multiply_words(own->rows[1] + first * pairs, pairs, 1, other->across[1] + at * pairs, pairs, slopes);
        for (int r = 0; r < ROWS; r++) {
            for (int half = 0; half < 2; half++) {
                const int64_t column = at + 16 * half;
                const __m512i diagonal = _mm512_set1_epi32((int)(first + r - column));
                const __mmask16 visible = by_query ? _mm512_cmple_epi32_mask(lanes, diagonal)
                                                   : _mm512_cmpge_epi32_mask(lanes, diagonal);
                const __m512 total = by_query ? _mm512_set1_ps(logsumexp[first + r]) : _mm512_loadu_ps(logsumexp + column);
                const __m512 delta = by_query ? _mm512_set1_ps(deltas[first + r]) : _mm512_loadu_ps(deltas + column);
                scores[r][half] = _mm512_maskz_mov_ps(visible, power_of_two(scores[r][half] * (scale * 1.44269504f) - total));
                slopes[r][half] = scores[r][half] * (slopes[r][half] - delta);
            }
            _mm512_storeu_si512(p + r * length + at, (__m512i)_mm512_cvtne2ps_pbh(scores[r][1], scores[r][0]));
            _mm512_storeu_si512(ds + r * length + at, (__m512i)_mm512_cvtne2ps_pbh(slopes[r][1], slopes[r][0]));
        }
    }
}

TARGET static void backward(void *context, Thread thread) {
    const Call *c = context;
    const int64_t length = c->length, head_dim = c->head_dim, heads = c->batch * c->heads;
    const int64_t pairs = head_dim / 2, size = length * pairs, all = 2 * size * heads;
    uint32_t *memory = c->scratch + thread.index * c->each;
    FOR_SHARE(job, thread, 2 * heads) {
        const int64_t head = job / 2, source = head / (c->heads / c->kv_heads);
        const int by_query = job % 2;
        Side queries = {.rows = {c->q + head * size, c->slope + head * size}};
        Side keys = {.rows = {c->k + source * size, c->v + source * size}};
        Side *own = by_query ? &queries : &keys, *other = by_query ? &keys : &queries;
        for (int i = 0; i < 2; i++) {
            pack_across(other->across[i] = memory + i * size, other->rows[i], length, pairs);
            pack_down(other->down[i] = memory + (2 + i) * size, other->rows[i], length, head_dim);
        }
        uint16_t *p = (uint16_t *)(memory + 4 * size), *ds = p + ROWS * length;
        for (int64_t first = 0; first < length; first += ROWS) {
            const int64_t edge = first / PANEL * PANEL;
            const int64_t low = by_query ? 0 : edge, high = by_query ? edge + PANEL : length;
            float *out = (float *)c->out + (head * length + first) * head_dim;
            score_gradients(own, other, by_query, first, low, high, length, pairs,
                            c->logsumexp + head * length, c->deltas + head * length, c->scale, p, ds);
            weigh_rows(by_query ? out : out + all, ds, other->down[0], low, high, length, head_dim, c->scale);
            if (!by_query) weigh_rows(out + 2 * all, p, other->down[1], low, high, length, head_dim, 1.0f);
        }
    }
}

/* The backward pass. `slope` is the output's gradient, laid out like q, and `deltas` its product with
   the output. `gradients` [3, batch, heads, length, head_dim] receives each head's for q, k and v. */
EXPORT int quant_attention_backward(const uint32_t *q, const uint32_t *k, const uint32_t *v,
                                    const uint32_t *slope, float *logsumexp, const float *deltas,
                                    float *gradients, int64_t batch, int64_t heads, int64_t kv_heads,
                                    int64_t length, int64_t head_dim, float scale, int threads) {
    Call call = {q, k, v, slope, deltas, gradients, logsumexp, batch, heads, kv_heads, length, head_dim, scale,
                 2 * length * head_dim + ROWS * length};
    return run(&call, backward, threads);
}
#endif
