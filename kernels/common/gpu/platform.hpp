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
inline Status move_operand(const Call& host, int index, Tensor* copies, bool to_device) {
  const Tensor& tensor = host.operands[index];
  if (tensor.rank == 0) return GEMMERY_OK;  // an absent operand
  if (tensor.rank < 0 || tensor.rank > GEMMERY_MAX_DECLARED_RANK)
    return fail(GEMMERY_UNSUPPORTED, "rank: an operand of rank %d cannot be copied", tensor.rank);
  const auto extent = [&](int axis) { return gemmery_extent(&host, index, axis); };
  const auto stride = [&](int axis) { return gemmery_stride(&host, index, axis); };
  const auto distinct = [&](int axis) -> size_t {
    return axis < 0 ? 1 : stride(axis) ? extent(axis) : extent(axis) > 0;
  };
  const int last = tensor.rank - 1;
  const bool transposed = last && extent(last) > 1 && stride(last) != 1;
  const int inner = last - transposed, outer = transposed ? last : last - 1;
  const size_t element = dtype_bytes(tensor.dtype), bytes = extent(inner) * element;
  size_t lines = distinct(outer), matrices = 1;
  for (int axis = last - 2; axis >= 0; --axis) matrices *= distinct(axis);
  if (bytes * lines * matrices == 0) return GEMMERY_OK;
  if (extent(inner) > 1 && stride(inner) != 1)
    return fail(GEMMERY_UNSUPPORTED,
                "strides: an operand with no contiguous side cannot be copied");
  if (to_device) {
    GEMMERY_TRY_GPU(Malloc(&copies[index].data, bytes * lines * matrices));
    int64_t dense = extent(inner);
    for (int step = last - 1; step >= 0; --step) {
      const int axis = step == last - 1 ? outer : step;
      Tensor& copy = copies[index + axis / GEMMERY_MAX_RANK * host.operand_count];
      if (distinct(axis) > 1) copy.stride[axis % GEMMERY_MAX_RANK] = dense;
      dense *= distinct(axis);
    }
  }
  const size_t pitch = lines > 1 ? stride(outer) * element : bytes;
  for (size_t matrix = 0; matrix < matrices; ++matrix) {
    int64_t first = 0, rest = matrix;
    for (int axis = last - 2; axis >= 0; rest /= distinct(axis--))
      first += rest % distinct(axis) * stride(axis);
    char* const here = static_cast<char*>(tensor.data) + first * element;
    char* const there = static_cast<char*>(copies[index].data) + matrix * lines * bytes;
    GEMMERY_TRY_GPU(Memcpy2D(to_device ? there : here, to_device ? bytes : pitch,
                             to_device ? here : there, to_device ? pitch : bytes, bytes, lines,
                             GEMMERY_RUNTIME(MemcpyDefault)));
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
  const Call host = call;
  DeviceCopies copies = {static_cast<Tensor*>(malloc(2 * call.operand_count * sizeof(Tensor)))};
  if (!copies.operands) return fail(GEMMERY_DEVICE_ERROR, "memory: the host has none left");
  for (int i = 0; i < call.operand_count; ++i) {
    Tensor& copy = copies.operands[copies.count++] = host.operands[i];
    copy.data = nullptr;
    if (const int more = call.operand_count + i; copy.rank > GEMMERY_MAX_RANK)
      copies.operands[more] = host.operands[more];
    GEMMERY_TRY(move_operand(host, i, copies.operands, true));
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
      GEMMERY_TRY(move_operand(host, i, copies.operands, false));
  return GEMMERY_OK;
}

}  // namespace gemmery
