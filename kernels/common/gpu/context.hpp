// The context that a launch runs in. It belongs to the caller, so it is read and never replaced.
#pragma once

#ifndef __HIP__
#include <cuda.h>
#endif

#include "common/gpu/device.hpp"

namespace gemmery::gpu {

struct Context {
  void* stream;
  int device;
  uint64_t id;  // of the thread's current context; no later context has it again
  int sms;      // available to the stream; a green context has only some of the device's
};

#ifdef __HIP__

// HIP has one context for each device.
inline Status find_context(void* stream, Context& context) {
  context.stream = stream;
  GEMMERY_TRY_GPU(GetDevice(&context.device));
  context.id = context.device;
  return count_multiprocessors(context.sms);
}

#else

// Looks a driver function up through the runtime, so that the library links and loads without a
// driver. The result is null where the driver is older than `version`, as in 12040 for CUDA 12.4.
// Threads that race find the same.
class DriverLookup {
 public:
  void* find(const char* name, int version) {
    void* found = __atomic_load_n(&found_, __ATOMIC_RELAXED);
    if (!found) {
      if (status_of(cudaGetDriverEntryPointByVersion(name, &found, version, cudaEnableDefault)) ||
          !found)
        found = this;  // stands for a function that the driver lacks
      __atomic_store_n(&found_, found, __ATOMIC_RELAXED);
    }
    return found == this ? nullptr : found;
  }

 private:
  void* found_ = nullptr;
};

#define GEMMERY_DRIVER_FUNCTION(name, version)                             \
  [] {                                                                     \
    static ::gemmery::gpu::DriverLookup lookup;                            \
    return reinterpret_cast<decltype(&name)>(lookup.find(#name, version)); \
  }()

inline Status status_of(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return GEMMERY_OK;
  return fail(GEMMERY_DEVICE_ERROR, "cuda: %s gave error %d", function, int(result));
}

// A thread with no context gets its device's primary one, as it would from any launch. So does
// one whose context cudaDeviceReset has destroyed.
inline Status identify_current_context(int device, uint64_t& id) {
  const auto get_current = GEMMERY_DRIVER_FUNCTION(cuCtxGetCurrent, 12000);
  const auto get_id = GEMMERY_DRIVER_FUNCTION(cuCtxGetId, 12000);
  if (!get_current || !get_id)
    return fail(GEMMERY_DEVICE_ERROR, "driver: it is older than CUDA 12");
  CUcontext current = nullptr;
  unsigned long long found;
  // The state is checked first because compute-sanitizer reports every call that fails.
  get_current(&current);
  if (!current || get_id(nullptr, &found) != CUDA_SUCCESS) {
    GEMMERY_TRY_GPU(SetDevice(device));
    GEMMERY_TRY(status_of(get_id(nullptr, &found), "cuCtxGetId"));
  }
  id = found;
  return GEMMERY_OK;
}

// A green context's stream keeps to that context's SMs, whichever context is current. The null
// stream is the current context's.
inline Status count_sms_of(void* stream, int& sms) {
  const auto get_green = GEMMERY_DRIVER_FUNCTION(cuStreamGetGreenCtx, 12040);
  CUgreenCtx green = nullptr;
  if (get_green)
    GEMMERY_TRY(status_of(get_green(static_cast<CUstream>(stream), &green), "cuStreamGetGreenCtx"));
  if (!green) return count_multiprocessors(sms);
  const auto get_resource = GEMMERY_DRIVER_FUNCTION(cuGreenCtxGetDevResource, 12040);
  CUdevResource resource = {};
  GEMMERY_TRY(status_of(get_resource(green, &resource, CU_DEV_RESOURCE_TYPE_SM),
                        "cuGreenCtxGetDevResource"));
  sms = resource.sm.smCount;
  return GEMMERY_OK;
}

inline Status find_context(void* stream, Context& context) {
  context.stream = stream;
  GEMMERY_TRY_GPU(GetDevice(&context.device));
  GEMMERY_TRY(identify_current_context(context.device, context.id));
  return count_sms_of(stream, context.sms);
}

#endif

// A number from 1 to 65,535 that is worked out once for each context and SM count. Contexts come
// and go, so a new one may evict another's entry, which is then computed again.
class PerContext {
 public:
  Status get(const Context& context, int& value, Status (*compute)(const Context&, int& value)) {
    // The key and the value share one word, so that no thread sees one without the other.
    const uint64_t key = (context.id + 1) << kFieldBits | context.sms;
    uint64_t* const slot = &slots_[key % kSlots];
    const uint64_t held = __atomic_load_n(slot, __ATOMIC_ACQUIRE);
    if (held >> kFieldBits == key) return value = uint16_t(held), GEMMERY_OK;
    GEMMERY_TRY(compute(context, value));
    __atomic_store_n(slot, key << kFieldBits | value, __ATOMIC_RELEASE);
    return GEMMERY_OK;
  }

 private:
  static constexpr int kFieldBits = 16, kSlots = 61;
  uint64_t slots_[kSlots] = {};
};

}  // namespace gemmery::gpu
