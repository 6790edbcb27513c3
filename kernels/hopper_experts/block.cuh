// A block's warps and shared memory, as the GEMM's multipliers need them described.
//
// Both products are swapped: the weights are wgmma's left operand and the tokens its right, whose
// width is chosen for each tile. A consumer warpgroup has two blocks of 64 weight rows.
#pragma once

#include "common/nvidia/sm90_gemm/layout.cuh"
#include "hopper_experts/schedule.cuh"

namespace gemmery::hopper_experts {

using sm90_gemm::kLine;
using sm90_gemm::kLineBytes;

constexpr int kPrefetchThreads = 64;
constexpr int kQueuedTiles = 4;      // that the scheduler may be ahead of the consumers
constexpr int kStagingBytes = 1152;  // of a consumer warp

template <class C>
struct Block : C {
  static constexpr int kRows = 64 * C::kConsumers, kTiles = C::kConsumers;
  static constexpr int kWeights = 2, kLefts = 2, kRowBlocks = 1, kClusterSize = 1;
  static constexpr int kConsumerWarps = 4 * C::kConsumers, kGatherThreads = 32 * C::kGatherWarps;
  static constexpr int kSlabs = C::kDepth / kLine;
  using Left = sm90_gemm::OperandTile<kRows, !C::kTransposed, 1, kLefts>;
  using Right = sm90_gemm::OperandTile<C::kColumns, true, 1, 1>;
  using BlockAccumulators = float[C::kColumns / 2];
  using Accumulators = BlockAccumulators[kLefts];

  // The bytes of 64 rows of weights in a stage.
  static constexpr int kPieceBytes = [] {
    if constexpr (C::kPacked)
      return C::Weights::kRecordBytes;
    else
      return 64 * C::kDepth * 2;
  }();
  static constexpr int kRightOffset = round_up(kLefts * C::kConsumers * kPieceBytes, 1024);
  static constexpr int kStageBytes = kRightOffset + kSlabs * Right::kSlabBytes;
  static constexpr int kStagingOffset = C::kStages * kStageBytes;
  static constexpr int kQueueOffset = kStagingOffset + kConsumerWarps * kStagingBytes;
  static constexpr int kBarrierOffset = kQueueOffset + kQueuedTiles * sizeof(Tile);
  static_assert(kBarrierOffset + 8 * (2 * C::kStages + 3 * kQueuedTiles) == C::kSharedBytes,
                "family.py and this layout disagree about shared memory");

  GEMMERY_HOST_DEVICE static constexpr int first_row(int warp, int) { return warp * 16; }
};

// The same block, for a tile that has at most kWidth tokens.
template <class B, int kWidth>
struct AtWidth : B {
  static constexpr int kColumnGroups = kWidth / 8;

  template <bool kTransposeLeft = false, bool = false, class Left>
  GEMMERY_PTX static void multiply(typename B::BlockAccumulators& accumulators, Left left,
                                   uint64_t right, bool accumulate) {
    B::template multiply<kTransposeLeft>(reinterpret_cast<float (&)[kWidth / 2]>(accumulators),
                                         left, right, accumulate);
  }
};

// The scheduler announces each tile in a queue. It is finished once the gathering and the consumer
// warps have arrived, and its place is vacant once that has been reported to the other blocks.
template <class B>
struct SharedMemory : sm90_gemm::SharedMemory<B> {
  char* bytes;

  __device__ explicit SharedMemory(char* bytes)
      : sm90_gemm::SharedMemory<B>{uint32_t(__cvta_generic_to_shared(bytes))}, bytes(bytes) {}

  __device__ Tile& queued(int place) const {
    return reinterpret_cast<Tile*>(bytes + B::kQueueOffset)[place];
  }
  __device__ uint32_t announced(int place) const { return this->barrier(2 * B::kStages + place); }
  __device__ uint32_t finished(int place) const { return announced(kQueuedTiles + place); }
  __device__ uint32_t vacant(int place) const { return announced(2 * kQueuedTiles + place); }

  // Calls visit(tile, its place in the queue) for each of the block's tiles.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
    for (RingPosition<kQueuedTiles> queue;; queue.advance()) {
      ptx::barrier_wait(announced(queue.stage), queue.phase);
      const Tile& tile = queued(queue.stage);
      if (tile.count == 0) return;
      visit(tile, queue);
    }
  }

  __device__ __forceinline__ void finish_as_warp(int place) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx::barrier_arrive(finished(place));
  }
};

}  // namespace gemmery::hopper_experts
