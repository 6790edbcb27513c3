// What a variant does to one warp's accumulators where they are: the scales and the op, and the
// store of an fp32 output. A lane's pairs of columns are whole, since the host wants an even N.
#pragma once

#include "common/epilogue.hpp"
#include "hopper/layout.cuh"

namespace gemmery::hopper {

// Calls visit(pair, row, column). (row, column) is the warp's first accumulator.
template <class L, class Visit>
__device__ __forceinline__ void for_each_pair(typename L::Accumulators& sums, int row, int column,
                                              Visit visit) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int block = 0; block < L::kRowBlocks; ++block)
#pragma unroll
    for (int i = 0; i < 2 * L::kColumnGroups; ++i)
      visit(sums[block] + 2 * i, row + block * 64 + i % 2 * 8 + lane / 4,
            column + i / 2 * 8 + lane % 4 * 2);
}

// Brings a warp's part of the Ds into L2 while it multiplies.
template <class L>
__device__ __forceinline__ void prefetch_ds(const Problem<L>& p, int row, int column) {
  constexpr int kPerLine = 128 / sizeof(typename L::Output::Bits);
  constexpr int kAcross = ceil_div(L::kColumns, kPerLine);
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < 16 * L::kRowBlocks * kAcross; i += 32) {
    const int r = row + i / kAcross / 16 * 64 + i / kAcross % 16,
              c = column + i % kAcross * kPerLine;
    if (r >= p.m || c >= p.n) continue;
#pragma unroll
    for (const auto& d : p.d) ptx::prefetch_line(d.data + r * d.pitch + c);
  }
  __syncwarp();
}

// Sums beyond the matrix are never stored, so they take its last elements rather than a branch.
template <class L>
__device__ __forceinline__ void fuse_in_place(typename L::Accumulators& sums, const Problem<L>& p,
                                              float op_scale, int row, int column) {
  // ptxas would issue all the loads at once, and spill.
  constexpr int kPairsInFlight = 64 / larger<int>(L::kDs * sizeof(typename L::Output::Bits) / 2, 1);
  int done = 0;
  for_each_pair<L>(sums, row, column, [&](float* pair, int r, int c) {
    fuse<2>(p, op_scale, smaller(r, p.m - 1), smaller(c, p.n - 2), pair);
    if (++done % kPairsInFlight == 0) __syncwarp();
  });
}

template <class L>
__device__ __forceinline__ void store_directly(typename L::Accumulators& sums, const Problem<L>& p,
                                               float beta, int row, int column) {
  for_each_pair<L>(sums, row, column, [&](float* pair, int r, int c) {
    if (r < p.m && c < p.n) store<2>(p, beta, r, c, pair);
  });
  __syncwarp();
}

}  // namespace gemmery::hopper
