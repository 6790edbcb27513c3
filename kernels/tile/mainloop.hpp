// The pipelines: in what order a block fetches, commits, reads and multiplies a tile's steps.
// A step beyond the last is fetched as the last one again, which keeps the loops free of branches.
#pragma once

#include "tile/operands.hpp"

namespace gemmery::tile {

template <class B>
class Mainloop {
  using Mma = typename B::Mma;
  using Left = SharedOperand<B, false>;
  using Right = Either<(B::kShuffledN > 0), PreshuffledOperand<B>, SharedOperand<B, true>>;
  static constexpr int kStageBytes = Left::kBytes + Right::kBytes;
  static_assert(B::kBuffers * kStageBytes <= B::kSharedBytes,
                "family.py and this layout disagree about shared memory");

  struct Staged {
    typename Left::Staged a;
    typename Right::Staged b;
  };

  struct Slice {
    typename Mma::Fragment a[B::kDown], b[B::kAcross];
  };

 public:
  // The work must have a step. Shared memory must be free, and is in use until the next barrier.
  GEMMERY_DEVICE Mainloop(const Problem<B>& problem, const Work& work, int row, int column,
                          float op_scale, char* shared, typename B::Accumulators& sums)
      : problem_(problem),
        a_(problem, row),
        b_(problem, column),
        sums_(sums),
        shared_(shared),
        op_scale_(op_scale),
        row_(row + B::warp_row()),
        column_(column + B::warp_column()),
        first_(work.first_step),
        end_(work.end_step) {}

  GEMMERY_DEVICE void run() {
    if constexpr (B::kPipeline == kMem)
      run_many_loads();
    else if constexpr (B::kPipeline == kCompv3)
      run_two_deep();
    else
      run_ring();
  }

 private:
  // mem: one buffer, and the loads of kPrefetch steps in flight.
  GEMMERY_DEVICE void run_many_loads() {
    Staged staged[B::kPrefetch];
    GEMMERY_UNROLL
    for (int i = 0; i < B::kPrefetch; ++i) fetch(staged[i], first_ + i);
#pragma unroll 1
    for (int step = first_; step < end_; step += B::kPrefetch) {
      GEMMERY_UNROLL
      for (int i = 0; i < B::kPrefetch; ++i) {
        if (step + i >= end_) break;
        commit(staged[i], 0);
        Mma::keep_order();
        fetch(staged[i], step + i + B::kPrefetch);
        __syncthreads();  // the step is written
        GEMMERY_UNROLL
        for (int index = 0; index < B::kSlices; ++index) {
          const Slice slice = read(0, index);
          if constexpr (B::kInterwave) {
            if (index > 0) __syncthreads();  // the block's waves start each cluster together
            Mma::template set_priority<true>();
          }
          multiply(slice);
          if constexpr (B::kInterwave) Mma::template set_priority<false>();
        }
        promote(step + i);
        __syncthreads();  // the step is read
      }
    }
  }

  // compv3: one buffer. A step is in fragments, the next goes to shared memory, and a third loads.
  GEMMERY_DEVICE void run_two_deep() {
    Staged staged;
    fetch(staged, first_);
    commit(staged, 0);
    fetch(staged, first_ + 1);
#pragma unroll 1
    for (int step = first_; step < end_; ++step) {
      __syncthreads();  // the step is written
      Slice slices[B::kSlices];
      GEMMERY_UNROLL
      for (int index = 0; index < B::kSlices; ++index) slices[index] = read(0, index);
      __syncthreads();  // the step is read
      commit(staged, 0);
      multiply(slices[0]);
      Mma::keep_order();  // or the loads take other registers, and the loop ends by waiting for
                          // them
      fetch(staged, step + 2);
      Mma::keep_order();
      GEMMERY_UNROLL
      for (int index = 1; index < B::kSlices; ++index) multiply(slices[index]);
      promote(step);
    }
  }

  // compv4 and preshufflev2: two buffers, filled through registers. comp_async: more, filled
  // directly. The one barrier comes before a step's last slice, whose product hides the first read
  // of the next buffer.
  GEMMERY_DEVICE void run_ring() {
    constexpr bool kAsync = B::kPipeline == kCompAsync;
    [[maybe_unused]] Staged staged;
    if constexpr (kAsync) {
      GEMMERY_UNROLL
      for (int i = 0; i < (B::kBuffers - 1) * B::kSlices; ++i)
        copy(i / B::kSlices * kStageBytes, first_ + i / B::kSlices, i % B::kSlices);
      wait_for_buffer<B::kBuffers - 2>();
    } else {
      fetch(staged, first_);
      commit(staged, 0);
    }
    __syncthreads();  // the first step is written
    unsigned buffer = 0, vacant = (B::kBuffers - 1) * kStageBytes;
    Slice slice = read(buffer, 0);
#pragma unroll 1
    for (int step = first_; step < end_; ++step) {
      if constexpr (!kAsync) fetch(staged, step + 1);
      Mma::keep_order();  // or the loads sink to their use
      GEMMERY_UNROLL
      for (int index = 0; index < B::kSlices; ++index) {
        if constexpr (kAsync) copy(vacant, step + B::kBuffers - 1, index);
        if (index == B::kSlices - 1) {
          if constexpr (kAsync)
            wait_for_buffer<B::kBuffers - 2>();
          else
            Mma::keep_order(), commit(staged, vacant);
          __syncthreads();  // this step is read, and the next written
          vacant = buffer;
          buffer = buffer + kStageBytes == B::kBuffers * kStageBytes ? 0 : buffer + kStageBytes;
        }
        const Slice next = read(buffer, (index + 1) % B::kSlices);
        multiply(slice);
        slice = next;
      }
      promote(step);
    }
    if constexpr (kAsync) wait_for_buffer<0>();
  }

  GEMMERY_DEVICE void fetch(Staged& staged, int step) const {
    a_.fetch(staged.a, smaller(step, end_ - 1));
    b_.fetch(staged.b, smaller(step, end_ - 1));
  }

  GEMMERY_DEVICE void commit(const Staged& staged, unsigned buffer) {
    a_.commit(staged.a, shared_ + buffer, op_scale_);
    b_.commit(staged.b, shared_ + buffer + Left::kBytes, op_scale_);
  }

#ifndef __HIP__
  GEMMERY_DEVICE void copy(unsigned buffer, int step, int share) const {
    a_.copy(shared_ + buffer, smaller(step, end_ - 1), share);
    b_.copy(shared_ + buffer + Left::kBytes, smaller(step, end_ - 1), share);
    if (share == B::kSlices - 1) commit_copies();
  }

  template <int kPending>
  GEMMERY_DEVICE static void wait_for_buffer() {
    wait_for_copies<kPending>();
  }
#else  // family.py gives AMD no comp_async
  GEMMERY_DEVICE void copy(unsigned, int, int) const;
  template <int kPending>
  GEMMERY_DEVICE static void wait_for_buffer();
#endif

  GEMMERY_DEVICE Slice read(unsigned buffer, int index) const {
    Slice slice;
    GEMMERY_UNROLL
    for (int i = 0; i < B::kDown; ++i) slice.a[i] = a_.read(shared_ + buffer, i, index);
    GEMMERY_UNROLL
    for (int j = 0; j < B::kAcross; ++j)
      slice.b[j] = b_.read(shared_ + buffer + Left::kBytes, j, index);
    return slice;
  }

  GEMMERY_DEVICE void multiply(const Slice& slice) {
    GEMMERY_UNROLL
    for (int i = 0; i < B::kDown; ++i) {
      GEMMERY_UNROLL
      for (int turn = 0; turn < B::kAcross; ++turn) {
        const int j = i % 2 ? B::kAcross - 1 - turn : turn;  // back and forth reuses an operand
        Mma::multiply((B::kPromotesSteps ? step_sums_ : sums_)[i][j], slice.a[i], slice.b[j]);
      }
    }
  }

  // Adds a step's own sums to the tile's, with the scales of its block of K.
  GEMMERY_DEVICE void promote(int step) {
    if constexpr (B::kPromotesSteps) {
      const Problem<B>& p = problem_;
      const int block = step * B::kTileK / kScaleBlock;
      GEMMERY_UNROLL
      for (int tile = 0; tile < B::kDown * B::kAcross; ++tile) {
        const int i = tile / B::kAcross, j = tile % B::kAcross;
        GEMMERY_UNROLL
        for (int sum = 0; sum < Mma::kSums; ++sum) {
          const int row = row_ + i * Mma::kSide + Mma::row(B::lane(), sum);
          float scale = 1;
          if constexpr (B::kScalingA == kByBlock)
            scale *= p.scales_a.at(smaller(row, p.m - 1), block);
          if constexpr (B::kScalingB == kByBlock)
            scale *= p.scales_b.at(block, smaller(column_ + j * Mma::kSide, p.n - 1) / kScaleBlock);
          sums_[i][j][sum] += scale * step_sums_[i][j][sum];
        }
        step_sums_[i][j] = typename Mma::Sums{};
      }
    }
  }

  const Problem<B>& problem_;
  Left a_;
  Right b_;
  typename B::Accumulators& sums_;
  typename B::Accumulators step_sums_ = {};
  char* shared_;
  float op_scale_;
  int row_, column_, first_, end_;
};

}  // namespace gemmery::tile
