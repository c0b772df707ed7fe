/* What the kernels of every instruction set share. cpu.py describes the weight layout. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__GNUC__)
#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define EXPORT __declspec(dllexport)
#define INLINE static __forceinline
#define UNROLL
#define PREFETCH(address)
#endif

#if defined(__GNUC__) && defined(__x86_64__)
#define HAVE_X86 1
#elif defined(__GNUC__) && defined(__aarch64__)
#define HAVE_NEON 1
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum {
    TILE = 16,         /* outputs whose codes are interleaved */
    STEP = 32,         /* inputs that share one activation scale */
    SWEEP_STRIP = 64,  /* rows of a weight matrix that one thread rounds together */
    SWEEP_BLOCK = 128, /* the most columns in one sweep */
};

/* STEP activations, rounded to int8. `sum` is the sum of the rounded values, scale included. */
typedef struct {
    int8_t codes[STEP];
    float scale, sum;
} Step;

typedef struct {
    const uint32_t *words;   /* [tiles, groups, steps, bits, TILE] */
    const uint16_t *grids;   /* [tiles, groups, 2, TILE]: scales, then zeros, in float16 */
    const int32_t *columns;  /* [groups * steps * STEP]: the input at each position, or -1 */
    int64_t inputs, tiles, groups, steps, bits;
} Weight;

/* One block of the column loop. All matrices are [columns, rows] but `feedback`. With `trials`,
   `scales` and `zeros` are [trials, rows], and `errors` receives each trial's costs. */
typedef struct {
    const float *target, *carry, *scales, *zeros;
    const float *feedback;   /* [columns, columns], strictly upper triangular */
    float *errors;
    uint8_t *codes;
    const float *pivots;     /* [columns], for trials */
    int64_t columns, rows, top, trials;
} Sweep;

typedef struct {
    void (*round_row)(const Weight *, const float *x, Step *out);
    void (*multiply_tile)(const Weight *, int64_t tile, const Step *x, int64_t batch, float *y);
    void (*sweep_strip)(const Sweep *, int64_t first_row, int64_t trial);
} Kernels;

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512, kernels_neon;
