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

#include "x86.h"
#include "isa.h"
#endif
