// One thread's tile of a layer: each weight's product with a block of tokens, and the epilogue.
#pragma once

#include "common/cpu/packed_product.hpp"
#include "common/job.hpp"

namespace gemmery::cpu_quantized {

using cpu::Floats;
using cpu::kLanes;
using cpu::vector_at;

template <class C>
class Tile : public cpu::PackedProduct<C> {
  using Element = typename C::Element;

 public:
  // `x` has the `count` reordered tokens from `first` on.
  void compute(const Job<C>& job, int tile, const Floats* x, int first, int count) {
    const Problem<C>& p = job.whole;
    for (int weight = 0; weight < C::kBs; ++weight)
      cpu::PackedProduct<C>::compute(packed::tile_of(p.b[weight], tile), p.k, x, count,
                                     job.scalars.alpha, totals_[weight]);
    for (int token = 0; token < count; ++token)
      for (int i = 0; i < packed::kTileRows && tile * packed::kTileRows + i < p.n; i += kLanes)
        finish(job, token, i, first + token, tile * packed::kTileRows + i);
  }

 private:
  void finish(const Job<C>& job, int token, int offset, int row, int column) const {
    const Problem<C>& p = job.whole;
    const auto load = [&](const Lines<uint16_t>& matrix) {
      if (!matrix.data) return Floats{};
      return cpu::load_floats<Element>(matrix.data + row * matrix.pitch + column, p.n - column);
    };
    Floats value = vector_at<Floats>(totals_[0][token] + offset);
    if constexpr (C::kLayer == kLinear) value += load(p.d[kBias]);
    if (job.scalars.activation)
      value = cpu::activate<typename C::Op>(job.scalars.activation, value);
    if constexpr (C::kLayer == kLinear)
      value += load(p.d[kResidual]);
    else
      value *= vector_at<Floats>(totals_[1][token] + offset);
    if (job.scalars.beta != 0) value += job.scalars.beta * load(p.c);
    cpu::store_floats<Element>(p.c.data + row * p.c.pitch + column, p.n - column, value);
  }

  float totals_[C::kBs][C::kBlockM][packed::kTileRows];
};

}  // namespace gemmery::cpu_quantized
