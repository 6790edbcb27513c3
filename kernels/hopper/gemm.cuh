// The host side: checks a call, plans its schedule and workspace, and launches it.
#pragma once

#include <time.h>

#include "common/cuda/launch.cuh"
#include "common/options.hpp"
#include "hopper/cost.cuh"
#include "hopper/kernel.cuh"
#include "hopper/repack.cuh"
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
  static constexpr int64_t kTileBytes =
      int64_t(L::kClusterSize) * L::kRows * L::kColumns * sizeof(float);
  static constexpr int64_t kMostPartialBytes = 256 << 20;

 public:
  static Status plan(const Call& call, Plan& plan) {
    HopperGemm job;
    GEMMERY_TRY(job.prepare(call));
    plan.workspace_bytes = job.workspace_.bytes();
    if (job.multiplies())
      plan.cost = estimate_microseconds<L>(job.gemm_, job.schedule_, job.partial_bytes_);
    return GEMMERY_OK;
  }

  static Status run(const Call& call) {
    HopperGemm job;
    GEMMERY_TRY(job.prepare(call));
    return job.gemm_.empty() ? GEMMERY_OK : job.launch(call);
  }

 private:
  struct Input {
    Matrix given, readable;  // the latter is a copy in the workspace if `repacked`
    bool repacked;
    uint64_t offset;
  };

  bool multiplies() const { return !gemm_.empty() && gemm_.k > 0; }

  static cuda::Launch launch_shape() {
    cuda::Launch shape;
    shape.threads = L::kThreads;
    shape.shared_bytes = L::kSharedBytes;
    shape.cluster = L::kClusterSize;
    return shape;
  }

  Status prepare(const Call& call) {
    static const char* const reductions[] = {"two_stage", "atomic", "stream_k"};
    const Option options[] = {{"split_k", &split_k_, 1, 256},
                              {"reduction", &reduction_, kTwoStage, kStreamK, reductions},
                              {"order", &order_, 1, 1024},
                              {"pdl", &pdl_, 0, 1},
                              {"lookahead", &lookahead_, 1, 4096},
                              {"evict_first", &evict_first_, 0, 1}};
    GEMMERY_TRY(read_gemm<Config>(call, gemm_));
    GEMMERY_TRY(read_options(call.options, options, sizeof options / sizeof *options));
    if (gemm_.empty()) return GEMMERY_OK;

    static cuda::PerDevice resident_clusters;
    int available;
    GEMMERY_TRY(resident_clusters.get(available, [](int device, int& clusters) {
      return cuda::prepare_persistent(gemm_kernel<L>, launch_shape(), device, clusters);
    }));
    GEMMERY_TRY(plan_schedule(available));
    if (multiplies()) {
      left_ = plan_input(L::kSwap ? gemm_.b : gemm_.a);
      right_ = plan_input(L::kSwap ? gemm_.a : gemm_.b);
    }
    return GEMMERY_OK;
  }

  Status plan_schedule(int available) {
    TileSchedule& s = schedule_;
    s.rows = ceil_div(L::kSwap ? gemm_.n : gemm_.m, L::kRows * L::kClusterRows);
    s.columns = ceil_div(L::kSwap ? gemm_.m : gemm_.n, L::kColumns * L::kClusterColumns);
    s.steps = ceil_div(gemm_.k, L::kDepth);
    s.band = smaller<int>(s.rows, ceil_div(order_, L::kClusterRows));
    const int64_t tiles = int64_t(s.rows) * s.columns;
    if (tiles * split_k_ > INT32_MAX / 2 || int64_t(s.steps) * available > INT32_MAX)
      return fail(GEMMERY_UNSUPPORTED, "tiles: %ld tiles of %d steps are too many", tiles, s.steps);

    s.split(1, available);
    if (split_k_ == 1 || !multiplies()) return GEMMERY_OK;
    if (split_k_ > s.steps)
      return fail(GEMMERY_UNSUPPORTED, "split_k: K has only %d steps of %d", s.steps, L::kDepth);
    if (reduction_ == kStreamK) {
      s.stream(split_k_, available);
      partial_bytes_ = s.stream_workers * kTileBytes;
      flags_offset_ =
          workspace_.add(s.stream_workers * L::kClusterSize * L::kTeamWarps * sizeof(uint64_t));
    } else {
      s.split(split_k_, available);
      partial_bytes_ = tiles * layers() * kTileBytes;
      if (partial_bytes_ > kMostPartialBytes)
        return fail(GEMMERY_UNSUPPORTED,
                    "split_k: the partial sums would take %ld MiB, and the most is %ld",
                    partial_bytes_ >> 20, kMostPartialBytes >> 20);
    }
    partials_offset_ = workspace_.add(partial_bytes_);
    return GEMMERY_OK;
  }

  CacheAdvice cache_advice(int rows, int columns) const {
    constexpr int64_t kLargeOutput = 16 << 20;  // elements: more than L2 would keep for a reader
    const auto turn_mask = [](int sharers) { return (1 << (31 - __builtin_clz(sharers | 1))) - 1; };
    const TileSchedule& s = schedule_;
    const int first_wave = smaller(s.workers, s.rows * s.columns);
    CacheAdvice advice;
    advice.lookahead_steps = ceil_div(lookahead_ * 1024, L::kStageBytes);
    advice.left_turns = turn_mask(smaller(s.columns, first_wave / s.band));
    advice.right_turns = turn_mask(smaller(s.band, first_wave));
    advice.prefetch = pdl_;
    // The larger operand, if no later wave reads it again, should not push the rest out of L2.
    advice.evict_left = evict_first_ && rows >= columns && s.columns * s.band <= s.workers;
    advice.evict_right = evict_first_ && columns >= rows && s.rows <= s.band;
    advice.evict_output = evict_first_ && gemm_.m * gemm_.n >= kLargeOutput;
    return advice;
  }

  int layers() const { return reduction_ == kAtomic ? 1 : schedule_.splits; }

  Input plan_input(const Matrix& matrix) {
    Input input = {matrix, matrix, !tma_can_address(matrix), 0};
    if (input.repacked) {
      input.readable.pitch = round_up(matrix.length, matrix.length < kLine ? 8 : kLine);
      input.offset = workspace_.add(matrix.lines * input.readable.pitch * sizeof(uint16_t));
    }
    return input;
  }

  Status make_readable(Input& input, char* workspace, void* stream) const {
    if (!input.repacked) return GEMMERY_OK;
    input.readable.data = reinterpret_cast<uint16_t*>(workspace + input.offset);
    const unsigned blocks = ceil_div(input.given.lines * input.readable.pitch / 8, kRepackThreads);
    return cuda::launch(repack<L>, {blocks, kRepackThreads, stream, pdl_ != 0}, input.given,
                        input.readable);
  }

  Status launch_reduction(const Arguments& arguments, int layer_count, void* stream) const {
    const unsigned blocks = schedule_.unit_tiles * kTileBytes / sizeof(float4) / kReduceThreads;
    return cuda::launch(reduce_partials<L>, {blocks, kReduceThreads, stream, pdl_ != 0}, arguments,
                        layer_count);
  }

  Status launch(const Call& call) {
    char* workspace = nullptr;
    GEMMERY_TRY(workspace_.locate(call, workspace));
    Arguments arguments = {};
    arguments.schedule = schedule_;
    arguments.rows = L::kSwap ? gemm_.n : gemm_.m;
    arguments.columns = L::kSwap ? gemm_.m : gemm_.n;
    arguments.c = gemm_.c;
    arguments.alpha = gemm_.alpha;
    arguments.beta = gemm_.beta;
    if (!multiplies()) return launch_reduction(arguments, 0, call.stream);

    // A store that ends inside a 16-byte unit is left to ordinary instructions.
    arguments.c_by_tma = tma_can_address(gemm_.c) && gemm_.n % 8 == 0;
    arguments.cache = cache_advice(arguments.rows, arguments.columns);
    arguments.reduction = Reduction(reduction_);
    arguments.partials = reinterpret_cast<float4*>(workspace + partials_offset_);
    arguments.flags = reinterpret_cast<uint64_t*>(workspace + flags_offset_);
    if (schedule_.stream_workers) arguments.token = fresh_token();

    GEMMERY_TRY(make_readable(left_, workspace, call.stream));
    GEMMERY_TRY(make_readable(right_, workspace, call.stream));
    TensorMaps maps = {};
    TensorMapEncoder encoder;
    GEMMERY_TRY(encoder.open());
    GEMMERY_TRY(encoder.encode_operand<typename L::Left>(maps.left, left_.readable));
    GEMMERY_TRY(encoder.encode_operand<typename L::Right>(maps.right, right_.readable));
    maps.c = maps.left.slice;  // all are prefetched, so none may be invalid
    if (arguments.c_by_tma)
      GEMMERY_TRY(encoder.encode(maps.c, gemm_.c, L::kChunkLines, L::kChunkLength));

    const bool split = schedule_.splits > 1;
    cuda::Launch how = launch_shape();
    how.blocks = schedule_.workers * L::kClusterSize;
    how.stream = call.stream;
    how.overlap_previous = pdl_;
    if (split && reduction_ == kAtomic) {
      GEMMERY_TRY_CUDA(cudaMemsetAsync(arguments.partials, 0, partial_bytes_,
                                       static_cast<cudaStream_t>(call.stream)));
      how.overlap_previous = false;  // only a kernel can be overlapped
    }
    GEMMERY_TRY(cuda::launch(gemm_kernel<L>, how, arguments, maps));
    return split ? launch_reduction(arguments, layers(), call.stream) : GEMMERY_OK;
  }

  // The defaults are those of family.py.
  int split_k_ = 1, reduction_ = kTwoStage, order_ = 16, pdl_ = 0, lookahead_ = 96,
      evict_first_ = 0;
  Gemm gemm_;
  TileSchedule schedule_;
  Input left_, right_;
  WorkspaceLayout workspace_;
  int64_t partial_bytes_ = 0;
  uint64_t partials_offset_ = 0, flags_offset_ = 0;
};

}  // namespace gemmery::hopper
