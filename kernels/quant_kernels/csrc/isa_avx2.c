#include "kernels.h"
#ifdef HAVE_X86
#include <immintrin.h>

#define KERNELS kernels_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
enum { LANES = 8, ROWS = 4 };
typedef __m256i Ints;
typedef __m256 Floats;
#define WIDE(operation) _mm256_##operation
#define WHOLE(operation) _mm256_##operation##_si256
#define HALF(operation) _mm_##operation##_si128
#define REPEATED _mm256_broadcastsi128_si256
#define SWAPPED(v) _mm256_permute2x128_si256(v, v, 1)

TARGET INLINE Floats look_up(const float *table, Ints index, int size) {
    if (size <= 4) return _mm256_permutevar_ps(_mm256_broadcast_ps((const __m128 *)table), index);
    const Floats low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), index);
    if (size <= 8) return low;
    const Floats high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), index);
    return _mm256_blendv_ps(low, high, (Floats)_mm256_slli_epi32(index, 28));
}

TARGET INLINE Ints either_above(Ints v, Floats a, Floats b, int word) {
    return v | ((Ints)_mm256_cmp_ps(a, b, _CMP_GT_OQ) & _mm256_set1_epi32(word));
}

TARGET INLINE Floats if_above(Floats a, Floats b, Floats yes, Floats no) {
    return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_GT_OQ));
}

#include "x86.h"
#include "isa.h"
#endif
