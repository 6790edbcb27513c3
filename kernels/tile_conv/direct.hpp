// The kernel for any other call, such as one with narrow groups. Each thread sums whole
// outputs, and neighbouring threads take neighbouring channels.
#pragma once

#include "common/conv.hpp"
#include "common/gpu/launch.hpp"

namespace gemmery::tile_conv {

constexpr int kDirectThreads = 256;

template <class Config>
__global__ void __launch_bounds__(kDirectThreads) direct_kernel(const Conv conv, int blocks) {
  constexpr typename Config::Element type = {};
  const int64_t count = int64_t(conv.pixels()) * conv.channels();
  for (int64_t index = int64_t(blockIdx.x) * kDirectThreads + threadIdx.x; index < count;
       index += blocks * kDirectThreads) {
    const int pixel = index / conv.channels(), channel = index % conv.channels();
    const int line = pixel / conv.across.outputs, column = pixel % conv.across.outputs;
    const int image = line / conv.down.outputs, row = line % conv.down.outputs;
    float value = conv.sum<typename Config::Element>(image, row, column, channel);
    ops::Activation::apply<1>(conv.activation, &value);
    if (conv.residual.data) value += widen(type, conv.residual.at(image, row, column)[channel]);
    conv.out.at(image, row, column)[channel] = narrow(type, value);
  }
}

template <class Config>
Status launch_direct(const Conv& conv, void* stream) {
  constexpr int64_t kMostBlocks = 1 << 20;
  const unsigned blocks =
      smaller(ceil_div(int64_t(conv.pixels()) * conv.channels(), kDirectThreads), kMostBlocks);
  return gpu::launch(direct_kernel<Config>, {blocks, kDirectThreads, stream}, conv, blocks);
}

}  // namespace gemmery::tile_conv
