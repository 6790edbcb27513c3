// A release's choice of kernel. A tuned shape gets its winner. For any other, each contestant's own
// estimate is corrected by how it did against that estimate on the nearest tuned shapes.
#pragma once

#include <math.h>

#include "common/exports.hpp"
#include "common/gemm.hpp"

namespace gemmery {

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

// The contestants for one dtype and layout.
struct DispatchTable {
  int dtype;
  const char* layout;
  const Contestant* contestants;
  int contestant_count;
  const TunedShape* shapes;
  int shape_count;

  bool matches(const Tensor& a, const Tensor& b) const {
    return a.dtype == dtype && has_order(a, layout[0] == 'r') && has_order(b, layout[1] == 'r');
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

inline Status refuse_operands(const DispatchTable* tables, int count, const Tensor& a,
                              const Tensor& b) {
  char held[256] = "";
  bool has_dtype = false;
  for (int i = 0; i < count; ++i) {
    has_dtype |= tables[i].dtype == a.dtype;
    snprintf(held + strlen(held), sizeof held - strlen(held), "%s%s %s", i ? ", " : "",
             dtype_name(tables[i].dtype), tables[i].layout);
  }
  return fail(GEMMERY_UNSUPPORTED,
              "%s: A is %s and %s-major, and B is %s-major; this release has %s",
              has_dtype ? "layout" : "dtype", dtype_name(a.dtype),
              has_order(a, true) ? "row" : "column", has_order(b, true) ? "row" : "column", held);
}

inline Status choose_from(const DispatchTable* tables, int count, const Call& call,
                          Candidate& chosen) {
  GEMMERY_TRY(check_gemm_operands(call));
  const Tensor &a = call.operands[0], &b = call.operands[1];
  const int64_t m = a.extent[0], n = b.extent[1], k = a.extent[1];
  Plan plan;
  bool matched = false;  // several may match, where a dimension is 1
  for (const DispatchTable* table = tables; table < tables + count; ++table) {
    if (!table->matches(a, b)) continue;
    matched = true;
    const Contestant* winner = table->winner(m, n, k);
    if (winner && try_contestant(*winner, call, chosen, plan) == GEMMERY_OK) return GEMMERY_OK;
  }
  if (!matched) return refuse_operands(tables, count, a, b);

  const float log_m = logf(m + 8.f), log_n = logf(n + 8.f), log_k = logf(k + 8.f);
  float best = INFINITY;
  Status refusal = GEMMERY_UNSUPPORTED;
  for (const DispatchTable* table = tables; table < tables + count; ++table) {
    for (int i = 0; table->matches(a, b) && i < table->contestant_count; ++i) {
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
