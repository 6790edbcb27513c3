// One problem of a GEMM variant, as the operands and the epilogue of a product.
#pragma once

#include "common/cpu/product/lines.hpp"
#include "common/job.hpp"

namespace gemmery::cpu_gemm {

using namespace gemmery::cpu_product;

template <class Config>
struct Source {
  using Output = typename Config::Output;

  int64_t m, n, k;
  StoredLines a, b[Config::kBs];
  MatrixOf<Output> c, d[larger(Config::kDs, 1)];
  Scalars scalars;

  Source(const Problem<Config>& p, const Scalars& scalars)
      : m(p.m), n(p.n), k(p.k), a{p.a[0].data, p.a[0].pitch}, c(p.c), scalars(scalars) {
    for (int i = 0; i < Config::kBs; ++i) b[i] = {p.b[i].data, p.b[i].pitch};
    for (int i = 0; i < Config::kDs; ++i) d[i] = p.d[i];
  }

  const void* output_at(int64_t row, int64_t column) const {
    return c.data + row * c.pitch + column;
  }

  __attribute__((always_inline)) void store(int64_t row, int64_t column,
                                            const Floats (&sums)[Config::kBs]) const {
    const auto in = [&](const MatrixOf<Output>& matrix) {
      return matrix.data + row * matrix.pitch + column;
    };
    const int64_t count = n - column;
    Floats value = scalars.alpha * sums[0];
    if constexpr (Config::kLayer == kGated) {
      value = activate<typename Config::Op>(scalars.activation, value) * (scalars.alpha * sums[1]);
    } else if constexpr (Config::kLayer == kLinear) {
      if (d[kBias].data) value += load_floats<Output>(in(d[kBias]), count);
      if (scalars.activation) value = activate<typename Config::Op>(scalars.activation, value);
      if (d[kResidual].data) value += load_floats<Output>(in(d[kResidual]), count);
    } else if constexpr (Config::kHasOp) {
      Floats inputs[1 + Config::kDs] = {value};
      for (int i = 0; i < Config::kDs; ++i) inputs[1 + i] = load_floats<Output>(in(d[i]), count);
      value = apply_to_lanes<typename Config::Op, 1 + Config::kDs>(scalars.op_scale, inputs);
    }
    if (scalars.beta != 0) value += scalars.beta * load_floats<Output>(in(c), count);
    store_floats<Output>(in(c), count, value);
  }
};

}  // namespace gemmery::cpu_gemm
