#include "kernels.h"
#ifdef HAVE_X86
#include <immintrin.h>

#define KERNELS kernels_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
enum { LANES = 8, ROWS = 4 };
typedef __m256i Ints;
typedef __m256 Floats;

TARGET INLINE Ints no_ints(void) { return _mm256_setzero_si256(); }
TARGET INLINE Ints load_words(const uint32_t *p) { return _mm256_loadu_si256((const Ints *)p); }
TARGET INLINE Ints either(Ints a, Ints b) { return _mm256_or_si256(a, b); }
TARGET INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
TARGET INLINE Floats to_floats(Ints v) { return _mm256_cvtepi32_ps(v); }

TARGET INLINE Floats load_halves(const uint16_t *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p));
}

TARGET INLINE Ints field(Ints v, int shift, int mask) {
    if (shift) v = shift > 0 ? _mm256_srli_epi32(v, shift) : _mm256_slli_epi32(v, -shift);
    return _mm256_and_si256(v, _mm256_set1_epi32(mask));
}

TARGET INLINE Ints small_dot(Ints sum, Ints codes, int32_t quad, short factor) {
    Ints pairs = _mm256_maddubs_epi16(codes, _mm256_set1_epi32(quad));
    return _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(factor)));
}

/* Pairs of 8-bit products would saturate 16 bits, so such codes go a nibble at a time. */
TARGET INLINE Ints dot(Ints sum, Ints codes, int32_t quad, int bits) {
    if (bits < 8) return small_dot(sum, codes, quad, 1);
    sum = small_dot(sum, field(codes, 0, 0x0f0f0f0f), quad, 1);
    return small_dot(sum, field(codes, 4, 0x0f0f0f0f), quad, 16);
}

#include "isa.h"
#endif
