// A thread's block scales, loaded one step ahead of their use. A step is one block of K, and a
// tile's columns lie in one block of N.
#pragma once

#include "hopper/layout.cuh"

namespace gemmery::hopper {

template <class L>
class BlockScales {
 public:
  // (row, column) is the warp's first accumulator.
  __device__ BlockScales(const Problem<L>& p, int row, int column)
      : of_a_(p.scales_a),
        of_b_(p.scales_b),
        row_(row + threadIdx.x % 32 / 4),
        last_row_(p.m - 1),
        column_block_(smaller(column, p.n - 1) / kScaleBlock) {}

  __device__ __forceinline__ void load(int step) {
    if constexpr (L::kScalingA == kByBlock) {
#pragma unroll
      for (int i = 0; i < 2 * L::kRowBlocks; ++i) {
        // In 32 bits, which the host has checked, to spare registers.
        const int row = smaller(row_ + i / 2 * 64 + i % 2 * 8, last_row_);
        a_[i] = of_a_.data[row * int(of_a_.row_stride) + step * int(of_a_.column_stride)];
      }
    }
    if constexpr (L::kScalingB == kByBlock) b_ = of_b_.at(step, column_block_);
  }

  __device__ __forceinline__ void multiply_out(float (&factors)[L::kRowBlocks][2]) const {
#pragma unroll
    for (int i = 0; i < 2 * L::kRowBlocks; ++i)
      factors[i / 2][i % 2] = L::kScalingA == kByBlock ? a_[i] * b_ : b_;
  }

 private:
  Scales of_a_, of_b_;
  int row_, last_row_, column_block_;
  float a_[2 * L::kRowBlocks], b_ = 1;
};

}  // namespace gemmery::hopper
