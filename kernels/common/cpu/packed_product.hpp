// One thread's product of a tile of packed weights and a block of tokens. Its vectors run along K,
// so one token keeps every lane busy, and the lanes are added up only at the end.
#pragma once

#include "common/cpu/unpacking.hpp"

namespace gemmery::cpu {

// C gives Weights, Element, and the most tokens and depth of a block: kBlockM and kBlockK.
template <class C>
class PackedProduct {
  using F = typename C::Weights;
  using Element = typename C::Element;
  static constexpr int kRecordVectors = Unpacker<F>::kVectors;
  static constexpr int kRecords = C::kBlockK / packed::kRecordDepth;
  // The register tile has 16 accumulators with AVX-512, and 8 where there are half the registers.
  static constexpr int kRows = 4, kTokens = kLanes == 16 ? 4 : 2;

 public:
  // A token's vectors are followed by one more, so that the tokens fall into different cache sets.
  static int64_t stride_of(int64_t k) {
    return ceil_div(k, packed::kRecordDepth) * kRecordVectors + 1;
  }

  static void reorder(const uint16_t* token, int k, Floats* to) {
    for (int first = 0; first < k; first += packed::kRecordDepth, to += kRecordVectors) {
      uint16_t in_order[packed::kRecordDepth] = {}, reordered[packed::kRecordDepth];
      memcpy(in_order, token + first, 2 * smaller(packed::kRecordDepth, k - first));
      _Pragma("GCC unroll 128") for (int i = 0; i < packed::kRecordDepth; ++i) reordered[i] =
          in_order[Unpacker<F>::depth_at(i)];
      for (int i = 0; i < kRecordVectors; ++i)
        to[i] = load_floats<Element>(reordered + i * kLanes, kLanes);
    }
  }

  // Multiplies the tile at `line` by `count` reordered tokens. Each gets a row of `totals`.
  void compute(const uint8_t* line, int k, const Floats* x, int count, float alpha,
               float (*totals)[packed::kTileRows]) {
    multiply(line + packed::kFactorBytes, k, x, count);
    for (int token = 0; token < count; ++token)
      add_lanes(accumulators_[token], line, alpha, totals[token]);
  }

 private:
  void multiply(const uint8_t* records, int k, const Floats* x, int count) {
    const int total = ceil_div(k, packed::kRecordDepth);
    const int64_t stride = stride_of(k);
    memset(accumulators_, 0, count * sizeof accumulators_[0]);
    for (int first = 0; first < total; first += kRecords) {
      const int open = smaller(kRecords, total - first), vectors = open * kRecordVectors;
      for (int i = 0; i < open; ++i)
        unpackers_[i].open(records + int64_t(first + i) * F::kRecordBytes);
      const Floats* const from = x + first * kRecordVectors;
      for (int place = 0; place < packed::kTileRows; place += kRows) {
        if (count == 1) {
          accumulate_directly(from, place, open);
          continue;
        }
        unpack(place, open);
        int token = 0;
        for (; token + kTokens <= count; token += kTokens)
          accumulate<kTokens>(from, stride, token, place, vectors);
        for (; token < count; ++token) accumulate<1>(from, stride, token, place, vectors);
      }
    }
  }

  void unpack(int place, int records) {
    for (int i = 0; i < records; ++i)
      for (int pair = 0; pair < kRows; pair += 2)
        unpackers_[i].unpack(place + pair, [&](int row, int vector, Floats weights) {
          weights_[pair + row][i * kRecordVectors + vector] = weights;
        });
  }

  // One token uses each weight once, so there is no point in storing them.
  void accumulate_directly(const Floats* x, int place, int records) {
    Floats accumulators[kRows];
    GEMMERY_UNROLL
    for (int row = 0; row < kRows; ++row) accumulators[row] = accumulators_[0][place + row];
    for (int i = 0; i < records; ++i, x += kRecordVectors) {
      GEMMERY_UNROLL
      for (int pair = 0; pair < kRows; pair += 2)
        unpackers_[i].unpack(place + pair, [&](int row, int vector, Floats weights) {
          accumulators[pair + row] += x[vector] * weights;
        });
    }
    GEMMERY_UNROLL
    for (int row = 0; row < kRows; ++row) accumulators_[0][place + row] = accumulators[row];
  }

  template <int kCount>
  void accumulate(const Floats* x, int64_t stride, int token, int place, int vectors) {
    Floats accumulators[kCount * kRows];
    GEMMERY_UNROLL
    for (int i = 0; i < kCount * kRows; ++i)
      accumulators[i] = accumulators_[token + i / kRows][place + i % kRows];
    for (int vector = 0; vector < vectors; ++vector) {
      GEMMERY_UNROLL
      for (int i = 0; i < kCount * kRows; ++i)
        accumulators[i] += x[(token + i / kRows) * stride + vector] * weights_[i % kRows][vector];
    }
    GEMMERY_UNROLL
    for (int i = 0; i < kCount * kRows; ++i)
      accumulators_[token + i / kRows][place + i % kRows] = accumulators[i];
  }

  // Adds up each accumulator's lanes, applies the factors, and puts the rows back in order.
  static void add_lanes(const Floats* accumulators, const uint8_t* factors, float alpha,
                        float* totals) {
    for (int place = 0; place < packed::kTileRows; place += kLanes) {
      Words square[kLanes];
      memcpy(square, accumulators + place, sizeof square);
      transpose(square);
      Floats total = {};
      for (Words lane : square) total += Floats(lane);
      total = total * vector_at<Floats>(factors + place * sizeof(float)) * alpha;
      for (int i = 0; i < kLanes; ++i) totals[packed::row_at(place + i)] = total[i];
    }
  }

  Floats weights_[kRows][kRecords * kRecordVectors];
  Floats accumulators_[C::kBlockM][packed::kTileRows];
  Unpacker<F> unpackers_[kRecords];
};

}  // namespace gemmery::cpu
