/* The float32 matrix product's inner loops, over the vector operations of each isa_*.c. */

enum { GEMM_ROWS = 3 * ROWS / 2, GEMM_COLUMNS = 2 * LANES }; /* a tile of sums, in registers */

/* `depth` steps of `count` lines of x as [depth, width], with zeros for the lines that it lacks. */
TARGET INLINE void pack_lines(float *restrict packed, const float *restrict x, int64_t line_stride,
                              int64_t depth_stride, int64_t count, int64_t depth, int width) {
    if (count >= width && line_stride == 1) {
        for (int64_t k = 0; k < depth; k++) memcpy(packed + k * width, x + k * depth_stride, width * sizeof(float));
        return;
    }
    if (count < width) memset(packed, 0, depth * width * sizeof(float));
    for (int64_t line = 0; line < MIN(count, width); line++)
        for (int64_t k = 0; k < depth; k++) packed[k * width + line] = x[line * line_stride + k * depth_stride];
}

/* A tile's rows of a. Where they are contiguous they stay so, as [GEMM_ROWS, GEMM_DEPTH]. */
TARGET INLINE void pack_left(float *packed, const Matrix *a, int64_t row, int64_t rows, int64_t k, int64_t depth) {
    const float *x = a->values + row * a->row_stride + k * a->column_stride;
    if (a->column_stride != 1) {
        pack_lines(packed, x, a->row_stride, a->column_stride, rows - row, depth, GEMM_ROWS);
        return;
    }
    for (int r = 0; r < GEMM_ROWS; r++)
        if (row + r < rows) memcpy(packed + r * GEMM_DEPTH, x + r * a->row_stride, depth * sizeof(float));
        else memset(packed + r * GEMM_DEPTH, 0, depth * sizeof(float));
}

TARGET INLINE void prefetch_tile(const Gemm *g, int64_t row, int64_t column) {
    UNROLL_FULLY for (int r = 0; r < GEMM_ROWS; r++) {
        const float *out = g->out + (row + r) * g->out_stride + column;
        PREFETCH(out);
        PREFETCH(out + GEMM_COLUMNS - 1);
    }
}

/* Add alpha · sums to as much of a tile as `out` has. */
TARGET INLINE void add_tile(const Gemm *g, Floats sums[GEMM_ROWS][2], int64_t row, int64_t column) {
    float *out = g->out + row * g->out_stride + column;
    const int64_t reach = g->is_lower ? MIN(g->columns, row + 1) : g->columns;
    const Floats alpha = splat(g->alpha);
    if (row + GEMM_ROWS <= g->rows && column + GEMM_COLUMNS <= reach) {
        UNROLL_FULLY for (int r = 0; r < GEMM_ROWS; r++)
            UNROLL for (int half = 0; half < 2; half++) {
                float *at = out + r * g->out_stride + half * LANES;
                store_floats(at, load_floats(at) + alpha * sums[r][half]);
            }
        return;
    }
    float tile[GEMM_ROWS][GEMM_COLUMNS];
    UNROLL_FULLY for (int r = 0; r < GEMM_ROWS; r++)
        UNROLL for (int half = 0; half < 2; half++) store_floats(tile[r] + half * LANES, sums[r][half]);
    for (int64_t r = 0; r < MIN(GEMM_ROWS, g->rows - row); r++) {
        const int64_t end = (g->is_lower ? MIN(g->columns, row + r + 1) : g->columns) - column;
        for (int64_t c = 0; c < MIN(GEMM_COLUMNS, end); c++) out[r * g->out_stride + c] += g->alpha * tile[r][c];
    }
}

/* The strides of `a` are constants after inlining. */
TARGET INLINE void multiply_tile(const Gemm *g, const float *a, int a_row, int a_step, const float *b,
                                 int64_t depth, int64_t row, int64_t column) {
    Floats sums[GEMM_ROWS][2];
    UNROLL_FULLY for (int r = 0; r < GEMM_ROWS; r++) sums[r][0] = sums[r][1] = splat(0.0f);
    prefetch_tile(g, row, column);
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++, a += a_step, b += GEMM_COLUMNS) {
        const Floats left = load_floats(b), right = load_floats(b + LANES);
        PREFETCH(b + 16 * GEMM_COLUMNS);
        if (LANES == 16) PREFETCH(b + 16 * GEMM_COLUMNS + LANES);
        UNROLL_FULLY for (int r = 0; r < GEMM_ROWS; r++) {
            const Floats value = splat(a[r * a_row]);
            sums[r][0] += left * value, sums[r][1] += right * value;
        }
    }
    add_tile(g, sums, row, column);
}

/* A thread's tiles. Some panels of b stay in the second-level cache while those of a pass over them. */
enum { GEMM_CACHED = 12 * GEMM_COLUMNS };
#define FOR_TILES(row, column, g, thread)                                                                  \
    for (int64_t first = 0; first < g->columns; first += GEMM_CACHED)                                      \
        for (int64_t row = thread.index * GEMM_ROWS; row < g->rows; row += thread.count * GEMM_ROWS)       \
            for (int64_t column = first, end = MIN(MIN(first + GEMM_CACHED, g->columns),                   \
                                                   g->is_lower ? row + GEMM_ROWS : g->columns);            \
                 column < end; column += GEMM_COLUMNS)

/* One thread's part of a product. Both operands are packed for each GEMM_DEPTH steps. */
TARGET static void gemm(void *context, Thread thread) {
    const Gemm *g = context;
    const int64_t lefts = (g->rows + GEMM_ROWS - 1) / GEMM_ROWS, rights = (g->columns + GEMM_COLUMNS - 1) / GEMM_COLUMNS;
    const int64_t left_size = GEMM_ROWS * GEMM_DEPTH, right_size = GEMM_COLUMNS * GEMM_DEPTH;
    float *const b = g->scratch, *const a = b + rights * right_size;
    for (int64_t k = 0; k < g->depth; k += GEMM_DEPTH) {
        const int64_t depth = MIN(GEMM_DEPTH, g->depth - k);
        if (k) barrier(thread);
        FOR_SHARE(i, thread, lefts) pack_left(a + i * left_size, &g->a, i * GEMM_ROWS, g->rows, k, depth);
        FOR_SHARE(j, thread, rights)
            pack_lines(b + j * right_size, g->b.values + k * g->b.row_stride + j * GEMM_COLUMNS * g->b.column_stride,
                       g->b.column_stride, g->b.row_stride, g->columns - j * GEMM_COLUMNS, depth, GEMM_COLUMNS);
        barrier(thread);
        FOR_TILES(row, column, g, thread) {
            const float *left = a + row * GEMM_DEPTH, *right = b + column * GEMM_DEPTH;
            if (g->a.column_stride == 1) multiply_tile(g, left, GEMM_DEPTH, 1, right, depth, row, column);
            else multiply_tile(g, left, 1, GEMM_ROWS, right, depth, row, column);
        }
    }
}
