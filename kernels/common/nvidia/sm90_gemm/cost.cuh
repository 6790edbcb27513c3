// A rough time for a schedule, which dispatch corrects by what was measured on nearby problems.
// The rates are an H100's, in microseconds.
#pragma once

#include <math.h>

#include "common/nvidia/sm90_gemm/layout.cuh"

namespace gemmery::sm90_gemm {

template <class L>
float estimate_microseconds(const Problem<L>& gemm, const TileSchedule& s, int64_t partial_bytes) {
  constexpr float kProductRate = 3.2e6, kIngestRate = 110e3;  // of one SM
  // Blocks that each load a shared line for themselves get it faster than L2's own rate allows.
  constexpr float kL2Rate = L::kClusterSize > 1 ? 7.7e6 : 12e6;
  constexpr float kMemoryRate = 3e6, kPartialRate = 1.5e6;
  constexpr int kSms = 132;
  // Packed weights are the left operand, and take this fraction of the space of 16-bit weights.
  constexpr float kWeightShare = float(L::kRightOffset) / (L::kSlabs * L::Left::kSlabBytes);
  const float rows = L::kLefts * smaller<int64_t>(L::kRows, L::kSwap ? gemm.n : gemm.m);
  const float columns = L::kRights * smaller<int64_t>(L::kColumns, L::kSwap ? gemm.m : gemm.n);
  const float step_bytes = 2 *
                           ((gemm.m + gemm.n * kWeightShare * L::kWeights) * gemm.k / L::kPacking +
                            float(gemm.m) * gemm.n) /
                           s.rows / s.columns / s.steps;

  constexpr int kWidth = L::kRights * L::kColumns;

  // The time of one step, while that many workers are busy.
  const auto step = [&](int busy) {
    const float limits[] = {
        // A narrow wgmma is bound by reading its left operand.
        L::kLefts * L::kRows * larger(kWidth, 32 + kWidth / 2) * L::kDepth / kProductRate,
        (rows * kWeightShare + columns) * L::kDepth * 2 / kIngestRate,
        busy * (rows * kWeightShare * L::kClusterRows + columns * L::kClusterColumns) * L::kDepth *
            2 / kL2Rate,
        busy * step_bytes / kMemoryRate};
    float sum = 0;  // a soft maximum, the 8-norm: limits that are close to each other interfere
    for (float limit : limits) limit *= limit, limit *= limit, sum += limit * limit;
    return busy ? sqrtf(sqrtf(sqrtf(sum))) : 0;
  };
  const int wave = s.clustered ? kSms : s.workers;
  const float waves = s.units() / wave * step(wave) + step(s.units() % wave);
  const float main_loop =
      waves * ceil_div(s.steps, s.splits) + s.stream_share * step(s.stream_workers);
  const float last_store = rows * columns / L::kWeights / 16e3f;
  const float reduction =
      partial_bytes ? (s.clustered ? 0.5f : 1.5f) + partial_bytes / kPartialRate / (1 + s.clustered)
                    : 0;
  // The next launch sets up early only if this one leaves half the SMs idle.
  const float launch = s.workers * L::kClusterSize > kSms / 2 ? 3 : 2.5f;
  return launch + main_loop + last_store + reduction;
}

}  // namespace gemmery::sm90_gemm
