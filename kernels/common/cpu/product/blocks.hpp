// One product, cut into blocks of C, from packed panels. A block's accumulators stay in fp32 until
// all of K is done. lines.hpp describes the Config and the Source.
#pragma once

#include "common/cpu/product/micro_kernels.hpp"

namespace gemmery::cpu_product {

template <class Config, class Source>
class Blocks {
  using Rows = RowPanel<Config>;
  using Columns = ColumnPanel<Config>;
  using Accumulators = MicroTile<Config>;
  static constexpr int kMicroM = Config::kMicroM, kMicroN = Columns::kColumns;
  // A gated layer has a gate and an up weight. They share each packed panel of A.
  static constexpr int kWeights = Config::kBs;
  // With more blocks than this for each thread, any cut is even enough.
  static constexpr int kMostTurns = 10;

 public:
  // The most workspace that a thread needs, for any problem.
  static constexpr int64_t kMostBytes =
      sizeof(Rows) +
      kWeights * ceil_div(Config::kBlockN, kMicroN) *
          (sizeof(Columns) + ceil_div(Config::kBlockM, kMicroM) * sizeof(Accumulators));

  Blocks(const Source& source, int threads) : source_(source) {
    if (source.m && source.n) cut(threads);
  }

  int64_t count() const { return blocks_; }

  // The workspace that a thread needs.
  int64_t bytes() const {
    const int64_t kept = source_.k > Config::kBlockK ? down_ * sizeof(Accumulators) : 0;
    return sizeof(Rows) + kWeights * across_ * (sizeof(Columns) + kept);
  }

  float estimate_cycles() const { return 1000 + blocks_ * block_cycles(across_ * kMicroN); }

  void compute_block(int64_t block, char* workspace) const {
    const int64_t first_row = block % block_rows_ * down_ * kMicroM;
    const int64_t first_column = block / block_rows_ * across_ * kMicroN;
    const int down = smaller(down_, ceil_div(source_.m - first_row, kMicroM));
    const int across = smaller(across_, ceil_div(source_.n - first_column, kMicroN));
    Rows& a = *reinterpret_cast<Rows*>(workspace);
    Columns* const b = reinterpret_cast<Columns*>(&a + 1);
    Accumulators* const kept = reinterpret_cast<Accumulators*>(b + kWeights * across_);
    const MicroKernel<Config> kernel{};
    int64_t k = 0;
    do {
      const int depth = smaller<int64_t>(Config::kBlockK, source_.k - k);
      const bool last = k + depth == source_.k;
      for (int w = 0; w < kWeights; ++w)
        Columns::pack(b + w * across, across, source_.b[w], source_.n, first_column, k, depth);
      for (int i = 0; i < down; ++i) {
        a.pack(source_, first_row + i * kMicroM, k, depth);
        for (int j = 0; j < across; ++j) {
          prefetch_rows(first_row + (i + 1) * kMicroM, j, across, k, depth);
          if (last) expect_store(source_, first_row + i * kMicroM, first_column + j * kMicroN, 0);
          Accumulators whole[kWeights];
          for (int w = 0; w < kWeights; ++w) {
            Accumulators* const partial = kept + (i * across + j) * kWeights + w;
            kernel.multiply(a, b[w * across + j], source_.n - first_column - j * kMicroN, depth,
                            k ? partial : nullptr, last ? whole[w] : *partial);
          }
          if (last) store(whole, first_row + i * kMicroM, first_column + j * kMicroN);
        }
      }
      k += depth;
    } while (k < source_.k);
  }

 private:
  // Even blocks of at most the configured size, cut further if the threads then finish sooner.
  void cut(int threads) {
    int64_t rows = ceil_div(source_.m, Config::kBlockM),
            columns = ceil_div(source_.n, Config::kBlockN);
    int64_t best_rows = rows, best_columns = columns;
    for (float least = __builtin_inff(); threads > 1;) {
      cut_into(rows, columns);
      if (blocks_ > kMostTurns * threads) break;
      if (const float cycles = cycles_on(threads); cycles < least)
        least = cycles, best_rows = rows, best_columns = columns;
      if (down_ * across_ == 1) break;
      if (across_ == 1 || (down_ > 1 && down_ * kMicroM > across_ * kMicroN))
        ++rows;
      else
        ++columns;
    }
    cut_into(best_rows, best_columns);
  }

  void cut_into(int64_t rows, int64_t columns) {
    const int64_t tile_rows = ceil_div(source_.m, kMicroM),
                  tile_columns = ceil_div(source_.n, kMicroN);
    down_ = ceil_div(tile_rows, rows);
    across_ = ceil_div(tile_columns, columns);
    block_rows_ = ceil_div(tile_rows, down_);
    blocks_ = block_rows_ * ceil_div(tile_columns, across_);
  }

  // The threads take blocks in turns, and a turn lasts as long as its first and widest block.
  float cycles_on(int threads) const {
    float cycles = 0;
    for (int64_t block = 0; block < blocks_; block += threads) {
      const int64_t columns_left = source_.n - block / block_rows_ * across_ * kMicroN;
      cycles += block_cycles(smaller(across_ * kMicroN, round_up(columns_left, kLanes)));
    }
    return cycles;
  }

  float block_cycles(int64_t columns) const {
    const float m = down_ * kMicroM, n = kWeights * columns;
    const float each_k = m * n / MicroKernel<Config>::kProductsACycle + (m + n) * 8 / kLanes;
    return each_k * source_.k + m * n * 8 / kLanes;
  }

  // Each product fetches a share of A's next panel. All at once, the fetches would stall it.
  void prefetch_rows(int64_t first, int share, int shares, int64_t k, int depth) const {
    if constexpr (Config::kRowMajorA && std::is_same_v<decltype(source_.a), StoredLines>)
      for (int row = share; row < kMicroM; row += shares)
        for (int i = 0; i < depth; i += 32)
          __builtin_prefetch(source_.a.read(first + row, k + i, 0, nullptr), 0, 2);
  }

  template <class Own>
  static auto expect_store(const Own& source, int64_t row, int64_t column, int)
      -> decltype(source.output_at(row, column), void()) {
    for (int i = 0; i < kMicroM; ++i)
      for (int v = 0; v < Config::kMicroVectors; ++v)
        __builtin_prefetch(source.output_at(row + i, column + v * kLanes), 1, 2);
  }
  static void expect_store(const Source&, int64_t, int64_t, ...) {}

  void store(const Accumulators (&tiles)[kWeights], int64_t row, int64_t column) const {
    const Source source = source_;  // A copy stays in registers, which the stores cannot alias.
    for (int i = 0; i < smaller<int64_t>(kMicroM, source.m - row); ++i)
      for (int v = 0; v < Config::kMicroVectors && column + v * kLanes < source.n; ++v) {
        Floats sums[kWeights];
        for (int w = 0; w < kWeights; ++w) sums[w] = tiles[w].values[i][v];
        source.store(row + i, column + v * kLanes, sums);
      }
  }

  Source source_;
  int64_t down_ = 0, across_ = 0;  // micro-tiles in a block
  int64_t block_rows_ = 0, blocks_ = 0;
};

}  // namespace gemmery::cpu_product
