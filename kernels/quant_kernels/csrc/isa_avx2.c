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
TARGET INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
TARGET INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TARGET INLINE Floats to_floats(Ints v) { return _mm256_cvtepi32_ps(v); }

TARGET INLINE Floats load_halves(const uint16_t *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p));
}

TARGET INLINE Ints field(Ints v, int shift, int mask) {
    if (shift) v = shift > 0 ? _mm256_srli_epi32(v, shift) : _mm256_slli_epi32(v, -shift);
    return _mm256_and_si256(v, _mm256_set1_epi32(mask));
}

#define WIDE(operation) _mm256_##operation
#include "without_vnni.h"
#include "isa.h"
#endif
