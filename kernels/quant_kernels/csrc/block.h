/* What a decoder block does between its matrices, over the operations of each isa_*.c. */

#define LOG2_E 1.44269504f

/* 2^x to about 2e-7 for |x| ≤ 126, in a form that the compiler vectorizes. A NaN stays one. */
TARGET INLINE float power_of_two(float x) {
    const float shifted = x + 12582912.0f; /* 1.5 * 2^23: its low bits are now x, rounded */
    const float f = x - (shifted - 12582912.0f);
    const float power = float_of((bits_of(shifted) + 127) << 23);
    const float high = (0.0013333558f + f * 0.00015403530f) * f + 0.0096181291f;
    return power * ((((high * f + 0.055504109f) * f + 0.24022651f) * f + 0.69314718f) * f + 1.0f);
}

TARGET INLINE float exponential(float x) {
    x *= LOG2_E;
    x = x < -126.0f ? -126.0f : x;
    return power_of_two(x > 126.0f ? 126.0f : x);
}

/* 2^x for x ≤ 0, or 0 where that cannot matter beside 1: a subnormal product takes a hundred cycles. */
TARGET INLINE float weight_of(float x) { return x < -64.0f ? 0.0f : power_of_two(x); }

/* The nearest finite float16. Scaled by 2^-112, a float32 has the same fields; subnormals too. */
TARGET INLINE uint16_t to_half(float x) {
    const float size = fabsf(x), small = (size < 65504.0f ? size : 65504.0f) * 0x1p-112f;
    return (uint16_t)((bits_of(small) + 0x1000) >> 13 | (bits_of(x) >> 16 & 0x8000));
}

/* RMSNorm. `out` may be x. */
TARGET static void normalize(const float *x, const float *gamma, float epsilon, int64_t n,
                             float *out) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < n; i++) squares += x[i] * x[i];
    const float factor = 1.0f / sqrtf(squares / (float)n + epsilon);
    for (int64_t i = 0; i < n; i++) out[i] = x[i] * factor * gamma[i];
}

/* gates = SiLU(gates) * values */
TARGET static void gate(float *gates, const float *values, int64_t n) {
    for (int64_t i = 0; i < n; i++) gates[i] *= values[i] / (1.0f + exponential(-gates[i]));
}

TARGET static void cache_token(const KvCache *m, int64_t position, const float *key,
                            const float *value) {
    const int64_t head_dim = m->head_dim;
    uint16_t halves[MAX_HEAD_DIM], *values = m->values + position * head_dim;
    uint16_t *keys = m->keys + position / TILE * head_dim * TILE + position % TILE;
    for (int64_t i = 0; i < head_dim; i++) halves[i] = to_half(key[i]), values[i] = to_half(value[i]);
    for (int64_t i = 0; i < head_dim; i++) keys[i * TILE] = halves[i];
}

enum { SPAN = 256 }; /* positions whose scores are held at once */

/* scores[q][p] = queries[q] · key[start + p], for `count` positions, rounded up to whole tiles. */
TARGET INLINE void score(const KvCache *m, const Query *queries, int64_t start, int64_t count,
                         float scores[QUERIES][SPAN]) {
    for (int64_t p = 0; p < count; p += LANES) {
        const uint16_t *keys = m->keys + (start + p / TILE * TILE) * m->head_dim + p % TILE;
        Floats sums[QUERIES];
        UNROLL for (int q = 0; q < QUERIES; q++) sums[q] = splat(0.0f);
        for (int64_t i = 0; i < m->head_dim; i++) {
            const Floats key = load_halves(keys + i * TILE);
            PREFETCH(keys + (i + 64) * TILE);
            UNROLL for (int q = 0; q < QUERIES; q++) sums[q] += key * splat(queries[q].vector[i]);
        }
        UNROLL for (int q = 0; q < QUERIES; q++) memcpy(scores[q] + p, &sums[q], sizeof(Floats));
    }
}

/* Turn the scores from `low` to below `high` into weights, and all `count` others into 0. The
   softmax runs over several spans, so this returns the factor on what earlier ones summed. */
TARGET INLINE float weigh(float *scores, int64_t low, int64_t high, int64_t count, float *peak,
                          float *total) {
    float largest = *peak, sum = 0;
#pragma omp simd reduction(max : largest)
    for (int64_t p = low; p < high; p++) largest = scores[p] > largest ? scores[p] : largest;
#pragma omp simd reduction(+ : sum)
    for (int64_t p = low; p < high; p++) sum += scores[p] = exponential(scores[p] - largest);
    for (int64_t p = 0; p < MIN(low, count); p++) scores[p] = 0;
    for (int64_t p = MAX(high, 0); p < count; p++) scores[p] = 0;
    const float fade = exponential(*peak - largest);
    *peak = largest, *total = *total * fade + sum;
    return fade;
}

/* Attention for `count` queries, which are in the order of their positions. */
TARGET static void attend(const KvCache *m, const Query *given, int count) {
    Query queries[QUERIES];
    float scores[QUERIES][SPAN], out[QUERIES][MAX_HEAD_DIM] = {{0}};
    float peaks[QUERIES], totals[QUERIES] = {0}, fades[QUERIES];
    for (int q = 0; q < QUERIES; q++) queries[q] = given[MIN(q, count - 1)], peaks[q] = -3e38f;
    const int64_t end = queries[QUERIES - 1].last + 1;
    for (int64_t start = queries[0].first / TILE * TILE; start < end; start += SPAN) {
        const int64_t span = MIN(SPAN, end - start);
        score(m, queries, start, span, scores);
        for (int q = 0; q < QUERIES; q++)
            fades[q] = weigh(scores[q], MAX(queries[q].first - start, 0),
                             MIN(queries[q].last + 1 - start, span), span, peaks + q, totals + q);
        for (int64_t i = 0; i < m->head_dim; i += LANES) {
            Floats sums[QUERIES];
            UNROLL for (int q = 0; q < QUERIES; q++) sums[q] = load_floats(out[q] + i) * splat(fades[q]);
            for (int64_t p = 0; p < span; p++) {
                const Floats value = load_halves(m->values + (start + p) * m->head_dim + i);
                UNROLL for (int q = 0; q < QUERIES; q++) sums[q] += value * splat(scores[q][p]);
            }
            UNROLL for (int q = 0; q < QUERIES; q++) memcpy(out[q] + i, &sums[q], sizeof(Floats));
        }
    }
    for (int q = 0; q < count; q++)
        for (int64_t i = 0; i < m->head_dim; i++) queries[q].vector[i] = out[q][i] / totals[q];
}
