/* The packed product, written once over the vector operations that each isa_*.c defines. */

#ifndef FAR
#define FAR 64
#define NEAR 16
#endif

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
        /* Magnitudes order like their bits, which vectorizes and lets a NaN win and spread. */
        int32_t bits[STEP], largest = 0, sum = 0;
        memcpy(bits, values, sizeof bits);
        for (int i = 0; i < STEP; i++) {
            int32_t magnitude = bits[i] & 0x7fffffff;
            largest = magnitude > largest ? magnitude : largest;
        }
        float peak;
        memcpy(&peak, &largest, sizeof peak);
        if (peak > 1e-30f && peak < INFINITY) {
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
        out[step].sum = out[step].scale * (float)sum;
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

/* Ask for a line long before its turn: the processor's own prefetching stops at each page. */
TARGET INLINE void look_ahead(const uint32_t *line) {
    PREFETCH_FAR(line + FAR * TILE);
    PREFETCH(line + NEAR * TILE);
}

/* y = Σ_groups scale · (Σ x·code − zero · Σ x), for `count` rows of x and LANES outputs.
   `bits` and `count` are constants after inlining, so the sums stay in registers. */
TARGET INLINE void multiply_rows(const Weight *w, const uint32_t *lines, int lane, const Step *x,
                                 float *y, int bits, int count) {
    const int64_t x_stride = w->groups * w->steps;
    Floats total[ROWS];
    UNROLL for (int r = 0; r < count; r++) total[r] = splat(0.0f);
    for (int64_t group = 0; group < w->groups; group++) {
        const uint16_t *grids = (const uint16_t *)lines + lane;
        look_ahead(lines);
        lines += TILE;
        const Floats scale = load_halves(grids), zero = load_halves(grids + TILE);
        Floats sum[ROWS];
        UNROLL for (int r = 0; r < count; r++) sum[r] = splat(0.0f);
        for (int64_t step = 0; step < w->steps; step++, lines += bits * TILE, x++) {
            Ints dots[ROWS];
            UNROLL for (int r = 0; r < count; r++) dots[r] = no_ints();
            UNROLL for (int line = 0; line < bits; line++) look_ahead(lines + line * TILE);
            UNROLL for (int q = 0; q < STEP / 4; q++) {
                const Ints codes = unpack_quad(lines + lane, q, bits);
                UNROLL for (int r = 0; r < count; r++) {
                    int32_t quad;
                    memcpy(&quad, x[r * x_stride].codes + 4 * q, sizeof quad);
                    dots[r] = dot(dots[r], codes, quad, bits);
                }
            }
            UNROLL for (int r = 0; r < count; r++) {
                sum[r] = to_floats(dots[r]) * splat(x[r * x_stride].scale) + sum[r];
                sum[r] = sum[r] - zero * splat(x[r * x_stride].sum);
            }
        }
        UNROLL for (int r = 0; r < count; r++) total[r] = sum[r] * scale + total[r];
    }
    UNROLL for (int r = 0; r < count; r++) memcpy(y + r * w->tiles * TILE, &total[r], sizeof(Floats));
}

TARGET INLINE void multiply_width(const Weight *w, int64_t tile, const Step *x, int64_t batch,
                                  float *y, int bits) {
    const int64_t steps = w->groups * w->steps, y_stride = w->tiles * TILE;
    const uint32_t *lines = w->lines + tile * (w->groups + steps * bits) * TILE;
    for (int lane = 0; lane < TILE; lane += LANES) {
        float *out = y + tile * TILE + lane;
        int64_t row = 0;
        for (; row + ROWS <= batch; row += ROWS)
            multiply_rows(w, lines, lane, x + row * steps, out + row * y_stride, bits, ROWS);
        for (; row + 2 <= batch; row += 2)
            multiply_rows(w, lines, lane, x + row * steps, out + row * y_stride, bits, 2);
        if (row < batch)
            multiply_rows(w, lines, lane, x + row * steps, out + row * y_stride, bits, 1);
    }
}

TARGET static void multiply_tile(const Weight *w, int64_t tile, const Step *x, int64_t batch,
                                 float *y) {
    switch (w->bits) {
        case 2: multiply_width(w, tile, x, batch, y, 2); break;
        case 3: multiply_width(w, tile, x, batch, y, 3); break;
        case 4: multiply_width(w, tile, x, batch, y, 4); break;
        default: multiply_width(w, tile, x, batch, y, 8);
    }
}
