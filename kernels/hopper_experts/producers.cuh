// The producers. One thread takes tickets and loads weights, a few warps load tokens, and
// one thread reports finished tiles. Weights wait for no other tile, so their loads run ahead.
#pragma once

#include "hopper_experts/block.cuh"

namespace gemmery::hopper_experts {

struct WeightMaps {
  CUtensorMap of_product[2];
};

template <class B>
class Producers {
 public:
  __device__ Producers(const Parameters<typename B::Element>& parameters, const WeightMaps& maps,
                       SharedMemory<B> shared)
      : p_(parameters), maps_(maps), shared_(shared) {}

  // The ring is full when a ticket is taken, which hides the time that it takes.
  __device__ __forceinline__ void schedule_and_load_weights() {
    spread_first_tiles();
    uint32_t ticket = atomicAdd(p_.routes.tickets, 1u);
    const int run_count = *p_.routes.run_count;
    for (RingPosition<kQueuedTiles> queue;; queue.advance()) {
      const Tile tile =
          p_.schedule.template tile_of<B::kColumns>(ticket, run_count, p_.routes.runs);
      ptx::barrier_wait(shared_.vacant(queue.stage), queue.phase ^ 1);
      shared_.queued(queue.stage) = tile;
      ptx::barrier_arrive(shared_.announced(queue.stage));
      if (tile.count == 0) return;
      const uint64_t seen = *const_cast<volatile uint64_t*>(p_.routes.finished_columns + tile.run);
      load_weights(tile);
      // A block that cannot go on leaves the next tile to one that can.
      if (tile.product == kDown && seen != p_.schedule.columns[kGateUp]) wait_for_activations(tile);
      ticket = atomicAdd(p_.routes.tickets, 1u);
    }
  }

  __device__ __forceinline__ void load_tokens(int thread) {
    shared_.for_each_tile([&](const Tile& tile, auto queue) {
      p_.inputs[tile.product] ? load_planes(tile, thread) : gather(tile, thread);
      shared_.finish_as_warp(queue.stage);
    });
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  // The release waits for the consumers' stores, which is why they leave it to this thread.
  __device__ __forceinline__ void report_tiles() {
    shared_.for_each_tile([&](const Tile& tile, auto queue) {
      ptx::barrier_wait(shared_.finished(queue.stage), queue.phase);
      if (tile.product == kGateUp) ptx::add_releasing(p_.routes.finished_columns + tile.run, 1);
      ptx::barrier_arrive(shared_.vacant(queue.stage));
    });
  }

 private:
  static constexpr int kPieces = 2 * B::kConsumers;  // of 64 rows, in the order of a stage

  // Neighbouring SMs share a path to L2, and tend to get neighbouring tickets. So where the first
  // product has fewer tiles than there are blocks, all but an even spread of the SMs hold back.
  __device__ void spread_first_tiles() const {
    const unsigned tiles = p_.schedule.most_gate_up_tiles, sms = gridDim.x / B::kResidentBlocks;
    if (tiles < sms && ptx::sm_index() * tiles % sms >= tiles) ptx::sleep<1000>();
  }

  __device__ void wait_until_empty() const {
    ptx::barrier_wait(shared_.empty(ring_.stage), ring_.phase ^ 1);
  }

  __device__ void wait_for_activations(const Tile& tile) const {
    while (ptx::load_acquire(p_.routes.finished_columns + tile.run) != p_.schedule.columns[kGateUp])
      ptx::sleep<32>();
  }

  // Rows beyond the weight are not loaded. Whatever lies in their place reaches no result.
  __device__ __forceinline__ void load_weights(const Tile& tile) {
    const ExpertWeights& weights = p_.weights_of(tile.product);
    const CUtensorMap* const map = &maps_.of_product[tile.product];
    const uint64_t policy = ptx::eviction_policy(p_.evict_first && tile.is_only_run);
    int rows[kPieces], bytes = p_.inputs[tile.product] ? tile.count * B::kDepth * 2 : 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      rows[i] = p_.first_row(tile.product, tile.column * B::kConsumers + i % B::kConsumers,
                             i / B::kConsumers);
      if (rows[i] < weights.rows) bytes += B::kPieceBytes;
    }
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ring_.advance()) {
      const uint32_t stage = shared_.stage(ring_.stage), full = shared_.full(ring_.stage);
      wait_until_empty();
      ptx::barrier_arrive_expecting(full, bytes);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (rows[i] >= weights.rows) continue;
        if constexpr (B::kPacked) {
          const uint8_t* const line = weights.line(tile.expert, rows[i] / packed::kTileRows);
          ptx::bulk_load(stage + i * B::kPieceBytes,
                         line + packed::kFactorBytes + int64_t(step) * B::kPieceBytes,
                         B::kPieceBytes, full, policy);
        } else {
#pragma unroll
          for (int slab = 0; slab < B::kSlabs; ++slab) {
            const int k = step * B::kDepth + slab * kLine;
            ptx::tma_load(
                stage + slab * B::Left::kSlabBytes + i * B::Left::kPanelBytes, map,
                B::kTransposed ? int3{rows[i], k, tile.expert} : int3{k, rows[i], tile.expert},
                full, policy);
          }
        }
      }
    }
  }

  // TMA cannot gather, so eight threads copy each token's line, into the swizzled order. Copies go
  // in batches that need no predicates, and lines past the tile's last repeat it.
  __device__ __forceinline__ void gather(const Tile& tile, int thread) {
    constexpr int kAtOnce = B::kGatherThreads / 8, kPasses = B::kColumns / kAtOnce;
    constexpr int kBatch = B::kColumns > 64 ? 48 / kAtOnce : 1;
    const int line = thread / 8, unit = thread % 8, steps = tile.steps, count = tile.count;
    const int* const token_at = p_.routes.token_at + tile.first_position;
    const uint32_t token_units = p_.call.x.stride[0] / 8;
    uint32_t starts[kPasses];  // of the tokens, in units of 16 bytes
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      starts[pass] = token_at[smaller(pass * kAtOnce + line, count - 1)] * token_units;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      wait_until_empty();
#pragma unroll
      for (int slab = 0; slab < B::kSlabs; ++slab) {
        const int k = step * B::kDepth + slab * kLine + unit * 8;
        const bool inside = k < p_.call.hidden;
        const auto* const from = reinterpret_cast<const uint4*>(p_.call.x.data + (inside ? k : 0));
        const uint32_t to = shared_.stage(ring_.stage) + B::kRightOffset +
                            slab * B::Right::kSlabBytes + line * kLineBytes +
                            (unit ^ line % 8) * 16;
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass % kBatch == 0 && pass * kAtOnce >= count) break;
          ptx::pin(starts[pass]);  // Otherwise each is kept as 64 bits, and registers spill.
          ptx::copy_async_padded<ptx::kPastL1>(to + pass * kAtOnce * kLineBytes,
                                               from + starts[pass], inside ? 16 : 0);
        }
      }
      ptx::barrier_arrive_after_copies(shared_.full(ring_.stage));
    }
  }

  // The weights' thread has announced these bytes, or will before the stage can count as full.
  __device__ __forceinline__ void load_planes(const Tile& tile, int thread) {
    const uint64_t policy = ptx::eviction_policy(false);
    const int product = tile.product;
    const int steps = tile.steps, position = tile.first_position, bytes = tile.count * kLineBytes;
    if (thread < 32 && product == kDown) {
      wait_for_activations(tile);
      ptx::fence_global_for_tma();
    }
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      const uint32_t full = shared_.full(ring_.stage);
      wait_until_empty();
      if (thread < B::kSlabs)
        ptx::bulk_load(shared_.stage(ring_.stage) + B::kRightOffset + thread * B::Right::kSlabBytes,
                       p_.input_at(product, step * B::kSlabs + thread, position), bytes, full,
                       policy);
      __syncwarp();
      ptx::barrier_arrive(full);
    }
  }

  const Parameters<typename B::Element>& p_;
  const WeightMaps& maps_;
  SharedMemory<B> shared_;
  RingPosition<B::kStages> ring_;
};

}  // namespace gemmery::hopper_experts
