/* What is taken from a row of logits, in two passes and with no softmax written out. A row goes in
   pieces, which are summed in float32 and added up in float64. A NaN spreads to the result. */

enum { PIECES = 128 };

INLINE int64_t piece_length(int64_t n) { return (n + PIECES * TILE - 1) / (PIECES * TILE) * TILE; }

/* The index of the first of the largest. */
TARGET INLINE int64_t argmax(const float *x, int64_t n) {
    const int64_t length = piece_length(n);
    float peak = -INFINITY;
    int64_t at = 0;
    for (int64_t start = 0; start < n; start += length) {
        const int64_t end = MIN(start + length, n);
        float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
        for (int64_t i = start; i < end; i++) largest = x[i] > largest ? x[i] : largest;
        if (largest > peak) peak = largest, at = start;
    }
    while (at < n - 1 && x[at] != peak) at++;
    return at;
}

/* running[k] = Σ 2^((x - peak) * factor) up to the end of piece k. Returns the whole sum. */
TARGET INLINE double sum_weights(const float *x, int64_t n, float peak, float factor, double running[PIECES]) {
    const int64_t length = piece_length(n);
    double total = 0;
    for (int piece = 0; piece < PIECES; piece++) {
        const int64_t end = MIN((piece + 1) * length, n);
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = piece * length; i < end; i++) sum += weight_of((x[i] - peak) * factor);
        running[piece] = total += sum;
    }
    return total;
}

/* The first token at which the cumulative probability reaches `share`, which is in (0, 1]. */
TARGET static int64_t draw(const float *x, int64_t n, float temperature, float share) {
    const int64_t best = argmax(x, n), length = piece_length(n);
    const float factor = LOG2_E / temperature;
    double running[PIECES], rest = share * sum_weights(x, n, x[best], factor, running);
    if (isnan(rest)) return -1;
    int piece = 0;
    while (piece < PIECES - 1 && running[piece] < rest) piece++;
    if (piece) rest -= running[piece - 1];
    int64_t chosen = best;
    for (int64_t i = piece * length; i < MIN((piece + 1) * length, n) && rest > 0; i++) {
        const float weight = weight_of((x[i] - x[best]) * factor);
        if (weight > 0) chosen = i, rest -= weight;
    }
    return chosen;
}

/* The logits q against the reference's p, which may be NULL. */
TARGET static Scores score_logits(const float *q, const float *p, int64_t n, int64_t target) {
    const int64_t q_best = argmax(q, n), length = piece_length(n);
    const float q_peak = q[q_best];
    double running[PIECES], p_total = 0, gaps = 0;
    const double q_log = log(sum_weights(q, n, q_peak, LOG2_E, running));
    Scores scores = {q_log - ((double)q[target] - q_peak)};
    if (!p) return scores;
    const int64_t p_best = argmax(p, n);
    const float p_peak = p[p_best];
    for (int64_t start = 0; start < n; start += length) {
        const int64_t end = MIN(start + length, n);
        float sum = 0, gap = 0;
#pragma omp simd reduction(+ : sum, gap)
        for (int64_t i = start; i < end; i++) {
            const float weight = weight_of((p[i] - p_peak) * LOG2_E), ratio = (p[i] - p_peak) - (q[i] - q_peak);
            sum += weight, gap += weight * (weight > 0 ? ratio : 0.0f);
        }
        p_total += sum, gaps += gap;
    }
    scores.reference_loss = log(p_total) - ((double)p[target] - p_peak);
    scores.divergence = gaps / p_total + (q_log - log(p_total));
    scores.agreement = p_best == q_best;
    return scores;
}
