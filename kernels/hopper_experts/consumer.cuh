// A consumer warp: the GEMM's main loop at the width that each tile needs, and both epilogues.
//
// Results leave in chunks of 16 tokens. stmatrix transposes a chunk in the warp's staging buffer,
// and each lane then stores units of eight features.
#pragma once

#include "common/nvidia/sm90_gemm/multiplier.cuh"
#include "common/nvidia/sm90_gemm/unpacking_multiplier.cuh"
#include "hopper_experts/block.cuh"

namespace gemmery::hopper_experts {

template <class B>
class Consumer {
  using Element = typename B::Element;
  using Accumulators = typename B::Accumulators;
  using Biases = float[2][2];  // for each block, and each of the lane's two rows in it
  static constexpr int kChunks = B::kColumns / 16;

 public:
  __device__ Consumer(const Parameters<Element>& parameters, SharedMemory<B> shared, int warp)
      : p_(parameters), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    // Without this initialiser, ptxas 12.6 and 12.8 serialise the wgmma instructions.
    Accumulators accumulators = {};
    shared_.for_each_tile([&](const Tile& tile, auto queue) {
      // The shuffles tell the compiler that these are warp-uniform.
      const int count = __shfl_sync(~0u, tile.count, 0), steps = __shfl_sync(~0u, tile.steps, 0);
      const int product = __shfl_sync(~0u, tile.product, 0);
      const int share = __shfl_sync(~0u, tile.column, 0) * B::kConsumers + warp_ / 4;
      const bool has_rows = p_.first_row(product, share, 0) < p_.weights_of(product).rows;
      uint16_t stored[2][2];
      load_biases(tile, share, stored);
      // A warpgroup beyond the weight only keeps step, at the least cost.
      multiply<B::kPacked ? 16 : 8>(accumulators, tile, has_rows ? count : 0, steps);
      steps_done_ = (steps_done_ + steps) % (2 * B::kStages);

      Biases biases;
#pragma unroll
      for (int i = 0; i < 4; ++i) biases[i / 2][i % 2] = widen(Element{}, stored[i / 2][i % 2]);
      const Gating& gating = p_.call.gating;
      if (product == kDown) {
        if (has_rows) store_partials(accumulators, biases, tile.first_position, count, share);
      } else if (share < p_.planes) {
        if (gating.is_plain && gating.activation == GEMMERY_SILU && !p_.call.interleaved)
          store_activations<true>(accumulators, biases, tile.first_position, count, share);
        else
          store_activations<false>(accumulators, biases, tile.first_position, count, share);
      }
      shared_.finish_as_warp(queue.stage);
    });
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  // Unpacking takes much code, so packed weights have fewer widths.
  template <int kWidth>
  __device__ __forceinline__ void multiply(Accumulators& accumulators, const Tile& tile, int count,
                                           int steps) {
    if constexpr (kWidth < B::kColumns) {
      constexpr int kNext = smaller(B::kPacked ? 2 * kWidth : kWidth + 8, B::kColumns);
      if (count > kWidth) return multiply<kNext>(accumulators, tile, count, steps);
    }
    using L = AtWidth<B, kWidth>;
    Either<B::kPacked, sm90_gemm::UnpackingMultiplier<L>, sm90_gemm::Multiplier<L>> multiplier(
        {shared_.base}, warp_);
    if constexpr (B::kPacked)
      multiplier.expect([&](int block, int consumer) {
        const ExpertWeights& weights = p_.weights_of(tile.product);
        const int row = p_.first_row(tile.product, tile.column * B::kConsumers + consumer, block);
        return weights.line(tile.expert, row < weights.rows ? row / packed::kTileRows : 0);
      });
    multiplier.skip(steps_done_);
    multiplier.start(accumulators, steps, [] {});
    multiplier.finish(accumulators);
  }

  __device__ __forceinline__ void load_biases(const Tile& tile, int share,
                                              uint16_t (&to)[2][2]) const {
    const auto& biases = tile.product == kDown ? p_.call.down_bias : p_.call.gate_up_bias;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = p_.first_row(tile.product, share, i / 2) + warp_ % 4 * 16 + i % 2 * 8;
      const bool is_given = biases.is_given() && row < p_.weights_of(tile.product).rows;
      to[i / 2][i % 2] = is_given ? *biases.at(tile.expert, row + lane() / 4) : 0;
    }
  }

  // The buffer has 16 tokens of each of kUnits units. The padding keeps loads apart in the banks.
  template <int kUnits>
  __device__ int staging_offset(int unit, int token) const {
    return B::kStagingOffset + warp_ * kStagingBytes + unit * (256 + 128 / kUnits) + token * 16;
  }

  // The pairs go by eights of tokens, and within those by two units.
  template <int kUnits>
  __device__ __forceinline__ void stage(int first_unit, const uint32_t (&pairs)[4]) const {
    const int offset =
        staging_offset<kUnits>(first_unit + lane() / 8 % 2, lane() / 16 * 8 + lane() % 8);
    ptx::store_matrices<true>(shared_.base + offset, pairs[0], pairs[1], pairs[2], pairs[3]);
  }

  template <int kUnits>
  __device__ uint4 staged(int unit, int token) const {
    return *reinterpret_cast<const uint4*>(shared_.bytes + staging_offset<kUnits>(unit, token));
  }

  // Interleaved, a lane's two rows are both gates or both ups. So lanes of neighbouring rows trade
  // one each, and each block gives one unit, whose features end up in the order 0, 4, 1, 5...
  __device__ __forceinline__ void pair_up(const Accumulators& accumulators, const Biases& biases,
                                          bool interleaved, int chunk, float (&gates)[8],
                                          float (&ups)[8]) const {
    const auto value = [&](int block, int row, int i) {
      return accumulators[block][8 * chunk + i / 4 * 4 + row * 2 + i % 2] + biases[block][row];
    };
    if (interleaved) {
      const bool has_ups = lane() & 4;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float first = value(i / 2 % 2, 0, i), second = value(i / 2 % 2, 1, i);
        const float traded = __shfl_xor_sync(~0u, has_ups ? first : second, 4);
        gates[i] = has_ups ? traded : first, ups[i] = has_ups ? second : traded;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        gates[i] = value(0, i / 2 % 2, i), ups[i] = value(1, i / 2 % 2, i);
    }
  }

  // Features beyond the weight are stored as zeros, since the second product reads whole steps.
  // The tensor cores wait meanwhile, so the usual gate has code of its own, with no branches.
  template <bool kIsUsual>
  __device__ __forceinline__ void store_activations(const Accumulators& accumulators,
                                                    const Biases& biases, int first_position,
                                                    int count, int share) const {
    const int token = lane() / 2, own = lane() % 2;
    const bool interleaved = !kIsUsual && p_.call.interleaved;
    const Gating gating = kIsUsual ? Gating{GEMMERY_SILU, 1, 1, 0, 0, true} : p_.call.gating;
    const int unit = interleaved ? 4 * own + warp_ % 4 : warp_ % 4 * 2 + own;
    const bool is_padding = share * 64 + unit * 8 >= p_.call.intermediate;
    char* const to = p_.input_at(kDown, share, first_position + token) + (unit ^ token % 8) * 16;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk * 16 >= count) break;
      float gates[8], ups[8];
      pair_up(accumulators, biases, interleaved, chunk, gates, ups);
      gating.apply<8>(gates, ups);
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pack(Element{}, gates[2 * i], gates[2 * i + 1]);
      if (interleaved) {
#pragma unroll
        for (uint32_t& pair : pairs)
          pair = __shfl_sync(~0u, pair, lane() / 4 % 4 * 8 + lane() / 16 * 4 + lane() % 4);
      }
      __syncwarp();
      stage<2>(0, pairs);
      __syncwarp();
      const uint4 features = staged<2>(own, token);
      if (chunk * 16 + token < count)
        *reinterpret_cast<uint4*>(to + chunk * 16 * kLineBytes) = is_padding ? uint4{} : features;
    }
  }

  __device__ __forceinline__ void store_partials(const Accumulators& accumulators,
                                                 const Biases& biases, int first_position,
                                                 int count, int share) const {
    const int token = lane() / 4, own = lane() % 4;
    uint16_t* to = p_.partials + int64_t(first_position + token) * p_.partial_stride + share * 128 +
                   warp_ % 4 * 32 + own * 8;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk * 16 >= count) break;
      __syncwarp();
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        const float* const from = accumulators[block] + 8 * chunk;
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float bias = biases[block][i % 2];
          pairs[i] = pack(Element{}, from[2 * i] + bias, from[2 * i + 1] + bias);
        }
        stage<4>(2 * block, pairs);
      }
      __syncwarp();
#pragma unroll
      for (int first = 0; first < 16; first += 8, to += 8 * int64_t(p_.partial_stride)) {
        const uint4 features = staged<4>(own, first + token);
        if (chunk * 16 + first + token < count) *reinterpret_cast<uint4*>(to) = features;
      }
    }
  }

  const Parameters<Element>& p_;
  SharedMemory<B> shared_;
  int warp_;
  unsigned steps_done_ = 0;  // modulo two trips around the ring
};

}  // namespace gemmery::hopper_experts
