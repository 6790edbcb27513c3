// One product of few rows, straight from A and B. Each element of B is then used too seldom to pay
// for packing, and the time is that of reading B. It has the interface of Blocks, and A must be
// row-major.
#pragma once

#include "common/cpu/product/lines.hpp"

namespace gemmery::cpu_product {

template <class Config, class Source>
class UnpackedBlocks {
  using Element = typename Config::Element;
  using Unit = UnitFor<Element>;
  static constexpr int kRows = Config::kMicroM, kWeights = Config::kBs;
  static constexpr int kMostVectors = ceil_div(Config::kBlockN, kLanes);
  static_assert(Config::kRowMajorA);

  using Sums = Floats[kRows][kMostVectors];

 public:
  static constexpr int64_t kMostBytes = kWeights * sizeof(Sums);

  UnpackedBlocks(const Source& source, int threads) : source_(source) {
    if (!source.m || !source.n) return;
    const int64_t vectors = ceil_div(source.n, kLanes);
    across_ = ceil_div(vectors, round_up(ceil_div(vectors, kMostVectors), threads));
    blocks_ = ceil_div(vectors, across_);
  }

  int64_t count() const { return blocks_; }
  int64_t bytes() const { return kMostBytes; }

  float estimate_cycles() const {
    const float each_weight = (source_.m + 2.f * ceil_div(source_.m, kRows)) / kLanes;
    return 1000 + each_weight * kWeights * round_up(source_.n, kLanes) * (source_.k + 4 * kLanes);
  }

  void compute_block(int64_t block, char* workspace) const {
    const int64_t column = block * across_ * kLanes;
    const int vectors = smaller(across_, ceil_div(source_.n - column, kLanes));
    Sums* const sums = reinterpret_cast<Sums*>(workspace);
    for (int64_t row = 0; row < source_.m; row += kRows) {
      const int rows = smaller<int64_t>(kRows, source_.m - row);
      for (int w = 0; w < kWeights; ++w) multiply<kRows>(rows, row, w, column, vectors, sums[w]);
      for (int i = 0; i < rows; ++i)
        for (int v = 0; v < vectors; ++v) {
          Floats each[kWeights];
          for (int w = 0; w < kWeights; ++w) each[w] = sums[w][i][v];
          source_.store(row + i, column + v * kLanes, each);
        }
    }
  }

 private:
  // Runs the code for the fewest rows that hold `rows`, which is at most kCount.
  template <int kCount>
  void multiply(int rows, int64_t row, int w, int64_t column, int vectors, Sums& sums) const {
    if constexpr (kCount > 1)
      if (rows <= kCount / 2) return multiply<kCount / 2>(rows, row, w, column, vectors, sums);
    if constexpr (Config::kRowMajorB) {
      add_scaled_rows<kCount>(source_.b[w], row, column, vectors, sums);
    } else {
      for (int v = 0; v < vectors; ++v)
        take_dot_products<kCount>(source_.b[w], row, column + v * kLanes, v, sums);
    }
  }

  // Rows past the last repeat it, and their sums are never stored.
  const uint16_t* row_of_a(int64_t row, int64_t k, int depth, uint16_t* scratch) const {
    return source_.a.read(smaller(row, source_.m - 1), k, depth, scratch);
  }

  // The lanes run along K, for a few columns at a time, and are added up at the end.
  template <int kCount, class Lines>
  void take_dot_products(const Lines& b, int64_t row, int64_t column, int vector,
                         Sums& sums) const {
    constexpr int kColumns = Config::kMicroVectors, kStep = kLanes * Unit::kDepth;
    static_assert(kLanes % kColumns == 0);
    Words squares[kCount][kLanes];
    uint16_t scratch[kCount + kColumns][Config::kBlockK];
    for (int first = 0; first < kLanes; first += kColumns) {
      Floats lanes[kCount][kColumns] = {};
      for (int64_t k = 0; k < source_.k; k += Config::kBlockK) {
        const int depth = smaller<int64_t>(Config::kBlockK, source_.k - k);
        const uint16_t *x[kCount], *y[kColumns];
        for (int i = 0; i < kCount; ++i) x[i] = row_of_a(row + i, k, depth, scratch[i]);
        for (int j = 0; j < kColumns; ++j)
          y[j] = b.read(smaller(column + first + j, source_.n - 1), k, depth, scratch[kCount + j]);
        const auto step = [&](int at, int count) __attribute__((always_inline)) {
          unrolled<kCount, kColumns>([&](int i, int j) __attribute__((always_inline)) {
            if (i == 0) __builtin_prefetch(y[j] + at + kColumns * b.pitch, 0, 2);
            lanes[i][j] = Unit::accumulate(lanes[i][j], Unit::load(x[i] + at, count),
                                           Unit::load(y[j] + at, count));
          });
        };
        int at = 0;
        for (; at + kStep <= depth; at += kStep) step(at, kStep);
        if (at < depth) step(at, depth - at);
      }
      unrolled<kCount, kColumns>([&](int i, int j) { squares[i][first + j] = Words(lanes[i][j]); });
    }
    for (int i = 0; i < kCount; ++i) {
      transpose(squares[i]);
      sums[i][vector] = Floats{};
      for (Words lane : squares[i]) sums[i][vector] += Floats(lane);
    }
  }

  // The lanes run along N. A few rows of B at a time are added to the sums, which stay in cache.
  template <int kCount>
  void add_scaled_rows(const StoredLines& b, int64_t row, int64_t column, int vectors,
                       Sums& sums) const {
    constexpr int kDepth = 4;
    for (int i = 0; i < kCount; ++i) memset(sums[i], 0, vectors * sizeof(Floats));
    const int64_t columns = source_.n - column, pitch = b.pitch;
    for (int64_t k = 0; k < source_.k; k += kDepth) {
      const int depth = smaller<int64_t>(kDepth, source_.k - k);
      uint16_t scratch[kDepth];
      Floats x[kCount];
      for (int i = 0; i < kCount; ++i)
        x[i] = load_floats<Element>(row_of_a(row + i, k, depth, scratch), depth);
      const uint16_t* const from = b.data + k * pitch + column;
      for (int v = 0; v < vectors; ++v) {
        Floats y[kDepth], lanes[kCount];
        unrolled<1, kDepth>([&](int, int j) __attribute__((always_inline)) {
          const uint16_t* const at = from + j * pitch + v * kLanes;
          __builtin_prefetch(at + 2 * kDepth * pitch, 0, 2);
          y[j] = load_floats<Element>(at, j < depth ? columns - v * kLanes : 0);
        });
        for (int i = 0; i < kCount; ++i) lanes[i] = sums[i][v];
        unrolled<kDepth, kCount>([&](int j, int i) { lanes[i] += x[i][j] * y[j]; });
        for (int i = 0; i < kCount; ++i) sums[i][v] = lanes[i];
      }
    }
  }

  Source source_;
  int64_t across_ = 0, blocks_ = 0;  // A block has `across_` vectors of columns.
};

}  // namespace gemmery::cpu_product
