// The micro-kernels, which multiply a panel of A by a panel of B in vector or AMX registers.
#pragma once

#include "common/cpu/product/amx.hpp"
#include "common/cpu/product/panels.hpp"

namespace gemmery::cpu_product {

constexpr int kAmxRows = 32;  // A micro-tile of 32 rows and 2 vectors is computed by AMX.

// The micro-tile and the block of K that suit the instruction set, for a family to inherit.
template <class Element>
struct UsualMicroTile {
#ifdef __AMX_BF16__
  static constexpr bool kOnAmx = std::is_same_v<Element, Bf16>;
#else
  static constexpr bool kOnAmx = false;
#endif
  static constexpr int kMicroM = kOnAmx ? kAmxRows : 6;
  static constexpr int kMicroVectors = kLanes == 16 && !kOnAmx ? 4 : 2;
  static constexpr int kBlockK = 256 * UnitFor<Element>::kDepth;
};

template <class Config>
struct MicroTile {
  Floats values[Config::kMicroM][Config::kMicroVectors];
};

template <class Config>
struct VectorKernel {
  using Unit = UnitFor<typename Config::Element>;
  static constexpr int kRows = Config::kMicroM, kVectors = Config::kMicroVectors;
  static constexpr int kProductsACycle = 2 * kLanes * Unit::kDepth;

  // A panel that holds only one or two vectors of columns, at the edge of C, gets a narrower
  // kernel.
  static void multiply(const RowPanel<Config>& a, const ColumnPanel<Config>& b, int64_t columns,
                       int depth, const MicroTile<Config>* earlier, MicroTile<Config>& result) {
    if constexpr (kVectors > 2) {
      if (columns <= kLanes) return multiply_first<1>(a, b, depth, earlier, result);
      if (columns <= 2 * kLanes) return multiply_first<2>(a, b, depth, earlier, result);
    }
    multiply_first<kVectors>(a, b, depth, earlier, result);
  }

  // It is never inlined, so that nothing else competes for its registers.
  template <int kWidth>
  __attribute__((noinline)) static void multiply_first(const RowPanel<Config>& a,
                                                       const ColumnPanel<Config>& b, int depth,
                                                       const MicroTile<Config>* earlier,
                                                       MicroTile<Config>& result) {
    Floats sums[kRows][kWidth];
    unrolled<kRows, kWidth>([&](int i, int v) {
      sums[i][v] = Floats{};
      __builtin_prefetch(&(earlier ? earlier : &result)->values[i][v], 1, 2);
    });
    const int64_t steps = ceil_div(depth, Unit::kDepth);
    // Unrolled, this loop is a quarter slower on Zen 5.
#pragma GCC unroll 1
    for (int64_t step = 0; step < steps; ++step) {
      for (unsigned ahead = 0; ahead < kWidth * sizeof(Floats); ahead += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(b.values[step]) + 1024 + ahead);
      unrolled<kRows, kWidth>([&](int i, int v) {
        sums[i][v] =
            Unit::accumulate(sums[i][v], Unit::broadcast(a.lane(i, step)), b.values[step][v]);
      });
    }
    if (earlier)
      unrolled<kRows, kWidth>([&](int i, int v) { sums[i][v] += earlier->values[i][v]; });
    unrolled<kRows, kWidth>([&](int i, int v) { result.values[i][v] = sums[i][v]; });
  }
};

// Tiles 0 to 3 are the sums, 4 and 5 are A, and 6 and 7 are B. An instance configures the tiles of
// its thread for as long as it lives.
template <class Config>
struct AmxKernel {
  static constexpr int kProductsACycle = 512;

  AmxKernel() { amx::configure(); }
  ~AmxKernel() { amx::release(); }

  static void multiply(const RowPanel<Config>& a, const ColumnPanel<Config>& b, int64_t, int depth,
                       const MicroTile<Config>* earlier, MicroTile<Config>& result) {
    static_assert(sizeof b.values == 64 * Config::kBlockK, "AMX takes two vectors of bf16 pairs");
    constexpr int kStrideA = sizeof a.values[0], kStride = sizeof b.values[0];
    if (earlier) {
      amx::load<0>(&earlier->values[0][0], kStride), amx::load<1>(&earlier->values[0][1], kStride);
      amx::load<2>(&earlier->values[16][0], kStride);
      amx::load<3>(&earlier->values[16][1], kStride);
    } else {
      amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
    }
    for (int step = 0; step < ceil_div(depth, 32); ++step) {
      amx::load<4>(&a.values[0][step], kStrideA);
      amx::stream<6>(&b.values[16 * step][0], kStride);
      amx::multiply<0, 4, 6>();
      amx::stream<7>(&b.values[16 * step][1], kStride);
      amx::multiply<1, 4, 7>();
      amx::load<5>(&a.values[16][step], kStrideA);
      amx::multiply<2, 5, 6>();
      amx::multiply<3, 5, 7>();
    }
    amx::store<0>(&result.values[0][0], kStride), amx::store<1>(&result.values[0][1], kStride);
    amx::store<2>(&result.values[16][0], kStride), amx::store<3>(&result.values[16][1], kStride);
  }
};

template <class Config>
using MicroKernel =
    std::conditional_t<Config::kMicroM == kAmxRows, AmxKernel<Config>, VectorKernel<Config>>;

}  // namespace gemmery::cpu_product
