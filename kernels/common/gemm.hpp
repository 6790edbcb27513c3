// Reads a call as a GEMM, with the checks that every family shares.
#pragma once

#include "common/kernel.hpp"

namespace gemmery {

struct Fp16 {
  static constexpr gemmery_dtype kDtype = GEMMERY_FP16;
};

struct Bf16 {
  static constexpr gemmery_dtype kDtype = GEMMERY_BF16;
};

// A matrix as it lies in memory: `lines` contiguous runs of `length` elements, `pitch` apart.
struct Matrix {
  uint16_t* data;
  int64_t lines, length, pitch;

  GEMMERY_HOST_DEVICE int64_t span() const {
    return lines && length ? (lines - 1) * pitch + length : 0;
  }
};

struct Gemm {
  int64_t m, n, k;  // k is 0 where alpha is: as in BLAS, A and B are then not read
  Matrix a, b, c;
  float alpha, beta;

  bool empty() const { return m == 0 || n == 0; }
};

inline const char* dtype_name(int dtype) {
  const char* const names[] = {"fp16", "bf16", "fp32"};
  return dtype >= GEMMERY_FP16 && dtype <= GEMMERY_FP32 ? names[dtype - GEMMERY_FP16] : "unknown";
}

// The stride of a dimension of 1 means nothing, so such a matrix may have either order.
inline bool has_order(const Tensor& tensor, bool row_major) {
  const int inner = row_major, outer = !row_major;
  if (tensor.extent[0] == 0 || tensor.extent[1] == 0) return true;
  return (tensor.extent[inner] == 1 || tensor.stride[inner] == 1) &&
         (tensor.extent[outer] == 1 || tensor.stride[outer] >= tensor.extent[inner]);
}

// The checks that hold whichever kernel runs.
inline Status check_gemm_operands(const Call& call) {
  if (call.operand_count != 3 || !call.operands)
    return fail(GEMMERY_INVALID, "operands: a GEMM takes A, B and C, not %d operands",
                call.operands ? call.operand_count : 0);
  constexpr int64_t kLargestExtent = (int64_t(1) << 31) - 4096;  // tile coordinates are 32-bit
  constexpr double kLargestSpan = 1e14;                          // so that no size overflows
  for (int i = 0; i < 3; ++i) {
    const Tensor& t = call.operands[i];
    const char name = "ABC"[i];
    if (t.rank != 2) return fail(GEMMERY_INVALID, "rank: %c has rank %d, not 2", name, t.rank);
    if (t.extent[0] < 0 || t.extent[1] < 0)
      return fail(GEMMERY_INVALID, "shape: %c has a negative extent", name);
    if (t.extent[0] == 0 || t.extent[1] == 0) continue;
    if (larger(t.extent[0], t.extent[1]) > kLargestExtent)
      return fail(GEMMERY_UNSUPPORTED, "extent: %c is %ldx%ld, and the most is %ld", name,
                  t.extent[0], t.extent[1], kLargestExtent);
    if (!t.data) return fail(GEMMERY_INVALID, "pointer: %c is null", name);
    const double span =
        double(t.extent[0] - 1) * t.stride[0] + double(t.extent[1] - 1) * t.stride[1];
    if ((!has_order(t, true) && !has_order(t, false)) || span > kLargestSpan)
      return fail(GEMMERY_INVALID,
                  "strides: %c is %ldx%ld with strides (%ld, %ld), which is neither row-major nor "
                  "column-major",
                  name, t.extent[0], t.extent[1], t.stride[0], t.stride[1]);
  }
  const Tensor &a = call.operands[0], &b = call.operands[1], &c = call.operands[2];
  if (a.extent[1] != b.extent[0] || c.extent[0] != a.extent[0] || c.extent[1] != b.extent[1])
    return fail(GEMMERY_INVALID, "shape: A is %ldx%ld, B is %ldx%ld and C is %ldx%ld", a.extent[0],
                a.extent[1], b.extent[0], b.extent[1], c.extent[0], c.extent[1]);
  return GEMMERY_OK;
}

inline Status read_matrix(const Tensor& tensor, char name, int dtype, bool row_major,
                          Matrix& matrix) {
  if (tensor.dtype != dtype)
    return fail(GEMMERY_UNSUPPORTED, "dtype: %c is %s, and this kernel takes %s", name,
                dtype_name(tensor.dtype), dtype_name(dtype));
  if (!has_order(tensor, row_major))
    return fail(GEMMERY_UNSUPPORTED, "layout: this kernel takes a %s-major %c",
                row_major ? "row" : "column", name);
  if (reinterpret_cast<uintptr_t>(tensor.data) % sizeof(uint16_t))
    return fail(GEMMERY_INVALID, "pointer: %c is not aligned to its element", name);
  const int64_t lines = tensor.extent[!row_major], length = tensor.extent[row_major];
  // A single line gets a pitch that suits vector and TMA access.
  const int64_t pitch = lines > 1 && length ? tensor.stride[!row_major] : round_up(length, 8);
  matrix = {static_cast<uint16_t*>(tensor.data), lines, length, pitch};
  return GEMMERY_OK;
}

inline bool overlap(const Matrix& x, const Matrix& y) {
  if (y.data < x.data) return overlap(y, x);
  const int64_t offset = y.data - x.data;
  if (offset >= x.span() || y.span() == 0) return false;
  if (x.pitch != y.pitch && y.lines > 1) return true;
  // Two column ranges of one buffer interleave without touching.
  return offset % x.pitch < x.length || offset % x.pitch + y.length > x.pitch;
}

// Config gives Element, kRowMajorA and kRowMajorB.
template <class Config>
Status read_gemm(const Call& call, Gemm& gemm) {
  constexpr int dtype = Config::Element::kDtype;
  GEMMERY_TRY(check_gemm_operands(call));
  GEMMERY_TRY(read_matrix(call.operands[0], 'A', dtype, Config::kRowMajorA, gemm.a));
  GEMMERY_TRY(read_matrix(call.operands[1], 'B', dtype, Config::kRowMajorB, gemm.b));
  GEMMERY_TRY(read_matrix(call.operands[2], 'C', dtype, true, gemm.c));
  if (overlap(gemm.c, gemm.a) || overlap(gemm.c, gemm.b))
    return fail(GEMMERY_INVALID, "overlap: the output C overlaps %c",
                overlap(gemm.c, gemm.a) ? 'A' : 'B');
  const auto* args = static_cast<const gemmery_gemm_args*>(call.args);
  if (args && args->size != sizeof *args)
    return fail(GEMMERY_INVALID, "abi: the GEMM arguments give their size as %u, not %zu",
                args->size, sizeof *args);
  gemm.alpha = args ? args->alpha : 1;
  gemm.beta = args ? args->beta : 0;
  gemm.m = gemm.c.lines;
  gemm.n = gemm.c.length;
  gemm.k = gemm.alpha == 0 ? 0 : call.operands[0].extent[1];
  return GEMMERY_OK;
}

}  // namespace gemmery
