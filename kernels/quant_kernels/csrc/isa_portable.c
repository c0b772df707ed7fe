#include "kernels.h"

#define KERNELS kernels_portable
#define TARGET
enum { LANES = 1, ROWS = 4 };
typedef uint32_t Ints;
typedef float Floats;

INLINE Ints no_ints(void) { return 0; }
INLINE Ints load_words(const uint32_t *p) { return *p; }
INLINE Ints either(Ints a, Ints b) { return a | b; }
INLINE Floats splat(float x) { return x; }
INLINE Floats lesser(Floats a, Floats b) { return MIN(a, b); }
INLINE Floats greater(Floats a, Floats b) { return MAX(a, b); }
INLINE Floats to_floats(Ints v) { return (float)(int32_t)v; }

INLINE Ints field(Ints v, int shift, int mask) {
    return (shift >= 0 ? v >> shift : v << -shift) & (Ints)mask;
}

/* A finite float16, moved into a float32's fields, is 2^112 too small; subnormals too. */
INLINE Floats load_halves(const uint16_t *p) {
    return float_of((uint32_t)(*p & 0x8000) << 16 | (uint32_t)(*p & 0x7fff) << 13) * 0x1p112f;
}

INLINE Ints dot(Ints sum, Ints codes, int32_t quad, int bits) {
    UNROLL for (int byte = 0; byte < 4; byte++)
        sum += (Ints)((uint8_t)(codes >> 8 * byte) * (int8_t)((uint32_t)quad >> 8 * byte));
    return sum;
}

INLINE Ints widen(Ints sum, int bits) { return sum; }

#include "isa.h"
