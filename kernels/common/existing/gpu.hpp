// Launches an existing kernel, or declines it by the name of the resource that the GPU lacks.
#pragma once

#include "common/existing/calling.hpp"
#include "common/gpu/launch.hpp"

namespace gemmery::existing {

struct Geometry {
  int64_t grid[3], block[3], shared_bytes;
  int64_t cluster[3] = {1, 1, 1};

  bool has_clusters() const { return cluster[0] != 1 || cluster[1] != 1 || cluster[2] != 1; }
};

#ifdef __HIP__
constexpr auto kMostSharedBytes = hipDeviceAttributeMaxSharedMemoryPerBlock;
constexpr int64_t kLargestBlock[] = {1024, 1024, 1024};
#else
constexpr auto kMostSharedBytes = cudaDevAttrMaxSharedMemoryPerBlockOptin;
constexpr int64_t kLargestBlock[] = {1024, 1024, 64};
#endif
constexpr int64_t kLargestGrid[] = {0x7fffffff, 65535, 65535};
constexpr int kMostThreads = 1024;

inline Status count_sms(void* stream, int64_t& count) {
  gpu::Context context;
  GEMMERY_TRY(gpu::find_context(stream, context));
  count = context.sms;
  return GEMMERY_OK;
}

inline Status check_geometry(const Geometry& geometry) {
  const auto& [grid, block, shared_bytes, cluster] = geometry;
  for (int axis = 0; axis < 3; ++axis) {
    if (block[axis] < 1 || block[axis] > kLargestBlock[axis])
      return fail(GEMMERY_UNSUPPORTED, "threads: a block has %ld along %c, and may have 1 to %ld",
                  block[axis], "xyz"[axis], kLargestBlock[axis]);
    if (grid[axis] < 0 || grid[axis] > kLargestGrid[axis])
      return fail(GEMMERY_UNSUPPORTED, "grid: it has %ld blocks along %c, and may have %ld",
                  grid[axis], "xyz"[axis], kLargestGrid[axis]);
    if (cluster[axis] < 1 || grid[axis] % cluster[axis])
      return fail(GEMMERY_UNSUPPORTED, "cluster: %ld does not divide the %ld blocks along %c",
                  cluster[axis], grid[axis], "xyz"[axis]);
  }
  const int64_t threads = block[0] * block[1] * block[2];
  if (threads > kMostThreads)
    return fail(GEMMERY_UNSUPPORTED, "threads: a block has %ld, and the most is %d", threads,
                kMostThreads);
  return GEMMERY_OK;
}

#ifdef __HIP__

inline Status check_clusters(const void*, const Geometry&) {
  return fail(GEMMERY_UNSUPPORTED, "cluster: AMD GPUs lack it");
}

#else

inline Status check_clusters(const void* kernel, const Geometry& geometry) {
  const auto& [grid, block, shared_bytes, cluster] = geometry;
  constexpr int64_t kTooMany = 1024;
  gpu::Launch how;
  how.blocks = how.cluster = smaller(cluster[0] * cluster[1] * cluster[2], kTooMany);
  how.threads = block[0] * block[1] * block[2], how.shared_bytes = shared_bytes;
  GEMMERY_TRY(gpu::check_attributes(how));
  int resident;
  return gpu::count_resident_clusters(kernel, how, resident);
}

inline Status launch_clusters(const void* kernel, dim3 grid, dim3 block, const Geometry& geometry,
                              void* stream, void** arguments) {
  const auto& [x, y, z] = geometry.cluster;
  cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {unsigned(x), unsigned(y), unsigned(z)};
  const cudaLaunchConfig_t config = {
      grid, block, size_t(geometry.shared_bytes), static_cast<gpu::Stream>(stream), &attribute, 1};
  return gpu::status_of(cudaLaunchKernelExC(&config, kernel, arguments));
}

#endif

template <class... Parameters>
Status check_resources(void (*kernel)(Parameters...), const Geometry& geometry) {
  GEMMERY_TRY(check_geometry(geometry));
  const auto& [grid, block, shared_bytes, cluster] = geometry;
  const int64_t threads = block[0] * block[1] * block[2];
  int device, most;
  GEMMERY_TRY_GPU(GetDevice(&device));
  // Asking for the attributes costs a good part of a launch, so each thread keeps its last answer.
  static thread_local GEMMERY_RUNTIME(FuncAttributes) needs;
  static thread_local decltype(kernel) asked_kernel;
  static thread_local int asked_device;
  if (asked_kernel != kernel || asked_device != device) {
    asked_kernel = nullptr;
    GEMMERY_TRY_GPU(FuncGetAttributes(&needs, reinterpret_cast<const void*>(kernel)));
    asked_kernel = kernel, asked_device = device;
  }
  if (threads > needs.maxThreadsPerBlock)
    return fail(GEMMERY_UNSUPPORTED,
                "registers: with %d for each thread, or by its launch bounds, a block may have %d "
                "threads and not %ld",
                needs.numRegs, needs.maxThreadsPerBlock, threads);
  GEMMERY_TRY_GPU(DeviceGetAttribute(&most, kMostSharedBytes, device));
  const int64_t bytes = shared_bytes + int64_t(needs.sharedSizeBytes);
  if (shared_bytes < 0 || bytes > most)
    return fail(GEMMERY_UNSUPPORTED,
                "shared_memory: this kernel needs %ld bytes, and a block has %d", bytes, most);
  // The limit is always raised to the most, so that calls of different sizes on several threads
  // cannot undo each other.
  const int dynamic = most - int(needs.sharedSizeBytes);
  const void* const untyped = reinterpret_cast<const void*>(kernel);
  if (bytes > 48 << 10) GEMMERY_TRY(gpu::allow_shared_memory(untyped, device, dynamic));
  return geometry.has_clusters() ? check_clusters(untyped, geometry) : GEMMERY_OK;
}

template <class... Parameters, class... Values>
Status launch(void (*kernel)(Parameters...), const Geometry& geometry, void* stream,
              Values... values) {
  const dim3 grid(geometry.grid[0], geometry.grid[1], geometry.grid[2]);
  const dim3 block(geometry.block[0], geometry.block[1], geometry.block[2]);
  if (!grid.x || !grid.y || !grid.z) return GEMMERY_OK;
  const auto function = [&](auto... converted) {
    void* pointers[] = {&converted..., nullptr};
#ifndef __HIP__
    if (geometry.has_clusters())
      return launch_clusters((const void*)kernel, grid, block, geometry, stream, pointers);
#endif
    return gpu::status_of(GEMMERY_RUNTIME(LaunchKernel)((const void*)kernel, grid, block, pointers,
                                                        geometry.shared_bytes,
                                                        static_cast<gpu::Stream>(stream)));
  };
  return with_converted(kernel, function, values...);
}

// A host function makes its own launches, so only their errors can say what the GPU lacks.
template <class Entry, class... Values>
Status call(Entry entry, Values... values) {
  (void)GEMMERY_RUNTIME(GetLastError)();  // an earlier call's is not the entry's
  const Status status = entry(values...);
  const auto error = GEMMERY_RUNTIME(GetLastError)();
  if (error == GEMMERY_RUNTIME(ErrorLaunchOutOfResources) ||
      error == GEMMERY_RUNTIME(ErrorInvalidConfiguration) ||
      error == GEMMERY_RUNTIME(ErrorInvalidValue))
    return fail(GEMMERY_UNSUPPORTED, "launch: %s", GEMMERY_RUNTIME(GetErrorString)(error));
  GEMMERY_TRY(gpu::status_of(error));
  return status;
}

#if defined(__CUDACC__) || defined(__HIP__)  // a Triton kernel's launcher may be plain C++
constexpr int kReducers = 256;

// `group_size` threads share each result: a whole block, or one.
template <class Reduction, class T>
__global__ void reduce_partials(const T* from, T* to, Partials shape, int group_size) {
  __shared__ Wide<T> values[kReducers];
  const int64_t result = (int64_t(blockIdx.x) * kReducers + threadIdx.x) / group_size;
  if (result >= shape.outer * shape.inner) return;
  const int member = threadIdx.x % group_size;
  Wide<T> value = reduce_parts<Reduction>(from, shape, result, member, group_size);
  for (int half = group_size / 2; half; half /= 2) {
    if (member >= half && member < 2 * half) values[member] = value;
    __syncthreads();
    if (member < half && member + half < shape.parts)
      value = Reduction::of(value, values[member + half]);
  }
  if (member == 0) to[result] = T(value);
}

template <class Reduction, class T>
Status reduce(const void* from, T* to, Partials shape, void* stream) {
  const int64_t results = shape.outer * shape.inner;
  const int group_size = results < shape.parts ? kReducers : 1;
  const unsigned blocks = ceil_div(results * group_size, kReducers);
  if (!blocks) return GEMMERY_OK;
  return gpu::launch(reduce_partials<Reduction, T>, {blocks, kReducers, stream},
                     static_cast<const T*>(from), to, shape, group_size);
}
#endif

}  // namespace gemmery::existing
