// Waits for the signal that a chunk of streamed input has arrived.
#pragma once

#include "common/gpu/device.hpp"
#include "common/streaming.hpp"

namespace gemmery::gpu {

#ifdef __HIP__

GEMMERY_DEVICE uint64_t wall_ticks() { return __builtin_amdgcn_s_memrealtime(); }
GEMMERY_DEVICE void nap() { __builtin_amdgcn_s_sleep(16); }
GEMMERY_DEVICE uint32_t acquire(const uint32_t* from) {
  return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

inline Status ticks_a_millisecond(int& ticks) {
#if HIP_VERSION_MAJOR >= 6
  static PerDevice rates;
  return rates.get(ticks, [](int device, int& kilohertz) {
    return status_of(hipDeviceGetAttribute(&kilohertz, hipDeviceAttributeWallClockRate, device));
  });
#else  // The rate cannot be queried. A slower clock only lengthens the time-out.
  return ticks = 100000, GEMMERY_OK;
#endif
}

#else

GEMMERY_DEVICE uint64_t wall_ticks() {
  uint64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

GEMMERY_DEVICE void nap() { asm volatile("nanosleep.u32 200;"); }

// The load has system scope, since the producer may be another GPU or a copy engine.
GEMMERY_DEVICE uint32_t acquire(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

inline Status ticks_a_millisecond(int& ticks) { return ticks = 1000000, GEMMERY_OK; }

#endif

// One thread's waits for chunks. After a time-out, later waits return at once, and the caller must
// make the results of all those rows NaN.
class ChunkWaiter {
 public:
  // Returns true if a signal was read, so that new data has been acquired.
  GEMMERY_DEVICE bool wait(const Streaming& streaming, int ticks_a_ms, uint32_t tile_row) {
    if (!streaming.signals || tile_row >= streaming.tile_rows || arrived_ == kGaveUp) return false;
    const uint32_t chunk = streaming.chunk_of(tile_row);
    if (chunk == arrived_) return false;
    arrived_ = chunk;
    const uint64_t deadline = wall_ticks() + uint64_t(streaming.timeout_ms) * ticks_a_ms;
    while (!acquire(streaming.signals + chunk)) {
      if (wall_ticks() > deadline) {
        *static_cast<volatile uint32_t*>(streaming.status) = 1 + chunk;
        arrived_ = kGaveUp;
        break;
      }
      nap();
    }
    return true;
  }

  GEMMERY_DEVICE bool gave_up() const { return arrived_ == kGaveUp; }

 private:
  static constexpr uint32_t kNone = ~0u, kGaveUp = ~1u;  // beyond any tile row's chunk
  uint32_t arrived_ = kNone;
};

}  // namespace gemmery::gpu
