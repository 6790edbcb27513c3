// kWorkers share a row: the threads of a block on a GPU, and separate partial sums on the cpu.
#pragma once

#include <math.h>

#include "common/operands.hpp"
#include "common/options.hpp"
#ifdef GEMMERY_GPU
#include "common/gpu/launch.hpp"
#endif

namespace family_my_softmax {

using gemmery::larger;
using gemmery::MatrixOf;
using gemmery::Status;

#ifdef GEMMERY_GPU

template <int kWorkers, class Combine>
GEMMERY_DEVICE float over_block(float value, Combine combine) {
  __shared__ float values[kWorkers];
  for (int half = kWorkers / 2; half > 0; half /= 2) {
    values[threadIdx.x] = value;
    __syncthreads();
    value = combine(value, values[threadIdx.x ^ half]);
    __syncthreads();
  }
  return value;
}

template <class Element, int kWorkers>
__global__ void __launch_bounds__(kWorkers) softmax_rows(MatrixOf<Element> x, MatrixOf<Element> y) {
  const auto at = [&](int64_t i) { return widen(Element{}, x.data[blockIdx.x * x.pitch + i]); };
  float largest = -INFINITY, sum = 0;
  for (int64_t i = threadIdx.x; i < x.length; i += kWorkers) largest = larger(largest, at(i));
  largest = over_block<kWorkers>(largest, [](float a, float b) { return larger(a, b); });
  for (int64_t i = threadIdx.x; i < x.length; i += kWorkers) sum += expf(at(i) - largest);
  sum = over_block<kWorkers>(sum, [](float a, float b) { return a + b; });
  for (int64_t i = threadIdx.x; i < x.length; i += kWorkers)
    y.data[blockIdx.x * y.pitch + i] = narrow(Element{}, expf(at(i) - largest) / sum);
}

#else

template <class Element, int kWorkers>
void softmax_rows(MatrixOf<Element> x, MatrixOf<Element> y) {
#pragma omp parallel for
  for (int64_t row = 0; row < x.lines; ++row) {
    const auto at = [&](int64_t i) { return widen(Element{}, x.data[row * x.pitch + i]); };
    float largest = -INFINITY, sums[kWorkers] = {}, sum = 0;
    for (int64_t i = 0; i < x.length; ++i) largest = larger(largest, at(i));
    for (int64_t i = 0; i < x.length; ++i) sums[i % kWorkers] += expf(at(i) - largest);
    for (float part : sums) sum += part;
    for (int64_t i = 0; i < x.length; ++i)
      y.data[row * y.pitch + i] = narrow(Element{}, expf(at(i) - largest) / sum);
  }
}

#endif

template <class Element, int kWorkers>
struct Softmax {
  static Status read(const gemmery::Call& call, MatrixOf<Element>& x, MatrixOf<Element>& y) {
    if (call.operand_count != 2)
      return gemmery::fail(GEMMERY_INVALID, "operands: it takes X and Y");
    GEMMERY_TRY(gemmery::read_matrix<Element>(call.operands[0], "X", true, x));
    GEMMERY_TRY(gemmery::read_matrix<Element>(call.operands[1], "Y", true, y));
    GEMMERY_TRY(gemmery::check_shape(call.operands[1], "Y", x.lines, x.length));
    return gemmery::read_options(call.options, nullptr, 0);
  }

  // The support check. Decline a call with gemmery::fail(GEMMERY_UNSUPPORTED, "rule: why").
  static Status plan(const gemmery::Call& call, gemmery::Plan& plan) {
    MatrixOf<Element> x, y;
    GEMMERY_TRY(read(call, x, y));
    plan.cost = 1 + float(x.lines) * x.length;  // anything that is roughly proportional to the time
    return GEMMERY_OK;
  }

  static Status run(const gemmery::Call& call) {
    MatrixOf<Element> x, y;
    GEMMERY_TRY(read(call, x, y));
    if (x.span() == 0) return GEMMERY_OK;
#ifdef GEMMERY_GPU
    return gemmery::gpu::launch(softmax_rows<Element, kWorkers>,
                                {unsigned(x.lines), kWorkers, call.stream}, x, y);
#else
    softmax_rows<Element, kWorkers>(x, y);
    return GEMMERY_OK;
#endif
  }
};

}  // namespace family_my_softmax
