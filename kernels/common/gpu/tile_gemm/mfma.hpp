// The matrix layer on AMD: a wave multiplies one warp tile with one or more MFMA instructions.
// The order of K inside a warp tile is free, so a lane takes neighbouring Ks for all of them.
#pragma once

#include "common/elements.hpp"
#include "common/gpu/tile_gemm/shared_layout.hpp"

namespace gemmery::tile {

template <class T, int kCount>
using Pack = T __attribute__((ext_vector_type(kCount)));

template <class Element, int kWarpTileSide, int kWarpTileDepth>
struct MatrixLayer {
  static constexpr int kSide = kWarpTileSide, kDepth = kWarpTileDepth;
  static constexpr int kElements = kSide * kSide / 64, kRun = 4;
  static constexpr int kLaneDepth = kDepth * kSide / 64;
  static constexpr int kLaneBytes = kLaneDepth * sizeof(typename Element::Bits);
  static constexpr bool kTransposes = false, kExchangesHalves = kLaneBytes == 8;

  using Accumulator = Pack<float, kElements>;
  struct alignas(smaller(kLaneBytes, 16)) Fragment {
    uint64_t units[kLaneBytes / 8];
  };

  template <int kExtent>
  using Transposed = Interleaved<kExtent, kSide, kLaneBytes / 8>;

  // The instruction gives a lane four neighbouring rows. B is passed as the first operand, which
  // makes them neighbouring columns of C.
  GEMMERY_DEVICE static int row(unsigned lane, int) { return lane % kSide; }
  GEMMERY_DEVICE static int column(unsigned lane, int element) {
    return element / 4 * 8 + lane / kSide * 4 + element % 4;
  }

  GEMMERY_DEVICE static void multiply(Accumulator& accumulators, const Fragment& a,
                                      const Fragment& b) {
#ifdef __gfx950__
    if constexpr (kLaneBytes == 16 && sizeof(typename Element::Bits) == 2) {
      accumulators = double_depth(b, a, accumulators);
      return;
    }
#endif
    GEMMERY_UNROLL
    for (int i = 0; i < kLaneBytes / 8; ++i)
      accumulators = instruction(b.units[i], a.units[i], accumulators);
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
            at<uint64_t>(tile + Transposed<kExtent>::offset(unit + i, first + line));
      } else if constexpr (kLaneBytes == 8) {
        fragment.units[i] =
            at<uint64_t>(tile + first * kLineBytes + Halved<kLineBytes, kSide>::offset(line, unit));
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

  // Only 256 of a lane's 512 registers are ordinary ones. Left to itself, clang splits a large
  // tile between the two kinds and moves it back and forth in every step.
  template <int kDown, int kAcross>
  GEMMERY_DEVICE static void place([[maybe_unused]] Accumulator (&accumulators)[kDown][kAcross]) {
#ifdef __AMDGCN__
    if constexpr (kDown * kAcross * kElements > 128) {
      GEMMERY_UNROLL
      for (int i = 0; i < kDown * kAcross; ++i)
        asm("" : "+a"(accumulators[i / kAcross][i % kAcross]));
    }
#endif
  }

  // Joins the low halves of two words, or their high halves, in one instruction.
  GEMMERY_DEVICE static uint32_t join_halves(uint32_t first, uint32_t second, bool high) {
    return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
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
#if defined(__AMDGCN__) && defined(__gfx950__)
    // Only a plain 8-byte read is known to use all 64 banks, so clang must not join two into one.
    if constexpr (sizeof(T) == 8)
      return *(const volatile __attribute__((address_space(3))) T*)address;
#endif
    return *reinterpret_cast<const T*>(address);
  }

#define GEMMERY_MFMA(Operand, narrow, wide)                                               \
  if constexpr (kSide == 16)                                                              \
    return __builtin_amdgcn_mfma_f32_##narrow(bit_cast<Operand>(x), bit_cast<Operand>(y), \
                                              accumulators, 0, 0, 0);                     \
  else                                                                                    \
    return __builtin_amdgcn_mfma_f32_##wide(bit_cast<Operand>(x), bit_cast<Operand>(y),   \
                                            accumulators, 0, 0, 0)

  GEMMERY_DEVICE static Accumulator instruction(uint64_t x, uint64_t y, Accumulator accumulators) {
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
  GEMMERY_DEVICE static Accumulator double_depth(const Fragment& x, const Fragment& y,
                                                 Accumulator accumulators) {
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
