#include "kernels.h"
#ifdef HAVE_NEON
#include <arm_neon.h>

#define KERNELS kernels_neon
#define TARGET
enum { LANES = 4, ROWS = 4 };
typedef int32x4_t Ints;
typedef float32x4_t Floats;

INLINE Ints no_ints(void) { return vdupq_n_s32(0); }
INLINE Ints load_words(const uint32_t *p) { return vreinterpretq_s32_u32(vld1q_u32(p)); }
INLINE Ints either(Ints a, Ints b) { return vorrq_s32(a, b); }
INLINE Floats splat(float x) { return vdupq_n_f32(x); }
INLINE Floats lesser(Floats a, Floats b) { return vminnmq_f32(a, b); }
INLINE Floats greater(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
INLINE Floats to_floats(Ints v) { return vcvtq_f32_s32(v); }
INLINE Floats load_halves(const uint16_t *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }

INLINE Ints field(Ints v, int shift, int mask) {
    uint32x4_t shifted = vshlq_u32(vreinterpretq_u32_s32(v), vdupq_n_s32(-shift));
    return vandq_s32(vreinterpretq_s32_u32(shifted), vdupq_n_s32(mask));
}

INLINE Ints small_dot(Ints sum, Ints codes, int32_t quad) {
    int8x16_t a = vreinterpretq_s8_s32(codes), b = vreinterpretq_s8_s32(vdupq_n_s32(quad));
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sum, a, b);
#else
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return vpadalq_s16(sum, pairs);
#endif
}

/* NEON multiplies signed bytes, so 8-bit codes go a nibble at a time. */
INLINE Ints dot(Ints sum, Ints codes, int32_t quad, int bits) {
    if (bits < 8) return small_dot(sum, codes, quad);
    sum = small_dot(sum, field(codes, 0, 0x0f0f0f0f), quad);
    return vmlaq_n_s32(sum, small_dot(no_ints(), field(codes, 4, 0x0f0f0f0f), quad), 16);
}

INLINE Ints widen(Ints sum, int bits) { return sum; }

INLINE Ints as_ints(Floats v) { return vreinterpretq_s32_f32(v); }
INLINE Floats as_floats(Ints v) { return vreinterpretq_f32_s32(v); }

INLINE Floats look_up(const float *table, Ints index, int size) {
    const uint8_t *bytes = (const uint8_t *)table;
    const uint8x16_t at = (uint8x16_t)vmlaq_n_s32(vdupq_n_s32(0x03020100), index, 0x04040404);
    if (size <= 4) return (Floats)vqtbl1q_u8(vld1q_u8(bytes), at);
    const uint8x16x4_t all = {{vld1q_u8(bytes), vld1q_u8(bytes + 16), vld1q_u8(bytes + 32), vld1q_u8(bytes + 48)}};
    return (Floats)vqtbl4q_u8(all, at);
}

INLINE Ints either_above(Ints v, Floats a, Floats b, int word) { return v | ((Ints)vcgtq_f32(a, b) & vdupq_n_s32(word)); }
INLINE Floats if_above(Floats a, Floats b, Floats yes, Floats no) { return vbslq_f32(vcgtq_f32(a, b), yes, no); }

INLINE Ints repeat(int32_t word) { return vdupq_n_s32(word); }

INLINE Ints dot_int16(Ints sum, Ints a, Ints b) {
    const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    const Ints pairs = vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
    return (Ints)((uint32x4_t)sum + (uint32x4_t)pairs);
}

INLINE Ints window(Ints a, Ints b, int shift) { return (Ints)((uint16x8_t)a << shift | (uint16x8_t)b >> (16 - shift)); }

INLINE Ints preceding(const uint32_t *line, int lane) {
    return (Ints)vextq_u16((uint16x8_t)load_words(line + (lane ^ LANES)), (uint16x8_t)load_words(line + lane), 7);
}

INLINE Ints byte_sums(Ints states) {
    const uint16x8_t s = (uint16x8_t)states, low = vdupq_n_u16((uint16_t)MUL1);
    const uint16x8_t first = (uint16x8_t)vmull_u16(vget_low_u16(s), vget_low_u16(low));
    const uint16x8_t second = (uint16x8_t)vmull_high_u16(s, low);
    const uint16x8_t top = vmlaq_n_u16(vuzp2q_u16(first, second), s, MUL1 >> 16);
    return (Ints)vpadalq_u8(vpaddlq_u8((uint8x16_t)vuzp1q_u16(first, second)), (uint8x16_t)top);
}

#define SHORTS 8
typedef int16x8_t Shorts;

INLINE Shorts splat_short(int16_t x) { return vdupq_n_s16(x); }
INLINE Shorts plus(Shorts a, Shorts b) { return vreinterpretq_s16_u16((uint16x8_t)a + (uint16x8_t)b); }
INLINE Shorts minus(Shorts a, Shorts b) { return vreinterpretq_s16_u16((uint16x8_t)a - (uint16x8_t)b); }
INLINE Shorts least(Shorts a, Shorts b) { return vreinterpretq_s16_u16(vminq_u16((uint16x8_t)a, (uint16x8_t)b)); }
INLINE Shorts at_most(Shorts a, Shorts b) { return vminq_s16(a, b); }
INLINE Shorts at_least(Shorts a, Shorts b) { return vmaxq_s16(a, b); }
INLINE Shorts shifted(Shorts a, int left) { return vshlq_s16(a, vdupq_n_s16(left)); }
INLINE Shorts high_product(Shorts a, Shorts b) { return vqrdmulhq_s16(a, b); }

INLINE Shorts fan_out(const int16_t *p, Shorts pattern) {
    return vreinterpretq_s16_u8(vqtbl1q_u8((uint8x16_t)vld1q_s16(p), (uint8x16_t)pattern));
}

#include "isa.h"
#endif
