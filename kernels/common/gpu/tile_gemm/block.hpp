// How a thread block divides its tile among warps, and the kernel's arguments.
#pragma once

#include "common/gpu/groups.hpp"
#include "common/job.hpp"
#include "common/tile_schedule.hpp"
#ifdef __HIP__
#include "common/gpu/tile_gemm/mfma.hpp"
#else
#include "common/gpu/tile_gemm/mma_sync.cuh"
#endif

namespace gemmery::tile {

enum Pipeline { kMem, kCompv3, kCompv4, kCompAsync, kPreshufflev2 };

template <class Config>
struct Block : Config {
  using C = Config;
  using Mma = MatrixLayer<typename C::Element, C::kWarpTileSide, C::kWarpTileK>;
  static constexpr int kElementBytes = sizeof(typename C::Element::Bits);
  static constexpr int kWarps = C::kWarpsM * C::kWarpsN, kThreads = kWarps * gpu::kLanes;
  static constexpr int kWarpRows = C::kTileM / C::kWarpsM, kWarpColumns = C::kTileN / C::kWarpsN;
  static constexpr int kDown = kWarpRows / Mma::kSide, kAcross = kWarpColumns / Mma::kSide;
  static constexpr int kSlices = C::kTileK / Mma::kDepth;

  // As in Composable Kernel, a side that is no operand's contiguous one needs no pad flag.
  static constexpr bool kRaggedM = C::kPadM || C::kRowMajorA;
  static constexpr bool kRaggedK = C::kPadK || (!C::kRowMajorA && C::kRowMajorB);

  using Accumulators = typename Mma::Accumulator[kDown][kAcross];

  GEMMERY_DEVICE static unsigned thread() {
    const unsigned index = threadIdx.x;
    __builtin_assume(index < kThreads);
    return index;
  }
  GEMMERY_DEVICE static unsigned lane() { return thread() % gpu::kLanes; }
  GEMMERY_DEVICE static unsigned warp() { return thread() / gpu::kLanes; }
  GEMMERY_DEVICE static unsigned warp_row() { return warp() / C::kWarpsN * kWarpRows; }
  GEMMERY_DEVICE static unsigned warp_column() { return warp() % C::kWarpsN * kWarpColumns; }
};

template <class B>
struct TableEntry : gpu::Group<B> {
  struct Template {};
  GEMMERY_DEVICE void complete(Template) {}
};

template <class B>
struct Arguments {
  TileSchedule schedule;
  int chiplets;
  int ticks_a_ms;
  bool outputs_in_runs;
  float* partials;  // [split][member][row][column], with rows of whole runs of four
  const TableEntry<B>* table;
  Job<B> job;

  GEMMERY_HOST_DEVICE int64_t partial_index(int split, int member, int row) const {
    return ((int64_t(split) * job.members + member) * job.whole.m + row) * round_up(job.whole.n, 4);
  }
};

}  // namespace gemmery::tile
