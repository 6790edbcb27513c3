// Reads a call's operands as matrices, for any operation.
#pragma once

#include "common/elements.hpp"

namespace gemmery {

// A matrix as it lies in memory: `lines` contiguous runs of `length` elements, `pitch` apart. So
// `pitch` is the leading dimension.
template <class Bits>
struct Lines {
  Bits* data;
  int64_t lines, length, pitch;

  GEMMERY_HOST_DEVICE int64_t span() const {
    return lines && length ? (lines - 1) * pitch + length : 0;
  }

  GEMMERY_HOST_DEVICE Lines<char> bytes() const {
    constexpr int64_t kSize = sizeof(Bits);
    return {reinterpret_cast<char*>(data), lines, length * kSize, pitch * kSize};
  }

  // Whether every line starts at a multiple of that many elements, counted from address 0.
  GEMMERY_HOST_DEVICE bool starts_aligned(int elements) const {
    return reinterpret_cast<uintptr_t>(data) % (elements * sizeof(Bits)) == 0 &&
           pitch % elements == 0;
  }

  GEMMERY_HOST_DEVICE bool in_whole_runs(int elements) const {
    return starts_aligned(elements) && length % elements == 0;
  }
};

template <class Element>
using MatrixOf = Lines<typename Element::Bits>;

constexpr int64_t kLargestExtent = (int64_t(1) << 31) - 4096;  // tile coordinates are 32-bit
constexpr double kLargestSpan = 1e14;                          // so that no size overflows

// The stride of a dimension of 1 means nothing, so such a matrix may have either order.
inline bool has_order(const Tensor& tensor, bool row_major) {
  const int inner = row_major, outer = !row_major;
  if (tensor.extent[0] == 0 || tensor.extent[1] == 0) return true;
  return (tensor.extent[inner] == 1 || tensor.stride[inner] == 1) &&
         (tensor.extent[outer] == 1 || tensor.stride[outer] >= tensor.extent[inner]);
}

// The checks that hold whichever kernel runs.
inline Status check_matrix(const Tensor& t, const char* name) {
  if (t.rank != 2) return fail(GEMMERY_INVALID, "rank: %s has rank %d, not 2", name, t.rank);
  if (t.extent[0] < 0 || t.extent[1] < 0)
    return fail(GEMMERY_INVALID, "shape: %s has a negative extent", name);
  if (t.extent[0] == 0 || t.extent[1] == 0) return GEMMERY_OK;
  if (larger(t.extent[0], t.extent[1]) > kLargestExtent)
    return fail(GEMMERY_UNSUPPORTED, "extent: %s is %ldx%ld, and the most is %ld", name,
                t.extent[0], t.extent[1], kLargestExtent);
  if (!t.data) return fail(GEMMERY_INVALID, "pointer: %s is null", name);
  const double span = double(t.extent[0] - 1) * t.stride[0] + double(t.extent[1] - 1) * t.stride[1];
  if ((!has_order(t, true) && !has_order(t, false)) || span > kLargestSpan)
    return fail(GEMMERY_INVALID,
                "strides: %s is %ldx%ld with strides (%ld, %ld), which is neither row-major nor "
                "column-major",
                name, t.extent[0], t.extent[1], t.stride[0], t.stride[1]);
  return GEMMERY_OK;
}

inline Status check_shape(const Tensor& tensor, const char* name, int64_t rows, int64_t columns) {
  if (tensor.extent[0] == rows && tensor.extent[1] == columns) return GEMMERY_OK;
  return fail(GEMMERY_INVALID, "shape: %s is %ldx%ld, and must be %ldx%ld", name, tensor.extent[0],
              tensor.extent[1], rows, columns);
}

inline Status check_dtype(const Tensor& tensor, const char* name, int dtype) {
  if (tensor.dtype != dtype)
    return fail(GEMMERY_UNSUPPORTED, "dtype: %s is %s, and this kernel takes %s", name,
                dtype_name(tensor.dtype), dtype_name(dtype));
  if (reinterpret_cast<uintptr_t>(tensor.data) & (dtype_bytes(dtype) - 1))
    return fail(GEMMERY_INVALID, "pointer: %s is not aligned to its element", name);
  return GEMMERY_OK;
}

template <class Element>
Status read_matrix(const Tensor& tensor, const char* name, bool row_major,
                   MatrixOf<Element>& matrix) {
  GEMMERY_TRY(check_matrix(tensor, name));
  GEMMERY_TRY(check_dtype(tensor, name, Element::kDtype));
  if (!has_order(tensor, row_major))
    return fail(GEMMERY_UNSUPPORTED, "layout: this kernel takes a %s-major %s",
                row_major ? "row" : "column", name);
  const int64_t lines = tensor.extent[!row_major], length = tensor.extent[row_major];
  // A single line gets a leading dimension that suits vector and TMA access.
  const int64_t pitch = lines > 1 && length ? tensor.stride[!row_major] : round_up(length, 16);
  matrix = {static_cast<typename Element::Bits*>(tensor.data), lines, length, pitch};
  return GEMMERY_OK;
}

inline bool overlap(const Lines<char>& x, const Lines<char>& y) {
  if (y.data < x.data) return overlap(y, x);
  const int64_t offset = y.data - x.data;
  if (offset >= x.span() || y.span() == 0) return false;
  if (x.pitch != y.pitch && y.lines > 1) return true;
  // Two column ranges of one buffer interleave without touching.
  return offset % x.pitch < x.length || offset % x.pitch + y.length > x.pitch;
}

// With `in_place`, the input may also be the output itself.
inline Status check_apart(const Lines<char>& output, const Lines<char>& input, const char* name,
                          bool in_place = false) {
  const bool same = output.data == input.data && output.pitch == input.pitch &&
                    output.lines == input.lines && output.length == input.length;
  if ((in_place && same) || !overlap(output, input)) return GEMMERY_OK;
  return fail(GEMMERY_INVALID, "overlap: the output C overlaps %s", name);
}

// Takes the first dimension off a stack of `count` matrices. A stack of one is shared by all.
inline Status unstack(Tensor& tensor, const char* name, int64_t count, int64_t& step) {
  if (tensor.rank != 3)
    return fail(GEMMERY_INVALID, "rank: %s has rank %d, not 3", name, tensor.rank);
  if (tensor.extent[0] != count && tensor.extent[0] != 1)
    return fail(GEMMERY_INVALID, "shape: %s holds %ld matrices, not %ld", name, tensor.extent[0],
                count);
  step = tensor.extent[0] > 1 ? tensor.stride[0] : 0;
  if (step < 0 || double(step) * count > kLargestSpan)
    return fail(GEMMERY_INVALID, "strides: the matrices of %s are %ld apart", name, step);
  tensor = gemmery_matrix(tensor.data, gemmery_dtype(tensor.dtype), count ? tensor.extent[1] : 0,
                          count ? tensor.extent[2] : 0, tensor.stride[1], tensor.stride[2]);
  return GEMMERY_OK;
}

}  // namespace gemmery
