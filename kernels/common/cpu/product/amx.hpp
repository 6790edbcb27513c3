// AMX's instructions, on eight tile registers of 16 rows of 64 bytes. They are written as
// assembly, since GCC's intrinsics do not tell the compiler which memory they touch.
#pragma once

#include <stdint.h>

namespace gemmery::cpu_product::amx {

inline void configure() {
  alignas(64) static constexpr struct {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kConfiguration;
  asm volatile("ldtilecfg %0" ::"m"(kConfiguration));
}

// Marks the tiles as unused, so that a context switch does not save them.
inline void release() { asm volatile("tilerelease"); }

template <int kTile>
inline void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
inline void load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

// Loads data that is used once, so that it displaces little of L1.
template <int kTile>
inline void stream(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
inline void store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

// Adds A times B to the sums. A row of A has 32 of K, and a row of B one pair of K for 16 columns.
template <int kSums, int kA, int kB>
inline void multiply() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
}

}  // namespace gemmery::cpu_product::amx
