// Moves a warp's accumulators to the output, or to split-K's partial sums. `default` stores them
// straight from the registers. `cshuffle` passes them through shared memory, so that neighbouring
// lanes write neighbouring elements.
#pragma once

#include "common/epilogue.hpp"
#include "common/gpu/tile_gemm/block.hpp"

namespace gemmery::tile {

constexpr int kOutputRun = 4;

// Only a kernel that pads N takes an output that is not in whole, aligned runs.
template <int kCount, class B>
GEMMERY_DEVICE void finish_run(const Arguments<B>& arguments, const Problem<B>& p, float factor,
                               int row, int column, const float* values) {
  if constexpr (B::kPadN) {
    if (!arguments.outputs_in_runs) {
      float rest[kCount];
      GEMMERY_UNROLL
      for (int i = 0; i < kCount; ++i) rest[i] = values[i];
#pragma unroll 1
      for (const int end = smaller(column + kCount, p.n); column < end; ++column) {
        finish<1>(p, arguments.job.scalars, factor, row, column, rest);
        GEMMERY_UNROLL
        for (int i = 1; i < kCount; ++i) rest[i - 1] = rest[i];
      }
      return;
    }
  }
  finish<kCount>(p, arguments.job.scalars, factor, row, column, values);
}

template <class B>
class Epilogue {
  using Mma = typename B::Mma;
  using Row = typename Mma::Accumulator[B::kAcross];

 public:
  // After a streamed input's time-out, the results are NaN.
  GEMMERY_DEVICE Epilogue(const Arguments<B>& arguments, const Problem<B>& problem,
                          const Work& work, bool timed_out)
      : arguments_(arguments),
        problem_(problem),
        work_(work),
        factor_(timed_out ? not_a_number() : common_factor(problem, arguments.job.scalars)) {}

  // (row, column) is the tile's. With cshuffle, the block must be done with its shared memory.
  GEMMERY_DEVICE void run(typename B::Accumulators& accumulators, int row, int column,
                          char* shared) const {
    row += B::warp_row(), column += B::warp_column();
    // Registers take only constant indices, so the rows move up instead. Unrolling this loop too
    // would take most of the compile time.
#pragma unroll 1
    for (int done = 0; done < B::kDown; ++done, row += Mma::kSide) {
      if constexpr (B::kShuffleColumns > 0)
        shuffle(accumulators[0], row, column, shared);
      else
        store_directly(accumulators[0], row, column);
      GEMMERY_UNROLL
      for (int i = B::kAcross; i < B::kDown * B::kAcross; ++i)
        accumulators[i / B::kAcross - 1][i % B::kAcross] =
            accumulators[i / B::kAcross][i % B::kAcross];
    }
  }

 private:
  // Calls visit(run, row, column) for this lane's runs in some of a row of warp tiles.
  template <int kTiles, class Visit>
  GEMMERY_DEVICE static void for_each_run(const Row& accumulators, int first, Visit visit) {
    GEMMERY_UNROLL
    for (int index = 0; index < kTiles * Mma::kElements; index += Mma::kRun) {
      const int tile = index / Mma::kElements, element = index % Mma::kElements;
      Run<Fp32, Mma::kRun> run;
      GEMMERY_UNROLL
      for (int i = 0; i < Mma::kRun; ++i) run.words[i] = accumulators[first + tile][element + i];
      visit(run, Mma::row(B::lane(), element), tile * Mma::kSide + Mma::column(B::lane(), element));
    }
  }

  GEMMERY_DEVICE void store_directly(const Row& accumulators, int row, int column) const {
    for_each_run<B::kAcross>(
        accumulators, 0, [&](const auto& run, int r, int c) { emit(run, row + r, column + c); });
  }

  GEMMERY_DEVICE void shuffle(const Row& accumulators, int row, int column, char* shared) const {
    constexpr int kColumns = B::kShuffleColumns, kTiles = kColumns / Mma::kSide;
    static_assert(B::kWarps * Mma::kSide * kColumns * 4 <= B::kSharedBytes);
    using Layout = Shuffled<kColumns, Mma::kRun>;
    char* const own = shared + B::warp() * Mma::kSide * kColumns * 4;
    GEMMERY_UNROLL
    for (int first = 0; first < B::kAcross; first += kTiles) {
      for_each_run<kTiles>(accumulators, first, [&](const auto& run, int r, int c) {
        *reinterpret_cast<Run<Fp32, Mma::kRun>*>(own + Layout::offset(r, c)) = run;
      });
      Mma::sync_lanes();
      const int left = column + first * Mma::kSide;
      if (is_plain(row + Mma::kSide, left + kColumns)) {
        // With no branches between them, the latencies of these runs overlap.
        Scalars scalars = arguments_.job.scalars;
        scalars.beta = 0;
        read_back<B::kHasOp ? 2 : 8>(own, [&](const auto& run, int r, int c) {
          finish<kOutputRun>(problem_, scalars, factor_, row + r, left + c, run.words);
        });
      } else {
        read_back<1>(own, [&](const auto& run, int r, int c) { emit(run, row + r, left + c); });
      }
      Mma::sync_lanes();
    }
  }

  // Calls visit(run, row, column) for this lane's runs of what its warp has shuffled.
  template <int kUnrolled, class Visit>
  GEMMERY_DEVICE static void read_back(const char* own, Visit visit) {
    constexpr int kColumns = B::kShuffleColumns;
#pragma unroll kUnrolled
    for (unsigned done = 0; done < Mma::kSide * kColumns; done += gpu::kLanes * kOutputRun) {
      const unsigned index = done + B::lane() * kOutputRun, r = index / kColumns,
                     c = index % kColumns;
      const auto run = *reinterpret_cast<const Run<Fp32, kOutputRun>*>(
          own + Shuffled<kColumns, Mma::kRun>::offset(r, c));
      visit(run, r, c);
    }
  }

  // Whether everything before that row and column is only to be stored, in whole runs.
  GEMMERY_DEVICE bool is_plain(int end_row, int end_column) const {
    return !arguments_.partials && arguments_.job.scalars.beta == 0 &&
           (!B::kRaggedM || end_row <= problem_.m) &&
           (!B::kPadN || (arguments_.outputs_in_runs && end_column <= problem_.n));
  }

  template <int kCount>
  GEMMERY_DEVICE void emit(const Run<Fp32, kCount>& run, int row, int column) const {
    if ((B::kRaggedM && row >= problem_.m) || (B::kPadN && column >= problem_.n)) return;
    if (B::kBatching != kGrouped && arguments_.partials)
      *reinterpret_cast<Run<Fp32, kCount>*>(
          arguments_.partials + arguments_.partial_index(work_.split, work_.member, row) + column) =
          run;
    else
      finish_run<kCount>(arguments_, problem_, factor_, row, column, run.words);
  }

  const Arguments<B>& arguments_;
  const Problem<B>& problem_;
  const Work& work_;
  float factor_;
};

constexpr int kReduceThreads = 256;

// Split-K's second stage: adds the partial sums in a fixed order, and rounds once.
template <class B>
__global__ void __launch_bounds__(kReduceThreads) reduce_partials(const Arguments<B> arguments) {
  const unsigned runs = ceil_div(arguments.job.whole.n, kOutputRun), rows = arguments.job.whole.m;
  const unsigned index = blockIdx.x * kReduceThreads + threadIdx.x;
  const int member = index / runs / rows, row = index / runs % rows,
            column = index % runs * kOutputRun;
  if (member >= arguments.job.members) return;
  float sums[kOutputRun] = {};
#pragma unroll 4
  for (int split = 0; split < arguments.schedule.splits; ++split) {
    const auto share = *reinterpret_cast<const Run<Fp32, kOutputRun>*>(
        arguments.partials + arguments.partial_index(split, member, row) + column);
    GEMMERY_UNROLL
    for (int i = 0; i < kOutputRun; ++i) sums[i] += share[i];
  }
  const Problem<B> p = arguments.job.member(member);
  finish_run<kOutputRun>(arguments, p, common_factor(p, arguments.job.scalars), row, column, sums);
}

}  // namespace gemmery::tile
