// AMX's instructions in plain C++, as Intel's manual defines them, in place of product/amx.hpp.
#pragma once

#include <stdint.h>
#include <string.h>

namespace gemmery::cpu_product::amx {

inline thread_local uint32_t registers[8][16][16];
inline thread_local bool configured;

inline auto& tile(int index) {
  if (!configured) __builtin_trap();
  return registers[index];
}

inline void configure() { configured = true, memset(registers, 0, sizeof registers); }

inline void release() { configured = false; }

template <int kTile>
void zero() {
  memset(tile(kTile), 0, sizeof registers[0]);
}

template <int kTile>
void load(const void* from, int64_t stride) {
  for (int row = 0; row < 16; ++row)
    memcpy(tile(kTile)[row], static_cast<const char*>(from) + row * stride, 64);
}

template <int kTile>
void stream(const void* from, int64_t stride) {
  load<kTile>(from, stride);
}

template <int kTile>
void store(void* to, int64_t stride) {
  for (int row = 0; row < 16; ++row)
    memcpy(static_cast<char*>(to) + row * stride, tile(kTile)[row], 64);
}

inline float flushed(uint32_t bits) {
  return __builtin_bit_cast(float, bits & 0x7f800000 ? bits : 0);
}

template <int kSums, int kA, int kB>
void multiply() {
  auto &sums = tile(kSums), &a = tile(kA), &b = tile(kB);
  for (int m = 0; m < 16; ++m)
    for (int n = 0; n < 16; ++n) {
      float even = 0, odd = 0;
      for (int k = 0; k < 16; ++k) {
        even += flushed(a[m][k] << 16) * flushed(b[k][n] << 16);
        odd += flushed(a[m][k] & 0xffff0000) * flushed(b[k][n] & 0xffff0000);
      }
      sums[m][n] = __builtin_bit_cast(uint32_t, flushed(sums[m][n]) + (even + odd));
    }
}

}  // namespace gemmery::cpu_product::amx
