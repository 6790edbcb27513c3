// The online softmax, on scores as wgmma leaves them.
#pragma once

#include "hopper_attention/mask.cuh"

namespace gemmery::hopper_attention {

GEMMERY_DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

template <int kCount>
GEMMERY_DEVICE void cap(float (&scores)[kCount], float scale) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    float score = scores[i] * scale;
    asm("tanh.approx.f32 %0, %0;" : "+f"(score));
    scores[i] = score;
  }
}

inline Scales scales_of(const Attention& call) {
  const float outer = call.softcap ? call.softcap : call.scale;
  const float inner = smaller(larger(call.scale / outer, FLT_MIN), FLT_MAX);
  return {call.softcap ? inner : 0, outer, outer * 1.44269504f};
}

// Which of a thread's two rows hold queries. Decoding fills few of a lone consumer's rows, and the
// others hold whatever was in shared memory. Several consumers have no registers to spare for this.
template <class C>
class LiveRows {
 public:
  __device__ explicit LiveRows(const Schedule& s) : count_(s.packed_heads * s.tokens) {}

  __device__ bool has(int row) const { return C::kConsumers > 1 || first_row() + 8 * row < count_; }
  __device__ bool are_only_first() const { return C::kConsumers == 1 && count_ <= 8; }

 private:
  int count_;
};

// Weights are relative to a row's *reference*, which was its largest score when it last moved. A
// block's weights are first worked out with the old reference, and again only if they come out too
// large. So most blocks neither find their maximum nor rescale the output. Each row decides alone,
// so that its bits depend on no other.
template <class C>
struct Softmax {
  using Scores = float[C::kTileK / 2];
  using Weights = uint32_t[C::kTileK / 4];  // in pairs, which is how wgmma takes A from registers

  // It starts finite, so that a row which has seen no key yet gets weights of zero and not NaN.
  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {0, 0};  // of this thread's columns only, until `finish`

  // If it returns true, what was accumulated before is to be multiplied by `decay`.
  __device__ __forceinline__ bool absorb(Scores& scores, const Parameters& parameters,
                                         bool tries_old, Weights& weights, float (&decay)[2]) {
    const float scale_log2 = parameters.scales.log2;
    const LiveRows<C> live(parameters.schedule);
    float offset[2] = {reference[0] * scale_log2, reference[1] * scale_log2}, added[2];
    bool moves[2] = {true, true};
    const auto weigh = [&] {
      if (live.are_only_first())
        exponentiate<1>(scores, scale_log2, offset, weights, added);
      else
        exponentiate<2>(scores, scale_log2, offset, weights, added);
    };
    if (tries_old) {
      weigh();
#pragma unroll
      for (int row = 0; row < 2; ++row)
        moves[row] =
            live.has(row) & (!(added[row] <= kLargestSum) | (fabsf(offset[row]) > kLargestOffset));
      if (__builtin_expect(!__any_sync(~0u, moves[0] | moves[1]), 1))
        return sum[0] += added[0], sum[1] += added[1], false;
#pragma unroll
      for (int row = 0; row < 2; ++row)
        moves[row] = __ballot_sync(~0u, moves[row]) >> (thread_index() & 28) & 15;
    }
    move(scores, scale_log2, moves, offset, decay);
    weigh();
#pragma unroll
    for (int row = 0; row < 2; ++row) sum[row] = fmaf(sum[row], decay[row], added[row]);
    return true;
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (float& each : sum) {
      each += __shfl_xor_sync(~0u, each, 1);
      each += __shfl_xor_sync(~0u, each, 2);
    }
  }

 private:
  // A thread's weights in one row of a block may add up to this, which fp16 holds easily.
  static constexpr float kLargestSum = 256;
  // One fused multiply-add scales a score and subtracts the reference. That rounds the reference's
  // product, which above this size would show in the weights.
  static constexpr float kLargestOffset = 1024;

  template <int kLiveRows>
  __device__ __forceinline__ static void exponentiate(const Scores& scores, float scale_log2,
                                                      const float (&offset)[2], Weights& weights,
                                                      float (&added)[2]) {
#pragma unroll
    for (int i = 0; i < C::kTileK / 4; ++i) {
      if (i % 2 >= kLiveRows) {
        added[1] = 0, weights[i] = 0;
        continue;
      }
      const float low = power_of_two(fmaf(scores[2 * i], scale_log2, -offset[i % 2]));
      const float high = power_of_two(fmaf(scores[2 * i + 1], scale_log2, -offset[i % 2]));
      added[i % 2] = (i < 2 ? low : added[i % 2] + low) + high;
      weights[i] = pack(typename C::Element{}, low, high);
    }
  }

  __device__ __forceinline__ void move(Scores& scores, float scale_log2, const bool (&moves)[2],
                                       float (&offset)[2], float (&decay)[2]) {
    float found[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < C::kTileK / 2; ++i) found[i % 4] = fmaxf(found[i % 4], scores[i]);
    bool is_huge[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float most = fmaxf(found[2 * row], found[2 * row + 1]);
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 2));
      most = moves[row] ? fmaxf(most, reference[row]) : reference[row];
      decay[row] = power_of_two((reference[row] - most) * scale_log2);
      reference[row] = most;
      // A row with no key yet has only scores of minus infinity, which any finite offset serves.
      offset[row] = most == -FLT_MAX ? 0 : most * scale_log2;
      is_huge[row] = fabsf(offset[row]) > kLargestOffset;
    }
    if (__builtin_expect(__any_sync(~0u, is_huge[0] || is_huge[1]), 0)) {
      float subtracted[2] = {};
#pragma unroll
      for (int row = 0; row < 2; ++row)
        if (is_huge[row]) subtracted[row] = reference[row], offset[row] = 0;
#pragma unroll
      for (int i = 0; i < C::kTileK / 2; ++i) scores[i] -= subtracted[row_of(i)];
    }
  }
};

}  // namespace gemmery::hopper_attention
