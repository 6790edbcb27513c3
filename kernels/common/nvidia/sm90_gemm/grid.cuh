// The kernel's launch shape, and how many of its workers can run at once.
#pragma once

#include "common/gpu/launch.hpp"
#include "common/nvidia/sm90_gemm/kernel.cuh"

namespace gemmery::sm90_gemm {

template <class L>
gpu::Launch launch_shape(int workers, void* stream) {
  gpu::Launch shape;
  shape.blocks = workers * L::kClusterSize;
  shape.threads = L::kThreads;
  shape.stream = stream;
  shape.shared_bytes = L::kSharedBytes;
  shape.cluster = L::kClusterSize;
  return shape;
}

// Counts the clusters that fit with one block on each SM. Also raises the kernel's shared memory
// limit in this context.
template <class L>
Status count_clusters(const gpu::Context& context, int& clusters) {
  const void* const kernel = reinterpret_cast<const void*>(gemm_kernel<L>);
  GEMMERY_TRY(gpu::allow_shared_memory(kernel, context.device, L::kSharedBytes));
  clusters = larger(context.sms / L::kClusterSize, 1);
  if constexpr (L::kClusterSize > 1) {
    int resident;  // fewer where clusters do not divide the chip's groups of SMs
    GEMMERY_TRY(
        gpu::count_resident_clusters(kernel, launch_shape<L>(clusters, context.stream), resident));
    clusters = smaller(clusters, resident);
  }
  return GEMMERY_OK;
}

// How many workers can run at once. A worker is a cluster of blocks.
struct Workers {
  int in_context;  // on the SMs of the call's stream
  int on_device;   // the most in any context
};

template <class L>
Status count_workers(void* stream, const Streaming& streaming, Workers& workers) {
  static gpu::PerContext resident_clusters;
  gpu::Context context;
  int device_sms;
  GEMMERY_TRY(gpu::find_context(stream, context));
  GEMMERY_TRY(resident_clusters.get(context, workers.in_context, count_clusters<L>));
  GEMMERY_TRY(gpu::count_multiprocessors(device_sms));
  workers.on_device = larger(device_sms / L::kClusterSize, workers.in_context);
  if constexpr (L::kStreamed) {
    GEMMERY_TRY(streaming.spare(workers.in_context, L::kClusterSize, 1));
    GEMMERY_TRY(streaming.spare(workers.on_device, L::kClusterSize, 1));
  }
  return GEMMERY_OK;
}

}  // namespace gemmery::sm90_gemm
