// Copies images whose pixels do not start on 16 bytes, such as those of 3 channels, into the
// workspace. Each pixel is copied once, with zeros after its channels.
#pragma once

#include "common/conv.hpp"
#include "common/divisor.hpp"
#include "common/gpu/repack.hpp"

namespace gemmery::gpu {

struct Padding {
  int images, height, width, groups, channels;  // of the original; `channels` are one group's
  int padded_channels;                          // a multiple of 4
  int left, padded_width;                       // in pixels
};

inline Padding padding_of_x(const Conv& c, int channels) {
  return {c.batch, c.down.size, c.across.size, c.groups, c.inputs, channels, 0, c.across.size};
}

inline Padding padding_of_weight(const Conv& c, int channels) {
  return {c.channels(), c.down.taps, c.across.taps, 1, c.inputs, channels, 0, c.across.taps};
}

struct PaddingArguments {
  Padding shape;
  Images from;
  Vector* to;
  int vectors, row_vectors;
  Divisor by_row_vectors, by_height, by_groups, by_padded_channels;
};

// A thread writes 16 bytes. Owner only gives each kernel its own copy.
template <class Owner>
__global__ void __launch_bounds__(kRepackThreads) pad_images(const PaddingArguments a) {
  launch_next_grid();
  const Padding& shape = a.shape;
  const int index = blockIdx.x * kRepackThreads + threadIdx.x;
  const int row = a.by_row_vectors.divide(index), image = a.by_height.divide(row);
  wait_for_previous_grid();
  if (index >= a.vectors) return;
  Vector vector = {};
  GEMMERY_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int along = 8 * (index - row * a.row_vectors) + 4 * half;
    const int run = a.by_padded_channels.divide(along), first = along - run * shape.padded_channels;
    const int pixel = a.by_groups.divide(run), x = pixel - shape.left;
    const uint16_t* const from = a.from.at(image, row - image * shape.height, x) +
                                 (run - pixel * shape.groups) * shape.channels + first;
    GEMMERY_UNROLL
    for (int i = 0; i < 4; ++i)
      if (unsigned(x) < unsigned(shape.width) && first + i < shape.channels)
        vector.words[2 * half + i / 2] |= uint32_t(from[i]) << i % 2 * 16;
  }
  a.to[index] = vector;
}

template <class Owner>
class PaddedImages {
 public:
  // Gives `images` the strides of the copy.
  Status plan(Images& images, const Padding& shape, WorkspaceLayout& workspace) {
    const int64_t pixel = int64_t(shape.groups) * shape.padded_channels;
    const int64_t row = round_up(pixel * shape.padded_width, 8);
    const double vectors = double(shape.images) * shape.height * row / 8;
    if (larger<double>(vectors, row) > kLargestExtent)
      return fail(GEMMERY_UNSUPPORTED, "extent: these unaligned images are too large to copy");
    arguments_ = {shape,
                  images,
                  nullptr,
                  int(vectors),
                  int(row / 8),
                  Divisor::of(row / 8),
                  Divisor::of(shape.height),
                  Divisor::of(shape.groups),
                  Divisor::of(shape.padded_channels)};
    offset_ = workspace.add(bytes());
    images = {nullptr, shape.height * row, row, pixel};
    return GEMMERY_OK;
  }

  int64_t bytes() const { return int64_t(arguments_.vectors) * sizeof(Vector); }
  float estimate_microseconds() const { return bytes() ? 2 + bytes() / 1.5e6f : 0; }

  // Points `images` at the copy, if one was planned.
  Status run(Images& images, char* workspace, void* stream, bool overlap) {
    if (!bytes()) return GEMMERY_OK;
    arguments_.to = reinterpret_cast<Vector*>(workspace + offset_);
    images.data = reinterpret_cast<uint16_t*>(arguments_.to);
    const unsigned blocks = ceil_div(arguments_.vectors, kRepackThreads);
    return launch(pad_images<Owner>, {blocks, kRepackThreads, stream, overlap}, arguments_);
  }

 private:
  PaddingArguments arguments_ = {};
  uint64_t offset_ = 0;
};

}  // namespace gemmery::gpu
