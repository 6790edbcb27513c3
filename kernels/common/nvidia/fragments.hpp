// Unpacks one lane's part of a record of quantised weights into the A fragment of wgmma or
// mma.sync. Nothing else differs between the formats. On the host, a test supplies its own versions
// of the functions of pairs.cuh.
#pragma once

#include "common/packed.hpp"
#ifdef __CUDACC__
#include "common/nvidia/pairs.cuh"
#endif

namespace gemmery::nvidia {

template <class F, class Element>
class Fragments {
  static constexpr uint32_t kBoth = 0x10001;  // Multiplying by this fills both halves of a word.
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

  // An e2m1 code is placed so that it comes out 2^(kBias - 1) too small. Its scale makes up for as
  // much of that as the type has room for, and `unit` for the rest. An e8m0 scale leaves fp16 no
  // room, so there the code is multiplied back first.
  static constexpr bool kBoostsE2m1 =
      F::kCode == packed::kE2m1 && (kIsBf16 || F::kScale != packed::kE8m0);
  static constexpr int kE2m1Boost = kIsBf16 ? 116 : 7;

  // These are for each of the lane's rows, in both halves. A rest is what an fp32 scale loses when
  // it is rounded to the element type.
  struct Group {
    uint32_t scales[2], zeros[2], rests[2];
  };

 public:
  struct alignas(16) Chunk {
    uint32_t words[4];
  };

  // A group's scales and zero points for the lane's two rows, as the record stores them.
  struct alignas(8) StoredGroup {
    uint32_t scales, zeros;  // Two fp32 scales take both words.
  };

  // What `read` gives for a row, times this and the row's factor, is its weights.
  GEMMERY_HOST_DEVICE static constexpr float unit(int row) {
    constexpr int kSmallestLog2 = 1 - kBias - kMantissa;
    if (kBoostsE2m1) return 1 << (kBias - 1 - kE2m1Boost);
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
    else if constexpr (F::kScale == packed::kFp32Scale)
      return *reinterpret_cast<const StoredGroup*>(scales);
    else if constexpr (F::kScale != packed::kNoScale)
      return {*reinterpret_cast<const uint16_t*>(scales), 0};
    else
      return {};
  }

  // Gives the four registers for the 16 of K from `k`. A record must be read in order, since what
  // serves several calls is loaded by the first, or with `kLoadsAhead` by the call before that.
  template <bool kLoadsAhead = false>
  GEMMERY_DEVICE void read(const uint8_t* record, Places own, int k, uint32_t (&to)[4]) {
    if (!kLoadsAhead || k == 0) load(record, own, k);
    if (k % F::kGroup == 0) group_ = decode(stored_);
    unpack(k, to);
    if (kLoadsAhead && k + 16 < packed::kRecordDepth) load(record, own, k + 16);
  }

  // Like `read` above, for a lane that already holds its whole part of the record in registers.
  GEMMERY_DEVICE void read(const Chunk* chunks, const StoredGroup* groups, int k,
                           uint32_t (&to)[4]) {
    chunk_ = chunks[k / F::kChunkDepth];
    if (k % F::kGroup == 0) group_ = decode(groups[k / F::kGroup]);
    unpack(k, to);
  }

 private:
  GEMMERY_DEVICE void load(const uint8_t* record, Places own, int k) {
    if (k % F::kChunkDepth == 0)
      chunk_ = *reinterpret_cast<const Chunk*>(record + own.codes +
                                               k / F::kChunkDepth * packed::kChunkBytes);
    if (k % F::kGroup == 0)
      stored_ = load_group(record + own.scales, record + own.zeros, k / F::kGroup);
  }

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
      } else if constexpr (F::kScale == packed::kE8m0) {
        const uint32_t exponent = stored.scales >> 8 * row & 0xff;
        group.scales[row] = kIsBf16 ? (exponent + kE2m1Boost) * (kBoth << kMantissa)
                                    : twice(bit_cast<float>(exponent << 23));
      } else if constexpr (F::kScale == packed::kE4m3Scale) {
        const uint32_t both = multiply_pairs(
            Element{}, e4m3_pair(stored.scales | stored.scales << 8, 0), power_of_two(kE2m1Boost));
        group.scales[row] = row ? (both & 0xffff0000) | both >> 16 : both << 16 | (both & 0xffff);
      } else if constexpr (F::kScale == packed::kFp32Scale) {
        // The packer keeps a scale below 2^7, which leaves room to correct the codes' bias.
        const float scale = bit_cast<float>(row ? stored.zeros : stored.scales) *
                            bit_cast<float>((127 + kBias - 7) << 23);
        group.scales[row] = twice(scale);
        group.rests[row] = twice(scale - widen(Element{}, group.scales[row]));
      }
    }
    return group;
  }

  GEMMERY_DEVICE static uint32_t twice(float value) { return pack(Element{}, value, value); }

  GEMMERY_DEVICE static constexpr uint32_t power_of_two(int exponent) {
    return ((kBias + exponent) << kMantissa) * kBoth;
  }

  // That byte of each half is a code. Its bits go to the bottom of the exponent and the top of the
  // mantissa, so a subnormal code stays subnormal. It comes out 2^(kBias - 7) too small.
  GEMMERY_DEVICE static uint32_t small_e4m3_pair(uint32_t word, int byte) {
    constexpr int kShift = kMantissa - 3;
    return extend_bytes(word, byte) << kShift & (0x8000 | 0x7f << kShift) * kBoth;
  }

  GEMMERY_DEVICE static uint32_t e4m3_pair(uint32_t word, int byte) {
    return multiply_pairs(Element{}, small_e4m3_pair(word, byte), power_of_two(kBias - 7));
  }

  // Places e2m1 codes as small_e4m3_pair does e4m3 ones. A code's sign and its
  // magnitude move by different distances. Two codes of each half are moved together, wherever the
  // one's sign does not land on the other's magnitude, so the compiler shares that work between two
  // pairs.
  GEMMERY_DEVICE static uint32_t small_e2m1_pair(uint32_t word, int pair) {
    constexpr int kPartner = kIsBf16 ? 1 : 2;  // how many codes apart those two are
    constexpr uint32_t kSigns = (0x8000 | 0x8000 >> 4 * kPartner) * kBoth;
    const int upper = pair | kPartner, left = kMantissa - 1 - 4 * upper;
    const uint32_t two =
        select_bits(kSigns, word << (12 - 4 * upper), left < 0 ? word >> -left : word << left);
    return two << 4 * (upper - pair) & (0x8000 | 7 << (kMantissa - 1)) * kBoth;
  }

  // Each half of `word` has one code of each pair.
  GEMMERY_DEVICE uint32_t weights(uint32_t word, int pair, int row) const {
    constexpr Element type = {};
    [[maybe_unused]] const uint32_t scale = group_.scales[row];
    if constexpr (F::kCode == packed::kUnsigned4) {
      const uint32_t both =
          masked_into(word >> pair / 2 * 8, 0xf * kBoth << 4 * row, int4_base(row));
      return multiply_pairs(type, subtract_pairs(type, both, group_.zeros[row]), scale);
    } else if constexpr (F::kCode == packed::kSigned8) {
      // Eight bits do not fit bf16's mantissa, so the sign's -128 is subtracted apart.
      const uint32_t codes = word >> 8 * pair;
      return subtract_pairs(type, masked_into(codes, 0x7f * kBoth, kUnitPlace),
                            masked_into(codes, 0x80 * kBoth, kUnitPlace));
    } else if constexpr (F::kScale == packed::kFp32Scale) {
      // With the rest, the weight is rounded once, as when a checkpoint is dequantised.
      const uint32_t small = small_e4m3_pair(word, pair);
      return multiply_add_pairs(type, small, scale, multiply_pairs(type, small, group_.rests[row]));
    } else if constexpr (F::kCode == packed::kE4m3) {
      return e4m3_pair(word, pair);
    } else {
      const uint32_t small = small_e2m1_pair(word, pair);
      return multiply_pairs(
          type, kBoostsE2m1 ? small : multiply_pairs(type, small, power_of_two(kBias - 1)), scale);
    }
  }

  Chunk chunk_;
  StoredGroup stored_;
  Group group_;
};

}  // namespace gemmery::nvidia
