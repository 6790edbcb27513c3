// Division by a number that the host knows. A GPU has no instruction for it, and the compiler's
// routine is a chain of some twenty instructions, which a short kernel would notice.
#pragma once

#include "common/kernel.hpp"

namespace gemmery {

// Dividing multiplies by the reciprocal, rounded up to 32 bits. That is exact for dividends under
// 2^31.
struct Divisor {
  uint32_t multiplier, shift;

  // A divisor of 0 is taken as 1: an empty schedule has such divisors, and never uses them.
  static Divisor of(uint32_t divisor) {
    divisor = larger(divisor, 1u);
    const uint32_t shift = 31 - __builtin_clz(2 * divisor - 1);  // the logarithm, rounded up
    return {uint32_t(ceil_div(int64_t(1) << (31 + shift), divisor)), shift};
  }

  GEMMERY_HOST_DEVICE int divide(uint32_t dividend) const {
    return uint32_t(uint64_t(2 * dividend) * multiplier >> 32) >> shift;
  }
};

}  // namespace gemmery
