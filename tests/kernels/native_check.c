/* Runs one instruction set's kernels beside the portable ones, which test_kernels.py checks against
   plain arithmetic. Needs no Python, so it can run under an emulator or a sanitizer. */
#include <stdio.h>

#include "kernels.h"

const Kernels *quant_kernels(const char *name);
int quant_matmul(const Kernels *, const Weight *, const float *, float *, int64_t, int);
int quant_sweep(const Kernels *, Sweep *, int), quant_descend(const Kernels *, Descent *, int);
int quant_gemm(const Kernels *, Gemm *, int), quant_search(const Kernels *, Search *, int);

static float *randoms(int count, float low, float high) {
    float *values = malloc(count * sizeof(float));
    for (int i = 0; i < count; i++) values[i] = low + (high - low) * rand() / (float)RAND_MAX;
    return values;
}

static double distance(const float *a, const float *b, int count) {
    double gap = 0, size = 0;
    for (int i = 0; i < count; i++) gap += pow(a[i] - b[i], 2), size += pow(b[i], 2);
    return sqrt(gap / size);
}

/* Between the product on three threads, and the portable one on one. */
static double product_gap(const Kernels *kernels, const Weight *weight, int batch) {
    const int outputs = batch * weight->tiles * TILE;
    float *x = randoms(batch * weight->inputs, -1, 1), *y = randoms(outputs, 0, 1), *z = randoms(outputs, 0, 1);
    quant_matmul(kernels, weight, x, y, batch, 3);
    quant_matmul(quant_kernels("portable"), weight, x, z, batch, 1);
    return distance(y, z, outputs);
}

static double product(const Kernels *kernels, int bits, int batch) {
    enum { TILES = 19, GROUPS = 2, STEPS = 2, INPUTS = GROUPS * STEPS * STEP };
    const int lines = 1 + STEPS * bits, count = TILES * GROUPS * lines * TILE;
    uint32_t *words = malloc(count * sizeof *words);
    for (int i = 0; i < count; i++) { /* each group's first line holds float16s */
        words[i] = (uint32_t)rand() << 16 ^ rand();
        if (i / TILE % lines == 0) words[i] = (words[i] & 0x0fff0fff) | 0x30003000;
    }
    const Weight weight = {words, NULL, INPUTS, TILES, GROUPS, STEPS, bits};
    return product_gap(kernels, &weight, batch);
}

/* Half of the last panel is padding, as is the end of the last run of inputs, which is short. */
static double trellis_product(const Kernels *kernels, int bits, int batch) {
    enum { TILES = 8, OUTPUTS = 7 * TILE, INPUTS = 320 };
    const int count = TILES / 2 * INPUTS * bits;
    uint32_t *words = malloc(count * sizeof *words);
    uint16_t *suh = malloc(2 * INPUTS), *svh = malloc(2 * OUTPUTS);
    for (int i = 0; i < count; i++) words[i] = (uint32_t)rand() << 16 ^ rand();
    for (int i = 0; i < INPUTS; i++) suh[i] = svh[i % OUTPUTS] = 0x3800 | (rand() & 0x87ff);
    const Weight weight = {words, NULL, INPUTS - 7, TILES, 0, 0, bits, suh, svh, INPUTS, OUTPUTS};
    return product_gap(kernels, &weight, batch);
}

/* The squared error of the paths that a search finds. Near ties may fall either way. */
static double search(const Kernels *kernels, int bits) {
    enum { RINGS = 4, LENGTH = 64, SIZE = RINGS * LENGTH };
    const int state_bits = MAX(12, 2 * bits), states = 1 << state_bits;
    srand(1);
    Search s = {randoms(SIZE, -2, 2), randoms(states, -2, 2), malloc(SIZE), RINGS, LENGTH, bits, state_bits};
    quant_search(kernels, &s, 3);
    double error = 0;
    for (int first = 0; first < SIZE; first += LENGTH)
        for (int i = 0, state = 0; i < 2 * LENGTH; i++) { /* the first lap finds the first state */
            state = (state << bits | s.codes[first + i % LENGTH]) % states;
            if (i >= LENGTH) error += pow(s.values[state] - s.samples[first + i - LENGTH], 2);
        }
    return error;
}

static float *sweep(const Kernels *kernels, int trials) {
    enum { COLUMNS = 18, ROWS = 70, SIZE = COLUMNS * ROWS };
    srand(1);
    Sweep s = {.columns = COLUMNS, .rows = ROWS, .feedback_stride = COLUMNS, .top = 7, .trials = trials};
    s.target = randoms(SIZE, -1, 1), s.carry = randoms(SIZE, -.1f, .1f), s.codes = malloc(SIZE);
    s.errors = randoms(SIZE, 0, 0), s.residuals = randoms(SIZE, 0, 0);
    s.feedback = randoms(COLUMNS * COLUMNS, -.2f, .2f), s.pivots = randoms(COLUMNS, 1, 2);
    s.scales = randoms(2 * ROWS, .2f, .3f), s.zeros = randoms(2 * ROWS, 4, 4);
    s.trial_scales = randoms(6 * ROWS, .2f, .3f), s.trial_zeros = randoms(6 * ROWS, 4, 4);
    s.groups = trials ? NULL : calloc(COLUMNS, sizeof(int64_t)), s.length = trials ? 9 : COLUMNS;
    quant_sweep(kernels, &s, 3);
    return s.residuals;
}

static float *gemm(const Kernels *kernels, int is_lower, int in_int16) {
    enum { SIDE = 45, DEPTH = 701 };
    srand(1);
    const float *x = randoms(SIDE * DEPTH, -1, 1);
    const Matrix across = {x, DEPTH, 1}, down = {x, 1, DEPTH}, first = {x, 1, SIDE}, second = {x, SIDE, 1};
    Gemm g = {is_lower ? first : across, is_lower ? second : down, randoms(SIDE * SIDE, -1, 1),
              SIDE, SIDE, SIDE, DEPTH, is_lower, in_int16, -1};
    quant_gemm(kernels, &g, 3);
    return g.out;
}

static float *descent(const Kernels *kernels) {
    enum { COLUMNS = 530, ROWS = 5 };
    srand(1);
    uint16_t *coupling = malloc(2 * COLUMNS * COLUMNS); /* 1, and elsewhere about ±2^-7 */
    for (int i = 0; i < COLUMNS * COLUMNS; i++) coupling[i] = i % (COLUMNS + 1) ? 0x3c00 | (rand() & 0x807f) : 0x3f80;
    Descent d = {randoms(ROWS * COLUMNS, -.6f, .6f), calloc(ROWS, COLUMNS), randoms(ROWS, 1, 1),
                 coupling, calloc(COLUMNS, sizeof(int64_t)), ROWS, COLUMNS, 1, 7};
    quant_descend(kernels, &d, 3);
    return d.pull;
}

static float *block(const Kernels *kernels, int64_t first) {
    enum { WIDTH = 48, LENGTH = 300, ROOM = 304, COUNT = 3 };
    srand(1);
    const KvCache memory = {calloc(ROOM * WIDTH, 2), calloc(ROOM * WIDTH, 2), WIDTH};
    for (int position = 0; position < LENGTH; position++)
        kernels->cache_token(&memory, position, randoms(WIDTH, -1, 1), randoms(WIDTH, -1, 1));
    float *x = randoms(COUNT * WIDTH, -1, 1);
    Query queries[COUNT];
    for (int q = 0; q < COUNT; q++) queries[q] = (Query){x + q * WIDTH, first + q, LENGTH - COUNT + q};
    kernels->attend(&memory, queries, COUNT);
    kernels->normalize(x, randoms(COUNT * WIDTH, 1, 2), 1e-6f, COUNT * WIDTH, x);
    kernels->gate(x, randoms(COUNT * WIDTH, -1, 1), COUNT * WIDTH);
    return x;
}

int main(int count, char **names) {
    for (int i = 1; i < count; i++) {
        const Kernels *kernels = quant_kernels(names[i]);
        if (!kernels) return 2;
        for (const char *bits = "2348"; *bits; bits++)
            printf("%g %g\n", product(kernels, *bits - '0', 1), product(kernels, *bits - '0', 79));
        const Kernels *portable = quant_kernels("portable");
        for (int bits = 2; bits <= 8; bits++) {
            printf("%g %g\n", trellis_product(kernels, bits, 1), trellis_product(kernels, bits, 79));
            /* The portable search rounds its costs otherwise, so their errors may differ by 5%. */
            printf("%g\n", fabs(search(kernels, bits) / search(portable, bits) - 1) / 5000);
        }
        for (int variant = 0; variant < 2; variant++) {
            printf("%g\n", distance(sweep(kernels, 3 * variant), sweep(portable, 3 * variant), 18 * 70));
            printf("%g\n", distance(gemm(kernels, variant, 0), gemm(portable, variant, 0), 45 * 45));
            /* Rounding to int16 is allowed a hundred times the error. */
            printf("%g\n", distance(gemm(kernels, variant, 1), gemm(portable, variant, 0), 45 * 45) / 100);
        }
        printf("%g\n", distance(descent(kernels), descent(portable), 5 * 530));
        for (int first = 0; first < 300; first += 270)
            printf("%g\n", distance(block(kernels, first), block(quant_kernels("portable"), first), 144));
    }
    return 0;
}
