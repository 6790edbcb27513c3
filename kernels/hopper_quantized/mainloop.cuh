// The main loop for packed weights. The kernel is swapped, so the weights are wgmma's left operand,
// which may come from registers.
//
// A stage has a record for each 64 rows of each weight, and then the tokens' 128 of K.
#pragma once

#include "common/nvidia/sm90_gemm/unpacking_multiplier.cuh"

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
      // A ring of two is too short for memory's latency, so its weights go to L2 beforehand.
      if (L::kStages == 2 && step + 2 < work.end_step)
        for_each_record(work, step + 2,
                        [](int, const uint8_t* from) { ptx::bulk_prefetch(from, kRecordBytes); });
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

}  // namespace gemmery::hopper_quantized
