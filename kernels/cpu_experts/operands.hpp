// What one product of one expert reads and writes.
#pragma once

#include "common/experts.hpp"

namespace gemmery::cpu_experts {

struct Operands {
  const ExpertWeights& weights;
  int expert, count;
  const uint16_t* rows;  // `count` of them, with no gaps
  float* results;        // a row of `stride()` for each
  char *shared, *own;    // workspace: of all the threads, and of this one

  static int64_t stride_of(int64_t columns) { return round_up(columns, 64) + 16; }
  int64_t stride() const { return stride_of(weights.rows); }
};

}  // namespace gemmery::cpu_experts
