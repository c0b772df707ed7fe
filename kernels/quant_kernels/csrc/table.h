/* Rounding to a table of levels. See table.py. */

/* table[index] in each lane, for a table of any `size`. */
TARGET INLINE Floats gather(const float *table, Ints index, int size) {
    if (size <= 16) return look_up(table, index, size);
    int32_t at[LANES];
    float values[LANES];
    memcpy(at, &index, sizeof at);
    for (int lane = 0; lane < LANES; lane++) values[lane] = table[at[lane]];
    return load_floats(values);
}

/* Bisection. Its first step and its last one choose between values that are ready, which is quicker. */
TARGET INLINE Floats search_table(const Table *t, Floats x, int depth, Floats *code) {
    Ints path = either_above(no_ints(), x, splat(t->bounds[1]), 1);
    Floats bound = if_above(x, splat(t->bounds[1]), splat(t->bounds[3]), splat(t->bounds[2]));
    UNROLL for (int d = 2; d < depth; d++) {
        path = either_above(path, x, bound, 1 << (d - 1));
        bound = gather(t->bounds + (1 << d), path, 1 << d);
    }
    const int half = 1 << (depth - 1);
    if (code) *code = if_above(x, bound, gather(t->found_codes + half, path, half), gather(t->found_codes, path, half));
    return if_above(x, bound, gather(t->found_levels + half, path, half), gather(t->found_levels, path, half));
}

TARGET NOT_INLINE Floats search_large_table(const Table *t, Floats x, Floats *code) { return search_table(t, x, 8, code); }

/* Adding a number whose last bit is worth the step at x rounds x to that step, ties to even. */
TARGET INLINE Floats round_to_float(const Table *t, Floats x, Floats *code) {
    const Floats normal = splat(t->least_normal), held = lesser(greater(x, splat(-t->largest)), splat(t->largest));
    const Floats large = greater(as_floats(field(as_ints(held), 0, 0x7f800000)), normal) * splat(t->widening);
    const Floats level = (held + large) - large;
    if (code) { /* the levels between 0 and this one: the subnormal ones, and the others by their bits */
        const Floats size = as_floats(field(as_ints(level), 0, 0x7fffffff));
        const Floats beyond = to_floats(as_ints(greater(size, normal))) - to_floats(as_ints(normal));
        const Floats count = lesser(size, normal) * splat(t->per_subnormal) + beyond * splat(t->per_bit);
        *code = if_above(x, splat(0.0f), splat(t->last_zero) + count, splat(t->first_zero) - count);
    }
    return level;
}

/* The level nearest to x, and its code if that is asked for. `kind` is t's, or a constant. */
TARGET INLINE Floats nearest_level(const Table *t, int kind, Floats x, Floats *code) {
    if (kind == FLOAT_TABLE) return round_to_float(t, x, code);
    return kind == SMALL_TABLE ? search_table(t, x, 4, code) : search_large_table(t, x, code);
}

TARGET static float nearest_table_code(const Table *t, float x) {
    Floats code;
    float lanes[LANES];
    nearest_level(t, (int)t->kind, splat(x), &code);
    store_floats(lanes, code);
    return lanes[0];
}

/* One thread's values. */
TARGET static void round_to_table(void *context, Thread thread) {
    const Rounding r = *(Rounding *)context;
    const int64_t whole = r.count / LANES;
    FOR_SHARE(i, thread, whole) {
        Floats x = load_floats(r.values + i * LANES);
        if (r.as_codes) nearest_level(r.table, (int)r.table->kind, x, &x);
        else x = nearest_level(r.table, (int)r.table->kind, x, NULL);
        store_floats(r.out + i * LANES, x);
    }
    for (int64_t i = whole * LANES; !thread.index && i < r.count; i++) {
        const float code = nearest_table_code(r.table, r.values[i]);
        r.out[i] = r.as_codes ? code : r.table->levels[(int)code];
    }
}
