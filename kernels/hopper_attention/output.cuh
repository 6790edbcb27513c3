// Writes a consumer's accumulators to the output, or to partial results if the keys are split.
#pragma once

#include "hopper_attention/softmax.cuh"

namespace gemmery::hopper_attention {

struct Row {
  int sequence, token, head;
  bool exists;
};

GEMMERY_DEVICE void store_lse(const Attention& call, const Row& row, float largest, float sum) {
  if (call.lse.data)
    *call.lse.at(row.sequence, row.head, row.token) =
        sum == 0 ? minus_infinity() : largest * call.scale + __logf(sum);
}

// A row with no key may hold NaN, so it is set to zero rather than multiplied by zero.
template <class Element>
GEMMERY_DEVICE uint32_t normalised(float low, float high, float sum) {
  const float factor = __fdividef(1, sum);
  return sum == 0 ? 0 : pack(Element{}, low * factor, high * factor);
}

// Transposes across lanes: afterwards word i of lane j is what word j of lane i was, within each
// quad.
GEMMERY_DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t received = __shfl_xor_sync(~0u, upper ? words[i] : words[i | bit], bit);
      words[i] = upper ? received : words[i];
      words[i | bit] = upper ? words[i | bit] : received;
    }
  }
}

// Each lane stores 16 bytes at a time, with no shared memory, which the stages have taken.
template <class C>
GEMMERY_DEVICE void store_row(const Attention& call, const Row& row, int half,
                              const float (&output)[C::kHeadDim / 2], const Softmax& softmax) {
  uint4* const to = reinterpret_cast<uint4*>(call.out.at(row.sequence, row.token, row.head));
#pragma unroll
  for (int group = 0; group < C::kHeadDim / 8; group += 4) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = 4 * (group + i) + 2 * half;
      words[i] = normalised<typename C::Element>(output[at], output[at + 1], softmax.sum[half]);
    }
    transpose_in_quad(words);
    if (row.exists) to[group + threadIdx.x % 4] = {words[0], words[1], words[2], words[3]};
  }
  if (row.exists && threadIdx.x % 4 == 0)
    store_lse(call, row, softmax.largest[half], softmax.sum[half]);
}

template <class C>
GEMMERY_DEVICE void store_partial_row(const Parameters& parameters, const Row& row, int split,
                                      int half, const float (&output)[C::kHeadDim / 2],
                                      const Softmax& softmax) {
  if (!row.exists) return;
  const Attention& call = parameters.call;
  const int64_t index = (int64_t(row.sequence) * call.q_len + row.token) * call.heads + row.head;
  const int64_t slot = index * parameters.schedule.splits + split;
  float* const to = parameters.partials.values + slot * C::kHeadDim + first_column();
#pragma unroll
  for (int i = 2 * half; i < C::kHeadDim / 2; i += 4)
    *reinterpret_cast<float2*>(to + column_of(i)) = {output[i], output[i + 1]};
  if (threadIdx.x % 4 == 0)
    parameters.partials.statistics[slot] = {softmax.largest[half], softmax.sum[half]};
}

// A block combines one row's splits, in a fixed order. Each thread has two columns.
template <class C>
__global__ void __launch_bounds__(C::kHeadDim / 2)
    combine_splits(const __grid_constant__ Parameters parameters) {
  constexpr int kAtOnce = 16;  // splits whose loads are in flight together
  const Attention& call = parameters.call;
  const int splits = parameters.schedule.splits;
  const unsigned token = blockIdx.x / call.heads;
  const Row row = {int(token / call.q_len), int(token % call.q_len), int(blockIdx.x % call.heads)};
  const float2* const statistics = parameters.partials.statistics + int64_t(blockIdx.x) * splits;
  const float2* const values = reinterpret_cast<const float2*>(parameters.partials.values) +
                               int64_t(blockIdx.x) * splits * (C::kHeadDim / 2) + threadIdx.x;
  gpu::wait_for_previous_grid();

  float largest = -FLT_MAX, sum = 0, low = 0, high = 0;
#pragma unroll 1
  for (int first = 0; first < splits; first += kAtOnce) {
    float2 statistic[kAtOnce], value[kAtOnce];
    float most = largest;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int split = smaller(first + i, splits - 1);
      statistic[i] = statistics[split], value[i] = values[split * (C::kHeadDim / 2)];
      most = fmaxf(most, statistic[i].x);
    }
    const float decay = power_of_two((largest - most) * call.scale_log2());
    largest = most, sum *= decay, low *= decay, high *= decay;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = power_of_two((statistic[i].x - most) * call.scale_log2());
      if (first + i < splits)
        sum += weight * statistic[i].y, low += weight * value[i].x, high += weight * value[i].y;
    }
  }
  reinterpret_cast<uint32_t*>(call.out.at(row.sequence, row.token, row.head))[threadIdx.x] =
      normalised<typename C::Element>(low, high, sum);
  if (threadIdx.x == 0) store_lse(call, row, largest, sum);
}

}  // namespace gemmery::hopper_attention
