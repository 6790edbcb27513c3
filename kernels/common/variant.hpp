// What a GEMM kernel computes. A generated header's `Variant` overrides what differs from plain.
#pragma once

#include "common/elements.hpp"

namespace gemmery {

enum Batching { kSingle, kBatched, kGrouped };
enum Scaling { kUnscaled, kByTensor, kByLine, kByBlock };
enum Layer { kNoLayer, kLinear, kGated };
constexpr int kBias = 0, kResidual = 1;  // a linear layer's Ds
constexpr int kScaleBlock = 128;

struct Identity {
  GEMMERY_HOST_DEVICE float operator()(float x) const { return x; }
};

template <class Input, bool kIsRowMajorA, bool kIsRowMajorB>
struct PlainGemm {
  using Element = Input;
  using Output = Input;  // the Ds' type too
  using OpA = Identity;
  using OpB = Identity;
  using Op = Identity;
  static constexpr bool kRowMajorA = kIsRowMajorA, kRowMajorB = kIsRowMajorB;
  static constexpr int kAs = 1, kBs = 1, kDs = 0;
  static constexpr bool kHasOpA = false, kHasOpB = false, kHasOp = false;
  // A layer's Op is ops::Activation, which is no functor, so kHasOp stays false.
  static constexpr Layer kLayer = kNoLayer;
  static constexpr bool kExpectsRelu = false;  // If so, ReLU gets code of its own.
  static constexpr Batching kBatching = kSingle;
  static constexpr Scaling kScalingA = kUnscaled, kScalingB = kUnscaled;
  // Each 128 of K is summed apart, then scaled and added in fp32.
  static constexpr bool kPromotes = false;
  static constexpr bool kStreamed = false;
  static constexpr bool kPacksWeights = false;  // If so, `Weights` is a format of packed.hpp.
  static constexpr int kShuffledN = 0, kShuffledK = 0;  // the warp tile that B was reordered for
};

// An op with a member `scale` gets the call's.
template <class Op>
GEMMERY_HOST_DEVICE auto set_scale(Op& op, float scale, int) -> decltype(void(op.scale)) {
  op.scale = scale;
}
template <class Op>
GEMMERY_HOST_DEVICE void set_scale(Op&, float, long) {}

// Op()(values[0], ..., values[kCount - 1])
template <class Op, int kCount, class... Earlier>
GEMMERY_DEVICE float apply(float scale, const float* values, Earlier... earlier) {
  if constexpr (sizeof...(Earlier) < kCount) {
    return apply<Op, kCount>(scale, values, earlier..., values[sizeof...(Earlier)]);
  } else {
    Op op = {};
    set_scale(op, scale, 0);
    return op(earlier...);
  }
}

}  // namespace gemmery
