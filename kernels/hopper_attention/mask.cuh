// Which scores of a key block a consumer's thread may see.
//
// As wgmma leaves them, a thread has two rows, eight apart, and shares them with the other three
// lanes of its quad. Of each eight columns it has two neighbours, so accumulator i lies in
// row_of(i) and column_of(i).
#pragma once

#include "hopper_attention/layout.cuh"

namespace gemmery::hopper_attention {

GEMMERY_DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
GEMMERY_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

GEMMERY_DEVICE int first_row() {
  const unsigned index = thread_index();
  return index % 128 / 32 * 16 + index % 32 / 4;
}

GEMMERY_DEVICE int first_column() { return thread_index() % 4 * 2; }  // to add to column_of

GEMMERY_DEVICE float minus_infinity() { return __int_as_float(0xff800000); }

// Every mask is a range of keys for each row. Only blocks at the range's edges pay for it.
template <class C>
class Mask {
  static constexpr bool kHasGap = C::kCache == Cache::kPaged;
  static constexpr int kWordKeys = 128;  // of which a thread has 32 in each row
  static constexpr int kWords = (C::kTileK + kWordKeys - 1) / kWordKeys;

 public:
  // One bit for each of a thread's scores. The hardware turns bits into predicates eight at a time,
  // which is much cheaper than comparing each column.
  struct Bits {
    uint32_t words[2][kWords];
  };

  __device__ Mask(const Parameters& parameters, int consumer)
      : parameters_(parameters), consumer_(consumer) {}

  __device__ __forceinline__ void start(const Work& work) {
    const int token = first_token(work);
    int end = seen(work, larger(token, work.tile.first_token)).end;
    if (kHasGap && work.gap) end = smaller(end, gap_start(work));
    origin_ = uniform(work.origin);
    lowest_clear_ = uniform(seen(work, token + parameters_.schedule.tokens - 1).first);
    highest_clear_ = uniform(end - C::kTileK);
  }

  __device__ void advance(int blocks) { origin_ -= blocks * C::kTileK; }
  // How many of the blocks that follow this one hide nothing.
  __device__ int clear_blocks() const {
    if (origin_ - C::kTileK > highest_clear_) return 0;
    return larger(origin_ - lowest_clear_, 0) / unsigned(C::kTileK);
  }
  __device__ bool hides_any() const { return origin_ < lowest_clear_ || origin_ > highest_clear_; }

  __device__ __forceinline__ Bits visible(const Work& work) const {
    Bits bits;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int step = parameters_.schedule.by_packed_heads.divide(first_row() + 8 * row);
      Keys keys = seen(work, first_token(work) + step);
      if constexpr (kHasGap) {
        keys.first += keys.first >= gap_start(work) ? work.gap : 0;
        keys.end += keys.end > gap_start(work) ? work.gap : 0;
      }
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        bits.words[row][word] = below(keys.end, word) & ~below(keys.first, word);
        if constexpr (kHasGap)
          bits.words[row][word] &=
              below(gap_start(work), word) | ~below(gap_start(work) + work.gap, word);
      }
    }
    return bits;
  }

  __device__ __forceinline__ static void apply(const Bits& bits, float (&scores)[C::kTileK / 2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
#pragma unroll
      for (int bit = 0; bit < C::kTileK / 4; ++bit)
        if (!(bits.words[row][bit / 32] & 1u << bit % 32))
          scores[bit / 2 * 4 + 2 * row + bit % 2] = minus_infinity();
  }

 private:
  __device__ int first_token(const Work& work) const {
    return work.tile.token + consumer_ * parameters_.schedule.tokens;
  }

  // The end may be below the first.
  __device__ __forceinline__ Keys seen(const Work& work, int token) const {
    const int own = work.diagonal + token;
    return {larger(own - parameters_.call.left, work.keys.first),
            smaller(own + parameters_.call.right + 1, work.keys.end)};
  }

  __device__ int gap_start(const Work& work) const {
    return work.keys.end + work.gap - parameters_.schedule.box_keys;
  }

  // The bits of this thread's columns that come before `key`.
  __device__ __forceinline__ uint32_t below(int key, int word) const {
    const int along =
        smaller(larger(key - origin_ - word * kWordKeys, 0), +kWordKeys) - first_column();
    return (uint64_t(1) << (2 * (along >> 3) + smaller(along & 7, 2))) - 1;
  }

  const Parameters& parameters_;
  int consumer_;
  int origin_;                        // the block's first key
  int lowest_clear_, highest_clear_;  // the origins between which every row sees every key
};

}  // namespace gemmery::hopper_attention
