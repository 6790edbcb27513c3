// The producer warp: it finds the block's next work, and loads its operands through TMA.
#pragma once

#include "hopper_attention/layout.cuh"

namespace gemmery::hopper_attention {

template <class C>
class Producer {
  using Shared = SharedMemory<C>;

 public:
  __device__ Producer(const Parameters& parameters, const TensorMaps& maps, Shared shared)
      : call_(parameters.call), schedule_(parameters.schedule), maps_(maps), shared_(shared) {}

  __device__ __forceinline__ void run() {
    gpu::wait_for_previous_grid();
    for (int index = blockIdx.x; index < schedule_.count; index = next(index)) load(locate(index));
    ptx::barrier_wait(shared_.queries_empty(), queries_phase_ ^ 1);
    if (ptx::elect_one()) {
      shared_.work().blocks = -1;
      ptx::barrier_arrive(shared_.queries_full());
    }
  }

 private:
  __device__ __forceinline__ int next(int index) const {
    if (!schedule_.taken) return index + gridDim.x;
    if (threadIdx.x % 32 == 0) index = gridDim.x + atomicAdd(schedule_.taken, 1);
    return __shfl_sync(~0u, index, 0);
  }

  __device__ __forceinline__ Work locate(unsigned index) const {
    const Schedule& s = schedule_;
    Work work;
    work.split = index % s.splits;
    index /= s.splits;
    const unsigned first_stream = index / (s.section_streams * s.tiles) * s.section_streams;
    const unsigned width = smaller<unsigned>(s.section_streams, s.streams - first_stream);
    index -= first_stream * s.tiles;
    const unsigned head = (first_stream + index % width) * s.packed_heads;
    work.sequence = head / call_.heads;
    work.head = head % call_.heads;
    work.token = (s.tiles - 1 - index / width) * C::kConsumers * s.tokens;

    // The splits divide the sequence's actual length, which may be known only on the device.
    work.length = __shfl_sync(~0u, call_.length(work.sequence), 0);
    work.has_bad_index = C::kCache != Cache::kNone && !call_.is_length(work.length);
    if (work.has_bad_index) work.length = 0;
    work.whole_keys = work.length - unsigned(work.length) % box_keys();
    const unsigned keys = call_.visible(work.token + C::kConsumers * s.tokens - 1, work.length);
    const unsigned blocks = (keys + C::kTileK - 1) / C::kTileK;
    const unsigned each = (blocks + s.splits - 1) / s.splits;
    work.first_block = smaller(work.split * each, blocks);
    work.blocks = smaller(each, blocks - work.first_block);
    return work;
  }

  // Blocks go from last to first, in the order in which the consumers need the operands. The first
  // keys need not wait for the previous work to be done with its queries. Pages are looked up a
  // block ahead, since with small pages this warp's time bounds the kernel's.
  __device__ __forceinline__ void load(Work work) {
    const int kv_head = unsigned(work.head) / call_.group();
    int block = work.first_block + work.blocks - 1, page = 0, next_page = 0;
    if (work.blocks) {
      page = page_of_lane(work, block), next_page = page_of_lane(work, larger(block - 1, 0));
      load_keys(Shared::kKeys, work, kv_head, block, page);
      work.has_bad_index = any_is_missing(page);
    }
    load_queries(work);
    unsigned highest_page = page;  // A negative page wraps to a high one.
#pragma unroll 1
    for (; block >= work.first_block; --block) {
      const int values_page = page;
      const auto values = ring_;
      ring_.advance();
      if (block > work.first_block) {
        page = next_page, next_page = page_of_lane(work, larger(block - 2, 0));
        highest_page = larger<unsigned>(highest_page, page);
        if (C::kCache == Cache::kPaged && block - 1 == work.first_block) report_pages(highest_page);
        load_keys(Shared::kKeys, work, kv_head, block - 1, page);
      }
      load_keys(Shared::kValues, work, kv_head, block, values_page, values);
    }
  }

  __device__ __forceinline__ void load_queries(const Work& work) {
    ptx::barrier_wait(shared_.queries_empty(), queries_phase_ ^ 1);
    queries_phase_ ^= 1;
    if (ptx::elect_one()) {
      shared_.work() = work;
      const int box_bytes = schedule_.packed_heads * schedule_.tokens * kLineBytes;
      ptx::barrier_arrive_expecting(shared_.queries_full(),
                                    C::kConsumers * Shared::kSlabs * box_bytes);
#pragma unroll
      for (int consumer = 0; consumer < C::kConsumers; ++consumer)
#pragma unroll
        for (int slab = 0; slab < Shared::kSlabs; ++slab)
          ptx::tma_load(shared_.queries(consumer) + slab * Shared::kQuerySlabBytes, &maps_.q,
                        int4{slab * kSlabColumns, work.head,
                             work.token + consumer * schedule_.tokens, work.sequence},
                        shared_.queries_full(), ptx::eviction_policy(true));
    }
    __syncwarp();
  }

  __device__ __forceinline__ int box_keys() const {
    return C::kCache == Cache::kPaged ? schedule_.box_keys : C::kTileK;
  }

  // The index in its sequence of the page that a box lies in.
  __device__ __forceinline__ int page_index(const Work& work, int block, int box) const {
    return schedule_.by_page_size.divide(
        smaller(block * C::kTileK + box * box_keys(), work.length - 1));
  }

  // Each lane looks up the page of one box.
  __device__ __forceinline__ int page_of_lane(const Work& work, int block) const {
    if constexpr (C::kCache != Cache::kPaged) return work.sequence;
    return call_.page(work.sequence, page_index(work, block, threadIdx.x % 32));
  }

  // Loading a missing page is safe, since TMA then gives zeros and touches no memory.
  __device__ __forceinline__ bool any_is_missing(int page) const {
    if constexpr (C::kCache != Cache::kPaged) return false;
    return __any_sync(~0u, !call_.is_page(page));
  }

  // The consumers read this only once they have the last keys, whose barrier publishes it. Through
  // a pointer, the store would move this loop's addresses out of uniform registers, and cost 30%.
  __device__ __forceinline__ void report_pages(int highest_page) const {
    const uint16_t missing = any_is_missing(highest_page);
    if (ptx::elect_one()) ptx::store_shared(shared_.has_bad_index(), missing);
    __syncwarp();
  }

  __device__ __forceinline__ void load_keys(typename Shared::Ring ring, const Work& work,
                                            int kv_head, int block, int page) const {
    load_keys(ring, work, kv_head, block, page, ring_);
  }

  // A weight of zero does not cancel a NaN among the values, so nothing past a cache's length may
  // be loaded. A box that would cross the length is moved back to end there. It then starts with
  // keys that it repeats, or with zeros from before its page, and the mask hides those.
  __device__ __forceinline__ void load_keys(typename Shared::Ring ring, const Work& work,
                                            int kv_head, int block, int page,
                                            RingPosition<C::kStages> at) const {
    const CUtensorMap* const map = ring == Shared::kKeys ? &maps_.k : &maps_.v;
    const uint32_t full = shared_.full(ring, at.stage);
    const int lane = C::kCache == Cache::kPaged ? threadIdx.x % 32 : 0;
    int row = block * C::kTileK + lane * box_keys();
    if constexpr (C::kCache != Cache::kNone) row = smaller(row, work.length - box_keys());
    if constexpr (C::kCache == Cache::kPaged)
      row -= page_index(work, block, lane) * call_.page_size;

    ptx::barrier_wait(shared_.empty(ring, at.stage), at.phase ^ 1);
    if (ptx::elect_one()) ptx::barrier_arrive_expecting(full, Shared::kStageBytes);
#pragma unroll 1
    for (int box = 0; box * box_keys() < C::kTileK; ++box) {
      int4 from = {0, kv_head, row, page};
      if constexpr (C::kCache == Cache::kPaged)
        from.z = __shfl_sync(~0u, row, box), from.w = __shfl_sync(~0u, page, box);
      const uint32_t to = shared_.stage(ring, at.stage) + box * box_keys() * kLineBytes;
      if (ptx::elect_one()) {
#pragma unroll
        for (int slab = 0; slab < Shared::kSlabs; ++slab, from.x += kSlabColumns)
          ptx::tma_load(to + slab * Shared::kKeySlabBytes, map, from, full,
                        ptx::eviction_policy(schedule_.keys_are_read_once));
      }
    }
    __syncwarp();
  }

  const Attention& call_;
  const Schedule& schedule_;
  const TensorMaps& maps_;
  Shared shared_;
  RingPosition<C::kStages> ring_;  // of the block whose keys are loaded next, or were last
  uint32_t queries_phase_ = 0;
};

}  // namespace gemmery::hopper_attention
