// A consumer warpgroup: scores = Q K', weights = softmax(scores), output += weights V.
//
// One loop runs over all the key blocks of all the block's works. A step issues one block's scores
// and the previous block's output, even where that ends another work. So the tensor cores do not
// drain between tiles, which is what short sequences need.
//
// The exponentials take about half as long as the products, on other units, so both kinds of
// overlap aim to hide them. With kOverlap, a consumer works out one block's weights while the
// tensor cores multiply the previous block's by its values. With kPingPong, the consumers take
// turns to issue their products, so that one's softmax falls within another's products.
#pragma once

#include "hopper_attention/output.cuh"

namespace gemmery::hopper_attention {

template <class C>
class Consumer {
  using Shared = SharedMemory<C>;
  using Position = RingPosition<C::kStages>;
  using Scores = float[C::kTileK / 2];
  using Weights = uint32_t[C::kTileK / 4];  // in pairs, which is how wgmma takes A from registers
  using Output = float[C::kHeadDim / 2];

 public:
  __device__ Consumer(const Parameters& parameters, Shared shared, int index)
      : parameters_(parameters), shared_(shared), index_(index), mask_(parameters, index) {}

  __device__ __forceinline__ void run() {
    if (!start_work()) return;
    if (index_ == C::kConsumers - 1) pass_turn();
    Epilogue<C> epilogue(parameters_, index_);
    Output output = {};
    Weights weights;
    float decay[2];
    {
      Scores scores;
      wait_for(kKeys, ring_);
      issue_scores(scores);
      weigh<0>(scores, true, decay);
      narrow(scores, weights);
    }
    bool accumulates = false;
#pragma unroll 1
    for (;;) {
      const bool starts = --blocks_ == 0;
      if (starts) {
        ++number_;
        if (!start_work()) break;
      }
      const Position previous = ring_;
      ring_.advance();
      Scores scores;
      wait_for(kKeys, ring_);
      await_turn();
      if constexpr (C::kOverlap) issue_scores(scores);
      issue_output(output, weights, previous, accumulates);
      if constexpr (!C::kOverlap) {
        // The scores and the previous weights are never live together, which allows a larger tile.
        await_output(output, previous);
        issue_scores(scores);
      }
      pass_turn();
      if (starts) epilogue.take_sums(shared_.work(number_ - 1), softmax_), softmax_ = {};
      const bool decays = weigh<C::kOverlap>(scores, starts, decay);
      if constexpr (C::kOverlap) await_output(output, previous);
      narrow(scores, weights);
      if (starts) {
        epilogue.store(shared_.work(number_ - 1), output);
      } else if (decays) {
#pragma unroll
        for (int i = 0; i < C::kHeadDim / 2; ++i) output[i] *= decay[row_of(i)];
      }
      accumulates = !starts;
    }
    // No block may end with an arrival at a named barrier outstanding.
    if (index_ == 0) await_turn();
    issue_output(output, weights, ring_, accumulates);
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

  // Waits for the scores, after which kPending products were issued, and turns them into weights.
  template <int kPending>
  __device__ __forceinline__ bool weigh(Scores& scores, bool is_first, float (&decay)[2]) {
    const Work& work = shared_.work(number_);
    is_first ? mask_.start(work) : mask_.advance();
    typename Mask<C>::Bits visible;
    if (mask_.hides_any()) visible = mask_.visible(work);
    ptx::wgmma_wait<kPending>();
    if (ptx::elect_one()) {
      ptx::barrier_arrive(shared_.empty(kKeys, ring_.stage));
      if (blocks_ == 1) ptx::barrier_arrive(shared_.queries_empty(number_, index_));
    }
    pin(scores);
    if (parameters_.scales.inner != 0) cap(scores, parameters_.scales.inner);
    if (mask_.hides_any()) mask_.apply(visible, scores);
    const bool decays = softmax_.absorb(scores, parameters_.scales, is_first, decay);
    pin(scores);
    return decays;
  }

  // A descriptor holds, in units of 16 bytes, the address, the distance between slabs where the
  // product crosses them, and that between groups of eight lines; and the 128-byte swizzle.
  __device__ __forceinline__ static uint64_t descriptor(uint32_t address, int offset,
                                                        int slab_bytes = 16) {
    constexpr uint64_t kUpperHalf = uint64_t(8 * kLineBytes / 16) << 32 | uint64_t(1) << 62;
    return kUpperHalf | ((address & 0x3ffff) / 16 + (offset / 16 + (slab_bytes / 16 << 16)));
  }

  __device__ __forceinline__ void issue_scores(Scores& scores) const {
    uint32_t queries = shared_.queries(number_, index_);
    ptx::pin(queries);  // Otherwise all its descriptors are kept in registers.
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

  __device__ __forceinline__ void issue_output(Output& output, Weights& weights, Position at,
                                               bool accumulates) const {
    const uint32_t values = shared_.stage(kValues, at.stage);
    wait_for(kValues, at);
    pin(output), pin(weights);
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < C::kTileK; key += 16)
      C::multiply_values(output, weights + key / 4,
                         descriptor(values, key * kLineBytes, Shared::kKeySlabBytes),
                         key > 0 || accumulates);
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void await_output(Output& output, Position at) const {
    ptx::wgmma_wait<0>();
    if (ptx::elect_one()) ptx::barrier_arrive(shared_.empty(kValues, at.stage));
    pin(output);
  }

  __device__ __forceinline__ static void narrow(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < C::kTileK / 4; ++i)
      weights[i] = pack(typename C::Element{}, scores[2 * i], scores[2 * i + 1]);
    pin(weights);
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
  Softmax softmax_;
};

}  // namespace gemmery::hopper_attention
