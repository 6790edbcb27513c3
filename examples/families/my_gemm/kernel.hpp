#pragma once

#include "common/gemm.hpp"
#include "common/options.hpp"
#ifdef GEMMERY_GPU
#include "common/gpu/launch.hpp"
#endif

namespace family_my_gemm {

using gemmery::ceil_div;
using gemmery::smaller;
using gemmery::Status;

template <class Config>
GEMMERY_DEVICE float element(const gemmery::Matrix& matrix, bool row_major, int64_t row,
                             int64_t column) {
  const int64_t index = row_major ? row * matrix.pitch + column : column * matrix.pitch + row;
  return widen(typename Config::Element{}, matrix.data[index]);
}

template <class Config>
GEMMERY_DEVICE void compute_tile(const gemmery::Gemm& g, int64_t tile) {
  const int64_t across = ceil_div(g.n, Config::kColumns);
  const int64_t row = tile / across * Config::kRows, column = tile % across * Config::kColumns;
  float sums[Config::kRows][Config::kColumns] = {};
  for (int64_t k = 0; k < g.k; ++k)
    for (int i = 0; i < Config::kRows; ++i)
      for (int j = 0; j < Config::kColumns; ++j)
        sums[i][j] += element<Config>(g.a, Config::kRowMajorA, smaller(row + i, g.m - 1), k) *
                      element<Config>(g.b, Config::kRowMajorB, k, smaller(column + j, g.n - 1));
  for (int i = 0; i < Config::kRows; ++i) {
    for (int j = 0; j < Config::kColumns; ++j) {
      if (row + i >= g.m || column + j >= g.n) continue;
      float value = g.alpha * sums[i][j];
      if (g.beta != 0) value += g.beta * element<Config>(g.c, true, row + i, column + j);
      g.c.data[(row + i) * g.c.pitch + column + j] = narrow(typename Config::Element{}, value);
    }
  }
}

#ifdef GEMMERY_GPU
constexpr unsigned kThreads = 128;

template <class Config>
__global__ void __launch_bounds__(kThreads) compute_tiles(gemmery::Gemm g, int64_t tiles) {
  const int64_t tile = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (tile < tiles) compute_tile<Config>(g, tile);
}
#endif

template <class Config>
struct Gemm {
  // The support check. Decline a call with gemmery::fail(GEMMERY_UNSUPPORTED, "rule: why").
  static Status plan(const gemmery::Call& call, gemmery::Plan& plan) {
    gemmery::Gemm g;
    GEMMERY_TRY(gemmery::read_gemm<Config>(call, g));
    plan.cost = 1 + float(g.m) * g.n * g.k;  // anything that is roughly proportional to the time
    return gemmery::read_options(call.options, nullptr, 0);
  }

  static Status run(const gemmery::Call& call) {
    gemmery::Gemm g;
    GEMMERY_TRY(gemmery::read_gemm<Config>(call, g));
    if (g.empty()) return GEMMERY_OK;
    const int64_t tiles = ceil_div(g.m, Config::kRows) * ceil_div(g.n, Config::kColumns);
#ifdef GEMMERY_GPU
    const unsigned blocks = ceil_div(tiles, kThreads);
    return gemmery::gpu::launch(compute_tiles<Config>, {blocks, kThreads, call.stream}, g, tiles);
#else
#pragma omp parallel for
    for (int64_t tile = 0; tile < tiles; ++tile) compute_tile<Config>(g, tile);
    return GEMMERY_OK;
#endif
  }
};

}  // namespace family_my_gemm
