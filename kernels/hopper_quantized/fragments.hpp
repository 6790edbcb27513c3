// Turns one lane's part of a record into wgmma's left operand. This is all that differs between
// the formats. It uses the functions of pairs.cuh, for which a test has its own on the host.
#pragma once

#include "common/packed.hpp"

namespace gemmery::hopper_quantized {

template <class F, class Element>
class Fragments {
  static constexpr uint32_t kBoth = 0x10001;  // A product with it fills both halves.
  static constexpr bool kIsBf16 = Element::kDtype == GEMMERY_BF16;
  static constexpr int kMantissa = kIsBf16 ? 7 : 10, kBias = kIsBf16 ? 127 : 15;
  // The number whose last place is 1. A small integer in its mantissa is added to it exactly.
  static constexpr uint32_t kUnitPlace = ((kBias + kMantissa) << kMantissa) * kBoth;

  // A byte has an int4 code for each of the lane's rows, and both are used where they lie. In fp16
  // each goes into a number whose last place is the code's. bf16's mantissa is a bit too short for
  // that, but its smallest numbers count evenly up to 255, and a large scale brings those back.
  static constexpr int kInt4Boost = 116;  // The packer keeps a scale below 2^11.
  GEMMERY_HOST_DEVICE static constexpr uint32_t int4_base(int row) {
    return kIsBf16 ? 0 : kUnitPlace - (4 * row << kMantissa) * kBoth;
  }

  struct Group {
    uint32_t scales[2], zeros[2];  // for each of the lane's rows, in both halves
  };

 public:
  struct alignas(16) Chunk {
    uint32_t words[4];
  };

  // A group's scales and zero points for the lane's two rows, as the record stores them.
  struct StoredGroup {
    uint32_t scales, zeros;
  };

  // What `read` gives for a row, times this and the row's factor, is its weights.
  GEMMERY_HOST_DEVICE static constexpr float unit(int row) {
    constexpr int kSmallestLog2 = 1 - kBias - kMantissa;
    return kIsBf16 && F::kCode == packed::kUnsigned4 ? 1 << (-kSmallestLog2 - kInt4Boost - 4 * row)
                                                     : 1;
  }

  // A lane's first bytes of each kind, from the start of a record.
  struct Places {
    int codes, scales, zeros;
  };

  // `thread` counts within the warpgroup.
  GEMMERY_DEVICE static Places places_of(int thread) {
    const int row = thread / 4 * 2;
    return {thread / 32 * F::kChunks * packed::kChunkBytes + thread % 32 * int(sizeof(Chunk)),
            F::kScalesOffset + row * F::kScaleBytes, F::kZerosOffset + row};
  }

  // The pointers are those of the lane's first group.
  GEMMERY_DEVICE static StoredGroup load_group(const uint8_t* scales, const uint8_t* zeros,
                                               int group) {
    scales += group * packed::kTileRows * F::kScaleBytes, zeros += group * packed::kTileRows;
    if constexpr (F::kScale == packed::kFp16AndZero)
      return {*reinterpret_cast<const uint32_t*>(scales),
              *reinterpret_cast<const uint16_t*>(zeros)};
    else if constexpr (F::kScale != packed::kNoScale)
      return {*reinterpret_cast<const uint16_t*>(scales), 0};
    else
      return {};
  }

  // Gives the four registers for the 16 of K from `k`. A record must be read in order, since what
  // serves several calls is loaded by the first.
  GEMMERY_DEVICE void read(const uint8_t* record, Places own, int k, uint32_t (&to)[4]) {
    if (k % F::kChunkDepth == 0)
      chunk_ = *reinterpret_cast<const Chunk*>(record + own.codes +
                                               k / F::kChunkDepth * packed::kChunkBytes);
    if (k % F::kGroup == 0)
      group_ = decode(load_group(record + own.scales, record + own.zeros, k / F::kGroup));
    unpack(k, to);
  }

  // The same, where the lane already holds its whole part of the record in registers.
  GEMMERY_DEVICE void read(const Chunk* chunks, const StoredGroup* groups, int k,
                           uint32_t (&to)[4]) {
    chunk_ = chunks[k / F::kChunkDepth];
    if (k % F::kGroup == 0) group_ = decode(groups[k / F::kGroup]);
    unpack(k, to);
  }

 private:
  GEMMERY_DEVICE void unpack(int k, uint32_t (&to)[4]) const {
    GEMMERY_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int index = k % F::kChunkDepth / 4 + i;
      to[i] = weights(chunk_.words[index / F::kPairs], index % F::kPairs, i % 2);
    }
  }

  GEMMERY_DEVICE static Group decode(StoredGroup stored) {
    Group group = {};
    GEMMERY_UNROLL
    for (int row = 0; row < 2; ++row) {
      if constexpr (F::kScale == packed::kFp16AndZero) {
        const uint16_t scale = stored.scales >> 16 * row;
        group.scales[row] =
            kIsBf16 ? twice(widen(Fp16{}, scale) * bit_cast<float>((127 + kInt4Boost) << 23))
                    : scale * kBoth;
        const uint32_t zero = stored.zeros >> 8 * row & 0xff;
        group.zeros[row] = zero * (kBoth << 4 * row) + int4_base(row);
      } else if constexpr (F::kScale != packed::kNoScale) {
        const uint32_t scale = stored.scales >> 8 * row & 0xff;
        group.scales[row] = F::kScale == packed::kE8m0 ? twice(bit_cast<float>(scale << 23))
                                                       : small_floats<8, 3>(scale * kBoth);
      }
    }
    return group;
  }

  GEMMERY_DEVICE static uint32_t twice(float value) { return pack(Element{}, value, value); }

  // The bits go to the bottom of the exponent and the top of the mantissa, so a subnormal code
  // stays subnormal. A power of two then makes up for the difference in bias.
  template <int kBits, int kOwnMantissa>
  GEMMERY_DEVICE static uint32_t small_floats(uint32_t codes) {
    constexpr int kOwnBias = (1 << (kBits - kOwnMantissa - 2)) - 1,
                  kShift = kMantissa - kOwnMantissa;
    constexpr uint32_t kMagnitude = (((1 << (kBits - 1)) - 1) << kShift) * kBoth;
    const uint32_t sign = codes << (16 - kBits) & 0x8000 * kBoth;
    return multiply_pairs(Element{}, masked_into(codes << kShift, kMagnitude, sign),
                          ((2 * kBias - kOwnBias) << kMantissa) * kBoth);
  }

  // Each half of `word` has one code of each pair.
  GEMMERY_DEVICE uint32_t weights(uint32_t word, int pair, int row) const {
    constexpr Element type = {};
    [[maybe_unused]] const uint32_t codes = word >> pair * F::kBits, scale = group_.scales[row];
    if constexpr (F::kCode == packed::kUnsigned4) {
      const uint32_t both =
          masked_into(word >> pair / 2 * 8, 0xf * kBoth << 4 * row, int4_base(row));
      return multiply_pairs(type, subtract_pairs(type, both, group_.zeros[row]), scale);
    } else if constexpr (F::kCode == packed::kSigned8) {
      // Eight bits do not fit bf16's mantissa, so the sign's -128 is subtracted apart.
      return subtract_pairs(type, masked_into(codes, 0x7f * kBoth, kUnitPlace),
                            masked_into(codes, 0x80 * kBoth, kUnitPlace));
    } else if constexpr (F::kCode == packed::kE4m3) {
      return small_floats<8, 3>(codes);
    } else {
      return multiply_pairs(type, small_floats<4, 1>(codes), scale);
    }
  }

  Chunk chunk_;
  Group group_;
};

}  // namespace gemmery::hopper_quantized
