// The online softmax, on scores as wgmma leaves them.
//
// A thread has two rows, eight apart, and shares them with the other three lanes of its quad. Of
// each eight columns it has two neighbours, so accumulator i lies in row_of(i) and column_of(i).
#pragma once

#include "hopper_attention/layout.cuh"

namespace gemmery::hopper_attention {

GEMMERY_DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
GEMMERY_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
GEMMERY_DEVICE int first_column() { return threadIdx.x % 4 * 2; }  // to add to column_of

GEMMERY_DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

GEMMERY_DEVICE float minus_infinity() { return __int_as_float(0xff800000); }

// Which columns of a key block a thread's rows may see.
template <class C>
class Mask {
 public:
  // `tokens` are those of the thread's rows, and `first_token` is the consumer's.
  __device__ __forceinline__ Mask(const Parameters& parameters, const Work& work, int first_token,
                                  const int (&tokens)[2]) {
    const Attention& call = parameters.call;
    int clear_keys = call.visible(first_token, work.length);
    if constexpr (kHasGap) {
      const int box = C::kCache == Cache::kPaged ? parameters.schedule.box_keys : C::kTileK;
      gap_start_ = work.whole_keys;
      gap_ = work.whole_keys + box - work.length;
      clear_keys = smaller(clear_keys, gap_start_);
    }
    first_masked_block_ = __shfl_sync(~0u, unsigned(clear_keys) / C::kTileK, 0);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      ends_[row] = call.visible(tokens[row], work.length);
      if constexpr (kHasGap) ends_[row] += ends_[row] > gap_start_ ? gap_ : 0;
    }
  }

  __device__ __forceinline__ void apply(float (&scores)[C::kTileK / 2], int block) const {
    if (block < first_masked_block_) return;
    const int origin = block * C::kTileK + first_column();
#pragma unroll
    for (int i = 0; i < C::kTileK / 2; ++i) {
      bool hidden = column_of(i) >= ends_[row_of(i)] - origin;
      if constexpr (kHasGap) hidden |= unsigned(column_of(i) + (origin - gap_start_)) < gap_;
      if (hidden) scores[i] = minus_infinity();
    }
  }

 private:
  // The producer moves a cache's last box back, which leaves a gap before the last keys.
  static constexpr bool kHasGap = C::kCache != Cache::kNone;

  int first_masked_block_, ends_[2];
  int gap_start_;
  unsigned gap_;
};

struct Softmax {
  // The maximum starts finite, so that a row which has seen no key yet gets weights of zero and not
  // NaN.
  float largest[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {0, 0};  // of this thread's columns only, until `finish`
  float decay[2];         // rescales what was accumulated before the last block

  // Replaces the scores by their weights.
  template <int kCount>
  __device__ __forceinline__ void absorb(float (&scores)[kCount], float scale_log2) {
    // One fused multiply-add scales a score and subtracts the largest. That rounds the largest's
    // product, which above this size would show in the weights.
    constexpr float kLargestOffset = 1024;
    float found[4] = {largest[0], scores[1], largest[1], scores[3]}, offset[2];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (i != 1 && i != 3) found[i % 4] = fmaxf(found[i % 4], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float most = fmaxf(found[2 * row], found[2 * row + 1]);
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 2));
      decay[row] = power_of_two((largest[row] - most) * scale_log2);
      largest[row] = most;
      offset[row] = most * scale_log2;
    }
    if (__any_sync(~0u, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargestOffset)) {
      float subtracted[2] = {};  // Each row decides alone, so that its bits depend on no other.
#pragma unroll
      for (int row = 0; row < 2; ++row)
        if (fabsf(offset[row]) > kLargestOffset) subtracted[row] = largest[row], offset[row] = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= subtracted[row_of(i)];
    }
    float added[2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = power_of_two(fmaf(scores[i], scale_log2, -offset[row_of(i)]));
      added[row_of(i)] = i == 0 || i == 2 ? scores[i] : added[row_of(i)] + scores[i];
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) sum[row] = sum[row] * decay[row] + added[row];
  }

  template <int kCount>
  __device__ __forceinline__ void rescale(float (&output)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) output[i] *= decay[row_of(i)];
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (float& each : sum) {
      each += __shfl_xor_sync(~0u, each, 1);
      each += __shfl_xor_sync(~0u, each, 2);
    }
  }
};

}  // namespace gemmery::hopper_attention
