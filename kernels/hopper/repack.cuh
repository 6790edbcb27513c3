// Copies an operand that TMA cannot address into aligned lines.
#pragma once

#include "hopper/layout.cuh"

namespace gemmery::hopper {

constexpr int kRepackThreads = 256;

// TMA takes 16-byte aligned bases and strides, the latter under 2^40 bytes.
inline bool tma_can_address(const Matrix& matrix) {
  return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && matrix.pitch % 8 == 0 &&
         matrix.pitch < int64_t(1) << 39;
}

// Eight elements from any address, by two aligned loads and a shift.
__device__ __forceinline__ uint4 load_unaligned(const uint16_t* from) {
  const unsigned skew = reinterpret_cast<uintptr_t>(from) % 16;
  const uint4* aligned = reinterpret_cast<const uint4*>(from - skew / 2);
  const uint4 low = aligned[0], high = aligned[1];
  uint32_t w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = skew & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = skew & 4 ? w[i + 1] : w[i];
  const unsigned bits = skew % 4 * 8;
  return {__funnelshift_r(w[0], w[1], bits), __funnelshift_r(w[1], w[2], bits),
          __funnelshift_r(w[2], w[3], bits), __funnelshift_r(w[3], w[4], bits)};
}

// A thread writes 16 bytes. L only gives each kernel its own copy.
template <class L>
__global__ void __launch_bounds__(kRepackThreads) repack(Matrix from, Matrix to) {
  ptx::launch_next_grid();
  const uint64_t index = uint64_t(blockIdx.x) * kRepackThreads + threadIdx.x, across = to.pitch / 8;
  const int64_t line = index / across, x = (index - line * across) * 8;
  ptx::wait_for_previous_grid();
  if (line >= from.lines || x >= from.length) return;
  const int64_t source = line * from.pitch + x;
  uint16_t* const destination = to.data + line * to.pitch + x;
  if (source >= 8 && source + 16 <= from.span()) {
    *reinterpret_cast<uint4*>(destination) = load_unaligned(from.data + source);
  } else {  // the aligned loads would leave the operand
#pragma unroll 1
    for (int i = 0; i < 8 && x + i < from.length; ++i) destination[i] = from.data[source + i];
  }
}

}  // namespace gemmery::hopper
