// A call of a mixture of experts, in one form for every variant and family.
//
// A slot is one of a token's top_k choices. Its expert computes
// down x (activation(gate x token) * (up x token)), and the token's output is its slots' weighted
// sum.
#pragma once

#include <float.h>

#include <initializer_list>

#include "common/packed.hpp"
#include "common/tensors.hpp"
#include "ops/activations.hpp"

namespace gemmery {

// One weight of every expert. A line is a row, a column if transposed, or a packed tile.
struct ExpertWeights {
  const uint8_t* data;
  int64_t expert_bytes, line_bytes;
  int rows, depth;

  GEMMERY_HOST_DEVICE const uint8_t* line(int expert, int index) const {
    return data + expert * expert_bytes + index * line_bytes;
  }
};

// Turns the gate's and the up's products into the second product's input.
struct Gating {
  int activation;
  float alpha, inverse_alpha, limit, up_offset;
  bool is_plain;  // with no alpha, limit or offset

  // The results replace `gates`. The comparisons let a NaN through.
  template <int kCount>
  GEMMERY_DEVICE void apply(float* gates, float* ups) const {
    if (!is_plain) {
      GEMMERY_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const float up = ups[i] > limit ? limit : ups[i] < -limit ? -limit : ups[i];
        gates[i] = alpha * (gates[i] > limit ? limit : gates[i]);
        ups[i] = inverse_alpha * (up + up_offset);
      }
    }
    ops::Activation::apply<kCount>(activation, gates);
    GEMMERY_UNROLL
    for (int i = 0; i < kCount; ++i) gates[i] *= ups[i];
  }
};

template <class Element>
struct Experts {
  static constexpr int kSkipped = -1, kOutOfRange = -2;
  static constexpr int kLargestExtent = 1 << 29;  // so that sums of a few fit an int

  Strided<Element, 2, false> x, gate_up_bias, down_bias;
  Strided<Element, 2, true> out;
  ExpertWeights gate_up, down;
  TwoTyped<Int64, Int32, 2> ids;
  TwoTyped<Fp32, Element, 2> weights;
  int tokens, hidden, intermediate, experts, top_k;
  bool interleaved;  // The gate's and the up's rows alternate.
  Gating gating;

  GEMMERY_HOST_DEVICE int slots() const { return tokens * top_k; }

  GEMMERY_HOST_DEVICE int64_t id(int token, int choice) const {
    return ids.is_other() ? *ids.other.at(token, choice) : *ids.at(token, choice);
  }

  // The slot's expert, or kSkipped or kOutOfRange.
  GEMMERY_HOST_DEVICE int expert(int token, int choice) const {
    const int64_t given = id(token, choice);
    return given >= kSkipped && given < experts ? given : kOutOfRange;
  }

  GEMMERY_DEVICE float weight(int token, int choice) const {
    return weights.is_other() ? widen(Element{}, *weights.other.at(token, choice))
                              : *weights.at(token, choice);
  }

  // Checks ids that are in host memory.
  Status check_indices() const {
    for (int token = 0; token < tokens; ++token)
      for (int choice = 0; choice < top_k; ++choice)
        if (expert(token, choice) == kOutOfRange)
          return fail(GEMMERY_INVALID, "ids: ids[%d, %d] is %ld, and must be from -1 to %d", token,
                      choice, id(token, choice), experts - 1);
    return GEMMERY_OK;
  }

  // The variant gives kPacked.
  template <class Variant, class Arguments>
  Status read(const Arguments& a) {
    const double extents[] = {double(a.tokens) * a.top_k, double(a.hidden), double(a.intermediate),
                              double(a.experts)};
    for (double extent : extents)
      if (extent > kLargestExtent)
        return fail(GEMMERY_UNSUPPORTED, "shape: an extent of %.0f is above the limit of %d",
                    extent, kLargestExtent);
    x = a.x, out = a.out, ids = a.ids, weights = a.weights;
    gate_up_bias = a.gate_up_bias, down_bias = a.down_bias;
    tokens = a.tokens, hidden = a.hidden, intermediate = a.intermediate;
    experts = a.experts, top_k = a.top_k, interleaved = a.interleaved;
    gate_up = weights_of(a.gate_up, 2 * intermediate, hidden);
    down = weights_of(a.down, hidden, intermediate);
    if constexpr (Variant::kPacked) GEMMERY_TRY(read_packed(a.gate_up, a.down));
    return read_gating(a.activation, a.alpha, a.limit, a.up_offset);
  }

 private:
  template <class Given>
  static ExpertWeights weights_of(const Given& tensor, int rows, int depth) {
    constexpr int kBytes = sizeof(*tensor.data);
    return {reinterpret_cast<const uint8_t*>(tensor.data), kBytes * tensor.stride[0],
            kBytes * tensor.stride[1], rows, depth};
  }

  // A packed gate_up comes as (experts, 2, intermediate, a row's share of its tile's bytes).
  template <class GateUp, class Down>
  Status read_packed(const GateUp& first, const Down& second) {
    const int64_t share = first.extent[3];
    gate_up.line_bytes = packed::kTileRows * share;
    bool fits = first.stride[2] == share && first.stride[1] == intermediate * share;
    for (const ExpertWeights& each : {gate_up, down})
      fits &=
          (reinterpret_cast<int64_t>(each.data) | each.expert_bytes | each.line_bytes) % 16 == 0;
    if (!fits)
      return fail(GEMMERY_UNSUPPORTED,
                  "alignment: a packed weight needs tiles that start on 16 bytes, and gate_up no "
                  "gaps within an expert");
    if (!interleaved && intermediate % packed::kTileRows)
      return fail(GEMMERY_UNSUPPORTED,
                  "shape: a packed gate of %d rows does not end with a tile of 64; interleave the "
                  "gate's and the up's rows before you pack them",
                  intermediate);
    return GEMMERY_OK;
  }

  Status read_gating(int activation, float alpha, float limit, float up_offset) {
    if (activation < GEMMERY_NO_ACTIVATION || activation > GEMMERY_GELU_TANH)
      return fail(GEMMERY_INVALID, "activation: %d is no gemmery_activation", activation);
    if (!(alpha >= FLT_MIN && 1 / alpha >= FLT_MIN))
      return fail(GEMMERY_INVALID, "alpha: it is %g, and must be finite and above 0", alpha);
    if (!(limit >= 0))
      return fail(GEMMERY_INVALID, "limit: it is %g, and must be above 0, or 0 for none", limit);
    if (!(fabsf(up_offset) <= FLT_MAX))
      return fail(GEMMERY_INVALID, "up_offset: it is %g, and must be finite", up_offset);
    const bool is_plain = alpha == 1 && limit == 0 && up_offset == 0;
    gating = {activation, alpha, 1 / alpha, limit ? limit : INFINITY, up_offset, is_plain};
    return GEMMERY_OK;
  }
};

}  // namespace gemmery
