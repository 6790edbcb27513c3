// The layout of a quantised weight, which is the same for every arch and every M.
//
// A packed weight is a matrix of bytes with one line for each tile of 64 rows. A line starts with
// an fp32 factor for each row, and then has a record for each 128 of K, so that one bulk copy loads
// a stage. A record holds the codes, then each group's scales, and then for int4 each group's zero
// points.
//
// The codes are in the order in which wgmma takes its left operand from registers. Each warp has
// 16 rows, in chunks of 16 bytes for each lane. `Format::depth_of` says where a code belongs. The
// factors, the scales and the zero points have the rows in the order of `row_at`.
#pragma once

#include "common/operands.hpp"

namespace gemmery::packed {

constexpr int kTileRows = 64, kRecordDepth = 128;
constexpr int kFactorBytes = kTileRows * sizeof(float);
constexpr int kChunkBytes = 32 * 16;

enum Code { kUnsigned4, kSigned8, kE4m3, kE2m1 };
enum Scale { kNoScale, kFp16AndZero, kE8m0, kE4m3Scale, kFp32Scale };

// A lane holds two rows that are eight apart, so those are neighbours.
GEMMERY_HOST_DEVICE constexpr int row_at(int place) {
  return place / 16 * 16 + place % 16 / 2 + place % 2 * 8;
}

// A weight is (code - zero point) x scale x factor.
template <Code kCodeType, Scale kScaleType = kNoScale, int kGroupDepth = kRecordDepth>
struct Format {
  static constexpr Code kCode = kCodeType;
  static constexpr Scale kScale = kScaleType;
  static constexpr int kBits = kCode == kUnsigned4 || kCode == kE2m1 ? 4 : 8;
  static constexpr int kGroup = kGroupDepth, kGroups = kRecordDepth / kGroup;
  static constexpr int kScaleBytes = kScale == kFp32Scale     ? 4
                                     : kScale == kFp16AndZero ? 2
                                                              : kScale != kNoScale;
  static constexpr int kChunkDepth = 256 / kBits, kChunks = kRecordDepth / kChunkDepth;
  static constexpr int kPairs = 16 / kBits;  // in a word: each has a code in both halves
  static constexpr int kScalesOffset = 4 * kChunks * kChunkBytes;
  static constexpr int kZerosOffset = kScalesOffset + kGroups * kTileRows * kScaleBytes;
  static constexpr int kRecordBytes = kZerosOffset + (kScale == kFp16AndZero) * kGroups * kTileRows;

  // The K, within its chunk, of one code of one of a lane's four words. Its row is lane / 4, and
  // eight more for an odd pair.
  GEMMERY_HOST_DEVICE static constexpr int depth_of(int lane, int word, int pair, int half) {
    return (word * kPairs + pair) / 2 * 8 + lane % 4 * 2 + half;
  }

  static Status read(const Tensor& tensor, int64_t n, int64_t k, Lines<uint16_t>& weight) {
    const char* const name = "the packed weight";
    Lines<uint8_t> bytes;
    GEMMERY_TRY(read_matrix<Uint8>(tensor, name, true, bytes));
    GEMMERY_TRY(check_shape(tensor, name, ceil_div(n, kTileRows),
                            kFactorBytes + ceil_div(k, kRecordDepth) * kRecordBytes));
    if (!bytes.starts_aligned(16))
      return fail(GEMMERY_UNSUPPORTED, "alignment: %s needs lines that start on 16 bytes", name);
    weight = {reinterpret_cast<uint16_t*>(bytes.data), bytes.lines, bytes.length / 2,
              bytes.pitch / 2};
    return GEMMERY_OK;
  }
};

// The line of a tile, in a weight that `Format::read` gave.
GEMMERY_HOST_DEVICE const uint8_t* tile_of(const Lines<uint16_t>& weight, int tile) {
  return reinterpret_cast<const uint8_t*>(weight.data + tile * weight.pitch);
}

}  // namespace gemmery::packed
