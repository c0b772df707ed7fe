/* The arguments of the solver's kernels. Python fills them in, but for their scratch memory. */
#pragma once
#include <stdint.h>

enum {
    GEMM_DEPTH = 320,    /* terms that a product sums in registers */
    GEMM_PANEL = GEMM_DEPTH + 1, /* words of a packed line, with room for a scale */
    SWEEP_BLOCK = 128,   /* the most columns in one sweep */
    DESCENT_PANEL = 512, /* columns whose moves are applied to the others together */
    SEARCH_LENGTH = 256, /* the most samples in a ring */
    DESCENT_TILE = DESCENT_PANEL * 128,
};

typedef struct {
    const float *values;
    int64_t row_stride, column_stride;
} Matrix;

/* out [rows, columns] += alpha · a [rows, depth] · b [depth, columns]. */
typedef struct {
    Matrix a, b;
    float *out;
    int64_t out_stride, rows, columns, depth;
    int64_t is_lower; /* whether to leave out what lies above the diagonal */
    int64_t in_int16; /* whether the operands may be rounded; see gemm_int16.h */
    float alpha;
    float *scratch;
} Gemm;

enum { NO_TABLE, FLOAT_TABLE, SMALL_TABLE, LARGE_TABLE };

/* A table of levels. See table.py. */
typedef struct {
    float bounds[256];                         /* those that a search meets d-th start at 2^d */
    float found_levels[256], found_codes[256]; /* by the search's path */
    float levels[256], gaps[256];              /* by code; a gap is to the nearest other level */
    float least_normal, largest, widening;     /* these seven are a float format's */
    float per_subnormal, per_bit, first_zero, last_zero;
    int64_t kind;
} Table;

/* out [count] = the levels nearest to the values, or their codes. */
typedef struct {
    const Table *table;
    const float *values;
    float *out;
    int64_t count, as_codes;
} Rounding;

/* One block of the column loop. The first five matrices are [columns, rows]. */
typedef struct {
    const float *target, *carry;
    float *errors, *residuals;
    uint8_t *codes;
    const float *feedback;                   /* [columns, columns] */
    float *scales, *zeros;                   /* [groups, rows]; trials write them */
    const int64_t *groups;                   /* [columns], or NULL with trials */
    const float *trial_scales, *trial_zeros; /* [trials, groups, rows] */
    const float *pivots;                     /* [columns], for trials */
    int64_t columns, rows, feedback_stride, top, trials;
    int64_t length;                          /* of a group; without trials, `columns` */
    const Table *table;                      /* the levels, if `top` is 0 */
} Sweep;

/* The changes to one row's weights in one panel. */
typedef struct {
    int64_t count;
    float sizes[DESCENT_PANEL];
    uint16_t columns[DESCENT_PANEL];
} Moves;

typedef struct {
    float *pull;              /* [rows, columns] */
    uint8_t *codes;           /* [rows, columns] */
    const float *scales;      /* [rows, group_count] */
    const uint16_t *coupling; /* [columns, columns], in bfloat16 */
    const int64_t *groups;    /* [columns] */
    int64_t rows, columns, group_count, top;
    Moves *moves;             /* [rows] */
    float *tiles;             /* [threads, DESCENT_TILE] */
    const Table *table;       /* the levels, if `top` is 0 */
} Descent;

/* Rounding rings of samples to paths through a trellis. See viterbi.h. */
typedef struct {
    const float *samples; /* [rings, length] */
    const float *values;  /* [2^state_bits], each within ±3.5 */
    uint8_t *codes;       /* [rings, length]: the bits that each step shifts in */
    int64_t rings, length, bits, state_bits;
    int16_t *scratch;     /* [threads, scratch_length] */
    int64_t scratch_length;
} Search;
