// The exports' view of a CUDA device.
#pragma once

#include "common/cuda/device.cuh"

namespace gemmery {

// The toolchain defines the compute capabilities that the library runs on, as in 90 for 9.0.
inline Status check_platform() {
  static cuda::PerDevice capabilities;
  int capability;
  GEMMERY_TRY(capabilities.get(capability, [](int device, int& found) -> Status {
    int major, minor;
    GEMMERY_TRY_CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
    GEMMERY_TRY_CUDA(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
    found = major * 10 + minor;
    return GEMMERY_OK;
  }));
  if (capability >= GEMMERY_FIRST_SM && capability <= GEMMERY_LAST_SM) return GEMMERY_OK;
  return fail(GEMMERY_DEVICE_ERROR, "arch: this library is for sm_%d, and the GPU is sm_%d",
              GEMMERY_FIRST_SM, capability);
}

struct DeviceBuffer {
  void* data = nullptr;
  ~DeviceBuffer() { cudaFree(data); }
};

// The output is the last operand. Only its own elements are copied back: the gaps between its
// rows may be another thread's.
inline Status run_on_host_operands(const Kernel& kernel, Call call) {
  constexpr int kMostOperands = 16;
  Plan plan;
  GEMMERY_TRY(kernel.plan(call, plan));
  if (call.operand_count > kMostOperands)
    return fail(GEMMERY_UNSUPPORTED, "operands: at most %d can be copied", kMostOperands);

  struct Lines {
    size_t count, bytes, pitch;
  } lines = {};
  DeviceBuffer buffers[kMostOperands], workspace;
  Tensor copies[kMostOperands];
  for (int i = 0; i < call.operand_count; ++i) {
    const Tensor& host = call.operands[i];
    if (host.rank != 2) return fail(GEMMERY_UNSUPPORTED, "rank: only matrices can be copied");
    const size_t element = host.dtype == GEMMERY_FP32 ? 4 : 2;
    const int inner = host.extent[1] == 1 || host.stride[1] == 1, outer = !inner;
    lines = {size_t(host.extent[outer]), host.extent[inner] * element,
             host.stride[outer] * element};
    if (lines.count == 1) lines.pitch = lines.bytes;
    copies[i] = host;
    if (lines.count == 0 || lines.bytes == 0) continue;
    GEMMERY_TRY_CUDA(cudaMalloc(&buffers[i].data, lines.count * lines.bytes));
    GEMMERY_TRY_CUDA(cudaMemcpy2D(buffers[i].data, lines.bytes, host.data, lines.pitch, lines.bytes,
                                  lines.count, cudaMemcpyHostToDevice));
    copies[i].data = buffers[i].data;
    copies[i].stride[inner] = 1;
    copies[i].stride[outer] = host.extent[inner];
  }
  const int output = call.operand_count - 1;
  void* const destination = call.operands[output].data;
  call.operands = copies;
  GEMMERY_TRY(kernel.plan(call, plan));  // the copies' alignment decides the workspace
  GEMMERY_TRY_CUDA(cudaMalloc(&workspace.data, plan.workspace_bytes));
  call.stream = nullptr;
  call.workspace = workspace.data;
  call.workspace_bytes = plan.workspace_bytes;
  GEMMERY_TRY(kernel.run(call));
  if (!buffers[output].data) return GEMMERY_OK;
  return cuda::status_of(cudaMemcpy2D(destination, lines.pitch, buffers[output].data, lines.bytes,
                                      lines.bytes, lines.count, cudaMemcpyDeviceToHost));
}

}  // namespace gemmery
