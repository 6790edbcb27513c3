// The matrix layer on NVIDIA: a warp multiplies 16 x 16 x 32 bytes with two mma.sync instructions.
// Every warp tile is made of those, so its shape does not change the code.
#pragma once

#include "common/gpu/tile_gemm/shared_layout.hpp"
#include "common/nvidia/ptx.cuh"

namespace gemmery::tile {

GEMMERY_DEVICE uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <class Element, int kWarpTileSide, int kWarpTileDepth>
struct MatrixLayer {
  static constexpr int kSide = 16, kDepth = 32 / sizeof(typename Element::Bits);
  static constexpr int kElements = 8, kRun = 2;
  static constexpr bool kTransposes = true, kExchangesHalves = false;

  struct Accumulator {
    float values[kElements];
    GEMMERY_DEVICE float& operator[](int i) { return values[i]; }
    GEMMERY_DEVICE float operator[](int i) const { return values[i]; }
  };
  struct Fragment {
    uint32_t words[4];
  };

  GEMMERY_DEVICE static int row(unsigned lane, int element) {
    return lane / 4 + element / 2 % 2 * 8;
  }
  GEMMERY_DEVICE static int column(unsigned lane, int element) {
    return element / 4 * 8 + lane % 4 * 2 + element % 2;
  }

  GEMMERY_DEVICE static void multiply(Accumulator& accumulators, const Fragment& a,
                                      const Fragment& b) {
    ptx::mma<Element>(accumulators.values, a.words, b.words);
    ptx::mma<Element>(accumulators.values + 4, a.words, b.words + 2);
  }

  // The rows of A or columns of B from `first`, at one slice of a tile's K. Eight lanes address
  // each quarter, in the order that the instruction takes that operand.
  template <bool kIsB, bool kKMajor, int kExtent, int kLineBytes>
  GEMMERY_DEVICE static Fragment read(const char* tile, unsigned first, int slice, unsigned lane) {
    using Layout = Swizzled<kLineBytes>;
    const unsigned side = kIsB ? lane / 16 : lane / 8 % 2, depth = kIsB ? lane / 8 % 2 : lane / 16;
    Fragment f;
    if constexpr (kKMajor)
      ptx::load_matrices<false>(shared_address(tile) + first * kLineBytes +
                                    Layout::offset(side * 8 + lane % 8, 2 * slice + depth),
                                f.words);
    else
      ptx::load_matrices<true>(shared_address(tile) + slice * 16 * kLineBytes +
                                   Layout::offset(depth * 8 + lane % 8, first / 8 + side),
                               f.words);
    return f;
  }

  // A fragment of B, of which load(to, column, k) fetches each piece of neighbouring Ks.
  template <class Load>
  GEMMERY_DEVICE static Fragment gather(unsigned lane, Load load) {
    Fragment fragment;
    GEMMERY_UNROLL
    for (int i = 0; i < 4; ++i)
      load(fragment.words[i], i / 2 * 8 + lane / 4, (i % 2 * 4 + lane % 4) * (kDepth / 8));
    return fragment;
  }

  GEMMERY_DEVICE static void sync_lanes() { __syncwarp(); }

  // Warps have no priorities here, and all their registers are of one kind. ptxas finds a better
  // order by itself than it does with fences.
  template <bool kMultiplying>
  GEMMERY_DEVICE static void set_priority() {}
  template <class Accumulators>
  GEMMERY_DEVICE static void place(Accumulators&) {}
  GEMMERY_DEVICE static void keep_order() {}
};

}  // namespace gemmery::tile
