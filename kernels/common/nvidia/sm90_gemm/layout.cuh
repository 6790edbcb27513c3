// A block's shared memory and registers, and the kernel's arguments.
//
// wgmma multiplies a "left" operand, in blocks of 64 rows, by a "right" one of any width in steps
// of 8. Left is A and right is B; a swapped kernel computes C transposed, so that a small or
// awkward M gets the flexible side. Rows and columns here are those of the accumulator.
//
// A gated kernel loads the same lines of two weights, the gate's and then the up's, and a thread
// gets both accumulators of each of its outputs. The rows and columns count the outputs alone.
#pragma once

#include <cuda.h>

#include "common/gpu/groups.hpp"
#include "common/gpu/launch.hpp"
#include "common/job.hpp"
#include "common/nvidia/ptx.cuh"
#include "common/nvidia/ring.cuh"
#include "common/tile_schedule.hpp"

namespace gemmery::sm90_gemm {

// Elements in the 128-byte line that the swizzle permutes. Depths count a pair of fp8 as one.
constexpr int kLine = 64;
constexpr int kLineBytes = 128;

enum Reduction { kTwoStage, kAtomic, kStreamK, kInCluster };

struct OperandMaps {
  CUtensorMap slice, last_slice;  // `last_slice` is for a K-major operand that ends early.
};

struct TensorMaps {
  OperandMaps left, right;
  CUtensorMap c;

  // The maps are prefetched in the order in which most blocks need them.
  __device__ __forceinline__ void prefetch() const {
    ptx::prefetch_tensor_map(&left.slice);
    ptx::prefetch_tensor_map(&right.slice);
    ptx::prefetch_tensor_map(&left.last_slice);
    ptx::prefetch_tensor_map(&right.last_slice);
    ptx::prefetch_tensor_map(&c);
  }
};

struct GatedMaps : TensorMaps {
  OperandMaps up;

  __device__ __forceinline__ void prefetch() const {
    ptx::prefetch_tensor_map(&up.slice);
    TensorMaps::prefetch();
    ptx::prefetch_tensor_map(&up.last_slice);
  }
};

struct CacheAdvice {
  int lookahead_steps;
  int left_turns, right_turns;  // masks: the blocks that share an operand prefetch it by turns
  bool prefetch;
  bool evict_left, evict_right, evict_output;
};

// One group of a grouped GEMM, with copies of the host's tensor maps that point at its matrices.
template <class L>
struct TableEntry : gpu::Group<L> {
  using Template = TensorMaps;
  alignas(128) TensorMaps maps;

  __device__ void complete(const TensorMaps& from) {
    const Problem<L>& p = this->problem;
    if (p.empty()) return;
    maps = from;
    retarget<typename L::Left>(maps.left, p.a[0]);
    retarget<typename L::Right>(maps.right, p.b[0]);
    if constexpr (L::kStagesOutput) retarget(maps.c, p.c, L::kChunkLines);
    ptx::release_tensor_maps();
  }

 private:
  template <class Bits>
  __device__ static void retarget(CUtensorMap& map, const Lines<Bits>& matrix, int box_lines) {
    ptx::retarget_tensor_map(&map, matrix.data, matrix.length, matrix.lines, matrix.bytes().pitch,
                             box_lines);
  }

  template <class Tile, class Bits>
  __device__ static void retarget(OperandMaps& maps, const Lines<Bits>& matrix) {
    retarget(maps.slice, matrix, Tile::kSliceLines);
    retarget(maps.last_slice, matrix, Tile::last_slice_lines(matrix.lines));
  }
};

// The fields that a plain GEMM reads come first, so they take few lines of the constant cache.
template <class L>
struct Arguments {
  TileSchedule schedule;
  CacheAdvice cache;
  bool c_by_tma, rehearses;
  Reduction reduction;
  float4* partials;
  uint64_t* flags;
  uint64_t token;  // what a raised flag holds in this launch
  Job<L> job;
  const TableEntry<L>* table;

  __device__ __forceinline__ decltype(auto) problem(int member) const {
    if constexpr (L::kBatching == kGrouped)
      return (table[member].problem);
    else if constexpr (L::kBatching == kBatched)
      return job.member(member);
    else
      return (job.whole);
  }

  __device__ const TensorMaps& maps(const TensorMaps& hosts, int member) const {
    return L::kBatching == kGrouped ? table[member].maps : hosts;
  }

  __device__ __forceinline__ auto queue(int worker) const {
    if constexpr (L::kBatching == kGrouped)
      return gpu::GroupQueue(table, job.members, schedule.workers, worker);
    else
      return WorkQueue<L::kBatching == kBatched>(schedule, worker);
  }
};

template <class L>
__device__ __forceinline__ auto tma_coordinates(int x, int y, int member) {
  if constexpr (L::kBatching == kBatched)
    return int3{x, y, member};
  else
    return int2{x, y};
}

// One operand's part of a stage: a slab for each 64 of K. A K-major slab has a line for each row
// or column. The other order has panels of 64 rows or columns, with a line for each K.
// The kSharers blocks that need the same slab each load a slice of its lines for all.
// A slab holds those lines for each of kMatrices matrices, one after the other.
template <int kExtent, bool kIsKMajor, int kSharerCount, int kMatrices>
struct OperandTile {
  static constexpr bool kKMajor = kIsKMajor;
  static constexpr int kSharers = kSharerCount;
  static constexpr int kMatrixBytes = kExtent * kLineBytes;
  static constexpr int kSlabBytes = kMatrices * kMatrixBytes;
  static constexpr int kPanels = kKMajor ? 1 : kExtent / kLine;
  static constexpr int kPanelBytes = kLine * kLineBytes;
  static constexpr int kSliceLines = (kKMajor ? kExtent : kLine) / kSharers;

  // TMA is several times slower at filling lines beyond a matrix with zeros than at loading real
  // ones. So only the `present` rows or columns are loaded; whatever lies in the rest of the slab
  // reaches only accumulators that are never stored.
  __device__ static int bytes_loaded(int present) {
    return kMatrices *
           (kKMajor ? present * kLineBytes : (present + kLine - 1) / kLine * kPanelBytes);
  }

  GEMMERY_HOST_DEVICE static int last_slice_lines(int lines) {
    return kKMajor && lines % kSliceLines ? lines % kSliceLines : kSliceLines;
  }

  // Calls visit(map, offset in the slab, x, y) for each TMA box of one sharer's slice.
  template <class Visit>
  __device__ __forceinline__ static void for_each_box(const OperandMaps& maps, int origin,
                                                      int present, int k, int sharer, Visit visit) {
    const int line = sharer * kSliceLines;
    if constexpr (kKMajor) {
      if (line < present)
        visit(line + kSliceLines <= present ? &maps.slice : &maps.last_slice, line * kLineBytes, k,
              origin + line);
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        if (panel * kLine < present)
          visit(&maps.slice, panel * kPanelBytes + line * kLineBytes, origin + panel * kLine,
                k + line);
    }
  }

  // The wgmma descriptor for depth k of the slabs at `address`. Its fields are the swizzle mode
  // and, in units of 16 bytes, the address, the distance between panels and the distance between
  // groups of eight lines.
  __device__ __forceinline__ static uint64_t descriptor(uint32_t address, int k) {
    constexpr uint32_t kPanelField = (kKMajor ? 1 : kPanelBytes / 16) << 16;
    constexpr uint64_t kUpperHalf = uint64_t(8 * kLineBytes / 16) << 32 | uint64_t(1) << 62;
    const uint32_t offset = k / kLine * kSlabBytes + k % kLine * (kKMajor ? 2 : kLineBytes);
    return kUpperHalf | (address + (offset / 16 + kPanelField));
  }
};

template <class Config>
struct Layout : Config {
  using C = Config;
  static constexpr int kClusterSize = C::kClusterRows * C::kClusterColumns;
  static constexpr int kWeights = C::kBs;
  static constexpr int kLefts = C::kSwap ? kWeights : 1, kRights = C::kSwap ? 1 : kWeights;
  using Maps = Either<C::kLayer == kGated, GatedMaps, TensorMaps>;
  using Left =
      OperandTile<C::kRows, C::kSwap ? !C::kRowMajorB : C::kRowMajorA, C::kClusterColumns, kLefts>;
  using Right =
      OperandTile<C::kColumns, C::kSwap ? C::kRowMajorA : !C::kRowMajorB, C::kClusterRows, kRights>;

  static constexpr int kConsumerWarps = 4 * C::kConsumers;
  // The consumer warps that share a tile: all of them, or in ping-pong one warpgroup.
  static constexpr int kTileWarps = C::kPingPong ? 4 : kConsumerWarps;
  static constexpr int kRowBlocks = C::kRows / (16 * kTileWarps);
  static constexpr int kColumnGroups = C::kColumns / 8;
  // The up weight's accumulators follow the gate's: in further blocks if swapped, or else in
  // further columns.
  using BlockAccumulators = float[kRights * 4 * kColumnGroups];
  using Accumulators = BlockAccumulators[kLefts * kRowBlocks];

  // A quad is a thread's four accumulators in one block and group of columns. Each weight has
  // kQuads of them.
  static constexpr int kQuads = kRowBlocks * kColumnGroups;
  static constexpr bool kHasSpareRegisters =
      (kWeights * kRowBlocks + C::kPromotes) * 4 * kColumnGroups <= 144;
  GEMMERY_HOST_DEVICE static float* quad(Accumulators& accumulators, int index) {
    const int weight = index / kQuads, block = index % kQuads / kColumnGroups,
              group = index % kColumnGroups;
    return C::kSwap ? accumulators[weight * kRowBlocks + block] + 4 * group
                    : accumulators[block] + 4 * (weight * kColumnGroups + group);
  }

  // A warp moves its accumulators to C in chunks of 16 rows.
  static constexpr int kChunkColumns = smaller(C::kColumns, kLine);
  static constexpr int kChunkBytes = 16 * kChunkColumns * 2;
  static constexpr int kChunkLines = C::kSwap ? kChunkColumns : 16;
  static constexpr int kChunkLength = C::kSwap ? 16 : kChunkColumns;

  // Only a 16-bit output goes through stmatrix and TMA. fp32 fills whole sectors as it is.
  static constexpr bool kStagesOutput = sizeof(typename C::Output::Bits) == 2;
  static constexpr bool kScalesLines = C::kScalingA == kByLine || C::kScalingB == kByLine;
  // kFuses and kStagesDs choose a function of fusion.cuh. A model's layer uses layers.cuh.
  static constexpr bool kFuses = C::kLayer == kNoLayer && (C::kHasOp || kScalesLines);
  static constexpr bool kStagesDs = kFuses && kStagesOutput && C::kDs > 0;
  static constexpr bool kBlockScaled = C::kScalingA == kByBlock || C::kScalingB == kByBlock;
  static constexpr bool kSplits = C::kBatching != kGrouped && !C::kStreamed;

  // See Epilogue::accept. A kernel that is short of registers would spill.
  static constexpr bool kRehearses = C::kBatching == kSingle && !C::kStreamed && kStagesOutput &&
                                     kHasSpareRegisters && !C::kPacksWeights;

  static constexpr int kPacking = 2 / sizeof(typename C::Element::Bits);
  static constexpr int kSlabs = C::kDepth / kLine;
  static constexpr int kRightOffset = [] {
    if constexpr (C::kPacksWeights)
      return C::kPackedBytes;
    else
      return kSlabs * Left::kSlabBytes;
  }();
  static constexpr int kStageBytes = kRightOffset + kSlabs * Right::kSlabBytes;
  static constexpr int kStagingOffset = C::kStages * kStageBytes;
  // Split-K can reduce in a cluster if there is no multicast, and the accumulators fit in the ring.
  static constexpr bool kReducesInCluster =
      kSplits && kClusterSize == 1 && !C::kPingPong &&
      kWeights * C::kRows * C::kColumns * sizeof(float) <= kStagingOffset;
  static constexpr int kBarrierOffset =
      kStagingOffset + kConsumerWarps * C::kStagingBuffers * kChunkBytes;
  static constexpr int kScalesOffset = kBarrierOffset + 8 * (2 * C::kStages + kConsumerWarps + 2);
  static constexpr int kScaleBytes = kBlockScaled ? 4 * (C::kRows + 1) : 0;  // for each stage
  static constexpr int kTimeOutOffset = kScalesOffset + C::kStages * kScaleBytes;
  static_assert(kTimeOutOffset + (C::kStreamed ? sizeof(uint16_t) : 0) == C::kSharedBytes,
                "family.py and this layout disagree about shared memory");

  // The first accumulator row of one of a tile's warps, in one of its blocks.
  GEMMERY_HOST_DEVICE static constexpr int first_row(int warp, int block) {
    return (warp / 4 * kRowBlocks + block) * 64 + warp % 4 * 16;
  }
};

template <class L>
struct SharedMemory {
  uint32_t base;

  __device__ uint32_t stage(int index) const { return base + index * L::kStageBytes; }
  __device__ uint32_t staging(int warp) const {
    return base + L::kStagingOffset + warp * L::kStagingBuffers * L::kChunkBytes;
  }
  __device__ uint32_t scales(int stage) const {
    return base + L::kScalesOffset + stage * L::kScaleBytes;
  }
  // A flag, raised once any block of the cluster has given up waiting for streamed input.
  __device__ uint32_t timed_out() const { return base + L::kTimeOutOffset; }
  __device__ uint32_t full(int stage) const { return barrier(stage); }
  __device__ uint32_t empty(int stage) const { return barrier(L::kStages + stage); }
  __device__ uint32_t turn(int warpgroup) const { return barrier(2 * L::kStages + warpgroup); }
  __device__ uint32_t chunk_loaded(int warp) const { return barrier(2 * L::kStages + 2 + warp); }
  __device__ uint32_t barrier(int index) const { return base + L::kBarrierOffset + 8 * index; }
};

// A block's place in its cluster. The cluster is the schedule's worker.
template <class L>
struct BlockPlace {
  int worker, rank;

  GEMMERY_HOST_DEVICE explicit BlockPlace(unsigned block)
      : worker(block / L::kClusterSize), rank(block % L::kClusterSize) {}
  GEMMERY_HOST_DEVICE int row() const { return rank % L::kClusterRows; }
  GEMMERY_HOST_DEVICE int column() const { return rank / L::kClusterRows; }
  // Masks of the cluster's blocks, for a multicast.
  GEMMERY_HOST_DEVICE uint16_t same_row() const {
    uint16_t mask = 0;
    for (int column = 0; column < L::kClusterColumns; ++column)
      mask |= 1 << (column * L::kClusterRows + row());
    return mask;
  }
  GEMMERY_HOST_DEVICE uint16_t same_column() const {
    return ((1 << L::kClusterRows) - 1) << (column() * L::kClusterRows);
  }
  GEMMERY_HOST_DEVICE int first_row(int tile_row, const Streaming& streaming) const {
    const int position = tile_row * L::kClusterRows + row();
    return (L::kStreamed ? streaming.row_at(position) : position) * L::kRows;
  }
  GEMMERY_HOST_DEVICE int first_column(int tile_column) const {
    return (tile_column * L::kClusterColumns + column()) * L::kColumns;
  }
};

}  // namespace gemmery::sm90_gemm
