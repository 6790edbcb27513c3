// A release refuses a call that lies beyond what a user's kernel was verified on.
#pragma once

#include "common/dispatch.hpp"

namespace gemmery {

struct SizeLimit {
  const char* name;
  SizeSource source;
  int64_t least, most;
};

inline Status check_size(const Call& call, SizeLimit limit) {
  const int64_t size = limit.source.read(call);
  if (size < limit.least)
    return fail(GEMMERY_UNSUPPORTED, "unverified: %s is 0, and this kernel did not pass with that",
                limit.name);
  if (size <= limit.most) return GEMMERY_OK;
  return fail(GEMMERY_UNSUPPORTED,
              "unverified: %s is %ld, and this kernel was verified up to %ld; add a problem that "
              "large to its sweep",
              limit.name, size, limit.most);
}

// Limits each operand's elements. A view of a larger tensor may span more than that, as long as a
// 32-bit offset in bytes reaches all of it. `most_rank` is the operation's highest rank.
inline Status check_elements(const Call& call, int64_t most, int most_rank) {
  for (int i = 0; call.operands && i < call.operand_count; ++i) {
    const Tensor& tensor = call.operands[i];
    double elements = 1, span = 1;
    for (int axis = 0; axis < smaller<int>(tensor.rank, most_rank); ++axis) {
      const double extent = gemmery_extent(&call, i, axis);
      elements *= extent;
      span += (extent - 1) * gemmery_stride(&call, i, axis);
    }
    const bool is_far = elements > 0 && span * dtype_bytes(tensor.dtype) > INT32_MAX;
    if (elements > most || (is_far && span > most))
      return fail(GEMMERY_UNSUPPORTED,
                  "unverified: operand %d spans %.0f elements, and this kernel was verified up to "
                  "%ld; add a problem that large to its sweep",
                  i, elements > most ? elements : span, most);
  }
  return GEMMERY_OK;
}

// The scalar lies at `offset` in the call's arguments. If those end before it, it has its default.
template <class Number, class Test>
Status check_scalar(const Call& call, const char* name, uint32_t offset, const char* allowed,
                    Test is_allowed) {
  Number value;
  if (!call.args || *static_cast<const uint32_t*>(call.args) < offset + sizeof value)
    return GEMMERY_OK;
  memcpy(&value, static_cast<const char*>(call.args) + offset, sizeof value);
  if (is_allowed(value)) return GEMMERY_OK;
  return fail(GEMMERY_UNSUPPORTED,
              "unverified: %s is %.10g, and this kernel passed only with %s %s; to have another "
              "value verified, list it in the scalar's `others`",
              name, double(value), name, allowed);
}

// Whether every output of a checked call is empty. Such a call never reaches a declared kernel.
inline bool writes_nothing(const Call& call, uint32_t outputs) {
  for (int i = 0; outputs && i < call.operand_count; ++i) {
    bool is_written = outputs >> i & 1 && call.operands[i].rank;
    for (int axis = 0; axis < call.operands[i].rank; ++axis)
      is_written &= gemmery_extent(&call, i, axis) != 0;
    if (is_written) return false;
  }
  return outputs != 0;
}

// A kernel with a check of its limits. The kernel's own error is reported first, because the call
// may be malformed.
template <const Kernel& kKernel, Status (*kCheck)(const Call&)>
struct Limited {
  static Status plan(const Call& call, Plan& plan) {
    GEMMERY_TRY(kKernel.plan(call, plan));
    return writes_nothing(call, plan.outputs) ? GEMMERY_OK : kCheck(call);
  }

  static Status run(const Call& call) {
    Plan unused;
    return kCheck(call) == GEMMERY_OK ? kKernel.run(call) : plan(call, unused);
  }

  static Kernel descriptor() {
    return {kKernel.name, kKernel.operation, kKernel.traits, plan, run};
  }
};

}  // namespace gemmery
