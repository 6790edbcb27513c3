// Prints each access of the tile family that meets in a bank of shared memory.
//
// The argument is the GPU's number of banks, 32 or 64, and -D__gfx950__ picks the layouts for 64.
// The lanes of each cycle are those that AMD measured for its AMDGPU Kernel Optimization Guide.
// That gfx950's writes still see 32 banks is from the LDS model of AMD's rocRoller.
#include <stdio.h>
#include <stdlib.h>

#include <functional>
#include <map>
#include <set>
#include <utility>

#include "common/gpu/tile_gemm/shared_layout.hpp"

using namespace gemmery::tile;
using Address = std::function<unsigned(unsigned lane)>;

enum Access { kWrite, kRead, kAmdWideRead };
unsigned read_banks;

// A 16-byte read on AMD takes each 32 lanes by fours, in this order of cycles.
unsigned cycle_of_wide_read(unsigned lane) {
  constexpr unsigned kWith32Banks[] = {0, 1, 2, 3, 1, 0, 3, 2};
  constexpr unsigned kWith64Banks[] = {0, 1, 1, 0, 1, 0, 0, 1};
  return lane / 32 * 4 + (read_banks == 64 ? kWith64Banks : kWith32Banks)[lane % 32 / 4];
}

void check(const char* what, int size, unsigned lanes, unsigned bytes, Access access,
           Address address) {
  const unsigned cycle_bytes = 4 * (access == kWrite ? 32 : read_banks);
  std::map<unsigned, std::set<unsigned>> taken;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    const unsigned cycle =
        access == kAmdWideRead ? cycle_of_wide_read(lane) : lane * bytes / cycle_bytes;
    if (taken[cycle].insert(address(lane) % cycle_bytes).second) continue;
    printf("%s, size %d, at lane %u\n", what, size, lane);
    return;
  }
}

// These are the addresses of MatrixLayer::read in mfma.hpp, for lanes of 8, 16 and 32 bytes.
template <int kBytes, int kSide>
void check_mfma_reads() {
  constexpr unsigned kGroups = 64 / kSide, kChunks = kBytes / 16;
  for (unsigned half = 0; half + kGroups <= 2 * kChunks; half += kGroups)
    check("8-byte read", kBytes, 64, 8, kRead,
          [=](unsigned i) { return Halved<kBytes, kSide>::offset(i % kSide, half + i / kSide); });
  for (unsigned each = 1; each <= read_banks / 32; ++each) {  // only gfx950 has lanes of 32 bytes
    if (kChunks % (kGroups * each)) continue;
    for (unsigned first = 0; first < kChunks; first += kGroups * each)
      for (unsigned chunk = first; chunk < first + each; ++chunk)
        check("16-byte read", kBytes, 64, 16, kAmdWideRead, [=](unsigned i) {
          return Swizzled<kBytes>::offset(i % kSide, chunk + i / kSide * each);
        });
  }
}

template <int kBytes>
void check_lines() {
  using L = Swizzled<kBytes>;
  check("write", kBytes, 32 * L::kChunks, 16, kWrite,
        [](unsigned i) { return L::offset(i / L::kChunks, i % L::kChunks); });
  for (unsigned chunk = 0; chunk < L::kChunks && read_banks == 32; ++chunk)
    check("ldmatrix", kBytes, 16, 16, kRead, [=](unsigned i) { return L::offset(i, chunk); });
  check_mfma_reads<kBytes, 16>(), check_mfma_reads<kBytes, 32>();
}

template <int kExtent, int kSide, int kLaneUnits>
void check_interleaved() {
  using L = Interleaved<kExtent, kSide, kLaneUnits>;
  for (unsigned pair = 0; pair < 4; ++pair)
    check("transposing write", kExtent, 256, 16, kWrite,
          [=](unsigned i) { return L::offset(0, 8 * i + 2 * pair); });
  for (unsigned slice = 0; slice < 2 && kExtent % kSide == 0; ++slice)
    for (unsigned first = 0; first < kExtent; first += kSide)
      for (unsigned unit = 0; unit < kLaneUnits; ++unit)
        check("transposed read", kExtent, 64, 8, kRead, [=](unsigned i) {
          return L::offset((64 * slice + i) / kSide * kLaneUnits + unit, first + i % kSide);
        });
}

template <int kColumns>
void check_shuffle() {
  using Amd = Shuffled<kColumns, 4>;
  using Nvidia = Shuffled<kColumns, 2>;
  for (unsigned column = 0; column < kColumns; column += 8) {
    check("AMD's shuffle write", kColumns, 32, 16, kWrite,
          [=](unsigned i) { return Amd::offset(i, column); });
    check("NVIDIA's shuffle write", kColumns, 64, 8, kWrite,
          [=](unsigned i) { return Nvidia::offset(i / 4, column + i % 4 * 2); });
  }
  check("AMD's shuffle read", kColumns, 8 * kColumns, 16, kAmdWideRead,
        [](unsigned i) { return Amd::offset(4 * i / kColumns, 4 * i % kColumns); });
  if (read_banks == 32)
    check("NVIDIA's shuffle read", kColumns, 4 * kColumns, 16, kRead,
          [](unsigned i) { return Nvidia::offset(4 * i / kColumns, 4 * i % kColumns); });
}

template <int kSize>
void check_size() {
  check_lines<kSize>();
  check_interleaved<kSize, 16, 1>(), check_interleaved<kSize, 16, 2>();
  check_interleaved<kSize, 32, 1>(), check_interleaved<kSize, 32, 2>();
}

template <size_t... kIndex>
void check_sizes(std::index_sequence<kIndex...>) {
  (check_size<16 * kIndex + 16>(), ...);
}

int main(int, char** arguments) {
  read_banks = atoi(arguments[1]);
  check_sizes(std::make_index_sequence<32>());
  check_shuffle<16>(), check_shuffle<32>(), check_shuffle<64>();
}
