// The kernel: each block takes one tile, or, if persistent, every so many.
#pragma once

#include "common/gpu/signals.hpp"
#include "common/gpu/tile_gemm/epilogue.hpp"
#include "common/gpu/tile_gemm/mainloop.hpp"

namespace gemmery::tile {

// Blocks go to an MI300's chiplets in turn, and each chiplet has its own L2. This renumbers them
// so that a chiplet's blocks take neighbouring tiles.
GEMMERY_HOST_DEVICE int worker_of(unsigned block, unsigned blocks, unsigned chiplets) {
  const unsigned chiplet = block % chiplets;
  return chiplet * (blocks / chiplets) + smaller(chiplet, blocks % chiplets) + block / chiplets;
}

template <class B>
GEMMERY_DEVICE auto queue_of(const Arguments<B>& arguments) {
  const int workers = arguments.schedule.workers;
  const int worker = worker_of(blockIdx.x, workers, arguments.chiplets);
  if constexpr (B::kBatching == kGrouped)
    return gpu::GroupQueue(arguments.table, arguments.job.members, workers, worker);
  else
    return WorkQueue<B::kBatching == kBatched>(arguments.schedule, worker);
}

// A barrier that gives every thread the first one's flag. The tile must have left shared memory.
GEMMERY_DEVICE bool sync_and_share(bool flag, [[maybe_unused]] char* shared) {
#ifdef __HIP__  // Its __syncthreads_or needs ROCm's device library.
  if (threadIdx.x == 0) *shared = flag;
  __syncthreads();
  flag = *shared;
  __syncthreads();
  return flag;
#else
  return __syncthreads_or(threadIdx.x == 0 && flag);
#endif
}

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kBlocksPerUnit)
    gemm_kernel(const Arguments<B> arguments) {
#ifdef __HIP__
  __shared__ __attribute__((aligned(128))) char shared[B::kSharedBytes];
#else
  extern __shared__ __align__(128) char shared[];
#endif
  auto queue = queue_of(arguments);
  [[maybe_unused]] gpu::ChunkWaiter waiter;
  for (Work work; queue.next(work);) {
    bool timed_out = false;
    if constexpr (B::kStreamed) {
      work.row = arguments.job.streaming.row_at(work.row);
      if (B::thread() == 0) waiter.wait(arguments.job.streaming, arguments.ticks_a_ms, work.row);
      timed_out = sync_and_share(waiter.gave_up(), shared);
    }
    const Problem<B> problem = B::kBatching == kGrouped ? arguments.table[work.member].problem
                                                        : arguments.job.member(work.member);
    const int row = work.row * B::kTileM, column = work.column * B::kTileN;
    typename B::Accumulators accumulators = {};
    if (work.first_step < work.end_step)
      Mainloop<B>(problem, work, row, column, arguments.job.scalars.op_scale, shared, accumulators)
          .run();
    if constexpr (B::kShuffleColumns > 0) __syncthreads();  // the main loop has left shared memory
    Epilogue<B>(arguments, problem, work, timed_out).run(accumulators, row, column, shared);
    if constexpr (!B::kPersistent) break;
    __syncthreads();  // the tile has left shared memory
  }
}

}  // namespace gemmery::tile
