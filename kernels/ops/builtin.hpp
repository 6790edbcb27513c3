// The shipped elementwise ops. builtin.py has their references.
#pragma once

#include <math.h>

#include "common/elements.hpp"

namespace gemmery::ops {

// These approximations are right to a few last places. The tensor cores wait while an activation
// runs, so on NVIDIA each is one instruction that flushes subnormal numbers.
#ifdef __CUDACC__
GEMMERY_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
GEMMERY_DEVICE float two_to_the(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#elif defined(__HIP__)
GEMMERY_DEVICE float reciprocal(float x) { return 1 / x; }
GEMMERY_DEVICE float two_to_the(float x) { return exp2f(x); }
#else
inline float reciprocal(float x) { return 1 / x; }
// A compiler can vectorise a loop of these, but not one that calls exp2f. The nearest whole number
// goes into the exponent's bits, and the rest through a Taylor series.
inline float two_to_the(float x) {
  constexpr float kRounder = 3 << 22;  // a sum with it has a last place of 1
  const float clamped = x < -127 ? -127 : x > 128 ? 128 : x, shifted = clamped + kRounder;
  const float y = (clamped - (shifted - kRounder)) * float(M_LN2);
  const float high = 1 / 24.f + y * (1 / 120.f + y * (1 / 720.f + y * (1 / 5040.f)));
  const float power = bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
  return power * (1 + y * (1 + y * (0.5f + y * (1 / 6.f + y * high))));
}
#endif

struct PassThrough {
  template <class... Ignored>
  GEMMERY_DEVICE float operator()(float x, Ignored...) const {
    return x;
  }
};

struct MultiDAdd {
  template <class... Ds>
  GEMMERY_DEVICE float operator()(float x, Ds... ds) const {
    return (x + ... + ds);
  }
};

struct MultiDMultiply {
  template <class... Ds>
  GEMMERY_DEVICE float operator()(float x, Ds... ds) const {
    return (x * ... * ds);
  }
};

struct AddScale {
  float scale;
  template <class... Ds>
  GEMMERY_DEVICE float operator()(float x, Ds... ds) const {
    return scale * (x + ... + ds);
  }
};

struct AddMultiply {
  GEMMERY_DEVICE float operator()(float x, float d0, float d1) const { return (x + d0) * d1; }
};

struct Square {
  GEMMERY_DEVICE float operator()(float x) const { return x * x; }
};

// Each activation is of its arguments' sum, so with one D it is that of a biased product.
struct Relu {
  template <class... Ds>
  GEMMERY_DEVICE float operator()(float x, Ds... ds) const {
    const float sum = (x + ... + ds);
    return sum < 0 ? 0 : sum;
  }
};

struct Silu {
  template <class... Ds>
  GEMMERY_DEVICE float operator()(float x, Ds... ds) const {
    const float sum = (x + ... + ds);
    return sum * reciprocal(1 + two_to_the(sum * float(-M_LOG2E)));
  }
};

// The exact form, x Phi(x), with Phi good to 2e-7. The polynomial is a minimax fit of
// log2 Phi(-t) up to t = 7, weighted by Phi(-t) + 1e-4. It falls for every t, so needs no clamp.
struct Gelu {
  template <class... Ds>
  GEMMERY_DEVICE float operator()(float x, Ds... ds) const {
    const float sum = (x + ... + ds), t = fabsf(sum);
    const float high = -4.995514e-4f + t * (-3.900445e-5f + t * (9.838811e-6f + t * -5.2742e-7f));
    const float middle = -0.052800126f + t * (7.529879e-3f + t * high);
    const float tail = two_to_the(-1 + t * (-1.1511135f + t * (-0.4591195f + t * middle)));
    return sum * (sum < 0 ? tail : 1 - tail);
  }
};

// GPT-2's form, x (1 + tanh(u)) / 2 with u = sqrt(2 / pi) (x + 0.044715 x^3). That is
// x sigmoid(2 u), which keeps its relative precision where tanh is near -1.
struct GeluTanh {
  template <class... Ds>
  GEMMERY_DEVICE float operator()(float x, Ds... ds) const {
    constexpr float kFirst = -M_2_SQRTPI * M_SQRT2 * M_LOG2E, kThird = 0.044715 * kFirst;
    const float sum = (x + ... + ds);
    return sum * reciprocal(1 + two_to_the(sum * (kFirst + kThird * (sum * sum))));
  }
};

using Bias = MultiDAdd;
using BiasRelu = Relu;
using BiasSilu = Silu;
using BiasGelu = Gelu;
using BiasGeluTanh = GeluTanh;

}  // namespace gemmery::ops
