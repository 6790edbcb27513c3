// The one way in which kernels are launched.
#pragma once

#include "common/cuda/device.cuh"

namespace gemmery::cuda {

struct Launch {
  unsigned blocks = 1;
  unsigned threads = 1;
  void* stream = nullptr;
  // Programmatic dependent launch: the kernel may start before the previous one has ended, so it
  // must call wait_for_previous_grid() before it touches global memory.
  bool overlap_previous = false;
  unsigned shared_bytes = 0;
  unsigned cluster = 1;
};

// Not copyable, since the configuration points at the attributes.
class LaunchConfig {
 public:
  explicit LaunchConfig(const Launch& launch) {
    config_.gridDim = dim3(launch.blocks);
    config_.blockDim = dim3(launch.threads);
    config_.dynamicSmemBytes = launch.shared_bytes;
    config_.stream = static_cast<cudaStream_t>(launch.stream);
    config_.attrs = attributes_;
    if (launch.cluster > 1)
      add(cudaLaunchAttributeClusterDimension).clusterDim = {launch.cluster, 1, 1};
    if (launch.overlap_previous)
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchConfig_t config_ = {};
  cudaLaunchAttribute attributes_[2] = {};
};

// cudaLaunchKernelEx converts each argument to the kernel's own parameter type.
template <class... Parameters, class... Arguments>
Status launch(void (*kernel)(Parameters...), const Launch& how, const Arguments&... arguments) {
  static_assert(sizeof...(Parameters) == sizeof...(Arguments), "wrong number of kernel arguments");
  return status_of(cudaLaunchKernelEx(LaunchConfig(how).get(), kernel, arguments...));
}

// Raises the kernel's shared memory limit on this device, and counts the clusters that can run at
// once with one block to a multiprocessor.
template <class... Parameters>
Status prepare_persistent(void (*kernel)(Parameters...), Launch how, int device, int& clusters) {
  int multiprocessors;
  GEMMERY_TRY_CUDA(
      cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  GEMMERY_TRY_CUDA(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, how.shared_bytes));
  clusters = multiprocessors / how.cluster;
  if (how.cluster > 1) {
    int resident;  // fewer where clusters do not divide the chip's groups of multiprocessors
    how.blocks = clusters * how.cluster;
    GEMMERY_TRY_CUDA(cudaOccupancyMaxActiveClusters(&resident, kernel, LaunchConfig(how).get()));
    clusters = smaller(clusters, resident);
  }
  if (clusters > 0) return GEMMERY_OK;
  return fail(GEMMERY_UNSUPPORTED, "cluster: this device cannot run a cluster of %u", how.cluster);
}

}  // namespace gemmery::cuda
