// A rough time for a schedule, which dispatch corrects by what was measured on nearby problems.
// The rates are an H100's, in microseconds.
#pragma once

#include <math.h>

#include "hopper/layout.cuh"

namespace gemmery::hopper {

template <class L>
float estimate_microseconds(const Gemm& gemm, const TileSchedule& s, int64_t partial_bytes) {
  constexpr float kProductRate = 3.2e6, kIngestRate = 88e3;  // of one multiprocessor
  constexpr float kL2Rate = 7.7e6, kMemoryRate = 3e6, kPartialRate = 1.5e6;
  const float rows = smaller<int64_t>(L::kRows, L::kSwap ? gemm.n : gemm.m);
  const float columns = smaller<int64_t>(L::kColumns, L::kSwap ? gemm.m : gemm.n);
  const float waves = ceil_div(s.units(), s.workers);
  const float steps = waves * ceil_div(s.steps, s.splits) + s.stream_share;
  const float all_steps = float(s.rows) * s.columns * s.steps * L::kClusterSize;

  const float limits[] = {
      steps * L::kRows * L::kColumns * L::kDepth / kProductRate,
      steps * (rows + columns) * L::kDepth * 2 / kIngestRate,
      all_steps * (rows / L::kClusterColumns + columns / L::kClusterRows) * L::kDepth * 2 / kL2Rate,
      2.f * (gemm.m * gemm.k + gemm.n * gemm.k + gemm.m * gemm.n) / kMemoryRate};
  double sum = 0;  // a soft maximum: limits that are close to each other interfere
  for (const float limit : limits) sum += pow(limit, 8);
  const float last_store = rows * columns / 16e3f;
  const float reduction = partial_bytes ? 1.5f + partial_bytes / kPartialRate : 0;
  return 2 + pow(sum, 0.125) + last_store + reduction;
}

}  // namespace gemmery::hopper
