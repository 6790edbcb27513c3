// The producer of a plain GEMM: one thread fills the ring of stages through TMA.
#pragma once

#include "common/gpu/signals.hpp"
#include "common/nvidia/sm90_gemm/block_scales.cuh"
#include "common/nvidia/sm90_gemm/layout.cuh"

namespace gemmery::sm90_gemm {

template <class L>
class Loader {
  using Left = typename L::Left;
  using Right = typename L::Right;

  static constexpr int kLineDepth = kLine * L::kPacking;

  // The rows or columns of a tile that lie inside the matrix.
  struct Span {
    int origin, present;
  };

 public:
  __device__ Loader(const typename L::Maps& maps, const Arguments<L>& arguments,
                    SharedMemory<L> shared, BlockPlace<L> place)
      : maps_(maps), arguments_(arguments), shared_(shared), place_(place) {}

  // Prefetches the first steps into L2. That is safe while the previous kernel still writes the
  // operands, since every write passes through L2.
  __device__ void prefetch(const Work& work) const {
    const Span rows = rows_of(work), columns = columns_of(work);
    const auto fetch = [&](bool left) {
      return [z = batch_index(work, left)](const CUtensorMap* map, int, int x, int y) {
        ptx::tma_prefetch(map, tma_coordinates<L>(x, y, z));
      };
    };
    const int end =
        smaller(work.end_step, work.first_step + arguments_.cache.lookahead_steps) * L::kSlabs;
#pragma unroll 1
    for (int slab = work.first_step * L::kSlabs; slab < end; ++slab) {
      if (((slab ^ work.column) & arguments_.cache.left_turns) == 0) {
        Left::for_each_box(maps_.left, rows.origin, rows.present, slab * kLineDepth,
                           place_.column(), fetch(true));
        if constexpr (L::kLefts > 1)
          Left::for_each_box(maps_.up, rows.origin, rows.present, slab * kLineDepth,
                             place_.column(), fetch(true));
      }
      if (((slab ^ work.row) & arguments_.cache.right_turns) == 0) {
        Right::for_each_box(maps_.right, columns.origin, columns.present, slab * kLineDepth,
                            place_.row(), fetch(false));
        if constexpr (L::kRights > 1)
          Right::for_each_box(maps_.up, columns.origin, columns.present, slab * kLineDepth,
                              place_.row(), fetch(false));
      }
    }
  }

  // Loads every step of `work`. Near the end of the block's last work, the next kernel may start:
  // early enough for its prefetch to keep memory busy between the two, and late enough for what it
  // fetches to stay in L2.
  __device__ void load(const Work& work, bool last) {
    const int handover =
        last ? larger(work.first_step, work.end_step - arguments_.cache.lookahead_steps) : -1;
    const uint16_t same_row = place_.same_row(), same_column = place_.same_column();
    const Span rows = rows_of(work), columns = columns_of(work);
    const TensorMaps& maps = arguments_.maps(maps_, work.member);
    const uint64_t left_policy = ptx::eviction_policy(arguments_.cache.evict_left);
    const uint64_t right_policy = ptx::eviction_policy(arguments_.cache.evict_right);
    const int bytes =
        L::kSlabs * (Left::bytes_loaded(rows.present) + Right::bytes_loaded(columns.present));
    gpu::wait_for_previous_grid();  // Only the block's first work waits here.
    await_operands(maps, work, rows);
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, ring_.advance()) {
      if (step == handover) gpu::launch_next_grid();

      wait_until_empty();
      ptx::barrier_arrive_expecting(shared_.full(ring_.stage), bytes);
      load_operand<Left>(maps.left, 0, rows, batch_index(work, true), step, place_.column(),
                         same_row, left_policy);
      load_operand<Right>(maps.right, L::kRightOffset, columns, batch_index(work, false), step,
                          place_.row(), same_column, right_policy);
      if constexpr (L::kLefts > 1)
        load_operand<Left>(maps_.up, Left::kMatrixBytes, rows, 0, step, place_.column(), same_row,
                           left_policy);
      if constexpr (L::kRights > 1)
        load_operand<Right>(maps_.up, L::kRightOffset + Right::kMatrixBytes, columns, 0, step,
                            place_.row(), same_column, right_policy);
    }
  }

  // A second producer warp calls this, while the first calls `load`.
  __device__ void load_block_scales(const Work& work) {
    const int row = rows_of(work).origin, column = columns_of(work).origin;
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, ring_.advance()) {
      wait_until_empty();
      copy_block_scales(arguments_.problem(work.member), row, column, step,
                        shared_.scales(ring_.stage), shared_.full(ring_.stage));
    }
  }

  // A block must outlive the other blocks' last arrivals on its barriers.
  __device__ void wait_for_cluster() {
#pragma unroll 1
    for (int i = 0; i < L::kStages; ++i, ring_.advance()) wait_until_empty();
  }

 protected:
  __device__ static Span clip(int origin, int extent, int limit) {
    return {origin, larger(smaller(extent, limit - origin), 0)};
  }
  __device__ Span rows_of(const Work& work) const {
    const auto& p = arguments_.problem(work.member);
    return clip(place_.first_row(work.row, arguments_.job.streaming), L::kRows,
                L::kSwap ? p.n : p.m);
  }
  __device__ Span columns_of(const Work& work) const {
    const auto& p = arguments_.problem(work.member);
    return clip(place_.first_column(work.column), L::kColumns, L::kSwap ? p.m : p.n);
  }

  // A whole batch may share one matrix, whose index is then 0.
  __device__ int batch_index(const Work& work, bool left) const {
    return (left != L::kSwap ? arguments_.job.a_step : arguments_.job.b_step) ? work.member : 0;
  }

  __device__ __forceinline__ void await_operands(const TensorMaps& maps, const Work& work,
                                                 Span rows) {
    if constexpr (L::kStreamed) {
      constexpr int kNanoseconds = 1000000;
      if (!waiter_.wait(arguments_.job.streaming, kNanoseconds, rows.origin / L::kRows)) return;
      // The other blocks may get some of these rows from this one, even if their own waits succeed.
      if (waiter_.gave_up())
        for (int rank = 0; rank < L::kClusterSize; ++rank)
          ptx::publish_in_block(shared_.timed_out(), rank, 1);
      ptx::fence_global_for_tma();
    } else if constexpr (L::kBatching == kGrouped) {
      if (work.member == acquired_) return;
      acquired_ = work.member;
#pragma unroll 1
      for (int i = 0; i < 4; ++i) ptx::acquire_tensor_map(&maps.left.slice + i);
    }
  }

  __device__ void wait_until_empty() const {
    ptx::barrier_wait(shared_.empty(ring_.stage), ring_.phase ^ 1);
  }

  template <class Tile>
  __device__ void load_operand(const OperandMaps& maps, int offset, Span span, int z, int step,
                               int sharer, uint16_t sharers, uint64_t policy) const {
    const uint32_t full = shared_.full(ring_.stage);
#pragma unroll
    for (int slab = 0; slab < L::kSlabs; ++slab) {
      const uint32_t to = shared_.stage(ring_.stage) + offset + slab * Tile::kSlabBytes;
      Tile::for_each_box(maps, span.origin, span.present, (step * L::kSlabs + slab) * kLineDepth,
                         sharer, [&](const CUtensorMap* map, int box, int x, int y) {
                           const auto at = tma_coordinates<L>(x, y, z);
                           if constexpr (Tile::kSharers > 1)
                             ptx::tma_multicast(to + box, map, at, full, sharers, policy);
                           else
                             ptx::tma_load(to + box, map, at, full, policy);
                         });
    }
  }

  const typename L::Maps& maps_;
  const Arguments<L>& arguments_;
  SharedMemory<L> shared_;
  BlockPlace<L> place_;
  RingPosition<L::kStages> ring_;
  gpu::ChunkWaiter waiter_;
  int acquired_ = -1;
};

}  // namespace gemmery::sm90_gemm
