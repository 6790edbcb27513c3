// One warp's work: its weights, its products and its outputs.
#pragma once

#include "common/nvidia/ptx.cuh"
#include "hopper_narrow_conv/patches.cuh"

namespace gemmery::hopper_narrow_conv {

template <class Config>
class Warp {
  using Element = typename Config::Element;
  static constexpr int kRows = Config::kRows, kValues = 4 * kRows;

 public:
  using Accumulators = float[kValues];

  __device__ Warp(const Patches& p, char* shared, int first_octet, int index)
      : p_(p),
        fragments_(reinterpret_cast<uint32_t*>(shared + p.fragments_offset()) +
                   index * p.warp_words()),
        chunks_(reinterpret_cast<uint32_t*>(shared + p.chunks_offset())),
        index_(index),
        octet_(first_octet + index) {
    const int last = (p.conv.channels() - 1) / 8;
    first_input_ = first_input(p.conv, smaller(octet_, last));
    origin_ = (first_input_ - first_input(p.conv, first_octet)) * kOctetBytes +
              lane() % kTileWidth * p.across.stride * p.pitch;
  }

  // Lays the weights out as mma.sync reads them, and notes where each chunk lies in a patch. A
  // block must synchronise before it multiplies.
  __device__ __forceinline__ void set_up() {
    const Conv& conv = p_.conv;
    for (int i = 0; i < 2; ++i) {
      const bool has_bias = conv.bias && channel(i) < conv.channels();
      bias_[i] = has_bias ? widen(Element{}, conv.bias[channel(i)]) : 0;
    }
    p_.in_octets ? copy_weights() : gather_weights();
    for (int index = threadIdx.x; index < 2 * p_.pairs(); index += blockDim.x) {
      const Chunk chunk = chunk_at(p_, smaller(index, p_.chunks - 1));
      chunks_[index] = chunk.row * conv.down.dilation * p_.row_bytes +
                       chunk.tap * p_.across.dilation * p_.pitch + chunk.octet * kOctetBytes;
    }
  }

  __device__ __forceinline__ void multiply(Accumulators& sums, uint32_t patch) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] = bias_[i % 2];
    const bool skips = p_.conv.down.stride == 2;
    if (p_.slid_taps == 3)
      skips ? slide<3, 2>(sums, patch) : slide<3, 1>(sums, patch);
    else if (p_.slid_taps == 5)
      skips ? slide<5, 2>(sums, patch) : slide<5, 1>(sums, patch);
    else if (p_.slid_taps == 7)
      skips ? slide<7, 2>(sums, patch) : slide<7, 1>(sums, patch);
    else
      slide<1, 1>(sums, patch);
  }

  // Leaves the outputs in `staging` for TMA, or else stores them.
  __device__ __forceinline__ void finish(Accumulators& sums, Tile tile, uint32_t staging) const {
    const Conv& conv = p_.conv;
    float total = 0;
#pragma unroll
    for (float sum : sums) total += sum;
    // A zero weight turns another group's infinity or NaN into a NaN, so those are summed again.
    if (total != total)
      revise(sums, tile, [&](float& sum, int row, int column, int channel) {
        if (sum != sum) sum = conv.sum<Element>(tile.image, row, column, channel);
      });
    if (conv.activation) ops::Activation::apply<kValues>(conv.activation, sums);
    if (conv.residual.data)
      for_each_output(sums, tile, [&](float& sum, int row, int column, int channel) {
        sum += widen(Element{}, conv.residual.at(tile.image, row, column)[channel]);
      });
    __syncwarp();
    if (p_.out_by_tma) return stage(sums, staging);
    for_each_output(sums, tile, [&](float& sum, int row, int column, int channel) {
      conv.out.at(tile.image, row, column)[channel] = narrow(Element{}, sum);
    });
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ int channel(int value) const { return 8 * octet_ + lane() % 4 * 2 + value % 2; }

  // A fragment is two 8x8 matrices, one for each chunk. This gives a matrix's chunk and its row of
  // taps, and says whether the chunk exists.
  __device__ __forceinline__ bool find_chunk(int matrix, Chunk& chunk) const {
    const int pair = p_.by_slid_taps.divide(matrix / 2), index = 2 * pair + matrix % 2;
    chunk = chunk_at(p_, index);
    chunk.row += matrix / 2 - pair * p_.slid_taps;
    return index < p_.chunks;
  }

  // Where groups are whole octets, each row of a matrix is 16 bytes of one filter.
  __device__ __forceinline__ void copy_weights() const {
    const Conv& conv = p_.conv;
    const int filter = 8 * octet_ + lane() % 8;
    for (int line = lane(); line < p_.warp_words() / 4; line += 32) {
      Chunk chunk;
      uint4* const to = reinterpret_cast<uint4*>(fragments_) + line;
      if (find_chunk(line / 8, chunk) && filter < conv.channels())
        ptx::copy_async<16>(__cvta_generic_to_shared(to),
                            conv.weight.at(filter, chunk.row, chunk.tap) + 8 * chunk.octet);
      else
        *to = {};
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  // No load is under a branch, so that those of a round are all in flight at once.
  __device__ __forceinline__ void gather_weights() const {
    constexpr int kAtOnce = 8;
    const Conv& conv = p_.conv;
#pragma unroll 1
    for (int first = lane(); first < p_.warp_words(); first += 32 * kAtOnce) {
      uint32_t values[kAtOnce][2];
      bool exist[kAtOnce][2];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int word = first + 32 * i, matrix = p_.by_slots.divide(word);
        const int slot = word - matrix * p_.slots(), output = p_.diagonal ? slot : slot / 4;
        const int input = p_.diagonal ? slot & 6 : slot % 4 * 2, filter = 8 * octet_ + output;
        Chunk chunk;
        const bool has_chunk = find_chunk(matrix, chunk);
        const int tap = p_.paired ? 2 * chunk.tap + input / 4 : chunk.tap;
        const int in_group = p_.paired ? input % 4
                                       : 8 * (first_input_ + chunk.octet) + input -
                                             p_.by_outputs.divide(filter) * conv.inputs;
        const bool has_tap =
            has_chunk & (output < 8) & (filter < conv.channels()) & (tap < conv.across.taps);
        const uint16_t* const from = conv.weight.at(filter, chunk.row, tap) + in_group;
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          exist[i][j] = has_tap & (unsigned(in_group + j) < unsigned(conv.inputs));
          values[i][j] = *(exist[i][j] ? from + j : conv.weight.data);
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (first + 32 * i < p_.warp_words())
          fragments_[first + 32 * i] =
              (exist[i][0] ? values[i][0] : 0) | (exist[i][1] ? values[i][1] << 16 : 0);
    }
  }

  // Takes a pair of chunks at a time down the patch. Each row that is read serves every row of taps
  // that meets it, which makes the kernel several times less bound by shared memory.
  template <int kTaps, int kStride>
  __device__ __forceinline__ void slide(Accumulators& sums, uint32_t patch) const {
    const uint32_t step = p_.row_bytes * (kTaps == 1 ? p_.conv.down.stride : 1);
    const uint32_t mask = swizzle_mask(p_.pitch);
    const int slot = !p_.diagonal ? lane() : lane() / 8 == lane() % 4 ? lane() / 4 : 8;
#pragma unroll 1
    for (int pair = 0; pair < p_.pairs(); ++pair) {
      uint32_t b[kTaps][2];
#pragma unroll
      for (int i = 0; i < 2 * kTaps; ++i)
        b[i / 2][i % 2] = fragments_[(2 * kTaps * pair + i) * p_.slots() + slot];
      const uint32_t top = patch + origin_ + chunks_[2 * pair + lane() / 16];
#pragma unroll
      for (int y = 0; y < (kRows - 1) * kStride + kTaps; ++y) {
        uint32_t a[4];
        ptx::load_matrices<false>(swizzled(top + y * step, mask), a);
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap)
          if (y >= tap && (y - tap) % kStride == 0 && (y - tap) / kStride < kRows)
            ptx::mma<Element>(sums + (y - tap) / kStride * 4, a, b[tap]);
      }
    }
  }

  template <class Visit>
  __device__ __forceinline__ void visit_output(float& sum, int value, Tile tile,
                                               Visit visit) const {
    const int row = tile.row + value / 4, column = tile.column + (value & 2) * 4 + lane() / 4;
    const Conv& conv = p_.conv;
    if (row < conv.down.outputs && column < conv.across.outputs && channel(value) < conv.channels())
      visit(sum, row, column, channel(value));
  }

  // Calls visit(accumulator, row, column, channel) for those that the output has.
  template <class Visit>
  __device__ __forceinline__ void for_each_output(Accumulators& sums, Tile tile,
                                                  Visit visit) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) visit_output(sums[i], i, tile, visit);
  }

  // Does the same in a loop. Registers take only constant indices, so the accumulators go round.
  template <class Visit>
  __device__ __forceinline__ void revise(Accumulators& sums, Tile tile, Visit visit) const {
#pragma unroll 1
    for (int value = 0; value < kValues; ++value) {
      float sum = sums[0];
      visit_output(sum, value, tile, visit);
#pragma unroll
      for (int i = 1; i < kValues; ++i) sums[i - 1] = sums[i];
      sums[kValues - 1] = sum;
    }
  }

  __device__ __forceinline__ void stage(const Accumulators& sums, uint32_t staging) const {
    const int pitch = p_.warps * kOctetBytes;
    const uint32_t top =
        swizzled(staging + lane() * pitch + index_ * kOctetBytes, swizzle_mask(pitch));
#pragma unroll
    for (int pair = 0; pair < kRows; pair += 2) {
      const int row = smaller(pair, kRows - 2);  // An odd last row is stored with the one before.
      const auto packed = [&](int i) {
        return pack(Element{}, sums[4 * row + 2 * i], sums[4 * row + 2 * i + 1]);
      };
      ptx::store_matrices<false>(top + row * kTileWidth * pitch, packed(0), packed(1), packed(2),
                                 packed(3));
    }
    ptx::fence_shared_for_tma();
  }

  const Patches& p_;
  uint32_t* fragments_;
  uint32_t* chunks_;
  int index_, octet_, first_input_;
  uint32_t origin_;  // of this lane's pixel and the warp's first input, in a patch
  float bias_[2];
};

}  // namespace gemmery::hopper_narrow_conv
