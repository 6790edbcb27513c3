// A rough time for a schedule, which dispatch scales by what was measured on nearby problems.
#pragma once

#include "hopper/layout.cuh"

namespace gemmery::hopper {

template <class L>
float estimate_microseconds(const Gemm& gemm, const TileSchedule& s) {
  const float waves = ceil_div(s.units(), s.workers);
  const float steps = waves * ceil_div(s.steps, s.splits) + s.stream_share;
  const float multiply = steps * L::kRows * L::kColumns * L::kDepth / 3.2e6f;
  const float memory = 2.f * (gemm.m * gemm.k + gemm.n * gemm.k + gemm.m * gemm.n) / 3e6f;
  return 2 + larger(multiply, memory);
}

}  // namespace gemmery::hopper
