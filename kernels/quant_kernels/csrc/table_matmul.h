/* The packed product for a table of levels, which it holds as integers. See cpu_table.py. */

#if defined(WITH_VNNI) || !defined(SHORTS)
enum { DOTS_WHOLE_BYTES = 1 }; /* whether a dot with 8 bits costs no more than one with 4 */
#else
enum { DOTS_WHOLE_BYTES = 0 };
#endif

/* table[index] for each byte of `indices`, in a table of 16. */
TARGET INLINE Ints look_up_bytes(const uint8_t *table, Ints indices) {
#ifdef SHORTS
    return (Ints)fan_out((const int16_t *)table, (Shorts)indices);
#else
    Ints found = 0;
    UNROLL for (int at = 0; at < 32; at += 8) found |= (Ints)table[indices >> at & 15] << at;
    return found;
#endif
}

/* The int16 levels of each word's bytes 0 and 2, or if `is_odd`, 1 and 3. */
TARGET NOT_INLINE Ints gather_pair(const Levels *t, Ints codes, int is_odd) {
    uint32_t words[LANES];
    memcpy(words, &codes, sizeof words);
    for (int lane = 0; lane < LANES; lane++) {
        const uint32_t word = words[lane] >> 8 * is_odd;
        words[lane] = t->shorts[word & 255] | (uint32_t)t->shorts[word >> 16 & 255] << 16;
    }
    return load_words(words);
}

/* The same. In FP8, a level is a factor for its low nibble times one for its high nibble. */
TARGET INLINE Ints decode_pair(const Levels *t, int kind, Ints codes, int is_odd) {
#ifdef SHORTS
    if (kind == FP8_LEVELS) {
        const Ints exponents = field(codes, 4, 0x0f0f0f0f), mantissas = look_up_bytes(t->bytes[0], field(codes, 0, 0x0f0f0f0f));
        const Ints low = look_up_bytes(t->bytes[1], exponents), high = look_up_bytes(t->bytes[2], exponents);
        const int tops = (int)0xff00ff00;
        const Shorts mantissa = is_odd ? (Shorts)field(mantissas, 0, tops) : shifted((Shorts)mantissas, 8);
        const Ints power = is_odd ? either(field(low, 8, ~tops), field(high, 0, tops))
                                  : either(field(low, 0, ~tops), (Ints)shifted((Shorts)high, 8));
        return (Ints)high_product(mantissa, (Shorts)power);
    }
#endif
    return gather_pair(t, codes, is_odd);
}

/* Round one row of activations to steps of `length`: 16 in int8, or 32 in 12 bits of an int16. */
TARGET INLINE void round_table_steps(const Weight *w, const float *x, char *out, int length) {
    const float top = length == STEP ? 2047.0f : 127.0f; /* 32 * 2047 * 2^15 < 2^31 */
    float total = 0;
    for (int64_t group = 0, first = 0; group < w->groups; group++, total = 0)
        for (int64_t i = 0; i < w->steps; i++, first += length, out += table_step_bytes(w->bits)) {
            TableStep *step = (TableStep *)out;
            float values[STEP];
            int32_t codes[STEP], sum = 0;
            if (!w->columns) memcpy(values, x + first, length * sizeof(float));
            else for (int k = 0; k < length; k++) values[k] = w->columns[first + k] < 0 ? 0.0f : x[w->columns[first + k]];
            const float peak = peak_of(values, length), inverse = top / peak;
            if (!is_roundable(peak)) memset(codes, 0, sizeof codes);
            else {
#pragma omp simd reduction(+ : sum)
                for (int k = 0; k < length; k++) sum += codes[k] = (int32_t)rintf(values[k] * inverse);
            }
            if (length < STEP) for (int k = 0; k < length; k++) ((int8_t *)(step + 1))[k] = (int8_t)codes[k];
            else for (int k = 0; k < length; k += 4) { /* in the order of `decode_pair` */
                int16_t *quad = (int16_t *)(step + 1) + k;
                quad[0] = codes[k], quad[1] = codes[k + 2], quad[2] = codes[k + 1], quad[3] = codes[k + 3];
            }
            step->scale = peak / top;
            step->sum = total += step->scale * (float)sum;
        }
}

TARGET static void round_table_row(const Weight *w, const float *x, char *out) {
    if (w->bits == 4) round_table_steps(w, x, out, STEP / 2);
    else round_table_steps(w, x, out, STEP);
}

/* As `multiply_many`. `lines` is how many a tile has. */
TARGET INLINE void multiply_table_many(const Weight *w, int64_t tile, int64_t lines, int lane, const char *x,
                                       float *y, int kind, int count, int is_one_row, int64_t apart) {
    const Levels *restrict t = w->levels;
    const int bits = kind < FP8_LEVELS ? 4 : 8, words = bits == 4 ? 2 : 8, size = table_step_bytes(bits);
    const int64_t x_stride = is_one_row ? 0 : w->groups * w->steps * size, stride = is_one_row ? apart * lines * TILE : 0;
    const int streams = is_one_row ? count : 1, ahead = (streams > 1 ? 16 : 64) * TILE;
    const uint32_t *at = w->lines + tile * lines * TILE + lane;
    Floats total[ROWS];
    UNROLL for (int r = 0; r < count; r++) total[r] = splat(0.0f);
    for (int64_t group = 0; group < w->groups; group++) {
        const float *grids = (const float *)at;
        Floats sum[ROWS];
        UNROLL for (int r = 0; r < count; r++) sum[r] = splat(0.0f);
        UNROLL for (int r = 0; r < streams; r++) PREFETCH(at + r * stride + ahead);
        at += t->grid_lines * TILE;
        for (int64_t step = 0; step < w->steps; step++, at += words * TILE, x += size) {
            Ints dots[ROWS], highs[ROWS], first = no_ints(), second = first;
            UNROLL for (int r = 0; r < count; r++) dots[r] = highs[r] = no_ints();
            UNROLL for (int q = 0; q < bits; q++)
                UNROLL for (int r = 0; r < count; r++) {
                    const int32_t *quads = (const int32_t *)(x + r * x_stride + sizeof(TableStep));
                    if (r < streams) {
                        const Ints codes = unpack_quad(at + r * stride, q, bits);
                        if (q < words) PREFETCH(at + r * stride + q * TILE + ahead);
                        if (bits == 8) first = decode_pair(t, kind, codes, 0), second = decode_pair(t, kind, codes, 1);
                        else first = look_up_bytes(t->bytes[kind == BYTE_LEVELS], codes);
                        if (kind == BYTE_LEVELS) second = look_up_bytes(t->bytes[2], codes);
                    }
                    if (bits == 4) dots[r] = dot(dots[r], first, quads[q], 4);
                    else dots[r] = dot_int16(dot_int16(dots[r], first, repeat(quads[2 * q])), second, repeat(quads[2 * q + 1]));
                    if (kind == BYTE_LEVELS) highs[r] = dot(highs[r], second, quads[q], 4);
                }
            UNROLL for (int r = 0; r < count; r++) {
                Floats part = to_floats(widen(dots[r], bits));
                if (kind == BYTE_LEVELS) part += to_floats(widen(highs[r], 4)) * splat(16.0f);
                sum[r] += part * splat(((const TableStep *)(x + r * x_stride))->scale);
            }
        }
        Floats zero = splat(t->bias);
        UNROLL for (int r = 0; r < count; r++) {
            if (r < streams && t->grid_lines > 1) zero = load_floats(grids + r * stride + TILE) * splat(t->factor) + splat(t->bias);
            total[r] += (sum[r] - zero * splat(((const TableStep *)(x + r * x_stride - size))->sum)) * load_floats(grids + r * stride);
        }
    }
    UNROLL for (int r = 0; r < count; r++)
        store_floats(y + r * (is_one_row ? apart : w->tiles) * TILE + lane, total[r] * splat(1.0f / t->factor));
}

#define MULTIPLY_TABLE(tile, row, ...)                                                    \
    for (int lane = 0; lane < TILE; lane += LANES)                                        \
    multiply_table_many(w, tile, lines, lane, x + (row) * rounded_bytes(w), y + ((row) * w->tiles + (tile)) * TILE, kind, __VA_ARGS__)

TARGET INLINE void multiply_table_kind(const Weight *w, int64_t tile, int64_t end, const char *x, int64_t batch,
                                       float *y, int kind) {
    const int64_t lines = w->groups * (w->levels->grid_lines + w->steps * (w->bits == 4 ? 2 : 8));
    const int64_t run = kind != SHORT_LEVELS && LANES > 1 && batch == 1 && reads_many_streams() ? (end - tile) / 4 : 0;
    for (int64_t i = 0; i < run; i++) MULTIPLY_TABLE(tile + i, 0, 4, 1, run);
    for (tile += run * 4; tile < end; tile++) {
        int64_t row = 0;
        for (; row + ROWS <= batch; row += ROWS) MULTIPLY_TABLE(tile, row, ROWS, 0, 0);
        for (; kind != SHORT_LEVELS && row + 2 <= batch; row += 2) MULTIPLY_TABLE(tile, row, 2, 0, 0);
        for (; row < batch; row++) MULTIPLY_TABLE(tile, row, 1, 0, 0);
    }
}

/* The outputs of the tiles from `first` to below `end`. */
TARGET static void multiply_table_tiles(const Weight *w, int64_t first, int64_t end, const char *x, int64_t batch, float *y) {
    const int kind = w->levels->kind;
    if (kind == BYTE_LEVELS && !DOTS_WHOLE_BYTES) multiply_table_kind(w, first, end, x, batch, y, BYTE_LEVELS);
    else if (kind < FP8_LEVELS) multiply_table_kind(w, first, end, x, batch, y, NARROW_LEVELS);
    else if (kind == FP8_LEVELS && LANES > 1) multiply_table_kind(w, first, end, x, batch, y, FP8_LEVELS);
    else multiply_table_kind(w, first, end, x, batch, y, SHORT_LEVELS);
}
