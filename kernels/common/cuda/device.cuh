// The current CUDA device, and its errors as statuses.
#pragma once

#include "common/kernel.hpp"

#define GEMMERY_TRY_CUDA(expression) GEMMERY_TRY(::gemmery::cuda::status_of(expression))

namespace gemmery::cuda {

inline Status status_of(cudaError_t error) {
  if (error == cudaSuccess) return GEMMERY_OK;
  cudaGetLastError();  // reported here, so it must not surface in someone else's next check
  return fail(GEMMERY_DEVICE_ERROR, "cuda: %s (%s)", cudaGetErrorString(error),
              cudaGetErrorName(error));
}

// A positive number that is worked out once for each device. Threads that race compute the same.
class PerDevice {
 public:
  template <class Compute>
  Status get(int& value, Compute compute) {
    int device;
    GEMMERY_TRY_CUDA(cudaGetDevice(&device));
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

}  // namespace gemmery::cuda
