// Threads take pieces of lines.
#pragma once

#include "common/cpu/vector.hpp"
#include "elementwise/call.hpp"

namespace gemmery::elementwise {

template <class Config>
struct Elementwise {
  static Status plan(const Call& call, Plan& plan) {
    Operands<Config> operands;
    GEMMERY_TRY(operands.read(call));
    plan.cost = 1000 + operands.elements();
    return GEMMERY_OK;
  }

  static Status run(const Call& call) {
    constexpr int64_t kPiece = 1 << 14, kWorthAThread = 1 << 16;
    Operands<Config> o;
    GEMMERY_TRY(o.read(call));
    const int64_t length = o.output.length, pieces = ceil_div(length, kPiece);
#pragma omp parallel for if (o.elements() > kWorthAThread)
    for (int64_t index = 0; index < o.output.lines * pieces; ++index) {
      const int64_t line = index / pieces, first = index % pieces * kPiece;
      for (int64_t x = first; x < smaller(first + kPiece, length); x += cpu::kLanes) {
        cpu::Floats values[Config::kInputs];
        for (int i = 0; i < Config::kInputs; ++i)
          values[i] = cpu::load_floats<typename Config::Element>(
              o.inputs[i].data + line * o.inputs[i].pitch + x, length - x);
        cpu::store_floats<typename Config::Output>(
            o.output.data + line * o.output.pitch + x, length - x,
            cpu::apply_to_lanes<typename Config::Op, Config::kInputs>(1, values));
      }
    }
    return GEMMERY_OK;
  }
};

}  // namespace gemmery::elementwise
