// Writes a consumer's accumulators to the output, or to a slot if the tile is cut into pieces.
#pragma once

#include "hopper_attention/softmax.cuh"

namespace gemmery::hopper_attention {

struct Row {
  int outer, token, head;
  bool exists;

  // `at` counts the rows of one consumer.
  __device__ __forceinline__ Row(const Schedule& schedule, const Tile& tile, int consumer, int at) {
    const int step = schedule.by_packed_heads.divide(at);
    outer = tile.outer, token = tile.token + consumer * schedule.tokens + step;
    head = tile.head + at - step * schedule.packed_heads;
    exists = step < schedule.tokens && token >= tile.first_token;
  }
};

// Stores a row's log-sum-exp if `stores` is set, and returns the factor that normalises the row.
GEMMERY_DEVICE float conclude(const Parameters& parameters, const Row& row, float reference,
                              float sum, bool stores) {
  const Attention& call = parameters.call;
  float factor = sum == 0 ? 0 : __fdividef(1, sum);
  if (!call.sinks && !call.lse.data) return factor;
  float lse = sum == 0 ? minus_infinity() : reference * parameters.scales.outer + __logf(sum);
  if (call.sinks) {
    const float sink = call.sinks[row.head];
    const float lesser = sum == 0 ? 0 : power_of_two(-fabsf(sink - lse) * 1.44269504f);
    factor *= __fdividef(sink > lse ? lesser : 1, 1 + lesser);
    lse = fmaxf(lse, sink) + __logf(1 + lesser);
  }
  if (call.lse.data && stores) *call.lse.at(row.outer, row.head, row.token) = lse;
  return factor;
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

// A consumer's end of a work, in two steps, since its sums are known before its last product.
template <class C>
class Epilogue {
  using Output = float[C::kHeadDim / 2];

 public:
  __device__ Epilogue(const Parameters& parameters, int consumer)
      : parameters_(parameters), consumer_(consumer) {}

  __device__ __forceinline__ void take_sums(const Work& work, Softmax<C> softmax) {
    softmax.finish();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = row_at(work, half);
      const float sum = work.is_valid ? softmax.sum[half] : not_a_number();
      const bool stores = row.exists && threadIdx.x % 4 == 0;
      factors_[half] = 1;
      if (work.slot < 0)
        factors_[half] = conclude(parameters_, row, softmax.reference[half], sum, stores);
      else if (stores)
        parameters_.partials.statistics[place(work, half)] = {softmax.reference[half], sum};
    }
  }

  __device__ __forceinline__ void store(const Work& work, const Output& output) const {
    if (uniform(work.slot) < 0)
      store_row(work, 0, output), store_row(work, 1, output);
    else
      store_piece(work, 0, output), store_piece(work, 1, output);
  }

 private:
  __device__ __forceinline__ Row row_at(const Work& work, int half) const {
    return Row(parameters_.schedule, work.tile, consumer_, first_row() + 8 * half);
  }

  __device__ __forceinline__ int place(const Work& work, int half) const {
    const int rows = parameters_.schedule.packed_heads * parameters_.schedule.tokens;
    return (work.slot * C::kConsumers + consumer_) * rows + first_row() + 8 * half;
  }

  // Each lane stores 16 bytes at a time, with no shared memory, which the stages have taken.
  __device__ __forceinline__ void store_row(const Work& work, int half,
                                            const Output& output) const {
    const Attention& call = parameters_.call;
    const Row row = row_at(work, half);
    const int lane = thread_index() % 4;
    uint4* const to = reinterpret_cast<uint4*>(call.out.at(row.outer, row.token, row.head)) + lane;
    const int runs = row.exists ? call.head_dim / 8 - lane : 0;
    const float factor = factors_[half];
#pragma unroll
    for (int run = 0; run < C::kHeadDim / 8; run += 4) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = 4 * (run + i) + 2 * half;
        words[i] = pack(typename C::Element{}, output[at] * factor, output[at + 1] * factor);
      }
      transpose_in_quad(words);
      if (run < runs) to[run] = {words[0], words[1], words[2], words[3]};
    }
    // A row with no key may hold NaN, which a factor of zero does not cancel.
    if (factor == 0) {
#pragma unroll 1
      for (int run = 0; run < runs; run += 4) to[run] = {};
    }
  }

  __device__ __forceinline__ void store_piece(const Work& work, int half,
                                              const Output& output) const {
    if (!row_at(work, half).exists) return;
    float* const to =
        parameters_.partials.values + int64_t(place(work, half)) * C::kHeadDim + first_column();
#pragma unroll
    for (int i = 0; i < C::kHeadDim / 8; ++i)
      *reinterpret_cast<float2*>(to + 8 * i) = {output[4 * i + 2 * half],
                                                output[4 * i + 2 * half + 1]};
  }

  const Parameters& parameters_;
  int consumer_;
  float factors_[2];
};

}  // namespace gemmery::hopper_attention
