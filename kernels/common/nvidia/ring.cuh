// A position in a ring buffer of pipeline stages, each of which has its own barriers.
#pragma once

#include <stdint.h>

namespace gemmery {

template <int kStages>
struct RingPosition {
  int stage = 0;
  uint32_t phase = 0;  // the parity of the trips around the ring

  __device__ void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }

  __device__ void skip(unsigned steps) {
    phase ^= (stage + steps) / kStages % 2;
    stage = (stage + steps) % kStages;
  }
};

}  // namespace gemmery
