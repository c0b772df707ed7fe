/* isa_avx512.c, with the instruction for dot products of bytes. */
#define WITH_VNNI
#include "isa_avx512.c"
