// How a block divides its work and its shared memory.
//
// A tile is 16 output pixels across and Config::kRows down. TMA loads the patch of input that its
// windows cover, once for all the taps. Channels go in octets: each warp keeps to one octet of the
// output, and a block to a slab of neighbouring octets.
//
// A warp's product has the 16 pixels of a row as M and its octet as N. K is a list of chunks, each
// being one octet of the input at one tap. Where an input and an output belong to different groups,
// the weight is zero.
#pragma once

#include <cuda.h>

#include "common/conv.hpp"
#include "common/divisor.hpp"

namespace gemmery::hopper_narrow_conv {

constexpr int kTileWidth = 16, kOctetBytes = 16;
constexpr int kMostWarps = 9, kMostStages = 4;
constexpr int kLeastBlocks = 2;  // of that many warps, which share an SM's registers

// Whether there is code that reads each row of a patch once, for all the rows of taps.
GEMMERY_HOST_DEVICE bool slides(const WindowAxis& down) {
  return (down.taps == 3 || down.taps == 5 || down.taps == 7) && down.stride <= 2 &&
         down.dilation == 1;
}

// The first octet of the input that an octet of the output depends on.
GEMMERY_HOST_DEVICE int first_input(const Conv& conv, int octet) {
  return 8 * octet / conv.outputs * conv.inputs / 8;
}

// TMA swizzles lines of 128 bytes, and leaves others alone.
GEMMERY_HOST_DEVICE uint32_t swizzle_mask(int pitch) { return pitch == 128 ? 0x70 : 0; }
GEMMERY_HOST_DEVICE uint32_t swizzled(uint32_t at, uint32_t mask) { return at ^ (at >> 3 & mask); }

struct Patches {
  Conv conv;
  WindowAxis across;  // in the patch's pixels
  bool paired;        // Each of those is two pixels of 4 channels.
  bool diagonal;      // Only one in four of a fragment's registers can hold weights.
  bool in_octets;     // Each group is whole octets, and the weight's are aligned.
  bool out_by_tma;
  int warps, slabs, workers, stages;
  int tiles, tiles_across, tiles_down;
  int depth;              // the octets of input that a warp reads, at each tap
  int slid_taps, chunks;  // the rows of taps that one pass takes, and the chunks in each
  int pitch, row_bytes, patch_bytes;
  int stage_bytes, staging_bytes;  // each a multiple of 1024
  Divisor by_tiles_across, by_tiles_down, by_depth, by_taps_across, by_slid_taps, by_slots;
  Divisor by_outputs;

  GEMMERY_HOST_DEVICE int pairs() const { return (chunks + 1) / 2; }
  // A matrix of weights has a slot of 4 bytes for each lane, or else for each output and one of
  // zeros.
  GEMMERY_HOST_DEVICE int slots() const { return diagonal ? 9 : 32; }
  GEMMERY_HOST_DEVICE int warp_words() const { return 2 * pairs() * slid_taps * slots(); }

  // The patches come first, and then these.
  GEMMERY_HOST_DEVICE int staging_offset() const { return stages * stage_bytes; }
  GEMMERY_HOST_DEVICE int barriers_offset() const { return staging_offset() + 2 * staging_bytes; }
  GEMMERY_HOST_DEVICE int fragments_offset() const { return barriers_offset() + 8 * kMostStages; }
  GEMMERY_HOST_DEVICE int chunks_offset() const {
    return fragments_offset() + 4 * warps * warp_words();
  }
  int shared_bytes() const { return chunks_offset() + 8 * pairs(); }
};

struct PatchMaps {
  CUtensorMap x, out;
};

struct Tile {
  int image, row, column;
};

struct Chunk {
  int row, tap, octet;
};

GEMMERY_DEVICE Chunk chunk_at(const Patches& p, int index) {
  const int tap = p.by_depth.divide(index), row = p.by_taps_across.divide(tap);
  return {row, tap - row * p.across.taps, index - tap * p.depth};
}

}  // namespace gemmery::hopper_narrow_conv
