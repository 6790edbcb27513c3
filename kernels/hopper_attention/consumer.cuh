// A consumer warpgroup: scores = Q K', weights = softmax(scores), output += weights V.
//
// One loop runs over all the key blocks of all the block's works. A step issues one block's scores
// and the previous block's output, even where that ends another work. So the tensor cores do not
// drain between tiles, which is what short sequences need.
//
// The exponentials take about half as long as the products, on other units, so both kinds of
// overlap aim to hide them. With kOverlap, a consumer starts on one block's weights while the
// tensor cores multiply the previous block's by its values. With kPingPong, the consumers take
// turns to issue their products, so that one's softmax falls within another's products.
#pragma once

#include "hopper_attention/output.cuh"

namespace gemmery::hopper_attention {

template <class C>
class Consumer {
  using Shared = SharedMemory<C>;
  using Position = RingPosition<C::kStages>;
  using Scores = typename Softmax<C>::Scores;
  using Weights = typename Softmax<C>::Weights;
  using Output = float[C::kHeadDim / 2];
  // A lone consumer has no other's products to hide its softmax behind. With a second set of
  // weights, it can finish one block's while the tensor cores still read the previous block's.
  static constexpr bool kHasSpareWeights =
      C::kOverlap && C::kConsumers == 1 && C::kHeadDim / 2 + C::kTileK <= 192;

 public:
  __device__ Consumer(const Parameters& parameters, Shared shared, int index)
      : parameters_(parameters), shared_(shared), index_(index), mask_(parameters, index) {}

  __device__ __forceinline__ void run() {
    if (!start_work()) return;
    if (index_ == C::kConsumers - 1) pass_turn();
    Output output = {};
    Weights weights;
    {
      Scores scores;
      float decay[2];
      wait_for(kKeys, ring_);
      issue_scores(scores);
      take_scores<0, false>(scores, true);
      softmax_.absorb(scores, parameters_, false, weights, decay);
    }
#pragma unroll 1
    for (;;) {
      // A step's few dozen tests and branches cost several percent, so most steps go without.
      int plain = parameters_.scales.inner == 0 ? smaller(mask_.clear_blocks(), blocks_ - 2) : 0;
      if (plain > 0) {
        mask_.advance(plain), blocks_ -= plain;
#pragma unroll 1
        do step<true>(output, weights, false);
        while (--plain);
      }
      const bool starts = --blocks_ == 0;
      if (starts) {
        ++number_;
        if (!start_work()) break;
      }
      step<false>(output, weights, starts);
    }
    // No block may end with an arrival at a named barrier outstanding.
    if (index_ == 0) await_turn();
    wait_for(kValues, ring_);
    issue_output(output, weights, ring_);
    Epilogue<C> epilogue(parameters_, index_);
    epilogue.take_sums(shared_.work(number_ - 1), softmax_);
    await_output(output, ring_);
    epilogue.store(shared_.work(number_ - 1), output);
  }

 private:
  // Returns false if no work is left.
  __device__ __forceinline__ bool start_work() {
    ptx::barrier_wait(shared_.queries_full(number_, index_), Shared::queries_phase(number_));
    blocks_ = uniform(shared_.work(number_).blocks);
    return blocks_;
  }

  // A plain block is neither a work's first nor its last, and has no mask and no softcap.
  template <bool kIsPlain>
  __device__ __forceinline__ void step(Output& output, Weights& weights, bool starts) {
    const Position previous = ring_;
    ring_.advance();
    Scores scores;
    wait_for(kValues, previous);
    wait_for(kKeys, ring_);
    await_turn();
    if constexpr (C::kOverlap) issue_scores(scores);
    issue_output(output, weights, previous);
    if constexpr (!C::kOverlap) await_output(output, previous), issue_scores(scores);
    pass_turn();
    Epilogue<C> epilogue(parameters_, index_);
    if (starts) epilogue.take_sums(shared_.work(number_ - 1), softmax_), softmax_ = {};
    take_scores<C::kOverlap, kIsPlain>(scores, starts);
    if constexpr (C::kOverlap && !kHasSpareWeights) await_output(output, previous);
    // Trying the old reference keeps the scores and the weights in registers together.
    Weights spare;
    float decay[2];
    const bool decays = softmax_.absorb(scores, parameters_, C::kOverlap && !starts,
                                        kHasSpareWeights ? spare : weights, decay);
    if constexpr (kHasSpareWeights) {
      await_output(output, previous);
      pin(weights);
      // ptxas would merge a plain copy's registers, and then serialise the products.
      const uint32_t zero = parameters_.schedule.tokens >> 31;
#pragma unroll
      for (int i = 0; i < C::kTileK / 4; ++i) weights[i] = spare[i] | zero;
    }
    if (starts) {
      epilogue.store(shared_.work(number_ - 1), output);
    } else if (decays) {
#pragma unroll
      for (int i = 0; i < C::kHeadDim / 2; ++i) output[i] *= decay[row_of(i)];
    }
    accumulates_ = !starts;
  }

  // Waits for the scores, after which kPending products were issued, and caps and masks them.
  template <int kPending, bool kIsPlain>
  __device__ __forceinline__ void take_scores(Scores& scores, bool starts) {
    const Work& work = shared_.work(number_);
    if constexpr (!kIsPlain) starts ? mask_.start(work) : mask_.advance(1);
    const bool is_masked = !kIsPlain && mask_.hides_any();
    typename Mask<C>::Bits visible;
    if (is_masked) visible = mask_.visible(work);
    ptx::wgmma_wait<kPending>();
    if (ptx::elect_one()) ptx::barrier_arrive(shared_.empty(kKeys, ring_.stage));
    if (!kIsPlain && blocks_ == 1 && ptx::elect_one())
      ptx::barrier_arrive(shared_.queries_empty(number_, index_));
    pin(scores);
    if (!kIsPlain && parameters_.scales.inner != 0) cap(scores, parameters_.scales.inner);
    if (is_masked) mask_.apply(visible, scores);
  }

  // A descriptor holds, in units of 16 bytes, the address, the distance between slabs where the
  // product crosses them, and that between groups of eight lines; and the 128-byte swizzle.
  __device__ __forceinline__ static uint64_t descriptor(uint32_t address, int offset,
                                                        int slab_bytes = 16) {
    constexpr uint64_t kUpperHalf = uint64_t(8 * kLineBytes / 16) << 32 | uint64_t(1) << 62;
    return kUpperHalf | ((address & 0x3ffff) / 16 + (offset / 16 + (slab_bytes / 16 << 16)));
  }

  __device__ __forceinline__ void issue_scores(Scores& scores) const {
    const uint32_t queries = opaque(shared_.queries(number_, index_));
    const uint32_t keys = shared_.stage(kKeys, ring_.stage);
    ptx::wgmma_fence();
#pragma unroll
    for (int column = 0; column < C::kHeadDim; column += 16) {
      const int slab = column / kSlabColumns, along = column % kSlabColumns * 2;
      C::multiply_scores(scores, descriptor(queries, slab * Shared::kQuerySlabBytes + along),
                         descriptor(keys, slab * Shared::kKeySlabBytes + along), column > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void issue_output(Output& output, Weights& weights,
                                               Position at) const {
    const uint32_t values = shared_.stage(kValues, at.stage);
    pin(output), pin(weights);
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < C::kTileK; key += 16) {
      C::multiply_values(output, weights + key / 4,
                         descriptor(values, key * kLineBytes, Shared::kKeySlabBytes),
                         key > 0 || accumulates_);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void await_output(Output& output, Position at) const {
    ptx::wgmma_wait<0>();
    if (ptx::elect_one()) ptx::barrier_arrive(shared_.empty(kValues, at.stage));
    pin(output);
  }

  template <class Register, int kCount>
  __device__ __forceinline__ static void pin(Register (&registers)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) ptx::pin(registers[i]);
  }

  __device__ __forceinline__ void wait_for(Ring ring, Position at) const {
    ptx::barrier_wait(shared_.full(ring, at.stage), at.phase);
  }

  // Each named barrier joins a consumer with the one before it.
  __device__ __forceinline__ void await_turn() const {
    if constexpr (C::kPingPong) ptx::named_barrier_sync<256>(1 + index_);
  }

  __device__ __forceinline__ void pass_turn() const {
    if constexpr (C::kPingPong)
      ptx::named_barrier_arrive<256>(index_ == C::kConsumers - 1 ? 1 : 2 + index_);
  }

  const Parameters& parameters_;
  Shared shared_;
  int index_;
  unsigned number_ = 0;  // of the work whose scores are next, or were last
  int blocks_;           // that it has left, the present one included
  Position ring_;
  Mask<C> mask_;
  Softmax<C> softmax_;
  bool accumulates_ = false;  // whether the output holds any of the last block's work
};

}  // namespace gemmery::hopper_attention
