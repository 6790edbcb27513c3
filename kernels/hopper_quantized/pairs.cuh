// Arithmetic on two 16-bit values in one register.
#pragma once

#include "common/elements.hpp"

namespace gemmery::hopper_quantized {

GEMMERY_DEVICE uint32_t multiply_pairs(Bf16, uint32_t a, uint32_t b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

GEMMERY_DEVICE uint32_t multiply_pairs(Fp16, uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

GEMMERY_DEVICE uint32_t subtract_pairs(Bf16, uint32_t a, uint32_t b) {
  asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

GEMMERY_DEVICE uint32_t subtract_pairs(Fp16, uint32_t a, uint32_t b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// (value & mask) | bits. With two constants, the compiler would take two instructions.
GEMMERY_DEVICE uint32_t masked_into(uint32_t value, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
  return value;
}

// A warp adds the product of 16x16 weights and 16x8 tokens to its sums.
#define GEMMERY_MULTIPLY_IN_WARP(Type, type)                                                      \
  GEMMERY_DEVICE void multiply_in_warp(Type, float* sums, const uint32_t* a, const uint32_t* b) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                    \
        ".f32"                                                                                    \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                      \
  }
GEMMERY_MULTIPLY_IN_WARP(Bf16, "bf16")
GEMMERY_MULTIPLY_IN_WARP(Fp16, "f16")
#undef GEMMERY_MULTIPLY_IN_WARP

}  // namespace gemmery::hopper_quantized
