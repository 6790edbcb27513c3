// The persistent, warp-specialised kernel: consumer warpgroups first, then the producer's warps.
#pragma once

#include "common/nvidia/sm90_gemm/epilogue.cuh"
#include "common/nvidia/sm90_gemm/partials.cuh"

namespace gemmery::sm90_gemm {

template <int kCount, int kArrivals>
__device__ __forceinline__ void init_barriers(uint32_t first) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) ptx::barrier_init<kArrivals>(first + i * sizeof(uint64_t));
}

// Prefetches the tensor maps and initialises the barriers. One thread of each of the first four
// warps does a part. An mbarrier is initialised by a warp-wide instruction, so a barrier to each
// lane would compile to a loop with a fence in it.
template <class L>
__device__ __forceinline__ void set_up(const typename L::Maps& maps, SharedMemory<L> shared,
                                       int warp) {
  if (warp == 0) {
    if constexpr (L::kBatching != kGrouped) maps.prefetch();
    return;
  }
  if (warp == 1) {
    init_barriers<L::kStages, 1 + 32 * L::kBlockScaled>(shared.full(0));
  } else if (warp == 2) {
    init_barriers<L::kStages, L::kTileWarps * L::kClusterSize>(shared.empty(0));
  } else {
    init_barriers<L::kConsumerWarps, 1>(shared.chunk_loaded(0));
    if constexpr (L::kPingPong) init_barriers<2, 4>(shared.turn(0));
    if constexpr (L::kStreamed) ptx::store_shared(shared.timed_out(), uint16_t(0));
  }
  ptx::fence_barrier_init();
}

template <class L, class Loader, class Queue>
__device__ __forceinline__ void produce(Loader& loader, Queue& queue, Work work) {
  do loader.load(work, queue.exhausted());
  while (queue.next(work));
  if constexpr (L::kClusterSize > 1) loader.wait_for_cluster();
}

template <class L>
__device__ __forceinline__ void consume(const TensorMaps& maps, const Arguments<L>& arguments,
                                        SharedMemory<L> shared, int warp) {
  const BlockPlace<L> place(blockIdx.x);
  const int warpgroup = warp / L::kTileWarps, tile_warp = warp % L::kTileWarps;
  typename L::template Multiplier<L> multiplier(shared, tile_warp);
  Epilogue<L> epilogue(maps, arguments, shared, warp);
  const Partials<L> partials(arguments, shared, place, tile_warp);
  auto queue = arguments.queue(place.worker);
  // Without this initialiser, ptxas 12.6 and 12.8 serialise the wgmma instructions.
  typename L::Accumulators accumulators = {};
  if constexpr (!L::kRehearses) gpu::wait_for_previous_grid();
  for (int turn = L::kRehearses && arguments.rehearses ? -1 : 0;; ++turn) {
    const bool rehearsal = L::kRehearses && turn < 0;
    Work work;
    if (rehearsal) work = {0, arguments.schedule.rows, 0, 0, 0, arguments.schedule.steps};
    const bool working = !rehearsal && queue.next(work);
    uint16_t timed_out = 0;
    const auto row = [&] {
      return place.first_row(work.row, arguments.job.streaming) + L::first_row(tile_warp, 0);
    };
    if (working) {
      if constexpr (L::kRehearses) gpu::wait_for_previous_grid();
      const int steps = work.end_step - work.first_step;
      if constexpr (L::kPingPong) {
        // The consumer warpgroups take turns, so one stores while the other multiplies.
        if ((turn & 1) != warpgroup) {
          multiplier.skip(steps);
          continue;
        }
        if (turn > 0) ptx::barrier_wait(shared.turn(warpgroup), (turn - 1) >> 1 & 1);
      }
      if constexpr (L::kDs > 0)
        if (L::kLayer == kNoLayer || partials.completes(work))
          epilogue.expect(work.member, row(), place.first_column(work.column));
      if constexpr (L::kPacksWeights) multiplier.expect(arguments.problem(work.member), work);
      if constexpr (L::kPromotes) {
        multiplier.promote_each_step(accumulators, steps);
      } else {
        multiplier.start(accumulators, steps, [&] {
          if (epilogue.holding()) epilogue.store_held_chunk();
        });
      }
      if (L::kPingPong && threadIdx.x % 32 == 0) ptx::barrier_arrive(shared.turn(warpgroup ^ 1));
      if constexpr (L::kStreamed) timed_out = ptx::load_shared(shared.timed_out());
      if constexpr (!L::kPromotes) multiplier.finish(accumulators);
    }
#pragma unroll 1
    while (epilogue.holding()) epilogue.store_held_chunk();
    if (!working && !rehearsal) break;
    if (partials.settle(accumulators, work))
      epilogue.accept(accumulators, work.member, row(), place.first_column(work.column), timed_out,
                      rehearsal || queue.exhausted(), rehearsal);
    else
      epilogue.forget_held();
  }
  epilogue.wait_for_stores();
}

template <class L>
__global__ void __launch_bounds__(L::kThreads, L::kResidentBlocks)
    gemm_kernel(const __grid_constant__ Arguments<L> arguments,
                const __grid_constant__ typename L::Maps maps) {
  extern __shared__ __align__(1024) char shared_bytes[];
  const SharedMemory<L> shared{uint32_t(__cvta_generic_to_shared(shared_bytes))};
  // The shuffle tells the compiler that the index is warp-uniform, so that descriptors use uniform
  // registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < 4 && ptx::elect_one()) set_up(maps, shared, warp);
  __syncwarp();
  if constexpr (L::kClusterSize > 1) ptx::cluster_arrive();

  // The producer finds its first tile while the other warps set up.
  const BlockPlace<L> place(blockIdx.x);
  auto queue = arguments.queue(place.worker);
  typename L::template Loader<L> loader(maps, arguments, shared, place);
  Work first;
  if constexpr (L::kBatching == kGrouped) gpu::wait_for_previous_grid();  // for the table
  const bool idle = !queue.next(first) && L::kBatching == kGrouped;
  if constexpr (L::kClusterSize > 1)
    ptx::cluster_wait();
  else
    __syncthreads();
  if (idle) return;  // the host had only a bound on the groups' tiles

  if (warp >= L::kConsumerWarps) {
    if constexpr (L::kConsumerRegisters > 0) ptx::shrink_registers<L::kProducerRegisters>();
    if (warp == L::kConsumerWarps && ptx::elect_one()) produce<L>(loader, queue, first);
    if constexpr (L::kBlockScaled) {
      if (warp == L::kConsumerWarps + 1) {
        gpu::wait_for_previous_grid();
        do loader.load_block_scales(first);
        while (queue.next(first));
        ptx::commit_copies();
        ptx::wait_for_copies<0>();
      }
    }
  } else {
    if (warp == 0 && arguments.cache.prefetch && ptx::elect_one()) loader.prefetch(first);
    __syncwarp();
    if constexpr (L::kConsumerRegisters > 0) ptx::grow_registers<L::kConsumerRegisters>();
    consume(maps, arguments, shared, warp);
  }
}

}  // namespace gemmery::sm90_gemm
