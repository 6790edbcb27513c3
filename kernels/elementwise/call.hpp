// Reads a call as output = Op(inputs...), over row-major matrices of one shape.
#pragma once

#include "common/operands.hpp"
#include "common/options.hpp"
#include "common/variant.hpp"

namespace gemmery::elementwise {

template <class Config>
struct Operands {
  MatrixOf<typename Config::Element> inputs[Config::kInputs];
  MatrixOf<typename Config::Output> output;

  Status read(const Call& call) {
    if (call.operand_count != Config::kInputs + 1 || !call.operands)
      return fail(GEMMERY_INVALID, "operands: this kernel takes %d, not %d", Config::kInputs + 1,
                  call.operands ? call.operand_count : 0);
    GEMMERY_TRY(read_options(call.options, nullptr, 0));
    GEMMERY_TRY(read_matrix<typename Config::Output>(call.operands[Config::kInputs], "the output",
                                                     true, output));
    bool dense = output.pitch == output.length;
    for (int i = 0; i < Config::kInputs; ++i) {
      GEMMERY_TRY(
          read_matrix<typename Config::Element>(call.operands[i], "input", true, inputs[i]));
      GEMMERY_TRY(check_shape(call.operands[i], "input", output.lines, output.length));
      GEMMERY_TRY(check_apart(output.bytes(), inputs[i].bytes(), "input", true));
      dense = dense && inputs[i].pitch == output.length;
    }
    if (dense) {  // one long line, so that an odd length costs nothing
      for (auto& input : inputs) input = {input.data, 1, input.span(), 0};
      output = {output.data, 1, output.span(), 0};
    }
    return GEMMERY_OK;
  }

  int64_t elements() const { return output.lines * output.length; }
};

}  // namespace gemmery::elementwise
