// The producer of an implicit GEMM. A's rows are the output pixels, B's columns the output
// channels, and each step of K is 64 input channels of one tap.
#pragma once

#include "common/nvidia/sm90_gemm/loader.cuh"
#include "hopper_conv/im2col.cuh"

namespace gemmery::hopper_conv {

using namespace gemmery::sm90_gemm;

struct WindowMaps : TensorMaps {
  WindowAxis down, across;
  Divisor by_width, by_height, by_taps, by_taps_across;
};

template <class Config>
struct WindowLayout : Layout<Config> {
  using Maps = WindowMaps;
  using Pixels =
      Either<Config::kSwap, typename Layout<Config>::Right, typename Layout<Config>::Left>;
  using Filters =
      Either<Config::kSwap, typename Layout<Config>::Left, typename Layout<Config>::Right>;
  using Tma = Im2col<Config::kBatching == kBatched>;
};

template <class L>
class WindowLoader : public Loader<L> {
  using Base = Loader<L>;
  using Base::arguments_, Base::maps_, Base::place_, Base::ring_, Base::shared_;
  using Pixels = typename L::Pixels;
  using Filters = typename L::Filters;

  // The lines of one operand that this block loads, for all the blocks that share them.
  struct Slice {
    const CUtensorMap* map;  // null if the slice lies beyond the operand
    int offset, first;
    uint16_t sharers;
  };

 public:
  using Base::Base;

  __device__ void prefetch(const Work&) const {}

  // The taps go round fastest, so the pixels that they share are fetched from memory only once.
  __device__ void load(const Work& work, bool last) {
    const auto rows = this->rows_of(work), columns = this->columns_of(work);
    const Slice left =
        slice_of<typename L::Left>(maps_.left, 0, rows, place_.column(), place_.same_row());
    const Slice right = slice_of<typename L::Right>(maps_.right, L::kRightOffset, columns,
                                                    place_.row(), place_.same_column());
    const Slice &pixels = L::kSwap ? right : left, &filters = L::kSwap ? left : right;
    const int bytes = (rows.present + columns.present) * kLineBytes;
    const int filter = work.member * arguments_.job.whole.n + filters.first;
    const Corner corner = corner_of(pixels.first, work.member);
    const int handover = last ? larger(work.first_step, work.end_step - L::kStages) : -1;
    const int taps_across = maps_.across.taps, taps = maps_.down.taps * taps_across;
    gpu::wait_for_previous_grid();
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, ring_.advance()) {
      if (step == handover) gpu::launch_next_grid();
      const int slab = maps_.by_taps.divide(step), tap = step - slab * taps;
      const int i = maps_.by_taps_across.divide(tap), j = tap - i * taps_across;
      const uint32_t stage = shared_.stage(ring_.stage), full = shared_.full(ring_.stage);
      this->wait_until_empty();
      ptx::barrier_arrive_expecting(full, bytes);
      if (pixels.map)
        L::Tma::template load<(Pixels::kSharers > 1)>(
            stage + pixels.offset, pixels.map, slab * kLine, corner, j * maps_.across.dilation,
            i * maps_.down.dilation, full, pixels.sharers);
      if (!filters.map) continue;
      const int3 at = {slab * kLine, tap, filter};
      const uint64_t policy = ptx::eviction_policy(false);
      if constexpr (Filters::kSharers > 1)
        ptx::tma_multicast(stage + filters.offset, filters.map, at, full, filters.sharers, policy);
      else
        ptx::tma_load(stage + filters.offset, filters.map, at, full, policy);
    }
  }

 private:
  template <class Tile, class Span>
  __device__ static Slice slice_of(const OperandMaps& maps, int offset, Span span, int sharer,
                                   uint16_t sharers) {
    Slice slice = {};
    Tile::for_each_box(maps, span.origin, span.present, 0, sharer,
                       [&](const CUtensorMap* map, int box, int, int first) {
                         slice = {map, offset + box, first, sharers};
                       });
    return slice;
  }

  __device__ Corner corner_of(int pixel, int group) const {
    const int line = maps_.by_width.divide(pixel), image = maps_.by_height.divide(line);
    return {maps_.across.start(pixel - line * maps_.across.outputs),
            maps_.down.start(line - image * maps_.down.outputs), image, group};
  }
};

}  // namespace gemmery::hopper_conv
