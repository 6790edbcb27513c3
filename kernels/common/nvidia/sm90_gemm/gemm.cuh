// The host side of the persistent sm_90a GEMM: it checks a call, plans the schedule and the
// workspace, and launches the kernel.
//
// A family names the main loop in its Config: `Loader` fills the ring of stages, and `Multiplier`
// empties it. loader.cuh and multiplier.cuh have the plain ones, and kernel.cuh calls them.
#pragma once

#include <time.h>

#include "common/gpu/repack.hpp"
#include "common/nvidia/sm90_gemm/cost.cuh"
#include "common/nvidia/sm90_gemm/grid.cuh"
#include "common/nvidia/sm90_gemm/operand_maps.cuh"
#include "common/options.hpp"

namespace gemmery::sm90_gemm {

// A random value that marks stream-K's flags as raised in this launch. The chance that stale
// workspace contents equal it is 1 in 2^63.
inline uint64_t fresh_token() {
  static uint64_t launches;
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  uint64_t bits = (uint64_t(now.tv_sec) << 30 | now.tv_nsec) * 0x9e3779b97f4a7c15 +
                  __atomic_add_fetch(&launches, 1, __ATOMIC_RELAXED);
  bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
  return (bits ^ bits >> 32) | 1;
}

inline Reduction reduction_named(Word word) {
  if (word == "two_stage") return kTwoStage;
  return word == "cluster" ? kInCluster : word == "stream_k" ? kStreamK : kAtomic;
}

template <class Config, class L = Layout<Config>>
class HopperGemm {
  static constexpr bool kInGroups = L::kBatching == kGrouped, kInBatch = L::kBatching == kBatched;
  static constexpr int kStepDepth = L::kDepth * L::kPacking;
  static constexpr int64_t kTileBytes =
      int64_t(L::kClusterSize) * L::kWeights * L::kRows * L::kColumns * sizeof(float);
  static constexpr int64_t kMostPartialBytes = 256 << 20;
  // Groups are known too late, and streamed rows arrive too late, to be copied first.
  static constexpr bool kRepacks = !kInGroups && !L::kStreamed;

 public:
  // A plan is for the whole device, so that it holds in whichever context the call then runs:
  // a release chooses the same kernel there, and the workspace is large enough.
  static Status plan(const Call& call, Plan& plan) {
    HopperGemm gemm;
    GEMMERY_TRY(gemm.prepare(call, nullptr));
    plan.workspace_bytes = gemm.workspace_.bytes();
    gemm.job().describe(plan);
    if (!gemm.multiplies_) return GEMMERY_OK;
    gemm.assign_work(gemm.workers_.on_device);
    plan.cost = estimate_microseconds<L>(gemm.job().whole, gemm.schedule(), gemm.partial_bytes());
    return GEMMERY_OK;
  }

  static Status run(const Call& call) {
    HopperGemm gemm;
    GEMMERY_TRY(gemm.prepare(call, call.stream));
    if (gemm.job().empty()) return GEMMERY_OK;
    gemm.assign_work(gemm.workers_.in_context);
    return gemm.schedule().workers ? gemm.launch(call) : GEMMERY_OK;
  }

 protected:
  // A kernel with operands of its own, as a convolution has, fills in the job and the maps itself,
  // and shares the steps from plan_tiles to launch_kernel.
  Job<L>& job() { return arguments_.job; }
  TileSchedule& schedule() { return arguments_.schedule; }

  template <class Bits>
  MatrixBatch as_batch(const Lines<Bits>& matrix, int64_t step) {
    return {matrix.bytes(), sizeof(Bits), kInBatch ? job().members : 0,
            step * int64_t(sizeof(Bits))};
  }

  Status prepare(const Call& call, void* stream) {
    GEMMERY_TRY(job().read(call, L::kRows));
    GEMMERY_TRY(options_.read(call));
    reduction_ = reduction_named(options_.reduction);
    if (job().empty()) return GEMMERY_OK;
    if (!L::kSplits && options_.split_k > 1)
      return fail(GEMMERY_UNSUPPORTED, "split_k: grouped and streamed GEMMs are not split");
    if constexpr (kInGroups)
      for (int i = 0; i < job().known_count(); ++i) GEMMERY_TRY(plan_operands(job().known(i)));
    else
      GEMMERY_TRY(plan_operands(job().whole));

    GEMMERY_TRY(count_workers<L>(stream, job().streaming, workers_));
    if constexpr (kInGroups)
      return plan_groups();
    else
      return plan_tiles();
  }

  Status plan_operands(const Problem<L>& p) {
    if (p.empty()) return GEMMERY_OK;
    // A store that ends inside a 16-byte unit is left to ordinary instructions.
    arguments_.c_by_tma =
        L::kStagesOutput && as_batch(p.c, job().c_step).addressable() && p.n % 8 == 0;
    constexpr int kRun = L::kStagesDs ? 8 : 2;
    if constexpr (L::kFuses || !L::kStagesOutput)
      if (!outputs_in_runs(p, kRun))
        return fail(GEMMERY_UNSUPPORTED,
                    "alignment: this variant needs the rows of C and the Ds in aligned runs of %d",
                    kRun);
    if (kInGroups && p.k == 0)
      return fail(GEMMERY_UNSUPPORTED, "shape: a group with outputs has K = 0");
    if (p.k == 0) return GEMMERY_OK;
    multiplies_ = true;
    const bool a_fits = as_batch(p.a[0], job().a_step).addressable();
    const auto b_fits = [&](int i) { return as_batch(p.b[i], job().b_step).addressable(); };
    if constexpr (kRepacks) {
      if (!a_fits) repack_a_.plan(p.a[0], job().members, job().a_step, workspace_);
      for (int i = 0; i < L::kWeights; ++i)
        if (!b_fits(i)) repack_b_[i].plan(p.b[i], job().members, job().b_step, workspace_);
    } else if (!a_fits || !b_fits(0) || (kInGroups && L::kStagesOutput && !arguments_.c_by_tma)) {
      return fail(GEMMERY_UNSUPPORTED,
                  "alignment: this variant needs lines that start on 16 bytes");
    }
    return GEMMERY_OK;
  }

  // For groups the kernel walks the table, and the schedule serves only the time estimate.
  Status plan_groups() {
    const gpu::TileShape tile = {L::kRows * L::kClusterRows, L::kColumns * L::kClusterColumns,
                                 kStepDepth, int(ceil_div(options_.order, L::kClusterRows))};
    int64_t tiles;
    GEMMERY_TRY(table_.plan(job(), tile, workspace_, tiles));
    TileSchedule& s = schedule();
    s.rows = tiles, s.columns = s.band = 1, s.steps = ceil_div(job().whole.k + 1, kStepDepth);
    return GEMMERY_OK;
  }

  Status plan_tiles() {
    const Problem<L>& p = job().whole;
    TileSchedule& s = schedule();
    s.rows = ceil_div(L::kSwap ? p.n : p.m, L::kRows * L::kClusterRows);
    s.columns = ceil_div(L::kSwap ? p.m : p.n, L::kColumns * L::kClusterColumns);
    s.steps = ceil_div(p.k, kStepDepth);
    s.members = job().members;
    s.band = smaller<int>(s.rows, ceil_div(options_.order, L::kClusterRows));
    const double tiles = double(s.rows) * s.columns * s.members;
    if (tiles * options_.split_k > INT32_MAX / 2 ||
        int64_t(s.steps) * workers_.on_device > INT32_MAX)
      return fail(GEMMERY_UNSUPPORTED, "tiles: %.0f tiles of %d steps are too many", tiles,
                  s.steps);

    if (!multiplies_) options_.split_k = 1;
    return options_.split_k > 1 ? plan_partials(tiles) : GEMMERY_OK;
  }

  Status plan_partials(int64_t tiles) {
    if (options_.split_k > schedule().steps)
      return fail(GEMMERY_UNSUPPORTED, "split_k: K has only %d steps of %d", schedule().steps,
                  kStepDepth);
    if (reduction_ == kInCluster) return check_cluster_reduction();
    int64_t slots = tiles * partial_count();
    if (reduction_ == kStreamK) {
      // How many workers stream depends on the context's SMs, so there is room for the most.
      slots = smaller<int64_t>(slots, workers_.on_device);
      flags_offset_ = workspace_.add(slots * L::kClusterSize * L::kTileWarps * sizeof(uint64_t));
    } else if (slots * kTileBytes > kMostPartialBytes) {
      return fail(GEMMERY_UNSUPPORTED,
                  "split_k: the partial sums would take %ld MiB, and the most is %ld",
                  slots * kTileBytes >> 20, kMostPartialBytes >> 20);
    }
    partials_offset_ = workspace_.add(slots * kTileBytes);
    return GEMMERY_OK;
  }

  Status check_cluster_reduction() const {
    if (!L::kReducesInCluster || Partials<L>::received_bytes(options_.split_k) > L::kStagingOffset)
      return fail(GEMMERY_UNSUPPORTED,
                  "reduction: cluster needs a kernel with no multicast and no ping-pong, whose "
                  "stages can hold a tile's sums");
    if (options_.split_k > gpu::kLargestPortableCluster)
      return fail(GEMMERY_UNSUPPORTED, "split_k: a cluster has at most %d blocks",
                  gpu::kLargestPortableCluster);
    return GEMMERY_OK;
  }

  void assign_work(int workers) {
    if (options_.split_k > 1 && reduction_ == kStreamK)
      schedule().stream(options_.split_k, workers);
    else if (options_.split_k > 1 && reduction_ == kInCluster)
      schedule().split_in_clusters(options_.split_k);
    else
      schedule().split(options_.split_k, workers);
  }

  int partial_count() { return reduction_ == kAtomic ? 1 : options_.split_k; }

  // The bytes of partial sums that the schedule writes.
  int64_t partial_bytes() {
    const TileSchedule& s = schedule();
    return (s.splits > 1 ? s.unit_tiles * partial_count() : s.stream_workers) * kTileBytes;
  }

  CacheAdvice cache_advice() {
    constexpr int64_t kLargeOutput = 16 << 20;  // elements: more than L2 would keep for a reader
    constexpr int64_t kLargeOperand = 12 << 20;
    const auto turn_mask = [](int sharers) { return (1 << (31 - __builtin_clz(sharers | 1))) - 1; };
    const TileSchedule& s = schedule();
    const Problem<L>& p = job().whole;
    const int64_t rows = int64_t(L::kSwap ? p.n : p.m) * L::kLefts,
                  columns = int64_t(L::kSwap ? p.m : p.n) * L::kRights;
    const int first_wave = smaller(s.workers, s.rows * s.columns);
    CacheAdvice advice;
    advice.lookahead_steps = ceil_div(options_.lookahead * 1024, L::kStageBytes);
    advice.left_turns = turn_mask(smaller(s.columns, first_wave / s.band));
    advice.right_turns = turn_mask(smaller(s.band, first_wave));
    advice.prefetch = options_.pdl && !kInGroups;
    // The larger operand, if no later wave reads it again, should not push the smaller out of L2.
    // If that cannot stay anyway, blocks that lag behind their neighbours would only miss more.
    const bool evicts = options_.evict_first && L::kBatching == kSingle &&
                        smaller(rows, columns) * p.k <= kLargeOperand;
    advice.evict_left = evicts && rows >= columns && s.columns * s.band <= s.workers;
    advice.evict_right = evicts && columns >= rows && s.rows <= s.band;
    advice.evict_output = options_.evict_first && int64_t(p.m) * p.n * s.members >= kLargeOutput;
    return advice;
  }

  Status launch_reduction(int count, void* stream) {
    const unsigned blocks =
        schedule().unit_tiles * kTileBytes / L::kWeights / sizeof(float4) / kReduceThreads;
    if constexpr (kInGroups)
      return GEMMERY_OK;  // Groups are never split, and have K > 0.
    else
      return gpu::launch(reduce_partials<L>, {blocks, kReduceThreads, stream, options_.pdl != 0},
                         arguments_, count);
  }

  Status encode_maps(typename L::Maps& maps, char* workspace) {
    const Problem<L>& p = job().whole;
    MatrixBatch a = as_batch(p.a[0], job().a_step), b = as_batch(p.b[0], job().b_step),
                c = as_batch(p.c, job().c_step);
    // The groups' own maps are copies of these, pointed elsewhere.
    if constexpr (kInGroups) a.first = b.first = c.first = {workspace, 1, kLineBytes, kLineBytes};
    GEMMERY_TRY(encode_operand_maps<typename L::Right>(maps.right, L::kSwap ? a : b));
    // Packed weights are copied with no map. All maps are prefetched, so none may be invalid.
    if constexpr (L::kPacksWeights)
      maps.left = maps.right;
    else
      GEMMERY_TRY(encode_operand_maps<typename L::Left>(maps.left, L::kSwap ? b : a));
    if constexpr (L::kLayer == kGated && L::kPacksWeights) {
      maps.up = maps.right;
    } else if constexpr (L::kLayer == kGated) {
      using Weights = Either<L::kSwap, typename L::Left, typename L::Right>;
      GEMMERY_TRY(encode_operand_maps<Weights>(maps.up, as_batch(p.b[1], 0)));
    }
    maps.c = maps.left.slice;
    if (!arguments_.c_by_tma) return GEMMERY_OK;
    return encode_map(maps.c, c, L::kChunkLines, 2 * L::kChunkLength);
  }

  Status launch(const Call& call) {
    char* workspace = nullptr;
    GEMMERY_TRY(workspace_.locate(call, workspace));
    if (!multiplies_) return launch_reduction(0, call.stream);

    arguments_.cache = cache_advice();
    // A large transposed store outlasts the first load, so its rehearsal would delay the products.
    arguments_.rehearses = arguments_.c_by_tma && !(L::kSwap && L::kRows * L::kColumns > 24 << 10);
    if constexpr (kRepacks) {
      GEMMERY_TRY(
          repack_a_.run(job().whole.a[0], job().a_step, workspace, call.stream, options_.pdl));
      for (int i = 0; i < L::kWeights; ++i)
        GEMMERY_TRY(
            repack_b_[i].run(job().whole.b[i], job().b_step, workspace, call.stream, options_.pdl));
    }
    typename L::Maps maps = {};
    GEMMERY_TRY(encode_maps(maps, workspace));
    if constexpr (kInGroups) {
      GEMMERY_TRY(table_.write(job(), maps, workspace, call.stream, options_.pdl));
      arguments_.table = table_.entries(workspace);
    }
    return launch_kernel(call, maps, workspace);
  }

  Status launch_kernel(const Call& call, const typename L::Maps& maps, char* workspace) {
    arguments_.reduction = reduction_;
    arguments_.partials = reinterpret_cast<float4*>(workspace + partials_offset_);
    arguments_.flags = reinterpret_cast<uint64_t*>(workspace + flags_offset_);
    if (schedule().stream_workers) arguments_.token = fresh_token();
    const bool split = schedule().splits > 1 && !schedule().clustered;
    gpu::Launch how = launch_shape<L>(schedule().workers, call.stream);
    how.overlap_previous = options_.pdl;
    if (schedule().clustered) how.cluster = options_.split_k;
    if (split && reduction_ == kAtomic) {
      GEMMERY_TRY_GPU(MemsetAsync(arguments_.partials, 0, partial_bytes(),
                                  static_cast<gpu::Stream>(call.stream)));
      how.overlap_previous = false;  // only a kernel can be overlapped
    }
    GEMMERY_TRY(gpu::launch(gemm_kernel<L>, how, arguments_, maps));
    return split ? launch_reduction(partial_count(), call.stream) : GEMMERY_OK;
  }

  typename Config::Options options_;
  Reduction reduction_;
  bool multiplies_ = false;
  Arguments<L> arguments_ = {};
  gpu::Repacking<L, kInBatch> repack_a_, repack_b_[L::kWeights];
  struct NoTable {};
  Either<kInGroups, gpu::GroupTable<L, TableEntry<L>>, NoTable> table_;
  WorkspaceLayout workspace_;
  Workers workers_ = {};
  uint64_t partials_offset_ = 0, flags_offset_ = 0;
};

}  // namespace gemmery::sm90_gemm
