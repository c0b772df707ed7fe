/* All the blocks of a Llama-family model in one call. decoder.py fills these structures. */
#include "kernels.h"

enum { QUERY, KEY, VALUE, OUTPUT, GATE, UP, DOWN, MATRICES, FUSED = 3 };

typedef struct {
    Weight weights[MATRICES];
    const float *biases[MATRICES];     /* [tiles * TILE], or NULL */
    const float *attention_gamma, *mlp_gamma;
    const float *query_gamma, *key_gamma; /* of the norms on each head, or NULL */
    int64_t window;                    /* the size of the sliding window, or 0 */
} Block;

typedef struct {
    const Block *blocks;
    const float *final_gamma;
    uint16_t *cache;                   /* [blocks, kv_heads, 2, capacity * head_dim] */
    int64_t count, hidden_size, heads, kv_heads, head_dim, capacity;
    float epsilon;
} Decoder;

/* One chunk of tokens on its way. Every thread runs each function below, and they share its loops. */
typedef struct {
    const Kernels *kernels;
    const Decoder *model;
    float *hidden;                     /* [tokens, hidden_size] */
    const float *rope;                 /* [tokens, 2, head_dim]: rotary cosines and sines */
    int64_t position, tokens;
    float *normed, *outputs[FUSED];
    char *rounded[FUSED];
    Thread thread;
} Pass;

static float *output_row(const Pass *p, const Block *b, int slot, int matrix, int64_t row) {
    return p->outputs[slot] + row * b->weights[matrix].tiles * TILE;
}

/* Give row `row` of their input to `count` matrices from `first` on. */
static void feed(const Pass *p, const Block *b, int first, int count, int64_t row, const float *x) {
    for (int i = 0; i < count; i++) round_input(p->kernels, b->weights + first + i, x, p->rounded[i], row);
}

static void add_bias(const float *bias, int64_t first, int64_t end, float *y) {
    for (int64_t n = first * TILE; bias && n < end * TILE; n++) y[n] += bias[n];
}

/* Those matrices' products, as one loop over all their tiles. The steps before and after it need
   no barriers between them as long as they go by rows, since a thread always gets the same ones. */
static void multiply(const Pass *p, const Block *b, int first, int count) {
    const Weight *weights = b->weights + first;
    int64_t tiles = 0, has_trellis = 0;
    for (int i = 0; i < count; i++) tiles += weights[i].tiles, has_trellis |= weights[i].suh != NULL;
    int64_t start = share_start(p->thread, tiles), stop = share_end(p->thread, tiles);
    barrier(p->thread);
    for (int i = 0; i < count; i++) {
        const Weight *w = weights + i;
        const int64_t low = MAX(start, 0), high = MAX(MIN(stop, w->tiles), low);
        multiply_rounded(p->kernels, w, low, high, p->rounded[i], p->tokens, p->outputs[i]);
        for (int64_t row = 0; !w->suh && row < p->tokens; row++)
            add_bias(b->biases[first + i], low, high, output_row(p, b, i, first + i, row));
        start -= w->tiles, stop -= w->tiles;
    }
    barrier(p->thread);
    if (!has_trellis) return;
    FOR_SHARE(job, p->thread, p->tokens * count) {
        const int i = (int)(job % count);
        if (!weights[i].suh) continue;
        float *y = output_row(p, b, i, first + i, job / count);
        p->kernels->transform_outputs(weights + i, y);
        add_bias(b->biases[first + i], 0, weights[i].tiles, y);
    }
    barrier(p->thread);
}

static void normalize_and_multiply(const Pass *p, const Block *b, const float *gamma, int first,
                                   int count) {
    const Decoder *d = p->model;
    FOR_SHARE(row, p->thread, p->tokens) {
        float *normed = p->normed + row * d->hidden_size;
        p->kernels->normalize(p->hidden + row * d->hidden_size, gamma, d->epsilon, d->hidden_size, normed);
        feed(p, b, first, count, row, normed);
    }
    multiply(p, b, first, count);
}

static void multiply_and_add(const Pass *p, const Block *b, int matrix) {
    multiply(p, b, matrix, 1);
    FOR_SHARE(row, p->thread, p->tokens) {
        const float *y = output_row(p, b, 0, matrix, row);
        float *hidden = p->hidden + row * p->model->hidden_size;
        for (int64_t i = 0; i < p->model->hidden_size; i++) hidden[i] += y[i];
    }
}

/* A head's norm, if it has one, and then RoPE and a factor. */
static void apply_rope(const Pass *p, int64_t row, const float *gamma, float factor, float *head) {
    const int64_t head_dim = p->model->head_dim, half = head_dim / 2;
    const float *cosines = p->rope + row * 2 * head_dim, *sines = cosines + head_dim;
    if (gamma) p->kernels->normalize(head, gamma, p->model->epsilon, head_dim, head);
    for (int64_t i = 0; i < half; i++) {
        const float x = head[i] * factor, y = head[half + i] * factor;
        head[i] = x * cosines[i] - y * sines[i], head[half + i] = y * cosines[i] + x * sines[i];
    }
}

static KvCache cache_of(const Decoder *d, int64_t block, int64_t head) {
    const int64_t size = d->capacity * d->head_dim;
    uint16_t *keys = d->cache + (block * d->kv_heads + head) * 2 * size;
    return (KvCache){keys, keys + size, d->head_dim};
}

static void attention(const Pass *p, int64_t index) {
    const Decoder *d = p->model;
    const Block *b = d->blocks + index;
    const int64_t head_dim = d->head_dim, each = d->heads / d->kv_heads, queries = p->tokens * each;
    normalize_and_multiply(p, b, b->attention_gamma, QUERY, 3);
    FOR_SHARE(job, p->thread, p->tokens * d->kv_heads) {
        const int64_t row = job % p->tokens, head = job / p->tokens;
        const KvCache m = cache_of(d, index, head);
        float *key = output_row(p, b, 1, KEY, row) + head * head_dim;
        apply_rope(p, row, b->key_gamma, 1.0f, key);
        p->kernels->cache_token(&m, p->position + row, key, output_row(p, b, 2, VALUE, row) + head * head_dim);
    }
    const int64_t sets = (queries + QUERIES - 1) / QUERIES;
    barrier(p->thread);
    for (int64_t job = p->thread.index; job < d->kv_heads * sets; job += p->thread.count) {
        const int64_t head = job / sets, first = job % sets * QUERIES;
        const int count = (int)MIN(QUERIES, queries - first);
        const KvCache m = cache_of(d, index, head);
        Query set[QUERIES];
        for (int q = 0; q < count; q++) {
            const int64_t row = (first + q) / each, last = p->position + row;
            float *vector = output_row(p, b, 0, QUERY, row) + (head * each + (first + q) % each) * head_dim;
            apply_rope(p, row, b->query_gamma, 1.0f / sqrtf((float)head_dim), vector);
            set[q] = (Query){vector, b->window ? MAX(last + 1 - b->window, 0) : 0, last};
        }
        p->kernels->attend(&m, set, count);
    }
    barrier(p->thread);
    FOR_SHARE(row, p->thread, p->tokens) feed(p, b, OUTPUT, 1, row, output_row(p, b, 0, QUERY, row));
    multiply_and_add(p, b, OUTPUT);
}

static void mlp(const Pass *p, const Block *b) {
    normalize_and_multiply(p, b, b->mlp_gamma, GATE, 2);
    FOR_SHARE(row, p->thread, p->tokens) {
        float *gates = output_row(p, b, 0, GATE, row);
        p->kernels->gate(gates, output_row(p, b, 1, UP, row), b->weights[DOWN].inputs);
        feed(p, b, DOWN, 1, row, gates);
    }
    multiply_and_add(p, b, DOWN);
}

/* `context` is a Pass of all the tokens. */
static void decode_chunks(void *context, Thread thread) {
    const Pass *all = context;
    const Decoder *d = all->model;
    for (int64_t first = 0; first < all->tokens; first += CHUNK) {
        Pass p = *all;
        p.hidden += first * d->hidden_size, p.rope += first * 2 * d->head_dim, p.position += first;
        p.tokens = MIN(CHUNK, all->tokens - first), p.thread = thread;
        if (first) barrier(thread); /* a shorter chunk shares its rows out differently */
        for (int64_t index = 0; index < d->count; index++) {
            attention(&p, index);
            mlp(&p, d->blocks + index);
        }
        FOR_SHARE(row, thread, p.tokens) {
            float *x = p.hidden + row * d->hidden_size;
            p.kernels->normalize(x, d->final_gamma, d->epsilon, d->hidden_size, x);
        }
    }
}

/* Turn the embeddings [tokens, hidden_size] of the tokens from `position` on into the LM head's inputs.
   Returns 0 if memory ran out. */
EXPORT int quant_decode(const Kernels *kernels, const Decoder *d, float *hidden, const float *rope,
                        int64_t position, int64_t tokens, int threads) {
    int64_t floats = 0, bytes = 0; /* of the largest matrix's outputs, and rounded inputs */
    for (int64_t i = 0; i < d->count * MATRICES; i++) {
        const Weight *w = d->blocks[i / MATRICES].weights + i % MATRICES;
        floats = MAX(floats, w->tiles * TILE), bytes = MAX(bytes, rounded_bytes(w));
    }
    floats *= MIN(tokens, CHUNK), bytes *= MIN(tokens, CHUNK);
    float *scratch = malloc((1 + FUSED) * floats * sizeof(float) + FUSED * bytes);
    if (!scratch) return 0;
    char *rounded = (char *)(scratch + (1 + FUSED) * floats);
    Pass all = {kernels, d, hidden, rope, position, tokens, scratch,
                {scratch + floats, scratch + 2 * floats, scratch + 3 * floats},
                {rounded, rounded + bytes, rounded + 2 * bytes}};
    parallel_region(threads, decode_chunks, &all);
    free(scratch);
    return 1;
}
