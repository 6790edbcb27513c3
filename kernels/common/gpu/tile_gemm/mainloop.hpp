// The pipelines: in what order a block fetches, commits, reads and multiplies a tile's steps.
// A step is one tile_k of K, and a slice is the part of it that one matrix instruction takes.
//
// The loops have no checks on K. Where K may be ragged, a block takes its last step first, before
// the loop, so that the loop loads only whole steps. A step beyond the end is fetched as the last
// whole one again, and never multiplied.
#pragma once

#include "common/gpu/tile_gemm/operands.hpp"

namespace gemmery::tile {

// `Left` loads A. A convolution has its own.
template <class B, class Left = SharedOperand<B, false>>
class Mainloop {
  using Mma = typename B::Mma;
  using Right = Either<(B::kShuffledN > 0), PreshuffledOperand<B>, SharedOperand<B, true>>;
  static constexpr int kStageBytes = Left::kBytes + Right::kBytes;
  static constexpr int kProducts = B::kDown * B::kAcross;
  static_assert(B::kBuffers * kStageBytes <= B::kSharedBytes,
                "family.py and this layout disagree about shared memory");

  // A slice is multiplied in one phase. A tall warp takes two, each with half of its rows, so that
  // it holds only a slice and a half of fragments.
  static constexpr int kHalves = B::kDown >= 4 ? 2 : 1, kPhases = B::kSlices * kHalves;
  static constexpr int kEarlyRows = B::kDown / kHalves;

  struct Staged {
    typename Left::Staged a;
    typename Right::Staged b;
  };

  struct Slice {
    typename Mma::Fragment a[B::kDown], b[B::kAcross];
  };

 public:
  // The work must have a step. Shared memory must be free, and is in use until the next barrier.
  template <class... OfLeft>
  GEMMERY_DEVICE Mainloop(const Problem<B>& problem, const Work& work, int row, int column,
                          float op_scale, char* shared, typename B::Accumulators& accumulators,
                          const OfLeft&... of_left)
      : problem_(problem),
        a_(problem, row, of_left...),
        b_(problem, column),
        accumulators_(accumulators),
        shared_(shared),
        op_scale_(op_scale),
        row_(row + B::warp_row()),
        column_(column + B::warp_column()),
        first_(work.first_step - B::kRaggedK),
        end_(work.end_step - B::kRaggedK) {}

  GEMMERY_DEVICE void run() {
    if constexpr (B::kBlocksPerUnit == 1 && !B::kPromotesSteps) Mma::place(accumulators_);
    if constexpr (B::kPipeline == kMem)
      run_many_loads();
    else if constexpr (B::kPipeline == kCompAsync)
      run_async();
    else
      run_staged();
  }

 private:
  // mem has one buffer, and keeps the loads of kPrefetch steps in flight.
  GEMMERY_DEVICE void run_many_loads() {
    Staged staged[B::kPrefetch];
    fetch<B::kRaggedK>(staged[0], opening_step());
    GEMMERY_UNROLL
    for (int i = 1; i < B::kPrefetch; ++i) fetch(staged[i], whole_step(first_ + i));
    commit<B::kRaggedK>(staged[0], 0);
#pragma unroll 1
    for (int step = first_; step < end_;) {
      GEMMERY_UNROLL
      for (int i = 0; i < B::kPrefetch; ++i, ++step) {
        Mma::keep_order();
        fetch(staged[i], whole_step(step + B::kPrefetch));
        __syncthreads();  // the step is written
        // With a second way out of the loop, clang would wait for every load at its start.
        if (i == 0 || step < end_) {
          multiply_buffer();
          promote(step);
        }
        __syncthreads();  // the step is read
        commit(staged[(i + 1) % B::kPrefetch], 0);
      }
    }
  }

  GEMMERY_DEVICE void multiply_buffer() {
    Slice slice = read(0, 0);
    GEMMERY_UNROLL
    for (int index = 0; index < B::kSlices; ++index) {
      if (B::kInterwave && index > 0) __syncthreads();  // the waves start each slice together
      const Slice next = index + 1 < B::kSlices ? read(0, index + 1) : slice;
      Mma::keep_order();
      if constexpr (B::kInterwave) Mma::template set_priority<true>();
      multiply(slice);
      if constexpr (B::kInterwave) Mma::template set_priority<false>();
      slice = next;
    }
  }

  // compv3 has one buffer, and compv4 and preshufflev2 have two. Each phase reads the fragments of
  // the next. Before a step's last phase, the next step is committed, and the registers that held
  // it at once take the loads of a third, which then have most of a step to arrive.
  GEMMERY_DEVICE void run_staged() {
    // compv4 spreads that over three phases in the middle of a step, which evens out the traffic.
    // The others must first have read the step's last fragments.
    constexpr bool kSpreads = B::kPipeline == kCompv4 && kPhases > 1;
    constexpr int kShares = kSpreads ? smaller(3, kPhases - 1) : 1;
    constexpr int kFirstShare = kSpreads ? larger(kPhases - 6, 0) : kPhases - 2;
    Staged staged;
    fetch<B::kRaggedK>(staged, opening_step());
    commit<B::kRaggedK>(staged, 0);
    // AMD waits for loads by their count, so they start in the same order here as in the loop.
    GEMMERY_UNROLL
    for (int share = 0; share < kShares; ++share) {
      Mma::keep_order();
      fetch(staged, whole_step(first_ + 1), {share, kShares});
    }
    __syncthreads();  // the first step is written
    unsigned buffer = 0;
    Slice slice = read(buffer, 0, kEarlyRows);
#pragma unroll 1
    for (int step = first_; step < end_; ++step) {
      const unsigned vacant = (B::kBuffers - 1) * kStageBytes - buffer;
      if constexpr (kPhases == 1) refill(staged, vacant, step, {});
      GEMMERY_UNROLL
      for (int phase = 0; phase < kPhases; ++phase) {
        const int index = phase / kHalves, share = phase - kFirstShare;
        const bool ends_slice = phase % kHalves == kHalves - 1;
        if (phase == kPhases - 1) {
          __syncthreads();  // this step is read, and the next is written
          buffer = vacant;
        }
        if (!ends_slice) read_rows(slice, buffer, index, kEarlyRows, B::kDown);
        const Slice next = ends_slice ? read(buffer, (index + 1) % B::kSlices, kEarlyRows) : slice;
        int begin = phase % kHalves * kEarlyRows * B::kAcross;
        const int end = ends_slice ? kProducts : kEarlyRows * B::kAcross;
        if (share >= 0 && share < kShares) {
          if constexpr (B::kBuffers == 1) {  // some products hide the wait for those reads
            const int middle = (begin + end) / 2;
            multiply_in_place(slice, begin, middle);
            begin = middle;
          }
          refill(staged, vacant, step, {share, kShares});
        }
        multiply_in_place(slice, begin, end);
        slice = next;
      }
      promote(step);
    }
  }

  GEMMERY_DEVICE void refill(Staged& staged, unsigned buffer, int step, Share share) {
    if constexpr (B::kBuffers == 1) __syncthreads();  // the step is read
    commit(staged, buffer, share);
    Mma::keep_order();  // Otherwise the loads take other registers, and the loop waits for them.
    fetch(staged, whole_step(step + 2), share);
  }

  // The compiler would otherwise move loads down to their use, where nothing hides them.
  GEMMERY_DEVICE void multiply_in_place(const Slice& slice, int begin, int end) {
    Mma::keep_order();
    multiply(slice, begin, end);
    Mma::keep_order();
  }

#ifndef __HIP__
  // comp_async copies straight into a ring of buffers. The one barrier comes before a step's last
  // slice, whose product hides the first read of the next buffer.
  GEMMERY_DEVICE void run_async() {
    GEMMERY_UNROLL
    for (int share = 0; share < B::kSlices; ++share) copy<B::kRaggedK>(0, opening_step(), share);
    GEMMERY_UNROLL
    for (int i = B::kSlices; i < (B::kBuffers - 1) * B::kSlices; ++i)
      copy(i / B::kSlices * kStageBytes, whole_step(first_ + i / B::kSlices), i % B::kSlices);
    ptx::wait_for_copies<B::kBuffers - 2>();
    __syncthreads();  // the first step has arrived
    unsigned buffer = 0, vacant = (B::kBuffers - 1) * kStageBytes;
    Slice slice = read(buffer, 0);
#pragma unroll 1
    for (int step = first_; step < end_; ++step) {
      GEMMERY_UNROLL
      for (int index = 0; index < B::kSlices; ++index) {
        copy(vacant, whole_step(step + B::kBuffers - 1), index);
        if (index == B::kSlices - 1) {
          ptx::wait_for_copies<B::kBuffers - 2>();
          __syncthreads();  // this step is read, and the next has arrived
          vacant = buffer;
          buffer = buffer + kStageBytes == B::kBuffers * kStageBytes ? 0 : buffer + kStageBytes;
        }
        const Slice next = read(buffer, (index + 1) % B::kSlices);
        multiply(slice);
        slice = next;
      }
      promote(step);
    }
    ptx::wait_for_copies<0>();
  }

  template <bool kPartial = false>
  GEMMERY_DEVICE void copy(unsigned buffer, int step, int share) const {
    a_.template copy<kPartial>(shared_ + buffer, step, {share, B::kSlices});
    b_.template copy<kPartial>(shared_ + buffer + Left::kBytes, step, {share, B::kSlices});
    if (share == B::kSlices - 1) ptx::commit_copies();
  }
#else
  GEMMERY_DEVICE void run_async();  // family.py gives AMD no comp_async
#endif

  // The loops count from first_ to end_. With a ragged K, first_ stands for the work's last step.
  GEMMERY_DEVICE int opening_step() const { return B::kRaggedK ? end_ : first_; }
  GEMMERY_DEVICE int whole_step(int step) const { return smaller(step, larger(end_ - 1, 0)); }

  template <bool kPartial = false>
  GEMMERY_DEVICE void fetch(Staged& staged, int step, Share share = {}) const {
    a_.template fetch<kPartial>(staged.a, step, share);
    b_.template fetch<kPartial>(staged.b, step, share);
  }

  template <bool kPartial = false>
  GEMMERY_DEVICE void commit(const Staged& staged, unsigned buffer, Share share = {}) {
    char* const to = shared_ + buffer;
    a_.template commit<kPartial>(staged.a, opening_step(), to, op_scale_, share);
    b_.template commit<kPartial>(staged.b, opening_step(), to + Left::kBytes, op_scale_, share);
  }

  GEMMERY_DEVICE void read_rows(Slice& slice, unsigned buffer, int index, int begin,
                                int end) const {
    GEMMERY_UNROLL
    for (int i = 0; i < B::kDown; ++i)
      if (i >= begin && i < end) slice.a[i] = a_.read(shared_ + buffer, i, index);
  }

  // Reads all of B's fragments, and those of A for the first `rows` warp tiles.
  GEMMERY_DEVICE Slice read(unsigned buffer, int index, int rows = B::kDown) const {
    Slice slice = {};
    read_rows(slice, buffer, index, 0, rows);
    GEMMERY_UNROLL
    for (int j = 0; j < B::kAcross; ++j)
      slice.b[j] = b_.read(shared_ + buffer + Left::kBytes, j, index);
    return slice;
  }

  // Takes a range of the slice's products, of which there is one for each warp tile.
  GEMMERY_DEVICE void multiply(const Slice& slice, int begin = 0, int end = kProducts) {
    GEMMERY_UNROLL
    for (int product = 0; product < kProducts; ++product) {
      if (product < begin || product >= end) continue;
      const int i = product / B::kAcross, turn = product % B::kAcross;
      const int j = i % 2 ? B::kAcross - 1 - turn : turn;  // back and forth reuses an operand
      Mma::multiply((B::kPromotesSteps ? step_accumulators_ : accumulators_)[i][j], slice.a[i],
                    slice.b[j]);
    }
  }

  // Adds a step's own accumulators to the tile's, with the scales of its block of K.
  GEMMERY_DEVICE void promote(int step) {
    if constexpr (B::kPromotesSteps) {
      const Problem<B>& p = problem_;
      const int block = (step == first_ ? opening_step() : step) * B::kTileK / kScaleBlock;
      GEMMERY_UNROLL
      for (int tile = 0; tile < B::kDown * B::kAcross; ++tile) {
        const int i = tile / B::kAcross, j = tile % B::kAcross;
        GEMMERY_UNROLL
        for (int element = 0; element < Mma::kElements; ++element) {
          const int row = row_ + i * Mma::kSide + Mma::row(B::lane(), element);
          float scale = 1;
          if constexpr (B::kScalingA == kByBlock)
            scale *= p.scales_a.at(smaller(row, p.m - 1), block);
          if constexpr (B::kScalingB == kByBlock)
            scale *= p.scales_b.at(block, smaller(column_ + j * Mma::kSide, p.n - 1) / kScaleBlock);
          accumulators_[i][j][element] += scale * step_accumulators_[i][j][element];
        }
        step_accumulators_[i][j] = typename Mma::Accumulator{};
      }
    }
  }

  const Problem<B>& problem_;
  Left a_;
  Right b_;
  typename B::Accumulators& accumulators_;
  typename B::Accumulators step_accumulators_ = {};
  char* shared_;
  float op_scale_;
  int row_, column_, first_, end_;
};

}  // namespace gemmery::tile
