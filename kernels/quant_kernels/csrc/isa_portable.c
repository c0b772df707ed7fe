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

INLINE Ints as_ints(Floats v) { return bits_of(v); }
INLINE Floats as_floats(Ints v) { return float_of(v); }
INLINE Floats look_up(const float *table, Ints index, int size) { return table[index]; }
INLINE Ints either_above(Ints v, Floats a, Floats b, int word) { return v | (Ints)((a > b) * word); }
INLINE Floats if_above(Floats a, Floats b, Floats yes, Floats no) { return (float[]){no, yes}[a > b]; }

INLINE Ints repeat(int32_t word) { return (Ints)word; }

INLINE Ints dot_int16(Ints sum, Ints a, Ints b) {
    return sum + (Ints)((int16_t)a * (int16_t)b) + (Ints)((int16_t)(a >> 16) * (int16_t)(b >> 16));
}

INLINE Ints window(Ints a, Ints b, int shift) {
    const Ints from_b = 0x10001u * ((1u << shift) - 1);
    return (a << shift & ~from_b) | (b >> (16 - shift) & from_b);
}

INLINE Ints preceding(const uint32_t *line, int lane) {
    return line[lane] << 16 | line[(lane & 8) | ((lane - 1) & 7)] >> 16;
}

/* The sums of a hash's bytes 0 and 1, and 2 and 3, as the halves of a word. */
INLINE Ints byte_pairs(Ints state) { return (state * MUL1 & 0xff00ff) + (state * MUL1 >> 8 & 0xff00ff); }

INLINE Ints byte_sums(Ints states) {
    return byte_pairs(states & 0xffff) * 0x10001 >> 16 | (byte_pairs(states >> 16) * 0x10001 & 0xffff0000);
}

#include "isa.h"
