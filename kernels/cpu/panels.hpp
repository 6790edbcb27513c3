// Packs parts of A and B as fp32, in the order that the micro-kernel reads them, padded with zeros.
#pragma once

#include "common/cpu/vector.hpp"
#include "common/gemm.hpp"

namespace gemmery::cpu_gemm {

using namespace gemmery::cpu;

// kMicroM rows of A over one block of K. It stays in L1 while B's panels stream past.
template <class Config>
struct RowPanel {
  using Element = typename Config::Element;
  // A's own order is kept: the micro-kernel broadcasts single values, so nothing is transposed.
  static constexpr int kLines = Config::kRowMajorA ? Config::kMicroM : Config::kBlockK;
  static constexpr int kVectors =
      Config::kRowMajorA ? Config::kBlockK / kLanes + 1 : ceil_div(Config::kMicroM, kLanes);

  Floats values[kLines][kVectors];

  float at(int row, int64_t k) const {
    const float* first = reinterpret_cast<const float*>(values);
    return Config::kRowMajorA ? first[row * kVectors * kLanes + k]
                              : first[k * kVectors * kLanes + row];
  }

  void pack(const Matrix& a, int64_t row, int64_t k, int depth) {
    const int64_t first_line = Config::kRowMajorA ? row : k, x = Config::kRowMajorA ? k : row;
    const int lines = Config::kRowMajorA ? Config::kMicroM : depth;
    const int length = Config::kRowMajorA ? depth : Config::kMicroM;
    for (int line = 0; line < lines; ++line) {
      const uint16_t* from = a.data + (first_line + line) * a.pitch + x;
      const int64_t present = first_line + line < a.lines ? a.length - x : 0;
      for (int i = 0; i < length; i += kLanes) {
        __builtin_prefetch(from + i + (Config::kRowMajorA ? Config::kMicroM * a.pitch : 32), 0, 2);
        values[line][i / kLanes] = load_floats<Element>(from + i, present - i);
      }
    }
  }
};

// kMicroVectors vectors of B's columns over one block of K. A block's panels stay in L2.
template <class Config>
struct ColumnPanel {
  using Element = typename Config::Element;
  static constexpr int kColumns = Config::kMicroVectors * kLanes;

  Floats values[Config::kBlockK][Config::kMicroVectors];

  static void pack(ColumnPanel* panels, int count, const Matrix& b, int64_t column, int64_t k,
                   int depth) {
    constexpr int kAcross = Config::kMicroVectors;
    if constexpr (Config::kRowMajorB) {
      for (int i = 0; i < depth; ++i)
        for (int v = 0; v < count * kAcross; ++v)
          panels[v / kAcross].values[i][v % kAcross] = load_floats<Element>(
              b.data + (k + i) * b.pitch + column + v * kLanes, b.length - column - v * kLanes);
    } else {
      for (int v = 0; v < count * kAcross; ++v)
        panels[v / kAcross].pack_transposed(v % kAcross, b, column + v * kLanes, k, depth);
    }
  }

 private:
  // Transposes pairs of K before widening them, which halves the shuffles.
  void pack_transposed(int vector, const Matrix& b, int64_t column, int64_t k, int depth) {
    static_assert(Config::kBlockK % (2 * kLanes) == 0);
    for (int i = 0; i < depth; i += 2 * kLanes) {
      Words pairs[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        const uint16_t* from = b.data + (column + lane) * b.pitch + k + i;
        __builtin_prefetch(from + kLanes * b.pitch, 0, 2);
        pairs[lane] = load<Words>(from, column + lane < b.lines ? depth - i : 0);
      }
      transpose(pairs);
#pragma GCC unroll 16
      for (int pair = 0; pair < kLanes; ++pair) {
        values[i + 2 * pair][vector] = widen(Element{}, pairs[pair]);
        values[i + 2 * pair + 1][vector] = widen(Element{}, pairs[pair] >> 16);
      }
    }
  }
};

}  // namespace gemmery::cpu_gemm
