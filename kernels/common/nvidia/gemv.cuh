// A product for a few tokens, with little fixed cost. A block computes a few rows of the weight for
// all the tokens, and its warps share out K. Each warp loads its weights straight into registers,
// so there is no barrier to set up, no tensor map to fetch, no workspace, and no wait for another
// warp until the end. The blocks of all of a call's projections are in one launch.
//
// A family's `Warp` multiplies one warp's share. `gemv_kernel` and `Gemv` show how it is called.
#pragma once

#include "common/epilogue.hpp"
#include "common/gpu/launch.hpp"
#include "common/nvidia/ptx.cuh"
#include "common/options.hpp"
#include "common/projections.hpp"

namespace gemmery::gemv {

template <class C>
struct Arguments {
  unsigned first_blocks[Projections<C>::kMost];  // of each projection; past the grid if absent
  int lookahead_bytes;
  Projections<C> projections;
};

// The warps' partial sums, which lie in shared memory as (warp, token, weight, row).
template <class C>
struct Partials {
  float* data;
  int tokens;

  static int bytes(int tokens) { return C::kWarps * tokens * C::kBs * C::kRows * sizeof(float); }

  GEMMERY_DEVICE float& at(int warp, int token, int weight, int row) const {
    return data[((warp * tokens + token) * C::kBs + weight) * C::kRows + row];
  }
};

// Adds the partial sums in a fixed order, so that every run gives the same bits.
template <class C>
GEMMERY_DEVICE void reduce_and_finish(const Problem<C>& p, const Scalars& scalars, int first_row,
                                      Partials<C> partials) {
#pragma unroll 1
  for (unsigned output = threadIdx.x; output < p.m * C::kRows; output += 32 * C::kWarps) {
    const int token = output / C::kRows, row = output % C::kRows;
    float totals[C::kBs] = {};
    GEMMERY_UNROLL
    for (int warp = 0; warp < C::kWarps; ++warp) {
      GEMMERY_UNROLL
      for (int i = 0; i < C::kBs; ++i) totals[i] += partials.at(warp, token, i, row);
    }
    if (first_row + row < p.n) finish<1>(p, scalars, scalars.alpha, token, first_row + row, totals);
  }
}

template <class C, class Warp>
__global__ void __launch_bounds__(32 * C::kWarps)
    gemv_kernel(const __grid_constant__ Arguments<C> arguments) {
  extern __shared__ __align__(16) char shared[];
  int member = 0, block = blockIdx.x;
  GEMMERY_UNROLL
  for (int i = 1; i < Projections<C>::kMost; ++i)
    if (blockIdx.x >= arguments.first_blocks[i])
      member = i, block = blockIdx.x - arguments.first_blocks[i];
  // The members share their tokens, and the first one's fields need no indexed load.
  const Problem<C>&first = arguments.projections.members[0],
        &own = arguments.projections.members[member];
  Warp warp(first, own, block * C::kRows, __shfl_sync(~0u, threadIdx.x / 32, 0), shared);
  // A prefetch is safe while the previous kernel still writes, since every write passes through L2.
  if (arguments.lookahead_bytes && ptx::elect_one())
    warp.prefetch(arguments.lookahead_bytes / C::kWarps);
  __syncwarp();
  gpu::wait_for_previous_grid();
  gpu::launch_next_grid();
  warp.multiply();
  const Partials<C> partials = {reinterpret_cast<float*>(shared + Warp::shared_bytes(first.m)),
                                first.m};
  warp.store(partials);
  __syncthreads();
  reduce_and_finish(own, arguments.projections.scalars, block * C::kRows, partials);
}

// The host side: checks a call, estimates its time, and launches the kernel.
template <class C, class Warp>
class Gemv {
 public:
  static constexpr bool kTakesProjections = true;

  static Status plan(const Call& call, Plan& plan) {
    Gemv gemv;
    GEMMERY_TRY(gemv.prepare(call));
    plan.cost = gemv.estimate_microseconds();
    plan.operands_per_output = Problem<C>::kOperands;
    return GEMMERY_OK;
  }

  static Status run(const Call& call) {
    Gemv gemv;
    GEMMERY_TRY(gemv.prepare(call));
    return gemv.blocks_ ? gemv.launch(call.stream) : GEMMERY_OK;
  }

 private:
  const Problem<C>& first() const { return arguments_.projections.members[0]; }

  Status prepare(const Call& call) {
    GEMMERY_TRY(arguments_.projections.read(call));
    GEMMERY_TRY(options_.read(call));
    arguments_.lookahead_bytes = options_.lookahead * 1024;
    for (int i = 0; i < Projections<C>::kMost; ++i) {
      const Problem<C>& p = arguments_.projections.members[i];
      arguments_.first_blocks[i] = i < arguments_.projections.count ? blocks_ : UINT32_MAX;
      if (i >= arguments_.projections.count || p.empty()) continue;
      GEMMERY_TRY(check(p));
      blocks_ += ceil_div(p.n, C::kRows);
    }
    return GEMMERY_OK;
  }

  static Status check(const Problem<C>& p) {
    if (p.m > C::kTokens)
      return fail(GEMMERY_UNSUPPORTED, "tokens: this kernel takes at most %d, and there are %d",
                  C::kTokens, p.m);
    if (p.k && !p.a[0].starts_aligned(8))
      return fail(GEMMERY_UNSUPPORTED,
                  "alignment: this kernel needs tokens that start on 16 bytes");
    return Warp::check(p);
  }

  // The rates are an H100's, in bytes for each microsecond. Every block reads all the tokens.
  float estimate_microseconds() const {
    constexpr float kLaunch = 2, kMemoryRate = 2.7e6, kSmRate = 40e3, kTokenRate = 8e6;
    constexpr int kSms = 132;
    const float block_bytes = Warp::kBytesPerWeight * first().k * C::kBs * C::kRows;
    // Unpacking a weight takes an SM as long as loading a byte.
    const float unpacked = Warp::unpacked_in_row(first().k);
    const float sm_bytes = larger(block_bytes, unpacked * C::kBs * C::kRows);
    const float weights =
        larger(block_bytes * blocks_ / kMemoryRate, sm_bytes * ceil_div(blocks_, kSms) / kSmRate);
    return kLaunch + weights + 2.f * first().m * first().k * blocks_ / kTokenRate;
  }

  static int shared_bytes(int tokens) {
    return Warp::shared_bytes(tokens) + Partials<C>::bytes(tokens);
  }

  Status launch(void* stream) const {
    gpu::Launch how = {blocks_, 32 * C::kWarps, stream, options_.pdl != 0};
    how.shared_bytes = shared_bytes(first().m);
    if (how.shared_bytes > 48 << 10) GEMMERY_TRY(allow_shared_memory(stream));
    return gpu::launch(gemv_kernel<C, Warp>, how, arguments_);
  }

  static Status allow_shared_memory(void* stream) {
    static gpu::PerContext allowed;
    gpu::Context context;
    GEMMERY_TRY(gpu::find_context(stream, context));
    int done;
    return allowed.get(context, done, [](const gpu::Context& context, int& done) {
      done = 1;
      return gpu::allow_shared_memory(reinterpret_cast<const void*>(gemv_kernel<C, Warp>),
                                      context.device, shared_bytes(C::kTokens));
    });
  }

  Arguments<C> arguments_ = {};
  typename C::Options options_;
  unsigned blocks_ = 0;
};

}  // namespace gemmery::gemv
