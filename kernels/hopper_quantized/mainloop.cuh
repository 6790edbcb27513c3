// The main loop for packed weights. The kernel is swapped, so the weights are wgmma's left operand,
// which may come from registers.
//
// A stage has a record for each 64 rows of each weight, and then the tokens' 128 of K. A consumer
// unpacks a batch, which is part of that depth, while the tensor cores multiply the one before.
#pragma once

#include "common/nvidia/fragments.hpp"
#include "common/nvidia/sm90_gemm/layout.cuh"

namespace gemmery::hopper_quantized {

using namespace gemmery::sm90_gemm;

template <class Config>
struct Packed : Config {
  static constexpr int kTiles = Config::kRows / packed::kTileRows;
  // The tokens follow, and their swizzle repeats every 1,024 bytes.
  static constexpr int kPackedBytes =
      round_up(Config::kBs * kTiles * Config::Weights::kRecordBytes, 1024);
};

template <class L>
class RecordLoader {
  static constexpr int kRecordBytes = L::Weights::kRecordBytes;

 public:
  __device__ RecordLoader(const typename L::Maps& maps, const Arguments<L>& arguments,
                          SharedMemory<L> shared, BlockPlace<L>)
      : maps_(maps), arguments_(arguments), shared_(shared) {}

  __device__ void prefetch(const Work& work) const {
    const int steps = smaller(work.end_step - work.first_step, arguments_.cache.lookahead_steps);
    for_each_record(work, work.first_step, [&](int, const uint8_t* from) {
      ptx::bulk_prefetch(from, steps * kRecordBytes);
    });
  }

  __device__ void load(const Work& work, bool last) {
    const CacheAdvice& cache = arguments_.cache;
    const int handover = last ? larger(work.first_step, work.end_step - cache.lookahead_steps) : -1;
    const int first_token = work.column * L::kColumns;
    const int tokens = smaller(L::kColumns, arguments_.job.whole.m - first_token);
    const int bytes =
        L::kWeights * tiles_in(work) * kRecordBytes + L::kSlabs * L::Right::bytes_loaded(tokens);
    const uint64_t weight_policy = ptx::eviction_policy(cache.evict_left);
    const uint64_t token_policy = ptx::eviction_policy(cache.evict_right);
    gpu::wait_for_previous_grid();
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, ring_.advance()) {
      if (step == handover) gpu::launch_next_grid();
      const uint32_t stage = shared_.stage(ring_.stage), full = shared_.full(ring_.stage);
      ptx::barrier_wait(shared_.empty(ring_.stage), ring_.phase ^ 1);
      ptx::barrier_arrive_expecting(full, bytes);
      for_each_record(work, step, [&](int index, const uint8_t* from) {
        ptx::bulk_load(stage + index * kRecordBytes, from, kRecordBytes, full, weight_policy);
      });
#pragma unroll
      for (int slab = 0; slab < L::kSlabs; ++slab) {
        const uint32_t to = stage + L::kRightOffset + slab * L::Right::kSlabBytes;
        L::Right::for_each_box(maps_.right, first_token, tokens, (step * L::kSlabs + slab) * kLine,
                               0, [&](const CUtensorMap* map, int, int x, int y) {
                                 ptx::tma_load(to, map, int2{x, y}, full, token_policy);
                               });
      }
    }
  }

 private:
  // Tiles beyond the weight are not loaded. Whatever lies in their place reaches no output.
  __device__ int tiles_in(const Work& work) const {
    return smaller<int>(L::kTiles, arguments_.job.whole.b[0].lines - work.row * L::kTiles);
  }

  // Calls visit(its index in a stage, its address).
  template <class Visit>
  __device__ __forceinline__ void for_each_record(const Work& work, int step, Visit visit) const {
    const int64_t offset = packed::kFactorBytes + int64_t(step) * kRecordBytes;
#pragma unroll
    for (int index = 0; index < L::kWeights * L::kTiles; ++index) {
      const auto& weight = arguments_.job.whole.b[index / L::kTiles];
      if (const int tile = index % L::kTiles; tile < tiles_in(work))
        visit(index, packed::tile_of(weight, work.row * L::kTiles + tile) + offset);
    }
  }

  const typename L::Maps& maps_;
  const Arguments<L>& arguments_;
  SharedMemory<L> shared_;
  RingPosition<L::kStages> ring_;
};

template <class L>
class UnpackingMultiplier {
  static constexpr int kBlocks = L::kWeights * L::kRowBlocks;
  static constexpr int kBatchDepth = 32;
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
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto& weight = p.b[block / L::kRowBlocks];
      const int tile = smaller<int>(work.row * L::kTiles + tile_of(block), weight.lines - 1);
      factors_[block] =
          reinterpret_cast<const float2*>(packed::tile_of(weight, tile))[thread() / 4];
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
        fragments_[block].read(records + index * L::Weights::kRecordBytes, places_, first + k,
                               weights[k / 16][block]);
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

}  // namespace gemmery::hopper_quantized
