// SIMD through the compiler's vector types, so that one source serves AVX-512, AVX2, SSE and NEON.
#pragma once

#include <string.h>

#include <utility>

#include "common/variant.hpp"

namespace gemmery::cpu {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

// Reads `count` elements, if the vector holds that many, and zeroes the rest.
template <class Vector>
inline Vector load(const uint16_t* from, int64_t count) {
  if (__builtin_expect(count >= int64_t(sizeof(Vector) / 2), true)) {
    Vector whole;
    memcpy(&whole, from, sizeof whole);
    return whole;
  }
  Vector part = {};
  if (count > 0) memcpy(&part, from, count * 2);
  return part;
}

// The 16-bit values are in the low half of each word.
inline Floats widen(Bf16, Words bits) { return Floats(bits << 16); }

#if defined(__F16C__) && defined(__AVX2__)
// Single instructions are written as assembly, since <immintrin.h> would slow every compile.
inline Floats widen_halves(Halves bits) {
  Floats values;
  asm("vcvtph2ps %1, %0" : "=v"(values) : "v"(bits));
  return values;
}
#endif

inline Floats widen(Fp16, Words bits) {
#if defined(__F16C__) && defined(__AVX512F__)
  return widen_halves(__builtin_convertvector(bits, Halves));
#else
  return widen_fp16<Floats>(bits);
#endif
}

// Narrowing rounds to nearest, ties to even.
inline Words narrow(Bf16, Floats value) {
  const Words bits = Words(value);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40;
}

inline Words narrow(Fp16, Floats value) { return narrow_fp16<Words>(value); }

// Puts each element in the low half of a word.
inline Words load_words(const uint16_t* from, int64_t count) {
#ifdef __AVX2__
  Words words;  // GCC would convert the two halves of the vector one by one.
  asm("vpmovzxwd %1, %0" : "=v"(words) : "v"(load<Halves>(from, count)));
  return words;
#else
  return __builtin_convertvector(load<Halves>(from, count), Words);
#endif
}

template <class Element>
inline Floats load_floats(const typename Element::Bits* from, int64_t count) {
  return widen(Element{}, load_words(from, count));
}

#if defined(__F16C__) && defined(__AVX2__)
template <>
inline Floats load_floats<Fp16>(const uint16_t* from, int64_t count) {
  return widen_halves(load<Halves>(from, count));
}
#endif

template <class Element>
inline void store_floats(typename Element::Bits* to, int64_t count, Floats value) {
  const Halves halves = __builtin_convertvector(narrow(Element{}, value), Halves);
  if (count >= kLanes)
    memcpy(to, &halves, sizeof halves);
  else
    memcpy(to, &halves, count * 2);
}

template <>
inline Floats load_floats<Fp32>(const float* from, int64_t count) {
  Floats values = {};
  if (count >= kLanes)
    memcpy(&values, from, sizeof values);
  else
    memcpy(&values, from, count * sizeof(float));
  return values;
}

template <>
inline void store_floats<Fp32>(float* to, int64_t count, Floats value) {
  if (count >= kLanes)
    memcpy(to, &value, sizeof value);
  else
    memcpy(to, &value, count * sizeof(float));
}

// Applies Op lane by lane. The compiler vectorises the loop where it can.
template <class Op, int kCount>
inline Floats apply_to_lanes(float scale, const Floats* inputs) {
  Floats result;
  for (int lane = 0; lane < kLanes; ++lane) {
    float values[kCount];
    for (int i = 0; i < kCount; ++i) values[i] = inputs[i][lane];
    result[lane] = apply<Op, kCount>(scale, values);
  }
  return result;
}

// This function is never inlined, so that every kernel gets the same code and the same bits.
template <class Activation>
__attribute__((noinline)) Floats activate(int activation, Floats value) {
  float lanes[kLanes];
  memcpy(lanes, &value, sizeof value);
  Activation::template apply<kLanes>(activation, lanes);
  memcpy(&value, lanes, sizeof value);
  return value;
}

template <int kFirst, size_t... kLane>
inline Words interleave(Words a, Words b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Words{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// A perfect shuffle of the rows, once for each bit of an index, is a transposition.
inline void transpose(Words (&rows)[kLanes]) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
#pragma GCC unroll 4
  for (int bit = 1; bit < kLanes; bit *= 2) {
    Words shuffled[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      shuffled[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], lanes);
      shuffled[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = shuffled[i];
  }
}

}  // namespace gemmery::cpu
