// A rough time for a schedule, which dispatch corrects by what was measured on nearby problems.
// It is an H100's, in microseconds. hopper/estimate.py has the same model, for uncompiled kernels.
#pragma once

#include <math.h>

#include "common/nvidia/sm90_gemm/layout.cuh"

namespace gemmery::sm90_gemm {

template <class L>
float estimate_microseconds(const Problem<L>& gemm, const TileSchedule& s, int64_t partial_bytes) {
  constexpr float kClock = 1980, kSlabs = L::kSlabs;
  // The SMs that clusters of each size fill, since a cluster must lie within one group of SMs.
  constexpr int kClusteredSms[] = {132, 132, 132, 117, 120, 110, 96, 98, 112};
  // Packed weights are the left operand, and take this fraction of the space of 16-bit weights.
  constexpr float kWeightShare = float(L::kRightOffset) / (L::kSlabs * L::Left::kSlabBytes);
  constexpr int kHeight = L::kLefts * L::kRows, kWidth = L::kRights * L::kColumns;
  constexpr float kOutputs = kHeight * kWidth / 1e3f;
  const float rows = L::kLefts * smaller<int64_t>(L::kRows, L::kSwap ? gemm.n : gemm.m);
  const float columns = L::kRights * smaller<int64_t>(L::kColumns, L::kSwap ? gemm.m : gemm.n);
  const float lines = rows * kWeightShare + columns;
  const int workers = kClusteredSms[s.clustered ? s.splits : L::kClusterSize] / L::kClusterSize;

  // What limits a step. A narrow wgmma is bound by reading shared memory.
  constexpr float kProduct = kSlabs * kHeight / 64 * larger(2 * kWidth, 64 + kWidth) / kClock;
  const float ingest = 0.03f + kSlabs * lines / kClock;
  // Neighbouring blocks load the same right operand, and get it faster than L2's own rate allows.
  const bool shares = L::kClusterSize == 1 && !s.clustered && !s.stream_workers;
  const float l2 =
      kSlabs * 9e-6f *
      (rows * kWeightShare * L::kClusterRows + columns * (L::kClusterColumns - 0.55f * shares));
  const float elements = (gemm.m + gemm.n * kWeightShare * L::kWeights) * gemm.k / L::kPacking +
                         float(gemm.m) * gemm.n;
  const float memory =
      2 * elements / s.rows / s.columns / s.steps * (1 + 0.033f / kSlabs) / 3.19e6f;
  // A soft maximum, since limits that are close interfere. A busy chip lowers its clock.
  const auto step = [&](int busy) {
    const float throttled = kProduct * (1 + 0.21f * busy / workers);
    float sum = 0;
    const float limits[] = {throttled, ingest, 0.97f / L::kStages, busy * l2, busy * memory};
    for (float limit : limits) limit *= limit, sum += limit * limit;
    return busy ? sqrtf(sqrtf(sum)) : 0;
  };

  const int wave = s.clustered ? workers : s.workers;
  const int waves = s.units() / wave, left = s.units() % wave;
  const int streamed = s.rows * s.columns * s.members - s.unit_tiles;
  const float loop = (waves * step(wave) + step(left)) * ceil_div(s.steps, s.splits) +
                     (s.stream_share + (s.stream_longer > 0)) * step(s.stream_workers);

  const int turns = waves + (left + streamed > 0), last = left + streamed ? left + streamed : wave;
  // A C that TMA cannot address is stored element by element.
  const float store = 0.0026f + 0.008f * (L::kConsumers == 1) + 0.1f * (gemm.n % 8 > 0);
  const float stores = (turns - 1) * !L::kPingPong * (0.32f + store * kOutputs) +
                       (0.044f + 0.016f * L::kSwap * turns) * kOutputs +
                       last * L::kClusterSize * rows * columns / 7.7e6f;

  float reduction = 0;
  if (s.clustered)
    reduction =
        turns * (0.35f + 0.11f * kOutputs * (s.splits - 1) / smaller(s.splits, L::kTileWarps));
  else if (s.stream_workers)
    reduction = 1.06f + 0.061f * kOutputs * (ceil_div(s.stream_workers, streamed) - 1) +
                partial_bytes / 5.7e6f;
  else if (s.splits > 1)
    reduction = 0.92f + partial_bytes / 1.74e6f;
  return 3.3f + 0.00062f * kSlabs * lines + loop + stores + reduction;
}

}  // namespace gemmery::sm90_gemm
