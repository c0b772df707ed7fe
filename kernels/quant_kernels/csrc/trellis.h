/* The product with a trellis-coded matrix, y = ((x · suh) H · V) H · svh. See cpu_trellis.py.

   A value of V is affine in the sum of the four bytes of its state's hash. Those sums meet int16
   activations in exact integer arithmetic, so one row or many, on any instruction set, give the
   same integers. Each word of `Ints` is two 16-bit halves here: two inputs of one output.

   window(a, b, shift)    in each half, a << shift | b >> (16 - shift)
   funnel(a, b, shift)    the same in one instruction, where HAS_FUNNEL
   preceding(line, lane)  for each half, the one before it among its tile's 16, which form a ring
   byte_sums(states)      in each half, the sum of the bytes of state * MUL1, modulo 2^32
   repeat(word)           the word in every lane */

#ifndef HAS_FUNNEL
#define HAS_FUNNEL 0
#define funnel window
#endif

enum {
    MIDDLE = 510,   /* the mean of a byte sum */
    PEAK = 16383,   /* of a rounded activation: RUN * PEAK * MIDDLE < 2^31 */
    PANEL = 2 * TILE, /* outputs whose rings are interleaved */
    PAIRS = TILE / 2,
    LINES_AHEAD = 64,
};

#define VALUE_STEP (887.0f / 131072)
#define MIDDLE_VALUE ((float)((MIDDLE + 1024) * (887.0 / 131072) - 10.3828125))

/* Each pass sums neighbours into the first half and subtracts them into the second. Compilers
   vectorize that, and log2(size) such passes leave Sylvester's order. */
TARGET INLINE void transform_blocks(float *x, int64_t count, int size) {
    for (; count; count -= size, x += size) {
        float block[HADAMARD], next[HADAMARD];
        for (int i = 0; i < size; i++) block[i] = x[i];
        UNROLL for (int done = 1; done < size; done *= 2) {
            for (int i = 0; i < size / 2; i++)
                next[i] = block[2 * i] + block[2 * i + 1], next[size / 2 + i] = block[2 * i] - block[2 * i + 1];
            for (int i = 0; i < size; i++) block[i] = next[i];
        }
        for (int i = 0; i < size; i++) x[i] = block[i];
    }
}

/* The Hadamard transform of `count` values of an axis of `length`. Returns the factor that would
   make it orthonormal. */
TARGET static float hadamard(float *x, int64_t count, int64_t length) {
    const int64_t size = MIN(length & -length, HADAMARD);
    switch (size) {
        case 16: transform_blocks(x, count, 16); break;
        case 32: transform_blocks(x, count, 32); break;
        case 64: transform_blocks(x, count, 64); break;
        default: transform_blocks(x, count, HADAMARD);
    }
    return 1 / sqrtf((float)size);
}

TARGET INLINE void scale_by(float *x, const uint16_t *scales, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += LANES)
        store_floats(x + i, load_floats(x + i) * load_halves(scales + i) * splat(factor));
}

/* Round (x · suh) H to int16, for one row. */
TARGET static void transform_inputs(const Weight *w, const float *x, Run *out) {
    for (int64_t first = 0; first < w->suh_length; first += RUN, out++) {
        const int count = (int)MIN(RUN, w->suh_length - first);
        const int given = (int)MAX(MIN(count, w->inputs - first), 0);
        float values[RUN];
        if (given) memcpy(values, x + first, given * sizeof(float));
        memset(values + given, 0, (count - given) * sizeof(float));
        scale_by(values, w->suh + first, count, 1);
        const float factor = hadamard(values, count, w->suh_length), peak = peak_of(values, count);
        int16_t codes[RUN];
        int32_t sum = 0;
        if (is_roundable(peak)) {
            const float inverse = PEAK / peak;
            for (int i = 0; i < count; i++) sum += codes[i] = (int16_t)(int32_t)rintf(values[i] * inverse);
        } else {
            memset(codes, 0, sizeof codes);
        }
        for (int i = 0; i < count; i += 8) /* inputs i and i + 4 share a word */
            UNROLL for (int j = 0; j < 8; j++) out->codes[i + j] = codes[i + j / 2 + j % 2 * 4];
        const float unit = peak / PEAK * factor;
        out->start = -MIDDLE * sum, out->scale = unit * VALUE_STEP;
        out->offset = unit * MIDDLE_VALUE * (float)sum;
    }
}

/* y = y H · svh, for one row. */
TARGET static void transform_outputs(const Weight *w, float *y) {
    scale_by(y, w->svh, w->svh_length, hadamard(y, w->svh_length, w->svh_length));
}

TARGET INLINE Ints input_pair(const Run *x, int64_t pair) {
    int32_t word;
    memcpy(&word, x->codes + 2 * pair, sizeof word);
    return repeat(word);
}

/* A lane's two outputs: `totals` [2, TILE] gain what the integer `sums` of a run stand for. */
TARGET INLINE void add_run(float *totals, const Ints sums[2], const Run *x) {
    UNROLL for (int c = 0; c < 2; c++) {
        const Floats part = to_floats(sums[c]) * splat(x->scale) + splat(x->offset);
        store_floats(totals + c * TILE, load_floats(totals + c * TILE) + part);
    }
}

/* Decode `depth` tiles of inputs for LANES lanes. If `is_one_row`, multiply by x in registers and add
   to `totals`. Otherwise write the byte sums to `decoded` [pairs, 2]. */
TARGET INLINE void decode_run(const uint32_t *lines, int lane, int64_t depth, const Run *x, float *totals,
                              Ints *decoded, int is_one_row, int has_funnel, int bits) {
    Ints sums[2] = {repeat(x->start), repeat(x->start)};
    for (int64_t tile = 0; tile < depth; tile++, lines += bits * TILE) {
        Ints words[1 + 8];
        words[0] = preceding(lines + (bits - 1) * TILE, lane);
        UNROLL for (int i = 0; i < bits; i++) {
            words[1 + i] = load_words(lines + i * TILE + lane);
            PREFETCH(lines + (i + LINES_AHEAD) * TILE);
        }
        UNROLL_FULLY for (int position = 0; position < 16; position++) {
            const int word = (position + 1) * bits / 16, shift = (position + 1) * bits % 16;
            Ints states = words[word];
            if (shift) states = has_funnel ? funnel(states, words[word + 1], shift) : window(states, words[word + 1], shift);
            const Ints values = byte_sums(states);
            const int c = position / 4 % 2, pair = (position & 2) * 2 + position / 8 * 2 + position % 2;
            if (is_one_row) sums[c] = dot_int16(sums[c], values, input_pair(x, tile * PAIRS + pair));
            else decoded[(tile * PAIRS + pair) * 2 + c] = values;
        }
    }
    if (is_one_row) add_run(totals, sums, x);
}

/* `count` rows of x, which lie `runs` apart, times a decoded run. */
TARGET INLINE void multiply_decoded(const Ints *decoded, int64_t depth, const Run *x, int64_t runs,
                                    float *totals, int count) {
    Ints sums[ROWS][2];
    UNROLL for (int r = 0; r < count; r++) sums[r][0] = sums[r][1] = repeat(x[r * runs].start);
    for (int64_t pair = 0; pair < depth * PAIRS; pair++)
        UNROLL for (int r = 0; r < count; r++) {
            const Ints inputs = input_pair(x + r * runs, pair);
            UNROLL for (int c = 0; c < 2; c++) sums[r][c] = dot_int16(sums[r][c], decoded[2 * pair + c], inputs);
        }
    UNROLL for (int r = 0; r < count; r++) add_run(totals + r * PANEL, sums[r], x + r * runs);
}

#define DECODE_RUN(...)                                                                         \
    switch (bits) {                                                                             \
        case 2: decode_run(lines, lane, depth, x, totals, decoded, __VA_ARGS__, 2); break;      \
        case 3: decode_run(lines, lane, depth, x, totals, decoded, __VA_ARGS__, 3); break;      \
        case 4: decode_run(lines, lane, depth, x, totals, decoded, __VA_ARGS__, 4); break;      \
        case 5: decode_run(lines, lane, depth, x, totals, decoded, __VA_ARGS__, 5); break;      \
        case 6: decode_run(lines, lane, depth, x, totals, decoded, __VA_ARGS__, 6); break;      \
        case 7: decode_run(lines, lane, depth, x, totals, decoded, __VA_ARGS__, 7); break;      \
        default: decode_run(lines, lane, depth, x, totals, decoded, __VA_ARGS__, 8);            \
    }

#define MULTIPLY_ROWS(count)                                                                    \
    for (; row + count <= batch; row += count)                                                  \
    multiply_decoded(decoded, depth, x + row * runs, runs, totals + row * PANEL, count)

/* One run of inputs and LANES lanes of a panel, for every row. Several rows share one decoding,
   which stays in the first-level cache. */
TARGET static void multiply_run(const uint32_t *lines, int lane, int64_t depth, int64_t bits, const Run *x,
                                int64_t runs, int64_t batch, float *totals) {
    Ints decoded[RUN];
    if (batch == 1) {
        if (HAS_FUNNEL) DECODE_RUN(1, 1)
        else DECODE_RUN(1, 0)
        return;
    }
    DECODE_RUN(0, 0)
    int64_t row = 0;
    MULTIPLY_ROWS(ROWS);
    if (ROWS > 4) MULTIPLY_ROWS(4);
    MULTIPLY_ROWS(2);
    MULTIPLY_ROWS(1);
}

/* y = x V for at most CHUNK rows, in the panels that start at the tiles from `first` to below `end`. */
TARGET static void multiply_panels(const Weight *w, int64_t first, int64_t end, const Run *x,
                                   int64_t batch, float *y) {
    const int64_t depth = w->suh_length / TILE, runs = runs_of(w);
    for (int64_t panel = (first + 1) / 2; 2 * panel < end; panel++) {
        ALIGNED float totals[CHUNK * PANEL];
        memset(totals, 0, batch * PANEL * sizeof(float));
        for (int64_t run = 0, tile = 0; run < runs; run++, tile += RUN / TILE)
            for (int lane = 0; lane < TILE; lane += LANES)
                multiply_run(w->lines + (panel * depth + tile) * w->bits * TILE, lane,
                             MIN(RUN / TILE, depth - tile), w->bits, x + run, runs, batch, totals + lane);
        for (int64_t row = 0; row < batch; row++)
            UNROLL for (int eight = 0; eight < 4; eight++) /* from [c, tile, 8] to [tile, c, 8] */
                memcpy(y + row * w->tiles * TILE + panel * PANEL + 8 * eight,
                       totals + row * PANEL + eight % 2 * TILE + eight / 2 * 8, 8 * sizeof(float));
    }
}
