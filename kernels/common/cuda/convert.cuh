// Conversions between fp32 and the 16-bit types. cuda_fp16.h and cuda_bf16.h would slow down
// each kernel's compile time.
#pragma once

#include "common/gemm.hpp"

namespace gemmery::cuda {

__device__ __forceinline__ uint32_t pack(Bf16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ __forceinline__ uint32_t pack(Fp16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ __forceinline__ float widen(Bf16, uint16_t bits) {
  return __uint_as_float(uint32_t(bits) << 16);
}

__device__ __forceinline__ float widen(Fp16, uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

}  // namespace gemmery::cuda
