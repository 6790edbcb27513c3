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

// Weights are relative to a row's *reference*, which is its largest score when it was last set. It
// stays until a score passes it by the slack. So most blocks neither find their exact maximum nor
// rescale the output. Each row decides alone, so that its bits depend on no other.
struct Softmax {
  static constexpr float kSlack = 5;  // in powers of two
  // One fused multiply-add scales a score and subtracts the reference. That rounds the reference's
  // product, which above this size would show in the weights.
  static constexpr float kLargestOffset = 1024;

  // It starts finite, so that a row which has seen no key yet gets weights of zero and not NaN.
  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {0, 0};  // of this thread's columns only, until `finish`

  static Scales scales_of(const Attention& call) {
    const float outer = call.softcap ? call.softcap : call.scale, log2 = outer * 1.44269504f;
    const auto finite = [](float value) { return smaller(larger(value, FLT_MIN), FLT_MAX); };
    return {call.softcap ? finite(call.scale / call.softcap) : 0, outer, log2,
            finite(kSlack / log2), finite(kLargestOffset / log2)};
  }

  // Replaces the scores by their weights. If it returns true, what was accumulated before is to be
  // multiplied by `decay`.
  template <int kCount>
  __device__ __forceinline__ bool absorb(float (&scores)[kCount], const Scales& scales,
                                         bool is_first, float (&decay)[2]) {
    float offset[2] = {reference[0] * scales.log2, reference[1] * scales.log2};
    const bool moves = is_first || __any_sync(~0u, may_move(scores, scales));
    if (moves) move(scores, scales, offset, decay);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = power_of_two(fmaf(scores[i], scales.log2, -offset[row_of(i)]));
      sum[row_of(i)] += scores[i];
    }
    return moves;
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (float& each : sum) {
      each += __shfl_xor_sync(~0u, each, 1);
      each += __shfl_xor_sync(~0u, each, 2);
    }
  }

 private:
  // Hopper has a maximum of three integers, but not of three floats. Integers compare as floats do
  // against a limit that is not negative. A negative limit or a huge one always gives true.
  template <int kCount>
  __device__ __forceinline__ bool may_move(const float (&scores)[kCount],
                                           const Scales& scales) const {
    bool may = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int limit = __float_as_int(reference[row] + scales.slack);
      int most[2] = {limit, limit};
#pragma unroll
      for (int i = 0; i < kCount / 4; ++i)
        most[i % 2] = __vimax3_s32(most[i % 2], __float_as_int(scores[4 * i + 2 * row]),
                                   __float_as_int(scores[4 * i + 2 * row + 1]));
      may |= larger(most[0], most[1]) > limit;
      may |= unsigned(limit) > unsigned(__float_as_int(scales.most_limit));
    }
    return may;
  }

  template <int kCount>
  __device__ __forceinline__ void move(float (&scores)[kCount], const Scales& scales,
                                       float (&offset)[2], float (&decay)[2]) {
    float found[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) found[i % 4] = fmaxf(found[i % 4], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float most = fmaxf(found[2 * row], found[2 * row + 1]);
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 2));
      most = most > reference[row] + scales.slack ? most : reference[row];
      decay[row] = power_of_two((reference[row] - most) * scales.log2);
      reference[row] = most, offset[row] = most * scales.log2, sum[row] *= decay[row];
    }
    // A row with no key yet has only scores of minus infinity, which any finite offset serves.
    bool is_huge[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (reference[row] == -FLT_MAX) offset[row] = 0;
      is_huge[row] = fabsf(offset[row]) > kLargestOffset;
    }
    if (__any_sync(~0u, is_huge[0] || is_huge[1])) {
      float subtracted[2] = {};
#pragma unroll
      for (int row = 0; row < 2; ++row)
        if (is_huge[row]) subtracted[row] = reference[row], offset[row] = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= subtracted[row_of(i)];
    }
  }
};

}  // namespace gemmery::hopper_attention
