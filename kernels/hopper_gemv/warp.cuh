// One warp's share of a product of 16-bit weights and a few tokens.
//
// The weights are mma's right operand, which has only 8 rows, so that a small weight still gives
// every SM a block. A sum does not depend on the order of K. So each lane loads 16 contiguous bytes
// of a weight's row and of a token, and uses them as its fragments without any shared memory.
#pragma once

#include "common/nvidia/gemv.cuh"

namespace gemmery::hopper_gemv {

template <class C>
class Warp {
  using Bits = typename C::Element::Bits;
  static constexpr int kSlices = C::kRows / 8, kFragments = C::kBs * kSlices;
  static constexpr int kTokenGroups = C::kTokens / 8;
  static constexpr int kLoadDepth = 32, kLoads = C::kDepth / kLoadDepth;  // of a row, in a step
  static constexpr int kStride = C::kWarps * C::kDepth;

 public:
  static constexpr float kBytesPerWeight = sizeof(Bits);

  static int unpacked_in_row(int) { return 0; }

  GEMMERY_HOST_DEVICE static int shared_bytes(int) { return 0; }

  static Status check(const Problem<C>& p) {
    for (const auto& weight : p.b)
      if (p.k && !weight.in_whole_runs(8))
        return fail(GEMMERY_UNSUPPORTED,
                    "alignment: this kernel needs the weight's rows in aligned runs of 16 bytes");
    return GEMMERY_OK;
  }

  // A lane past the last row or token repeats that one, and its results are dropped.
  GEMMERY_DEVICE Warp(const Problem<C>& tokens, const Problem<C>& own, int first_row, int warp,
                      char*)
      : own_(own), first_row_(first_row), warp_(warp), k_(tokens.k) {
    const int line = threadIdx.x % 32 / 4;
    GEMMERY_UNROLL
    for (int i = 0; i < kFragments; ++i) {
      const auto& weight = own.b[i / kSlices];
      rows_[i] =
          weight.data + smaller(first_row + i % kSlices * 8 + line, own.n - 1) * weight.pitch;
    }
    GEMMERY_UNROLL
    for (int i = 0; i < kTokenGroups; ++i)
      tokens_[i] = tokens.a[0].data + smaller(i * 8 + line, tokens.m - 1) * tokens.a[0].pitch;
  }

  // Prefetches the start of some of the block's rows. `bytes` is this warp's share.
  GEMMERY_DEVICE void prefetch(int bytes) const {
    const int row_bytes = smaller<int64_t>(bytes * C::kWarps / (8 * kFragments), k_ * sizeof(Bits));
    if (row_bytes < 16) return;
#pragma unroll 1
    for (int row = warp_; row < smaller(C::kRows, own_.n - first_row_); row += C::kWarps) {
      GEMMERY_UNROLL
      for (const auto& weight : own_.b)
        ptx::bulk_prefetch(weight.data + (first_row_ + row) * weight.pitch, row_bytes & ~15);
    }
  }

  // A step is loaded at the end of the round before its own. Otherwise ptxas would save registers
  // by waiting for some loads before it issues the others.
  GEMMERY_DEVICE void multiply() {
    unsigned first = warp_ * C::kDepth;
    Step<kLoads> whole;
    if (first + C::kDepth <= k_) load(first, whole);
#pragma unroll 1
    while (first + C::kDepth <= k_) {
      accumulate(whole);
      if ((first += kStride) + C::kDepth <= k_) load(first, whole);
    }
#pragma unroll 1
    for (; first < k_; first += kLoadDepth) {
      Step<1> part = {};
      if (first + threadIdx.x % 4 * 8 < k_) load(first, part);
      __syncwarp();
      accumulate(part);
    }
  }

  GEMMERY_DEVICE void store(gemv::Partials<C> partials) const {
    const int lane = threadIdx.x % 32;
    GEMMERY_UNROLL
    for (int group = 0; group < kTokenGroups; ++group) {
      if (group * 8 + lane / 4 >= partials.tokens) break;
      GEMMERY_UNROLL
      for (int i = 0; i < kFragments; ++i) {
        const float* const pair = accumulators_[i][group / 2] + group % 2 * 2;
        reinterpret_cast<float2&>(partials.at(warp_, group * 8 + lane / 4, i / kSlices,
                                              i % kSlices * 8 + lane % 4 * 2)) = {pair[0], pair[1]};
      }
    }
  }

 private:
  template <int kCount>
  struct Step {
    uint32_t weights[kFragments][kCount][4];
    uint4 tokens[kCount][kTokenGroups];
  };

  template <int kCount>
  GEMMERY_DEVICE void load(unsigned first, Step<kCount>& to) const {
    const unsigned k = first + threadIdx.x % 4 * 8;
    GEMMERY_UNROLL
    for (int i = 0; i < kFragments * kCount; ++i)
      ptx::load_streaming_line(rows_[i / kCount] + k + i % kCount * kLoadDepth,
                               to.weights[i / kCount][i % kCount], ptx::eviction_policy(true));
    GEMMERY_UNROLL
    for (int i = 0; i < kTokenGroups * kCount; ++i)
      to.tokens[i % kCount][i / kCount] =
          *reinterpret_cast<const uint4*>(tokens_[i / kCount] + k + i % kCount * kLoadDepth);
  }

  template <int kCount>
  GEMMERY_DEVICE void accumulate(const Step<kCount>& step) {
    GEMMERY_UNROLL
    for (int load = 0; load < kCount; ++load) {
      GEMMERY_UNROLL
      for (int group = 0; group < kTokenGroups; group += 2) {
        // With one group of tokens, the results of the lower half are dropped.
        const uint4 upper = step.tokens[load][group];
        const uint4 lower = step.tokens[load][group + (kTokenGroups > 1)];
        const uint32_t halves[2][4] = {{upper.x, lower.x, upper.y, lower.y},
                                       {upper.z, lower.z, upper.w, lower.w}};
        GEMMERY_UNROLL
        for (int i = 0; i < 2 * kFragments; ++i)
          ptx::mma<typename C::Element>(accumulators_[i % kFragments][group / 2],
                                        halves[i / kFragments],
                                        step.weights[i % kFragments][load] + i / kFragments * 2);
      }
    }
  }

  const Problem<C>& own_;
  const int first_row_, warp_;
  const unsigned k_;
  const Bits *rows_[kFragments], *tokens_[kTokenGroups];
  float accumulators_[kFragments][ceil_div(kTokenGroups, 2)][4] = {};
};

}  // namespace gemmery::hopper_gemv
