// Shares a convolution out among OpenMP's threads: blocks of each group's product, or rows.
#pragma once

#include "common/cpu/product/blocks.hpp"
#include "common/cpu/threads.hpp"
#include "common/options.hpp"
#include "cpu_conv/narrow.hpp"

namespace gemmery::cpu_conv {

template <class Config, class Arguments>
class CpuConv {
  using Element = typename Config::Element;
  using Product = Blocks<Config, Group<Element>>;
  using Narrow = NarrowGroups<Element>;

 public:
  // The cost is that of one thread, so that a release's choice does not depend on the threads.
  static Status plan(const Arguments& arguments, const Call& call, Plan& plan) {
    CpuConv own;
    GEMMERY_TRY(own.prepare(arguments, call, kAnyWorkspace));
    const Conv& conv = own.conv_;
    plan.workspace_bytes = own.workspace_.bytes();
    plan.cost = Narrow::suits(conv) ? Narrow(conv).estimate_cycles()
                                    : Product({conv, 0}, 1).estimate_cycles() * conv.groups;
    return GEMMERY_OK;
  }

  static Status run(const Arguments& arguments, const Call& call) {
    CpuConv own;
    GEMMERY_TRY(own.prepare(arguments, call, call.workspace_bytes));
    char* workspace = nullptr;
    GEMMERY_TRY(own.workspace_.locate(call, workspace));
    Narrow::suits(own.conv_) ? own.run_rows(workspace) : own.run_blocks(workspace);
    return GEMMERY_OK;
  }

 private:
  Status prepare(const Arguments& arguments, const Call& call, uint64_t room) {
    constexpr double kWorkForAThread = 1 << 18;  // With less, waking one costs more than it saves.
    GEMMERY_TRY(conv_.read(arguments));
    const double work = conv_.products() / conv_.outputs * larger(conv_.outputs, 4);
    threads_ = smaller<double>(omp_get_max_threads(), 1 + work / kWorkForAThread);
    if (Narrow::suits(conv_)) {
      workspace_.add(Narrow(conv_).weight_bytes());
    } else {
      thread_bytes_ = Product({conv_, 0}, 1).bytes();  // One thread has the largest blocks.
      add_thread_parts(workspace_, room, threads_, thread_bytes_);
    }
    return read_options(call.options, nullptr, 0);
  }

  void run_blocks(char* workspace) const {
    const int threads_each = ceil_div(threads_, conv_.groups);
#pragma omp parallel num_threads(threads_)
    for (int group = 0; group < conv_.groups; ++group) {
      const Product blocks({conv_, group}, threads_each);
#pragma omp for schedule(dynamic) nowait
      for (int64_t block = 0; block < blocks.count(); ++block)
        blocks.compute_block(block, workspace + omp_get_thread_num() * thread_bytes_);
    }
  }

  void run_rows(char* workspace) const {
    const Narrow narrow(conv_);
    Floats* const weights = reinterpret_cast<Floats*>(workspace);
    const int height = conv_.down.outputs;
#pragma omp parallel num_threads(threads_)
    {
#pragma omp for
      for (int vector = 0; vector < narrow.vectors(); ++vector)
        narrow.pack_weights(vector, weights);
#pragma omp for schedule(guided)
      for (int line = 0; line < conv_.batch * height; ++line)
        narrow.compute_row(line / height, line % height, weights);
    }
  }

  Conv conv_;
  WorkspaceLayout workspace_;
  int threads_;
  int64_t thread_bytes_;
};

}  // namespace gemmery::cpu_conv
