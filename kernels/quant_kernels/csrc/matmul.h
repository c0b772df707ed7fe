/* The packed product, written once over the vector operations that each isa_*.c defines. */

/* The largest magnitude. They order like their bits, which vectorizes and lets a NaN win and spread. */
TARGET INLINE float peak_of(const float *values, int count) {
    int32_t largest = 0;
    for (int i = 0; i < count; i++) {
        const int32_t magnitude = bits_of(values[i]) & 0x7fffffff;
        largest = MAX(magnitude, largest);
    }
    return float_of(largest);
}

INLINE int is_roundable(float peak) { return peak > 1e-30f && peak < INFINITY; }

/* Round one row of activations to int8, in the weight's column order. */
TARGET static void round_row(const Weight *w, const float *x, Step *out) {
    for (int64_t step = 0; step < w->groups * w->steps; step++) {
        float values[STEP];
        if (w->columns) {
            const int32_t *columns = w->columns + step * STEP;
            for (int i = 0; i < STEP; i++) values[i] = columns[i] < 0 ? 0.0f : x[columns[i]];
        } else {
            memcpy(values, x + step * STEP, sizeof values);
        }
        const float peak = peak_of(values, STEP);
        int32_t sum = 0;
        if (is_roundable(peak)) {
            float inverse = 127.0f / peak;
            for (int i = 0; i < STEP; i++) {
                int32_t code = (int32_t)rintf(values[i] * inverse);
                out[step].codes[i] = (int8_t)code;
                sum += code;
            }
        } else {
            memset(out[step].codes, 0, STEP);
        }
        out[step].scale = peak / 127.0f;
        out[step].sum = out[step].scale * (float)sum + (step % w->steps ? out[step - 1].sum : 0.0f);
    }
}

/* The codes of inputs 4q to 4q+3 of a step, one to a byte, for LANES outputs. */
TARGET INLINE Ints unpack_quad(const uint32_t *words, int q, int bits) {
    if (bits == 8) return load_words(words + q * TILE);
    if (bits == 4) return field(load_words(words + q / 2 * TILE), q % 2 * 4, 0x0f0f0f0f);
    if (bits == 2) return field(load_words(words + q / 4 * TILE), q % 4 * 2, 0x03030303);
    if (q < 6) return field(load_words(words + q / 2 * TILE), q % 2 * 3, 0x07070707);
    return either(field(load_words(words + (q - 6) * TILE), 6, 0x03030303),
                  field(load_words(words + 2 * TILE), q - 2, 0x04040404));
}

/* y = Σ_groups scale · (Σ x·code − zero · Σ x) for LANES outputs, `count` times side by side: for
   that many rows of x, or if tiles are `apart`, for one row and that many tiles. All but the
   pointers and `apart` are constants after inlining, so the sums stay in registers. */
TARGET INLINE void multiply_many(const Weight *w, const uint32_t *lines, int lane, const Step *x,
                                 float *y, int bits, int count, int is_one_row, int64_t apart) {
    const int64_t steps = w->groups * w->steps, x_stride = is_one_row ? 0 : steps;
    const int64_t stride = is_one_row ? apart * (w->groups + steps * bits) * TILE : 0;
    const int streams = is_one_row ? count : 1, ahead = (streams > 1 ? 16 : 64) * TILE;
    Floats total[ROWS];
    UNROLL for (int r = 0; r < count; r++) total[r] = splat(0.0f);
    for (int64_t group = 0; group < w->groups; group++) {
        const uint32_t *grids = lines;
        Floats sum[ROWS];
        UNROLL for (int r = 0; r < count; r++) sum[r] = splat(0.0f);
        UNROLL for (int r = 0; r < streams; r++) PREFETCH(grids + r * stride + ahead);
        lines += TILE;
        for (int64_t step = 0; step < w->steps; step++, lines += bits * TILE, x++) {
            Ints dots[ROWS];
            UNROLL for (int r = 0; r < count; r++) dots[r] = no_ints();
            UNROLL for (int q = 0; q < STEP / 4; q++)
                UNROLL for (int r = 0; r < count; r++) {
                    int32_t quad;
                    if (q < bits && r < streams) PREFETCH(lines + r * stride + q * TILE + ahead);
                    memcpy(&quad, x[r * x_stride].codes + 4 * q, sizeof quad);
                    dots[r] = dot(dots[r], unpack_quad(lines + r * stride + lane, q, bits), quad, bits);
                }
            UNROLL for (int r = 0; r < count; r++)
                sum[r] = to_floats(widen(dots[r], bits)) * splat(x[r * x_stride].scale) + sum[r];
        }
        UNROLL for (int r = 0; r < count; r++) {
            const uint16_t *grid = (const uint16_t *)(grids + r * stride) + lane;
            total[r] += (sum[r] - load_halves(grid + TILE) * splat(x[r * x_stride - 1].sum)) * load_halves(grid);
        }
    }
    UNROLL for (int r = 0; r < count; r++)
        memcpy(y + r * (is_one_row ? apart : w->tiles) * TILE + lane, &total[r], sizeof(Floats));
}

#define MULTIPLY(tile, row, ...)                                                               \
    for (int lane = 0; lane < TILE; lane += LANES)                                             \
    multiply_many(w, w->lines + (tile) * (w->groups + steps * bits) * TILE, lane,              \
                  x + (row) * steps, y + ((row) * w->tiles + (tile)) * TILE, bits, __VA_ARGS__)

/* Whether one row reads several runs of tiles at once. An Intel core fetches many streams faster
   than one, and an AMD core slower. Scalar code is too slow to wait for memory either way. */
INLINE int reads_many_streams(void) {
#ifdef HAVE_X86
    if (LANES > 1) return !__builtin_cpu_is("amd");
#endif
    return 1;
}

TARGET INLINE void multiply_width(const Weight *w, int64_t tile, int64_t end, const Step *x,
                                  int64_t batch, float *y, int bits) {
    const int64_t steps = w->groups * w->steps;
    const int64_t run = batch == 1 && reads_many_streams() ? (end - tile) / ROWS : 0;
    for (int64_t i = 0; i < run; i++) MULTIPLY(tile + i, 0, ROWS, 1, run);
    for (tile += run * ROWS; tile < end; tile++) {
        int64_t row = 0;
        for (; row + ROWS <= batch; row += ROWS) MULTIPLY(tile, row, ROWS, 0, 0);
        for (; row + 2 <= batch; row += 2) MULTIPLY(tile, row, 2, 0, 0);
        if (row < batch) MULTIPLY(tile, row, 1, 0, 0);
    }
}

/* The outputs of the tiles from `first` to below `end`. */
TARGET static void multiply_tiles(const Weight *w, int64_t first, int64_t end, const Step *x,
                                  int64_t batch, float *y) {
    switch (w->bits) {
        case 2: multiply_width(w, first, end, x, batch, y, 2); break;
        case 3: multiply_width(w, first, end, x, batch, y, 3); break;
        case 4: multiply_width(w, first, end, x, batch, y, 4); break;
        default: multiply_width(w, first, end, x, batch, y, 8);
    }
}
