// Describes a tensor in global memory to TMA.
#pragma once

#include <cuda.h>

#include "common/gpu/context.hpp"

namespace gemmery::nvidia {

// The first axis is the contiguous one, so `strides`, in bytes, starts with the second. A box whose
// lines have 128 bytes is swizzled. Loads beyond the tensor give zeros and stores there are
// dropped, which takes care of partial tiles. The driver needs a current context, so call
// gpu::find_context first.
inline Status encode_tensor_map(CUtensorMap& map, const void* data, int element_bytes, int rank,
                                const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box) {
  const auto encode = GEMMERY_DRIVER_FUNCTION(cuTensorMapEncodeTiled, 12000);
  if (!encode) return fail(GEMMERY_DEVICE_ERROR, "driver: it is too old for tensor maps");
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const CUresult result = encode(
      &map, element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8,
      rank, const_cast<void*>(data), extents, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      box[0] * element_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return gpu::status_of(result, "cuTensorMapEncodeTiled");
}

}  // namespace gemmery::nvidia
