// Partial sums, for tiles whose K is shared among workers. They stay in fp32, in the order that
// the registers hold them, so that every access is a coalesced 16 bytes.
#pragma once

#include "common/epilogue.hpp"
#include "common/nvidia/sm90_gemm/layout.cuh"

namespace gemmery::sm90_gemm {

template <class L>
class Partials {
 public:
  static constexpr int kThreads = 32 * L::kTileWarps;
  static constexpr int kQuads = L::kWeights * L::kQuads;  // float4s in a thread
  static constexpr int kBlockQuads = kThreads * kQuads;
  static constexpr int kQuadStep = 32 * sizeof(float4),
                       kShareBytes = kQuads * kQuadStep;  // a warp's

  __device__ Partials(const Arguments<L>& arguments, SharedMemory<L> shared, BlockPlace<L> place,
                      int tile_warp)
      : arguments_(arguments), shared_(shared), place_(place), warp_(tile_warp) {}

  // Whether this warp will finish the tile, which is what `settle` will return.
  __device__ bool completes(const Work& work) const {
    if (is_clustered()) return completes_in_cluster(work);
    return work.end_step == arguments_.schedule.steps &&
           (work.first_step == 0 || arguments_.reduction == kStreamK);
  }

  // Either writes out this worker's partial sums, or adds the other workers' to them. Returns true
  // if the accumulators then hold the whole tile's result.
  __device__ __forceinline__ bool settle(typename L::Accumulators& accumulators,
                                         const Work& work) const {
    const TileSchedule& schedule = arguments_.schedule;
    if (!L::kSplits || (work.first_step == 0 && work.end_step == schedule.steps)) return true;
    if (is_clustered()) return settle_in_cluster(accumulators, work);
    if (arguments_.reduction == kAtomic) {
      float4* const to = slot(work.tile);
#pragma unroll
      for (int i = 0; i < kQuads; ++i)
        ptx::add_atomically(to + i * kThreads, quad(accumulators, i));
      return false;
    }
    const bool streamed = arguments_.reduction == kStreamK;
    if (streamed && work.end_step == schedule.steps) {
      const int tile_start = (work.tile - schedule.unit_tiles) * schedule.steps;
      int others = 1;
      while (schedule.stream_start(place_.worker - others) > tile_start) ++others;
      collect(accumulators, others);
      return true;
    }
    float4* const to =
        slot(streamed ? place_.worker : work.split * schedule.unit_tiles + work.tile);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) __stcg(to + i * kThreads, quad(accumulators, i));
    __syncwarp();
    if (streamed && threadIdx.x % 32 == 0)
      ptx::store_release(flag(place_.worker), arguments_.token);
    __syncwarp();  // Without this, ptxas avoids uniform registers in the whole tile loop.
    return false;
  }

  // The bytes that one block of a cluster receives, at most.
  static constexpr int received_bytes(int splits) {
    return ceil_div(L::kTileWarps, splits) * (splits - 1) * kShareBytes;
  }

 private:
  __device__ bool is_clustered() const {
    return L::kReducesInCluster && arguments_.schedule.clustered;
  }

  // The warps' parts of a tile are dealt out to the cluster's blocks, so that all share the
  // adding.
  __device__ bool completes_in_cluster(const Work& work) const {
    const TileSchedule& schedule = arguments_.schedule;
    return warp_ - schedule.by_unit_run.divide(warp_) * schedule.splits == work.split;
  }

  // A block has no other tile, so the shares that it receives take the place of its stages. They
  // are sent rather than fetched, which needs no fence and lets the sender end at once. The
  // producers have ended or soon will, and a cluster's barrier does not wait for threads that have.
  __device__ __forceinline__ bool settle_in_cluster(typename L::Accumulators& accumulators,
                                                    const Work& work) const {
    const TileSchedule& schedule = arguments_.schedule;
    const int deal = schedule.by_unit_run.divide(warp_), others = schedule.splits - 1;
    const int owner = warp_ - deal * schedule.splits, lane = threadIdx.x % 32;
    const bool completes = owner == work.split;
    const uint32_t first = shared_.stage(0) + deal * others * kShareBytes + lane * sizeof(float4);
    const uint32_t received = shared_.chunk_loaded(warp_);
    if (completes && lane == 0) ptx::barrier_arrive_expecting(received, others * kShareBytes);
    __syncwarp();
    ptx::cluster_arrive();
    ptx::cluster_wait();  // Every block is now done with its stages.
    if (completes) {
      ptx::barrier_wait(received, 0);
    } else {
      const int share = work.split - (work.split > owner);
      const uint32_t to = ptx::address_in_block(first + share * kShareBytes, owner);
      const uint32_t barrier = ptx::address_in_block(received, owner);
#pragma unroll
      for (int i = 0; i < kQuads; ++i)
        ptx::send_to_block(to + i * kQuadStep, quad(accumulators, i), barrier);
    }
    __syncwarp();
    add_shares(accumulators, completes ? others : 0, [&](int share, int i) {
      return ptx::load_shared_quad(first + share * kShareBytes + i * kQuadStep);
    });
    return completes;
  }

  // Adds load(share, quad) for each share in order. Small shares are loaded several at a time,
  // since their latency is all that they cost.
  template <class Load>
  __device__ __forceinline__ static void add_shares(typename L::Accumulators& accumulators,
                                                    int count, Load load) {
    constexpr int kAtOnce = larger(8 / kQuads, 1);
#pragma unroll 1
    for (int done = 0; done < count; done += kAtOnce) {
#pragma unroll
      for (int each = 0; each < kAtOnce * kQuads; ++each) {
        const int index = done + each / kQuads, i = each % kQuads;
        const float4 share = kAtOnce == 1 || index < count ? load(index, i) : float4{};
        float* const values = L::quad(accumulators, i);
        values[0] += share.x, values[1] += share.y, values[2] += share.z, values[3] += share.w;
      }
    }
  }

  __device__ __forceinline__ static float4 quad(typename L::Accumulators& accumulators, int i) {
    const float* const values = L::quad(accumulators, i);
    return {values[0], values[1], values[2], values[3]};
  }

  __device__ float4* slot(int index) const {
    return arguments_.partials + int64_t(index * L::kClusterSize + place_.rank) * kBlockQuads +
           (warp_ * 32 + threadIdx.x % 32);
  }

  __device__ uint64_t* flag(int worker) const {
    return arguments_.flags + (worker * L::kClusterSize + place_.rank) * L::kTileWarps + warp_;
  }

  // The workspace is never cleared. A flag counts as raised when it holds this launch's random
  // 64-bit token, and is lowered again for the next replay of a graph, which has the same token.
  // The sharers are the workers just before this one, and each lane watches the flag of one.
  __device__ __forceinline__ void collect(typename L::Accumulators& accumulators,
                                          int others) const {
#pragma unroll 1
    for (int done = 0; done < others; done += 32) {
      const int other = done + threadIdx.x % 32;
      uint64_t* const watched = flag(place_.worker - 1 - smaller(other, others - 1));
      while (!__all_sync(~0u, ptx::load_acquire(watched) == arguments_.token)) {
      }
      if (other < others) *watched = 0;
      __syncwarp();
    }
    add_shares(accumulators, others, [&](int other, int i) {
      return __ldcg(slot(place_.worker - 1 - other) + i * kThreads);
    });
  }

  const Arguments<L>& arguments_;
  SharedMemory<L> shared_;
  BlockPlace<L> place_;
  int warp_;
};

// Calls visit(index, line, position in the line) for those of a quad's outputs that C has.
template <class L, class Visit>
__device__ __forceinline__ void for_each_output(const Problem<L>& p, int row, int column,
                                                Visit visit) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int r = row + i / 2 * 8, s = column + i % 2;
    const int line = L::kSwap ? s : r, x = L::kSwap ? r : s;
    if (line < p.m && x < p.n) visit(i, line, x);
  }
}

// Finishes a quad of a linear layer. The bias and the residual are loaded first, so that they
// arrive with the partial sums. The general gemmery::finish would wait for each of the eight values
// in turn.
template <class L>
class LinearQuad {
 public:
  // Outputs beyond the matrix are never stored, so their indices are clamped to avoid a branch.
  __device__ __forceinline__ void load(const Problem<L>& p, int row, int column) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = row + i / 2 * 8, s = column + i % 2;
      const int line = smaller(L::kSwap ? s : r, p.m - 1), x = smaller(L::kSwap ? r : s, p.n - 1);
#pragma unroll
      for (int d = 0; d < L::kDs; ++d)
        bits_[d][i] = p.d[d].data ? p.d[d].data[line * p.d[d].pitch + x] : 0;
    }
  }

  __device__ __forceinline__ void finish(const Problem<L>& p, const Scalars& scalars, float factor,
                                         int row, int column, const float (&sums)[4][1]) const {
    constexpr typename L::Output type = {};
    float values[4] = {};
    for_each_output(p, row, column, [&](int i, int line, int x) {
      values[i] =
          scaled_by_lines(p, line, x, factor * sums[i][0]) + widen(type, uint16_t(bits_[kBias][i]));
    });
    L::Op::template apply<4>(scalars.activation, values);
    for_each_output(p, row, column, [&](int i, int line, int x) {
      values[i] += widen(type, uint16_t(bits_[kResidual][i]));
      store<1>(p, scalars.beta, line, x, values + i);
    });
  }

 private:
  uint32_t bits_[2][4];  // Packing them in pairs would wait for the loads.
};

constexpr int kReduceThreads = 128;
constexpr int kPartialsAtOnce = 16;  // Loads must overlap, since latency bounds the kernel.

// Split-K's second stage: adds `partial_count` partial sums and rounds once. A thread takes one
// quad of outputs. With a count of 0, the product is zero.
template <class L>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_partials(const __grid_constant__ Arguments<L> arguments, int partial_count) {
  using P = Partials<L>;
  constexpr int kBlocksPerTile = P::kBlockQuads / L::kWeights / kReduceThreads;
  gpu::launch_next_grid();
  const BlockPlace<L> place(blockIdx.x / kBlocksPerTile);
  const int index = blockIdx.x % kBlocksPerTile * kReduceThreads + threadIdx.x;
  const int quad = index / P::kThreads, thread = index % P::kThreads;
  Work work = {place.worker};
  arguments.schedule.template place<L::kBatching == kBatched>(work);
  const int row = place.first_row(work.row, arguments.job.streaming) +
                  L::first_row(thread / 32, quad / L::kColumnGroups) + thread % 32 / 4;
  const int column = place.first_column(work.column) + quad % L::kColumnGroups * 8 + thread % 4 * 2;

  gpu::wait_for_previous_grid();
  [[maybe_unused]] LinearQuad<L> linear;
  if constexpr (L::kLayer == kLinear) linear.load(arguments.problem(work.member), row, column);
  // A block's slot has the gate's quads and then the up's, and the grid counts only the former.
  constexpr int kWeights = L::kWeights, kAtOnce = kPartialsAtOnce / kWeights;
  const unsigned own = blockIdx.x + (kWeights - 1) * (blockIdx.x - blockIdx.x % kBlocksPerTile);
  const float4* from = arguments.partials + int64_t(own) * kReduceThreads + threadIdx.x;
  float sums[4][kWeights] = {};
#pragma unroll 1
  for (int first = 0; first < partial_count; first += kAtOnce) {
    float4 shares[kWeights * kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kWeights * kAtOnce; ++i)
      if (first + i / kWeights < partial_count)
        shares[i] = __ldcg(from + i % kWeights * kBlocksPerTile * kReduceThreads +
                           (first + i / kWeights) * kWeights * gridDim.x * kReduceThreads);
#pragma unroll
    for (int i = 0; i < kWeights * kAtOnce; ++i) {
      const int w = i % kWeights;
      sums[0][w] += shares[i].x, sums[1][w] += shares[i].y, sums[2][w] += shares[i].z,
          sums[3][w] += shares[i].w;
    }
  }
  const auto& p = arguments.problem(work.member);
  const float factor = common_factor(p, arguments.job.scalars);
  if constexpr (L::kLayer == kLinear)
    linear.finish(p, arguments.job.scalars, factor, row, column, sums);
  else
    for_each_output(p, row, column, [&](int i, int line, int x) {
      finish<1>(p, arguments.job.scalars, factor, line, x, sums[i]);
    });
}

}  // namespace gemmery::sm90_gemm
