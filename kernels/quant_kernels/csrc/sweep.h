/* GPTQ's column loop, with a strip of rows in the vectors' lanes. See sweep.py. */

enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES, AT_ONCE = ROWS / 2 /* columns, in registers */ };
typedef Floats Column[STRIP_VECTORS];

/* One strip of a block. Rows past the matrix's last are zeros, on a grid of scale 1. */
typedef struct {
    Column target[SWEEP_BLOCK], errors[SWEEP_BLOCK];
    Column wanted[SWEEP_BLOCK + AT_ONCE]; /* the target, with the feedback of finished groups */
    int64_t row, count;
} Strip;

TARGET INLINE void read_column(const Strip *strip, Column to, const float *from, float padding) {
    if (strip->count == STRIP) {
        memcpy(to, from + strip->row, sizeof(Column));
        return;
    }
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) to[v] = splat(padding);
    memcpy(to, from + strip->row, strip->count * sizeof(float));
}

TARGET INLINE void write_column(const Strip *strip, float *to, const Column from) {
    if (strip->count == STRIP) memcpy(to + strip->row, from, sizeof(Column));
    else memcpy(to + strip->row, from, strip->count * sizeof(float));
}

/* u = what AT_ONCE columns from `j` on want, with the errors of the columns `first` to below `end`. */
TARGET INLINE void feed(const Sweep *s, const Strip *strip, Column u[AT_ONCE], int64_t j, int64_t first, int64_t end) {
    UNROLL for (int c = 0; c < AT_ONCE; c++)
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) u[c][v] = strip->wanted[j + c][v];
    const float *feedback = s->feedback + first * s->feedback_stride + j;
    for (int64_t k = first; k < end; k++, feedback += s->feedback_stride)
        UNROLL for (int c = 0; c < AT_ONCE; c++)
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++) u[c][v] += strip->errors[k][v] * splat(feedback[c]);
}

/* The nearest whole number from 0 to `top`; ties go to even, as in torch. Floats from 2^23 on are whole. */
TARGET INLINE Floats nearest_code(Floats level, Floats top) {
    return (lesser(greater(level, splat(0.0f)), top) + splat(0x1p23f)) - splat(0x1p23f);
}

/* Sweep the columns `first` to below `end`. A trial is on one grid, and adds its loss to `cost`.
   Without `cost`, each column is on its group's grid, and the results are written. */
TARGET INLINE void sweep_columns(int kind, const Sweep *s, Strip *strip, int64_t first, int64_t end,
                                 Column scale, Column zero, Floats *cost) {
    const Table *restrict table = kind == NO_TABLE ? NULL : s->table;
    const Floats top = splat((float)s->top);
    Column inverse, u[AT_ONCE], codes, residuals;
    if (cost) UNROLL for (int v = 0; v < STRIP_VECTORS; v++) inverse[v] = splat(1.0f) / scale[v];
    for (int64_t start = first; start < end; start += AT_ONCE) {
        feed(s, strip, u, start, first, start);
        UNROLL for (int c = 0; c < AT_ONCE; c++) {
            const int64_t j = start + c;
            if (j >= end) break;
            if (!cost && s->groups) {
                read_column(strip, scale, s->scales + s->groups[j] * s->rows, 1.0f);
                read_column(strip, zero, s->zeros + s->groups[j] * s->rows, 0.0f);
            }
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
                Floats level = (cost ? u[c][v] * inverse[v] : u[c][v] / scale[v]) + zero[v];
                if (kind == NO_TABLE) level = codes[v] = nearest_code(level, top);
                else level = nearest_level(table, kind, level, cost ? NULL : codes + v);
                const Floats rounded = scale[v] * (level - zero[v]), error = strip->target[j][v] - rounded;
                strip->errors[j][v] = error;
                residuals[v] = u[c][v] - rounded;
                if (cost) cost[v] += splat(s->pivots[j]) * residuals[v] * residuals[v];
                UNROLL for (int later = c + 1; later < AT_ONCE; later++)
                    u[later][v] += error * splat(s->feedback[j * s->feedback_stride + MIN(start + later, end - 1)]);
            }
            if (cost) continue;
            write_column(strip, s->errors + j * s->rows, strip->errors[j]);
            write_column(strip, s->residuals + j * s->rows, residuals);
            float values[STRIP];
            memcpy(values, codes, sizeof values);
            uint8_t *restrict out = s->codes + j * s->rows + strip->row;
            for (int64_t r = 0, count = strip->count; r < count; r++) out[r] = (uint8_t)values[r];
        }
    }
}

/* Try every candidate on one group, and leave each row's best in `scale` and `zero`. */
TARGET INLINE void choose_grid(int kind, const Sweep *s, Strip *strip, int64_t group, Column scale, Column zero) {
    const int64_t groups = s->columns / s->length, first = group * s->length;
    float least[STRIP], costs[STRIP];
    int32_t best[STRIP] = {0};
    for (int r = 0; r < STRIP; r++) least[r] = INFINITY;
    for (int32_t trial = 0; trial < s->trials; trial++) {
        Column cost, tried_scale, tried_zero;
        read_column(strip, tried_scale, s->trial_scales + (trial * groups + group) * s->rows, 1.0f);
        read_column(strip, tried_zero, s->trial_zeros + (trial * groups + group) * s->rows, 0.0f);
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) cost[v] = splat(0.0f);
        sweep_columns(kind, s, strip, first, first + s->length, tried_scale, tried_zero, cost);
        memcpy(costs, cost, sizeof costs);
        for (int r = 0; r < STRIP; r++) {
            best[r] = costs[r] < least[r] ? trial : best[r];
            least[r] = costs[r] < least[r] ? costs[r] : least[r];
        }
    }
    for (int64_t r = 0, at = group * s->rows + strip->row; r < strip->count; r++, at++) {
        s->scales[at] = s->trial_scales[best[r] * groups * s->rows + at];
        s->zeros[at] = s->trial_zeros[best[r] * groups * s->rows + at];
    }
    read_column(strip, scale, s->scales + group * s->rows, 1.0f);
    read_column(strip, zero, s->zeros + group * s->rows, 0.0f);
}

/* One thread's strips of a block. */
TARGET INLINE void sweep_strips(int kind, const Sweep *s, Thread thread) {
    Strip strip;
    memset(strip.wanted[s->columns], 0, AT_ONCE * sizeof(Column));
    FOR_SHARE(index, thread, (s->rows + STRIP - 1) / STRIP) {
        strip.row = index * STRIP, strip.count = MIN(STRIP, s->rows - strip.row);
        for (int64_t j = 0; j < s->columns; j++) {
            read_column(&strip, strip.target[j], s->target + j * s->rows, 0.0f);
            read_column(&strip, strip.wanted[j], s->carry + j * s->rows, 0.0f);
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++) strip.wanted[j][v] += strip.target[j][v];
        }
        for (int64_t first = 0; first < s->columns; first += s->length) {
            const int64_t end = first + s->length;
            Column scale = {0}, zero = {0}, u[AT_ONCE];
            for (int64_t j = first; first && j < end; j += AT_ONCE) {
                feed(s, &strip, u, j, 0, first);
                UNROLL for (int c = 0; c < AT_ONCE; c++)
                    if (j + c < end) memcpy(strip.wanted[j + c], u[c], sizeof(Column));
            }
            if (s->trials) choose_grid(kind, s, &strip, first / s->length, scale, zero);
            sweep_columns(kind, s, &strip, first, end, scale, zero, NULL);
        }
    }
}

/* Each kind of grid has loops of its own, with no branch in them. */
TARGET NOT_INLINE void sweep_uniform(const Sweep *s, Thread thread) { sweep_strips(NO_TABLE, s, thread); }
TARGET NOT_INLINE void sweep_float(const Sweep *s, Thread thread) { sweep_strips(FLOAT_TABLE, s, thread); }
TARGET NOT_INLINE void sweep_small(const Sweep *s, Thread thread) { sweep_strips(SMALL_TABLE, s, thread); }
TARGET NOT_INLINE void sweep_large(const Sweep *s, Thread thread) { sweep_strips(LARGE_TABLE, s, thread); }

TARGET static void sweep(void *context, Thread thread) {
    const Sweep *s = context;
    if (s->top) sweep_uniform(s, thread);
    else if (s->table->kind == FLOAT_TABLE) sweep_float(s, thread);
    else if (s->table->kind == SMALL_TABLE) sweep_small(s, thread);
    else sweep_large(s, thread);
}
