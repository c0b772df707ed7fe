/* GPTQ's column loop, in plain C that the compiler vectorizes across rows. See sweep.py. */

/* Sweep `count` rows. With a `trial` of 0 or more, use that one grid and keep only the cost. */
TARGET INLINE void sweep_rows(const Sweep *s, int64_t first_row, int count, int64_t trial) {
    float errors[SWEEP_BLOCK][SWEEP_STRIP], costs[SWEEP_STRIP] = {0};
    for (int64_t j = 0; j < s->columns; j++) {
        const int64_t at = j * s->rows + first_row;
        const int64_t grid = trial < 0 ? at : trial * s->rows + first_row;
        const float *target = s->target + at, *scales = s->scales + grid, *zeros = s->zeros + grid;
        const float top = (float)s->top, pivot = trial < 0 ? 0.0f : s->pivots[j];
        float carry[SWEEP_STRIP], codes[SWEEP_STRIP];
        for (int r = 0; r < count; r++) carry[r] = s->carry[at + r];
        for (int64_t k = 0; k < j; k++) {
            const float feedback = s->feedback[k * s->columns + j];
            for (int r = 0; r < count; r++) carry[r] += errors[k][r] * feedback;
        }
        for (int r = 0; r < count; r++) {
            float code = rintf((target[r] + carry[r]) / scales[r] + zeros[r]);
            code = code > 0.0f ? code : 0.0f;
            codes[r] = code < top ? code : top;
            errors[j][r] = target[r] - scales[r] * (codes[r] - zeros[r]);
            costs[r] += pivot * (errors[j][r] + carry[r]) * (errors[j][r] + carry[r]);
        }
        if (trial >= 0) continue;
        uint8_t *out = s->codes + at;
        for (int r = 0; r < count; r++) out[r] = (uint8_t)codes[r];
        memcpy(s->errors + at, errors[j], count * sizeof(float));
    }
    if (trial >= 0) memcpy(s->errors + trial * s->rows + first_row, costs, count * sizeof(float));
}

TARGET static void sweep_strip(const Sweep *s, int64_t first_row, int64_t trial) {
    if (s->rows - first_row >= SWEEP_STRIP) sweep_rows(s, first_row, SWEEP_STRIP, trial);
    else sweep_rows(s, first_row, (int)(s->rows - first_row), trial);
}
