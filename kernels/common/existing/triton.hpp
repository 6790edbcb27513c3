// Loads and launches the binaries that Triton compiled, as Triton's own launcher does.
#pragma once

#include "common/existing/capture.hpp"
#include "common/existing/gpu.hpp"

namespace gemmery::existing {

struct Binary {
  static constexpr int kMostDevices = 64;

  const char* image;  // null if Triton could not compile it
  const char* name;
  unsigned threads, shared_bytes, cluster;
  int64_t scratch_bytes;  // for each block; tensor descriptors are built there
  int tensor_memory;      // in columns
  bool is_cooperative, overlaps_previous;
  bool is_narrowed;  // it has 32-bit integers, since it did not compile with 64
  void* loaded[kMostDevices];
};

constexpr bool fits(int64_t value, int bits) {
  return value >> (bits - 1) == 0 || value >> (bits - 1) == -1;
}
inline bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }
constexpr int64_t bit_length(int64_t value) {
  return value ? 64 - __builtin_clzll(value < 0 ? -value : value) : 0;
}

// The driver reads as many of a word's low bytes as the kernel's parameter has.
template <class T>
uint64_t word(T value) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  return bits;
}

#ifdef __HIP__

inline Status load(const Binary& binary, int, void*& kernel) {
  hipModule_t module;
  GEMMERY_TRY_GPU(ModuleLoadData(&module, binary.image));
  GEMMERY_TRY_GPU(
      ModuleGetFunction(reinterpret_cast<hipFunction_t*>(&kernel), module, binary.name));
  return GEMMERY_OK;
}

inline Status launch_loaded(const Binary& binary, void* kernel, dim3 grid, void* stream,
                            void** arguments) {
  const auto function = static_cast<hipFunction_t>(kernel);
  const auto queue = static_cast<gpu::Stream>(stream);
  if (binary.is_cooperative)
#if HIP_VERSION_MAJOR < 6
    return fail(GEMMERY_UNSUPPORTED, "cooperative: it needs HIP 6");
#else
    return gpu::status_of(hipModuleLaunchCooperativeKernel(function, grid.x, grid.y, grid.z,
                                                           binary.threads, 1, 1,
                                                           binary.shared_bytes, queue, arguments));
#endif
  return gpu::status_of(hipModuleLaunchKernel(function, grid.x, grid.y, grid.z, binary.threads, 1,
                                              1, binary.shared_bytes, queue, arguments, nullptr));
}

#else

#define GEMMERY_TRY_DRIVER(name, ...)                                                \
  do {                                                                               \
    const auto function_ = GEMMERY_DRIVER_FUNCTION(name, 12000);                     \
    if (!function_) return fail(GEMMERY_DEVICE_ERROR, "driver: it lacks %s", #name); \
    GEMMERY_TRY(gpu::status_of(function_(__VA_ARGS__), #name));                      \
  } while (false)

// A library's kernel belongs to no context, so it runs in whichever one the caller's stream has.
inline Status load(const Binary& binary, int device, void*& loaded) {
  int capability;
  GEMMERY_TRY(gpu::compute_capability(capability));
  if (capability >= 90 && capability != GEMMERY_FIRST_SM)
    return fail(GEMMERY_UNSUPPORTED, "arch: Triton compiled this for sm_%d, and the GPU is sm_%d",
                GEMMERY_FIRST_SM, capability);
  CUlibrary library;
  CUkernel kernel;
  GEMMERY_TRY_DRIVER(cuLibraryLoadData, &library, binary.image, nullptr, nullptr, 0, nullptr,
                     nullptr, 0);
  GEMMERY_TRY_DRIVER(cuLibraryGetKernel, &kernel, library, binary.name);
  if (binary.shared_bytes > 48 << 10) {
    GEMMERY_TRY_DRIVER(cuKernelSetCacheConfig, kernel, CU_FUNC_CACHE_PREFER_SHARED, device);
    GEMMERY_TRY_DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                       binary.shared_bytes, kernel, device);
  }
  if (binary.cluster > gpu::kLargestPortableCluster)
    GEMMERY_TRY_DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1,
                       kernel, device);
  loaded = kernel;
  return GEMMERY_OK;
}

inline Status launch_loaded(const Binary& binary, void* kernel, dim3 grid, void* stream,
                            void** arguments) {
  CUlaunchAttribute attributes[4] = {};
  CUlaunchConfig config = {grid.x, grid.y, grid.z, binary.threads, 1, 1, binary.shared_bytes};
  config.hStream = static_cast<CUstream>(stream);
  config.attrs = attributes;
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].value;
  };
  if (binary.overlaps_previous)
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  if (binary.is_cooperative) add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  if (binary.cluster > 1) {
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {binary.cluster, 1, 1};
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE)
        .clusterSchedulingPolicyPreference = CU_CLUSTER_SCHEDULING_POLICY_SPREAD;
  }
  GEMMERY_TRY_DRIVER(cuLaunchKernelEx, &config, static_cast<CUfunction>(kernel), arguments,
                     nullptr);
  return GEMMERY_OK;
}

#endif

// The binary that suits one call, and its grid of programs.
struct TritonLaunch {
  Binary* binary = nullptr;
  int64_t grid[3] = {};

  int64_t blocks(int axis) const { return grid[axis] * (axis ? 1 : binary->cluster); }
  int64_t scratch_bytes() const {
    return larger<int64_t>(blocks(0) * grid[1] * grid[2] * binary->scratch_bytes, 0);
  }

  Status check() const {
    constexpr int kTensorMemoryColumns = 512;
    GEMMERY_TRY(check_geometry({{blocks(0), grid[1], grid[2]}, {binary->threads, 1, 1}}));
    if (binary->tensor_memory > kTensorMemoryColumns)
      return fail(GEMMERY_UNSUPPORTED,
                  "tensor_memory: this kernel needs %d columns, and there are %d",
                  binary->tensor_memory, kTensorMemoryColumns);
    void* kernel;
    return find_kernel(kernel);
  }

  // Triton's kernels take two pointers after their own arguments: scratch, and a profiler's.
  template <class... Values>
  Status run(void* stream, void* scratch, Values... values) const {
    if (!grid[0] || !grid[1] || !grid[2]) return GEMMERY_OK;
    void* kernel;
    GEMMERY_TRY(find_kernel(kernel));
    uint64_t words[] = {word(values)..., word(binary->scratch_bytes ? scratch : nullptr), 0};
    void* pointers[sizeof...(Values) + 2];
    for (size_t i = 0; i < sizeof...(Values) + 2; ++i) pointers[i] = words + i;
    return launch_loaded(*binary, kernel, dim3(blocks(0), grid[1], grid[2]), stream, pointers);
  }

 private:
  // Loads the binary on its first use on a device. Threads that race each load a copy.
  Status find_kernel(void*& kernel) const {
    int device, most;
    GEMMERY_TRY_GPU(GetDevice(&device));
    if (device >= Binary::kMostDevices)
      return fail(GEMMERY_UNSUPPORTED, "device: its number must be below %d", Binary::kMostDevices);
#ifndef __HIP__
    uint64_t context;  // the driver's functions need the thread to have one
    GEMMERY_TRY(gpu::identify_current_context(device, context));
#endif
    if ((kernel = __atomic_load_n(&binary->loaded[device], __ATOMIC_ACQUIRE))) return GEMMERY_OK;
    GEMMERY_TRY_GPU(DeviceGetAttribute(&most, kMostSharedBytes, device));
    if (binary->shared_bytes > unsigned(most))
      return fail(GEMMERY_UNSUPPORTED,
                  "shared_memory: this kernel needs %u bytes, and a block has %d",
                  binary->shared_bytes, most);
    const RelaxedCapture relaxed;
    const Status status = load(*binary, device, kernel);
    if (status == GEMMERY_OK) __atomic_store_n(&binary->loaded[device], kernel, __ATOMIC_RELEASE);
    return status;
  }
};

}  // namespace gemmery::existing
