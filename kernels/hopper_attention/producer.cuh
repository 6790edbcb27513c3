// The producers, which load the operands through TMA. One warp finds the block's work and loads its
// queries, one loads the keys, and one the values. So none waits for another's buffers.
#pragma once

#include "hopper_attention/work.cuh"

namespace gemmery::hopper_attention {

// Memory would be idle until the lengths have arrived and the work has been found. So the consumers
// fetch the start of every cache into L2 meanwhile, since some block almost surely needs it.
template <class C>
GEMMERY_DEVICE void prefetch_first_keys(const Parameters& parameters) {
  const Attention& call = parameters.call;
  const unsigned count = parameters.schedule.prefetched_keys;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < 2 * count; i += 128 * C::kConsumers) {
    const unsigned index = blockIdx.x * count + i / 2, row = index / call.kv_heads;
    const int token = row / call.batch;
    if (token >= call.capacity) return;
    const uint16_t* const key =
        (i % 2 ? call.v : call.k).at(row % call.batch, token, index % call.kv_heads);
    for (int column = 0; column < call.head_dim; column += kSlabColumns)
      ptx::prefetch_line(key + column);
  }
}

template <class C>
class QueryLoader {
  using Shared = SharedMemory<C>;

 public:
  __device__ QueryLoader(const Parameters& parameters, const CUtensorMap& map, Shared shared)
      : parameters_(parameters), map_(map), shared_(shared) {}

  template <class Policy>
  __device__ __forceinline__ void run() const {
    Policy schedule(parameters_, shared_);
    bool found = true;
#pragma unroll 1
    for (unsigned number = 0; found; ++number) {
      found = schedule.next(number);
      if (!found && threadIdx.x % 32 == 0) {
        shared_.work(opaque(number)).blocks = 0;
        ptx::barrier_arrive(shared_.work_full(opaque(number)));
      }
      __syncwarp();
      if (ptx::elect_one()) load(opaque(number), found);
      __syncwarp();
    }
  }

 private:
  __device__ __forceinline__ void load(unsigned number, bool found) const {
    const Schedule& s = parameters_.schedule;
    const Tile& tile = shared_.work(number).tile;
    const auto box = [&](int consumer, int slab) {
      return int4{slab * kSlabColumns, tile.head, tile.token + consumer * s.tokens, tile.outer};
    };
    // A single buffer is free too late to hide a load from memory.
    if (C::kQueryStages == 1 && found && number) {
#pragma unroll 1
      for (int i = 0; i < C::kConsumers * Shared::kSlabs; ++i)
        ptx::tma_prefetch(&map_, box(i / Shared::kSlabs, i % Shared::kSlabs));
    }
#pragma unroll 1
    for (int consumer = 0; consumer < C::kConsumers; ++consumer) {
      const uint32_t full = shared_.queries_full(number, consumer);
      ptx::barrier_wait(shared_.queries_empty(number, consumer), Shared::queries_phase(number) ^ 1);
      ptx::barrier_arrive_expecting(
          full, found ? Shared::kSlabs * opaque(s.packed_heads) * s.tokens * kLineBytes : 0);
      if (!found) continue;
#pragma unroll
      for (int slab = 0; slab < Shared::kSlabs; ++slab)
        ptx::tma_load(shared_.queries(number, consumer) + slab * Shared::kQuerySlabBytes, &map_,
                      box(consumer, slab), full, ptx::eviction_policy(true));
    }
  }

  const Parameters& parameters_;
  const CUtensorMap& map_;
  Shared shared_;
};

// Loads the keys or the values, block by block from the last to the first.
//
// A weight of zero does not cancel a NaN among the values, so nothing but the tile's own keys may
// be loaded. The map has two axes for the tokens, one within a box and one for its start. A
// negative start on the first gives zeros and then the wanted keys, which always end the box. In a
// paged cache the last box is partial too, so its keys come after a *gap*.
template <class C>
class KeyLoader {
  using Shared = SharedMemory<C>;
  static constexpr bool kIsPaged = C::kCache == Cache::kPaged;

 public:
  __device__ KeyLoader(const Parameters& parameters, const CUtensorMap& map, Shared shared,
                       Ring ring)
      : call_(parameters.call),
        schedule_(parameters.schedule),
        map_(map),
        shared_(shared),
        ring_(ring) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (unsigned number = 0;; ++number) {
      ptx::barrier_wait(shared_.work_full(number), Shared::work_phase(number));
      const Work& work = shared_.work(number);
      int blocks = uniform(work.blocks), origin = work.origin;
      if (!blocks) return;
      const int kv_head = uniform(work.kv_head);
      Box box = locate(work, origin);
      bool is_valid = true;
#pragma unroll 1
      for (; blocks > 0; --blocks) {
        // Pages are looked up a block ahead, since small ones leave this warp little time.
        const Box next = locate(work, origin -= C::kTileK);
        if constexpr (kIsPaged) is_valid &= !box.keys || call_.is_page(box.outer);
        if (blocks == 1 && ring_ == kKeys) report(number, is_valid);
        load(box, kv_head);
        box = next;
      }
    }
  }

 private:
  struct Box {
    int keys, token, outer;
  };

  __device__ int box_keys() const { return kIsPaged ? schedule_.box_keys : C::kTileK; }

  // In a paged cache, each lane finds one of the block's boxes.
  __device__ __forceinline__ Box locate(const Work& work, int origin) const {
    const int along = kIsPaged ? threadIdx.x % 32 * box_keys() : 0;
    const int first = larger(origin + along, work.keys.first);
    const int keys = smaller(origin + along + box_keys(), work.keys.end) - first;
    if (keys <= 0 || along >= C::kTileK) return {};
    if constexpr (!kIsPaged) return {keys, first, work.kv_outer};
    const int index = schedule_.by_page_size.divide(first);
    return {keys, first - index * call_.page_size, call_.page(work.kv_outer, index)};
  }

  // Loading a missing page is safe, since TMA then gives zeros and touches no memory. The last
  // keys' barrier publishes the verdict.
  __device__ __forceinline__ void report(unsigned number, bool is_valid) const {
    if constexpr (kIsPaged) is_valid = __all_sync(~0u, is_valid);
    if (ptx::elect_one()) {
      if (!is_valid) ptx::store_shared(shared_.is_valid(number), uint16_t(0));
      ptx::barrier_arrive(shared_.work_wanted());
    }
    __syncwarp();
  }

  __device__ __forceinline__ void load(const Box& box, int kv_head) {
    const uint32_t full = shared_.full(ring_, at_.stage), to = shared_.stage(ring_, at_.stage);
    ptx::barrier_wait(shared_.empty(ring_, at_.stage), at_.phase ^ 1);
    if (ptx::elect_one()) ptx::barrier_arrive_expecting(full, Shared::kStageBytes);
#pragma unroll 1
    for (int lane = 0; lane * box_keys() < C::kTileK; ++lane) {
      const int4 from = {kv_head, __shfl_sync(~0u, box.keys, lane) - box_keys(),
                         __shfl_sync(~0u, box.token, lane), __shfl_sync(~0u, box.outer, lane)};
      if (ptx::elect_one()) {
#pragma unroll
        for (int slab = 0; slab < Shared::kSlabs; ++slab)
          ptx::tma_load(to + lane * box_keys() * kLineBytes + slab * Shared::kKeySlabBytes, &map_,
                        slab * kSlabColumns, from, full,
                        ptx::eviction_policy(schedule_.keys_are_read_once));
      }
    }
    __syncwarp();
    at_.advance();
  }

  const Attention& call_;
  const Schedule& schedule_;
  const CUtensorMap& map_;
  Shared shared_;
  Ring ring_;
  RingPosition<C::kStages> at_;
};

}  // namespace gemmery::hopper_attention
