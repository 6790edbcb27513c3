// The tensor maps of a GEMM's matrices.
#pragma once

#include "common/nvidia/sm90_gemm/layout.cuh"
#include "common/nvidia/tensor_map.cuh"

namespace gemmery::sm90_gemm {

// A matrix, or with a `count`, a batch of them `step` bytes apart.
struct MatrixBatch {
  Lines<char> first;
  int element_bytes, count;
  int64_t step;

  // TMA takes 16-byte aligned bases and strides, the latter under 2^40 bytes.
  bool addressable() const {
    return first.starts_aligned(16) && step % 16 == 0 &&
           larger(first.pitch, step) < int64_t(1) << 40;
  }
};

// A box has `lines` lines of `box_bytes` each.
inline Status encode_map(CUtensorMap& map, const MatrixBatch& batch, int lines, int box_bytes) {
  const Lines<char>& first = batch.first;
  const cuuint64_t extents[] = {cuuint64_t(first.length / batch.element_bytes),
                                cuuint64_t(first.lines), cuuint64_t(batch.step ? batch.count : 1)};
  const cuuint64_t strides[] = {cuuint64_t(first.pitch),
                                cuuint64_t(batch.step ? batch.step : first.pitch)};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / batch.element_bytes), cuuint32_t(lines), 1};
  return nvidia::encode_tensor_map(map, first.data, batch.element_bytes, batch.count ? 3 : 2,
                                   extents, strides, box);
}

template <class Tile>
Status encode_operand_maps(OperandMaps& maps, const MatrixBatch& batch) {
  GEMMERY_TRY(encode_map(maps.slice, batch, Tile::kSliceLines, kLineBytes));
  maps.last_slice = maps.slice;
  const int rest = Tile::last_slice_lines(batch.first.lines);
  if (rest == Tile::kSliceLines) return GEMMERY_OK;
  return encode_map(maps.last_slice, batch, rest, kLineBytes);
}

}  // namespace gemmery::sm90_gemm
