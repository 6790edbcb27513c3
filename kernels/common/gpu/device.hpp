// The current CUDA or HIP device, and its errors as statuses.
#pragma once

#include "common/kernel.hpp"

// The two runtimes name most things alike but for the prefix.
#ifdef __HIP__
#define GEMMERY_RUNTIME(name) hip##name
#define GEMMERY_RUNTIME_NAME "hip"
#else
#define GEMMERY_RUNTIME(name) cuda##name
#define GEMMERY_RUNTIME_NAME "cuda"
#endif

// GEMMERY_TRY_GPU(Malloc(&data, bytes))
#define GEMMERY_TRY_GPU(call) GEMMERY_TRY(::gemmery::gpu::status_of(GEMMERY_RUNTIME(call)))

namespace gemmery::gpu {

using Stream = GEMMERY_RUNTIME(Stream_t);

inline Status status_of(GEMMERY_RUNTIME(Error_t) error) {
  if (error == GEMMERY_RUNTIME(Success)) return GEMMERY_OK;
  // The error is reported here, so it is cleared before the caller's next check.
  (void)GEMMERY_RUNTIME(GetLastError)();
  return fail(GEMMERY_DEVICE_ERROR, GEMMERY_RUNTIME_NAME ": %s (%s)",
              GEMMERY_RUNTIME(GetErrorString)(error), GEMMERY_RUNTIME(GetErrorName)(error));
}

// A positive number that is worked out once for each device. Threads that race compute the same.
// What depends on the context, as a function's attributes do, belongs in a PerContext.
class PerDevice {
 public:
  Status get(int& value, Status (*compute)(int device, int& value)) {
    int device;
    GEMMERY_TRY_GPU(GetDevice(&device));
    if (device >= kRemembered) return compute(device, value);
    value = __atomic_load_n(&values_[device], __ATOMIC_ACQUIRE);
    if (value) return GEMMERY_OK;
    GEMMERY_TRY(compute(device, value));
    __atomic_store_n(&values_[device], value, __ATOMIC_RELEASE);
    return GEMMERY_OK;
  }

 private:
  static constexpr int kRemembered = 64;
  int values_[kRemembered] = {};
};

#ifdef __HIP__
constexpr int kLanes = 64;
constexpr auto kMultiprocessorCount = hipDeviceAttributeMultiprocessorCount;
constexpr auto kCooperativeLaunch = hipDeviceAttributeCooperativeLaunch;
#else
constexpr int kLanes = 32;
constexpr auto kMultiprocessorCount = cudaDevAttrMultiProcessorCount;
constexpr auto kCooperativeLaunch = cudaDevAttrCooperativeLaunch;

// The compute capability, as in 90 for 9.0.
inline Status compute_capability(int& capability) {
  static PerDevice capabilities;
  return capabilities.get(capability, [](int device, int& found) -> Status {
    int major, minor;
    GEMMERY_TRY_GPU(DeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
    GEMMERY_TRY_GPU(DeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
    found = major * 10 + minor;
    return GEMMERY_OK;
  });
}
#endif

// Counts the whole device's SMs. A launch may have fewer: see Context.
inline Status count_multiprocessors(int& count) {
  static PerDevice counts;
  return counts.get(count, [](int device, int& found) {
    return status_of(GEMMERY_RUNTIME(DeviceGetAttribute)(&found, kMultiprocessorCount, device));
  });
}

}  // namespace gemmery::gpu
