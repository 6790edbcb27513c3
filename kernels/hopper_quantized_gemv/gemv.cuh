// The host side: checks a call, estimates its time, and launches the kernel. No workspace is used.
#pragma once

#include "common/options.hpp"
#include "hopper_quantized_gemv/kernel.cuh"

namespace gemmery::hopper_quantized_gemv {

template <class C>
class Gemv {
 public:
  static Status plan(const Call& call, Plan& plan) {
    Gemv gemv;
    GEMMERY_TRY(gemv.prepare(call));
    plan.cost = gemv.estimate_microseconds();
    return GEMMERY_OK;
  }

  static Status run(const Call& call) {
    Gemv gemv;
    GEMMERY_TRY(gemv.prepare(call));
    return gemv.job_.empty() ? GEMMERY_OK : gemv.launch(call.stream);
  }

 private:
  Status prepare(const Call& call) {
    GEMMERY_TRY(job_.read(call));
    GEMMERY_TRY(options_.read(call));
    const Problem<C>& p = job_.whole;
    if (p.empty()) return GEMMERY_OK;
    if (p.m > C::kTokens)
      return fail(GEMMERY_UNSUPPORTED, "tokens: this kernel takes at most %d, and there are %d",
                  C::kTokens, p.m);
    if (p.k && !p.a[0].starts_aligned(8))
      return fail(GEMMERY_UNSUPPORTED,
                  "alignment: this kernel needs tokens that start on 16 bytes");
    return GEMMERY_OK;
  }

  unsigned blocks() const { return ceil_div(job_.whole.n, C::kRows); }

  // The rates are an H100's, in bytes for each microsecond. Every block reads all the tokens.
  float estimate_microseconds() const {
    constexpr float kLaunch = 2, kMemoryRate = 2.7e6, kSmRate = 40e3, kTokenRate = 8e6;
    constexpr int kSms = 132;
    const Problem<C>& p = job_.whole;
    const float block_bytes = float(p.k) / packed::kRecordDepth * C::Weights::kRecordBytes *
                              C::kBs * C::kRows / packed::kTileRows;
    const float weights =
        block_bytes * larger(blocks() / kMemoryRate, ceil_div(blocks(), kSms) / kSmRate);
    return kLaunch + weights + 2.f * p.m * p.k * blocks() / kTokenRate;
  }

  Status launch(void* stream) const {
    gpu::Launch how = {blocks(), 32 * C::kWarps, stream, options_.pdl != 0};
    how.shared_bytes = Layout<C>::shared_bytes(job_.whole.m);
    if (how.shared_bytes > 48 << 10) GEMMERY_TRY(allow_shared_memory(stream));
    return gpu::launch(gemv_kernel<C>, how, {job_.whole, job_.scalars});
  }

  static Status allow_shared_memory(void* stream) {
    static gpu::PerContext allowed;
    gpu::Context context;
    GEMMERY_TRY(gpu::find_context(stream, context));
    int done;
    return allowed.get(context, done, [](const gpu::Context& context, int& done) {
      done = 1;
      return gpu::allow_shared_memory(reinterpret_cast<const void*>(gemv_kernel<C>), context.device,
                                      Layout<C>::shared_bytes(C::kTokens));
    });
  }

  Job<C> job_;
  typename C::Options options_;
};

}  // namespace gemmery::hopper_quantized_gemv
