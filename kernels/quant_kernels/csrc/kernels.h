/* What the kernels of every instruction set share. cpu.py describes the weight layout. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "solver.h"
#include "threads.h"

#if defined(__GNUC__)
#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define NOT_INLINE static __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 8")
#define UNROLL_FULLY _Pragma("GCC unroll 16")
#define ALIGNED __attribute__((aligned(64)))
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define EXPORT __declspec(dllexport)
#define INLINE static __forceinline
#define NOT_INLINE static __declspec(noinline)
#define UNROLL
#define UNROLL_FULLY
#define ALIGNED
#define PREFETCH(address)
#endif

#if defined(__GNUC__) && defined(__x86_64__)
#define HAVE_X86 1
#elif defined(__GNUC__) && defined(__aarch64__)
#define HAVE_NEON 1
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef union { float value; uint32_t bits; } Word;
INLINE uint32_t bits_of(float value) { return (Word){.value = value}.bits; }
INLINE float float_of(uint32_t bits) { return (Word){.bits = bits}.value; }

enum {
    TILE = 16,         /* outputs whose codes are interleaved */
    STEP = 32,         /* inputs that share one activation scale */
    CHUNK = 64,        /* rows of x that stay in cache while every tile passes over them */
    QUERIES = 4,       /* that attend to one head's keys together */
    BAND = 48,         /* queries of a whole text that attend together */
    MAX_HEAD_DIM = 256,
    RUN = 256,         /* inputs of a trellis that share one activation scale */
    HADAMARD = 128,    /* the largest Hadamard block */
};

#define MUL1 0x83DCD12Du /* a trellis's state times this is its hash */

/* STEP activations, rounded to int8. `sum` is the sum of the rounded values, scale included, in
   this step and the earlier ones of its group. */
typedef struct {
    int8_t codes[STEP];
    float scale, sum;
} Step;

/* RUN activations of a trellis, rounded to int16. With d = start + Σ code · byte sum, which wraps
   round to its true value in 32 bits, their part of an output is d * scale + offset. */
typedef struct {
    int16_t codes[RUN];
    int32_t start;
    float scale, offset;
} Run;

/* For a table of levels: as a Step, with its codes after it. */
typedef struct {
    float scale, sum;
} TableStep;

INLINE int table_step_bytes(int64_t bits) { return sizeof(TableStep) + (bits == 4 ? STEP / 2 : STEP * sizeof(int16_t)); }

enum { NARROW_LEVELS, BYTE_LEVELS, FP8_LEVELS, SHORT_LEVELS };

/* A table of levels as integers, each level * factor + bias. See cpu_table.py. */
typedef struct {
    uint8_t bytes[3][16];  /* at 4 bits: those, their low nibbles and their high ones. For FP8, their factors */
    uint16_t shorts[256];  /* at 8 bits */
    float factor, bias;
    int32_t kind, grid_lines;
} Levels;

/* A matrix of codes in groups, with or without a table of `levels`, or if it has `suh`, a trellis. */
typedef struct {
    const uint32_t *lines;   /* [tiles, groups, 1 + steps * bits, TILE]: a grid, then its codes.
                                A trellis has [tiles / 2, suh_length / TILE, bits, TILE]. */
    const int32_t *columns;  /* [groups * steps * STEP]: the input at each position, or -1 */
    int64_t inputs, tiles, groups, steps, bits;
    const uint16_t *suh;     /* float16, as is svh */
    union {
        const uint16_t *svh;
        const Levels *levels;
    };
    int64_t suh_length, svh_length;
} Weight;

INLINE int64_t runs_of(const Weight *w) { return (w->suh_length + RUN - 1) / RUN; }

/* One head's keys and values so far, in float16. */
typedef struct {
    uint16_t *keys;          /* [positions / TILE, head_dim, TILE] */
    uint16_t *values;        /* [positions, head_dim] */
    int64_t head_dim;        /* a multiple of TILE */
} KvCache;

/* A query [head_dim], scaled, which sees positions `first` to `last`. Its result replaces it. */
typedef struct {
    float *vector;
    int64_t first, last;
} Query;

/* One head of causal attention in float32. Rows of `queries` and of `out` lie a stride apart. */
typedef struct {
    const float *queries;
    const float *keys, *values; /* [length, head_dim] */
    float *out;
    int64_t query_stride, out_stride;
    int64_t length, head_dim;   /* multiples of 8 */
    float scale;
} Head;

/* Of one prediction. See logits.py. */
typedef struct {
    double loss, reference_loss, divergence, agreement;
} Scores;

typedef struct {
    void (*round_row)(const Weight *, const float *x, Step *out);
    void (*multiply_tiles)(const Weight *, int64_t first, int64_t end, const Step *x, int64_t batch,
                           float *y);
    void (*transform_inputs)(const Weight *, const float *x, Run *out);
    void (*multiply_panels)(const Weight *, int64_t first, int64_t end, const Run *x, int64_t batch,
                            float *y);
    void (*transform_outputs)(const Weight *, float *y);
    void (*gemm)(void *, Thread), (*gemm_int16)(void *, Thread);
    void (*sweep)(void *, Thread), (*descend)(void *, Thread), (*search)(void *, Thread);
    void (*normalize)(const float *x, const float *gamma, float epsilon, int64_t n, float *out);
    void (*gate)(float *gates, const float *values, int64_t n);
    void (*cache_token)(const KvCache *, int64_t position, const float *key, const float *value);
    void (*attend)(const KvCache *, const Query *queries, int count);
    void (*attend_causally)(const Head *, int64_t first);
    int64_t (*draw)(const float *logits, int64_t n, float temperature, float share);
    Scores (*score_logits)(const float *logits, const float *reference, int64_t n, int64_t target);
    void (*round_to_table)(void *, Thread);
    void (*round_table_row)(const Weight *, const float *x, char *out);
    void (*multiply_table_tiles)(const Weight *, int64_t first, int64_t end, const char *x, int64_t batch, float *y);
} Kernels;

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512, kernels_avx512_vnni, kernels_neon;

/* The steps of a product with any kind of matrix. `rounded` has `rounded_bytes` for each row. */
INLINE int64_t rounded_bytes(const Weight *w) {
    if (w->suh) return runs_of(w) * sizeof(Run);
    return w->groups * w->steps * (w->levels ? table_step_bytes(w->bits) : (int)sizeof(Step));
}

INLINE void round_input(const Kernels *kernels, const Weight *w, const float *x, char *rounded, int64_t row) {
    void *out = rounded + row * rounded_bytes(w);
    if (w->suh) kernels->transform_inputs(w, x, out);
    else if (w->levels) kernels->round_table_row(w, x, out);
    else kernels->round_row(w, x, out);
}

/* A trellis's rows of y then need `transform_outputs`, once all their tiles are done. */
INLINE void multiply_rounded(const Kernels *kernels, const Weight *w, int64_t first, int64_t end,
                             const void *rounded, int64_t batch, float *y) {
    if (w->suh) kernels->multiply_panels(w, first, end, rounded, batch, y);
    else if (w->levels) kernels->multiply_table_tiles(w, first, end, rounded, batch, y);
    else kernels->multiply_tiles(w, first, end, rounded, batch, y);
}
