// Threads take blocks of C. A block's sums stay in fp32 until all of K is done, and round once.
#pragma once

#include <omp.h>

#include "common/options.hpp"
#include "cpu/panels.hpp"

namespace gemmery::cpu {

template <class Config>
class CpuGemm {
  using Element = typename Config::Element;
  using Rows = RowPanel<Config>;
  using Columns = ColumnPanel<Config>;
  static constexpr int kMicroM = Config::kMicroM, kMicroN = Columns::kColumns;
  static constexpr int kVectors = Config::kMicroVectors;

  struct Sums {
    Floats values[kMicroM][kVectors];
  };

 public:
  static Status plan(const Call& call, Plan& plan) {
    CpuGemm job;
    GEMMERY_TRY(job.prepare(call));
    plan.workspace_bytes = job.workspace_.bytes();
    if (!job.gemm_.empty()) plan.cost = job.estimate_cycles();
    return GEMMERY_OK;
  }

  static Status run(const Call& call) {
    CpuGemm job;
    GEMMERY_TRY(job.prepare(call));
    if (job.gemm_.empty()) return GEMMERY_OK;
    char* workspace = nullptr;
    GEMMERY_TRY(job.workspace_.locate(call, workspace));
#pragma omp parallel for schedule(dynamic) num_threads(job.threads_)
    for (int64_t block = 0; block < job.blocks_; ++block)
      job.compute_block(block, workspace + omp_get_thread_num() * job.thread_bytes_);
    return GEMMERY_OK;
  }

 private:
  Status prepare(const Call& call) {
    GEMMERY_TRY(read_gemm<Config>(call, gemm_));
    GEMMERY_TRY(read_options(call.options, nullptr, 0));
    if (gemm_.empty()) return GEMMERY_OK;
    constexpr double kWorkForAThread = 1 << 18;  // with less, waking one costs more than it saves
    const double work = double(round_up(gemm_.m, kMicroM)) * gemm_.n * gemm_.k;
    threads_ = smaller<double>(omp_get_max_threads(), 1 + work / kWorkForAThread);
    cut_into_blocks();
    threads_ = smaller<int64_t>(threads_, blocks_);
    thread_bytes_ = sizeof(Rows) + across_ * sizeof(Columns);
    if (gemm_.k > Config::kBlockK) thread_bytes_ += down_ * across_ * sizeof(Sums);
    workspace_.add(threads_ * thread_bytes_);
    return GEMMERY_OK;
  }

  // Even blocks of at most the configured size, cut further until they keep every thread busy.
  void cut_into_blocks() {
    const int64_t tile_rows = ceil_div(gemm_.m, kMicroM), tile_columns = ceil_div(gemm_.n, kMicroN);
    int64_t rows = ceil_div(gemm_.m, Config::kBlockM), columns = ceil_div(gemm_.n, Config::kBlockN);
    while (true) {
      down_ = ceil_div(tile_rows, rows);
      across_ = ceil_div(tile_columns, columns);
      block_rows_ = ceil_div(tile_rows, down_);
      blocks_ = block_rows_ * ceil_div(tile_columns, across_);
      if (blocks_ * 10 >= round_up(blocks_, threads_) * 9 || down_ * across_ == 1) return;
      if (across_ == 1 || (down_ > 1 && down_ * kMicroM > across_ * kMicroN))
        ++rows;
      else
        ++columns;
    }
  }

  float estimate_cycles() const {
    const float m = down_ * kMicroM, n = across_ * kMicroN;
    const float each_k = m * n / (2 * kLanes) + (m + n) * 8 / kLanes;
    return 1000 + ceil_div(blocks_, threads_) * (each_k * gemm_.k + m * n * 8 / kLanes);
  }

  void compute_block(int64_t block, char* workspace) const {
    const int64_t first_row = block % block_rows_ * down_ * kMicroM;
    const int64_t first_column = block / block_rows_ * across_ * kMicroN;
    const int down = smaller(down_, ceil_div(gemm_.m - first_row, kMicroM));
    const int across = smaller(across_, ceil_div(gemm_.n - first_column, kMicroN));
    Rows& a = *reinterpret_cast<Rows*>(workspace);
    Columns* const b = reinterpret_cast<Columns*>(&a + 1);
    Sums* const kept = reinterpret_cast<Sums*>(b + across_);
    int64_t k = 0;
    do {
      const int depth = smaller<int64_t>(Config::kBlockK, gemm_.k - k);
      const bool last = k + depth == gemm_.k;
      Columns::pack(b, across, gemm_.b, first_column, k, depth);
      for (int i = 0; i < down; ++i) {
        a.pack(gemm_.a, first_row + i * kMicroM, k, depth);
        for (int j = 0; j < across; ++j) {
          Sums whole, *const partial = kept + i * across + j;
          multiply(a, b[j], depth, k ? partial : nullptr, last ? whole : *partial);
          if (last) store(whole, first_row + i * kMicroM, first_column + j * kMicroN);
        }
      }
      k += depth;
    } while (k < gemm_.k);
  }

  // The micro-kernel. Out of line, so that nothing else competes for its registers.
  __attribute__((noinline)) static void multiply(const Rows& a, const Columns& b, int depth,
                                                 const Sums* earlier, Sums& result) {
    Floats sums[kMicroM][kVectors];
    for_each_vector([&](int i, int v) {
      sums[i][v] = Floats{};
      __builtin_prefetch(&(earlier ? earlier : &result)->values[i][v], 1, 2);
    });
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; ++k) {
      for (unsigned ahead = 0; ahead < sizeof b.values[0]; ahead += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(b.values[k]) + 1024 + ahead);
      for_each_vector([&](int i, int v) { sums[i][v] += a.at(i, k) * b.values[k][v]; });
    }
    if (earlier) for_each_vector([&](int i, int v) { sums[i][v] += earlier->values[i][v]; });
    for_each_vector([&](int i, int v) { result.values[i][v] = sums[i][v]; });
  }

  template <class Visit>
  __attribute__((always_inline)) static void for_each_vector(Visit visit) {
#pragma GCC unroll 32
    for (int i = 0; i < kMicroM; ++i)
#pragma GCC unroll 32
      for (int v = 0; v < kVectors; ++v) visit(i, v);
  }

  void store(const Sums& sums, int64_t row, int64_t column) const {
    const int rows = smaller<int64_t>(kMicroM, gemm_.m - row);
    for (int i = 0; i < rows; ++i) {
      for (int v = 0; v < kVectors && column + v * kLanes < gemm_.n; ++v) {
        uint16_t* const to = gemm_.c.data + (row + i) * gemm_.c.pitch + column + v * kLanes;
        const int64_t count = gemm_.n - column - v * kLanes;
        Floats value = gemm_.alpha * sums.values[i][v];
        if (gemm_.beta != 0) value += gemm_.beta * load_floats<Element>(to, count);
        store_floats<Element>(to, count, value);
      }
    }
  }

  Gemm gemm_;
  WorkspaceLayout workspace_;
  int threads_;
  int64_t down_, across_;  // micro-tiles in a block
  int64_t block_rows_, blocks_, thread_bytes_;
};

}  // namespace gemmery::cpu
