/* One pass of coordinate descent. See descent.py. A few codes in a hundred move, so each move is
   recorded, and only those rows of the coupling are added to the pull. */

enum { CHUNK_VECTORS = 8, CHUNK_WIDTH = CHUNK_VECTORS * LANES }; /* of a row's pull, in registers */

TARGET INLINE float from_bfloat16(uint16_t bits) { return float_of((uint32_t)bits << 16); }

/* Move a row's codes in the columns `first` to below `end`, and keep its pull up to date there. */
TARGET INLINE void descend_panel(const Descent *d, const Table *table, int64_t row, int64_t first, int64_t end, Moves *moves) {
    float *restrict pull = d->pull + row * d->columns;
    const float *scales = d->scales + row * d->group_count;
    const int64_t *groups = d->groups;
    uint8_t *codes = d->codes + row * d->columns;
    moves->count = 0;
    for (int64_t j = first; j < end; j++) {
        const float scale = scales[groups[j]];
        if (!(2 * fabsf(pull[j]) > fabsf(scale) * (table ? table->gaps[codes[j]] : 1.0f))) continue;
        const float old = table ? table->levels[codes[j]] : codes[j], level = old + pull[j] / scale;
        const uint8_t code = (uint8_t)(table ? nearest_table_code(table, level) : rintf(MIN(MAX(level, 0.0f), (float)d->top)));
        if (code == codes[j]) continue;
        const float size = scale * ((table ? table->levels[code] : code) - old);
        const uint16_t *coupling = d->coupling + j * d->columns;
        for (int64_t k = first; k < end; k++) pull[k] -= size * from_bfloat16(coupling[k]);
        codes[j] = code;
        moves->sizes[moves->count] = size;
        moves->columns[moves->count++] = (uint16_t)(j - first);
    }
}

/* Apply the moves of the panel that starts at `first` to the pull in the columns `from` to below `to`. */
TARGET static void spread(const Descent *d, int64_t first_row, int64_t end_row, int64_t first,
                          const uint8_t *has_moved, int64_t from, int64_t to, float *tile) {
    for (; from < to; from += CHUNK_WIDTH) {
        const int64_t width = MIN(CHUNK_WIDTH, to - from);
        for (int64_t j = 0; j < DESCENT_PANEL; j++) {
            if (!has_moved[j]) continue;
            const uint16_t *coupling = d->coupling + (first + j) * d->columns + from;
            for (int k = 0; k < CHUNK_WIDTH; k += 32) PREFETCH(coupling + CHUNK_WIDTH + k);
            for (int64_t k = 0; k < width; k++) tile[j * CHUNK_WIDTH + k] = from_bfloat16(coupling[k]);
        }
        for (int64_t row = first_row; row < end_row; row++) {
            const Moves *moves = d->moves + row;
            if (!moves->count) continue;
            float *pull = d->pull + row * d->columns + from, change[CHUNK_WIDTH];
            Floats sums[CHUNK_VECTORS];
            for (int k = 0; k < CHUNK_WIDTH; k += 16) PREFETCH(pull + 2 * d->columns + k);
            UNROLL for (int v = 0; v < CHUNK_VECTORS; v++) sums[v] = splat(0.0f);
            for (int64_t move = 0; move < moves->count; move++) {
                const float *coupling = tile + moves->columns[move] * CHUNK_WIDTH;
                UNROLL for (int v = 0; v < CHUNK_VECTORS; v++)
                    sums[v] += splat(moves->sizes[move]) * load_floats(coupling + v * LANES);
            }
            UNROLL for (int v = 0; v < CHUNK_VECTORS; v++) store_floats(change + v * LANES, sums[v]);
            for (int64_t k = 0; k < width; k++) pull[k] -= change[k];
        }
    }
}

/* One thread's rows. */
TARGET static void descend(void *context, Thread thread) {
    const Descent *d = context;
    const int64_t first_row = share_start(thread, d->rows), end_row = share_end(thread, d->rows);
    float *tile = d->tiles + thread.index * DESCENT_TILE;
    for (int64_t first = 0; first < d->columns; first += DESCENT_PANEL) {
        const int64_t end = MIN(first + DESCENT_PANEL, d->columns);
        uint8_t has_moved[DESCENT_PANEL] = {0};
        for (int64_t row = first_row; row < end_row; row++) {
            if (d->top) descend_panel(d, NULL, row, first, end, d->moves + row);
            else descend_panel(d, d->table, row, first, end, d->moves + row);
            for (int64_t move = 0; move < d->moves[row].count; move++) has_moved[d->moves[row].columns[move]] = 1;
        }
        spread(d, first_row, end_row, first, has_moved, 0, first, tile);
        spread(d, first_row, end_row, first, has_moved, end, d->columns, tile);
    }
}
