// How tiles lie in shared memory, so that the lanes of one cycle use different banks.
#pragma once

#include "common/kernel.hpp"

namespace gemmery::tile {

// The 16-byte chunks that a cycle can read: gfx950 has 64 banks, and the other GPUs have 32. A
// write sees 32 banks on all of them.
#ifdef __gfx950__
constexpr unsigned kChunksPerCycle = 16;
#else
constexpr unsigned kChunksPerCycle = 8;
#endif

// Lines lie as they do in global memory, but each line's chunks are permuted. The same chunk of
// kChunksPerCycle neighbouring lines then covers all the banks, whatever their length.
template <int kLineBytes>
struct Swizzled {
  static constexpr unsigned kChunks = kLineBytes / 16;
  static constexpr unsigned kSpan = smaller(kChunksPerCycle, kChunks & -kChunks);

  GEMMERY_HOST_DEVICE static constexpr unsigned offset(unsigned line, unsigned chunk) {
    // For a 16 x 16 instruction, gfx950 reads one chunk of lines 4 to 11 in the same cycle as
    // another chunk of lines 0 to 3 and 12 to 15. Each set gets its own half of the permutations.
    const unsigned rank = kChunksPerCycle == 16 ? line ^ (line & 4) * 2 : line;
    return line * kLineBytes + (chunk ^ rank / (kChunksPerCycle / kSpan) % kSpan) * 16;
  }
};

// Swizzled lines that are read 8 bytes at a time, kSide lines to an instruction. If a cycle takes
// more than kChunksPerCycle of them, the later ones keep the halves of each chunk exchanged.
template <int kLineBytes, int kSide>
struct Halved {
  GEMMERY_HOST_DEVICE static constexpr bool exchanged(unsigned line) {
    return line % kSide & kChunksPerCycle;
  }
  GEMMERY_HOST_DEVICE static constexpr unsigned offset(unsigned line, unsigned half) {
    return Swizzled<kLineBytes>::offset(line, half / 2) + (half % 2 ^ exchanged(line)) * 8;
  }
};

// The layout for a GPU that cannot transpose as it reads. A unit is 8 bytes, which hold four Ks,
// and the units of all kExtent rows lie side by side. A lane reads kLaneUnits units of one row.
template <int kExtent, int kSide, int kLaneUnits>
struct Interleaved {
  static constexpr unsigned kLaneStride = kExtent * kLaneUnits;
  static constexpr bool kStaggered = kSide < 2 * kChunksPerCycle && kLaneStride % 32 == 0;

  GEMMERY_HOST_DEVICE static constexpr unsigned offset(unsigned k_group, unsigned row) {
    const unsigned unit = k_group * kExtent + row;
    // A thread writes eight neighbouring units, so chunks are permuted within 64 bytes.
    const unsigned permuted = unit ^ unit / 16 % 4 * 2;
    // Where a cycle reads 16 rows at two Ks, the second K moves to the other half of the banks.
    return (kStaggered ? permuted ^ unit / kLaneStride % 2 * 16 : permuted) * 8;
  }
};

// The layout of a warp's accumulators in the cshuffle epilogue. Where a lane writes only two at
// once, a cycle takes two chunks of four lines, so neighbouring lines are set two chunks apart.
template <int kColumns, int kRun>
struct Shuffled {
  static constexpr unsigned kSpan = smaller(8, kColumns / 4);

  GEMMERY_HOST_DEVICE static constexpr unsigned offset(unsigned row, unsigned column) {
    const unsigned turn = kRun == 2 ? 2 * row / (8 / kSpan) & ~1u : row / (8 / kSpan);
    return row * kColumns * 4 + (column / 4 ^ turn % kSpan) * 16 + column % 4 * 4;
  }
};

}  // namespace gemmery::tile
