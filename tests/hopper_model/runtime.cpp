// Stands in for the CUDA runtime and driver, over the model. Its memory is the host's, and a launch
// returns when the grid is done.
#include "machine.hpp"
#include "tensor_map.hpp"

namespace {

constexpr int kMultiprocessors = 6, kSharedWithoutAsking = 48 << 10, kMostShared = 227 << 10;
std::map<const void*, model::Caller> callers;
std::map<const void*, size_t> allowed_shared;

unsigned cluster_of(const cudaLaunchConfig_t& config) {
  for (const auto* a = config.attrs; a < config.attrs + config.numAttrs; ++a)
    if (a->id == cudaLaunchAttributeClusterDimension) return a->val.clusterDim.x;
  return 1;
}

// It refuses what the driver's manual forbids.
CUresult encode_map(CUtensorMap* to, CUtensorMapDataType type, cuuint32_t rank, void* data,
                    const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                    const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle) {
  model::TensorMap map = {static_cast<char*>(data),
                          uint8_t(rank),
                          uint8_t(type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 1),
                          swizzle == CU_TENSOR_MAP_SWIZZLE_128B,
                          {1, 1, 1, 1, 1},
                          {},
                          {1, 1, 1, 1, 1}};
  bool valid = uintptr_t(data) % 16 == 0;
  for (unsigned i = 0; i < rank; ++i) {
    map.extents[i] = extents[i], map.box[i] = box[i], map.strides[i] = i ? strides[i - 1] : 0;
    valid &= extents[i] - 1 < 1ul << 32 && box[i] - 1 < 256 && map.strides[i] % 16 == 0 &&
             map.strides[i] >> 40 == 0;
  }
  valid &= map.swizzles ? map.line_bytes() == 128 : map.line_bytes() % 16 == 0;
  memcpy(to, &map, sizeof map);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult encode_im2col(CUtensorMap* to, CUtensorMapDataType type, cuuint32_t rank, void* data,
                       const cuuint64_t* extents, const cuuint64_t* strides, const int* lower,
                       const int* upper, cuuint32_t channels, cuuint32_t pixels,
                       const cuuint32_t* steps, CUtensorMapInterleave interleave,
                       CUtensorMapSwizzle swizzle) {
  const cuuint32_t box[] = {channels, pixels, 1, 1, 1};
  bool valid = !encode_map(to, type, rank, data, extents, strides, box, steps, interleave, swizzle);
  auto& map = *reinterpret_cast<model::TensorMap*>(to);
  map.is_im2col = true;
  const int most = rank == 4 ? 128 : 16;
  for (unsigned i = 0; i < rank - 2; ++i) {
    map.lower[i] = lower[i], map.upper[i] = upper[i], map.steps[i] = steps[i + 1];
    valid &= std::min(lower[i], upper[i]) >= -most && std::max(lower[i], upper[i]) < most &&
             steps[i + 1] - 1 < 8 && lower[i] < int64_t(extents[i + 1]) + upper[i];
  }
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult give_one(uint64_t* context) { return *context = 1, CUDA_SUCCESS; }
CUresult give_id(CUcontext, uint64_t* id) { return give_one(id); }

}  // namespace

const void* model::register_kernel(const void* kernel, Caller caller) {
  return callers[kernel] = caller, kernel;
}

extern "C" {

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  const size_t shared = config->dynamicSmemBytes;
  if (!config->gridDim.x || shared > std::max<size_t>(allowed_shared[kernel], kSharedWithoutAsking))
    return cudaErrorInvalidValue;
  model::run_grid(config->gridDim.x, config->blockDim.x, cluster_of(*config), shared,
                  [=, caller = callers.at(kernel)] { caller(kernel, arguments); });
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) allowed_shared[kernel] = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void*,
                                           const cudaLaunchConfig_t* config) {
  return *count = kMultiprocessors / cluster_of(*config), cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount            ? kMultiprocessors
           : attribute == cudaDevAttrComputeCapabilityMajor       ? 9
           : attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? kMostShared
                                                                  : 0;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  std::map<std::string, void*> known = {{"cuTensorMapEncodeTiled", (void*)encode_map},
                                        {"cuTensorMapEncodeIm2col", (void*)encode_im2col},
                                        {"cuCtxGetCurrent", (void*)give_one},
                                        {"cuCtxGetId", (void*)give_id}};
  return *function = known[name], cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
  return memset(to, byte, bytes), cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the model's error"; }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorInvalidValue"; }

}  // extern "C"
