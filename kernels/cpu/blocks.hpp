// One problem, cut into blocks of C. A block's accumulators stay in fp32 until all of K is done,
// and are rounded once.
#pragma once

#include "cpu/panels.hpp"

namespace gemmery::cpu_gemm {

template <class Config>
class Blocks {
  using Output = typename Config::Output;
  using Rows = RowPanel<Config>;
  using Columns = ColumnPanel<Config>;
  static constexpr int kMicroM = Config::kMicroM, kMicroN = Columns::kColumns;
  static constexpr int kVectors = Config::kMicroVectors;
  // A gated layer has a gate and an up weight. They share each packed panel of A.
  static constexpr int kWeights = Config::kBs;

  struct Accumulators {
    Floats values[kMicroM][kVectors];
  };

 public:
  // The most workspace that a thread needs, for any problem.
  static constexpr int64_t kMostBytes =
      sizeof(Rows) +
      kWeights * ceil_div(Config::kBlockN, kMicroN) *
          (sizeof(Columns) + ceil_div(Config::kBlockM, kMicroM) * sizeof(Accumulators));

  Blocks(const Problem<Config>& problem, const Scalars& scalars, int threads)
      : gemm_(problem), scalars_(scalars) {
    if (!problem.empty()) cut(threads);
  }

  int64_t count() const { return blocks_; }

  // The workspace that a thread needs.
  int64_t bytes() const {
    const int64_t kept = gemm_.k > Config::kBlockK ? down_ * sizeof(Accumulators) : 0;
    return sizeof(Rows) + kWeights * across_ * (sizeof(Columns) + kept);
  }

  float estimate_cycles() const {
    const float m = down_ * kMicroM, n = kWeights * across_ * kMicroN;
    const float each_k = m * n / (2 * kLanes) + (m + n) * 8 / kLanes;
    return 1000 + blocks_ * (each_k * gemm_.k + m * n * 8 / kLanes);
  }

  void compute_block(int64_t block, char* workspace) const {
    const int64_t first_row = block % block_rows_ * down_ * kMicroM;
    const int64_t first_column = block / block_rows_ * across_ * kMicroN;
    const int down = smaller(down_, ceil_div(gemm_.m - first_row, kMicroM));
    const int across = smaller(across_, ceil_div(gemm_.n - first_column, kMicroN));
    Rows& a = *reinterpret_cast<Rows*>(workspace);
    Columns* const b = reinterpret_cast<Columns*>(&a + 1);
    Accumulators* const kept = reinterpret_cast<Accumulators*>(b + kWeights * across_);
    int64_t k = 0;
    do {
      const int depth = smaller<int64_t>(Config::kBlockK, gemm_.k - k);
      const bool last = k + depth == gemm_.k;
      for (int w = 0; w < kWeights; ++w)
        Columns::pack(b + w * across, across, gemm_.b[w], first_column, k, depth);
      for (int i = 0; i < down; ++i) {
        a.pack(gemm_.a[0], first_row + i * kMicroM, k, depth);
        for (int j = 0; j < across; ++j) {
          Accumulators whole[kWeights];
          for (int w = 0; w < kWeights; ++w) {
            Accumulators* const partial = kept + (i * across + j) * kWeights + w;
            multiply(a, b[w * across + j], depth, k ? partial : nullptr,
                     last ? whole[w] : *partial);
          }
          if (last) store(whole, first_row + i * kMicroM, first_column + j * kMicroN);
        }
      }
      k += depth;
    } while (k < gemm_.k);
  }

 private:
  // Even blocks of at most the configured size, cut further until they keep every thread busy.
  void cut(int threads) {
    const int64_t tile_rows = ceil_div(gemm_.m, kMicroM), tile_columns = ceil_div(gemm_.n, kMicroN);
    int64_t rows = ceil_div(gemm_.m, Config::kBlockM), columns = ceil_div(gemm_.n, Config::kBlockN);
    while (true) {
      down_ = ceil_div(tile_rows, rows);
      across_ = ceil_div(tile_columns, columns);
      block_rows_ = ceil_div(tile_rows, down_);
      blocks_ = block_rows_ * ceil_div(tile_columns, across_);
      if (blocks_ * 10 >= round_up(blocks_, threads) * 9 || down_ * across_ == 1) return;
      if (across_ == 1 || (down_ > 1 && down_ * kMicroM > across_ * kMicroN))
        ++rows;
      else
        ++columns;
    }
  }

  // The micro-kernel is never inlined, so that nothing else competes for its registers.
  __attribute__((noinline)) static void multiply(const Rows& a, const Columns& b, int depth,
                                                 const Accumulators* earlier,
                                                 Accumulators& result) {
    Floats accumulators[kMicroM][kVectors];
    for_each_vector([&](int i, int v) {
      accumulators[i][v] = Floats{};
      __builtin_prefetch(&(earlier ? earlier : &result)->values[i][v], 1, 2);
    });
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; ++k) {
      for (unsigned ahead = 0; ahead < sizeof b.values[0]; ahead += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(b.values[k]) + 1024 + ahead);
      for_each_vector([&](int i, int v) { accumulators[i][v] += a.at(i, k) * b.values[k][v]; });
    }
    if (earlier)
      for_each_vector([&](int i, int v) { accumulators[i][v] += earlier->values[i][v]; });
    for_each_vector([&](int i, int v) { result.values[i][v] = accumulators[i][v]; });
  }

  template <class Visit>
  __attribute__((always_inline)) static void for_each_vector(Visit visit) {
#pragma GCC unroll 32
    for (int i = 0; i < kMicroM; ++i)
#pragma GCC unroll 32
      for (int v = 0; v < kVectors; ++v) visit(i, v);
  }

  void store(const Accumulators (&accumulators)[kWeights], int64_t row, int64_t column) const {
    for (int i = 0; i < smaller<int64_t>(kMicroM, gemm_.m - row); ++i) {
      for (int v = 0; v < kVectors && column + v * kLanes < gemm_.n; ++v) {
        const auto in = [&](const MatrixOf<Output>& matrix) {
          return matrix.data + (row + i) * matrix.pitch + column + v * kLanes;
        };
        const int64_t count = gemm_.n - column - v * kLanes;
        Floats value = scalars_.alpha * accumulators[0].values[i][v];
        if constexpr (Config::kLayer == kGated) {
          value = activate<typename Config::Op>(scalars_.activation, value) *
                  (scalars_.alpha * accumulators[1].values[i][v]);
        } else if constexpr (Config::kLayer == kLinear) {
          const auto &bias = gemm_.d[kBias], &residual = gemm_.d[kResidual];
          if (bias.data) value += load_floats<Output>(in(bias), count);
          if (scalars_.activation)
            value = activate<typename Config::Op>(scalars_.activation, value);
          if (residual.data) value += load_floats<Output>(in(residual), count);
        } else if constexpr (Config::kHasOp) {
          Floats inputs[1 + Config::kDs] = {value};
          for (int d = 0; d < Config::kDs; ++d)
            inputs[1 + d] = load_floats<Output>(in(gemm_.d[d]), count);
          value = apply_to_lanes<typename Config::Op, 1 + Config::kDs>(scalars_.op_scale, inputs);
        }
        if (scalars_.beta != 0) value += scalars_.beta * load_floats<Output>(in(gemm_.c), count);
        store_floats<Output>(in(gemm_.c), count, value);
      }
    }
  }

  Problem<Config> gemm_;
  Scalars scalars_;
  int64_t down_ = 0, across_ = 0;  // micro-tiles in a block
  int64_t block_rows_ = 0, blocks_ = 0;
};

}  // namespace gemmery::cpu_gemm
