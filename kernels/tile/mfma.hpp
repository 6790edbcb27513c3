// The matrix layer on AMD: a wave multiplies one warp tile with one or more MFMA instructions.
// The order of K inside a warp tile is free, so a lane takes neighbouring Ks for all of them.
#pragma once

#include "common/elements.hpp"
#include "tile/shared_layout.hpp"

namespace gemmery::tile {

template <class T, int kCount>
using Pack = T __attribute__((ext_vector_type(kCount)));

template <class Element, int kWarpTileSide, int kWarpTileDepth>
struct MatrixLayer {
  static constexpr int kSide = kWarpTileSide, kDepth = kWarpTileDepth;
  static constexpr int kSums = kSide * kSide / 64, kRun = 4;
  static constexpr int kLaneDepth = kDepth * kSide / 64;
  static constexpr int kLaneBytes = kLaneDepth * sizeof(typename Element::Bits);
  static constexpr bool kTransposes = false, kExchangesHalves = kLaneBytes == 8;

  using Sums = Pack<float, kSums>;
  struct alignas(smaller(kLaneBytes, 16)) Fragment {
    uint64_t units[kLaneBytes / 8];
  };

  // The instruction gives a lane four neighbouring rows. It gets B as its first operand, which
  // makes them neighbouring columns of C.
  GEMMERY_DEVICE static int row(unsigned lane, int) { return lane % kSide; }
  GEMMERY_DEVICE static int column(unsigned lane, int sum) {
    return sum / 4 * 8 + lane / kSide * 4 + sum % 4;
  }

  GEMMERY_DEVICE static void multiply(Sums& sums, const Fragment& a, const Fragment& b) {
#ifdef __gfx950__
    if constexpr (kLaneBytes == 16 && sizeof(typename Element::Bits) == 2) {
      sums = double_depth(b, a, sums);
      return;
    }
#endif
    GEMMERY_UNROLL
    for (int i = 0; i < kLaneBytes / 8; ++i) sums = instruction(b.units[i], a.units[i], sums);
  }

  // The rows of A or columns of B from `first`, at one slice of a tile's K.
  template <bool kIsB, bool kKMajor, int kExtent, int kLineBytes>
  GEMMERY_DEVICE static Fragment read(const char* tile, unsigned first, int slice, unsigned lane) {
    const unsigned line = lane % kSide,
                   unit = (slice * (64 / kSide) + lane / kSide) * (kLaneBytes / 8);
    Fragment fragment;
    GEMMERY_UNROLL
    for (int i = 0; i < kLaneBytes / 8; i += kKMajor && kLaneBytes > 8 ? 2 : 1) {
      if constexpr (!kKMajor) {
        fragment.units[i] =
            at<uint64_t>(tile + Interleaved<kExtent>::offset(unit + i, first + line));
      } else if constexpr (kLaneBytes == 8) {
        fragment.units[i] =
            at<uint64_t>(tile + first * kLineBytes + Swizzled<kLineBytes>::half_offset(line, unit));
      } else {
        const auto both = at<Pack<uint64_t, 2>>(tile + first * kLineBytes +
                                                Swizzled<kLineBytes>::offset(line, (unit + i) / 2));
        fragment.units[i] = both[0], fragment.units[i + 1] = both[1];
      }
    }
    return fragment;
  }

  // A fragment of B, of which load(to, column, k) fetches each piece of neighbouring Ks.
  template <class Load>
  GEMMERY_DEVICE static Fragment gather(unsigned lane, Load load) {
    Fragment fragment;
    load(fragment, lane % kSide, lane / kSide * kLaneDepth);
    return fragment;
  }

  // A wave's lanes run in step, so this only keeps the compiler from reordering.
  GEMMERY_DEVICE static void sync_lanes() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
  }

  // While one wave multiplies at high priority, the others on its SIMD get to load.
  template <bool kMultiplying>
  GEMMERY_DEVICE static void set_priority() {
    keep_order();
    __builtin_amdgcn_s_setprio(kMultiplying);
    keep_order();
  }

  // The compiler moves no instruction across this.
  GEMMERY_DEVICE static void keep_order() { __builtin_amdgcn_sched_barrier(0); }

 private:
  template <class T>
  GEMMERY_DEVICE static T at(const char* address) {
    return *reinterpret_cast<const T*>(address);
  }

#define GEMMERY_MFMA(Operand, narrow, wide)                                                        \
  if constexpr (kSide == 16)                                                                       \
    return __builtin_amdgcn_mfma_f32_##narrow(bit_cast<Operand>(x), bit_cast<Operand>(y), sums, 0, \
                                              0, 0);                                               \
  else                                                                                             \
    return __builtin_amdgcn_mfma_f32_##wide(bit_cast<Operand>(x), bit_cast<Operand>(y), sums, 0,   \
                                            0, 0)

  GEMMERY_DEVICE static Sums instruction(uint64_t x, uint64_t y, Sums sums) {
    using Halves = Pack<_Float16, 4>;
    using Shorts = Pack<short, 4>;
    if constexpr (Element::kDtype == GEMMERY_FP16) {
      GEMMERY_MFMA(Halves, 16x16x16f16, 32x32x8f16);
    } else if constexpr (Element::kDtype == GEMMERY_BF16) {
      GEMMERY_MFMA(Shorts, 16x16x16bf16_1k, 32x32x8bf16_1k);
    } else if constexpr (Element::kDtype == GEMMERY_E4M3 || Element::kDtype == GEMMERY_E4M3FNUZ) {
      GEMMERY_MFMA(long, 16x16x32_fp8_fp8, 32x32x16_fp8_fp8);
    } else {
      GEMMERY_MFMA(long, 16x16x32_bf8_bf8, 32x32x16_bf8_bf8);
    }
  }

#ifdef __gfx950__
  GEMMERY_DEVICE static Sums double_depth(const Fragment& x, const Fragment& y, Sums sums) {
    using Halves = Pack<_Float16, 8>;
    using Bfloats = Pack<__bf16, 8>;
    if constexpr (Element::kDtype == GEMMERY_FP16) {
      GEMMERY_MFMA(Halves, 16x16x32_f16, 32x32x16_f16);
    } else {
      GEMMERY_MFMA(Bfloats, 16x16x32_bf16, 32x32x16_bf16);
    }
  }
#endif
#undef GEMMERY_MFMA
};

}  // namespace gemmery::tile
