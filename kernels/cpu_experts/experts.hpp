// The slots are sorted by expert, and all the threads work on one block of an expert's at a time.
// Each token's sum goes by expert, so its bits do not depend on the threads.
#pragma once

#include "common/cpu/threads.hpp"
#include "common/cpu/vector.hpp"
#include "common/options.hpp"
#include "cpu_experts/operands.hpp"

namespace gemmery::cpu_experts {

using cpu::Floats;
using cpu::kLanes;

template <class C, class Product, class Arguments>
class CpuExperts {
  using Element = typename C::Element;
  static constexpr int64_t kThreadBytes = round_up(Product::kThreadBytes, 64);

 public:
  static Status plan(const Arguments& arguments, const Call& call, Plan& plan) {
    CpuExperts layer;
    GEMMERY_TRY(layer.prepare(arguments, call));
    plan.workspace_bytes = layer.lay_out(nullptr, cpu::kAnyWorkspace).bytes();
    plan.cost = 1000 + layer.cycles_;
    return GEMMERY_OK;
  }

  static Status run(const Arguments& arguments, const Call& call) {
    CpuExperts layer;
    GEMMERY_TRY(layer.prepare(arguments, call));
    GEMMERY_TRY(layer.call_.check_indices());
    char* workspace = nullptr;
    GEMMERY_TRY(layer.lay_out(nullptr, call.workspace_bytes).locate(call, workspace));
    layer.lay_out(workspace, call.workspace_bytes);
    layer.sort_slots();
#pragma omp parallel num_threads(layer.threads_)
    layer.work();
    return GEMMERY_OK;
  }

 private:
  Status prepare(const Arguments& arguments, const Call& call) {
    constexpr double kCyclesForAThread = 1 << 15;  // of one expert; with less, the waits cost more
    constexpr int kSlotsLikeReading = 4;           // Reading the weights takes as long as these.
    GEMMERY_TRY(call_.template read<C>(arguments));
    GEMMERY_TRY(read_options(call.options, nullptr, 0));
    const double used = smaller(call_.experts, call_.slots());
    cycles_ =
        (call_.slots() + kSlotsLikeReading * used) * 3 * call_.hidden * call_.intermediate / kLanes;
    threads_ = smaller<double>(omp_get_max_threads(), 1 + cycles_ / used / kCyclesForAThread);
    return GEMMERY_OK;
  }

  WorkspaceLayout lay_out(char* base, uint64_t room) {
    WorkspaceLayout layout;
    const auto at = [&](uint64_t offset) { return reinterpret_cast<uintptr_t>(base) + offset; };
    const auto place = [&](auto*& array, int64_t count) {
      array = decltype(+array)(at(layout.add(count * sizeof *array)));
    };
    const int64_t rows = smaller(call_.slots(), C::kBlockM);
    const int depth = larger(call_.hidden, call_.intermediate);
    place(ends_, call_.experts), place(slots_, call_.slots());
    place(sums_, int64_t(call_.tokens) * call_.hidden);
    place(rows_, rows * depth);
    place(results_, rows * Operands::stride_of(larger(call_.hidden, 2 * call_.intermediate)));
    place(shared_, Product::shared_bytes(rows, depth));
    parts_ =
        reinterpret_cast<char*>(at(cpu::add_thread_parts(layout, room, threads_, kThreadBytes)));
    return layout;
  }

  void sort_slots() const {
    const auto for_each_slot = [&](auto visit) {
      for (int token = 0; token < call_.tokens; ++token)
        for (int choice = 0; choice < call_.top_k; ++choice)
          if (const int expert = call_.expert(token, choice); expert >= 0)
            visit(token * call_.top_k + choice, expert);
    };
    memset(ends_, 0, call_.experts * sizeof *ends_);
    for_each_slot([&](int, int expert) { ++ends_[expert]; });
    for (int expert = 0, start = 0; expert < call_.experts; ++expert)
      start += std::exchange(ends_[expert], start);
    for_each_slot([&](int slot, int expert) { slots_[ends_[expert]++] = slot; });
  }

  void work() const {
    const int64_t hidden = call_.hidden;
#pragma omp for
    for (int token = 0; token < call_.tokens; ++token)
      memset(sums_ + token * hidden, 0, hidden * sizeof *sums_);
    for (int expert = 0, first = 0; expert < call_.experts; first = ends_[expert++])
      for (; first < ends_[expert]; first += C::kBlockM)
        add_block(expert, slots_ + first, smaller(C::kBlockM, ends_[expert] - first));
#pragma omp for
    for (int token = 0; token < call_.tokens; ++token)
      for (int64_t i = 0; i < hidden; i += kLanes)
        cpu::store_floats<Element>(call_.out.at(token, i), hidden - i,
                                   cpu::load_floats<Fp32>(sums_ + token * hidden + i, hidden - i));
  }

  void add_block(int expert, const int* slots, int count) const {
    constexpr int kColumnsOfATask = 256;
    const int64_t hidden = call_.hidden;
    char* const own = parts_ + omp_get_thread_num() * kThreadBytes;
    const Operands first = {call_.gate_up, expert, count, rows_, results_, shared_, own};
    const Operands second = {call_.down, expert, count, rows_, results_, shared_, own};
#pragma omp for
    for (int i = 0; i < count; ++i)
      memcpy(rows_ + i * hidden, call_.x.at(slots[i] / call_.top_k), hidden * sizeof *rows_);
    Product::multiply(first);
#pragma omp for
    for (int i = 0; i < count; ++i)
      activate(expert, results_ + i * first.stride(), rows_ + int64_t(i) * call_.intermediate);
    Product::multiply(second);
    // Two slots may have one token, so the threads share out the columns.
#pragma omp for
    for (int64_t column = 0; column < hidden; column += kColumnsOfATask)
      for (int i = 0; i < count; ++i)
        add_result(expert, slots[i], results_ + i * second.stride(), column,
                   smaller(column + kColumnsOfATask, hidden));
  }

  template <class Biases>
  static Floats biased(const float* row, const Biases& biases, int expert, int64_t i, int64_t end) {
    const Floats values = cpu::load_floats<Fp32>(row + i, end - i);
    if (!biases.is_given()) return values;
    return values + cpu::load_floats<Element>(biases.at(expert, i), end - i);
  }

  void activate(int expert, const float* row, uint16_t* to) const {
    const int width = call_.intermediate;
    for (int i = 0; i < width; i += kLanes) {
      const int first = call_.interleaved ? 2 * i : i;
      const int second = smaller(first + (call_.interleaved ? kLanes : width), 2 * width);
      const Floats both[] = {biased(row, call_.gate_up_bias, expert, first, 2 * width),
                             biased(row, call_.gate_up_bias, expert, second, 2 * width)};
      float given[2 * kLanes], gates[kLanes], ups[kLanes];
      memcpy(given, both, sizeof both);
      for (int lane = 0; lane < kLanes; ++lane) {
        gates[lane] = call_.interleaved ? given[2 * lane] : given[lane];
        ups[lane] = call_.interleaved ? given[2 * lane + 1] : given[kLanes + lane];
      }
      call_.gating.template apply<kLanes>(gates, ups);
      cpu::store_floats<Element>(to + i, width - i, cpu::load_floats<Fp32>(gates, kLanes));
    }
  }

  void add_result(int expert, int slot, const float* row, int64_t first, int64_t end) const {
    const int token = slot / call_.top_k;
    const float weight = call_.weight(token, slot % call_.top_k);
    float* const sums = sums_ + int64_t(token) * call_.hidden;
    for (int64_t i = first; i < end; i += kLanes)
      cpu::store_floats<Fp32>(sums + i, end - i,
                              cpu::load_floats<Fp32>(sums + i, end - i) +
                                  weight * biased(row, call_.down_bias, expert, i, end));
  }

  Experts<Element> call_;
  double cycles_;
  int threads_;
  int *ends_, *slots_;  // of each expert's stretch of the sorted slots, and those slots
  float *sums_, *results_;
  uint16_t* rows_;  // a block's tokens, and then its activations
  char *shared_, *parts_;
};

}  // namespace gemmery::cpu_experts
