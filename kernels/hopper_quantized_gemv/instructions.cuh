// The instructions that only this family uses.
#pragma once

#include "common/elements.hpp"

namespace gemmery::hopper_quantized_gemv {

// A weight is read once, so it should displace neither the tokens in L1 nor anything in L2.
GEMMERY_DEVICE void load_once(const void* from, uint32_t (&to)[4], uint64_t policy) {
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from), "l"(policy)
               : "memory");
}

// Copies `bytes`, which is at most 16, and fills the rest of the 16 with zeros.
GEMMERY_DEVICE void copy_async_padded(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

// Adds the product of 16 rows of weights and 8 tokens, over 16 of K.
template <class Element>
GEMMERY_DEVICE void multiply_add(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b) {
#define GEMMERY_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Element::kDtype == GEMMERY_BF16) GEMMERY_MMA("bf16");
  if constexpr (Element::kDtype == GEMMERY_FP16) GEMMERY_MMA("f16");
#undef GEMMERY_MMA
}

}  // namespace gemmery::hopper_quantized_gemv
