// The host side: checks a call, plans its grid and workspace, and launches it.
#pragma once

#include "common/gpu/tile_gemm/kernel.hpp"
#include "common/options.hpp"

namespace gemmery::tile {

template <class Config>
class TileGemm {
  using B = Block<Config>;
  using Repacking = gpu::Repacking<B, B::kBatching == kBatched>;
  static constexpr bool kInGroups = B::kBatching == kGrouped;
  static constexpr int kPerVector = 16 / B::kElementBytes;
  static constexpr int64_t kMostPartialBytes = 256 << 20;
  // The pad flag of an operand's contiguous side also lets it be repacked.
  static constexpr bool kRepacksA =
      !kInGroups && !B::kStreamed && (B::kRowMajorA ? B::kPadK : B::kPadM);
  static constexpr bool kRepacksB =
      !kInGroups && !B::kShuffledN && (B::kRowMajorB ? B::kPadN : B::kPadK);

 public:
  static Status plan(const Call& call, Plan& plan) {
    TileGemm gemm;
    GEMMERY_TRY(gemm.prepare(call, nullptr));
    plan.workspace_bytes = gemm.workspace_.bytes();
    gemm.job().describe(plan);
    if (!gemm.idle_) plan.cost = gemm.estimate();
    return GEMMERY_OK;
  }

  static Status run(const Call& call) {
    TileGemm gemm;
    GEMMERY_TRY(gemm.prepare(call, call.stream));
    return gemm.idle_ ? GEMMERY_OK : gemm.launch(call);
  }

 private:
  Job<B>& job() { return arguments_.job; }

  static gpu::Launch launch_shape() {
    gpu::Launch shape;
    shape.threads = B::kThreads;
#ifndef __HIP__
    shape.shared_bytes = B::kSharedBytes;
#endif
    return shape;
  }

  static Status count_resident_blocks(const gpu::Context& context, int& blocks) {
    const gpu::Launch shape = launch_shape();
    const void* const kernel = reinterpret_cast<const void*>(gemm_kernel<B>);
    GEMMERY_TRY(gpu::allow_shared_memory(kernel, context.device, shape.shared_bytes));
    GEMMERY_TRY_GPU(OccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, shape.threads,
                                                              shape.shared_bytes));
    return blocks ? GEMMERY_OK : fail(GEMMERY_UNSUPPORTED, "occupancy: no block fits on this GPU");
  }

  Status prepare(const Call& call, void* stream) {
    GEMMERY_TRY(job().read(call, B::kTileM));
    GEMMERY_TRY(options_.read(call));
    arguments_.chiplets = options_.chiplets ? options_.chiplets : B::kChiplets;
    if (job().empty()) return GEMMERY_OK;
    arguments_.outputs_in_runs = job().c_step % kOutputRun == 0;
    for (int i = 0; i < job().known_count(); ++i) GEMMERY_TRY(plan_operands(job().known(i)));
    if (!B::kPadN && !arguments_.outputs_in_runs)
      return fail(
          GEMMERY_UNSUPPORTED,
          "alignment: without pad_n, the output's rows must start at multiples of %d elements",
          kOutputRun);

    // The grid is for the context's SMs. The estimate is for the device's, so that a release
    // chooses the same kernel in every context.
    static gpu::PerContext resident_blocks;
    gpu::Context context;
    GEMMERY_TRY(gpu::find_context(stream, context));
    GEMMERY_TRY(resident_blocks.get(context, resident_, count_resident_blocks));
    GEMMERY_TRY(gpu::count_multiprocessors(device_sms_));
    if constexpr (B::kStreamed) {
      GEMMERY_TRY(job().streaming.spare(context.sms, 1, 1));
      GEMMERY_TRY(gpu::ticks_a_millisecond(arguments_.ticks_a_ms));
      // Two blocks to an SM would be spread over all of them, and leave none free.
      if (job().streaming.free_multiprocessors) resident_ = 1;
    }
    const int most_blocks = options_.blocks ? options_.blocks : INT32_MAX;
    return plan_schedule(B::kPersistent ? smaller(most_blocks, context.sms * resident_)
                                        : INT32_MAX);
  }

  static Status check_side(const char* flag, bool ragged, char side, int size, int tile) {
    if (ragged || size % tile == 0) return GEMMERY_OK;
    return fail(GEMMERY_UNSUPPORTED, "%s: it is off, and %c = %d is no multiple of the tile's %d",
                flag, side, size, tile);
  }

  Status plan_operands(const Problem<B>& p) {
    if (p.empty()) return GEMMERY_OK;
    GEMMERY_TRY(check_side("pad_m", B::kRaggedM, 'M', p.m, B::kTileM));
    GEMMERY_TRY(check_side("pad_n", B::kPadN, 'N', p.n, B::kTileN));
    GEMMERY_TRY(check_side("pad_k", B::kRaggedK, 'K', p.k, B::kTileK));
    arguments_.outputs_in_runs &= outputs_in_runs(p, kOutputRun);
    depth_ = larger(depth_, p.k);
    if (p.k == 0) return GEMMERY_OK;
    if (B::kShuffledN && int64_t(p.k) * B::kShuffledN > INT32_MAX)
      return fail(GEMMERY_UNSUPPORTED, "extent: K = %d is too deep for a preshuffled B", p.k);
    for (int i = 0; i < B::kAs; ++i)
      GEMMERY_TRY(plan_input(p.a[i], job().a_step, "A", kRepacksA, repack_a_[i]));
    for (int i = 0; i < B::kBs; ++i)
      GEMMERY_TRY(plan_input(p.b[i], job().b_step, "B", kRepacksB, repack_b_[i]));
    return GEMMERY_OK;
  }

  Status plan_input(const MatrixOf<typename B::Element>& matrix, int64_t step, const char* name,
                    bool may_repack, Repacking& repacking) {
    // A tile's loads have 32-bit offsets, in vectors.
    const int64_t lines =
        smaller<int64_t>(matrix.lines, larger(larger(B::kTileM, B::kTileN), B::kTileK));
    const bool near = lines * matrix.pitch / kPerVector < UINT32_MAX;
    if (near && matrix.in_whole_runs(kPerVector) && step % kPerVector == 0) return GEMMERY_OK;
    if (!may_repack || lines * (matrix.length + 128) / kPerVector >= UINT32_MAX)
      return fail(
          GEMMERY_UNSUPPORTED,
          "alignment: this kernel needs each line of %s to start and end on 16 bytes, and a "
          "tile's lines within 64 GB",
          name);
    repacking.plan(matrix, job().members, step, workspace_);
    return GEMMERY_OK;
  }

  Status plan_schedule(int available) {
    TileSchedule& s = arguments_.schedule;
    s.steps = ceil_div(depth_, B::kTileK);
    if (s.steps == 0) options_.split_k = 1;
    if ((kInGroups || B::kStreamed) && options_.split_k > 1)
      return fail(GEMMERY_UNSUPPORTED, "split_k: grouped and streamed GEMMs are not split");
    if constexpr (kInGroups) {
      GEMMERY_TRY(table_.plan(job(), {B::kTileM, B::kTileN, B::kTileK, options_.order}, workspace_,
                              units_));
      s.workers = smaller<int64_t>(units_, available);
    } else {
      const Problem<B>& p = job().whole;
      s.rows = ceil_div(p.m, B::kTileM), s.columns = ceil_div(p.n, B::kTileN);
      s.members = job().members, s.band = smaller(s.rows, options_.order);
      // HIP counts a grid's threads in 32 bits.
      const double units = double(s.rows) * s.columns * s.members * options_.split_k;
      if (units > (B::kPersistent ? INT32_MAX / 2 : UINT32_MAX / B::kThreads))
        return fail(GEMMERY_UNSUPPORTED, "tiles: %.0f are too many", units);
      s.split(options_.split_k, available);
      units_ = s.units();
      if (options_.split_k > 1) GEMMERY_TRY(plan_partials(s.steps));
    }
    idle_ = units_ == 0;
    return GEMMERY_OK;
  }

  Status plan_partials(int steps) {
    if (options_.split_k > steps)
      return fail(GEMMERY_UNSUPPORTED, "split_k: K has only %d steps of %d", steps, B::kTileK);
    partial_bytes_ = arguments_.partial_index(options_.split_k, 0, 0) * sizeof(float);
    if (partial_bytes_ > kMostPartialBytes)
      return fail(GEMMERY_UNSUPPORTED,
                  "split_k: the partial sums would take %ld MiB, and the most is %ld",
                  partial_bytes_ >> 20, kMostPartialBytes >> 20);
    partials_offset_ = workspace_.add(partial_bytes_);
    return GEMMERY_OK;
  }

  // Estimates the cycles of the busiest SM's products and loads.
  float estimate() const {
    constexpr float kStep =
        B::kTileK * (B::kTileM * B::kTileN / 1024.f + (B::kTileM + B::kTileN) / 32.f);
    const float steps = ceil_div(arguments_.schedule.steps, options_.split_k) + 2;
    return 5000 + ceil_div(units_, device_sms_) * steps * kStep + partial_bytes_ / 500.f;
  }

  Status launch(const Call& call) {
    char* workspace = nullptr;
    GEMMERY_TRY(workspace_.locate(call, workspace));
    Problem<B>& p = job().whole;
    if constexpr (kRepacksA)
      for (int i = 0; i < B::kAs; ++i)
        GEMMERY_TRY(repack_a_[i].run(p.a[i], job().a_step, workspace, call.stream, false));
    if constexpr (kRepacksB)
      for (int i = 0; i < B::kBs; ++i)
        GEMMERY_TRY(repack_b_[i].run(p.b[i], job().b_step, workspace, call.stream, false));
    if constexpr (kInGroups) {
      GEMMERY_TRY(table_.write(job(), {}, workspace, call.stream, false));
      arguments_.table = table_.entries(workspace);
    }
    if (partial_bytes_)
      arguments_.partials = reinterpret_cast<float*>(workspace + partials_offset_);
    gpu::Launch how = launch_shape();
    how.blocks = arguments_.schedule.workers;
    how.stream = call.stream;
    GEMMERY_TRY(gpu::launch(gemm_kernel<B>, how, arguments_));
    if constexpr (!kInGroups && !B::kStreamed) {
      const unsigned blocks =
          ceil_div(partial_bytes_ / options_.split_k / 4 / kOutputRun, kReduceThreads);
      if (blocks)
        return gpu::launch(reduce_partials<B>, {blocks, kReduceThreads, call.stream}, arguments_);
    }
    return GEMMERY_OK;
  }

  typename Config::Options options_;
  bool idle_ = true;
  int device_sms_, resident_, depth_ = 0;
  int64_t units_, partial_bytes_ = 0;
  uint64_t partials_offset_;
  Arguments<B> arguments_ = {};
  Repacking repack_a_[B::kAs], repack_b_[B::kBs];
  gpu::GroupTable<B, TableEntry<B>> table_;
  WorkspaceLayout workspace_;
};

}  // namespace gemmery::tile
