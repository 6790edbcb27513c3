// The host side: checks a call, plans its schedule and workspace, and launches it.
#pragma once

#include <time.h>

#include "common/gpu/repack.hpp"
#include "common/options.hpp"
#include "hopper/cost.cuh"
#include "hopper/grid.cuh"
#include "hopper/tensor_map.cuh"

namespace gemmery::hopper {

// Unlike any earlier token and, but for one chance in 2^63, anything else in a workspace.
inline uint64_t fresh_token() {
  static uint64_t launches;
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  uint64_t bits = (uint64_t(now.tv_sec) << 30 | now.tv_nsec) * 0x9e3779b97f4a7c15 +
                  __atomic_add_fetch(&launches, 1, __ATOMIC_RELAXED);
  bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
  return (bits ^ bits >> 32) | 1;
}

template <class Config>
class HopperGemm {
  using L = Layout<Config>;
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
    gemm.share_out(gemm.workers_.on_device);
    plan.cost = estimate_microseconds<L>(gemm.job().whole, gemm.schedule(), gemm.partial_bytes());
    return GEMMERY_OK;
  }

  static Status run(const Call& call) {
    HopperGemm gemm;
    GEMMERY_TRY(gemm.prepare(call, call.stream));
    if (gemm.job().empty()) return GEMMERY_OK;
    gemm.share_out(gemm.workers_.in_context);
    return gemm.schedule().workers ? gemm.launch(call) : GEMMERY_OK;
  }

 private:
  Job<L>& job() { return arguments_.job; }
  TileSchedule& schedule() { return arguments_.schedule; }

  template <class Bits>
  Stack stack(const Lines<Bits>& matrix, int64_t step) {
    return {matrix.bytes(), sizeof(Bits), kInBatch ? job().members : 0,
            step * int64_t(sizeof(Bits))};
  }

  Status prepare(const Call& call, void* stream) {
    static const char* const reductions[] = {"two_stage", "atomic", "stream_k", "cluster"};
    const Option options[] = {{"split_k", &split_k_, 1, 256},
                              {"reduction", &reduction_, kTwoStage, kInCluster, reductions},
                              {"order", &order_, 1, 1024},
                              {"pdl", &pdl_, 0, 1},
                              {"lookahead", &lookahead_, 1, 4096},
                              {"evict_first", &evict_first_, 0, 1}};
    GEMMERY_TRY(job().read(call, L::kRows));
    GEMMERY_TRY(read_options(call.options, options, sizeof options / sizeof *options));
    if (job().empty()) return GEMMERY_OK;
    if (!L::kSplits && split_k_ > 1)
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
        L::kStagesOutput && stack(p.c, job().c_step).addressable() && p.n % 8 == 0;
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
    const bool a_fits = stack(p.a[0], job().a_step).addressable();
    const auto b_fits = [&](int i) { return stack(p.b[i], job().b_step).addressable(); };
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

  // The schedule only stands for the groups in the estimate: the kernel walks the table.
  Status plan_groups() {
    const gpu::TileShape tile = {L::kRows * L::kClusterRows, L::kColumns * L::kClusterColumns,
                                 kStepDepth, int(ceil_div(order_, L::kClusterRows))};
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
    s.band = smaller<int>(s.rows, ceil_div(order_, L::kClusterRows));
    const double tiles = double(s.rows) * s.columns * s.members;
    if (tiles * split_k_ > INT32_MAX / 2 || int64_t(s.steps) * workers_.on_device > INT32_MAX)
      return fail(GEMMERY_UNSUPPORTED, "tiles: %.0f tiles of %d steps are too many", tiles,
                  s.steps);

    if (!multiplies_) split_k_ = 1;
    return split_k_ > 1 ? plan_partials(tiles) : GEMMERY_OK;
  }

  Status plan_partials(int64_t tiles) {
    if (split_k_ > schedule().steps)
      return fail(GEMMERY_UNSUPPORTED, "split_k: K has only %d steps of %d", schedule().steps,
                  kStepDepth);
    if (reduction_ == kInCluster) return check_cluster_sums();
    int64_t slots = tiles * layers();
    if (reduction_ == kStreamK) {
      // How many workers stream depends on the context's SMs, so there is room for the most.
      slots = smaller<int64_t>(slots, workers_.on_device);
      flags_offset_ = workspace_.add(slots * L::kClusterSize * L::kTeamWarps * sizeof(uint64_t));
    } else if (slots * kTileBytes > kMostPartialBytes) {
      return fail(GEMMERY_UNSUPPORTED,
                  "split_k: the partial sums would take %ld MiB, and the most is %ld",
                  slots * kTileBytes >> 20, kMostPartialBytes >> 20);
    }
    partials_offset_ = workspace_.add(slots * kTileBytes);
    return GEMMERY_OK;
  }

  Status check_cluster_sums() const {
    if (!L::kSumsInCluster)
      return fail(GEMMERY_UNSUPPORTED,
                  "reduction: cluster needs a kernel with no multicast and no ping-pong, whose "
                  "stages can hold a tile's sums");
    if (split_k_ > gpu::kLargestPortableCluster)
      return fail(GEMMERY_UNSUPPORTED, "split_k: a cluster has at most %d blocks",
                  gpu::kLargestPortableCluster);
    return GEMMERY_OK;
  }

  void share_out(int workers) {
    if (split_k_ > 1 && reduction_ == kStreamK)
      schedule().stream(split_k_, workers);
    else if (split_k_ > 1 && reduction_ == kInCluster)
      schedule().split_in_clusters(split_k_);
    else
      schedule().split(split_k_, workers);
  }

  int layers() { return reduction_ == kAtomic ? 1 : split_k_; }

  // Those that the schedule uses.
  int64_t partial_bytes() {
    const TileSchedule& s = schedule();
    return (s.splits > 1 ? s.unit_tiles * layers() : s.stream_workers) * kTileBytes;
  }

  CacheAdvice cache_advice() {
    constexpr int64_t kLargeOutput = 16 << 20;  // elements: more than L2 would keep for a reader
    const auto turn_mask = [](int sharers) { return (1 << (31 - __builtin_clz(sharers | 1))) - 1; };
    const TileSchedule& s = schedule();
    const Problem<L>& p = job().whole;
    const int64_t rows = int64_t(L::kSwap ? p.n : p.m) * L::kLefts,
                  columns = int64_t(L::kSwap ? p.m : p.n) * L::kRights;
    const int first_wave = smaller(s.workers, s.rows * s.columns);
    CacheAdvice advice;
    advice.lookahead_steps = ceil_div(lookahead_ * 1024, L::kStageBytes);
    advice.left_turns = turn_mask(smaller(s.columns, first_wave / s.band));
    advice.right_turns = turn_mask(smaller(s.band, first_wave));
    advice.prefetch = pdl_ && !kInGroups;
    // The larger operand, if no later wave reads it again, should not push the rest out of L2.
    const bool evicts = evict_first_ && L::kBatching == kSingle;
    advice.evict_left = evicts && rows >= columns && s.columns * s.band <= s.workers;
    advice.evict_right = evicts && columns >= rows && s.rows <= s.band;
    advice.evict_output = evict_first_ && int64_t(p.m) * p.n * s.members >= kLargeOutput;
    return advice;
  }

  Status launch_reduction(int layer_count, void* stream) {
    const unsigned blocks =
        schedule().unit_tiles * kTileBytes / L::kWeights / sizeof(float4) / kReduceThreads;
    if constexpr (kInGroups)
      return GEMMERY_OK;  // never split, and never without a step
    else
      return gpu::launch(reduce_partials<L>, {blocks, kReduceThreads, stream, pdl_ != 0},
                         arguments_, layer_count);
  }

  Status encode_maps(typename L::Maps& maps, char* workspace) {
    const Problem<L>& p = job().whole;
    Stack a = stack(p.a[0], job().a_step), b = stack(p.b[0], job().b_step),
          c = stack(p.c, job().c_step);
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
      GEMMERY_TRY(encode_operand_maps<Weights>(maps.up, stack(p.b[1], 0)));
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
    arguments_.reduction = Reduction(reduction_);
    arguments_.partials = reinterpret_cast<float4*>(workspace + partials_offset_);
    arguments_.flags = reinterpret_cast<uint64_t*>(workspace + flags_offset_);
    if (schedule().stream_workers) arguments_.token = fresh_token();
    if constexpr (kRepacks) {
      GEMMERY_TRY(repack_a_.run(job().whole.a[0], job().a_step, workspace, call.stream, pdl_));
      for (int i = 0; i < L::kWeights; ++i)
        GEMMERY_TRY(repack_b_[i].run(job().whole.b[i], job().b_step, workspace, call.stream, pdl_));
    }
    typename L::Maps maps = {};
    GEMMERY_TRY(encode_maps(maps, workspace));
    if constexpr (kInGroups) {
      GEMMERY_TRY(table_.write(job(), maps, workspace, call.stream, pdl_));
      arguments_.table = table_.entries(workspace);
    }

    const bool split = schedule().splits > 1 && !schedule().clustered;
    gpu::Launch how = launch_shape<L>(schedule().workers, call.stream);
    how.overlap_previous = pdl_;
    if (schedule().clustered) how.cluster = split_k_;
    if (split && reduction_ == kAtomic) {
      GEMMERY_TRY_GPU(MemsetAsync(arguments_.partials, 0, partial_bytes(),
                                  static_cast<gpu::Stream>(call.stream)));
      how.overlap_previous = false;  // only a kernel can be overlapped
    }
    GEMMERY_TRY(gpu::launch(gemm_kernel<L>, how, arguments_, maps));
    return split ? launch_reduction(layers(), call.stream) : GEMMERY_OK;
  }

  // The defaults are those of family.py.
  int split_k_ = 1, reduction_ = kTwoStage, order_ = 16, pdl_ = 0, lookahead_ = 96,
      evict_first_ = 0;
  bool multiplies_ = false;
  Arguments<L> arguments_ = {};
  gpu::Repacking<L, kInBatch> repack_a_, repack_b_[L::kWeights];
  struct NoTable {};
  Either<kInGroups, gpu::GroupTable<L, TableEntry<L>>, NoTable> table_;
  WorkspaceLayout workspace_;
  Workers workers_ = {};
  uint64_t partials_offset_ = 0, flags_offset_ = 0;
};

}  // namespace gemmery::hopper
