// Packs parts of A and B in the order that a micro-kernel reads them, padded with zeros.
#pragma once

#include "common/cpu/product/lines.hpp"

namespace gemmery::cpu_product {

// Joins the elements of the lines k and k + 1 in pairs, from the element `first` on.
inline Words pair_lines(const StoredLines& matrix, int64_t k, int64_t lines, int64_t first,
                        int64_t length) {
  const uint16_t* const from = matrix.data + k * matrix.pitch + first;
  return load_words(from, k < lines ? length - first : 0) |
         load_words(from + matrix.pitch, k + 1 < lines ? length - first : 0) << 16;
}

// kMicroM rows of A over one block of K. It stays in L1 while B's panels stream past.
template <class Config>
struct RowPanel {
  using Unit = UnitFor<typename Config::Element>;
  static constexpr int kRows = Config::kMicroM, kStep = kLanes * Unit::kDepth;

  // The spare vector puts the rows in different cache sets.
  typename Unit::Operand values[kRows][Config::kBlockK / kStep + 1];

  const void* lane(int row, int64_t index) const {
    return reinterpret_cast<const char*>(values[row]) + 4 * index;
  }

  template <class Source>
  void pack(const Source& source, int64_t first_row, int64_t k, int depth) {
    const int rows = smaller<int64_t>(kRows, source.m - first_row);
    if constexpr (Config::kRowMajorA) {
      uint16_t scratch[Config::kBlockK];
      for (int row = 0; row < rows; ++row) {
        const uint16_t* const from = source.a.read(first_row + row, k, depth, scratch);
        for (int i = 0; i < depth; i += kStep)
          values[row][i / kStep] = Unit::load(from + i, depth - i);
      }
      for (int row = rows; row < kRows; ++row) memset(values[row], 0, sizeof values[row]);
    } else {
      for (int i = 0; i < depth; i += kStep)
        for (int row = 0; row < kRows; row += kLanes)
          pack_transposed(source.a, k + i, k + depth, first_row + row, source.m, row, i / kStep);
    }
  }

 private:
  void pack_transposed(const StoredLines& a, int64_t k, int64_t end, int64_t first, int64_t m,
                       int row, int vector) {
    Words square[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t line = k + lane * Unit::kDepth;
      const uint16_t* const from = a.data + line * a.pitch + first;
      __builtin_prefetch(from + 32, 0, 2);
      square[lane] = Unit::kDepth == 2 ? pair_lines(a, line, end, first, m)
                                       : Words(Unit::load(from, line < end ? m - first : 0));
    }
    transpose(square);
    for (int i = 0; i < smaller(kLanes, kRows - row); ++i)
      values[row + i][vector] = typename Unit::Operand(square[i]);
  }
};

// kMicroVectors vectors of B's columns over one block of K. A block's panels stay in L2.
template <class Config>
struct ColumnPanel {
  using Element = typename Config::Element;
  using Unit = UnitFor<Element>;
  static constexpr int kVectors = Config::kMicroVectors, kColumns = kVectors * kLanes;
  static_assert(Config::kBlockK % 32 == 0);

  typename Unit::Operand values[Config::kBlockK / Unit::kDepth][kVectors];

  template <class Lines>
  static void pack(ColumnPanel* panels, int count, const Lines& b, int64_t n, int64_t column,
                   int64_t k, int depth) {
    if constexpr (Config::kRowMajorB) {
      // AMX reads whole tiles of 32 elements of K.
      for (int i = 0; i < (Unit::kDepth == 2 ? round_up(depth, 32) : depth); i += Unit::kDepth)
        for (int v = 0; v < count * kVectors; ++v) {
          const int64_t first = column + v * kLanes;
          const uint16_t* const from = b.data + (k + i) * b.pitch + first;
          __builtin_prefetch(from + (4 + v % 2) * b.pitch, 0, 2);
          auto& to = panels[v / kVectors].values[i / Unit::kDepth][v % kVectors];
          if constexpr (Unit::kDepth == 2)
            to = pair_lines(b, k + i, k + depth, first, n);
          else
            to = Unit::load(from, n - first);
        }
    } else {
      for (int v = 0; v < count * kVectors; ++v)
        panels[v / kVectors].pack_transposed(v % kVectors, b, n, column + v * kLanes, k, depth);
    }
  }

 private:
  // Transposes pairs of K before widening them, which halves the shuffles.
  template <class Lines>
  void pack_transposed(int vector, const Lines& b, int64_t n, int64_t column, int64_t k,
                       int depth) {
    uint16_t scratch[kLanes][Config::kBlockK];
    const uint16_t* lines[kLanes];
    // Columns past the last repeat it, and their sums are never stored.
    for (int lane = 0; lane < kLanes; ++lane)
      lines[lane] = b.read(smaller(column + lane, n - 1), k, depth, scratch[lane]);
    for (int i = 0; i < depth; i += 2 * kLanes) {
      Words pairs[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        __builtin_prefetch(lines[lane] + i + kLanes * b.pitch, 0, 2);
        pairs[lane] = load<Words>(lines[lane] + i, depth - i);
      }
      transpose(pairs);
#pragma GCC unroll 16
      for (int pair = 0; pair < kLanes; ++pair) {
        if constexpr (Unit::kDepth == 2) {
          values[i / 2 + pair][vector] = pairs[pair];
        } else {
          values[i + 2 * pair][vector] = widen(Element{}, pairs[pair]);
          values[i + 2 * pair + 1][vector] = widen(Element{}, pairs[pair] >> 16);
        }
      }
    }
  }
};

}  // namespace gemmery::cpu_product
