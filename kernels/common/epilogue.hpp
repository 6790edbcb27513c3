// Turns accumulators into the output: E = op(alpha scales accumulators, Ds) + beta E, rounded once.
#pragma once

#include "common/job.hpp"

namespace gemmery {

// The kCount elements from (row, column), which must be inside the matrix and aligned.
template <class Element, int kCount>
GEMMERY_DEVICE Run<Element, kCount>& run_at(const MatrixOf<Element>& matrix, int row, int column) {
  return *reinterpret_cast<Run<Element, kCount>*>(matrix.data + row * matrix.pitch + column);
}

// The factors that are the same for every output.
template <class V>
GEMMERY_DEVICE float common_factor(const Problem<V>& p, const Scalars& scalars) {
  float factor = scalars.alpha;
  if constexpr (V::kScalingA == kByTensor) factor *= *p.scales_a.data;
  if constexpr (V::kScalingB == kByTensor) factor *= *p.scales_b.data;
  return factor;
}

template <class V>
GEMMERY_DEVICE float scaled_by_lines(const Problem<V>& p, int row, int column, float value) {
  if constexpr (V::kScalingA == kByLine) value *= p.scales_a.at(row, 0);
  if constexpr (V::kScalingB == kByLine) value *= p.scales_b.at(0, column);
  return value;
}

// Applies the row and column scales, and then the op.
template <int kCount, class V>
GEMMERY_DEVICE void fuse(const Problem<V>& p, float op_scale, int row, int column, float* values) {
  Run<typename V::Output, kCount> d[larger(V::kDs, 1)];
  if constexpr (V::kDs > 0) {
    GEMMERY_UNROLL
    for (int j = 0; j < V::kDs; ++j) d[j] = run_at<typename V::Output, kCount>(p.d[j], row, column);
  }
  GEMMERY_UNROLL
  for (int i = 0; i < kCount; ++i) {
    float inputs[1 + V::kDs] = {scaled_by_lines(p, row, column + i, values[i])};
    if constexpr (V::kDs > 0) {
      GEMMERY_UNROLL
      for (int j = 0; j < V::kDs; ++j) inputs[1 + j] = d[j][i];
    }
    values[i] = apply<typename V::Op, 1 + V::kDs>(op_scale, inputs);
  }
}

// A linear layer's bias, activation and residual, which take the place of `fuse`.
template <int kCount, class V>
GEMMERY_DEVICE void fuse_linear(const Problem<V>& p, int activation, int row, int column,
                                float* values) {
  const auto add = [&](const MatrixOf<typename V::Output>& d) {
    if (!d.data) return;
    const auto run = run_at<typename V::Output, kCount>(d, row, column);
    GEMMERY_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] += run[i];
  };
  GEMMERY_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] = scaled_by_lines(p, row, column + i, values[i]);
  add(p.d[kBias]);
  V::Op::template apply<kCount>(activation, values);
  add(p.d[kResidual]);
}

template <int kCount, class V>
GEMMERY_DEVICE void store(const Problem<V>& p, float beta, int row, int column, float* values) {
  auto& run = run_at<typename V::Output, kCount>(p.c, row, column);
  if (beta != 0) {
    const auto old = run;
    GEMMERY_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] += beta * old[i];
  }
  run = Run<typename V::Output, kCount>::rounded(values);
}

// The whole epilogue for kCount outputs. `factor` comes from common_factor. A gated layer's
// accumulators are kCount gates, then kCount ups.
template <int kCount, class V>
GEMMERY_DEVICE void finish(const Problem<V>& p, const Scalars& scalars, float factor, int row,
                           int column, const float* accumulators) {
  float values[kCount];
  GEMMERY_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] = factor * accumulators[i];
  if constexpr (V::kLayer == kGated) {
    V::Op::template apply<kCount>(scalars.activation, values);
    GEMMERY_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] *= factor * accumulators[kCount + i];
  } else if constexpr (V::kLayer == kLinear) {
    fuse_linear<kCount>(p, scalars.activation, row, column, values);
  } else {
    fuse<kCount>(p, scalars.op_scale, row, column, values);
  }
  store<kCount>(p, scalars.beta, row, column, values);
}

// Whether the output and the Ds can be moved in aligned vectors of that many elements.
template <class V>
GEMMERY_HOST_DEVICE bool outputs_in_runs(const Problem<V>& p, int elements) {
  bool whole = p.c.in_whole_runs(elements);
  if constexpr (V::kDs > 0)
    for (const auto& d : p.d) whole = whole && d.in_whole_runs(elements);
  return whole;
}

}  // namespace gemmery
