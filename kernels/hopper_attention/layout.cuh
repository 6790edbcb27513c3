// The kernel's arguments, and the layout of a block's shared memory.
//
// A block takes one piece of *work* after another: a tile of queries against a run of key blocks.
// Each consumer warpgroup has 64 rows of the tile. The query heads of one KV head may share those
// rows, so that they also share its loads: a row is then a token and a head, the head varying
// first. Such heads are a *pack*.
//
// Tiles are counted back from a sequence's last query, and key blocks from the last key that the
// tile sees. So whatever is partial lacks its start, which TMA can fill with zeros.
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

// Blocks either take whole tiles, or each takes an equal *share* of all the key blocks, wherever
// that cuts the tiles. See work.cuh.
struct Schedule {
  int packed_heads, tokens;  // A consumer's rows are these heads of these tokens.
  int packs;                 // in a sequence
  int box_keys;              // in one TMA load; it divides the key block and the page
  int span;                  // the most keys that a tile's window covers
  Divisor by_packed_heads, by_tile_tokens, by_packs, by_group, by_box_keys, by_page_size;
  bool keys_are_read_once;
  bool is_ragged;       // Only the device knows the sequences' lengths.
  int prefetched_keys;  // by each block: see prefetch_first_keys

  // For whole tiles. A section of packs ends once it has this many tiles or keys.
  float section_tiles, section_keys;
  unsigned long long*
      claims;  // counts the tiles that blocks have claimed; if null, they take turns

  // For shares. Neighbouring blocks take the same share of `abreast` neighbouring packs.
  int shares, abreast;
  int splits;  // If it is not 0, a share is one of this many pieces of one tile.
  Divisor by_shares, by_abreast;
};

// Where a tile's rows lie in q.
struct alignas(16) Tile {
  int outer, head, token;  // The head and the token are the tile's first.
  int first_token;         // Earlier tokens are not the sequence's.
};

// A tile that several shares cut into pieces. The share with the first piece records it.
struct CutTile {
  Tile tile;
  int pieces;  // 0 if no cut tile starts in this share
};

// A piece leaves its rows unnormalised in a *slot*, and a second kernel combines them. Each block
// has a slot for the piece that continues a tile, and then one for the piece that starts a tile.
struct Partials {
  float* values;       // (slot, row, head_dim)
  float2* statistics;  // (slot, row): the reference score, and the sum of the weights
  CutTile* cuts;       // (block)
};

// With a softcap, a score is tanh(q k * inner) * outer. Without one, `inner` is 0.
struct Scales {
  float inner, outer;
  float log2;  // `outer`, for powers of two
};

struct Parameters {
  Attention call;
  Schedule schedule;
  Partials partials;
  Scales scales;
};

struct Work {
  Tile tile;
  int blocks;    // 0 says that no work is left
  int origin;    // the first block's first key; the others precede it
  Keys keys;     // those that the tile sees
  int diagonal;  // Token t stands at key diagonal + t.
  int gap;       // in a paged cache, the keys that the last box lacks: see KeyLoader
  int kv_outer, kv_head;
  int slot;           // negative for a whole tile
  uint16_t is_valid;  // If an offset or a page is out of range, the rows are to be NaN.
};

// The keys and the values each have a ring, since a key block is free earlier than its values.
enum Ring { kKeys, kValues };

// Works are numbered in the order in which the block takes them.
template <class C>
struct SharedMemory {
  static constexpr int kSlabs = (C::kHeadDim + kSlabColumns - 1) / kSlabColumns;
  static constexpr int kQuerySlabBytes = kRows * kLineBytes;
  static constexpr int kKeySlabBytes = C::kTileK * kLineBytes;
  static constexpr int kStageBytes = kSlabs * kKeySlabBytes;
  static constexpr int kQueryBuffers = C::kQueryStages * C::kConsumers;
  // The queries' stages hold the producer back, so that it is never this many works ahead.
  static constexpr int kWorks = 8;
  static constexpr int kStagesOffset = kQueryBuffers * kSlabs * kQuerySlabBytes;
  static constexpr int kWorksOffset = kStagesOffset + 2 * C::kStages * kStageBytes;
  static constexpr int kSequencesOffset = kWorksOffset + kWorks * sizeof(Work);
  static constexpr int kBarriersOffset = kSequencesOffset + 32 * sizeof(Sequence);
  // The barriers that one thread completes come first, and then those of a consumer's four warps.
  static constexpr int kFilled = 2 * C::kStages + kQueryBuffers + kWorks + 1;
  static constexpr int kBarriers = kFilled + kQueryBuffers + 2 * C::kStages;
  static_assert(kBarriersOffset + 8 * kBarriers <= C::kSharedBytes,
                "family.py and this layout disagree about shared memory");

  char* bytes;

  __device__ uint32_t base() const { return __cvta_generic_to_shared(bytes); }
  __device__ uint32_t stage(Ring ring, int index) const {
    return base() + kStagesOffset + (ring * C::kStages + index) * kStageBytes;
  }
  __device__ uint32_t full(Ring ring, int index) const {
    return barrier(ring * C::kStages + index);
  }
  __device__ uint32_t empty(Ring ring, int index) const {
    return barrier(kFilled + kQueryBuffers + ring * C::kStages + index);
  }

  __device__ uint32_t queries(unsigned number, int consumer) const {
    return base() + buffer(number, consumer) * kSlabs * kQuerySlabBytes;
  }
  // This barrier also tells a consumer that the work's description is there.
  __device__ uint32_t queries_full(unsigned number, int consumer) const {
    return barrier(2 * C::kStages + buffer(number, consumer));
  }
  __device__ uint32_t queries_empty(unsigned number, int consumer) const {
    return barrier(kFilled + buffer(number, consumer));
  }
  __device__ static uint32_t queries_phase(unsigned number) { return number / C::kQueryStages % 2; }

  __device__ Work& work(unsigned number) const {
    return reinterpret_cast<Work*>(bytes + kWorksOffset)[number % kWorks];
  }
  __device__ Sequence* sequences() const {
    return reinterpret_cast<Sequence*>(bytes + kSequencesOffset);
  }
  __device__ uint32_t is_valid(unsigned number) const {
    return base() + kWorksOffset + number % kWorks * sizeof(Work) + offsetof(Work, is_valid);
  }
  __device__ uint32_t work_full(unsigned number) const {
    return barrier(2 * C::kStages + kQueryBuffers + number % kWorks);
  }
  __device__ static uint32_t work_phase(unsigned number) { return number / kWorks % 2; }
  // A phase ends when a work's last keys are about to be loaded.
  __device__ uint32_t work_wanted() const { return barrier(kFilled - 1); }

  __device__ __forceinline__ void init_barriers() const {
#pragma unroll
    for (int i = 0; i < kBarriers; ++i) {
      if (i < kFilled)
        ptx::barrier_init<1>(barrier(i));
      else if (i < kFilled + kQueryBuffers)
        ptx::barrier_init<4>(barrier(i));
      else
        ptx::barrier_init<4 * C::kConsumers>(barrier(i));
    }
    ptx::fence_barrier_init();
  }

 private:
  __device__ static int buffer(unsigned number, int consumer) {
    return number % C::kQueryStages * C::kConsumers + consumer;
  }
  __device__ uint32_t barrier(int index) const { return base() + kBarriersOffset + 8 * index; }
};

// The compiler cannot see through this, so it works out what depends on the value only where that
// is needed. Otherwise it would keep such things in registers throughout a loop, and run out.
GEMMERY_DEVICE unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

GEMMERY_DEVICE unsigned thread_index() { return opaque(threadIdx.x); }

// Tells the compiler that a value is the same in the whole warp, so that it can use the uniform
// registers and branches.
GEMMERY_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

}  // namespace gemmery::hopper_attention
