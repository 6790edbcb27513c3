// Moves one operand from global memory to the matrix instruction. A pipeline calls `fetch` into
// registers, `commit` into a buffer of shared memory, and `read` for a fragment.
//
// No load is under a branch. A load that would leave the matrix takes a valid address instead. A
// row or column beyond the matrix reaches only accumulators that are never stored.
//
// Only a step that is fetched and committed with kPartial may end beyond K, and there it is zeroed.
// If K is less than one step, step 0 may also be fetched without kPartial, but not used.
#pragma once

#include "common/gpu/repack.hpp"
#include "common/gpu/tile_gemm/block.hpp"

namespace gemmery::tile {

using gpu::Vector;

// One of `count` even parts of a thread's loads for a step.
struct Share {
  int index = 0, count = 1;

  GEMMERY_DEVICE bool has(int round, int rounds) const { return round * count / rounds == index; }
};

template <class B, bool kIsB>
class SharedOperand {
 protected:
  using Element = typename B::Element;
  using Mma = typename B::Mma;
  using Op = Either<kIsB, typename B::OpB, typename B::OpA>;
  static constexpr bool kKMajor = kIsB ? !B::kRowMajorB : B::kRowMajorA;
  static constexpr bool kHasOp = kIsB ? B::kHasOpB : B::kHasOpA;
  static constexpr bool kRagged = kIsB ? B::kPadN : B::kRaggedM;
  static constexpr int kInputs = kIsB ? B::kBs : B::kAs, kExtent = kIsB ? B::kTileN : B::kTileM;
  static constexpr int kPerVector = 16 / B::kElementBytes;
  static constexpr int kChunks = (kKMajor ? B::kTileK : kExtent) / kPerVector;

  // In each round a thread takes a unit: one chunk of a line, or of the four that it transposes.
  static constexpr bool kInterleaved = !kKMajor && !Mma::kTransposes;
  static constexpr int kUnitLines = kInterleaved ? 4 : 1;
  static constexpr int kUnits = (kKMajor ? kExtent : B::kTileK) / kUnitLines * kChunks;
  static constexpr int kRounds = ceil_div(kUnits, B::kThreads);

 public:
  static constexpr int kBytes = kExtent * B::kTileK * B::kElementBytes;

  struct Staged {
    Vector vectors[kRounds][kUnitLines][kInputs];
  };

  // `origin` is the tile's first row of A or column of B.
  GEMMERY_DEVICE SharedOperand(const Problem<B>& p, int origin) : k_(p.k) {
    const unsigned last = (kIsB ? p.n : p.m) - origin - 1;
    GEMMERY_UNROLL
    for (int input = 0; input < kInputs; ++input) {
      const MatrixOf<Element>& matrix = kIsB ? p.b[input] : p.a[input];
      const uint32_t leading = leading_dimensions_[input] = matrix.pitch / kPerVector;
      origins_[input] =
          reinterpret_cast<const Vector*>(matrix.data + origin * (kKMajor ? matrix.pitch : 1));
      GEMMERY_UNROLL
      for (int i = 0; i < kRounds * kUnitLines; ++i) {
        const int round = i / kUnitLines, within = i % kUnitLines;
        unsigned line = first_line(round) + within, chunk = unit(round) % kChunks;
        if (kRagged && kKMajor) line = smaller(line, last);
        if (kRagged && !kKMajor) chunk = smaller(chunk, last / kPerVector);
        offsets_[round][within][input] =
            inside<B::kRaggedK>(round, within, 0) ? line * leading + chunk : 0;
      }
    }
  }

  template <bool kPartial>
  GEMMERY_DEVICE void fetch(Staged& staged, int step, Share share) const {
    GEMMERY_UNROLL
    for (int i = 0; i < kInputs * kRounds * kUnitLines; ++i) {
      const int input = i % kInputs, line = i / kInputs % kUnitLines,
                round = i / kInputs / kUnitLines;
      if (!share.has(round, kRounds)) continue;
      staged.vectors[round][line][input] =
          *source(input, round, line, step, inside<kPartial>(round, line, step));
    }
  }

  template <bool kPartial>
  GEMMERY_DEVICE void commit(const Staged& staged, int step, char* buffer, float op_scale,
                             Share share) const {
    GEMMERY_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (!share.has(round, kRounds)) continue;
      Vector lines[kUnitLines];
      GEMMERY_UNROLL
      for (int line = 0; line < kUnitLines; ++line) {
        lines[line] = combine(staged.vectors[round][line], op_scale);
        const bool present = inside<kPartial>(round, line, step);
        GEMMERY_UNROLL
        for (uint32_t& word : lines[line].words) word = present ? word : 0;
      }
      if (!has_unit(round)) continue;
      if constexpr (kInterleaved)
        write_transposed(lines, buffer, unit(round));
      else
        *reinterpret_cast<Vector*>(buffer + destination(round)) = exchange(lines[0], round);
    }
  }

#ifndef __HIP__
  // Loads straight into shared memory, with cp.async.
  template <bool kPartial>
  GEMMERY_DEVICE void copy(char* buffer, int step, Share share) const {
    GEMMERY_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (!share.has(round, kRounds) || !has_unit(round)) continue;
      const bool present = inside<kPartial>(round, 0, step);
      char* const to = buffer + destination(round);
      const void* const from = source(0, round, 0, step, present);
      ptx::copy_async_padded<ptx::kPastL1>(shared_address(to), from, present ? 16 : 0);
    }
  }
#endif

  GEMMERY_DEVICE typename Mma::Fragment read(const char* buffer, int repeat, int slice) const {
    unsigned first = kIsB ? B::warp_column() : B::warp_row();
    // `repeat` is kept apart from the warp's offset, so that it becomes an immediate operand.
    if constexpr (kKMajor)
      buffer += repeat * Mma::kSide * kChunks * 16;
    else
      first += repeat * Mma::kSide;
    return Mma::template read<kIsB, kKMajor, kExtent, kChunks * 16>(buffer, first, slice,
                                                                    B::lane());
  }

 protected:
  GEMMERY_DEVICE static bool has_unit(int round) {
    return (round + 1) * B::kThreads <= kUnits || B::thread() + round * B::kThreads < kUnits;
  }
  GEMMERY_DEVICE static unsigned unit(int round) {
    return has_unit(round) ? B::thread() + round * B::kThreads : 0;
  }
  GEMMERY_DEVICE static unsigned first_line(int round) {
    return unit(round) / kChunks * kUnitLines;
  }

  template <bool kPartial>
  GEMMERY_DEVICE bool inside(int round, int line, int step) const {
    const int depth = kKMajor ? unit(round) % kChunks * kPerVector : first_line(round) + line;
    return !kPartial || depth < k_ - step * B::kTileK;
  }

  GEMMERY_DEVICE const Vector* source(int input, int round, int line, int step,
                                      bool present) const {
    const uint32_t offset = present ? offsets_[round][line][input] : 0;
    // Within a line the sum fits in 32 bits, which keeps each offset in one register.
    if constexpr (kKMajor) return origins_[input] + (offset + step * unsigned(kChunks));
    return origins_[input] + uint64_t(step * B::kTileK) * leading_dimensions_[input] + offset;
  }

  // Where the swizzle repeats from round to round, that saves a register for each.
  GEMMERY_DEVICE static unsigned destination(int round) {
    constexpr bool kRepeats = B::kThreads % (kChunksPerCycle * kChunks) == 0;
    const unsigned index = B::thread() + (kRepeats ? 0 : round * B::kThreads);
    return Swizzled<kChunks * 16>::offset(index / kChunks, index % kChunks) +
           (kRepeats ? round * B::kThreads * 16 : 0);
  }

  GEMMERY_DEVICE static Vector exchange(const Vector& v, int round) {
    const bool swap =
        Mma::kExchangesHalves && Halved<kChunks * 16, Mma::kSide>::exchanged(first_line(round));
    Vector result;
    GEMMERY_UNROLL
    for (int i = 0; i < 4; ++i) {
      // Choosing between the elements themselves is a run-time index, which goes through scratch.
      const uint32_t own = v.words[i], other = v.words[i ^ 2];
      result.words[i] = swap ? other : own;
    }
    return result;
  }

  GEMMERY_DEVICE static void write_transposed(const Vector (&lines)[4], char* buffer,
                                              unsigned unit) {
    using Layout = typename Mma::template Transposed<kExtent>;
    GEMMERY_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      Vector two_rows;
      GEMMERY_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t low = lines[i % 2 * 2].words[pair], high = lines[i % 2 * 2 + 1].words[pair];
        two_rows.words[i] = Mma::join_halves(low, high, i >= 2);
      }
      *reinterpret_cast<Vector*>(buffer + Layout::offset(0, 8 * unit + 2 * pair)) = two_rows;
    }
  }

  // The op's result is rounded to the input type, which is what the instruction takes.
  GEMMERY_DEVICE static Vector combine(const Vector (&inputs)[kInputs], float op_scale) {
    if constexpr (kHasOp) {
      float results[kPerVector];
      GEMMERY_UNROLL
      for (int i = 0; i < kPerVector; ++i) {
        float values[kInputs];
        GEMMERY_UNROLL
        for (int j = 0; j < kInputs; ++j)
          values[j] = bit_cast<Run<Element, kPerVector>>(inputs[j])[i];
        results[i] = apply<Op, kInputs>(op_scale, values);
      }
      return bit_cast<Vector>(Run<Element, kPerVector>::rounded(results));
    }
    return inputs[0];
  }

  const Vector* origins_[kInputs];
  uint32_t leading_dimensions_[kInputs], offsets_[kRounds][kUnitLines][kInputs];  // in vectors
  int k_;
};

// A B that was reordered beforehand goes straight to the registers. For a warp tile of n by k, its
// memory is [N / n][K / k][64 / n][n][k n / 64]. A step is always one share.
template <class B>
class PreshuffledOperand {
  using Mma = typename B::Mma;
  using Fragment = typename Mma::Fragment;
  static constexpr unsigned kN = B::kShuffledN, kK = B::kShuffledK, kLaneK = kK * kN / 64;

 public:
  static constexpr int kBytes = 0;

  struct Staged {
    Fragment fragments[B::kAcross][B::kSlices];
  };

  GEMMERY_DEVICE PreshuffledOperand(const Problem<B>& p, int origin)
      : data_(p.b[0].data), k_(p.k), n_(p.n), first_(origin + B::warp_column()) {}

  template <bool kPartial>
  GEMMERY_DEVICE void fetch(Staged& staged, int step, Share) const {
    const unsigned start = step * B::kTileK, depth_left = kPartial ? k_ - start : k_;
    GEMMERY_UNROLL
    for (int i = 0; i < B::kAcross * B::kSlices; ++i) {
      const int repeat = i / B::kSlices, slice = i % B::kSlices;
      unsigned first = first_ + repeat * Mma::kSide;
      if (B::kPadN) first = smaller(first, n_ - Mma::kSide);
      staged.fragments[repeat][slice] = Mma::gather(B::lane(), [&](auto& piece, unsigned column,
                                                                   unsigned depth) {
        const unsigned n = first % kN + column, k = slice * Mma::kDepth + depth;
        const bool present = !B::kRaggedK || k < depth_left;
        const unsigned within = (k / kLaneK * kN + n) * kLaneK + k % kLaneK;
        load(piece, data_ + uint64_t(first / kN * kN) * k_ + start * kN + (present ? within : 0));
        if (kPartial && !present) piece = {};
      });
    }
  }

  template <bool kPartial>
  GEMMERY_DEVICE void commit(const Staged& staged, int, char*, float, Share) {
    current_ = staged;
  }

  GEMMERY_DEVICE Fragment read(const char*, int repeat, int slice) const {
    return current_.fragments[repeat][slice];
  }

 private:
  template <class T>
  GEMMERY_DEVICE static void load(T& to, const void* from) {
    to = *static_cast<const T*>(from);
  }

  const typename B::Element::Bits* data_;
  unsigned k_, n_, first_;
  Staged current_;
};

}  // namespace gemmery::tile
