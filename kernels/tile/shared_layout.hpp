// How tiles lie in shared memory, whose 32 banks serve 128 bytes a cycle: eight 16-byte chunks.
#pragma once

#include "common/kernel.hpp"

namespace gemmery::tile {

// Lines as they are in global memory, with each line's chunks permuted so that the same chunk of
// eight neighbouring lines covers all the banks, whatever the length.
template <int kLineBytes>
struct Swizzled {
  static constexpr unsigned kChunks = kLineBytes / 16, kSpan = smaller(8u, kChunks & -kChunks);

  GEMMERY_HOST_DEVICE static constexpr unsigned offset(unsigned line, unsigned chunk) {
    return line * kLineBytes + (chunk ^ line / (8 / kSpan) % kSpan) * 16;
  }

  // Sixteen lines that are read 8 bytes at a time would meet in half the banks, so every other
  // eight keep each chunk's halves exchanged.
  GEMMERY_HOST_DEVICE static constexpr bool exchanged(unsigned line) { return line & 8; }
  GEMMERY_HOST_DEVICE static constexpr unsigned half_offset(unsigned line, unsigned half) {
    return offset(line, half / 2) + (half % 2 ^ exchanged(line)) * 8;
  }
};

// For a GPU that cannot transpose as it reads: 8-byte units of four Ks, side by side for all
// kExtent rows. A thread writes eight neighbouring units, so chunks are permuted within 64 bytes.
template <int kExtent>
struct Interleaved {
  GEMMERY_HOST_DEVICE static constexpr unsigned offset(unsigned k_group, unsigned row) {
    const unsigned unit = k_group * kExtent + row;
    return (unit ^ unit / 16 % 4 * 2) * 8;
  }
};

// A warp's fp32 sums on their way out. Where a lane writes only two at once, a cycle takes two
// chunks of four lines, so neighbouring lines are set two chunks apart.
template <int kColumns, int kRun>
struct Shuffled {
  using Lines = Swizzled<kColumns * 4>;

  GEMMERY_HOST_DEVICE static constexpr unsigned offset(unsigned row, unsigned column) {
    const unsigned turn = kRun == 2 ? 2 * row / (8 / Lines::kSpan) & ~1u : row / (8 / Lines::kSpan);
    return row * kColumns * 4 + (column / 4 ^ turn % Lines::kSpan) * 16 + column % 4 * 4;
  }
};

}  // namespace gemmery::tile
