/* The operations of isa.h for x86. WIDE names an intrinsic on a vector's lanes, WHOLE one on all of
   its bits, and HALF one on half as many. REPEATED fills a vector with copies of 128 bits, and
   SWAPPED exchanges the halves of each 256. */
TARGET INLINE Ints no_ints(void) { return WHOLE(setzero)(); }
TARGET INLINE Ints load_words(const uint32_t *p) { return WHOLE(loadu)((const void *)p); }
TARGET INLINE Ints either(Ints a, Ints b) { return WHOLE(or)(a, b); }
TARGET INLINE Floats splat(float x) { return WIDE(set1_ps)(x); }
TARGET INLINE Floats lesser(Floats a, Floats b) { return WIDE(min_ps)(a, b); }
TARGET INLINE Floats greater(Floats a, Floats b) { return WIDE(max_ps)(a, b); }
TARGET INLINE Floats to_floats(Ints v) { return WIDE(cvtepi32_ps)(v); }
TARGET INLINE Floats load_halves(const uint16_t *p) { return WIDE(cvtph_ps)(HALF(loadu)((const void *)p)); }

TARGET INLINE Ints field(Ints v, int shift, int mask) {
    if (shift) v = shift > 0 ? WIDE(srli_epi32)(v, shift) : WIDE(slli_epi32)(v, -shift);
    return WHOLE(and)(v, WIDE(set1_epi32)(mask));
}

#ifdef WITH_VNNI
TARGET INLINE Ints dot_int16(Ints sum, Ints a, Ints b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); /* with the intrinsic, GCC spills each sum */
    return sum;
}

TARGET INLINE Ints dot(Ints sum, Ints codes, int32_t quad, int bits) {
    return _mm512_dpbusd_epi32(sum, codes, _mm512_set1_epi32(quad));
}

TARGET INLINE Ints widen(Ints sum, int bits) { return sum; }
#else
/* Up to 4 bits a step's sums fit in 16 bits, as 16 * 15 * 127 < 2^15, and are widened only once. */
TARGET INLINE Ints pairs(Ints codes, int32_t quad) { return WIDE(maddubs_epi16)(codes, WIDE(set1_epi32)(quad)); }

TARGET INLINE Ints dot(Ints sum, Ints codes, int32_t quad, int bits) {
    if (bits < 8) {
        sum = WIDE(add_epi16)(sum, pairs(codes, quad));
    } else { /* a pair of 8-bit products would saturate, so such codes go a nibble at a time */
        const Ints low = pairs(field(codes, 0, 0x0f0f0f0f), quad), high = pairs(field(codes, 4, 0x0f0f0f0f), quad);
        sum = WIDE(add_epi32)(sum, WIDE(madd_epi16)(low, WIDE(set1_epi16)(1)));
        sum = WIDE(add_epi32)(sum, WIDE(madd_epi16)(high, WIDE(set1_epi16)(16)));
    }
    __asm__("" : "+v"(sum)); /* or GCC forms all products first, and spills them */
    return sum;
}

TARGET INLINE Ints widen(Ints sum, int bits) { return bits < 8 ? WIDE(madd_epi16)(sum, WIDE(set1_epi16)(1)) : sum; }

TARGET INLINE Ints dot_int16(Ints sum, Ints a, Ints b) {
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(WIDE(madd_epi16)(a, b))); /* GCC would copy `sum` */
    return sum;
}
#endif

/* The operations of table.h. */
TARGET INLINE Ints as_ints(Floats v) { return (Ints)v; }
TARGET INLINE Floats as_floats(Ints v) { return (Floats)v; }

/* The operations of trellis.h. */
TARGET INLINE Ints repeat(int32_t word) { return WIDE(set1_epi32)(word); }

TARGET INLINE Ints window(Ints a, Ints b, int shift) {
    return either(WIDE(slli_epi16)(a, shift), WIDE(srli_epi16)(b, 16 - shift));
}

#ifdef WITH_VNNI /* every processor with it but Cascade Lake and Cooper Lake has this instruction too */
#define HAS_FUNNEL __builtin_cpu_supports("avx512vbmi2")

TARGET INLINE Ints funnel(Ints a, Ints b, int shift) {
    __asm__("vpshldvw %2, %1, %0" : "+v"(a) : "v"(b), "v"(_mm512_set1_epi16((int16_t)shift)));
    return a;
}
#endif

TARGET INLINE Ints preceding(const uint32_t *line, int lane) {
    const Ints v = load_words(line + lane);
    return WIDE(alignr_epi8)(v, SWAPPED(v), 14);
}

/* Three 16-bit multiplies hash twice as many states as a 32-bit one, which costs as much as two. */
TARGET INLINE Ints byte_sums(Ints states) {
    const Ints low = WIDE(set1_epi16)((int16_t)MUL1), high = WIDE(set1_epi16)((int16_t)(MUL1 >> 16));
    const Ints bottom = WIDE(mullo_epi16)(states, low), ones = WIDE(set1_epi8)(1);
    const Ints top = WIDE(add_epi16)(WIDE(mulhi_epu16)(states, low), WIDE(mullo_epi16)(states, high));
    return WIDE(add_epi16)(WIDE(maddubs_epi16)(bottom, ones), WIDE(maddubs_epi16)(top, ones));
}

/* The operations of viterbi.h. */
#define SHORTS (2 * LANES)
typedef Ints Shorts;

TARGET INLINE Shorts splat_short(int16_t x) { return WIDE(set1_epi16)(x); }
TARGET INLINE Shorts plus(Shorts a, Shorts b) { return WIDE(add_epi16)(a, b); }
TARGET INLINE Shorts minus(Shorts a, Shorts b) { return WIDE(sub_epi16)(a, b); }
TARGET INLINE Shorts least(Shorts a, Shorts b) { return WIDE(min_epu16)(a, b); }
TARGET INLINE Shorts at_most(Shorts a, Shorts b) { return WIDE(min_epi16)(a, b); }
TARGET INLINE Shorts at_least(Shorts a, Shorts b) { return WIDE(max_epi16)(a, b); }
TARGET INLINE Shorts shifted(Shorts a, int left) { return WIDE(slli_epi16)(a, left); }
TARGET INLINE Shorts high_product(Shorts a, Shorts b) { return WIDE(mulhrs_epi16)(a, b); }

TARGET INLINE Shorts fan_out(const int16_t *p, Shorts pattern) {
    return WIDE(shuffle_epi8)(REPEATED(_mm_loadu_si128((const __m128i *)p)), pattern);
}
