// The epilogue of a model's layer: bias, activation, residual and gating. Each works on one warp's
// accumulators, for any shape and alignment, swapped or not. In each function, (row, column) is the
// warp's first accumulator.
//
// The additions are __fadd_rn, which is never fused with a multiplication. Otherwise the compiler
// could round differently in each tile, and a row's bits would depend on the kernel that M selects.
#pragma once

#include "common/nvidia/sm90_gemm/fusion.cuh"

namespace gemmery::sm90_gemm {

// In a swapped tile a lane holds the bias of its own two rows in each block. Otherwise it holds
// two of every 64 columns, and shuffles hand them to the lanes that need them.
template <class L>
class Bias {
 public:
  // With spare registers, the bias is loaded before the main loop, so the epilogue need not wait.
  static constexpr bool kLoadsEarly = L::kHasSpareRegisters;

  __device__ __forceinline__ static void prefetch(const Problem<L>& p, int row, int column) {
    const int x = (L::kSwap ? row : column) + threadIdx.x % 32 * 64;
    if (p.d[kBias].data && threadIdx.x % 32 < kPairs && x < p.n)
      ptx::prefetch_line(p.d[kBias].data + x);
    __syncwarp();
  }

  __device__ __forceinline__ void load(const Problem<L>& p, int row, int column) {
    const int lane = threadIdx.x % 32;
    const uint16_t* const bias = p.d[kBias].data;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const int x =
          i / 2 * 64 + (L::kSwap ? row + i % 2 * 8 + lane / 4 : column + 2 * lane + i % 2);
      bits_[i / 2][i % 2] = bias && x < p.n ? bias[x] : 0;
    }
  }

  __device__ __forceinline__ void add_to(typename L::Accumulators& accumulators) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int group = 0; group < L::kColumnGroups; ++group) {
      uint32_t pair = 0;
      if constexpr (!L::kSwap)
        pair = __shfl_sync(~0u, bits_[group / 8][0] | bits_[group / 8][1] << 16,
                           group % 8 * 4 + lane % 4);
#pragma unroll
      for (int block = 0; block < L::kRowBlocks; ++block)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint16_t bits = L::kSwap ? bits_[block % kPairs][i / 2] : pair >> i % 2 * 16;
          float& accumulator = accumulators[block][4 * group + i];
          accumulator = __fadd_rn(accumulator, widen(typename L::Output{}, bits));
        }
    }
  }

 private:
  static constexpr int kPairs = L::kSwap ? L::kRowBlocks : ceil_div(L::kColumns, 64);
  uint32_t bits_[kPairs][2];
};

// The residual passes through the warp's staging buffers, in the output's own chunks.
template <class L>
class Residual {
  using Chunk = Chunks<L>;
  static constexpr int kAhead = smaller(L::kStagingBuffers, Chunk::kCount);

 public:
  __device__ Residual(const Problem<L>& p, int row, int column, uint32_t staging)
      : p_(p), row_(row), column_(column), staging_(staging) {}

  __device__ bool present() const { return L::kLayer == kLinear && matrix().data; }

  // Brings the residual into L2 while the warp multiplies.
  __device__ __forceinline__ void prefetch() const {
#pragma unroll 1
    for (int chunk = 0; chunk < Chunk::kCount; ++chunk)
      for_each_run<L::kChunkLength>(chunk, [](uint32_t, auto* from) { ptx::prefetch_line(from); });
    __syncwarp();
  }

  // Starts to copy the first chunks. The staging buffers must be free.
  __device__ __forceinline__ void start() const {
#pragma unroll 1
    for (int chunk = 0; chunk < kAhead; ++chunk) request(chunk);
  }

  __device__ __forceinline__ void add_to(typename L::Accumulators& accumulators) const {
#pragma unroll 1
    for (int chunk = 0; chunk < Chunk::kCount; ++chunk) {
      ptx::wait_for_copies<kAhead - 1>();
      __syncwarp();
      typename Chunk::Packed pairs;
#pragma unroll
      for (int i = 0; i < Chunk::kSquares; ++i)
        ptx::load_matrices<L::kSwap>(buffer(chunk) + Chunk::square_offset(i), pairs[i]);
      Chunk::for_each_accumulator(accumulators, chunk, [&](float& accumulator, int i, bool own) {
        if (own) accumulator = __fadd_rn(accumulator, Chunk::element(pairs[i / 8], i % 8));
      });
      __syncwarp();
      request(chunk + kAhead);
    }
  }

 private:
  __device__ const auto& matrix() const { return p_.d[L::kLayer == kLinear ? kResidual : 0]; }
  __device__ uint32_t buffer(int chunk) const { return staging_ + chunk % kAhead * L::kChunkBytes; }

  // The lanes share out a chunk's runs of kRun elements. Calls visit(offset in a buffer, address)
  // for those that start inside the matrix.
  template <int kRun, class Visit>
  __device__ __forceinline__ void for_each_run(int chunk, Visit visit) const {
    constexpr unsigned kRuns = L::kChunkLength / kRun;
    const int2 at = Chunk::origin(row_, column_, chunk);
#pragma unroll 1
    for (unsigned index = threadIdx.x % 32; index < L::kChunkLines * kRuns; index += 32) {
      const int line = index / kRuns, x = index % kRuns * kRun;
      if (at.y + line < p_.m && at.x + x < p_.n)
        visit(Chunk::offset_of(line, x), matrix().data + (at.y + line) * matrix().pitch + at.x + x);
    }
  }

  // Starts to copy a chunk. Past the last chunk an empty group is committed, so that the count of
  // pending groups stays the same.
  __device__ __forceinline__ void request(int chunk) const {
    const uint32_t to = buffer(chunk);
    if (chunk < Chunk::kCount && matrix().in_whole_runs(8))
      for_each_run<8>(chunk, [&](uint32_t at, auto* from) { ptx::copy_async<16>(to + at, from); });
    else if (chunk < Chunk::kCount)
      for_each_run<1>(chunk, [&](uint32_t at, auto* from) { ptx::store_shared(to + at, *from); });
    __syncwarp();
    ptx::commit_copies();
  }

  const Problem<L>& p_;
  int row_, column_;
  uint32_t staging_;
};

// Applies row and column scales. Indices beyond the matrix are clamped to avoid a branch.
template <class L>
__device__ __forceinline__ void scale_lines(typename L::Accumulators& accumulators,
                                            const Problem<L>& p, int row, int column) {
  for_each_pair<L>(accumulators, row, column, [&](float* pair, int r, int c) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      pair[i] = scaled_by_lines(p, smaller(L::kSwap ? c + i : r, p.m - 1),
                                smaller(L::kSwap ? r : c + i, p.n - 1), pair[i]);
  });
}

// A slice of the accumulators at a time passes through one copy of each activation's code, which
// would otherwise outgrow the instruction cache. In a gated kernel only the gates are activated.
//
// One branch both puts a slice back and takes the next. ptxas would turn a shorter one into
// predicated moves, and every round would then issue those of all the slices.
template <class L>
__device__ __forceinline__ void activate(typename L::Accumulators& accumulators, int activation) {
  constexpr int kCount = 4 * L::kQuads, kSlice = smaller(kCount, L::kHasSpareRegisters ? 32 : 16);
  const auto accumulator = [&](int i) -> float& { return L::quad(accumulators, i / 4)[i % 4]; };
  if (L::kExpectsRelu && activation == GEMMERY_RELU) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) L::Op::template apply<1>(GEMMERY_RELU, &accumulator(i));
    return;
  }
  float values[kSlice];
#pragma unroll
  for (int i = 0; i < kSlice; ++i) values[i] = moved(accumulator(i));
#pragma unroll 1
  for (int first = 0; first < kCount; first += kSlice) {
    L::Op::template apply<kSlice>(activation, values);
#pragma unroll
    for (int each = 0; each < kCount; each += kSlice) {  // registers take only constant indices
      if (each != first) continue;
#pragma unroll
      for (int i = each; i < each + kSlice; ++i) {
        if (i < kCount) accumulator(i) = moved(values[i - each]);
        if (i + kSlice < kCount) values[i - each] = moved(accumulator(i + kSlice));
      }
    }
  }
}

template <class L>
__device__ __forceinline__ void multiply_gates_by_ups(typename L::Accumulators& accumulators) {
#pragma unroll
  for (int quad = 0; quad < L::kQuads; ++quad)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      L::quad(accumulators, quad)[i] *= L::quad(accumulators, L::kQuads + quad)[i];
}

}  // namespace gemmery::sm90_gemm
