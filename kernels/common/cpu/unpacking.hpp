// Turns packed codes into vectors of fp32 weights, still without their rows' factors.
//
// Four lanes of a GPU's warp hold the same two rows, so 16 words are a chunk of K for two rows. The
// weights stay in that order along K, and the activations are reordered to match.
#pragma once

#include "common/cpu/vector.hpp"
#include "common/packed.hpp"

namespace gemmery::cpu {

typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

inline Floats converted(Words value) { return __builtin_convertvector(Integers(value), Floats); }

template <class Vector>
inline Vector vector_at(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

// The conversion avoids fp32's subnormal numbers, which many processors multiply slowly.
template <int kBits, int kMantissa>
inline Floats small_float(Words code) {
  constexpr int kBias = (1 << (kBits - kMantissa - 2)) - 1;
  constexpr float kSmallest = 2.f / (1 << (kBias + kMantissa));
  const Words magnitude = code & ((1 << (kBits - 1)) - 1);
  const Words normal = (magnitude << (23 - kMantissa)) + ((127 - kBias) << 23);
  const Words subnormal = Words(converted(magnitude) * kSmallest);
  return Floats((magnitude < (1 << kMantissa) ? subnormal : normal) | code >> (kBits - 1) << 31);
}

// Decodes each lane's lowest four bits. With 16 lanes, one vector is a table of every code.
inline Floats e2m1(Words code) {
#if defined(__AVX512F__) && !defined(__clang__)
  Words every;
  for (int i = 0; i < kLanes; ++i) every[i] = i;
  return __builtin_shuffle(small_float<4, 1>(every), code);
#else
  return small_float<4, 1>(code & 15);
#endif
}

template <class F>
class Unpacker {
 public:
  static constexpr int kVectors = packed::kRecordDepth / kLanes;  // of a row, in one record

  // The K, within a record, of the weight that `unpack` puts at that place of a row.
  static constexpr int depth_at(int place) {
    const int within = place % F::kChunkDepth, word = within % 16, field = within / 16 * 2;
    return place - within + F::depth_of(word / 4, word % 4, field % F::kPairs, field / F::kPairs);
  }

  void open(const uint8_t* record) {
    record_ = record;
    for (int i = 0; i < F::kGroups * packed::kTileRows && F::kScaleBytes; i += kLanes) {
      const uint8_t* const from = record + F::kScalesOffset + i * F::kScaleBytes;
      Floats scales;
      if constexpr (F::kScale == packed::kFp16AndZero) {
        scales = load_floats<Fp16>(reinterpret_cast<const uint16_t*>(from), kLanes);
        const Floats offsets = -converted(bytes_at(record + F::kZerosOffset + i)) * scales;
        memcpy(offsets_ + i, &offsets, sizeof offsets);
      } else if constexpr (F::kScale == packed::kFp32Scale) {
        scales = vector_at<Floats>(from);
      } else if constexpr (F::kScale == packed::kE8m0) {
        scales = Floats(bytes_at(from) << 23);
      } else {
        scales = small_float<8, 3>(bytes_at(from));
      }
      memcpy(scales_ + i, &scales, sizeof scales);
    }
  }

  // For the row at an even `place` and the next, calls visit(0 or 1, vector, weights) in order.
  template <class Visit>
  inline __attribute__((always_inline)) void unpack(int place, Visit visit) const {
    constexpr int kParts = 16 / kLanes;
    const uint8_t* const codes =
        record_ + place / 16 * F::kChunks * packed::kChunkBytes + place % 16 * 32;
    GEMMERY_UNROLL
    for (int chunk = 0; chunk < F::kChunks; ++chunk) {
      const Floats scales[] = {spread(scales_ + place, chunk), spread(scales_ + place + 1, chunk)};
      const Floats offsets[] = {spread(offsets_ + place, chunk),
                                spread(offsets_ + place + 1, chunk)};
      Words words[kParts];
      GEMMERY_UNROLL
      for (int i = 0; i < 2 * F::kPairs * kParts; ++i) {
        const int row = i % 2, part = i / 2 % kParts, field = i / 2 / kParts * 2 + row;
        const uint8_t* const from = codes + chunk * packed::kChunkBytes + part * sizeof(Words);
        if (field < 2) words[part] = vector_at<Words>(from);
        visit(row, chunk * F::kPairs * kParts + i / 2,
              weights(words[part], field, scales[row], offsets[row]));
      }
    }
  }

 private:
  // Widening takes two steps, since in one GCC would convert the bytes singly.
  static Words bytes_at(const uint8_t* from) {
    return __builtin_convertvector(__builtin_convertvector(vector_at<Bytes>(from), Halves), Words);
  }

  // A row's value for each word of a chunk. Each of a lane's four words has a quarter of its K.
  static Floats spread(const float* of_the_row, int chunk) {
    constexpr int kWordDepth = F::kChunkDepth / 4;
    const auto of_word = [&](int word) {
      const int group = (chunk * F::kChunkDepth + kWordDepth * word) / F::kGroup;
      return of_the_row[group * packed::kTileRows] - Floats{};
    };
    if constexpr (F::kScale == packed::kNoScale) return Floats{};
    Words word;
    for (int i = 0; i < kLanes; ++i) word[i] = i % 4;
    Floats values = of_word(0);
    GEMMERY_UNROLL
    for (uint32_t i = F::kGroup / kWordDepth; i < 4; i += F::kGroup / kWordDepth)
      values = word >= i ? of_word(i) : values;
    return values;
  }

  static Floats weights(Words words, int field, Floats scale, Floats offset) {
    const Words code = words >> field * F::kBits & ((1 << F::kBits) - 1);
    if constexpr (F::kCode == packed::kUnsigned4) return converted(code) * scale + offset;
    if constexpr (F::kCode == packed::kE2m1) return e2m1(words >> field * F::kBits) * scale;
    if constexpr (F::kScale == packed::kFp32Scale) return small_float<8, 3>(code) * scale;
    if constexpr (F::kCode == packed::kE4m3) return small_float<8, 3>(code);
    return converted(Words(Integers(code << 24) >> 24));
  }

  const uint8_t* record_;
  float scales_[F::kGroups * packed::kTileRows], offsets_[F::kGroups * packed::kTileRows];
};

}  // namespace gemmery::cpu
