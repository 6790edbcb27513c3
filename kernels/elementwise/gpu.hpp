// A block takes a piece of one line. Each thread loads all its runs before it uses the first.
#pragma once

#include "common/gpu/launch.hpp"
#include "elementwise/call.hpp"

namespace gemmery::elementwise {

// 16 bytes of the wider type, so that neighbouring lanes touch neighbouring memory on both sides.
template <class Config>
constexpr int kRunLength =
    16 / larger(sizeof(typename Config::Element::Bits), sizeof(typename Config::Output::Bits));

template <class Config, int kCount, int kRuns>
GEMMERY_DEVICE void map_runs(const Operands<Config>& o, int64_t line, int64_t first) {
  using In = Run<typename Config::Element, kCount>;
  using Out = Run<typename Config::Output, kCount>;
  In runs[kRuns][Config::kInputs];
  GEMMERY_UNROLL
  for (int index = 0; index < kRuns * Config::kInputs; ++index) {
    const int run = index / Config::kInputs, i = index % Config::kInputs;
    runs[run][i] = reinterpret_cast<const In*>(o.inputs[i].data + line * o.inputs[i].pitch +
                                               first)[run * Config::kThreads];
  }
  GEMMERY_UNROLL
  for (int run = 0; run < kRuns; ++run) {
    float results[kCount];
    GEMMERY_UNROLL
    for (int x = 0; x < kCount; ++x) {
      float values[Config::kInputs];
      GEMMERY_UNROLL
      for (int i = 0; i < Config::kInputs; ++i) values[i] = runs[run][i][x];
      results[x] = apply<typename Config::Op, Config::kInputs>(1, values);
    }
    reinterpret_cast<Out*>(o.output.data + line * o.output.pitch + first)[run * Config::kThreads] =
        Out::rounded(results);
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads)
    map_pieces(const Operands<Config> o, unsigned pieces, bool aligned) {
  constexpr int kCount = kRunLength<Config>, kPiece = Config::kThreads * Config::kRuns * kCount;
  const int64_t line = blockIdx.x / pieces, first = int64_t(blockIdx.x % pieces) * kPiece;
  const int64_t end = smaller(first + kPiece, o.output.length);
  if (aligned && end - first == kPiece) {
    map_runs<Config, kCount, Config::kRuns>(o, line, first + threadIdx.x * kCount);
    return;
  }
  for (int64_t x = first + threadIdx.x; x < end; x += Config::kThreads)
    map_runs<Config, 1, 1>(o, line, x);
}

template <class Config>
struct Elementwise {
  static Status plan(const Call& call, Plan& plan) {
    Operands<Config> operands;
    GEMMERY_TRY(operands.read(call));
    plan.cost = 1e6f + operands.elements();
    if (operands.output.lines * pieces(operands) <= UINT32_MAX / Config::kThreads)
      return GEMMERY_OK;
    return fail(GEMMERY_UNSUPPORTED, "extent: it would take more than 2^32 threads");
  }

  static Status run(const Call& call) {
    Plan checked;
    GEMMERY_TRY(plan(call, checked));
    Operands<Config> o;
    o.read(call);
    if (o.elements() == 0) return GEMMERY_OK;
    bool aligned = o.output.starts_aligned(kRunLength<Config>);
    for (const auto& input : o.inputs)
      aligned = aligned && input.starts_aligned(kRunLength<Config>);
    const unsigned blocks = o.output.lines * pieces(o);
    return gpu::launch(map_pieces<Config>, {blocks, Config::kThreads, call.stream}, o, pieces(o),
                       aligned);
  }

 private:
  static int64_t pieces(const Operands<Config>& o) {
    return ceil_div(o.output.length, Config::kThreads * Config::kRuns * kRunLength<Config>);
  }
};

}  // namespace gemmery::elementwise
