// Prints each access of the tile family that meets in a bank of shared memory.
// A cycle serves 128 bytes: eight lanes of 16 bytes, or sixteen of 8.
#include <stdio.h>

#include <functional>
#include <set>
#include <utility>

#include "tile/shared_layout.hpp"

using namespace gemmery::tile;
using Address = std::function<unsigned(unsigned lane)>;

// AMD's 16-byte reads take lanes 0-3 with 20-23, 4-7 with 16-19, and so on.
unsigned amd_read_order(unsigned i) {
  return i / 32 * 32 + i % 32 / 8 * 4 + i % 4 + (i % 8 < 4 ? 0 : i % 16 < 8 ? 20 : 12);
}

void check(const char* what, int size, unsigned lanes, unsigned bytes, Address address,
           bool amd_read = false) {
  for (unsigned first = 0; first < lanes; first += 128 / bytes) {
    std::set<unsigned> banks;
    for (unsigned i = first; i < first + 128 / bytes; ++i)
      banks.insert(address(amd_read ? amd_read_order(i) : i) % 128 / bytes);
    if (banks.size() != 128 / bytes) printf("%s, size %d, from lane %u\n", what, size, first);
  }
}

template <int kBytes>
void check_lines() {
  using L = Swizzled<kBytes>;
  check("write", kBytes, 16 * L::kChunks, 16,
        [](unsigned i) { return L::offset(i / L::kChunks, i % L::kChunks); });
  for (unsigned chunk = 0; chunk < L::kChunks; ++chunk) {
    check("ldmatrix", kBytes, 16, 16, [=](unsigned i) { return L::offset(i, chunk); });
    check("8-byte read", kBytes, 32, 8,
          [=](unsigned i) { return L::half_offset(i, 2 * chunk + 1); });
    for (unsigned side : {32, 16})
      if (L::kChunks % (64 / side) == 0 && chunk % (64 / side) == 0)
        check(
            "16-byte read", kBytes, 64, 16,
            [=](unsigned i) { return L::offset(i % side, chunk + i / side); }, true);
  }
}

template <int kExtent>
void check_interleaved() {
  using L = Interleaved<kExtent>;
  for (unsigned pair = 0; pair < 4; ++pair)
    check("transposing write", kExtent, 256, 16,
          [=](unsigned i) { return L::offset(0, 8 * i + 2 * pair); });
  for (unsigned group = 0; group < 8; ++group)
    check("transposed read", kExtent, kExtent, 8, [=](unsigned i) { return L::offset(group, i); });
}

template <int kColumns>
void check_shuffle() {
  using Amd = Shuffled<kColumns, 4>;
  using Nvidia = Shuffled<kColumns, 2>;
  for (unsigned column = 0; column < kColumns; column += 8) {
    check("AMD's shuffle write", kColumns, 32, 16,
          [=](unsigned i) { return Amd::offset(i, column); });
    check("NVIDIA's shuffle write", kColumns, 64, 8,
          [=](unsigned i) { return Nvidia::offset(i / 4, column + i % 4 * 2); });
  }
  check(
      "AMD's shuffle read", kColumns, 4 * kColumns, 16,
      [](unsigned i) { return Amd::offset(4 * i / kColumns, 4 * i % kColumns); }, true);
  check("NVIDIA's shuffle read", kColumns, 4 * kColumns, 16,
        [](unsigned i) { return Nvidia::offset(4 * i / kColumns, 4 * i % kColumns); });
}

template <size_t... kIndex>
void check_all(std::index_sequence<kIndex...>) {
  (check_lines<16 * (kIndex + 1)>(), ...);
  (check_interleaved<16 * (kIndex + 1)>(), ...);
}

int main() {
  check_all(std::make_index_sequence<32>());
  check_shuffle<16>(), check_shuffle<32>(), check_shuffle<64>();
}
