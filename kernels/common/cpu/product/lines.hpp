// How a product on the cpu reads A and B, and the instructions that multiply them.
//
// A product takes a Config and a Source. The Config has Element, kBs (the B matrices that share
// A), kRowMajorA, kRowMajorB, kBlockM, kBlockN, kBlockK, kMicroM and kMicroVectors. The Source has:
//
//   int64_t m, n, k;
//   StoredLines a, b[kBs];
//   // Takes each B's sums for kLanes columns of a row. Those past n are padding.
//   void store(int64_t row, int64_t column, const Floats (&sums)[kBs]) const;
//   const void* output_at(int64_t row, int64_t column) const;  // optional, for prefetches
//
// An operand whose lines run along K may be of any type with StoredLines' `pitch` and `read`. It
// can then gather its lines, or compute them.
#pragma once

#include <type_traits>

#include "common/cpu/vector.hpp"

namespace gemmery::cpu_product {

using namespace gemmery::cpu;

struct StoredLines {
  const uint16_t* data;
  int64_t pitch;  // Of other types, only prefetches use it, so it may be 0.

  // Gives `count` elements of a line, at most kBlockK. Another type may write them to `scratch`.
  const uint16_t* read(int64_t line, int64_t first, int count, uint16_t* scratch) const {
    return data + line * pitch + first;
  }
};

// Multiplies in fp32, on any processor.
template <class Element>
struct Fp32Unit {
  using Operand = Floats;
  static constexpr int kDepth = 1;  // elements of K in a lane

  static Floats load(const uint16_t* from, int64_t count) {
    return load_floats<Element>(from, count);
  }
  static Floats broadcast(const void* lane) { return *static_cast<const float*>(lane) - Floats{}; }
  static Floats accumulate(Floats sum, Floats a, Floats b) { return sum + a * b; }
};

#ifdef __AVX512BF16__
// Multiplies a pair of bf16 in each lane, and adds in fp32. It takes subnormal numbers for zero.
struct PairUnit {
  using Operand = Words;
  static constexpr int kDepth = 2;

  static Words load(const uint16_t* from, int64_t count) { return cpu::load<Words>(from, count); }
  static Words broadcast(const void* lane) { return *static_cast<const uint32_t*>(lane) + Words{}; }
  static Floats accumulate(Floats sum, Words a, Words b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

template <class Element>
using UnitFor = std::conditional_t<std::is_same_v<Element, Bf16>, PairUnit, Fp32Unit<Element>>;
#else
template <class Element>
using UnitFor = Fp32Unit<Element>;
#endif

// Calls visit(row, column) in a nest that is unrolled, so that what it indexes stays in registers.
template <int kRows, int kColumns, class Visit>
__attribute__((always_inline)) inline void unrolled(Visit visit) {
#pragma GCC unroll 32
  for (int row = 0; row < kRows; ++row)
#pragma GCC unroll 32
    for (int column = 0; column < kColumns; ++column) visit(row, column);
}

}  // namespace gemmery::cpu_product
