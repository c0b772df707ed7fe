/* The entry points of softmax.h, for logits [rows, vocabulary]. */
#include "kernels.h"

typedef struct {
    const Kernels *kernels;
    const float *logits;
    int64_t vocabulary;
    int64_t *tokens;        /* [rows]: drawn, or to be scored */
    const float *quantiles; /* [rows] */
    float temperature;
    const float *reference; /* like `logits`, or NULL */
    Scores *scores;         /* [rows] */
} Rows;

static void draw_row(void *context, int64_t row, int thread) {
    const Rows *r = context;
    r->tokens[row] = r->kernels->draw(r->logits + row * r->vocabulary, r->vocabulary, r->temperature, r->quantiles[row]);
}

EXPORT void quant_draw(const Kernels *kernels, const float *logits, const float *quantiles, int64_t *tokens,
                       int64_t rows, int64_t vocabulary, float temperature, int threads) {
    parallel_for(threads, rows, draw_row, &(Rows){kernels, logits, vocabulary, tokens, quantiles, temperature});
}

static void score_row(void *context, int64_t row, int thread) {
    const Rows *r = context;
    const int64_t at = row * r->vocabulary;
    r->scores[row] = r->kernels->score_logits(r->logits + at, r->reference ? r->reference + at : NULL,
                                              r->vocabulary, r->tokens[row]);
}

EXPORT void quant_score(const Kernels *kernels, const float *logits, const float *reference, int64_t *targets,
                        Scores *scores, int64_t rows, int64_t vocabulary, int threads) {
    Rows all = {kernels, logits, vocabulary, targets, .reference = reference, .scores = scores};
    parallel_for(threads, rows, score_row, &all);
}
