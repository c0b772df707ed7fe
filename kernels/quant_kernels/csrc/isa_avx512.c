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

#include "x86.h"
#include "isa.h"
#endif
