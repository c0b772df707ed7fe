/* `dot`, `widen` and `dot_int16` (see isa.h) for x86 without VNNI. WIDE names an intrinsic of the vectors' size.

   Up to 4 bits a step's sums fit in 16 bits, as 16 * 15 * 127 < 2^15, and are widened only once. */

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
