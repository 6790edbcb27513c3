// A warp's part of a tile moves through its staging buffers in chunks of 16 rows.
#pragma once

#include "common/nvidia/sm90_gemm/layout.cuh"

namespace gemmery::sm90_gemm {

template <class L>
struct Chunks {
  static constexpr int kAcross = ceil_div(L::kColumns, L::kChunkColumns);
  static constexpr int kCount = L::kRowBlocks * kAcross;
  static constexpr int kSquares = L::kChunkColumns / 16;  // of 16x16: one stmatrix each
  using Packed = uint32_t[kSquares][4];                   // a lane's elements, in pairs

  // Where the width is no multiple of a chunk, the last chunk overlaps the one before it and
  // stores some values twice, so that one tensor map serves.
  __device__ static constexpr int first_column(unsigned chunk) {
    return smaller<int>(chunk % kAcross * L::kChunkColumns, L::kColumns - L::kChunkColumns);
  }

  // The chunk's first element in C, as (along a line, line), from the warp's first accumulator.
  __device__ static int2 origin(int first_row, int warp_column, unsigned chunk) {
    const int row = first_row + chunk / kAcross * 64, column = warp_column + first_column(chunk);
    return L::kSwap ? int2{row, column} : int2{column, row};
  }

  // Calls visit(accumulator, index, own) for a lane's part of a chunk. `own` is false for the
  // columns that overlap the previous chunk.
  template <class Visit>
  __device__ __forceinline__ static void for_each_accumulator(
      typename L::Accumulators& accumulators, int chunk, Visit visit) {
#pragma unroll
    for (int each = 0; each < kCount; ++each) {  // registers take only constant indices
      if (each != chunk) continue;
      const int start = first_column(each) / 2,
                overlapped = each % kAcross * L::kChunkColumns / 2 - start;
#pragma unroll
      for (int i = 0; i < 8 * kSquares; ++i)
        visit(accumulators[each / kAcross][start + i], i, i >= overlapped);
    }
  }

  __device__ static uint32_t offset_of(int line, int x) {
    const uint32_t offset = (line * L::kChunkLength + x) * 2;
    return L::kChunkLength == kLine ? offset ^ line % 8 * 16 : offset;
  }

  // The line of eight elements that this lane addresses for stmatrix and ldmatrix.
  __device__ static uint32_t square_offset(int square) {
    const int lane = threadIdx.x % 32, row = lane & 8, column = square * 16 + lane / 16 * 8;
    return L::kSwap ? offset_of(column + lane % 8, row) : offset_of(row + lane % 8, column);
  }

  __device__ __forceinline__ static float element(const uint32_t (&square)[4], int i) {
    return widen(typename L::Output{}, square[i / 2] >> i % 2 * 16);
  }
};

}  // namespace gemmery::sm90_gemm
