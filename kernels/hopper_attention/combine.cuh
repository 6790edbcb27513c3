// The second kernel, which combines the pieces of the tiles that shares have cut.
#pragma once

#include "hopper_attention/output.cuh"

namespace gemmery::hopper_attention {

// The shape of the grid that combines the pieces. Each thread has four columns of one row.
template <class C>
struct CombineGrid {
  static constexpr int kThreadsOfARow = C::kHeadDim / 4;
  static constexpr int kRowsOfABlock = 4, kThreads = kRowsOfABlock * kThreadsOfARow;

  GEMMERY_HOST_DEVICE static unsigned blocks_of_a_tile(const Schedule& s) {
    return (C::kConsumers * s.packed_heads * s.tokens + kRowsOfABlock - 1u) / kRowsOfABlock;
  }
};

// Combines each cut tile's pieces, in a fixed order.
template <class C>
__global__ void __launch_bounds__(CombineGrid<C>::kThreads)
    combine_pieces(const __grid_constant__ Parameters parameters) {
  using Grid = CombineGrid<C>;
  constexpr int kAtOnce = 16;  // pieces whose loads are in flight together
  const Schedule& s = parameters.schedule;
  const Partials& partials = parameters.partials;
  const int block = blockIdx.x / Grid::blocks_of_a_tile(s), rows = s.packed_heads * s.tokens;
  const int at = blockIdx.x % Grid::blocks_of_a_tile(s) * Grid::kRowsOfABlock +
                 threadIdx.x / Grid::kThreadsOfARow;
  const int consumer = at / rows, column = threadIdx.x % Grid::kThreadsOfARow * 4;
  gpu::launch_next_grid();
  gpu::wait_for_previous_grid();
  const CutTile cut = partials.cuts[block];
  if (!cut.pieces || consumer >= C::kConsumers || column >= parameters.call.head_dim) return;
  const Row row(s, cut.tile, consumer, at - consumer * rows);
  if (!row.exists) return;

  float reference = -FLT_MAX, sum = 0;
  float4 total = {};
#pragma unroll 1
  for (int first = 0; first < cut.pieces; first += kAtOnce) {
    float2 statistic[kAtOnce];
    float4 value[kAtOnce];
    float most = reference;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int piece = smaller(first + i, cut.pieces - 1);
      const int place = (2 * (block + piece * s.abreast) + !piece) * C::kConsumers * rows + at;
      statistic[i] = partials.statistics[place];
      value[i] =
          *reinterpret_cast<float4*>(partials.values + int64_t(place) * C::kHeadDim + column);
      most = fmaxf(most, statistic[i].x);
    }
    const float decay = power_of_two((reference - most) * parameters.scales.log2);
    reference = most, sum *= decay;
    total = {total.x * decay, total.y * decay, total.z * decay, total.w * decay};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = power_of_two((statistic[i].x - most) * parameters.scales.log2);
      if (first + i < cut.pieces && statistic[i].y != 0) {
        sum += weight * statistic[i].y;
        total = {total.x + weight * value[i].x, total.y + weight * value[i].y,
                 total.z + weight * value[i].z, total.w + weight * value[i].w};
      }
    }
  }
  const float factor = conclude(parameters, row, reference, sum, column == 0);
  *reinterpret_cast<uint2*>(parameters.call.out.at(row.outer, row.token, row.head) + column) = {
      pack(typename C::Element{}, total.x * factor, total.y * factor),
      pack(typename C::Element{}, total.z * factor, total.w * factor)};
}

}  // namespace gemmery::hopper_attention
