// Loads A for an implicit GEMM. A row is an output pixel, and K runs through the taps and then
// through a group's channels, in whole vectors.
#pragma once

#include "common/conv.hpp"
#include "common/gpu/tile_gemm/operands.hpp"

namespace gemmery::tile_conv {

using namespace gemmery::tile;

struct Windows {
  Images x;
  WindowAxis down, across;
  int tap_vectors;  // of one group's channels
  Divisor by_width, by_height, by_tap_vectors, by_taps_across;
};

template <class B>
class WindowOperand : public SharedOperand<B, false> {
  using Base = SharedOperand<B, false>;
  using Base::kChunks, Base::kRounds;
  static_assert(B::kThreads % kChunks == 0, "a thread has the same chunk in every round");

 public:
  struct Staged : Base::Staged {
    bool inside[kRounds];
  };

  GEMMERY_DEVICE WindowOperand(const Problem<B>& p, int origin, const Windows& windows, int group)
      : Base(p, origin), windows_(windows) {
    GEMMERY_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int pixel = smaller<int>(origin + Base::first_line(round), p.m - 1);
      const int line = windows.by_width.divide(pixel), image = windows.by_height.divide(line);
      ys_[round] = windows.down.start(line - image * windows.down.outputs);
      xs_[round] = windows.across.start(pixel - line * windows.across.outputs);
      corners_[round] =
          windows.x.at(image, ys_[round], xs_[round]) + 8 * group * windows.tap_vectors;
    }
  }

  // A load from the padding, or from beyond K, takes a valid address and is zeroed by `commit`.
  template <bool>
  GEMMERY_DEVICE void fetch(Staged& staged, int step, Share share) const {
    const Windows& w = windows_;
    const int vector = step * kChunks + B::thread() % kChunks;
    const int tap = w.by_tap_vectors.divide(vector), row = w.by_taps_across.divide(tap);
    const int down = row * w.down.dilation, right = (tap - row * w.across.taps) * w.across.dilation;
    const int64_t offset =
        down * w.x.row_stride + right * w.x.pixel_stride + 8 * (vector - tap * w.tap_vectors);
    GEMMERY_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (!share.has(round, kRounds)) continue;
      const bool inside = staged.inside[round] = (row < w.down.taps) &
                                                 w.down.contains(ys_[round] + down) &
                                                 w.across.contains(xs_[round] + right);
      staged.vectors[round][0][0] =
          *reinterpret_cast<const Vector*>(inside ? corners_[round] + offset : w.x.data);
    }
  }

  template <bool>
  GEMMERY_DEVICE void commit(Staged staged, int step, char* buffer, float, Share share) const {
    GEMMERY_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      GEMMERY_UNROLL
      for (uint32_t& word : staged.vectors[round][0][0].words)
        word = staged.inside[round] ? word : 0;
    }
    Base::template commit<false>(staged, step, buffer, 1, share);
  }

 private:
  const Windows& windows_;
  const uint16_t* corners_[kRounds];
  int ys_[kRounds], xs_[kRounds];
};

}  // namespace gemmery::tile_conv
