/* Viterbi's algorithm on a tail-biting bit-shift trellis. viterbi.py has the plain version.

   A state is the last L bits. Its top L - b are the overlap with the state before, and its low
   L - b the overlap with the next. Each step keeps one cost for each overlap, in 16 bits, and a
   vector holds SHORTS neighbouring overlaps of one ring. No back pointers are written: the costs of
   all steps stay, and the way back finds each choice again among its 2^b candidates.

   The instruction set gives `Shorts`, with wrapping + and -, and:
   fan_out(p, pattern)  lane i gets p[i >> b], for the `pattern` of b
   high_product(a, b)  (a * b + 2^14) >> 15
   least(a, b)         the unsigned minimum; `at_least` and `at_most` are signed */
enum {
    UNITS = 6500,   /* of a value of 1. A difference may wrap round, but only to another large one */
    REACH = 24375,  /* the largest sample, in those units */
    NO_PATH = 32767, /* the cap on costs, under which adding a step's cost cannot overflow */
    WARM_UP = 48,   /* steps before the seam, from which the first pass starts */
};

/* A step costs d * min(d << gain, 2^15) >> 15 for an error d. The gain keeps typical costs well above
   1 at high bit-widths. Rare large errors then count linearly, which keeps their order. */
static inline int cost_gain(int bits) { return bits <= 4 ? 0 : 2 * (bits - 4); }

static inline int step_cost(int16_t value, int16_t x, int gain) {
    const int d = (int16_t)(value - x), limit = 32767 >> gain;
    return (d * (gain ? MAX(MIN(d, limit), -limit) * (1 << gain) : d) + 16384) >> 15;
}

typedef struct {
    const Search *search;
    const int16_t *values, *ordered; /* by state; and as `advance` reads them */
    int64_t overlaps;
    int16_t *x;     /* [length] */
    int16_t *costs; /* [length + 1, overlaps]: row t is before sample t */
} Ring;

#ifdef SHORTS
TARGET INLINE Shorts load_shorts(const void *p) {
    Shorts v;
    memcpy(&v, p, sizeof v);
    return v;
}

TARGET INLINE void advance_with(const Ring *r, const int16_t *old, int16_t *next, int16_t sample, const int bits) {
    const int gain = cost_gain(bits);
    const int64_t overlaps = r->overlaps;
    uint8_t bytes[2 * SHORTS];
    for (int i = 0; i < 2 * SHORTS; i++) bytes[i] = 2 * (i / 2 >> bits) + i % 2;
    const Shorts pattern = load_shorts(bytes), x = splat_short(sample);
    const Shorts high = splat_short(32767 >> gain), low = splat_short(-(32767 >> gain));
    const int16_t *values = r->ordered;
    for (int64_t first = 0; first < overlaps; first += SHORTS) {
        Shorts best = splat_short(NO_PATH);
        PREFETCH(next + first + 1024);
        UNROLL_FULLY for (int top = 0; top < 1 << bits; top++, values += SHORTS) {
            const Shorts d = minus(load_shorts(values), x);
            const Shorts scaled = gain ? shifted(at_least(at_most(d, high), low), gain) : d;
            best = least(best, plus(fan_out(old + ((top * overlaps + first) >> bits), pattern), high_product(d, scaled)));
        }
        memcpy(next + first, &best, sizeof best);
    }
}

#else
enum { SHORTS = 32 };

/* The same in plain loops, which compilers turn into the vectors of their baseline instruction set. */
INLINE void advance_with(const Ring *r, const int16_t *old, int16_t *next, int16_t x, const int bits) {
    const int gain = cost_gain(bits);
    const int16_t limit = 32767 >> gain;
    const int16_t *values = r->ordered;
    for (int64_t first = 0; first < r->overlaps; first += SHORTS) {
        int16_t best[SHORTS], before[SHORTS]; /* both less 2^15, as only signed minima are common */
        for (int i = 0; i < SHORTS; i++) best[i] = NO_PATH - 32768;
        for (int top = 0; top < 1 << bits; top++, values += SHORTS) {
            const int16_t *from = old + ((top * r->overlaps + first) >> bits);
            for (int i = 0; i < SHORTS; i += 4) {
                const uint64_t four = ((uint16_t)from[i >> bits] ^ 0x8000u) * 0x0001000100010001ull;
                memcpy(before + i, &four, sizeof four);
            }
            _Pragma("GCC unroll 1") for (int i = 0; i < SHORTS; i++) {
                const int16_t d = (int16_t)(values[i] - x), within = MAX(MIN(d, limit), -limit);
                const int16_t scaled = gain ? (int16_t)(within * (1 << gain)) : d;
                const int16_t cost = (int16_t)(before[i] + (int16_t)(d * scaled >> 16) * 2);
                best[i] = MIN(best[i], cost);
            }
        }
        for (int i = 0; i < SHORTS; i++) next[first + i] = (int16_t)(best[i] + 32768);
    }
}
#endif

/* The costs after one more sample. Now and then the least is taken off all, to keep them small. */
TARGET static void advance(const Ring *r, const int16_t *old, int16_t *next, int64_t t) {
    const int16_t x = r->x[t];
    switch (r->search->bits) { /* with constants, the compiler unrolls the candidates */
    case 2: advance_with(r, old, next, x, 2); break;
    case 3: advance_with(r, old, next, x, 3); break;
    case 4: advance_with(r, old, next, x, 4); break;
    default: advance_with(r, old, next, x, r->search->bits);
    }
    if (t % 8 != 7) return;
    const int64_t overlaps = r->overlaps;
    int16_t lowest = NO_PATH;
    for (int64_t i = 0; i < overlaps; i++) lowest = MIN(lowest, next[i]);
    for (int64_t i = 0; i < overlaps; i++) next[i] -= lowest;
}

/* The best path that ends in `overlap`: writes its codes, and returns the overlap that it began in. */
static int64_t trace_back(const Ring *r, int64_t overlap, uint8_t *codes) {
    const int bits = r->search->bits, gain = cost_gain(bits);
    for (int64_t t = r->search->length - 1; t >= 0; t--) {
        const int16_t *old = r->costs + t * r->overlaps;
        int64_t best = 0, lowest = INT64_MAX;
        for (int64_t state = overlap; state < r->overlaps << bits; state += r->overlaps) {
            const int cost = old[state >> bits] + step_cost(r->values[state], r->x[t], gain);
            if (cost < lowest) lowest = cost, best = state;
        }
        codes[t] = best & ((1 << bits) - 1);
        overlap = best >> bits;
    }
    return overlap;
}

TARGET static void run_ring(const Ring *r) {
    for (int64_t t = 0; t < r->search->length; t++)
        advance(r, r->costs + t * r->overlaps, r->costs + (t + 1) * r->overlaps, t);
}

TARGET static void search_ring(const Ring *r, const float *samples, uint8_t *codes) {
    const int64_t length = r->search->length, overlaps = r->overlaps;
    for (int64_t t = 0; t < length; t++) r->x[t] = lrintf(MAX(MIN(samples[t] * UNITS, REACH), -REACH));
    int16_t *rows[2] = {r->costs, r->costs + overlaps};
    memset(rows[0], 0, overlaps * sizeof(int16_t));
    for (int step = 0; step < WARM_UP; step++) /* an even number, so it ends in the first row */
        advance(r, rows[step % 2], rows[1 - step % 2], (step + (length - 1) * WARM_UP) % length);
    run_ring(r);

    const int16_t *last = r->costs + length * overlaps;
    int64_t best = 0;
    for (int64_t i = 1; i < overlaps; i++)
        if (last[i] < last[best]) best = i;
    const int64_t seam = trace_back(r, best, codes);
    if (trace_back(r, seam, codes) == seam) return; /* nearly always: all paths have merged by then */
    for (int64_t i = 0; i < overlaps; i++) r->costs[i] = i == seam ? 0 : NO_PATH;
    run_ring(r);
    trace_back(r, seam, codes);
}

TARGET static void search(void *context, Thread thread) {
    const Search *s = context;
    const int64_t states = (int64_t)1 << s->state_bits, overlaps = states >> s->bits;
    int16_t *values = s->scratch + thread.index * s->scratch_length, *ordered = values + states;
    const Ring ring = {s, values, ordered, overlaps, ordered + states, ordered + states + SEARCH_LENGTH};
    for (int64_t i = 0; i < states; i++) values[i] = (int16_t)(s->values[i] * UNITS + copysignf(0.5f, s->values[i]));
    for (int64_t first = 0; first < overlaps; first += SHORTS)
        for (int64_t state = first; state < states; state += overlaps, ordered += SHORTS)
            memcpy(ordered, values + state, SHORTS * sizeof(int16_t));
    FOR_SHARE(i, thread, s->rings) search_ring(&ring, s->samples + i * s->length, s->codes + i * s->length);
}
