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

  const int wave = s.clustered ? workers : s.workers;
  const int waves = s.units() / wave, left = s.units() % wave;
  const int streamed = s.rows * s.columns * s.members - s.unit_tiles;
  const int turns = waves + (left + streamed > 0), turn_steps = ceil_div(s.steps, s.splits);

  // What limits a step. A narrow wgmma is bound by reading shared memory.
  constexpr float kProduct = kSlabs * kHeight / 64 * larger(2 * kWidth, 64 + kWidth) / kClock;
  // Between tiles the tensor cores wait. A C that TMA cannot address is stored element by element.
  const float store = 0.0093f + 0.0127f * (L::kConsumers == 1) + 0.1f * (gemm.n % 8 > 0);
  const float pause =
      0.38f + !L::kPingPong * (0.29f + store * kOutputs) + 0.0175f * L::kSwap * kOutputs;
  // TMA is far slower at lines that start in the middle of a sector.
  const bool straddles = !L::kPacksWeights && gemm.a[0].bytes().pitch % 32 == 16;
  const float straddling =
      straddles * 3.3f * (rows / L::kClusterColumns + columns / L::kClusterRows);
  const float ingest = 0.034f + kSlabs * (lines + straddling) / kClock;
  // Neighbouring blocks load the same right operand, and get it faster than L2's own rate allows.
  const bool shares = L::kClusterSize == 1 && !s.clustered && !s.stream_workers;
  const float l2 =
      kSlabs * 8.5e-6f *
      (rows * kWeightShare * L::kClusterRows + columns * (L::kClusterColumns - 0.67f * shares));
  // Memory takes long runs of C faster than short ones.
  constexpr float kWriting = 0.9f + 29.f / (L::kSwap ? kHeight : kWidth) + 0.26f * L::kPingPong;
  const float elements = (gemm.m + gemm.n * kWeightShare * L::kWeights) * gemm.k / L::kPacking +
                         kWriting * gemm.m * gemm.n;
  const float memory = 2 * elements / s.rows / s.columns / s.steps / 3.11e6f;
  // A soft maximum, since limits that are close interfere. A busy chip lowers its clock.
  const auto step = [&](int busy) {
    const float throttled =
        kProduct * (1 + 0.2f * busy / workers) + pause * (turns - 1) / turns / turn_steps;
    const float limits[] = {throttled, ingest, 0.97f / L::kStages, busy * l2, busy * memory};
    float sum = 0;
    for (float limit : limits) limit *= limit, sum += limit * limit;
    return busy ? sqrtf(sqrtf(sum)) : 0;
  };

  const float loop = (waves * step(wave) + step(left)) * turn_steps +
                     (s.stream_share + (s.stream_longer > 0)) * step(s.stream_workers);
  const int last_tiles = (left + streamed ? left + streamed : wave) * L::kClusterSize;
  const float stores =
      (0.042f + 0.0175f * L::kSwap) * kOutputs + last_tiles * rows * columns / 5e6f;
  float reduction = 0;
  if (s.clustered)
    reduction =
        turns * (0.38f + 0.11f * kOutputs * (s.splits - 1) / smaller(s.splits, L::kTileWarps));
  else if (s.stream_workers)
    reduction = 1.08f + 0.063f * kOutputs * (ceil_div(s.stream_workers, streamed) - 1) +
                partial_bytes / 8e6f;
  else if (s.splits > 1)
    reduction = 0.9f + partial_bytes / 1.74e6f;
  return 3.22f + 0.00053f * kSlabs * lines + loop + stores + reduction;
}

}  // namespace gemmery::sm90_gemm
