// The tensors of a declared operation, and the checks that a call passes before a kernel sees it.
#pragma once

#include "common/operands.hpp"

namespace gemmery {

template <class ElementType, int kRank, bool kIsWritten>
struct Strided {
  using Element = ElementType;
  using Bits = Either<kIsWritten, typename Element::Bits, const typename Element::Bits>;

  Bits* data;
  int64_t extent[kRank];
  int64_t stride[kRank];  // in elements; the last is always 1

  // The address of an element, or with fewer indices than axes, of the start of a line or a matrix.
  template <class... Indices>
  GEMMERY_HOST_DEVICE Bits* at(Indices... indices) const {
    static_assert(sizeof...(Indices) <= kRank);
    Bits* address = data;
    int axis = 0;
    ((address += int64_t(indices) * stride[axis++]), ...);
    return address;
  }

  // False for an optional tensor that the call left out. An empty tensor may also count as that.
  GEMMERY_HOST_DEVICE bool is_given() const { return data != nullptr; }

  bool empty() const {
    bool any = false;
    for (int64_t each : extent) any |= each == 0;
    return any;
  }

  // Whether the tensor has no gaps, so that it can be taken as one line.
  bool is_dense() const {
    int64_t elements = 1;
    for (int axis = kRank - 1; axis >= 0; elements *= extent[axis--])
      if (extent[axis] > 1 && stride[axis] != elements) return empty();
    return true;
  }

  // Whether every line can be moved in aligned runs of that many elements.
  bool in_whole_runs(int elements) const {
    bool whole = reinterpret_cast<uintptr_t>(data) % (elements * sizeof(Bits)) == 0;
    for (int axis = 0; axis < kRank - 1; ++axis) whole &= stride[axis] % elements == 0;
    return whole && extent[kRank - 1] % elements == 0;
  }

  Status read(const Call& call, int index, const char* name) {
    const Tensor& tensor = call.operands[index];
    if (tensor.rank != kRank)
      return fail(GEMMERY_INVALID, "rank: %s has rank %d, not %d", name, tensor.rank, kRank);
    GEMMERY_TRY(check_dtype(tensor, name, Element::kDtype));
    data = static_cast<Bits*>(tensor.data);
    double span = 0;
    for (int axis = 0; axis < kRank; ++axis) {
      extent[axis] = gemmery_extent(&call, index, axis);
      stride[axis] = extent[axis] > 1 ? gemmery_stride(&call, index, axis) : axis == kRank - 1;
      if (extent[axis] < 0) return fail(GEMMERY_INVALID, "shape: %s has a negative extent", name);
      span += double(extent[axis]) * larger<int64_t>(stride[axis], 1);
    }
    if (empty()) return GEMMERY_OK;
    if (!data) return fail(GEMMERY_INVALID, "pointer: %s is null", name);
    if (span > kLargestSpan) return fail(GEMMERY_INVALID, "strides: %s spans too much", name);
    for (int axis = 0; axis < kRank; ++axis)
      if (stride[axis] < 0 || (axis == kRank - 1 && stride[axis] != 1))
        return fail(GEMMERY_UNSUPPORTED,
                    "strides: axis %d of %s has the stride %ld; the last must have 1, and none a "
                    "negative one",
                    axis, name, stride[axis]);
    if (kIsWritten && overlaps_itself())
      return fail(GEMMERY_INVALID, "overlap: the elements of %s overlap each other", name);
    return GEMMERY_OK;
  }

  Status check_shape(const char* name, const int64_t (&shape)[kRank]) const {
    for (int axis = 0; axis < kRank; ++axis)
      if (extent[axis] != shape[axis])
        return fail(GEMMERY_INVALID, "shape: axis %d of %s has the extent %ld, and must have %ld",
                    axis, name, extent[axis], shape[axis]);
    return GEMMERY_OK;
  }

 private:
  // Elements are distinct if each axis's stride is at least the span of the axes inside it.
  bool overlaps_itself() const {
    for (int axis = 0; axis < kRank; ++axis) {
      int64_t span = 1;
      for (int other = 0; other < kRank; ++other)
        if (other != axis && stride[other] <= stride[axis])
          span += (extent[other] - 1) * stride[other];
      if (extent[axis] > 1 && stride[axis] < span) return true;
    }
    return false;
  }
};

// An input that a call may give in either of two types. In the second, its elements are in `other`.
template <class First, class Second, int kRank>
struct TwoTyped : Strided<First, kRank, false> {
  Strided<Second, kRank, false> other;

  GEMMERY_HOST_DEVICE bool is_other() const { return other.is_given(); }
  GEMMERY_HOST_DEVICE bool is_given() const { return this->data || is_other(); }

  Status read(const Call& call, int index, const char* name) {
    const int dtype = call.operands[index].dtype;
    *this = {};
    if (dtype == First::kDtype) return Strided<First, kRank, false>::read(call, index, name);
    if (dtype != Second::kDtype)
      return fail(GEMMERY_UNSUPPORTED, "dtype: %s is %s, and must be %s or %s", name,
                  dtype_name(dtype), dtype_name(First::kDtype), dtype_name(Second::kDtype));
    GEMMERY_TRY(other.read(call, index, name));
    memcpy(this->extent, other.extent, sizeof other.extent);
    return GEMMERY_OK;
  }
};

// Evenly spaced lines that cover a checked operand. Lines are used rather than one range of bytes,
// so that two column ranges of one buffer do not count as overlapping.
inline Lines<char> covering_lines(const Call& call, int index) {
  const Tensor& tensor = call.operands[index];
  if (tensor.rank == 0) return {};
  int64_t last_start = 0, spacing = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t extent = gemmery_extent(&call, index, axis);
    const int64_t stride = gemmery_stride(&call, index, axis);
    if (extent == 0) return {};
    if (axis == tensor.rank - 1 || extent == 1) continue;
    last_start += (extent - 1) * stride;
    for (int64_t other = stride; other;) {  // Euclid's greatest common divisor
      const int64_t rest = spacing % other;
      spacing = other, other = rest;
    }
  }
  char* const data = static_cast<char*>(tensor.data);
  const int64_t element = dtype_bytes(tensor.dtype);
  const int64_t length = gemmery_extent(&call, index, tensor.rank - 1);
  if (spacing < length)
    return {data, 1, (last_start + length) * element, (last_start + length) * element};
  return {data, last_start / spacing + 1, length * element, spacing * element};
}

// `outputs` has a bit for each operand that is written.
inline Status check_outputs_apart(const Call& call, uint32_t outputs, const char* const* names) {
  for (int i = 0; i < call.operand_count; ++i)
    for (int j = 0; j < call.operand_count && outputs >> i & 1; ++j)
      if (i != j && overlap(covering_lines(call, i), covering_lines(call, j)))
        return fail(GEMMERY_INVALID, "overlap: the output %s overlaps %s", names[i], names[j]);
  return GEMMERY_OK;
}

inline Status check_count(const Call& call, int count, const char* names, int optional = 0) {
  if (call.operands && count - optional <= call.operand_count && call.operand_count <= count)
    return GEMMERY_OK;
  return fail(GEMMERY_INVALID, "operands: it takes %s, and was given %d", names,
              call.operands ? call.operand_count : 0);
}

// Whether the call has this optional operand.
inline bool has_operand(const Call& call, int index) {
  return index < call.operand_count && (call.operands[index].rank || call.operands[index].data);
}

// Free extents with one expression must all equal the first that is read. `first` starts at -1.
inline int64_t first_extent(int64_t& first, int64_t extent) {
  return first = first < 0 ? extent : first;
}

inline Status require(bool holds, const char* restriction) {
  return holds ? GEMMERY_OK : fail(GEMMERY_INVALID, "shape: the sizes must have %s", restriction);
}

// Python's // and %, for a declaration's expressions. A division by zero gives zero.
constexpr int64_t floor_div(int64_t a, int64_t b) {
  return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
}
constexpr int64_t modulo(int64_t a, int64_t b) { return b ? a - b * floor_div(a, b) : 0; }

// Wraps a family's Implementation, which then gets only valid calls with something to write.
template <class Arguments, class Implementation>
struct Checked {
  static Status plan(const Call& call, Plan& plan) {
    Arguments arguments;
    GEMMERY_TRY(arguments.read(call));
    plan.outputs = Arguments::kOutputs;
    return arguments.empty() ? GEMMERY_OK : Implementation::plan(arguments, call, plan);
  }

  // A caller may skip `plan`, which is where a kernel declines, so this calls it too.
  static Status run(const Call& call) {
    Arguments arguments;
    GEMMERY_TRY(arguments.read(call));
    if (arguments.empty()) return GEMMERY_OK;
    Plan plan;
    GEMMERY_TRY(Implementation::plan(arguments, call, plan));
    return Implementation::run(arguments, call);
  }
};

}  // namespace gemmery
