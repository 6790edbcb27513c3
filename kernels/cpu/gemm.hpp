// Threads take the blocks of one problem after another, with no wait between problems.
#pragma once

#include "common/cpu/product/blocks.hpp"
#include "common/cpu/product/unpacked.hpp"
#include "common/cpu/threads.hpp"
#include "common/options.hpp"
#include "cpu/source.hpp"

namespace gemmery::cpu_gemm {

template <class Config>
class CpuGemm {
  using Product = std::conditional_t<Config::kPacked, Blocks<Config, Source<Config>>,
                                     UnpackedBlocks<Config, Source<Config>>>;

 public:
  // The cost is that of one thread, so that a release's choice, and with it the results' bits, do
  // not depend on the threads. One thread has the largest blocks, and the workspace holds those
  // too.
  static Status plan(const Call& call, Plan& plan) {
    CpuGemm gemm;
    GEMMERY_TRY(gemm.prepare(call, kAnyWorkspace));
    if (!gemm.threads_) return GEMMERY_OK;
    const Product alone({gemm.job_.whole, gemm.job_.scalars}, 1);
    WorkspaceLayout least;
    least.add(alone.bytes());
    plan.workspace_bytes = larger(gemm.workspace_.bytes(), least.bytes());
    plan.cost =
        kInGroups ? 1000 + gemm.work_ / (2 * kLanes) : alone.estimate_cycles() * gemm.job_.members;
    return GEMMERY_OK;
  }

  static Status run(const Call& call) {
    CpuGemm gemm;
    GEMMERY_TRY(gemm.prepare(call, call.workspace_bytes));
    GEMMERY_TRY(gemm.job_.check_ends());
    if (!gemm.threads_) return GEMMERY_OK;
    char* workspace = nullptr;
    GEMMERY_TRY(gemm.workspace_.locate(call, workspace));
    const Job<Config>& job = gemm.job_;
#pragma omp parallel num_threads(gemm.threads_)
    for (int index = 0; index < job.members; ++index) {
      const Product blocks({job.listed ? job.known(index) : job.member(index), job.scalars},
                           gemm.threads_each_);
#pragma omp for schedule(dynamic) nowait
      for (int64_t block = 0; block < blocks.count(); ++block)
        blocks.compute_block(block, workspace + omp_get_thread_num() * gemm.thread_bytes_);
    }
    return GEMMERY_OK;
  }

 private:
  static constexpr bool kInGroups = Config::kBatching == kGrouped;

  Status prepare(const Call& call, uint64_t room) {
    constexpr double kWorkForAThread = 1 << 18;  // with less, waking one costs more than it saves
    GEMMERY_TRY(job_.read(call));
    GEMMERY_TRY(read_options(call.options, nullptr, 0));
    if (job_.empty()) return GEMMERY_OK;
    const int copies = kInGroups ? 1 : job_.members;
    for (int i = 0; i < job_.known_count(); ++i) {
      const Problem<Config> p = job_.known(i);
      work_ +=
          double(round_up(p.m, smaller(Config::kMicroM, 8))) * p.n * p.k * copies * Config::kBs;
    }
    threads_ = smaller<double>(omp_get_max_threads(), 1 + work_ / kWorkForAThread);
    threads_each_ = ceil_div(threads_, copies);
    const Product first({job_.whole, job_.scalars}, threads_each_);
    if (!kInGroups) threads_ = smaller<int64_t>(threads_, first.count() * copies);
    thread_bytes_ = kInGroups ? Product::kMostBytes : first.bytes();
    add_thread_parts(workspace_, room, threads_, thread_bytes_);
    return GEMMERY_OK;
  }

  Job<Config> job_;
  WorkspaceLayout workspace_;
  int threads_ = 0, threads_each_;  // in all, and for one problem
  int64_t thread_bytes_;
  double work_ = 0;  // multiplications
};

}  // namespace gemmery::cpu_gemm
