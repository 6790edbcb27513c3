// One product of a GEMM variant: its matrices, read from a list of operands and checked.
#pragma once

#include "common/overlaps.hpp"
#include "common/variant.hpp"

namespace gemmery {

struct Scales {
  const float* data;
  int64_t row_stride, column_stride;

  GEMMERY_HOST_DEVICE float at(int row, int column) const {
    return data[row * row_stride + column * column_stride];
  }
};

inline Status check_product(const Tensor& a, const Tensor& b, const Tensor& c) {
  GEMMERY_TRY(check_matrix(a, "A"));
  GEMMERY_TRY(check_matrix(b, "B"));
  GEMMERY_TRY(check_matrix(c, "C"));
  if (a.extent[1] != b.extent[0] || c.extent[0] != a.extent[0] || c.extent[1] != b.extent[1])
    return fail(GEMMERY_INVALID, "shape: A is %ldx%ld, B is %ldx%ld and C is %ldx%ld", a.extent[0],
                a.extent[1], b.extent[0], b.extent[1], c.extent[0], c.extent[1]);
  return GEMMERY_OK;
}

inline Status read_scales(const Tensor& tensor, const char* name, int64_t rows, int64_t columns,
                          Scales& scales) {
  GEMMERY_TRY(check_matrix(tensor, name));
  GEMMERY_TRY(check_dtype(tensor, name, GEMMERY_FP32));
  scales = {static_cast<const float*>(tensor.data), rows > 1 ? tensor.stride[0] : 0,
            columns > 1 ? tensor.stride[1] : 0};
  return check_shape(tensor, name, rows, columns);
}

template <class V>
struct Problem {
  using Element = typename V::Element;
  using Output = typename V::Output;
  static constexpr int kFirstB = V::kAs, kFirstD = kFirstB + V::kBs, kScalesA = kFirstD + V::kDs;
  static constexpr int kScalesB = kScalesA + (V::kScalingA != kUnscaled);
  static constexpr int kOperands = kScalesB + (V::kScalingB != kUnscaled) + 1;

  int m, n, k;
  MatrixOf<Output> c;
  MatrixOf<Element> a[V::kAs], b[V::kBs];
  MatrixOf<Output> d[larger(V::kDs, 1)];  // a pitch of 0 repeats one row, as for a bias
  Scales scales_a, scales_b;

  GEMMERY_HOST_DEVICE bool empty() const { return m == 0 || n == 0; }

  Status read(const Tensor* operands) {
    const Tensor& output = operands[kOperands - 1];
    if constexpr (V::kPacksWeights) {
      GEMMERY_TRY(check_matrix(operands[0], "A"));
      GEMMERY_TRY(check_matrix(output, "C"));
      GEMMERY_TRY(check_shape(output, "C", operands[0].extent[0], output.extent[1]));
    } else {
      GEMMERY_TRY(check_product(operands[0], operands[kFirstB], output));
    }
    m = smaller(operands[0].extent[0], kLargestExtent);  // an empty matrix may have any extent
    n = smaller(output.extent[1], kLargestExtent);
    k = smaller(operands[0].extent[1], kLargestExtent);
    for (int i = 0; i < V::kAs; ++i) {
      GEMMERY_TRY(read_matrix<Element>(operands[i], "A", V::kRowMajorA, a[i]));
      if (i) GEMMERY_TRY(check_shape(operands[i], "a later A", m, k));
    }
    for (int i = 0; i < V::kBs; ++i) {
      if constexpr (V::kPacksWeights) {
        GEMMERY_TRY(V::Weights::read(operands[kFirstB + i], n, k, b[i]));
      } else {
        GEMMERY_TRY(read_matrix<Element>(operands[kFirstB + i], "B", V::kRowMajorB, b[i]));
        if (i) GEMMERY_TRY(check_shape(operands[kFirstB + i], "a later B", k, n));
      }
    }
    GEMMERY_TRY(read_matrix<Output>(output, "C", true, c));
    for (const auto& input : a) GEMMERY_TRY(check_apart(c.bytes(), input.bytes(), "A"));
    for (const auto& input : b) GEMMERY_TRY(check_apart(c.bytes(), input.bytes(), "B"));
    if constexpr (V::kDs > 0)
      for (int i = 0; i < V::kDs; ++i) GEMMERY_TRY(read_d(operands[kFirstD + i], i));
    if constexpr (V::kScalingA != kUnscaled)
      GEMMERY_TRY(read_scales(operands[kScalesA], "A's scales", V::kScalingA == kByTensor ? 1 : m,
                              V::kScalingA == kByBlock ? ceil_div(k, kScaleBlock) : 1, scales_a));
    if constexpr (V::kScalingB != kUnscaled)
      GEMMERY_TRY(read_scales(operands[kScalesB], "B's scales",
                              V::kScalingB == kByBlock ? ceil_div(k, kScaleBlock) : 1,
                              V::kScalingB == kByBlock  ? ceil_div(n, kScaleBlock)
                              : V::kScalingB == kByLine ? n
                                                        : 1,
                              scales_b));
    for (int i = kScalesA; i < kOperands - 1; ++i)
      GEMMERY_TRY(check_apart(c.bytes(), bytes_of(operands[i]), "the scales"));
    if constexpr (V::kShuffledN > 0)
      if (n % V::kShuffledN || k % V::kShuffledK || (k && b[0].pitch != k))
        return fail(GEMMERY_INVALID,
                    "preshuffle: B must be dense, with N a multiple of %d and K one of %d",
                    V::kShuffledN, V::kShuffledK);
    return GEMMERY_OK;
  }

 private:
  // A linear layer's D may be absent, and then has no data.
  Status read_d(Tensor tensor, int index) {
    constexpr bool kInLayer = V::kLayer == kLinear;
    const bool is_bias = kInLayer && index == kBias;
    const char* const name = is_bias ? "the bias" : kInLayer ? "the residual" : "D";
    MatrixOf<Output>& matrix = d[index] = {};
    if (kInLayer && tensor.rank == 2 && !tensor.extent[0] && !tensor.extent[1]) return GEMMERY_OK;
    const bool one_row = tensor.extent[0] == 1 || (tensor.extent[0] == m && tensor.stride[0] == 0);
    if (one_row) tensor.extent[0] = 1;
    GEMMERY_TRY(read_matrix<Output>(tensor, name, true, matrix));
    GEMMERY_TRY(check_shape(tensor, name, one_row || is_bias ? 1 : m, n));
    GEMMERY_TRY(check_apart(c.bytes(), matrix.bytes(), name, true));
    if (one_row) matrix.pitch = 0;
    return GEMMERY_OK;
  }
};

}  // namespace gemmery
