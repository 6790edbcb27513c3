// Projections: several linear layers of one input in one call, such as attention's q, k and v.
// The call lists each layer's operands in turn, and all of them have the same A.
#pragma once

#include "common/job.hpp"

namespace gemmery {

template <class V>
struct Projections {
  using P = Problem<V>;
  static constexpr int kMost = V::kLayer == kLinear ? 4 : 1;

  Scalars scalars;
  int count;
  P members[kMost];

  // Any other number of operands is left for the one member to refuse.
  static int count_in(const Call& call) {
    const bool is_listed = kMost > 1 && call.operands && call.operand_count % P::kOperands == 0;
    return is_listed ? larger(call.operand_count / P::kOperands, 1) : 1;
  }

  // The call of one member alone.
  static Call member_of(Call call, int index) {
    if (count_in(call) > 1)
      call.operands += index * P::kOperands, call.operand_count = P::kOperands;
    return call;
  }

  Status read(const Call& call) {
    if ((count = count_in(call)) > kMost)
      return fail(GEMMERY_UNSUPPORTED, "projections: there are %d, and the most is %d", count,
                  kMost);
    for (int i = 0; i < count; ++i) {
      Job<V> job;
      GEMMERY_TRY(job.read(member_of(call, i)));
      scalars = job.scalars, members[i] = job.whole;
      if (memcmp(members[i].a, members[0].a, sizeof members[0].a) != 0)
        return fail(GEMMERY_INVALID, "projections: the A of projection %d is not the first's", i);
    }
    return check_members_apart(call);
  }

 private:
  // The members run in any order, so none may write what another reads or writes.
  Status check_members_apart(const Call& call) const {
    for (int i = 0; i < call.operand_count; ++i)
      for (int writer = 0; writer < count; ++writer)
        if (count > 1 && writer != i / P::kOperands)
          GEMMERY_TRY(check_apart(members[writer].c.bytes(), bytes_of(call.operands[i]),
                                  "an operand of another projection"));
    return GEMMERY_OK;
  }
};

// Runs a call's projections one after another, for a kernel that takes one layer at a time.
template <class V, class Implementation>
struct OneByOne {
  static Status plan(const Call& call, Plan& plan) {
    if (Projections<V>::count_in(call) == 1) return Implementation::plan(call, plan);
    Projections<V> all;
    GEMMERY_TRY(all.read(call));
    plan.cost = 0, plan.operands_per_output = Problem<V>::kOperands;
    for (int i = 0; i < all.count; ++i) {
      Plan own;
      GEMMERY_TRY(Implementation::plan(all.member_of(call, i), own));
      plan.workspace_bytes = larger(plan.workspace_bytes, own.workspace_bytes);
      plan.cost += own.cost;
    }
    return GEMMERY_OK;
  }

  static Status run(const Call& call) {
    const int count = Projections<V>::count_in(call);
    // A call that is refused must leave every output as it was.
    if (Plan unused; count > 1) GEMMERY_TRY(plan(call, unused));
    for (int i = 0; i < count; ++i)
      GEMMERY_TRY(Implementation::run(Projections<V>::member_of(call, i)));
    return GEMMERY_OK;
  }
};

// An implementation that reads `Projections` itself says so with a member `kTakesProjections`.
template <class V, class Implementation, class = const bool>
struct Projecting : OneByOne<V, Implementation> {};

template <class V, class Implementation>
struct Projecting<V, Implementation, decltype(Implementation::kTakesProjections)> : Implementation {
};

}  // namespace gemmery
