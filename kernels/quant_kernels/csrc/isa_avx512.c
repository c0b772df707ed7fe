#include "kernels.h"
#ifdef HAVE_X86
#include <immintrin.h>

#ifdef WITH_VNNI
#define KERNELS kernels_avx512_vnni
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))
#else
#define KERNELS kernels_avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#endif
enum { LANES = 16, ROWS = 8 };
typedef __m512i Ints;
typedef __m512 Floats;

TARGET INLINE Ints no_ints(void) { return _mm512_setzero_si512(); }
TARGET INLINE Ints load_words(const uint32_t *p) { return _mm512_loadu_si512(p); }
TARGET INLINE Ints either(Ints a, Ints b) { return _mm512_or_si512(a, b); }
TARGET INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
TARGET INLINE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
TARGET INLINE Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
TARGET INLINE Floats to_floats(Ints v) { return _mm512_cvtepi32_ps(v); }

TARGET INLINE Floats load_halves(const uint16_t *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p));
}

TARGET INLINE Ints field(Ints v, int shift, int mask) {
    if (shift) v = shift > 0 ? _mm512_srli_epi32(v, shift) : _mm512_slli_epi32(v, -shift);
    return _mm512_and_si512(v, _mm512_set1_epi32(mask));
}

#define WIDE(operation) _mm512_##operation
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
#include "without_vnni.h"
#endif

#include "isa.h"
#endif
