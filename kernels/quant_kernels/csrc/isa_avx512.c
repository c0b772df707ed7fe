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
#define WIDE(operation) _mm512_##operation
#define WHOLE(operation) _mm512_##operation##_si512
#define HALF(operation) _mm256_##operation##_si256
#define REPEATED _mm512_broadcast_i32x4
#define SWAPPED(v) _mm512_shuffle_i32x4(v, v, 0xb1)

TARGET INLINE Floats look_up(const float *table, Ints index, int size) {
    if (size <= 4) return _mm512_permutevar_ps(_mm512_broadcast_f32x4(_mm_loadu_ps(table)), index);
    return _mm512_permutexvar_ps(index, _mm512_loadu_ps(table));
}

TARGET INLINE Ints either_above(Ints v, Floats a, Floats b, int word) {
    return _mm512_mask_or_epi32(v, _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ), v, _mm512_set1_epi32(word));
}

TARGET INLINE Floats if_above(Floats a, Floats b, Floats yes, Floats no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_GT_OQ), no, yes);
}

#include "x86.h"
#include "isa.h"
#endif
