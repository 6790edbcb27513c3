// One warp's share of a product of packed weights and a few tokens. The warps take turns by
// records, and each copies its own part of the tokens to shared memory.
#pragma once

#include "common/nvidia/fragments.hpp"
#include "common/nvidia/gemv.cuh"

namespace gemmery::hopper_quantized_gemv {

template <class C>
struct Layout {
  static constexpr int kSlices = C::kRows / 16;  // A slice is the 16 rows of one mma.
  static constexpr int kFragments = C::kBs * kSlices;
  static constexpr int kTokenGroups = C::kTokens / 8;
  // The padding puts the eight lines of an ldmatrix in different banks.
  static constexpr int kTokenBytes = 2 * packed::kRecordDepth + 16;

  // The size of one warp's ring of tokens.
  GEMMERY_HOST_DEVICE static int ring_bytes(int tokens) {
    return C::kStages * tokens * kTokenBytes;
  }
};

// The compiler would work a lane's address out again for every record, unless a shuffle hides its
// origin.
GEMMERY_DEVICE uint32_t kept_in_register(uint32_t value) {
  return __shfl_sync(~0u, value, threadIdx.x % 32);
}

// A warp's records of the weights, which it loads one after another.
template <class C>
class WeightStream {
  using L = Layout<C>;
  using Format = typename C::Weights;

 public:
  using Fragments = nvidia::Fragments<Format, typename C::Element>;

  // A lane's part of one record, for each fragment.
  struct Stage {
    typename Fragments::Chunk chunks[L::kFragments][Format::kChunks];
    typename Fragments::StoredGroup groups[L::kFragments][Format::kGroups];
  };

  GEMMERY_DEVICE WeightStream(const Problem<C>& p, int first_row, int warp)
      : p_(p), first_row_(first_row), warp_(warp) {
    const auto own = Fragments::places_of(thread());
    GEMMERY_UNROLL
    for (int i = 0; i < C::kBs; ++i) {
      const uint8_t* const record = first_record(i) + warp * Format::kRecordBytes;
      next_[i] = {record + own.codes, record + own.scales, record + own.zeros};
    }
  }

  // The factors of the lane's two rows.
  GEMMERY_DEVICE float2 factors(int fragment) const {
    const uint8_t* const line = first_record(fragment / L::kSlices) - packed::kFactorBytes;
    return reinterpret_cast<const float2*>(line)[thread() / 4 + fragment % L::kSlices * 8];
  }

  // Prefetches the warp's first records, with about `bytes` of codes.
  GEMMERY_DEVICE void prefetch(int records, int bytes) const {
    constexpr int kSliceBytes = Format::kChunks * packed::kChunkBytes;
    constexpr int kGroupBytes = Format::kRecordBytes - Format::kScalesOffset;
#pragma unroll 1
    for (int i = 0; i < records && i * L::kFragments * kSliceBytes < bytes; ++i) {
      GEMMERY_UNROLL
      for (int weight = 0; weight < C::kBs; ++weight) {
        const uint8_t* const record =
            first_record(weight) + (warp_ + i * C::kWarps) * Format::kRecordBytes;
        ptx::bulk_prefetch(record + first_slice() * kSliceBytes, L::kSlices * kSliceBytes);
        if (kGroupBytes && first_slice() == 0)
          ptx::bulk_prefetch(record + Format::kScalesOffset, kGroupBytes);
      }
    }
  }

  GEMMERY_DEVICE void load_next(Stage& to) {
    GEMMERY_UNROLL
    for (int i = 0; i < L::kFragments; ++i) {
      const Pointers& from = next_[i / L::kSlices];
      const auto slice = Fragments::places_of(i % L::kSlices * 32), first = Fragments::places_of(0);
      GEMMERY_UNROLL
      for (int chunk = 0; chunk < Format::kChunks; ++chunk)
        ptx::load_streaming(from.codes + slice.codes + chunk * packed::kChunkBytes,
                            to.chunks[i][chunk].words, ptx::eviction_policy(true));
      GEMMERY_UNROLL
      for (int group = 0; group < Format::kGroups; ++group)
        to.groups[i][group] =
            Fragments::load_group(from.scales + (slice.scales - first.scales),
                                  from.zeros + (slice.zeros - first.zeros), group);
    }
    constexpr int kStep = C::kWarps * Format::kRecordBytes;
    GEMMERY_UNROLL
    for (Pointers& next : next_)
      next = {next.codes + kStep, next.scales + kStep, next.zeros + kStep};
  }

 private:
  struct Pointers {
    const uint8_t *codes, *scales, *zeros;
  };

  GEMMERY_DEVICE int first_slice() const { return first_row_ % packed::kTileRows / 16; }

  // The packed layout is that of a warpgroup. Returns this lane's thread index in that layout.
  GEMMERY_DEVICE int thread() const { return first_slice() * 32 + threadIdx.x % 32; }

  GEMMERY_DEVICE const uint8_t* first_record(int weight) const {
    return packed::tile_of(p_.b[weight], first_row_ / packed::kTileRows) + packed::kFactorBytes;
  }

  const Problem<C>& p_;
  const unsigned first_row_;
  const int warp_;
  Pointers next_[C::kBs];
};

// A warp's ring in shared memory. A stage holds every token's part of K for one record.
template <class C>
class TokenRing {
  using L = Layout<C>;

 public:
  GEMMERY_DEVICE TokenRing(const Problem<C>& p, int warp, char* shared) : p_(p) {
    const int lane = threadIdx.x % 32, k = warp * packed::kRecordDepth + lane % 16 * 8;
    const uint32_t ring = __cvta_generic_to_shared(shared) + warp * L::ring_bytes(p.m);
    next_ = p.a[0].data + lane / 16 * p.a[0].pitch + k;
    left_ = p.k - k;
    tokens_ = kept_in_register(p.m - lane / 16);
    write_ = kept_in_register(ring + lane / 16 * L::kTokenBytes + lane % 16 * 16);
    // The columns past the last token repeat it, and their results are dropped.
    GEMMERY_UNROLL
    for (int group = 0; group < L::kTokenGroups; ++group)
      read_[group] = kept_in_register(
          ring + smaller(group * 8 + lane % 8, p.m - 1) * L::kTokenBytes + lane / 8 * 16);
  }

  // Each half of the warp copies every other token. Past the end of K, nothing is read.
  GEMMERY_DEVICE void copy_next(int stage) {
    const int bytes = 2 * larger(smaller(left_, 8), 0);
    const auto* from = next_;
    uint32_t to = write_ + offset_of(stage);
#pragma unroll 1
    for (int token = 0; token < tokens_; token += 2) {
      ptx::copy_async_padded<ptx::kThroughL1>(to, from, bytes);
      from += 2 * p_.a[0].pitch, to += 2 * L::kTokenBytes;
    }
    next_ += C::kWarps * packed::kRecordDepth, left_ -= C::kWarps * packed::kRecordDepth;
  }

  // Gives the right operands of two mma instructions, for the 32 of K from `k`.
  GEMMERY_DEVICE void read(int stage, int k, uint32_t (&to)[L::kTokenGroups][4]) const {
    GEMMERY_UNROLL
    for (int group = 0; group < L::kTokenGroups; ++group)
      ptx::load_matrices<false>(read_[group] + offset_of(stage) + 2 * k, to[group]);
  }

 private:
  GEMMERY_DEVICE int offset_of(int stage) const { return stage * p_.m * L::kTokenBytes; }

  const Problem<C>& p_;
  const typename C::Element::Bits* next_;
  int left_, tokens_;
  uint32_t write_, read_[L::kTokenGroups];
};

template <class C>
class Warp {
  using L = Layout<C>;
  using Weights = WeightStream<C>;
  using Fragments = typename Weights::Fragments;

 public:
  static constexpr float kBytesPerWeight =
      float(C::Weights::kRecordBytes) / (packed::kTileRows * packed::kRecordDepth);

  // The warps take whole records, so those with one fewer wait.
  static int unpacked_in_row(int k) { return round_up(k, packed::kRecordDepth * C::kWarps); }

  GEMMERY_HOST_DEVICE static int shared_bytes(int tokens) {
    return C::kWarps * L::ring_bytes(tokens);
  }

  static Status check(const Problem<C>&) { return GEMMERY_OK; }

  GEMMERY_DEVICE Warp(const Problem<C>& tokens, const Problem<C>& own, int first_row, int warp,
                      char* shared)
      : warp_(warp), weights_(own, first_row, warp), tokens_(tokens, warp, shared) {
    constexpr unsigned kStep = C::kWarps * packed::kRecordDepth;
    records_ = (tokens.k + kStep - 1 - warp * packed::kRecordDepth) / kStep;
  }

  GEMMERY_DEVICE void prefetch(int bytes) const { weights_.prefetch(records_, bytes); }

  GEMMERY_DEVICE void multiply() {
    int records = records_;
    typename Weights::Stage stages[C::kStages];
    GEMMERY_UNROLL
    for (int i = 0; i < C::kStages; ++i) load_next(i < records, i, stages[i]);
    GEMMERY_UNROLL
    for (int i = 0; i < L::kFragments; ++i) factors_[i] = weights_.factors(i);
#pragma unroll 1
    while (records > 0) {
      GEMMERY_UNROLL
      for (int i = 0; i < C::kStages && records > 0; ++i, --records) {
        ptx::wait_for_copies<C::kStages - 1>();
        __syncwarp();
        multiply_record(i, stages[i]);
        __syncwarp();
        load_next(records > C::kStages, i, stages[i]);
      }
    }
  }

  GEMMERY_DEVICE void store(gemv::Partials<C> partials) const {
    const int lane = threadIdx.x % 32;
    GEMMERY_UNROLL
    for (int fragment = 0; fragment < L::kFragments; ++fragment) {
      GEMMERY_UNROLL
      for (int i = 0; i < 4 * L::kTokenGroups; ++i) {
        const int token = i / 4 * 8 + lane % 4 * 2 + i % 2, half = i / 2 % 2;
        const float factor = half ? factors_[fragment].y : factors_[fragment].x;
        const int row = fragment % L::kSlices * 16 + half * 8 + lane / 4;
        if (token < partials.tokens)
          partials.at(warp_, token, fragment / L::kSlices, row) =
              accumulators_[fragment][i / 4][i % 4] * (Fragments::unit(half) * factor);
      }
    }
  }

 private:
  // Past the last record an empty group is committed, so that the count of pending groups holds.
  GEMMERY_DEVICE void load_next(bool exists, int stage, typename Weights::Stage& to) {
    if (exists) weights_.load_next(to), tokens_.copy_next(stage);
    ptx::commit_copies();
  }

  GEMMERY_DEVICE void multiply_record(int stage, const typename Weights::Stage& weights) {
    Fragments fragments[L::kFragments];
    uint32_t tokens[L::kTokenGroups][4];
    GEMMERY_UNROLL
    for (int k = 0; k < packed::kRecordDepth; k += 16) {
      if (k % 32 == 0) tokens_.read(stage, k, tokens);
      GEMMERY_UNROLL
      for (int i = 0; i < L::kFragments; ++i) {
        uint32_t unpacked[4];
        fragments[i].read(weights.chunks[i], weights.groups[i], k, unpacked);
        GEMMERY_UNROLL
        for (int group = 0; group < L::kTokenGroups; ++group)
          ptx::mma<typename C::Element>(accumulators_[i][group], unpacked,
                                        tokens[group] + k % 32 / 8);
      }
    }
  }

  const int warp_;
  int records_;
  Weights weights_;
  TokenRing<C> tokens_;
  float2 factors_[L::kFragments];
  float accumulators_[L::kFragments][L::kTokenGroups][4] = {};
};

}  // namespace gemmery::hopper_quantized_gemv
