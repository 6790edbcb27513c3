// A release's choice of kernel. A tuned shape gets its winner. For any other, each contestant's own
// estimate is corrected by how it did against that estimate on the nearest tuned shapes.
#pragma once

#include <math.h>

#include "common/exports.hpp"
#include "common/gemm.hpp"

namespace gemmery {

inline bool is_plain_gemm(const Call& call) { return strcmp(operation_of(call), "gemm") == 0; }

struct Contestant {
  const Kernel* kernel;
  const char* options;
};

struct TunedShape {
  int64_t m, n, k;
  float log_m, log_n, log_k;
  int winner;
  const float* log_ratios;  // of time to estimate, for each contestant; NaN if not measured
};

// The contestants for one operation, dtype and layout.
struct DispatchTable {
  const char* operation;
  int dtype;
  const char* layout;
  const Contestant* contestants;
  int contestant_count;
  const TunedShape* shapes;
  int shape_count;

  // Where the layout is not tested here, the kernels themselves decline it.
  bool matches(const Call& call) const {
    const Tensor* const operands = call.operands;
    if (strcmp(operation, operation_of(call)) != 0 || operands[0].dtype != dtype) return false;
    return !is_plain_gemm(call) ||
           (has_order(operands[0], layout[0] == 'r') && has_order(operands[1], layout[1] == 'r'));
  }

  const Contestant* winner(int64_t m, int64_t n, int64_t k) const {
    for (const TunedShape* shape = shapes; shape < shapes + shape_count; ++shape)
      if (shape->m == m && shape->n == n && shape->k == k) return contestants + shape->winner;
    return nullptr;
  }

  // The mean of the contestant's log ratios, weighted by nearness.
  float correction(int contestant, float log_m, float log_n, float log_k) const {
    float sum = 0, weights = 0;
    for (const TunedShape* shape = shapes; shape < shapes + shape_count; ++shape) {
      const float ratio = shape->log_ratios[contestant];
      if (ratio != ratio) continue;
      const float m = shape->log_m - log_m, n = shape->log_n - log_n, k = shape->log_k - log_k;
      const float weight = 1 / (0.5f + m * m + n * n + k * k);
      sum += weight * ratio;
      weights += weight;
    }
    return weights > 0 ? sum / weights : kUnmeasured;
  }

  static constexpr float kUnmeasured = 1e6;  // a last resort, after all that were measured
};

inline Status try_contestant(const Contestant& contestant, Call call, Candidate& candidate,
                             Plan& plan) {
  candidate.kernel = contestant.kernel;
  GEMMERY_TRY(set_options(candidate, contestant.options, call.options));
  call.options = candidate.options;
  return contestant.kernel->plan(call, plan);
}

inline Status refuse_call(const DispatchTable* tables, int count, const Call& call) {
  const Tensor& a = call.operands[0];
  char held[256] = "";
  bool has_dtype = false;
  for (const DispatchTable* table = tables; table < tables + count; ++table) {
    if (strcmp(table->operation, operation_of(call)) != 0) continue;
    has_dtype |= table->dtype == a.dtype;
    snprintf(held + strlen(held), sizeof held - strlen(held), "%s%s %s", *held ? ", " : "",
             dtype_name(table->dtype), table->layout);
  }
  if (!*held)
    return fail(GEMMERY_UNSUPPORTED, "operation: this release has no %s", operation_of(call));
  if (!is_plain_gemm(call))
    return fail(GEMMERY_UNSUPPORTED, "dtype: the first operand is %s; this release has %s",
                dtype_name(a.dtype), held);
  return fail(
      GEMMERY_UNSUPPORTED, "%s: A is %s and %s-major, and B is %s-major; this release has %s",
      has_dtype ? "layout" : "dtype", dtype_name(a.dtype), has_order(a, true) ? "row" : "column",
      has_order(call.operands[1], true) ? "row" : "column", held);
}

// What shapes are compared by: the output's rows and columns, and the first operand's columns.
// For a GEMM that is M, N and K. Operation.dispatch_shape gives the same.
inline Status read_shape(const Call& call, int64_t& m, int64_t& n, int64_t& k) {
  if (is_plain_gemm(call)) GEMMERY_TRY(check_gemm_operands(call));
  if (call.operand_count < 1 || !call.operands)
    return fail(GEMMERY_INVALID, "operands: the call has none");
  const Tensor &first = call.operands[0], &output = call.operands[call.operand_count - 1];
  if (smaller(first.rank, output.rank) < 1 || larger(first.rank, output.rank) > GEMMERY_MAX_RANK)
    return fail(GEMMERY_INVALID, "rank: an operand's is not from 1 to %d", GEMMERY_MAX_RANK);
  m = 1;
  for (int i = 0; i < output.rank - 1; ++i) m *= output.extent[i];
  n = output.extent[output.rank - 1];
  k = first.extent[first.rank - 1];
  return GEMMERY_OK;
}

inline Status choose_from(const DispatchTable* tables, int count, const Call& call,
                          Candidate& chosen) {
  int64_t m, n, k;
  GEMMERY_TRY(read_shape(call, m, n, k));
  Plan plan;
  bool matched = false;  // several may match, where a dimension is 1
  for (const DispatchTable* table = tables; table < tables + count; ++table) {
    if (!table->matches(call)) continue;
    matched = true;
    const Contestant* winner = table->winner(m, n, k);
    if (winner && try_contestant(*winner, call, chosen, plan) == GEMMERY_OK) return GEMMERY_OK;
  }
  if (!matched) return refuse_call(tables, count, call);

  const float log_m = logf(m + 8.f), log_n = logf(n + 8.f), log_k = logf(k + 8.f);
  float best = INFINITY;
  Status refusal = GEMMERY_UNSUPPORTED;
  for (const DispatchTable* table = tables; table < tables + count; ++table) {
    if (!table->matches(call)) continue;
    for (int i = 0; i < table->contestant_count; ++i) {
      Candidate candidate;
      refusal = try_contestant(table->contestants[i], call, candidate, plan = {});
      if (refusal == GEMMERY_UNSUPPORTED) continue;
      GEMMERY_TRY(refusal);
      const float predicted = logf(plan.cost) + table->correction(i, log_m, log_n, log_k);
      if (predicted < best) best = predicted, chosen = candidate;
    }
  }
  return best < INFINITY ? GEMMERY_OK : refusal;
}

}  // namespace gemmery
