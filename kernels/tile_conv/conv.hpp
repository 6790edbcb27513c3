// A convolution as a batch of linear layers, one for each group, with a block for each tile.
#pragma once

#include "common/gpu/padded_images.hpp"
#include "common/gpu/tile_gemm/epilogue.hpp"
#include "common/gpu/tile_gemm/mainloop.hpp"
#include "common/options.hpp"
#include "tile_conv/depthwise.hpp"
#include "tile_conv/direct.hpp"
#include "tile_conv/window_operand.hpp"

namespace gemmery::tile_conv {

template <class Element>
struct GroupsOfLayers : PlainGemm<Element, true, false> {
  using Op = ops::Activation;
  static constexpr Layer kLayer = kLinear;
  static constexpr Batching kBatching = kBatched;
  static constexpr Pipeline kPipeline = kCompv3;
  static constexpr int kDs = 2, kWarpsM = 2, kWarpsN = 2, kWarpTileSide = 32, kWarpTileK = 16;
  static constexpr int kBlocksPerUnit = 1, kBuffers = 1, kPrefetch = 2, kShuffleColumns = 32;
  static constexpr bool kPadM = true, kPadN = true, kPadK = true;
  static constexpr bool kInterwave = false, kPromotesSteps = false;
};

template <class B>
__global__ void __launch_bounds__(B::kThreads)
    conv_kernel(const Arguments<B> arguments, const Windows windows) {
#ifdef __HIP__
  __shared__ __attribute__((aligned(128))) char shared[B::kSharedBytes];
#else
  extern __shared__ __align__(128) char shared[];
#endif
  Work work;
  WorkQueue<true>(arguments.schedule, blockIdx.x).next(work);
  const Problem<B> problem = arguments.job.member(work.member);
  const int row = work.row * B::kTileM, column = work.column * B::kTileN;
  typename B::Accumulators accumulators = {};
  Mainloop<B, WindowOperand<B>>(problem, work, row, column, 1, shared, accumulators, windows,
                                work.member)
      .run();
  __syncthreads();  // The main loop has left shared memory.
  Epilogue<B>(arguments, problem, work, false).run(accumulators, row, column, shared);
}

template <class Config, class Given>
class TileConv {
  using B = Block<Config>;

 public:
  static Status plan(const Given& given, const Call& call, Plan& plan) {
    TileConv conv;
    int sms;
    GEMMERY_TRY(conv.prepare(given, call));
    GEMMERY_TRY(gpu::count_multiprocessors(sms));
    plan.workspace_bytes = conv.is_direct_ ? 0 : conv.workspace_.bytes();
    plan.cost = conv.estimate_microseconds(sms);
    return GEMMERY_OK;
  }

  static Status run(const Given& given, const Call& call) {
    TileConv conv;
    GEMMERY_TRY(conv.prepare(given, call));
    if (Depthwise::suits(conv.conv_)) return launch_depthwise<B>(conv.conv_, call.stream);
    return conv.is_direct_ ? launch_direct<B>(conv.conv_, call.stream) : conv.launch(call);
  }

 private:
  Status prepare(const Given& given, const Call& call) {
    GEMMERY_TRY(conv_.read(given));
    is_direct_ = plan_product() != GEMMERY_OK;
    return read_options(call.options, nullptr, 0);
  }

  Status plan_product() {
    constexpr int64_t kDeepest = 1 << 24;  // A tile's loads of B have 32-bit offsets.
    const Conv& c = conv_;
    const int channels = round_up(c.inputs, 8);
    const int64_t depth = int64_t(c.taps()) * channels;
    if ((c.groups > 1 && c.inputs < 8) || depth > kDeepest || !c.down.size || !c.across.size)
      return GEMMERY_UNSUPPORTED;
    Job<B>& job = arguments_.job;
    Problem<B>& p = job.whole;
    GEMMERY_TRY(c.as_matrix(c.out, p.c));
    GEMMERY_TRY(c.as_matrix(c.residual, p.d[kResidual]));
    p.d[kBias] = {const_cast<uint16_t*>(c.bias), 1, c.outputs, 0};
    p.m = c.pixels(), p.n = c.outputs, p.k = depth;
    job.members = c.groups, job.c_step = p.n, job.scalars = {1, 0, 1, c.activation};
    arguments_.outputs_in_runs = outputs_in_runs(p, kOutputRun);

    x_ = c.x, weight_ = c.weight;
    if (!x_.aligned() || channels != c.inputs)
      GEMMERY_TRY(x_copy_.plan(x_, gpu::padding_of_x(c, channels), workspace_));
    if (!weight_.aligned() || channels != c.inputs || weight_.pixel_stride != channels ||
        weight_.row_stride != c.across.taps * channels || weight_.image_stride > kDeepest)
      GEMMERY_TRY(weight_copy_.plan(weight_, gpu::padding_of_weight(c, channels), workspace_));

    TileSchedule& s = arguments_.schedule;
    s.rows = ceil_div(p.m, B::kTileM), s.columns = ceil_div(p.n, B::kTileN), s.members = c.groups;
    s.steps = ceil_div(depth, B::kTileK), s.band = smaller(s.rows, 8);
    // HIP counts a grid's threads in 32 bits.
    if (double(s.rows) * s.columns * s.members > UINT32_MAX / B::kThreads)
      return GEMMERY_UNSUPPORTED;
    s.split(1, INT32_MAX);
    return GEMMERY_OK;
  }

  // The rates are an H100's.
  float estimate_microseconds(int sms) const {
    constexpr float kDirectRate = 3e5, kStep = B::kTileK * (B::kTileM + B::kTileN) / 2.5e4f;
    if (Depthwise::suits(conv_))
      return 3 + 0.3f * conv_.taps() + conv_.products() / 6e6f + conv_.bytes() / 5e6f;
    if (is_direct_) return 3 + conv_.products() / kDirectRate + 0.05f * conv_.taps() * conv_.inputs;
    const TileSchedule& s = arguments_.schedule;
    return 3 + (ceil_div(s.workers, sms) + 1) * (s.steps + 4) * kStep + conv_.bytes() / 4e6f +
           x_copy_.estimate_microseconds() + weight_copy_.estimate_microseconds();
  }

  Status launch(const Call& call) {
    const Conv& c = conv_;
    char* workspace = nullptr;
    GEMMERY_TRY(workspace_.locate(call, workspace));
    GEMMERY_TRY(weight_copy_.run(weight_, workspace, call.stream, false));
    GEMMERY_TRY(x_copy_.run(x_, workspace, call.stream, false));
    Problem<B>& p = arguments_.job.whole;
    p.b[0] = {weight_.data, p.n, p.k, weight_.image_stride};
    arguments_.job.b_step = p.n * weight_.image_stride;
    const int tap_vectors = ceil_div(c.inputs, 8);
    const Windows windows = {x_,
                             c.down,
                             c.across,
                             tap_vectors,
                             Divisor::of(c.across.outputs),
                             Divisor::of(c.down.outputs),
                             Divisor::of(tap_vectors),
                             Divisor::of(c.across.taps)};
    gpu::Launch how = {unsigned(arguments_.schedule.workers), B::kThreads, call.stream};
#ifndef __HIP__
    how.shared_bytes = B::kSharedBytes;
#endif
    return gpu::launch(conv_kernel<B>, how, arguments_, windows);
  }

  Conv conv_;
  bool is_direct_;
  Arguments<B> arguments_ = {};
  Images x_, weight_;  // or their copies
  gpu::PaddedImages<B> x_copy_, weight_copy_;
  WorkspaceLayout workspace_;
};

}  // namespace gemmery::tile_conv
