// The consumers' main loop for packed weights, which are wgmma's left operand, from registers.
//
// A stage has a record for each 64 rows of each weight, and then the tokens' 128 of K. A consumer
// unpacks a batch, which is part of that depth, while the tensor cores multiply the one before.
#pragma once

#include "common/nvidia/fragments.hpp"
#include "common/nvidia/sm90_gemm/layout.cuh"

namespace gemmery::sm90_gemm {

template <class L>
class UnpackingMultiplier {
  static constexpr int kBlocks = L::kWeights * L::kRowBlocks;
  static constexpr int kBatchDepth = 32;
  // Loading the next batch's codes before the wait hides their latency behind long products. It
  // takes registers, and it delays a stage's release, which a ring of two cannot afford.
  static constexpr bool kLoadsAhead = L::kColumns >= 128 && kBlocks == 1 && L::kStages > 2;
  using Unpacking = nvidia::Fragments<typename L::Weights, typename L::Element>;
  using Batch = uint32_t[kBatchDepth / 16][kBlocks][4];

 public:
  __device__ UnpackingMultiplier(SharedMemory<L> shared, int tile_warp)
      : shared_(shared),
        first_tile_(tile_warp / 4 * L::kRowBlocks),
        places_(Unpacking::places_of(thread())) {
    for (int* place : {&places_.codes, &places_.scales, &places_.zeros})
      *place = kept(*place + first_tile_ * L::Weights::kRecordBytes);
  }

  // Starts to load the rows' factors, which `finish` applies.
  __device__ __forceinline__ void expect(const Problem<L>& p, const Work& work) {
    expect([&](int index, int tile) {
      const auto& weight = p.b[index];
      return packed::tile_of(weight, smaller<int>(work.row * L::kTiles + tile, weight.lines - 1));
    });
  }

  // Likewise, where line_of(weight, tile of the stage) gives the address of that tile's line.
  template <class LineOf>
  __device__ __forceinline__ void expect(LineOf line_of) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint8_t* const line = line_of(block / L::kRowBlocks, tile_of(block));
      factors_[block] = reinterpret_cast<const float2*>(line)[thread() / 4];
    }
  }

  // The `meanwhile` callback is unused, since no output is held in registers.
  template <class Meanwhile>
  __device__ __forceinline__ void start(typename L::Accumulators& accumulators, int steps,
                                        Meanwhile) {
    int step = 0;
#pragma unroll 1
    do {
      ptx::barrier_wait(shared_.full(ring_.stage), ring_.phase);
      issue(accumulators, 0, step > 0);
      if (step > 0) release_previous_stage();
#pragma unroll
      for (int k = kBatchDepth; k < L::kDepth; k += kBatchDepth) issue(accumulators, k, true);
      __syncwarp();  // One lane releases the stage for all that have read it.
      ring_.advance();
    } while (++step < steps);
  }

  __device__ __forceinline__ void finish(typename L::Accumulators& accumulators) {
    ptx::wgmma_wait<0>();
    pin(batches_[1]);
    release_previous_stage();
    for_each_accumulator(accumulators, [&](float& accumulator, int block, int row) {
      ptx::pin(accumulator);
      accumulator = __fmul_rn(accumulator,
                              Unpacking::unit(row) * (row ? factors_[block].y : factors_[block].x));
    });
  }

  __device__ void skip(int steps) { ring_.skip(steps); }

 private:
  __device__ static int thread() { return threadIdx.x % 128; }
  // The compiler would work each place out again in every step, unless a shuffle hides its origin.
  // Wide tiles have more time than registers to spare.
  __device__ static int kept(int place) {
    return L::kColumns <= 64 ? __shfl_sync(~0u, place, threadIdx.x % 32) : place;
  }
  __device__ int tile_of(int block) const { return first_tile_ + block % L::kRowBlocks; }

  // Calls visit(accumulator, its block, which of the lane's two rows it is in).
  template <class Visit>
  __device__ __forceinline__ static void for_each_accumulator(
      typename L::Accumulators& accumulators, Visit visit) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
#pragma unroll
      for (int i = 0; i < 4 * L::kColumnGroups; ++i)
        visit(accumulators[block][i], block, i / 2 % 2);
  }

  __device__ __forceinline__ static void pin(Batch& batch) {
#pragma unroll
    for (auto& slice : batch)
#pragma unroll
      for (auto& block : slice)
#pragma unroll
        for (uint32_t& pair : block) ptx::pin(pair);
  }

  __device__ __forceinline__ void issue(typename L::Accumulators& accumulators, int first,
                                        bool accumulate) {
    const uint32_t stage = shared_.stage(ring_.stage);
    const auto* const records = static_cast<const uint8_t*>(__cvta_shared_to_generic(stage));
    Batch& weights = batches_[first / kBatchDepth % 2];
#pragma unroll
    for (int k = 0; k < kBatchDepth; k += 16)
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const int index = block / L::kRowBlocks * L::kTiles + block % L::kRowBlocks;
        fragments_[block].template read<kLoadsAhead>(records + index * L::Weights::kRecordBytes,
                                                     places_, first + k, weights[k / 16][block]);
      }
    multiply(accumulators, weights, stage + L::kRightOffset, first, accumulate);
  }

  // On return the other batch's products are done, so its registers may be written again.
  __device__ __forceinline__ static void multiply(typename L::Accumulators& accumulators,
                                                  Batch& weights, uint32_t tokens, int first,
                                                  bool accumulate) {
    pin(weights);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBatchDepth; k += 16)
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        L::multiply(accumulators[block], weights[k / 16][block],
                    L::Right::descriptor((tokens & 0x3ffff) / 16, first + k), accumulate || k > 0);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }

  __device__ __forceinline__ void release_previous_stage() const {
    if (threadIdx.x % 32 == 0)
      ptx::barrier_arrive(shared_.empty((ring_.stage ? ring_.stage : L::kStages) - 1));
  }

  SharedMemory<L> shared_;
  int first_tile_;
  typename Unpacking::Places places_;
  RingPosition<L::kStages> ring_;
  Unpacking fragments_[kBlocks];
  Batch batches_[2];
  float2 factors_[kBlocks];
};

}  // namespace gemmery::sm90_gemm
