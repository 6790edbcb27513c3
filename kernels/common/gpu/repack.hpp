// Copies an input that cannot be read 16 bytes at a time into aligned lines in the workspace.
#pragma once

#include "common/gpu/launch.hpp"
#include "common/operands.hpp"

namespace gemmery::gpu {

constexpr int kRepackThreads = 256;

struct alignas(16) Vector {
  uint32_t words[4];
};

// Reads 16 bytes from any address, by two aligned loads and a shift.
GEMMERY_DEVICE Vector load_unaligned(const char* from) {
  const unsigned skew = reinterpret_cast<uintptr_t>(from) % 16;
  const Vector* aligned = reinterpret_cast<const Vector*>(from - skew);
  const Vector low = aligned[0], high = aligned[1];
  uint32_t w[8];
  GEMMERY_UNROLL
  for (int i = 0; i < 8; ++i) w[i] = (i < 4 ? low : high).words[i % 4];
  GEMMERY_UNROLL
  for (int i = 0; i < 6; ++i) w[i] = skew & 8 ? w[i + 2] : w[i];
  GEMMERY_UNROLL
  for (int i = 0; i < 5; ++i) w[i] = skew & 4 ? w[i + 1] : w[i];
  Vector shifted;
  GEMMERY_UNROLL
  for (int i = 0; i < 4; ++i) shifted.words[i] = (uint64_t(w[i + 1]) << 32 | w[i]) >> skew % 4 * 8;
  return shifted;
}

// A thread writes 16 bytes, with zeros beyond a line's end. `to` holds the lines of all the
// matrices of a stack. Owner only gives each kernel its own copy.
template <class Owner, bool kStacked>
__global__ void __launch_bounds__(kRepackThreads)
    repack(Lines<char> from, int64_t step, Lines<char> to) {
  launch_next_grid();
  const uint64_t index = uint64_t(blockIdx.x) * kRepackThreads + threadIdx.x,
                 across = to.pitch / 16;
  const int64_t line = index / across, x = (index - line * across) * 16;
  wait_for_previous_grid();
  if (line >= to.lines || x >= from.length) return;
  const int64_t member = kStacked ? line / from.lines : 0;
  const int64_t offset = (line - member * from.lines) * from.pitch + x;
  const char* const source = from.data + member * step + offset;
  Vector vector = {};
  if (offset >= 16 && offset + 32 <= from.span()) {
    vector = load_unaligned(source);
    GEMMERY_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int64_t present = from.length - x - 4 * i;
      if (present < 4) vector.words[i] &= present > 0 ? (1u << 8 * present) - 1 : 0;
    }
    *reinterpret_cast<Vector*>(to.data + line * to.pitch + x) = vector;
  } else {  // the aligned loads would leave the operand
#pragma unroll 1
    for (int i = 0; i < 16; ++i)
      to.data[line * to.pitch + x + i] = x + i < from.length ? source[i] : 0;
  }
}

template <class Owner, bool kStacked>
class Repacking {
 public:
  // Plans the copy of `count` matrices, `step` elements apart. A step of 0 is one matrix that all
  // share.
  template <class Bits>
  void plan(const Lines<Bits>& matrix, int count, int64_t step, WorkspaceLayout& workspace) {
    from_ = to_ = matrix.bytes();
    step_ = step * sizeof(Bits);
    to_.lines *= step ? count : 1;
    to_.pitch = round_up(to_.length, to_.length < 128 ? 16 : 128);
    offset_ = workspace.add(to_.lines * to_.pitch);
    planned_ = true;
  }

  // Points the matrix and its step at the copy, if one was planned.
  template <class Bits>
  Status run(Lines<Bits>& matrix, int64_t& step, char* workspace, void* stream, bool overlap) {
    if (!planned_) return GEMMERY_OK;
    to_.data = workspace + offset_;
    matrix.data = reinterpret_cast<Bits*>(to_.data);
    matrix.pitch = to_.pitch / sizeof(Bits);
    if (step) step = matrix.lines * matrix.pitch;
    const unsigned blocks = ceil_div(to_.lines * to_.pitch / 16, kRepackThreads);
    return launch(repack<Owner, kStacked>, {blocks, kRepackThreads, stream, overlap}, from_, step_,
                  to_);
  }

 private:
  Lines<char> from_, to_;
  int64_t step_;
  uint64_t offset_;
  bool planned_ = false;
};

}  // namespace gemmery::gpu
