// Arithmetic on two 16-bit values in one register.
#pragma once

#include "common/elements.hpp"

namespace gemmery::nvidia {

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

// a x b + c, rounded once.
GEMMERY_DEVICE uint32_t multiply_add_pairs(Bf16, uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

GEMMERY_DEVICE uint32_t multiply_add_pairs(Fp16, uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (value & mask) | bits. With two constants, the compiler would take two instructions.
GEMMERY_DEVICE uint32_t masked_into(uint32_t value, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
  return value;
}

// Extends the sign of each half's low byte (0) or high byte (1) over that half.
GEMMERY_DEVICE uint32_t extend_bytes(uint32_t word, int byte) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(0xa280 + 0x1111 * byte));
  return word;
}

// Takes the mask's bits from `chosen`, and the rest from `others`.
GEMMERY_DEVICE uint32_t select_bits(uint32_t mask, uint32_t chosen, uint32_t others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(chosen) : "r"(mask), "r"(others));
  return chosen;
}

}  // namespace gemmery::nvidia
