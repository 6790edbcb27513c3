// A consumer warpgroup: scores = Q K', weights = softmax(scores), output += weights V.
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
      : parameters_(parameters), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run() {
    if (index_ == C::kConsumers - 1) pass_turn();
    for (uint32_t phase = 0;; phase ^= 1) {
      ptx::barrier_wait(shared_.queries_full(), phase);
      // The shuffle tells the compiler that the values are warp-uniform, so the loops use uniform
      // registers.
      const int blocks = __shfl_sync(~0u, shared_.work().blocks, 0);
      if (blocks < 0) break;
      Output output = {};
      Softmax softmax;
      Work work;
      if (blocks == 0)
        work = release_queries();
      else if constexpr (C::kOverlap)
        work = attend_overlapped(output, softmax, blocks);
      else
        work = attend_in_order(output, softmax, blocks);
      if (C::kCache != Cache::kNone && work.has_bad_index)
        softmax.sum[0] = softmax.sum[1] = not_a_number();
      softmax.finish();
      store(work, output, softmax);
    }
    // No block may end with an arrival at a named barrier outstanding.
    if (index_ == 0) await_turn();
  }

 private:
  __device__ __forceinline__ Work attend_overlapped(Output& output, Softmax& softmax, int blocks) {
    const float scale_log2 = parameters_.call.scale_log2();
    const Mask<C> mask = make_mask();
    int block = __shfl_sync(~0u, shared_.work().first_block, 0) + blocks - 1;
    Weights weights;
    {
      Scores scores;
      wait_for(Shared::kKeys, ring_);
      issue_scores(scores, ring_);
      ptx::wgmma_wait<0>();
      release(Shared::kKeys, ring_, scores);
      mask.apply(scores, block);
      softmax.absorb(scores, scale_log2);
      narrow_weights(scores, weights);
    }
#pragma unroll 1
    while (--blocks > 0) {
      const Position previous = ring_;
      ring_.advance();
      Scores scores;
      wait_for(Shared::kKeys, ring_);
      await_turn();
      issue_scores(scores, ring_);
      wait_for(Shared::kValues, previous);
      issue_output(output, weights, previous);
      pass_turn();
      ptx::wgmma_wait<1>();
      release(Shared::kKeys, ring_, scores);
      mask.apply(scores, --block);
      softmax.absorb(scores, scale_log2);
      pin(scores);
      ptx::wgmma_wait<0>();
      release(Shared::kValues, previous, output);
      narrow_weights(scores, weights);
      softmax.rescale(output);
    }
    const Work work = release_queries();
    wait_for(Shared::kValues, ring_);
    issue_output(output, weights, ring_);
    ptx::wgmma_wait<0>();
    release(Shared::kValues, ring_, output);
    ring_.advance();
    return work;
  }

  // The scores and the previous weights are never live together, which allows a larger tile. A turn
  // spans one block's second product and the next block's first.
  __device__ __forceinline__ Work attend_in_order(Output& output, Softmax& softmax, int blocks) {
    const Mask<C> mask = make_mask();
    int block = __shfl_sync(~0u, shared_.work().first_block, 0) + blocks - 1;
    await_turn();
#pragma unroll 1
    do {
      Scores scores;
      Weights weights;
      wait_for(Shared::kKeys, ring_);
      issue_scores(scores, ring_);
      pass_turn();
      ptx::wgmma_wait<0>();
      release(Shared::kKeys, ring_, scores);
      mask.apply(scores, block--);
      softmax.absorb(scores, parameters_.call.scale_log2());
      narrow_weights(scores, weights);
      softmax.rescale(output);
      wait_for(Shared::kValues, ring_);
      if (blocks > 1) await_turn();
      issue_output(output, weights, ring_);
      ptx::wgmma_wait<0>();
      release(Shared::kValues, ring_, output);
      ring_.advance();
    } while (--blocks > 0);
    return release_queries();
  }

  // A descriptor holds, in units of 16 bytes, the address, the distance between slabs where the
  // product crosses them, and that between groups of eight lines; and the 128-byte swizzle.
  __device__ __forceinline__ static uint64_t descriptor(uint32_t address, int offset,
                                                        int slab_bytes = 16) {
    constexpr uint64_t kUpperHalf = uint64_t(8 * kLineBytes / 16) << 32 | uint64_t(1) << 62;
    return kUpperHalf | ((address & 0x3ffff) / 16 + (offset / 16 + (slab_bytes / 16 << 16)));
  }

  __device__ __forceinline__ void issue_scores(Scores& scores, Position at) const {
    const uint32_t queries = shared_.queries(index_), keys = shared_.stage(Shared::kKeys, at.stage);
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
    const uint32_t values = shared_.stage(Shared::kValues, at.stage);
    pin(output), pin(weights);
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < C::kTileK; key += 16)
      C::multiply_values(output, weights + key / 4,
                         descriptor(values, key * kLineBytes, Shared::kKeySlabBytes));
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ static void narrow_weights(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < C::kTileK / 4; ++i)
      weights[i] = pack(typename C::Element{}, scores[2 * i], scores[2 * i + 1]);
  }

  template <class Register, int kCount>
  __device__ __forceinline__ static void pin(Register (&registers)[kCount]) {
#pragma unroll
    for (Register& each : registers) ptx::pin(each);
  }

  __device__ __forceinline__ void wait_for(typename Shared::Ring ring, Position at) const {
    ptx::barrier_wait(shared_.full(ring, at.stage), at.phase);
  }

  // Call this after waiting for the wgmma that read this stage into these accumulators.
  template <int kCount>
  __device__ __forceinline__ void release(typename Shared::Ring ring, Position at,
                                          float (&accumulators)[kCount]) const {
    if (ptx::elect_one()) ptx::barrier_arrive(shared_.empty(ring, at.stage));
    pin(accumulators);
  }

  // The work is read this late so that it takes no registers in the main loop.
  __device__ __forceinline__ Work release_queries() const {
    const Work work = shared_.work();
    ptx::barrier_arrive(shared_.queries_empty());
    return work;
  }

  // Each named barrier joins a consumer with the one before it.
  __device__ __forceinline__ void await_turn() const {
    if constexpr (C::kPingPong) ptx::named_barrier_sync<256>(1 + index_);
  }

  __device__ __forceinline__ void pass_turn() const {
    if constexpr (C::kPingPong)
      ptx::named_barrier_arrive<256>(index_ == C::kConsumers - 1 ? 1 : 2 + index_);
  }

  __device__ __forceinline__ Row row(const Work& work, int half) const {
    const Schedule& schedule = parameters_.schedule;
    const int at = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    const int step = schedule.by_packed_heads.divide(at);
    const int token = work.token + index_ * schedule.tokens + step;
    return {work.sequence, token, work.head + at - step * schedule.packed_heads,
            step < schedule.tokens && token < parameters_.call.q_len};
  }

  __device__ __forceinline__ Mask<C> make_mask() const {
    const Work& work = shared_.work();
    const int tokens[] = {row(work, 0).token, row(work, 1).token};
    return Mask<C>(parameters_, work, work.token + index_ * parameters_.schedule.tokens, tokens);
  }

  __device__ __forceinline__ void store(const Work& work, const Output& output,
                                        const Softmax& softmax) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (parameters_.schedule.splits > 1)
        store_partial_row<C>(parameters_, row(work, half), work.split, half, output, softmax);
      else
        store_row<C>(parameters_.call, row(work, half), half, output, softmax);
    }
  }

  const Parameters& parameters_;
  Shared shared_;
  int index_;
  Position ring_;
};

}  // namespace gemmery::hopper_attention
