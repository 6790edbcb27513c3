// Fused epilogues: applies the scales and the elementwise op to one warp's accumulators, and stores
// an fp32 output. The host requires an even N, so a lane always has whole pairs of columns.
#pragma once

#include "common/epilogue.hpp"
#include "common/nvidia/sm90_gemm/chunks.cuh"

namespace gemmery::sm90_gemm {

// Calls visit(pair, row, column). (row, column) is the warp's first accumulator.
template <class L, class Visit>
__device__ __forceinline__ void for_each_pair(typename L::Accumulators& accumulators, int row,
                                              int column, Visit visit) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int block = 0; block < L::kRowBlocks; ++block)
#pragma unroll
    for (int i = 0; i < 2 * L::kColumnGroups; ++i)
      visit(accumulators[block] + 2 * i, row + block * 64 + i % 2 * 8 + lane / 4,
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
    for (const auto& d : p.d)
      if (d.pitch || r == row) ptx::prefetch_line(d.data + r * d.pitch + c);
  }
  __syncwarp();
}

// Outputs beyond the matrix are never stored, so their indices are clamped to avoid a branch.
template <class L>
__device__ __forceinline__ void fuse_in_place(typename L::Accumulators& accumulators,
                                              const Problem<L>& p, float op_scale, int row,
                                              int column) {
  for_each_pair<L>(accumulators, row, column, [&](float* pair, int r, int c) {
    fuse<2>(p, op_scale, smaller(r, p.m - 1), smaller(c, p.n - 2), pair);
  });
}

// A register copy that the compiler leaves inside its branch. A plain assignment would become a
// select for every accumulator.
__device__ __forceinline__ float moved(float from) {
  float to;
  asm volatile("mov.f32 %0, %1;" : "=f"(to) : "f"(from));
  return to;
}

// Applies the op with 16-bit Ds. In the accumulators' order a lane could load only 4 bytes at a
// time, which takes 13 us for a 128x256 tile. Whole lines go through the warp's free staging
// buffers instead. A D that is one row, as a bias is, is copied once, with a line of its first
// buffer for each chunk across: fetched for every row, its few addresses would queue in L2.
template <class L>
__device__ __forceinline__ void fuse_through_staging(typename L::Accumulators& accumulators,
                                                     const Problem<L>& p, float op_scale, int row,
                                                     int column, uint32_t staging) {
  using Chunk = Chunks<L>;
  constexpr int kAhead = smaller(L::kStagingBuffers / L::kDs, Chunk::kCount);
  constexpr int kVectors = L::kChunkColumns / 8;
  const auto buffer = [&](int chunk, int d) {
    return staging + (chunk % kAhead * L::kDs + d) * L::kChunkBytes;
  };
  const unsigned lane = threadIdx.x % 32;
  static_assert(Chunk::kAcross * kVectors <= 32);
  bool any_matrix = false;
#pragma unroll
  for (int d = 0; d < L::kDs; ++d) {
    const int across = lane / kVectors, x = lane % kVectors * 8,
              c = column + Chunk::first_column(across) + x;
    if (p.d[d].pitch)
      any_matrix = true;
    else if (across < Chunk::kAcross && c < p.n)
      ptx::copy_async<16>(buffer(0, d) + Chunk::offset_of(across, x), p.d[d].data + c);
  }
  const auto request = [&](int chunk) {
#pragma unroll 1
    for (unsigned index = lane; any_matrix && index < 16 * kVectors && chunk < Chunk::kCount;
         index += 32) {
      const int line = index / kVectors, x = index % kVectors * 8;
      const int r = row + chunk / Chunk::kAcross * 64 + line,
                c = column + Chunk::first_column(chunk) + x;
#pragma unroll
      for (int d = 0; d < L::kDs; ++d)
        if (p.d[d].pitch && r < p.m && c < p.n)
          ptx::copy_async<16>(buffer(chunk, d) + Chunk::offset_of(line, x),
                              p.d[d].data + r * p.d[d].pitch + c);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int chunk = 0; chunk < kAhead; ++chunk) request(chunk);
  // If this loop were unrolled, an op such as GELU would outgrow the instruction cache and the
  // registers.
#pragma unroll 1
  for (int chunk = 0; chunk < Chunk::kCount; ++chunk) {
    ptx::wait_for_copies<kAhead - 1>();
    __syncwarp();
    float values[8 * Chunk::kSquares];
    Chunk::for_each_accumulator(accumulators, chunk, [&](float& accumulator, int i, bool) {
      values[i] = moved(accumulator);
    });
#pragma unroll
    for (int square = 0; square < Chunk::kSquares; ++square) {
      uint32_t ds[L::kDs][4];
#pragma unroll
      for (int d = 0; d < L::kDs; ++d) {
        const bool matrix = p.d[d].pitch;
        const int line = matrix ? lane % 16 : chunk % Chunk::kAcross,
                  x = square * 16 + lane / 16 * 8;
        ptx::load_matrices<false>(buffer(matrix ? chunk : 0, d) + Chunk::offset_of(line, x), ds[d]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float inputs[1 + L::kDs] = {values[8 * square + i]};
#pragma unroll
        for (int d = 0; d < L::kDs; ++d) inputs[1 + d] = Chunk::element(ds[d], i);
        values[8 * square + i] = apply<typename L::Op, 1 + L::kDs>(op_scale, inputs);
      }
    }
    __syncwarp();
    request(chunk + kAhead);
    Chunk::for_each_accumulator(accumulators, chunk, [&](float& accumulator, int i, bool own) {
      if (own) accumulator = moved(values[i]);
    });
  }
}

template <class L>
__device__ __forceinline__ void store_directly(typename L::Accumulators& accumulators,
                                               const Problem<L>& p, float beta, int row,
                                               int column) {
  for_each_pair<L>(accumulators, row, column, [&](float* pair, int r, int c) {
    if (r < p.m && c < p.n) store<2>(p, beta, r, c, pair);
  });
  __syncwarp();
}

}  // namespace gemmery::sm90_gemm
