// TMA's im2col mode. A load walks a run of output pixels, through the ends of rows and of images,
// and gives for each the channels that one tap reads. The padding reads as zeros.
//
// With groups, a fifth axis chooses the group. A load that passes a group's last channel then gives
// zeros too, and not the next group's values, which may be infinite.
#pragma once

#include <cuda.h>

#include "common/conv.hpp"
#include "common/gpu/context.hpp"
#include "common/nvidia/ptx.cuh"

namespace gemmery::hopper_conv {

// The corner of a run's first window.
struct Corner {
  int x, y, image, group;
};

template <bool kGrouped>
struct Im2col {
  // The bits that the hardware has for a corner, and for a tap's offset from it.
  static constexpr int kBits = kGrouped ? 5 : 8;
  static constexpr int kLargestStride = 8;

  static int last_corner(const WindowAxis& axis) {
    return axis.start(axis.outputs - 1) - (axis.size - 1);
  }

  static Status check(const WindowAxis& axis) {
    constexpr int kHalf = 1 << (kBits - 1);
    if (axis.size && axis.stride <= kLargestStride && axis.padding <= kHalf &&
        last_corner(axis) >= -kHalf && last_corner(axis) < kHalf && axis.reach() <= 2 * kHalf)
      return GEMMERY_OK;
    return fail(GEMMERY_UNSUPPORTED,
                "window: TMA takes strides up to %d, and windows that reach %d from their centre",
                kLargestStride, kHalf);
  }

  // A load brings 64 channels of that many pixels.
  static Status encode(CUtensorMap& map, const Conv& conv, int64_t group_stride, int pixels) {
    const auto encode = GEMMERY_DRIVER_FUNCTION(cuTensorMapEncodeIm2col, 12000);
    if (!encode) return fail(GEMMERY_DEVICE_ERROR, "driver: it is too old for tensor maps");
    const WindowAxis &across = conv.across, &down = conv.down;
    const cuuint64_t extents[] = {cuuint64_t(conv.inputs), cuuint64_t(across.size),
                                  cuuint64_t(down.size), cuuint64_t(conv.batch),
                                  cuuint64_t(conv.groups)};
    const cuuint64_t strides[] = {
        cuuint64_t(2 * conv.x.pixel_stride), cuuint64_t(2 * conv.x.row_stride),
        cuuint64_t(2 * conv.x.image_stride), cuuint64_t(2 * group_stride)};
    const int lower[] = {-across.padding, -down.padding, 0};
    const int upper[] = {last_corner(across), last_corner(down), 0};
    const cuuint32_t steps[] = {1, cuuint32_t(across.stride), cuuint32_t(down.stride), 1, 1};
    const CUresult result = encode(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kGrouped ? 5 : 4, conv.x.data, extents, strides,
        lower, upper, 64, pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return gpu::status_of(result, "cuTensorMapEncodeIm2col");
  }

  // The tap lies (right, down) from each corner. A multicast goes to the cluster's `blocks`.
  template <bool kMulticast>
  GEMMERY_PTX static void load(uint32_t to, const void* map, int channel, Corner at, uint16_t right,
                               uint16_t down, uint32_t barrier, uint16_t blocks) {
#define GEMMERY_IM2COL_(rank, multicast, operands)                                         \
  asm volatile("cp.async.bulk.tensor." rank                                                \
               ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes" multicast     \
               " [%0], [%1, {%2, %3, %4, %5" operands ";" ::"r"(to),                       \
               "l"(map), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.image), "r"(at.group), \
               "r"(barrier), "h"(right), "h"(down), "h"(none), "h"(blocks)                 \
               : "memory")
    const uint16_t none = 0;
    if constexpr (kGrouped && kMulticast)
      GEMMERY_IM2COL_("5d", ".multicast::cluster", ", %6}], [%7], {%8, %9, %10}, %11");
    else if constexpr (kGrouped)
      GEMMERY_IM2COL_("5d", "", ", %6}], [%7], {%8, %9, %10}");
    else if constexpr (kMulticast)
      GEMMERY_IM2COL_("4d", ".multicast::cluster", "}], [%7], {%8, %9}, %11");
    else
      GEMMERY_IM2COL_("4d", "", "}], [%7], {%8, %9}");
#undef GEMMERY_IM2COL_
  }
};

}  // namespace gemmery::hopper_conv
