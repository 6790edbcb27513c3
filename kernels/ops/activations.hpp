// A layer's activation. The call chooses it, so that one kernel serves all of a model's layers.
#pragma once

#include "ops/builtin.hpp"

namespace gemmery::ops {

struct Activation {
  // One branch serves all the values, and every thread takes the same branch.
  template <int kCount>
  GEMMERY_DEVICE static void apply(int activation, float* values) {
    if (activation == GEMMERY_RELU) to_each<Relu, kCount>(values);
    if (activation == GEMMERY_SILU) to_each<Silu, kCount>(values);
    if (activation == GEMMERY_GELU) to_each<Gelu, kCount>(values);
    if (activation == GEMMERY_GELU_TANH) to_each<GeluTanh, kCount>(values);
  }

 private:
  template <class Op, int kCount>
  GEMMERY_DEVICE static void to_each(float* values) {
#ifdef GEMMERY_GPU
#pragma unroll
#else
#pragma omp simd
#endif
    for (int i = 0; i < kCount; ++i) values[i] = Op()(values[i]);
  }
};

}  // namespace gemmery::ops
