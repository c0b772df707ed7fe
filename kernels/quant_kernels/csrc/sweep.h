/* GPTQ's column loop, in plain C that the compiler vectorizes across rows. See sweep.py. */

TARGET INLINE void sweep_rows(const Sweep *s, int64_t first_row, int count) {
    float errors[SWEEP_BLOCK][SWEEP_STRIP];
    for (int64_t j = 0; j < s->columns; j++) {
        const int64_t at = j * s->rows + first_row;
        const float *target = s->target + at, *scales = s->scales + at, *zeros = s->zeros + at;
        const float top = (float)s->top;
        float u[SWEEP_STRIP], codes[SWEEP_STRIP];
        for (int r = 0; r < count; r++) u[r] = s->carry[at + r];
        for (int64_t k = 0; k < j; k++) {
            const float feedback = s->feedback[k * s->columns + j];
            for (int r = 0; r < count; r++) u[r] += errors[k][r] * feedback;
        }
        for (int r = 0; r < count; r++) {
            float code = rintf((target[r] + u[r]) / scales[r]) + zeros[r];
            code = code > 0.0f ? code : 0.0f;
            codes[r] = code < top ? code : top;
            errors[j][r] = target[r] - scales[r] * (codes[r] - zeros[r]);
        }
        uint8_t *out = s->codes + at;
        for (int r = 0; r < count; r++) out[r] = (uint8_t)codes[r];
        memcpy(s->errors + at, errors[j], count * sizeof(float));
    }
}

TARGET static void sweep_strip(const Sweep *s, int64_t first_row) {
    if (s->rows - first_row >= SWEEP_STRIP) sweep_rows(s, first_row, SWEEP_STRIP);
    else sweep_rows(s, first_row, (int)(s->rows - first_row));
}
