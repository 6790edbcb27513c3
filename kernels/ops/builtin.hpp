// The shipped elementwise ops. builtin.py has their references.
#pragma once

#include <math.h>

#include "common/kernel.hpp"

namespace gemmery::ops {

// Good to a few last places. On NVIDIA the exact forms would be most of a kernel's code.
#ifdef __CUDACC__
GEMMERY_DEVICE float reciprocal(float x) { return __fdividef(1, x); }
GEMMERY_DEVICE float exponential(float x) { return __expf(x); }
#else
GEMMERY_DEVICE float reciprocal(float x) { return 1 / x; }
GEMMERY_DEVICE float exponential(float x) { return expf(x); }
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
    return sum * reciprocal(1 + exponential(-sum));
  }
};

// The exact form, x Phi(x). Phi is Abramowitz and Stegun's 7.1.26, good to 1e-7, which needs no
// device library.
struct Gelu {
  template <class... Ds>
  GEMMERY_DEVICE float operator()(float x, Ds... ds) const {
    const float sum = (x + ... + ds), z = fabsf(sum) * 0.70710678f,
                t = reciprocal(1 + 0.3275911f * z);
    const float series =
        t * (0.254829592f +
             t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const float tail = 0.5f * series * exponential(-z * z);
    return sum * (sum < 0 ? tail : 1 - tail);
  }
};

using Bias = MultiDAdd;
using BiasRelu = Relu;
using BiasSilu = Silu;
using BiasGelu = Gelu;

}  // namespace gemmery::ops
