/* Runs one instruction set's kernels beside the portable ones, which test_kernels.py checks against
   plain arithmetic. Needs no Python, so it can run under an emulator or a sanitizer. */
#include <stdio.h>

#include "kernels.h"

const Kernels *quant_kernels(const char *name);
int quant_matmul(const Kernels *, const Weight *, const float *, float *, int64_t, int);
void quant_sweep(const Kernels *, const Sweep *, int);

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

static double product(const Kernels *kernels, int bits, int batch) {
    enum { TILES = 19, GROUPS = 2, STEPS = 2, INPUTS = GROUPS * STEPS * STEP };
    const int lines = 1 + STEPS * bits, count = TILES * GROUPS * lines * TILE;
    const int outputs = batch * TILES * TILE;
    uint32_t *words = malloc(count * sizeof *words);
    for (int i = 0; i < count; i++) { /* each group's first line holds float16s */
        words[i] = (uint32_t)rand() << 16 ^ rand();
        if (i / TILE % lines == 0) words[i] = (words[i] & 0x0fff0fff) | 0x30003000;
    }
    const Weight weight = {words, NULL, INPUTS, TILES, GROUPS, STEPS, bits};
    float *x = randoms(batch * INPUTS, -1, 1), *y = randoms(outputs, 0, 1), *z = randoms(outputs, 0, 1);
    quant_matmul(kernels, &weight, x, y, batch, 3);
    quant_matmul(quant_kernels("portable"), &weight, x, z, batch, 1);
    return distance(y, z, outputs);
}

static double sweep(const Kernels *kernels, int trials) {
    enum { COLUMNS = 9, ROWS = 70, SIZE = COLUMNS * ROWS };
    float *zeros = randoms(SIZE, 4, 4), *y = randoms(SIZE, 0, 0), *z = randoms(SIZE, 0, 0);
    Sweep s = {randoms(SIZE, -1, 1), randoms(SIZE, -.1f, .1f), randoms(SIZE, .2f, .3f), zeros,
               randoms(COLUMNS * COLUMNS, -.2f, .2f), y, malloc(SIZE), randoms(COLUMNS, 1, 2),
               COLUMNS, ROWS, 7, trials};
    quant_sweep(kernels, &s, 3);
    s.errors = z;
    quant_sweep(quant_kernels("portable"), &s, 1);
    return distance(y, z, SIZE);
}

static float *block(const Kernels *kernels, int64_t first) {
    enum { WIDTH = 48, LENGTH = 300, ROOM = 304, COUNT = 3 };
    srand(1);
    const Memory memory = {calloc(ROOM * WIDTH, 2), calloc(ROOM * WIDTH, 2), WIDTH};
    for (int position = 0; position < LENGTH; position++)
        kernels->remember(&memory, position, randoms(WIDTH, -1, 1), randoms(WIDTH, -1, 1));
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
        printf("%g %g\n", sweep(kernels, 0), sweep(kernels, 3));
        for (int first = 0; first < 300; first += 270)
            printf("%g\n", distance(block(kernels, first), block(quant_kernels("portable"), first), 144));
    }
    return 0;
}
