// The element types, and the one set of conversions to and from fp32. They round to nearest, ties
// to even. The vendors' own headers would slow down each kernel's compile.
#pragma once

#include "common/kernel.hpp"

namespace gemmery {

template <class Storage, gemmery_dtype kCode>
struct ElementType {
  using Bits = Storage;
  static constexpr gemmery_dtype kDtype = kCode;
};

#define GEMMERY_TYPE_(constant, value, Type, name, bits, Storage) \
  using Type = ElementType<Storage, constant>;
GEMMERY_DTYPES(GEMMERY_TYPE_)
#undef GEMMERY_TYPE_

inline const char* dtype_name(int dtype) {
#define GEMMERY_NAME_(constant, value, Type, name, ...) dtype == constant ? name:
  return GEMMERY_DTYPES(GEMMERY_NAME_) "unknown";
#undef GEMMERY_NAME_
}

inline int dtype_bits(int dtype) {
#define GEMMERY_BITS_(constant, value, Type, name, bits, ...) dtype == constant ? bits:
  return GEMMERY_DTYPES(GEMMERY_BITS_) 8;
#undef GEMMERY_BITS_
}

inline int dtype_bytes(int dtype) { return (dtype_bits(dtype) + 7) / 8; }

template <class To, class From>
GEMMERY_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

GEMMERY_DEVICE float not_a_number() { return bit_cast<float>(0x7fc00000u); }

GEMMERY_DEVICE float widen(Fp32, float value) { return value; }
GEMMERY_DEVICE float narrow(Fp32, float value) { return value; }
GEMMERY_DEVICE double widen(Fp64, double value) { return value; }
GEMMERY_DEVICE double narrow(Fp64, double value) { return value; }
GEMMERY_DEVICE float widen(Bf16, uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

#ifdef __CUDACC__

GEMMERY_DEVICE float widen(Fp16, uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

GEMMERY_DEVICE uint32_t pack(Bf16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

GEMMERY_DEVICE uint32_t pack(Fp16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

GEMMERY_DEVICE uint16_t narrow(Bf16 type, float value) { return pack(type, value, 0); }
GEMMERY_DEVICE uint16_t narrow(Fp16 type, float value) { return pack(type, value, 0); }

#else

GEMMERY_DEVICE uint16_t narrow(Bf16, float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40;
}

#ifdef __HIP__
GEMMERY_DEVICE float widen(Fp16, uint16_t bits) { return bit_cast<_Float16>(bits); }
GEMMERY_DEVICE uint16_t narrow(Fp16, float value) { return bit_cast<uint16_t>(_Float16(value)); }
#else
// Not every host compiler has a half type. These conversions take one word or a vector of words.
template <class Floats, class Words>
inline Floats widen_fp16(Words bits) {
  const Words magnitude = (bits & 0x7fff) << 13, exponent = bits & 0x7c00;
  const Words normal = magnitude + (112u << 23);
  const Words subnormal = bit_cast<Words>(bit_cast<Floats>(magnitude + (113u << 23)) - 0x1p-14f);
  const Words value = exponent == 0        ? subnormal
                      : exponent == 0x7c00 ? normal + (112u << 23)
                                           : normal;
  return bit_cast<Floats>(value | (bits & 0x8000) << 16);
}

template <class Words, class Floats>
inline Words narrow_fp16(Floats value) {
  const Words magnitude = bit_cast<Words>(value) & 0x7fffffff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // The last place of 0.5 is fp16's smallest step, so the addition does the rounding.
  const Words subnormal = bit_cast<Words>(bit_cast<Floats>(magnitude) + 0.5f) - (126u << 23);
  const Words beyond = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words bits = magnitude < 113u << 23 ? subnormal : magnitude < 143u << 23 ? normal : beyond;
  return bits | (bit_cast<Words>(value) >> 16 & 0x8000);
}

inline float widen(Fp16, uint16_t bits) { return widen_fp16<float>(uint32_t(bits)); }
inline uint16_t narrow(Fp16, float value) { return narrow_fp16<uint32_t>(value); }
#endif

template <class Element>
GEMMERY_DEVICE uint32_t pack(Element type, float low, float high) {
  return narrow(type, low) | uint32_t(narrow(type, high)) << 16;
}

#endif

// Neighbouring elements, moved by one instruction.
template <class Element, int kCount>
struct alignas(smaller<int>(16, kCount * sizeof(typename Element::Bits))) Run {
  static constexpr bool kPairs = sizeof(typename Element::Bits) == 2 && kCount % 2 == 0;
  Either<kPairs, uint32_t, typename Element::Bits> words[kPairs ? kCount / 2 : kCount];

  GEMMERY_DEVICE float operator[](int i) const {
    if constexpr (kPairs)
      return widen(Element{}, uint16_t(words[i / 2] >> i % 2 * 16));
    else
      return widen(Element{}, words[i]);
  }

  GEMMERY_DEVICE static Run rounded(const float* values) {
    Run run;
    GEMMERY_UNROLL
    for (int i = 0; i < (kPairs ? kCount / 2 : kCount); ++i) {
      if constexpr (kPairs)
        run.words[i] = pack(Element{}, values[2 * i], values[2 * i + 1]);
      else
        run.words[i] = narrow(Element{}, values[i]);
    }
    return run;
  }
};

}  // namespace gemmery
