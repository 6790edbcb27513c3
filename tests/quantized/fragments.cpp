// Runs the Hopper kernel's unpacking on the host, and writes each weight where wgmma would put it.
#include "common/elements.hpp"

namespace gemmery::nvidia {

template <class Element, class Op>
uint32_t on_pairs(uint32_t a, uint32_t b, Op op) {
  const Element type = {};
  return pack(type, op(widen(type, a), widen(type, b)),
              op(widen(type, a >> 16), widen(type, b >> 16)));
}

template <class Element>
uint32_t multiply_pairs(Element, uint32_t a, uint32_t b) {
  return on_pairs<Element>(a, b, [](float x, float y) { return x * y; });
}

template <class Element>
uint32_t subtract_pairs(Element, uint32_t a, uint32_t b) {
  return on_pairs<Element>(a, b, [](float x, float y) { return x - y; });
}

template <class Element>
uint32_t multiply_add_pairs(Element type, uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    return widen(type, a >> shift) * widen(type, b >> shift) + widen(type, c >> shift);
  };
  return pack(type, half(0), half(16));
}

inline uint32_t masked_into(uint32_t value, uint32_t mask, uint32_t bits) {
  return (value & mask) | bits;
}

inline uint32_t extend_bytes(uint32_t word, int byte) {
  return uint16_t(int8_t(word >> 8 * byte)) | uint32_t(int8_t(word >> (16 + 8 * byte))) << 16;
}

inline uint32_t select_bits(uint32_t mask, uint32_t chosen, uint32_t others) {
  return (chosen & mask) | (others & ~mask);
}

}  // namespace gemmery::nvidia

#include "common/nvidia/fragments.hpp"

using namespace gemmery;
using namespace gemmery::packed;

// The places are those of the PTX manual's figure for the A fragment of wgmma's m64nNk16.
template <class F, class Element>
void unpack(const uint8_t* tile, float (*weights)[kRecordDepth]) {
  for (int thread = 0; thread < 128; ++thread) {
    nvidia::Fragments<F, Element> fragments;
    for (int first = 0; first < kRecordDepth; first += 16) {
      uint32_t registers[4];
      fragments.read(tile + kFactorBytes, fragments.places_of(thread), first, registers);
      for (int a = 0; a < 8; ++a) {
        const int row = thread / 32 * 16 + thread % 32 / 4 + a / 2 % 2 * 8;
        const int k = first + a / 4 * 8 + thread % 4 * 2 + a % 2;
        const float factor = reinterpret_cast<const float*>(tile)[thread / 4 * 2 + a / 2 % 2];
        weights[row][k] =
            widen(Element{}, registers[a / 2] >> a % 2 * 16) * fragments.unit(a / 2 % 2) * factor;
      }
    }
  }
}

#define EXPORT(name, ...)                                                                       \
  extern "C" void name(const uint8_t* tile, float (*weights)[kRecordDepth], bool is_bf16) {     \
    (is_bf16 ? unpack<Format<__VA_ARGS__>, Bf16> : unpack<Format<__VA_ARGS__>, Fp16>)(tile,     \
                                                                                      weights); \
  }

EXPORT(int4_g128, kUnsigned4, kFp16AndZero, 128)
EXPORT(int4_g64, kUnsigned4, kFp16AndZero, 64)
EXPORT(int4_g32, kUnsigned4, kFp16AndZero, 32)
EXPORT(int8, kSigned8)
EXPORT(fp8, kE4m3)
EXPORT(fp8_g128, kE4m3, kFp32Scale, 128)
EXPORT(fp8_g32, kE4m3, kFp32Scale, 32)
EXPORT(mxfp4, kE2m1, kE8m0, 32)
EXPORT(nvfp4, kE2m1, kE4m3Scale, 16)
