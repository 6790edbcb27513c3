// The two schedules, by which a warp finds its block's work from the lengths on the device.
//
// Each has `next(number)`, which publishes the work of that number, or returns false if none is
// left.
#pragma once

#include "hopper_attention/layout.cuh"

namespace gemmery::hopper_attention {

template <class C>
GEMMERY_DEVICE int count_tiles(const Schedule& schedule, const Sequence& sequence) {
  return schedule.by_tile_tokens.divide(sequence.q_count + C::kConsumers * schedule.tokens - 1);
}

// The most key blocks that one of the sequence's tiles has, but for the rounding to pages.
template <class C>
GEMMERY_DEVICE unsigned count_blocks(const Schedule& schedule, const Sequence& sequence) {
  return (larger(smaller(sequence.keys.count(), schedule.span), 1) + C::kTileK - 1) /
         unsigned(C::kTileK);
}

// Publishes as a work the blocks from `first` up to `end` of a tile. Tiles count from the
// sequence's last. A work that sees no key has one block, which is wholly masked and reads no
// memory.
template <class C>
GEMMERY_DEVICE void publish(const Parameters& parameters, const Sequence& sequence, int pack,
                            int tile, int first, int end, int slot, SharedMemory<C> shared,
                            unsigned number) {
  const Schedule& s = parameters.schedule;
  const int after = sequence.q_count - tile * C::kConsumers * s.tokens;
  const int token = after - C::kConsumers * s.tokens, head = pack * s.packed_heads;
  const Keys keys = parameters.call.seen(sequence, larger(token, 0), after - 1);
  int top = keys.end;
  if constexpr (C::kCache == Cache::kPaged)
    top = s.by_box_keys.divide(top + s.box_keys - 1) * s.box_keys;
  const int blocks = (top - keys.first + C::kTileK - 1) / unsigned(C::kTileK);
  first = smaller(first, blocks);
  if (thread_index() % 32) return;
  number = opaque(number);
  shared.work(number) = {{sequence.q_outer, head, sequence.q_first + token, sequence.q_first},
                         larger(smaller(end, blocks) - first, 1),
                         top - (first + 1) * C::kTileK,
                         keys,
                         sequence.diagonal - sequence.q_first,
                         top - keys.end,
                         sequence.kv_outer,
                         s.by_group.divide(head),
                         slot,
                         sequence.is_valid};
  ptx::barrier_arrive(shared.work_full(number));
}

// Lays the sequences end to end, each as long as its `Weight`, and finds the one at a position.
// Each lane has one sequence of a group, and with kSorts those with the most keys come first in it.
template <class Weight>
class SequenceCursor {
 public:
  // `table` is shared memory for a group.
  __device__ __forceinline__ SequenceCursor(const Parameters& parameters, Sequence* table)
      : parameters_(parameters), table_(table) {
    const Attention& call = parameters.call;
    if (!call.cu_seqlens_q) return;
#pragma unroll 2
    for (int i = thread_index() % 32; i < call.batch; i += 32) in_order_ &= call.packs_in_order(i);
    in_order_ = __all_sync(~0u, in_order_);
  }

  // Gives the length of all the sequences. It ends at the first group, so that `seek` need not read
  // that again.
  __device__ __forceinline__ unsigned measure() {
    unsigned total = 0;
    group_ = groups();
#pragma unroll 1
    do total += end_ = read(--group_);
    while (group_);
    place();
    return total;
  }

  // Positions may only rise. Past the last sequence, it returns false and `end` is the total.
  __device__ __forceinline__ bool seek(unsigned position, Sequence& found, unsigned& offset) {
#pragma unroll 1
    while (position >= end_) {
      if (group_ + 1 == groups()) return false;
      start_ = end_, end_ += read(++group_);
      if (position < end_) place();
    }
    const int lane = __ffs(__ballot_sync(~0u, position - start_ < weight_)) - 1;
    offset = position - __shfl_sync(~0u, start_, lane);
    found = table_[lane];
    return true;
  }

  __device__ unsigned end() const { return end_; }

 private:
  // Packed queries have one more sequence, for the rows after the last.
  __device__ int count() const { return parameters_.call.batch + !!parameters_.call.cu_seqlens_q; }
  __device__ int groups() const { return (count() + 31u) / 32; }

  // Gives the group's length. The groups are interleaved, so that none is small.
  __device__ __forceinline__ unsigned read(int group) {
    const int index = thread_index() % 32 * groups() + group;
    Sequence own = {0, 0, index ? 0 : parameters_.call.q_len, 0, {0, 0}, 0, false};
    if (in_order_ && index < count()) own = parameters_.call.sequence(index);
    __syncwarp();
    table_[thread_index() % 32] = own;
    __syncwarp();
    weight_ = Weight::of(parameters_, own);
    return __reduce_add_sync(~0u, weight_);
  }

  // Moves each lane's start from the group's to its own sequence's.
  __device__ __forceinline__ void place() {
    const int own = thread_index() % 32;
    if (count() == 1) return;
    if constexpr (Weight::kSorts) {
      const unsigned rank = smaller(table_[own].keys.count(), (1 << 27) - 1) * 32u + own;
#pragma unroll 1
      for (int first = 0; first < smaller(count(), 32); first += 4)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const unsigned weight = __shfl_sync(~0u, weight_, first + i);
          if (__shfl_sync(~0u, rank, first + i) > rank) start_ += weight;
        }
    } else {
      unsigned sum = weight_;
#pragma unroll
      for (int step = 1; step < 32; step *= 2)
        if (const unsigned earlier = __shfl_sync(~0u, sum, own - step); own >= step) sum += earlier;
      start_ += sum - weight_;
    }
  }

  const Parameters& parameters_;
  Sequence* table_;
  bool in_order_ = true;  // Otherwise all the rows are one invalid sequence.
  int group_ = -1;
  unsigned end_ = 0;                 // of the group
  unsigned start_ = 0, weight_ = 0;  // of this lane's sequence
};

// Blocks take whole tiles. The packs go in sections, and a section's tiles from the last to the
// first. So causal tiles go from the longest to the shortest, while a section's keys stay in L2.
template <class C>
class WholeTiles {
 public:
  __device__ __forceinline__ WholeTiles(const Parameters& parameters, SharedMemory<C> shared)
      : parameters_(parameters), shared_(shared), cursor_(parameters, shared.sequences()) {
    if (parameters.schedule.claims && blockIdx.x == 0 && thread_index() % 32 == 0)
      atomicExch(parameters.schedule.claims, kTag << 32);
  }

  __device__ __forceinline__ bool next(unsigned number) {
    const Attention& call = parameters_.call;
    const Schedule& s = parameters_.schedule;
    const unsigned index = number && s.claims ? claim(number) : blockIdx.x + number * gridDim.x;
    // Equal sequences count as one, with all their packs.
    Sequence sequence = {0, 0, call.q_len, 0, {0, call.capacity}, call.capacity - call.q_len, true};
    unsigned offset = index, packs = s.packs;
    if (!s.is_ragged)
      packs *= call.batch;
    else if (!cursor_.seek(index, sequence, offset))
      return finish(number, index, cursor_.end());
    const unsigned tiles = count_tiles<C>(s, sequence);
    if (offset >= packs * tiles) return finish(number, index, packs * tiles);

    // Counting from the end makes the last section a full one.
    const float keys = count_blocks<C>(s, sequence) * C::kTileK;
    const unsigned fitting =
        fminf(__fdividef(s.section_tiles, tiles), __fdividef(s.section_keys, keys));
    const unsigned section = smaller(fitting + 1, packs);
    unsigned rest = packs * tiles - 1 - offset;
    const unsigned later = rest / (section * tiles) * section;
    const unsigned width = smaller(section, packs - later);
    rest -= later * tiles;
    int pack = packs - 1 - later - rest % width;
    if (!s.is_ragged) {
      sequence.q_outer = sequence.kv_outer = s.by_packs.divide(pack);
      pack -= sequence.q_outer * s.packs;
    }
    publish<C>(parameters_, sequence, pack, tiles - 1 - rest / width, 0, INT32_MAX, -1, shared_,
               number);
    return true;
  }

 private:
  struct Weight {
    static constexpr bool kSorts = true;
    __device__ static unsigned of(const Parameters& parameters, const Sequence& sequence) {
      return count_tiles<C>(parameters.schedule, sequence) * parameters.schedule.packs;
    }
  };

  // The workspace is not cleared, which would take another launch. Instead the counter's upper half
  // holds this tag from the first block's start until the last claim.
  static constexpr unsigned long long kTag = 0xffa7c35d;

  // A claim waits until it is needed, since an early one would unbalance the blocks.
  __device__ __forceinline__ unsigned claim(unsigned number) const {
    ptx::barrier_wait(shared_.work_wanted(), (number - 1) % 2);
    unsigned long long count = 0;
    if (thread_index() % 32 == 0)
      while (count >> 32 != kTag) count = atomicAdd(parameters_.schedule.claims, 1ull);
    return gridDim.x + uniform(count);
  }

  // Each tile is followed by one claim.
  __device__ __forceinline__ bool finish(unsigned number, unsigned index, unsigned total) const {
    if (parameters_.schedule.claims && number && index == gridDim.x + total - 1)
      *parameters_.schedule.claims = 0;
    return false;
  }

  const Parameters& parameters_;
  SharedMemory<C> shared_;
  SequenceCursor<Weight> cursor_;
};

// Blocks take equal shares of all the tiles' key blocks, however uneven the sequences are. Every
// tile of a sequence is reckoned to be as long as its longest. Neighbouring packs go abreast, since
// their keys are neighbours in memory.
template <class C>
class EqualShares {
 public:
  __device__ __forceinline__ EqualShares(const Parameters& parameters, SharedMemory<C> shared)
      : parameters_(parameters), shared_(shared), cursor_(parameters, shared.sequences()) {
    const Schedule& s = parameters.schedule;
    each_ = s.by_shares.divide(cursor_.measure() + s.shares - 1);
    position_ = share() * each_;
    if (thread_index() % 32 == 0) parameters.partials.cuts[blockIdx.x].pieces = 0;
  }

  __device__ __forceinline__ bool next(unsigned number) {
    const Schedule& s = parameters_.schedule;
    const unsigned room = (share() + 1) * each_ - position_;
    Sequence sequence;
    unsigned offset;
    if (!room || !cursor_.seek(position_, sequence, offset)) return false;
    const unsigned units = count_units(s, sequence);
    const unsigned first = offset % units, left = units - first;
    const int unit = s.splits ? (count_blocks<C>(s, sequence) + units - 1) / units : 1;
    const int item = offset / units * s.abreast + blockIdx.x - share() * s.abreast;
    const int tile = s.by_packs.divide(item);
    const bool ends = left <= room;
    const int slot = !first && ends ? -1 : int(2 * blockIdx.x + !first);
    publish<C>(parameters_, sequence, item - tile * s.packs, tile, first * unit,
               ends ? INT32_MAX : (first + room) * unit, slot, shared_, number);
    if (!first && !ends && thread_index() % 32 == 0)
      parameters_.partials.cuts[blockIdx.x] = {shared_.work(number).tile,
                                               int(2 + (left - room - 1) / each_)};
    position_ += smaller(left, room);
    return true;
  }

 private:
  struct Weight {
    static constexpr bool kSorts = false;
    __device__ static unsigned of(const Parameters& parameters, const Sequence& sequence) {
      const Schedule& s = parameters.schedule;
      return count_tiles<C>(s, sequence) * s.by_abreast.divide(s.packs) * count_units(s, sequence);
    }
  };

  // The places at which a tile may be cut. With fixed splits they depend on no other sequence.
  __device__ static unsigned count_units(const Schedule& s, const Sequence& sequence) {
    return s.splits ? s.splits : count_blocks<C>(s, sequence);
  }

  __device__ unsigned share() const { return parameters_.schedule.by_abreast.divide(blockIdx.x); }

  const Parameters& parameters_;
  SharedMemory<C> shared_;
  SequenceCursor<Weight> cursor_;
  unsigned each_, position_;
};

}  // namespace gemmery::hopper_attention
