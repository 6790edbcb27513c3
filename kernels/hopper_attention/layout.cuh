// The kernel's arguments, and the layout of a block's shared memory.
//
// A block takes one piece of *work* after another: a tile of queries against a run of key blocks.
// Each consumer warpgroup has 64 rows of the tile. The query heads of one KV head may share those
// rows, so that they also share its loads: a row is then a token and a head, the head varying
// first.
#pragma once

#include <cuda.h>
#include <stddef.h>

#include "common/attention.hpp"
#include "common/divisor.hpp"
#include "common/gpu/launch.hpp"
#include "common/nvidia/ptx.cuh"
#include "common/nvidia/ring.cuh"

namespace gemmery::hopper_attention {

constexpr int kRows = 64;  // of one consumer
// A tile is stored as slabs of 64 columns, so that each row is one line of the swizzle.
constexpr int kSlabColumns = 64, kLineBytes = 128;

struct TensorMaps {
  CUtensorMap q, k, v;
};

// A *stream* is a sequence with one pack of heads. Work is numbered by section of streams, then
// from the last tile to the first, then by stream, then by split. So causal tiles go from the
// longest to the shortest, while the keys of a section stay in L2.
struct Schedule {
  int packed_heads, tokens;  // A consumer's rows are these heads of these tokens.
  Divisor by_packed_heads, by_page_size;
  int streams, section_streams, tiles, splits;
  int count;
  uint32_t* taken;  // counts the work that blocks have claimed; if null, they take it by turns
  int box_keys;     // in one TMA load; it divides the key block and the page
  bool keys_are_read_once;
};

// With several splits, each leaves a row's output unnormalised, and a second kernel combines them.
struct Partials {
  float* values;       // (row, split, head_dim), where a row is a sequence, a token and a head
  float2* statistics;  // (row, split): the largest score, and the sum of the weights
};

struct Parameters {
  Attention call;
  Schedule schedule;
  Partials partials;
};

struct Work {
  int sequence, head, token, split;  // the head and the token are the tile's first
  int first_block, blocks;           // a negative count says that no work is left
  int length;
  int whole_keys;          // the keys that fill whole TMA boxes: see Producer::load_keys
  uint16_t has_bad_index;  // The length or a page is out of range, so the rows are to be NaN.
};

template <class C>
struct SharedMemory {
  static constexpr int kSlabs = C::kHeadDim / kSlabColumns;
  static constexpr int kQuerySlabBytes = kRows * kLineBytes;
  static constexpr int kKeySlabBytes = C::kTileK * kLineBytes;
  static constexpr int kStageBytes = kSlabs * kKeySlabBytes;
  static constexpr int kStagesOffset = C::kConsumers * kSlabs * kQuerySlabBytes;
  static constexpr int kBarriersOffset = kStagesOffset + 2 * C::kStages * kStageBytes;
  static constexpr int kWorkOffset = kBarriersOffset + 8 * (4 * C::kStages + 2);
  static_assert(kWorkOffset + sizeof(Work) == C::kSharedBytes,
                "family.py and this layout disagree about shared memory");

  // The keys and the values each have a ring, since a key block is free earlier than its values.
  enum Ring { kKeys, kValues };

  char* bytes;

  __device__ uint32_t base() const { return __cvta_generic_to_shared(bytes); }
  __device__ uint32_t queries(int consumer) const {
    return base() + consumer * kSlabs * kQuerySlabBytes;
  }
  __device__ uint32_t stage(Ring ring, int index) const {
    return base() + kStagesOffset + (ring * C::kStages + index) * kStageBytes;
  }
  __device__ uint32_t full(Ring ring, int index) const {
    return barrier(ring * C::kStages + index);
  }
  __device__ uint32_t empty(Ring ring, int index) const {
    return barrier((2 + ring) * C::kStages + index);
  }
  // The queries' barriers guard the work's description as well as its queries.
  __device__ uint32_t queries_full() const { return barrier(4 * C::kStages); }
  __device__ uint32_t queries_empty() const { return barrier(4 * C::kStages + 1); }
  __device__ Work& work() const { return *reinterpret_cast<Work*>(bytes + kWorkOffset); }
  __device__ uint32_t has_bad_index() const {
    return base() + kWorkOffset + offsetof(Work, has_bad_index);
  }

  __device__ __forceinline__ void init_barriers() const {
#pragma unroll
    for (int i = 0; i < 2 * C::kStages; ++i) {
      ptx::barrier_init<1>(full(kKeys, i));
      ptx::barrier_init<4 * C::kConsumers>(empty(kKeys, i));
    }
    ptx::barrier_init<1>(queries_full());
    ptx::barrier_init<128 * C::kConsumers>(queries_empty());
    ptx::fence_barrier_init();
  }

 private:
  __device__ uint32_t barrier(int index) const { return base() + kBarriersOffset + 8 * index; }
};

}  // namespace gemmery::hopper_attention
