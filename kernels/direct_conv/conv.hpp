// Each thread sums whole outputs, and neighbouring threads take neighbouring channels.
#pragma once

#include "common/conv.hpp"
#include "common/gpu/launch.hpp"
#include "common/options.hpp"

namespace gemmery::direct_conv {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads) conv_kernel(const Conv conv) {
  constexpr typename Config::Element type = {};
  const int64_t count = int64_t(conv.pixels()) * conv.channels();
  for (int64_t index = int64_t(blockIdx.x) * Config::kThreads + threadIdx.x; index < count;
       index += int64_t(gridDim.x) * Config::kThreads) {
    const int pixel = index / conv.channels(), channel = index % conv.channels();
    const int line = pixel / conv.across.outputs, column = pixel % conv.across.outputs;
    const int image = line / conv.down.outputs, row = line % conv.down.outputs;
    float value = conv.sum<typename Config::Element>(image, row, column, channel);
    ops::Activation::apply<1>(conv.activation, &value);
    if (conv.residual.data) value += widen(type, conv.residual.at(image, row, column)[channel]);
    conv.out.at(image, row, column)[channel] = narrow(type, value);
  }
}

template <class Config, class Arguments>
struct DirectConv {
  static Status plan(const Arguments& arguments, const Call& call, Plan& plan) {
    constexpr float kProductRate = 1e6, kLoadMicroseconds = 0.05;
    Conv conv;
    GEMMERY_TRY(conv.read(arguments));
    plan.cost = 3 + conv.products() / kProductRate + kLoadMicroseconds * conv.taps() * conv.inputs;
    return read_options(call.options, nullptr, 0);
  }

  static Status run(const Arguments& arguments, const Call& call) {
    constexpr int64_t kMostBlocks = 1 << 20;
    Conv conv;
    GEMMERY_TRY(conv.read(arguments));
    const int64_t blocks = ceil_div(int64_t(conv.pixels()) * conv.channels(), Config::kThreads);
    return gpu::launch(conv_kernel<Config>,
                       {unsigned(smaller(blocks, kMostBlocks)), Config::kThreads, call.stream},
                       conv);
  }
};

}  // namespace gemmery::direct_conv
