// Describes a matrix to TMA.
#pragma once

#include "common/cuda/device.cuh"
#include "hopper/layout.cuh"

namespace gemmery::hopper {

// Looked up through the runtime, so that the library links and loads without a driver.
class TensorMapEncoder {
 public:
  Status open() {
    static void* entry_point;
    void* found = __atomic_load_n(&entry_point, __ATOMIC_RELAXED);
    if (!found) {
      GEMMERY_TRY_CUDA(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                                        cudaEnableDefault));
      if (!found) return fail(GEMMERY_DEVICE_ERROR, "driver: it is too old for tensor maps");
      __atomic_store_n(&entry_point, found, __ATOMIC_RELAXED);
    }
    encode_ = reinterpret_cast<decltype(encode_)>(found);
    // The driver wants a current context, which a new thread lacks until this call.
    int device;
    GEMMERY_TRY_CUDA(cudaGetDevice(&device));
    return cuda::status_of(cudaSetDevice(device));
  }

  // A box is `lines` lines of `length` elements. Whole 128-byte lines are swizzled. Loads beyond
  // the matrix give zeros and stores there are dropped, which takes care of partial tiles.
  Status encode(CUtensorMap& map, const Matrix& matrix, int lines, int length) const {
    const cuuint64_t extents[] = {cuuint64_t(matrix.length), cuuint64_t(matrix.lines)};
    const cuuint64_t pitch_bytes[] = {cuuint64_t(matrix.pitch) * 2};
    const cuuint32_t box[] = {cuuint32_t(length), cuuint32_t(lines)}, steps[] = {1, 1};
    const CUresult result =
        encode_(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data, extents, pitch_bytes, box,
                steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                length == kLine ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result == CUDA_SUCCESS) return GEMMERY_OK;
    return fail(GEMMERY_DEVICE_ERROR, "cuda: cuTensorMapEncodeTiled gave error %d", int(result));
  }

  template <class Tile>
  Status encode_operand(OperandMaps& maps, const Matrix& matrix) const {
    GEMMERY_TRY(encode(maps.slice, matrix, Tile::kSliceLines, kLine));
    maps.last_slice = maps.slice;
    const int rest = Tile::kKMajor ? matrix.lines % Tile::kSliceLines : 0;
    return rest ? encode(maps.last_slice, matrix, rest, kLine) : GEMMERY_OK;
  }

 private:
  decltype(&cuTensorMapEncodeTiled) encode_ = nullptr;
};

}  // namespace gemmery::hopper
