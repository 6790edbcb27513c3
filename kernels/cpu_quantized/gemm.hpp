// For one block of tokens after another, the threads reorder it and then share out the tiles.
#pragma once

#include "common/cpu/threads.hpp"
#include "common/options.hpp"
#include "cpu_quantized/tile.hpp"

namespace gemmery::cpu_quantized {

template <class C>
class QuantizedGemm {
 public:
  static Status plan(const Call& call, Plan& plan) {
    QuantizedGemm gemm;
    GEMMERY_TRY(gemm.prepare(call, cpu::kAnyWorkspace));
    plan.workspace_bytes = gemm.workspace_.bytes();
    plan.cost = gemm.cycles_;
    return GEMMERY_OK;
  }

  static Status run(const Call& call) {
    QuantizedGemm gemm;
    GEMMERY_TRY(gemm.prepare(call, call.workspace_bytes));
    if (gemm.job_.empty()) return GEMMERY_OK;
    char* workspace = nullptr;
    GEMMERY_TRY(gemm.workspace_.locate(call, workspace));
#pragma omp parallel num_threads(gemm.threads_)
    gemm.work(reinterpret_cast<Tile<C>*>(workspace + gemm.tiles_offset_)[omp_get_thread_num()],
              reinterpret_cast<Floats*>(workspace));
    return GEMMERY_OK;
  }

 private:
  Status prepare(const Call& call, uint64_t room) {
    constexpr double kCyclesForAThread = 1 << 14;  // With less, waking one does not pay.
    constexpr int kTokensLikeUnpacking = 4;        // Unpacking takes about as long as these.
    GEMMERY_TRY(job_.read(call));
    GEMMERY_TRY(read_options(call.options, nullptr, 0));
    if (job_.empty()) return GEMMERY_OK;
    const Problem<C>& p = job_.whole;
    tiles_ = ceil_div(p.n, packed::kTileRows);
    const double tokens = p.m + kTokensLikeUnpacking * ceil_div(p.m, C::kBlockM);
    const double cycles = tokens * C::kBs * tiles_ * packed::kTileRows * Tile<C>::stride_of(p.k);
    threads_ =
        smaller<double>(smaller(omp_get_max_threads(), tiles_), 1 + cycles / kCyclesForAThread);
    cycles_ = 1000 + cycles;  // for one thread, so that a release's choice does not depend on them
    workspace_.add(smaller(p.m, C::kBlockM) * Tile<C>::stride_of(p.k) * sizeof(Floats));
    tiles_offset_ = cpu::add_thread_parts(workspace_, room, threads_, sizeof(Tile<C>));
    return GEMMERY_OK;
  }

  void work(Tile<C>& own, Floats* x) const {
    const Problem<C>& p = job_.whole;
    for (int first = 0; first < p.m; first += C::kBlockM) {
      const int count = smaller(C::kBlockM, p.m - first);
#pragma omp for
      for (int i = 0; i < count; ++i)
        Tile<C>::reorder(p.a[0].data + (first + i) * p.a[0].pitch, p.k,
                         x + i * Tile<C>::stride_of(p.k));
#pragma omp for schedule(dynamic)
      for (int tile = 0; tile < tiles_; ++tile) own.compute(job_, tile, x, first, count);
    }
  }

  Job<C> job_;
  WorkspaceLayout workspace_;
  uint64_t tiles_offset_ = 0;
  int tiles_ = 0, threads_ = 0;
  float cycles_ = 1;
};

}  // namespace gemmery::cpu_quantized
