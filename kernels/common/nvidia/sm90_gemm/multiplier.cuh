// The consumers' main loop: warpgroups multiply the stages with wgmma, with both operands in shared
// memory, and hand each stage back to the producer.
#pragma once

#include "common/nvidia/sm90_gemm/block_scales.cuh"
#include "common/nvidia/sm90_gemm/layout.cuh"

namespace gemmery::sm90_gemm {

template <class L>
class Multiplier {
 public:
  __device__ Multiplier(SharedMemory<L> shared, int tile_warp)
      : shared_(shared),
        left_offset_(L::first_row(tile_warp / 4 * 4, 0) * kLineBytes),
        row_(L::first_row(tile_warp, 0) + threadIdx.x % 32 / 4) {}

  // Issues every step. `meanwhile` runs after each, while the tensor cores are busy.
  template <class Meanwhile>
  __device__ __forceinline__ void start(typename L::Accumulators& accumulators, int steps,
                                        Meanwhile meanwhile) {
    // The loop must run at least once. Otherwise ptxas copies the accumulators, and serialises the
    // wgmma instructions.
    int step = 0;
#pragma unroll 1
    do {
      ptx::barrier_wait(shared_.full(ring_.stage), ring_.phase);
      issue(accumulators, step > 0);
      if (step > 0) {
        ptx::wgmma_wait<1>();
        release_previous_stage();
      }
      ring_.advance();
      meanwhile();
    } while (++step < steps);
  }

  __device__ __forceinline__ void finish(typename L::Accumulators& accumulators) {
    ptx::wgmma_wait<0>();
    release_previous_stage();
#pragma unroll
    for (auto& block : accumulators)
#pragma unroll
      for (float& accumulator : block) ptx::pin(accumulator);
  }

  // Replaces `start` and `finish` for fp8. Each step has its own accumulators, which are then added
  // to the tile's in full fp32. The other consumer keeps the tensor cores busy meanwhile.
  __device__ __forceinline__ void promote_each_step(typename L::Accumulators& accumulators,
                                                    int steps) {
#pragma unroll
    for (auto& block : accumulators)
#pragma unroll
      for (float& accumulator : block) accumulator = 0;
#pragma unroll 1
    do {
      float factors[L::kRowBlocks][2];
      ptx::barrier_wait(shared_.full(ring_.stage), ring_.phase);
#pragma unroll
      for (int block = 0; block < L::kRowBlocks; ++block) {
        float part[4 * L::kColumnGroups];
        ptx::wgmma_fence();
#pragma unroll
        for (int k = 0; k < L::kDepth; k += 16) issue(part, block, k, k > 0);
        ptx::wgmma_commit();
        if (block == 0) read_block_scales<L>(shared_.scales(ring_.stage), row_, factors);
        ptx::wgmma_wait<0>();
        if (block == L::kRowBlocks - 1) {
          ring_.advance();
          release_previous_stage();
        }
#pragma unroll
        for (int i = 0; i < 4 * L::kColumnGroups; ++i) {
          ptx::pin(part[i]);
          accumulators[block][i] += factors[block][i / 2 % 2] * part[i];
        }
      }
    } while (--steps > 0);
  }

  __device__ void skip(int steps) { ring_.skip(steps); }

 private:
  // A tile's first wgmma overwrites the accumulators, which saves zeroing them.
  __device__ __forceinline__ void issue(typename L::Accumulators& accumulators,
                                        bool accumulate) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < L::kDepth; k += 16)
#pragma unroll
      for (int block = 0; block < L::kLefts * L::kRowBlocks; ++block)
        issue(accumulators[block], block, k, accumulate || k > 0);
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void issue(typename L::BlockAccumulators& accumulators, int block,
                                        int k, bool accumulate) const {
    // A descriptor's address counts 16 bytes, and omits the block's rank in its cluster.
    const uint32_t stage = (shared_.base & 0x3ffff) / 16 + ring_.stage * (L::kStageBytes / 16);
    const uint32_t left = stage + left_offset_ / 16, right = stage + L::kRightOffset / 16;
    const int line = block / L::kRowBlocks * L::kRows + block % L::kRowBlocks * 64;
    L::template multiply<!L::Left::kKMajor, !L::Right::kKMajor>(
        accumulators, L::Left::descriptor(left + line * (kLineBytes / 16), k),
        L::Right::descriptor(right, k), accumulate);
  }

  // Every block of the cluster writes into this stage, so each is told.
  __device__ __forceinline__ void release_previous_stage() const {
    const uint32_t empty = shared_.empty((ring_.stage ? ring_.stage : L::kStages) - 1);
    const int lane = threadIdx.x % 32;
    if (lane >= L::kClusterSize) return;
    if constexpr (L::kClusterSize > 1)
      ptx::barrier_arrive_in_block(empty, lane);
    else
      ptx::barrier_arrive(empty);
  }

  SharedMemory<L> shared_;
  uint32_t left_offset_;
  int row_;
  RingPosition<L::kStages> ring_;
};

}  // namespace gemmery::sm90_gemm
