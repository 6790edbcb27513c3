// A whole call to a GEMM variant: one problem, a batch, or groups.
#pragma once

#include "common/overlaps.hpp"
#include "common/problem.hpp"
#include "common/streaming.hpp"

namespace gemmery {

struct Scalars {
  float alpha, beta, op_scale;
  int activation;
};

inline Status read_arguments(const Call& call, gemmery_variant_args& args) {
  args = {};
  args.gemm.alpha = args.op_scale = 1;
  return read_sized(call.args, "the GEMM arguments", args);
}

template <class V>
struct Job {
  using P = Problem<V>;
  static constexpr int kMostGroups = 4096;

  Scalars scalars;
  // The one problem; a batch's first; all the rows of packed groups; or the first listed group.
  P whole;
  int members;
  int64_t a_step, b_step, c_step, scales_b_step;  // from one member to the next
  const int32_t* ends;                            // of packed groups' rows
  const Tensor* listed;                           // the operands of listed groups, on the host
  Streaming streaming;

  // `tile_m` is the height of the kernel's tile rows.
  Status read(const Call& call, int tile_m = 1) {
    gemmery_variant_args args;
    GEMMERY_TRY(read_arguments(call, args));
    scalars = {args.gemm.alpha, args.gemm.beta, args.op_scale, args.activation};
    if (V::kLayer != kNoLayer && unsigned(args.activation) > GEMMERY_GELU_TANH)
      return fail(GEMMERY_INVALID, "activation: %d is no gemmery_activation", args.activation);
    members = 1, a_step = b_step = c_step = scales_b_step = 0, ends = nullptr, listed = nullptr;
    const int count = call.operands ? call.operand_count : 0;
    if constexpr (V::kBatching == kGrouped) {
      const bool packed = count == P::kOperands + 1 && call.operands[P::kFirstB].rank == 3;
      GEMMERY_TRY(packed ? read_packed(call.operands) : read_listed(call.operands, count));
    } else if (count != P::kOperands) {
      return fail(GEMMERY_INVALID, "operands: this GEMM takes %d operands, not %d", P::kOperands,
                  count);
    } else if constexpr (V::kBatching == kBatched) {
      GEMMERY_TRY(read_batch(call.operands));
    } else {
      GEMMERY_TRY(whole.read(call.operands));
    }
    if (scalars.alpha == 0 && V::kBatching != kGrouped)
      whole.k = 0;  // as in BLAS: A and B are not read
    if constexpr (V::kStreamed) return streaming.read(args, whole.m, tile_m);
    if (!args.chunk_signals) return GEMMERY_OK;
    return fail(GEMMERY_UNSUPPORTED,
                "streamed: signals need a persistent kernel of the streamed variant");
  }

  bool empty() const { return members == 0 || (!listed && whole.empty()); }

  // Whether a packed group can end there, if it starts at `start`.
  GEMMERY_HOST_DEVICE bool can_end(int start, int end) const {
    return start <= end && end <= whole.m;
  }

  // Checks packed groups' ends that are in host memory.
  Status check_ends() const {
    for (int i = 0, start = 0; ends && i < members; start = ends[i++])
      if (!can_end(start, ends[i]))
        return fail(GEMMERY_INVALID,
                    "ends: ends[%d] is %d, and must be from its group's start, %d, to the number "
                    "of rows, %d",
                    i, ends[i], start, whole.m);
    return GEMMERY_OK;
  }

  // Fills in the fields of a plan that describe the operands.
  void describe(Plan& plan) const {
    if (listed) plan.operands_per_output = P::kOperands;
    if constexpr (V::kBatching == kGrouped)
      plan.check_indices = [](const Call& call) {
        Job job;
        GEMMERY_TRY(job.read(call));
        return job.check_ends();
      };
  }

  // One problem of a batch or of packed groups. Whatever the ends hold, a group stays inside the
  // matrices.
  GEMMERY_HOST_DEVICE P member(int index) const {
    P p = whole;
    if constexpr (V::kBatching != kSingle) p.b[0].data += index * b_step;
    if constexpr (V::kBatching == kBatched) {
      p.a[0].data += index * a_step;
      p.c.data += index * c_step;
      if constexpr (V::kDs > 0)  // These members lie side by side, as a convolution's groups do.
        for (auto& d : p.d) d.data += d.data ? index * c_step : 0;
    } else if constexpr (V::kBatching == kGrouped) {
      const int start = group_start(index);
      p.a[0].lines = p.c.lines = p.m = group_rows(index);
      p.a[0].data += start * p.a[0].pitch;
      p.c.data += start * p.c.pitch;
      if constexpr (V::kDs > 0)
        for (auto& d : p.d) d.data += start * d.pitch;
      if constexpr (V::kScalingA != kUnscaled) p.scales_a.data += start * p.scales_a.row_stride;
      if constexpr (V::kScalingB != kUnscaled) p.scales_b.data += index * scales_b_step;
    }
    return p;
  }

  GEMMERY_HOST_DEVICE int group_start(int index) const {
    return index ? larger(smaller(ends[index - 1], whole.m), 0) : 0;
  }
  GEMMERY_HOST_DEVICE int group_rows(int index) const {
    return larger(group_start(index + 1) - group_start(index), 0);
  }

  // The problems whose sizes the host knows: each listed group, or else the whole.
  int known_count() const { return listed ? members : 1; }
  P known(int index) const {
    P p = whole;
    if constexpr (V::kBatching == kGrouped)
      if (listed) p.read(listed + index * P::kOperands);
    return p;
  }

 private:
  Status read_batch(const Tensor* operands) {
    Tensor t[] = {operands[0], operands[1], operands[2]};
    const int64_t count = t[2].extent[0];
    if (count < 0 || count > kLargestExtent)
      return fail(GEMMERY_INVALID, "shape: a batch cannot hold %ld matrices", count);
    members = count;
    GEMMERY_TRY(unstack(t[2], "C", count, c_step));
    GEMMERY_TRY(unstack(t[0], "A", count, a_step));
    GEMMERY_TRY(unstack(t[1], "B", count, b_step));
    GEMMERY_TRY(whole.read(t));
    if (members < 2 || whole.empty()) return GEMMERY_OK;
    const auto& c = whole.c;
    const bool side_by_side = c_step >= c.length && c.pitch >= (count - 1) * c_step + c.length;
    if (c_step < c.span() && !side_by_side)
      return fail(GEMMERY_INVALID, "overlap: the matrices of C overlap each other");
    GEMMERY_TRY(check_apart(stack(c, c_step), stack(whole.a[0], a_step), "A"));
    return check_apart(stack(c, c_step), stack(whole.b[0], b_step), "B");
  }

  // The memory that a batch of matrices spans, as one line.
  template <class Bits>
  Lines<char> stack(const Lines<Bits>& first, int64_t step) const {
    const int64_t span = first.span() ? (members - 1) * step + first.span() : 0;
    return Lines<Bits>{first.data, 1, span, span}.bytes();
  }

  Status read_packed(const Tensor* operands) {
    Tensor t[P::kOperands];
    for (int i = 0; i < P::kOperands; ++i) t[i] = operands[i + (i == P::kOperands - 1)];
    const Tensor& given = operands[P::kOperands - 1];
    if (given.dtype != GEMMERY_INT32 || given.rank != 1 || given.extent[0] < 1 || !given.data ||
        (given.extent[0] > 1 && given.stride[0] != 1))
      return fail(GEMMERY_INVALID, "ends: they must be a contiguous int32 vector, and not empty");
    GEMMERY_TRY(check_dtype(given, "the ends", GEMMERY_INT32));
    GEMMERY_TRY(set_group_count(given.extent[0]));
    if (!V::kRowMajorA)
      return fail(GEMMERY_UNSUPPORTED, "layout: packed groups need a row-major A");
    ends = static_cast<const int32_t*>(given.data);
    GEMMERY_TRY(unstack(t[P::kFirstB], "B", members, b_step));
    if constexpr (V::kScalingB != kUnscaled)
      GEMMERY_TRY(unstack(t[P::kScalesB], "B's scales", members, scales_b_step));
    GEMMERY_TRY(whole.read(t));
    const Lines<int32_t> line = {static_cast<int32_t*>(given.data), 1, members, members};
    GEMMERY_TRY(check_apart(whole.c.bytes(), line.bytes(), "the ends"));
    return b_step ? check_apart(whole.c.bytes(), stack(whole.b[0], b_step), "B") : GEMMERY_OK;
  }

  Status read_listed(const Tensor* operands, int count) {
    if (count < 1 || count % P::kOperands)
      return fail(GEMMERY_INVALID, "operands: each group takes %d, and there are %d", P::kOperands,
                  count);
    GEMMERY_TRY(set_group_count(count / P::kOperands));
    listed = operands;
    for (int i = members - 1; i >= 0; --i) GEMMERY_TRY(whole.read(operands + i * P::kOperands));
    return check_groups_apart();
  }

  // The groups run in any order, so none may write what another reads or writes.
  Status check_groups_apart() const {
    const auto output_of = [this](int group) {
      return bytes_of(listed[(group + 1) * P::kOperands - 1]);
    };
    const SortedMatrices<kMostGroups, decltype(output_of)> outputs(members, output_of);
    for (int i = 0; i < members * P::kOperands; ++i) {
      const int group = i / P::kOperands;
      if (const int writer = outputs.find_overlap(bytes_of(listed[i]), group); writer >= 0)
        return fail(GEMMERY_INVALID, "overlap: the output of group %d overlaps %s of group %d",
                    writer, (i + 1) % P::kOperands ? "an input" : "the output", group);
    }
    return GEMMERY_OK;
  }

  Status set_group_count(int64_t count) {
    members = count;
    if (count <= kMostGroups) return GEMMERY_OK;
    return fail(GEMMERY_UNSUPPORTED, "groups: there are %ld, and the most is %d", count,
                kMostGroups);
  }
};

}  // namespace gemmery
