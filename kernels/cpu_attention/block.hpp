// One thread's block of queries, against one block of keys after another, with an online softmax.
//
// A row is a token and one query head of a KV head's group, so that the group shares each block of
// keys. All is widened to fp32 once, and both products then broadcast from the left operand.
#pragma once

#include <math.h>

#include "common/attention.hpp"
#include "common/cpu/vector.hpp"

namespace gemmery::cpu_attention {

using cpu::Floats;
using cpu::kLanes;
using cpu::Words;

// The register tile has 16 accumulators with AVX-512, and 8 where there are half the registers.
constexpr int kTileRows = 4, kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileColumns = kTileVectors * kLanes;

// Computes 2^x for x up to 0, to within 2e-7. Gives 0 below fp32's normal range, and keeps a NaN.
inline Floats power_of_two(Floats exponent) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the last bits.
  const Floats shifted = exponent + kRounder, rest = exponent - (shifted - kRounder);
  Floats power = Floats{} + 1.5403530e-4f;  // Taylor's series, whose terms are ln(2)^n / n!.
  for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f})
    power = power * rest + term;
  return exponent < -126 ? Floats{} : power * Floats((Words(shifted) + 127) << 23);
}

// Computes tanh to within about 1e-6 of its value. Near 0 the quotient would cancel.
inline Floats hyperbolic_tangent(Floats x) {
  const Floats size = x < 0 ? -x : x, square = x * x, decay = power_of_two(size * -2.88539008f);
  Floats series = Floats{} + 62.f / 2835;
  for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = series * square + term;
  const Floats quotient = (1 - decay) / (1 + decay);
  return size < 0.25f ? x * series : x < 0 ? -quotient : quotient;
}

// The factor that turns a block's score into a logit. A capped score is a tanh.
inline float logit_scale(const Attention& call) { return call.softcap ? call.softcap : call.scale; }
inline float logit_scale_log2(const Attention& call) { return logit_scale(call) * 1.44269504f; }

// Combines the lanes pairwise, and leaves the result in all of them.
template <class Combine>
inline Floats across_lanes(Floats value, Words lane, Combine combine) {
#pragma GCC unroll 4
  for (uint32_t bit = 1; bit < kLanes; bit *= 2) {
    Floats other;
#ifdef __clang__
    for (int i = 0; i < kLanes; ++i) other[i] = value[i ^ bit];
#else
    other = __builtin_shuffle(value, lane ^ bit);
#endif
    value = combine(value, other);
  }
  return value;
}

// A row's softmax state and output over some of its keys.
template <int kHeadDim>
struct RowAccumulators {
  Floats values[kHeadDim / kLanes];  // not yet divided by the weights' sum
  Floats weights;                    // these lanes add up to the weights' sum
  float largest;                     // of the scores, before they are scaled

  // The largest starts finite, so that a row which has seen no key yet gets weights of zero.
  void clear() { *this = RowAccumulators(), largest = -FLT_MAX; }

  // Rescales the accumulators, for weights that are relative to a score at least this large.
  void raise_largest(float score, float scale_log2) {
    if (!(score > largest)) return;
    const Floats decay = power_of_two(Floats{} + (largest - score) * scale_log2);
    for (Floats& each : values) each *= decay;
    weights *= decay;
    largest = score;
  }

  void add(RowAccumulators other, float scale_log2) {
    raise_largest(other.largest, scale_log2);
    other.raise_largest(largest, scale_log2);
    for (int i = 0; i < kHeadDim / kLanes; ++i) values[i] += other.values[i];
    weights += other.weights;
  }
};

// Some of one sequence's rows, for one KV head.
struct Rows {
  int index;  // of the sequence
  Sequence sequence;
  int kv_head;
  int64_t first;
  int count;
};

template <class C>
class Block {
  using Element = typename C::Element;
  static constexpr int kHeadDim = round_up(C::kHeadDim, kTileColumns);
  static constexpr int kHeadVectors = kHeadDim / kLanes, kKeyVectors = C::kBlockK / kLanes;

 public:
  using Accumulators = RowAccumulators<kHeadDim>;

  // Gives the rows' accumulators over that split of their keys. The blocks of keys are counted from
  // the sequence's first, so no row's bits depend on which rows are beside it.
  const Accumulators* attend(const Attention& call, const Rows& rows, int split, int splits) {
    const Sequence& s = rows.sequence;
    const int padded = round_up(rows.count, kTileRows);
    head_dim_ = call.head_dim;
    for (int row = 0; row < padded; ++row) {
      const int64_t index = rows.first + smaller(row, rows.count - 1);
      const int token = index / call.group();
      const int head = rows.kv_head * call.group() + index % call.group();
      widen(call.q.at(s.q_outer, s.q_first + token, head), queries_[row]);
      seen_[row] = call.seen(s, token, token);
      accumulators_[row].clear();
    }
    const int64_t each = round_up(ceil_div(s.keys.count(), splits), C::kBlockK);
    const int64_t unseen = (seen_[0].first - s.keys.first) / C::kBlockK * C::kBlockK;
    const int end = smaller<int64_t>(s.keys.first + (split + 1) * each, seen_[padded - 1].end);
    for (int64_t key = s.keys.first + larger(split * each, unseen); key < end; key += C::kBlockK) {
      pack(call, rows, key, smaller<int>(C::kBlockK, end - key));
      for (int row = 0; row < padded; row += kTileRows) {
        const int keys = smaller<int>(C::kBlockK, seen_[row + kTileRows - 1].end - key);
        if (keys <= 0 || seen_[row].first >= key + keys) continue;
        multiply_by_keys(row, keys);
        if (call.softcap) cap(keys, call.scale / call.softcap);
        for (int i = 0; i < kTileRows; ++i)
          weigh(scores_[i], accumulators_[row + i], seen_[row + i].first - key,
                seen_[row + i].end - key, keys, logit_scale_log2(call));
        multiply_by_values(row, keys);
      }
    }
    return accumulators_;
  }

 private:
  // The columns past the head's size are zeros.
  void widen(const uint16_t* from, Floats (&to)[kHeadVectors]) const {
    if (head_dim_ == kHeadDim)
      for (int i = 0; i < kHeadVectors; ++i)
        to[i] = cpu::load_floats<Element>(from + i * kLanes, kLanes);
    else
      for (int i = 0; i < kHeadVectors; ++i)
        to[i] = cpu::load_floats<Element>(from + i * kLanes, head_dim_ - i * kLanes);
  }

  // Only the keys that the sequence's queries see are read.
  static const uint16_t* locate(const Attention& call, const HeadVectors<const uint16_t>& cache,
                                const Rows& rows, int key) {
    if constexpr (C::kCache != Cache::kPaged)
      return cache.at(rows.sequence.kv_outer, key, rows.kv_head);
    const int page = call.page(rows.index, key / call.page_size);
    return cache.at(page, key % call.page_size, rows.kv_head);
  }

  // The keys are transposed as pairs of elements, which halves the shuffles. The last key fills up
  // the register tile, and the mask hides those copies.
  void pack(const Attention& call, const Rows& rows, int first, int count) {
    for (int key = 0; key < count; ++key)
      widen(locate(call, call.v, rows, first + key), values_[key]);
    for (int key = 0; key < round_up(count, kTileColumns); key += kLanes) {
      const uint16_t* from[kLanes];
      for (int i = 0; i < kLanes; ++i)
        from[i] = locate(call, call.k, rows, first + smaller(key + i, count - 1));
      for (int column = 0; column < head_dim_; column += 2 * kLanes) {
        Words pairs[kLanes];
        if (const int left = head_dim_ - column; left >= 2 * kLanes)
          for (int i = 0; i < kLanes; ++i) memcpy(&pairs[i], from[i] + column, sizeof(Words));
        else
          for (int i = 0; i < kLanes; ++i) pairs[i] = cpu::load<Words>(from[i] + column, left);
        cpu::transpose(pairs);
        for (int i = 0; i < kLanes; ++i) {
          keys_[column + 2 * i][key / kLanes] = cpu::widen(Element{}, pairs[i] & 0xffff);
          keys_[column + 2 * i + 1][key / kLanes] = cpu::widen(Element{}, pairs[i] >> 16);
        }
      }
    }
  }

  // tile = left right, where `right` has `depth` lines.
  template <int kLeftVectors, int kRightVectors>
  static inline __attribute__((always_inline)) void multiply(
      Floats (&tile)[kTileRows][kTileVectors], const Floats (*left)[kLeftVectors],
      const Floats (*right)[kRightVectors], int vector, int depth) {
    for (int step = 0; step < depth; ++step) {
      GEMMERY_UNROLL
      for (int i = 0; i < kTileRows; ++i) {
        const float factor = reinterpret_cast<const float*>(left[i])[step];
        GEMMERY_UNROLL
        for (int j = 0; j < kTileVectors; ++j) tile[i][j] += factor * right[step][vector + j];
      }
    }
  }

  void multiply_by_keys(int row, int keys) {
    for (int vector = 0; vector * kLanes < keys; vector += kTileVectors) {
      Floats tile[kTileRows][kTileVectors] = {};
      multiply(tile, queries_ + row, keys_, vector, head_dim_);
      GEMMERY_UNROLL
      for (int i = 0; i < kTileRows * kTileVectors; ++i)
        scores_[i / kTileVectors][vector + i % kTileVectors] =
            tile[i / kTileVectors][i % kTileVectors];
    }
  }

  void multiply_by_values(int row, int keys) {
    for (int vector = 0; vector * kLanes < head_dim_; vector += kTileVectors) {
      Floats tile[kTileRows][kTileVectors] = {};
      multiply(tile, scores_, values_, vector, keys);
      GEMMERY_UNROLL
      for (int i = 0; i < kTileRows * kTileVectors; ++i)
        accumulators_[row + i / kTileVectors].values[vector + i % kTileVectors] +=
            tile[i / kTileVectors][i % kTileVectors];
    }
  }

  void cap(int keys, float factor) {
    for (auto& scores : scores_)
      for (int i = 0; i * kLanes < keys; ++i) scores[i] = hyperbolic_tangent(scores[i] * factor);
  }

  // Replaces a row's scores by their weights. The row sees the keys from `first` up to `end`.
  static inline __attribute__((always_inline)) void weigh(Floats (&scores)[kKeyVectors],
                                                          Accumulators& accumulators, int first,
                                                          int end, int keys, float scale_log2) {
    Words lane;
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    const auto maximum = [](Floats a, Floats b) { return b > a ? b : a; };
    const int vectors = ceil_div(keys, kLanes);
    // A key before the first wraps around to a large number.
    if (first > 0 || end < vectors * kLanes)
      for (int i = 0; i < vectors; ++i)
        scores[i] = lane + uint32_t(i * kLanes - first) < uint32_t(end - first)
                        ? scores[i]
                        : Floats{} - INFINITY;
    Floats largest = Floats{} + accumulators.largest;
    for (int i = 0; i < vectors; ++i) largest = maximum(largest, scores[i]);
    largest = across_lanes(largest, lane, maximum);
    accumulators.raise_largest(largest[0], scale_log2);
    Floats added = {};
    for (int i = 0; i < vectors; ++i)
      added += scores[i] = power_of_two((scores[i] - largest) * scale_log2);
    accumulators.weights += added;
  }

  Floats queries_[C::kBlockQ][kHeadVectors];
  Floats keys_[kHeadDim][kKeyVectors];
  Floats values_[C::kBlockK][kHeadVectors];
  Floats scores_[kTileRows][kKeyVectors];
  Accumulators accumulators_[C::kBlockQ];
  Keys seen_[C::kBlockQ];
  int head_dim_;
};

}  // namespace gemmery::cpu_attention
