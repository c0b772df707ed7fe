/* Flash attention in float32, over the operations of each isa_*.c.

   A vector holds several queries. So keys and values are read as they lie, a number at a time, and
   the softmax needs no sum across lanes. */

enum { VECTORS = 3, KEYS = BAND /* whose scores are held at once */ };
typedef float Band[BAND];

/* out[r] = fades * out[r] + Σ_i a[r * a_row + i * a_step] * b[i], for ROWS rows r, `count` terms i
   and the VECTORS vectors from query `lane` on. Without `fades`, the sum alone. */
TARGET INLINE void multiply_band(const float *a, int64_t a_row, int64_t a_step, Band *b, int64_t count,
                                 int lane, const float *fades, Band *out) {
    Floats sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const int at = lane + v * LANES;
            sums[r][v] = splat(0.0f);
            if (fades) sums[r][v] = load_floats(out[r] + at) * load_floats(fades + at);
        }
    for (int64_t i = 0; i < count; i++, a += a_step) {
        Floats terms[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) terms[v] = load_floats(b[i] + lane + v * LANES);
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += terms[v] * splat(a[r * a_row]);
    }
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) store_floats(out[r] + lane + v * LANES, sums[r][v]);
}

/* Turn `count` keys' scores, to base 2, into weights. `fades` become the factors on earlier sums. */
TARGET INLINE void weigh_band(Band *scores, int64_t count, float *peaks, float *totals, float *fades) {
    for (int q = 0; q < BAND; q++) fades[q] = peaks[q];
    for (int64_t key = 0; key < count; key++)
#pragma omp simd
        for (int q = 0; q < BAND; q++) peaks[q] = MAX(peaks[q], scores[key][q]);
    for (int q = 0; q < BAND; q++) totals[q] *= fades[q] = weight_of(fades[q] - peaks[q]);
    for (int64_t key = 0; key < count; key++)
#pragma omp simd
        for (int q = 0; q < BAND; q++) totals[q] += scores[key][q] = weight_of(scores[key][q] - peaks[q]);
}

/* The outputs of the BAND queries from `first` on. */
TARGET static void attend_causally(const Head *h, int64_t first) {
    const int64_t head_dim = h->head_dim, present = MIN(BAND, h->length - first);
    ALIGNED Band queries[MAX_HEAD_DIM], out[MAX_HEAD_DIM], scores[KEYS], peaks, totals, fades;
    memset(out, 0, head_dim * sizeof(Band));
    for (int q = 0; q < BAND; q++) {
        const float *query = h->queries + (first + MIN(q, present - 1)) * h->query_stride;
        for (int64_t i = 0; i < head_dim; i++) queries[i][q] = query[i] * (h->scale * LOG2_E);
        peaks[q] = -3e38f, totals[q] = 0.0f;
    }
    for (int64_t start = 0; start <= first; start += KEYS) {
        const int64_t count = MIN(KEYS, h->length - start);
        const float *keys = h->keys + start * head_dim, *values = h->values + start * head_dim;
        for (int lane = 0; lane < BAND; lane += VECTORS * LANES)
            for (int64_t key = 0; key < count; key += ROWS)
                multiply_band(keys + key * head_dim, head_dim, 1, queries, head_dim, lane, NULL, scores + key);
        for (int64_t key = 1; start == first && key < count; key++)
            for (int q = 0; q < key; q++) scores[key][q] = -INFINITY;
        weigh_band(scores, count, peaks, totals, fades);
        for (int lane = 0; lane < BAND; lane += VECTORS * LANES)
            for (int64_t i = 0; i < head_dim; i += ROWS)
                multiply_band(values + i, 1, head_dim, scores, count, lane, fades, out + i);
    }
    for (int64_t i = 0; i < head_dim; i++)
        for (int q = 0; q < BAND; q++) out[i][q] /= totals[q];
    for (int q = 0; q < present; q++)
        for (int64_t i = 0; i < head_dim; i++) h->out[(first + q) * h->out_stride + i] = out[i][q];
}
