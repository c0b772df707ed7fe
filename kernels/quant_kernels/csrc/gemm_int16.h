/* The same product with its operands rounded to int16, which x86 multiplies twice as fast.

   Each run of a row of a, or of a column of b, is scaled to a norm just under 2^15. So by the
   Cauchy-Schwarz inequality no sum overflows 32 bits. A packed panel is [pairs of steps, width]
   words, and then at GEMM_DEPTH the width's scales. */

enum { GEMM_LINES = 3 * GEMM_COLUMNS }; /* that are packed together: whole panels of a, or of b */

/* The value of 1 in a run with this sum of squares. The floor covers squares that underflow. */
TARGET INLINE float unit_of(float squares) { return sqrtf(squares + 1e-32f) / 32700; }

/* The nearest int16, as the low half of a word. A NaN shows in the run's scale instead. */
TARGET INLINE uint32_t nearest_int16(float x) { return bits_of(x + 0x1.8p23f) & 0xffff; }

/* Lines that lie side by side, as the columns of a contiguous matrix do. */
TARGET INLINE void round_across(float *packed, const float *x, int64_t stride, int count, int64_t depth, int width) {
    float squares[GEMM_LINES] = {0}, factors[GEMM_LINES];
    uint32_t words[GEMM_LINES] = {0};
    for (int64_t k = 0; k < depth; k++)
        for (int i = 0; i < count; i++) squares[i] += x[k * stride + i] * x[k * stride + i];
    for (int i = 0; i < GEMM_LINES; i++) {
        const float unit = unit_of(squares[i]);
        packed[i / width * width * GEMM_PANEL + GEMM_DEPTH * width + i % width] = unit;
        factors[i] = 1 / unit;
    }
    for (int64_t k = 0; k < depth; k += 2) {
        const float *even = x + k * stride, *odd = k + 1 < depth ? even + stride : even;
        const uint32_t kept = k + 1 < depth ? 0xffffffff : 0xffff;
        for (int i = 0; i < count; i++)
            words[i] = (nearest_int16(even[i] * factors[i]) | nearest_int16(odd[i] * factors[i]) << 16) & kept;
        for (int i = 0; i < GEMM_LINES; i += width)
            memcpy(packed + i * GEMM_PANEL + k / 2 * width, words + i, width * sizeof(float));
    }
}

/* One line. `packed` is its place in its panel, and a line that is read soon lies `ahead` of it. */
TARGET INLINE void round_along(float *packed, const float *x, int64_t stride, int64_t ahead, int64_t depth,
                               int64_t pairs, int width) {
    uint16_t halves[2 * GEMM_DEPTH];
    Floats even = splat(0.0f), odd = even;
    int64_t done = 0;
    for (; stride == 1 && done + 2 * LANES <= depth; done += 2 * LANES) {
        const Floats first = load_floats(x + done), second = load_floats(x + done + LANES);
        even += first * first, odd += second * second;
        PREFETCH(x + done + ahead);
    }
    float squares = 0;
    for (int lane = 0; lane < LANES; lane++) squares += (even + odd)[lane];
    for (; done < depth; done++) squares += x[done * stride] * x[done * stride];
    const float unit = packed[GEMM_DEPTH * width] = unit_of(squares), factor = 1 / unit;
    for (int64_t k = 0; k < depth; k++) halves[k] = nearest_int16(x[k * stride] * factor);
    for (int64_t k = depth; k < 2 * pairs; k++) halves[k] = 0;
    UNROLL for (int64_t k = 0; k < pairs; k++) memcpy(packed + k * width, halves + 2 * k, sizeof(float));
}

/* `depth` steps of GEMM_LINES lines of x, of which it has `count`, as panels of `width` lines. */
TARGET INLINE void round_lines(float *packed, const float *x, int64_t line_stride, int64_t depth_stride,
                               int64_t count, int64_t depth, int width) {
    if (line_stride == 1 && count >= GEMM_LINES) round_across(packed, x, depth_stride, GEMM_LINES, depth, width);
    else if (line_stride == 1) round_across(packed, x, depth_stride, count, depth, width);
    else for (int i = 0; i < GEMM_LINES; i++) {
        float *place = packed + i / width * width * GEMM_PANEL + i % width;
        const int64_t pairs = (depth + 1) / 2;
        if (i >= count) round_along(place, x, 1, 0, 0, pairs, width);
        else if (depth_stride == 1) round_along(place, x + i * line_stride, 1, 2 * line_stride, depth, pairs, width);
        else round_along(place, x + i * line_stride, depth_stride, 0, depth, pairs, width);
    }
}

TARGET INLINE void multiply_int16_tile(const Gemm *g, const float *a, const float *b, int64_t pairs, int64_t row, int64_t column) {
    const float *a_units = a + GEMM_DEPTH * GEMM_ROWS, *b_units = b + GEMM_DEPTH * GEMM_COLUMNS;
    Ints sums[GEMM_ROWS][2];
    UNROLL_FULLY for (int r = 0; r < GEMM_ROWS; r++) sums[r][0] = sums[r][1] = no_ints();
    prefetch_tile(g, row, column);
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < pairs; k++, a += GEMM_ROWS, b += GEMM_COLUMNS) {
        const Ints left = load_words((const uint32_t *)b), right = load_words((const uint32_t *)b + LANES);
        PREFETCH(b + 16 * GEMM_COLUMNS);
        if (LANES == 16) PREFETCH(b + 16 * GEMM_COLUMNS + LANES);
        UNROLL_FULLY for (int r = 0; r < GEMM_ROWS; r++) {
            const Ints pair = (Ints)splat(a[r]);
            sums[r][0] = dot_int16(sums[r][0], left, pair), sums[r][1] = dot_int16(sums[r][1], right, pair);
        }
    }
    Floats products[GEMM_ROWS][2];
    UNROLL_FULLY for (int r = 0; r < GEMM_ROWS; r++)
        UNROLL for (int half = 0; half < 2; half++)
            products[r][half] = to_floats(sums[r][half]) * splat(a_units[r]) * load_floats(b_units + half * LANES);
    add_tile(g, products, row, column);
}

TARGET static void gemm_int16(void *context, Thread thread) {
    const Gemm *g = context;
    const int64_t lefts = (g->rows + GEMM_LINES - 1) / GEMM_LINES, rights = (g->columns + GEMM_LINES - 1) / GEMM_LINES;
    const int64_t runs = (g->depth + 2 * GEMM_DEPTH - 1) / (2 * GEMM_DEPTH), run = (g->depth + runs - 1) / runs;
    float *const b = g->scratch, *const a = b + rights * GEMM_LINES * GEMM_PANEL;
    for (int64_t k = 0; k < g->depth; k += run) {
        const int64_t depth = MIN(run, g->depth - k);
        if (k) barrier(thread);
        FOR_SHARE(i, thread, lefts) {
            const int64_t row = i * GEMM_LINES;
            round_lines(a + row * GEMM_PANEL, g->a.values + row * g->a.row_stride + k * g->a.column_stride,
                        g->a.row_stride, g->a.column_stride, g->rows - row, depth, GEMM_ROWS);
        }
        FOR_SHARE(j, thread, rights) {
            const int64_t column = j * GEMM_LINES;
            round_lines(b + column * GEMM_PANEL, g->b.values + column * g->b.column_stride + k * g->b.row_stride,
                        g->b.column_stride, g->b.row_stride, g->columns - column, depth, GEMM_COLUMNS);
        }
        barrier(thread);
        FOR_TILES(row, column, g, thread)
            multiply_int16_tile(g, a + row * GEMM_PANEL, b + column * GEMM_PANEL, (depth + 1) / 2, row, column);
    }
}
