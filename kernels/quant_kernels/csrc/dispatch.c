/* The entry points: each picks an instruction set's kernels and shares the work among threads. */
#include "kernels.h"

/* The kernels of the named instruction set, or NULL if this build or this processor lacks it. */
EXPORT const Kernels *quant_kernels(const char *name) {
#ifdef HAVE_X86
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
        if (!strcmp(name, "avx512")) return &kernels_avx512;
        if (!strcmp(name, "avx512_vnni") && __builtin_cpu_supports("avx512vnni")) return &kernels_avx512_vnni;
    }
    if (!strcmp(name, "avx2") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &kernels_avx2;
#endif
#ifdef HAVE_NEON
    if (!strcmp(name, "neon")) return &kernels_neon;
#endif
    return strcmp(name, "portable") ? NULL : &kernels_portable;
}

typedef struct {
    const Kernels *kernels;
    const Weight *w;
    const float *x;
    float *y;
    int64_t batch;
    char *rounded; /* [CHUNK, rounded_bytes] */
} Product;

static void multiply_chunks(void *context, Thread thread) {
    const Product *p = context;
    const Weight *w = p->w;
    for (int64_t first = 0; first < p->batch; first += CHUNK) {
        const int64_t count = MIN(CHUNK, p->batch - first);
        if (first) barrier(thread);
        FOR_SHARE(row, thread, count) round_input(p->kernels, w, p->x + (first + row) * w->inputs, p->rounded, row);
        barrier(thread);
        float *y = p->y + first * w->tiles * TILE;
        multiply_rounded(p->kernels, w, share_start(thread, w->tiles), share_end(thread, w->tiles), p->rounded, count, y);
        if (!w->suh) continue;
        barrier(thread);
        FOR_SHARE(row, thread, count) p->kernels->transform_outputs(w, y + row * w->tiles * TILE);
    }
}

/* y [batch, tiles * TILE] = x [batch, inputs] times the weight. Returns 0 if memory ran out. */
EXPORT int quant_matmul(const Kernels *kernels, const Weight *w, const float *x, float *y,
                        int64_t batch, int threads) {
    Product product = {kernels, w, x, y, batch, malloc(CHUNK * rounded_bytes(w))};
    if (!product.rounded) return 0;
    parallel_region(threads, multiply_chunks, &product);
    free(product.rounded);
    return 1;
}

enum { STREAMS = 8, LINE = 64 };

typedef struct {
    const volatile uint8_t *bytes;
    int64_t lines; /* of each stream */
} Streams;

static void read_lines(void *context, Thread thread) {
    const Streams s = *(Streams *)context;
    FOR_SHARE(line, thread, s.lines)
        UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            const volatile uint8_t *at = s.bytes + (stream * s.lines + line) * LINE;
            PREFETCH((const uint8_t *)at + 1024);
            (void)*at;
        }
}

/* Fetch every cache line and do nothing else, which measures the memory's bandwidth. */
EXPORT void quant_read(const uint8_t *bytes, int64_t count, int threads) {
    Streams streams = {bytes, (count / STREAMS - 1024) / LINE}; /* the gap spreads them over cache sets */
    parallel_region(threads, read_lines, &streams);
}

typedef struct {
    const Kernels *kernels;
    Head first;
    const int64_t *strides;
    int64_t heads, kv_heads, bands;
} Heads;

static void attend_band(void *context, int64_t job, int thread) {
    const Heads *all = context;
    const int64_t index = job / all->bands, text = index / all->heads, within = index % all->heads;
    Head head = all->first;
    const int64_t size = head.length * head.head_dim, source = index / (all->heads / all->kv_heads);
    head.queries += text * all->strides[0] + within * all->strides[1];
    head.keys += source * size, head.values += source * size;
    head.out += text * all->heads * size + within * head.head_dim;
    all->kernels->attend_causally(&head, (all->bands - 1 - job % all->bands) * BAND); /* long ones first */
}

/* q [batch, heads, length, head_dim], with the `strides` of its first three dimensions; k and v
   contiguous, with `kv_heads` heads; out [batch, length, heads, head_dim]. */
EXPORT void quant_attention_float32(const Kernels *kernels, const float *q, const float *k, const float *v,
                                    float *out, const int64_t *strides, int64_t batch, int64_t heads,
                                    int64_t kv_heads, int64_t length, int64_t head_dim, float scale, int threads) {
    Heads all = {kernels, {q, k, v, out, strides[2], heads * head_dim, length, head_dim, scale},
                 strides, heads, kv_heads, (length + BAND - 1) / BAND};
    parallel_for(threads, batch * heads * all.bands, attend_band, &all);
}
