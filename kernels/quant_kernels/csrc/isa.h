/* The end of each isa_*.c: builds KERNELS from the operations that the file has defined.

   LANES outputs fill a vector of Ints or Floats, and ROWS rows of x fit in the registers.
   lesser(a, b) and greater(a, b) give b where a is a NaN.
   field(v, shift, mask) is (v >> shift) & mask in each word; a negative shift goes left.
   dot(sum, codes, quad, bits) adds each word's four unsigned bytes times quad's signed bytes.
   A step's eight dots may be summed in narrower lanes, which widen(sum, bits) turns into words.
   dot_int16(sum, a, b) adds the products of the two int16s of each word.
   look_up(table, index, size) is table[index], for a size of at most 16; it may read 16 floats.
   either_above(v, a, b, word) is v | word where a > b, and else v.
   if_above(a, b, yes, no) is yes where a > b, and else no. */
TARGET INLINE void store_floats(float *p, Floats v) { memcpy(p, &v, sizeof v); }

TARGET INLINE Floats load_floats(const float *p) {
    Floats v;
    memcpy(&v, p, sizeof v);
    return v;
}

#include "table.h" /* before those that use it */

#include "block.h"
#include "causal.h"
#include "descent.h"
#include "gemm.h"
#ifdef WIDE
#include "gemm_int16.h"
#else
#define gemm_int16 gemm
#endif
#include "matmul.h"
#include "softmax.h"
#include "sweep.h"
#include "table_matmul.h"
#include "trellis.h"
#include "viterbi.h"

const Kernels KERNELS = {round_row, multiply_tiles, transform_inputs, multiply_panels, transform_outputs,
                         gemm, gemm_int16, sweep, descend, search, normalize, gate, cache_token, attend,
                         attend_causally, draw, score_logits, round_to_table, round_table_row,
                         multiply_table_tiles};
