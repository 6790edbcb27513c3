// What the exported C functions need of a GPU: a check of the device, and runs on host operands.
#pragma once

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/elements.hpp"
#include "common/gpu/device.hpp"

namespace gemmery {

#ifdef __HIP__

// The toolchain defines GEMMERY_GFX, as in gfx942. A device's name goes on, as in gfx942:xnack-.
#define GEMMERY_SPELL_(word) #word
#define GEMMERY_SPELL(word) GEMMERY_SPELL_(word)
inline Status check_platform() {
  static gpu::PerDevice checked;
  int suitable;
  const Status status = checked.get(suitable, [](int device, int& found) -> Status {
    hipDeviceProp_t properties;
    GEMMERY_TRY_GPU(GetDeviceProperties(&properties, device));
    char* const name = properties.gcnArchName;
    name[strcspn(name, ":")] = 0;
    found = strcmp(name, GEMMERY_SPELL(GEMMERY_GFX)) == 0;
    if (found) return GEMMERY_OK;
    return fail(GEMMERY_DEVICE_ERROR, "arch: this library is for %s, and the GPU is %s",
                GEMMERY_SPELL(GEMMERY_GFX), name);
  });
  if (int device; status && hipGetDevice(&device) != hipSuccess && access("/dev/kfd", R_OK | W_OK))
    return fail(GEMMERY_DEVICE_ERROR,
                "hip: this library needs the amdgpu driver, whose /dev/kfd is absent or not open "
                "to this user");
  return status;
}

#else

// The driver's version, as in 12060 for 12.6, or 0 if the runtime finds no driver that it can ask.
inline int drivers_cuda() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

// Any driver of the toolkit's major version runs its machine code.
inline Status check_driver() {
  constexpr int kMajor = CUDART_VERSION / 1000;
  constexpr const char* kFirst = kMajor == 12   ? " (525 or later)"
                                 : kMajor == 13 ? " (580 or later)"
                                                : "";
  const int found = drivers_cuda();
  if (found / 1000 >= kMajor) return GEMMERY_OK;
  char what[64] = "this machine has none, or one from before CUDA 12";
  if (found)
    snprintf(what, sizeof what, "this one stops at CUDA %d.%d", found / 1000, found / 10 % 100);
  return fail(GEMMERY_DEVICE_ERROR,
              "cuda: this library needs an NVIDIA driver for CUDA %d%s, and %s", kMajor, kFirst,
              what);
}

// The toolchain defines the compute capabilities that the library runs on, as in 90 for 9.0.
inline Status check_platform() {
  int capability;
  if (const Status failure = gpu::compute_capability(capability)) {
    GEMMERY_TRY(check_driver());
    return failure;
  }
  if (capability < GEMMERY_FIRST_SM || capability > GEMMERY_LAST_SM)
    return fail(GEMMERY_DEVICE_ERROR, "arch: this library is for sm_%d, and the GPU is sm_%d",
                GEMMERY_FIRST_SM, capability);
  if (capability / 10 == GEMMERY_FIRST_SM / 10) return GEMMERY_OK;
  // For a later generation the driver compiles the library's PTX, and refuses any newer than
  // itself.
  static const int found = drivers_cuda();
  if (!found || found >= CUDART_VERSION) return GEMMERY_OK;
  return fail(GEMMERY_DEVICE_ERROR,
              "cuda: on sm_%d this library for sm_%d needs an NVIDIA driver for CUDA %d.%d, and "
              "this one stops at CUDA %d.%d",
              capability, GEMMERY_FIRST_SM, CUDART_VERSION / 1000, CUDART_VERSION / 10 % 100,
              found / 1000, found / 10 % 100);
}

#endif

// Moves a tensor between the host and a dense copy, which the first move allocates. Only its own
// elements move: the gaps between its lines may be another thread's.
inline Status move_operand(const Tensor& host, Tensor& copy, bool to_device) {
  if (host.rank < 1 || host.rank > GEMMERY_MAX_RANK)
    return fail(GEMMERY_UNSUPPORTED, "rank: only ranks 1 to %d can be copied", GEMMERY_MAX_RANK);
  const int last = host.rank - 1;
  const bool transposed = last && host.extent[last] > 1 && host.stride[last] != 1;
  const int inner = last - transposed, outer = transposed ? last : last - 1;
  const int middle = last - 2, outermost = last - 3;  // negative where the rank is lower
  const auto distinct = [&](int i) -> size_t {
    return i < 0 ? 1 : host.stride[i] ? host.extent[i] : host.extent[i] > 0;
  };
  const size_t element = dtype_bytes(host.dtype), bytes = host.extent[inner] * element;
  const size_t lines = distinct(outer), layers = distinct(middle), stacks = distinct(outermost);
  if (bytes * lines * layers * stacks == 0) return GEMMERY_OK;
  if (host.extent[inner] > 1 && host.stride[inner] != 1)
    return fail(GEMMERY_UNSUPPORTED,
                "strides: an operand with no contiguous side cannot be copied");
  if (to_device) {
    GEMMERY_TRY_GPU(Malloc(&copy.data, bytes * lines * layers * stacks));
    if (lines > 1) copy.stride[outer] = host.extent[inner];
    if (layers > 1) copy.stride[middle] = host.extent[inner] * lines;
    if (stacks > 1) copy.stride[outermost] = host.extent[inner] * lines * layers;
  }
  const size_t stride_bytes = lines > 1 ? host.stride[outer] * element : bytes;
  for (size_t matrix = 0; matrix < layers * stacks; ++matrix) {
    const int64_t first = (layers > 1 ? matrix % layers * host.stride[middle] : 0) +
                          (stacks > 1 ? matrix / layers * host.stride[outermost] : 0);
    char* const here = static_cast<char*>(host.data) + first * element;
    char* const there = static_cast<char*>(copy.data) + matrix * lines * bytes;
    GEMMERY_TRY_GPU(Memcpy2D(to_device ? there : here, to_device ? bytes : stride_bytes,
                             to_device ? here : there, to_device ? stride_bytes : bytes, bytes,
                             lines, GEMMERY_RUNTIME(MemcpyDefault)));
  }
  return GEMMERY_OK;
}

// What a call on host operands holds on the device.
struct DeviceCopies {
  Tensor* operands;
  int count = 0;
  void* workspace = nullptr;
  GEMMERY_RUNTIME(Event_t) events[2] = {};

  ~DeviceCopies() {
    for (int i = 0; i < count; ++i) (void)GEMMERY_RUNTIME(Free)(operands[i].data);
    for (auto event : events)
      if (event) (void)GEMMERY_RUNTIME(EventDestroy)(event);
    (void)GEMMERY_RUNTIME(Free)(workspace);
    free(operands);
  }
};

// With `milliseconds`, runs several times and gives the mean, without the copies.
inline Status run_on_host_operands(const Kernel& kernel, Call call, float* milliseconds = nullptr) {
  constexpr int kTimedRuns = 20;
  Plan plan;
  GEMMERY_TRY(kernel.plan(call, plan));
  if (plan.check_indices) GEMMERY_TRY(plan.check_indices(call));
  const Tensor* const host = call.operands;
  DeviceCopies copies = {static_cast<Tensor*>(malloc(call.operand_count * sizeof(Tensor)))};
  if (!copies.operands) return fail(GEMMERY_DEVICE_ERROR, "memory: the host has none left");
  for (int i = 0; i < call.operand_count; ++i) {
    Tensor& copy = copies.operands[copies.count++] = host[i];
    copy.data = nullptr;
    GEMMERY_TRY(move_operand(host[i], copy, true));
  }
  call.operands = copies.operands;
  GEMMERY_TRY(kernel.plan(call, plan));  // the copies' alignment decides the workspace
  GEMMERY_TRY_GPU(Malloc(&copies.workspace, plan.workspace_bytes));
  call.stream = nullptr;
  call.workspace = copies.workspace;
  call.workspace_bytes = plan.workspace_bytes;
  GEMMERY_TRY(kernel.run(call));
  if (milliseconds) {
    for (auto& event : copies.events) GEMMERY_TRY_GPU(EventCreate(&event));
    GEMMERY_TRY_GPU(EventRecord(copies.events[0], nullptr));
    for (int i = 0; i < kTimedRuns; ++i) GEMMERY_TRY(kernel.run(call));
    GEMMERY_TRY_GPU(EventRecord(copies.events[1], nullptr));
    GEMMERY_TRY_GPU(EventSynchronize(copies.events[1]));
    GEMMERY_TRY_GPU(EventElapsedTime(milliseconds, copies.events[0], copies.events[1]));
    *milliseconds /= kTimedRuns;
  }
  const int every = plan.operands_per_output ? plan.operands_per_output : call.operand_count;
  for (int i = 0; i < call.operand_count; ++i)
    if (plan.outputs ? plan.outputs >> i & 1 : i % every == every - 1)
      GEMMERY_TRY(move_operand(host[i], copies.operands[i], false));
  return GEMMERY_OK;
}

}  // namespace gemmery
