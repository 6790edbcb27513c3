// A block computes a few rows of the weight for all the tokens, and its warps share out K by
// records. Each warp loads its weights straight into registers and copies its own tokens, so there
// is no barrier to set up, no tensor map to fetch, and no wait for another warp until the end.
#pragma once

#include "common/epilogue.hpp"
#include "common/gpu/launch.hpp"
#include "common/nvidia/fragments.hpp"
#include "common/nvidia/ptx.cuh"

namespace gemmery::hopper_quantized_gemv {

template <class C>
struct Arguments {
  Problem<C> problem;
  Scalars scalars;
};

template <class C>
struct Layout {
  static constexpr int kSlices = C::kRows / 16;  // A slice is the 16 rows of one mma.
  static constexpr int kFragments = C::kBs * kSlices;
  static constexpr int kTokenGroups = C::kTokens / 8;
  // The padding puts the eight lines of an ldmatrix in different banks.
  static constexpr int kTokenBytes = 2 * packed::kRecordDepth + 16;

  // Shared memory holds each warp's ring of tokens, and then each warp's partial sums.
  GEMMERY_HOST_DEVICE static int ring_bytes(int tokens) {
    return C::kStages * tokens * kTokenBytes;
  }
  GEMMERY_HOST_DEVICE static int partials_per_warp(int tokens) { return tokens * kFragments * 16; }
  static int shared_bytes(int tokens) {
    return C::kWarps * (ring_bytes(tokens) + partials_per_warp(tokens) * sizeof(float));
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

  GEMMERY_DEVICE WeightStream(const Problem<C>& p, int warp) {
    const auto own = Fragments::places_of(thread());
    GEMMERY_UNROLL
    for (int i = 0; i < C::kBs; ++i) {
      const uint8_t* const record = first_record(p, i) + warp * Format::kRecordBytes;
      next_[i] = {record + own.codes, record + own.scales, record + own.zeros};
    }
  }

  // The factors of the lane's two rows.
  GEMMERY_DEVICE static float2 factors(const Problem<C>& p, int fragment) {
    const uint8_t* const line = first_record(p, fragment / L::kSlices) - packed::kFactorBytes;
    return reinterpret_cast<const float2*>(line)[thread() / 4 + fragment % L::kSlices * 8];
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

  GEMMERY_DEVICE static int first_slice() { return blockIdx.x * C::kRows % packed::kTileRows / 16; }

  // The packed layout is that of a warpgroup. Returns this lane's thread index in that layout.
  GEMMERY_DEVICE static int thread() { return first_slice() * 32 + threadIdx.x % 32; }

  GEMMERY_DEVICE static const uint8_t* first_record(const Problem<C>& p, int weight) {
    return packed::tile_of(p.b[weight], blockIdx.x * C::kRows / packed::kTileRows) +
           packed::kFactorBytes;
  }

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
  GEMMERY_DEVICE Warp(const Problem<C>& p, int warp, char* shared)
      : p_(p), warp_(warp), weights_(p, warp), tokens_(p, warp, shared) {}

  GEMMERY_DEVICE void multiply() {
    constexpr unsigned kStep = C::kWarps * packed::kRecordDepth;
    int records = (p_.k + kStep - 1 - warp_ * packed::kRecordDepth) / kStep;
    typename Weights::Stage stages[C::kStages];
    GEMMERY_UNROLL
    for (int i = 0; i < C::kStages; ++i) load_next(i < records, i, stages[i]);
    GEMMERY_UNROLL
    for (int i = 0; i < L::kFragments; ++i) factors_[i] = Weights::factors(p_, i);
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

  // Writes the partial sums as (warp, token, fragment, row).
  GEMMERY_DEVICE void store_partials(float* partials) const {
    const int lane = threadIdx.x % 32;
    partials += warp_ * L::partials_per_warp(p_.m) + lane / 4;
    GEMMERY_UNROLL
    for (int fragment = 0; fragment < L::kFragments; ++fragment) {
      GEMMERY_UNROLL
      for (int i = 0; i < 4 * L::kTokenGroups; ++i) {
        const int token = i / 4 * 8 + lane % 4 * 2 + i % 2, half = i / 2 % 2;
        const float factor = half ? factors_[fragment].y : factors_[fragment].x;
        if (token < p_.m)
          partials[(token * L::kFragments + fragment) * 16 + half * 8] =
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

  const Problem<C>& p_;
  const int warp_;
  Weights weights_;
  TokenRing<C> tokens_;
  float2 factors_[L::kFragments];
  float accumulators_[L::kFragments][L::kTokenGroups][4] = {};
};

// Adds the warps' partial sums in a fixed order, so that every run gives the same bits.
template <class C>
GEMMERY_DEVICE void reduce_and_finish(const Arguments<C>& arguments, const float* partials) {
  using L = Layout<C>;
  const Problem<C>& p = arguments.problem;
#pragma unroll 1
  for (unsigned output = threadIdx.x; output < p.m * C::kRows; output += 32 * C::kWarps) {
    const int token = output / C::kRows, row = output % C::kRows;
    float totals[C::kBs] = {};
    GEMMERY_UNROLL
    for (int warp = 0; warp < C::kWarps; ++warp) {
      GEMMERY_UNROLL
      for (int i = 0; i < C::kBs; ++i)
        totals[i] +=
            partials[warp * L::partials_per_warp(p.m) + (token * C::kBs + i) * C::kRows + row];
    }
    if (const int column = blockIdx.x * C::kRows + row; column < p.n)
      finish<1>(p, arguments.scalars, arguments.scalars.alpha, token, column, totals);
  }
}

template <class C>
__global__ void __launch_bounds__(32 * C::kWarps)
    gemv_kernel(const __grid_constant__ Arguments<C> arguments) {
  extern __shared__ __align__(16) char shared[];
  const Problem<C>& p = arguments.problem;
  Warp<C> warp(p, __shfl_sync(~0u, threadIdx.x / 32, 0), shared);
  gpu::wait_for_previous_grid();
  gpu::launch_next_grid();
  warp.multiply();
  float* const partials = reinterpret_cast<float*>(shared + C::kWarps * Layout<C>::ring_bytes(p.m));
  warp.store_partials(partials);
  __syncthreads();
  reduce_and_finish(arguments, partials);
}

}  // namespace gemmery::hopper_quantized_gemv
