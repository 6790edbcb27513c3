// Block scales travel with their stage. A step is one block of K, and a tile's columns lie in one
// block of N. A separate warp copies the scales, since TMA would take only some of their layouts.
#pragma once

#include "common/nvidia/sm90_gemm/layout.cuh"

namespace gemmery::sm90_gemm {

// A whole warp copies one step's scales. The stage's barrier counts each lane once its copies have
// landed.
template <class L>
__device__ __forceinline__ void copy_block_scales(const Problem<L>& p, int row, int column,
                                                  int step, uint32_t to, uint32_t full) {
  const int lane = threadIdx.x % 32;
  if constexpr (L::kScalingA == kByBlock) {
    const Scales& scales = p.scales_a;
    const float* from =
        scales.data + (row + lane) * scales.row_stride + step * scales.column_stride;
#pragma unroll
    for (int first = 0; first < L::kRows; first += 32, from += 32 * scales.row_stride)
      if (row + first + lane < p.m) ptx::copy_async<4>(to + 4 * (first + lane), from);
  }
  if constexpr (L::kScalingB == kByBlock) {
    const Scales& scales = p.scales_b;
    if (lane == 0 && column < p.n)
      ptx::copy_async<4>(to + 4 * L::kRows, scales.data + step * scales.row_stride +
                                                column / kScaleBlock * scales.column_stride);
  }
  ptx::barrier_arrive_after_copies(full);
}

// Reads the scale factors of a lane's two rows in each block. `row` is its first row in the tile.
template <class L>
__device__ __forceinline__ void read_block_scales(uint32_t from, int row,
                                                  float (&factors)[L::kRowBlocks][2]) {
  const float of_b = L::kScalingB == kByBlock ? ptx::load_shared_float(from + 4 * L::kRows) : 1;
#pragma unroll
  for (int i = 0; i < 2 * L::kRowBlocks; ++i) {
    factors[i / 2][i % 2] = of_b;
    if constexpr (L::kScalingA == kByBlock)
      factors[i / 2][i % 2] *= ptx::load_shared_float(from + 4 * (row + i / 2 * 64 + i % 2 * 8));
  }
}

}  // namespace gemmery::sm90_gemm
