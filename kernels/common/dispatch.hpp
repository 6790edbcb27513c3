// A release's choice of kernel. A tuned problem gets its winner. For any other, each candidate's
// own estimate is corrected by how it did against that estimate on the nearest tuned problems.
#pragma once

#include <math.h>

#include "common/exports.hpp"
#include "common/operands.hpp"

namespace gemmery {

constexpr int kMostSizes = 16;

struct Shipped {
  const Kernel* kernel;
  const char* options;
};

// Where a call gives one of the operation's sizes. A negative position counts from the end.
struct SizeSource {
  int operand, axis;
  int offset = 0;  // If not 0, the size is the int32 at this offset in the call's arguments.

  // A size that the call lacks counts as 0, and the kernels then say what is wrong with the call.
  int64_t read(const Call& call) const {
    if (offset) {
      const int32_t* const words = static_cast<const int32_t*>(call.args);
      return words && words[0] > offset ? larger(words[offset / sizeof *words], 0) : 0;
    }
    const int index = operand + (operand < 0) * call.operand_count;
    if (!call.operands || index < 0 || index >= call.operand_count) return 0;
    const int rank = call.operands[index].rank;
    const int at = axis + (axis < 0) * smaller(rank, GEMMERY_MAX_RANK);
    return at >= 0 && at < rank ? larger<int64_t>(gemmery_extent(&call, index, at), 0) : 0;
  }
};

// An operand that must lie in the order that the table's layout gives it.
struct Ordered {
  int operand;
  const char* name;
};

// What dispatch reads from a call. release/dispatch.py works out the same for the tuned problems.
struct Key {
  int64_t sizes[kMostSizes];
  float logs[kMostSizes];
  // A hash of the setting and of each operand's first four extents. It tells apart the tuned
  // problems that have the same sizes.
  uint64_t fingerprint;
};

struct TunedProblem {
  Key key;
  int winner;
  const float* log_ratios;  // of time to estimate, for each candidate; NaN if not measured
};

// Whether a matrix, or each matrix in a stack, is row-major or column-major as asked.
inline bool last_axes_have_order(const Tensor& t, bool row_major) {
  if (t.rank < 2 || t.rank > GEMMERY_MAX_RANK) return false;
  const int row = t.rank - 2, column = t.rank - 1;
  return has_order(gemmery_matrix(t.data, gemmery_dtype(t.dtype), t.extent[row], t.extent[column],
                                  t.stride[row], t.stride[column]),
                   row_major);
}

// The candidates for one operation, dtype and layout.
struct DispatchTable {
  const char* operation;
  int dtype;  // of the first operand
  const char* layout;
  Ordered ordered[2];
  int ordered_count;
  SizeSource sources[kMostSizes];
  int size_count;
  int setting_offset;  // of an int32 in the call's arguments, such as an activation; or 0
  const Shipped* candidates;
  int candidate_count;
  const TunedProblem* problems;
  int problem_count;

  bool serves(const Call& call) const { return strcmp(operation, operation_of(call)) == 0; }

  // Compares the operation, the dtype and the layout. The kernels check the rest themselves.
  bool matches(const Call& call) const {
    bool all = serves(call) && call.operands[0].dtype == dtype;
    for (int i = 0; i < ordered_count && all; ++i)
      all = ordered[i].operand < call.operand_count &&
            last_axes_have_order(call.operands[ordered[i].operand], layout[i] == 'r');
    return all;
  }

  Key key_of(const Call& call) const {
    Key key = {};
    for (int i = 0; i < size_count; ++i) key.sizes[i] = sources[i].read(call);
    // The 8 keeps the sizes 1 and 8 from seeming far apart.
    for (int i = 0; i < size_count; ++i) key.logs[i] = logf(key.sizes[i] + 8.f);
    if (uint32_t words[64] = {}; setting_offset && read_sized(call.args, "", words) == GEMMERY_OK)
      key.fingerprint = words[setting_offset / sizeof *words];
    for (const Tensor* t = call.operands; t < call.operands + call.operand_count; ++t)
      for (int axis = 0; axis < smaller(t->rank, GEMMERY_MAX_RANK); ++axis)
        key.fingerprint = key.fingerprint * 0x100000001b3 + t->extent[axis] + 1;
    return key;
  }

  const Shipped* winner(const Key& key) const {
    const TunedProblem* found = nullptr;
    for (const TunedProblem* problem = problems; problem < problems + problem_count; ++problem)
      if (memcmp(problem->key.sizes, key.sizes, sizeof key.sizes) == 0 &&
          (!found || (problem->key.fingerprint == key.fingerprint &&
                      found->key.fingerprint != key.fingerprint)))
        found = problem;
    return found ? candidates + found->winner : nullptr;
  }

  // The mean of the candidate's log ratios, weighted by how near each tuned problem is.
  float correction(int candidate, const Key& key) const {
    float sum = 0, weights = 0;
    for (const TunedProblem* problem = problems; problem < problems + problem_count; ++problem) {
      const float ratio = problem->log_ratios[candidate];
      if (ratio != ratio) continue;
      float distance = 0.5f;
      for (int i = 0; i < size_count; ++i)
        distance += (problem->key.logs[i] - key.logs[i]) * (problem->key.logs[i] - key.logs[i]);
      sum += ratio / distance;
      weights += 1 / distance;
    }
    return weights > 0 ? sum / weights : kUnmeasured;
  }

  static constexpr float kUnmeasured = 1e6;  // ranks a candidate after all the measured ones
};

inline Status try_candidate(const Shipped& shipped, Call call, Candidate& candidate, Plan& plan) {
  candidate.kernel = shipped.kernel;
  GEMMERY_TRY(set_options(candidate, shipped.options, call.options));
  call.options = candidate.options;
  return shipped.kernel->plan(call, plan = {});
}

template <size_t kBytes, class... Values>
void append(char (&text)[kBytes], const char* format, Values... values) {
  snprintf(text + strlen(text), kBytes - strlen(text), format, values...);
}

// Says why no table matches.
inline Status refuse_call(const DispatchTable* tables, int count, const Call& call) {
  const DispatchTable* any = nullptr;
  char held[256] = "", given[128] = "";
  bool has_dtype = false;
  for (const DispatchTable* table = tables; table < tables + count; ++table) {
    if (!table->serves(call)) continue;
    any = table;
    has_dtype |= table->dtype == call.operands[0].dtype;
    append(held, "%s%s %s", *held ? ", " : "", dtype_name(table->dtype), table->layout);
  }
  if (!any)
    return fail(GEMMERY_UNSUPPORTED, "operation: this release has no %s", operation_of(call));
  Candidate candidate;
  Plan plan;
  if (try_candidate(any->candidates[0], call, candidate, plan) == GEMMERY_INVALID)
    return GEMMERY_INVALID;

  append(given, "%s is %s", any->ordered_count ? any->ordered[0].name : "the first operand",
         dtype_name(call.operands[0].dtype));
  for (int i = 0; i < any->ordered_count && any->ordered[i].operand < call.operand_count; ++i) {
    if (i) append(given, ", and %s is", any->ordered[i].name);
    const bool by_rows = last_axes_have_order(call.operands[any->ordered[i].operand], true);
    append(given, "%s %s-major", i ? "" : " and", by_rows ? "row" : "column");
  }
  return fail(GEMMERY_UNSUPPORTED, "%s: %s; this release has %s", has_dtype ? "layout" : "dtype",
              given, held);
}

inline Status choose_from(const DispatchTable* tables, int count, const Call& call,
                          Candidate& chosen) {
  if (call.operand_count < 1 || !call.operands)
    return fail(GEMMERY_INVALID, "operands: the call has none");
  for (int i = 0; i < call.operand_count; ++i)
    if (call.operands[i].rank < 0 || call.operands[i].rank > GEMMERY_MAX_DECLARED_RANK)
      return fail(GEMMERY_INVALID, "rank: operand %d has rank %d", i, call.operands[i].rank);
  Plan plan;
  bool matched = false;  // several may match, where a dimension is 1
  for (const DispatchTable* table = tables; table < tables + count; ++table) {
    if (!table->matches(call)) continue;
    matched = true;
    const Shipped* winner = table->winner(table->key_of(call));
    if (winner && try_candidate(*winner, call, chosen, plan) == GEMMERY_OK) return GEMMERY_OK;
  }
  if (!matched) return refuse_call(tables, count, call);

  bool found = false;
  float best = 0;
  for (const DispatchTable* table = tables; table < tables + count; ++table) {
    if (!table->matches(call)) continue;
    const Key key = table->key_of(call);
    for (int i = 0; i < table->candidate_count; ++i) {
      Candidate candidate;
      const Status status = try_candidate(table->candidates[i], call, candidate, plan);
      if (status == GEMMERY_UNSUPPORTED) continue;
      GEMMERY_TRY(status);
      const float predicted = logf(plan.cost) + table->correction(i, key);
      if (!found || predicted < best) found = true, best = predicted, chosen = candidate;
    }
  }
  return found ? GEMMERY_OK : GEMMERY_UNSUPPORTED;
}

}  // namespace gemmery
