#pragma once

#include <cuda.h>

namespace model {

// What the model keeps in a CUtensorMap's bytes.
struct TensorMap {
  static constexpr int kRank = 5;  // A map with fewer axes has extents of 1.

  char* data;
  uint8_t rank, element_bytes;
  bool swizzles;
  int64_t extents[kRank], strides[kRank];
  int box[kRank];
  // In im2col mode, box[1] counts pixels. These are for the axes between the first and the last.
  int8_t lower[3], upper[3], steps[3];
  bool is_im2col;

  int line_bytes() const { return box[0] * element_bytes; }
  int box_bytes() const { return line_bytes() * box[1] * box[2] * box[3] * box[4]; }
};

static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

}  // namespace model
