// Depthwise layers, straight from global memory. No window is too wide or too sparse for this.
// A block takes 64 channels, and a thread 8 of them at a few pixels.
#pragma once

#include "common/conv.hpp"
#include "common/divisor.hpp"
#include "common/gpu/launch.hpp"

namespace gemmery::tile_conv {

struct Depthwise {
  static constexpr int kThreads = 256, kChannels = 64, kMostTaps = 128;
  static constexpr int kPixelsEach = 4, kPixelsAtOnce = kThreads / (kChannels / 8);
  static constexpr int kPixels = kPixelsEach * kPixelsAtOnce;

  static int64_t blocks(const Conv& c) {
    return ceil_div(c.groups, kChannels) * ceil_div(c.pixels(), kPixels);
  }

  static bool suits(const Conv& c) {
    return c.inputs == 1 && c.outputs == 1 && c.groups % 8 == 0 && c.taps() <= kMostTaps &&
           c.x.data && c.x.aligned() && c.out.aligned() && c.residual.aligned() &&
           blocks(c) <= UINT32_MAX / kThreads;
  }
};

template <class Config>
__global__ void __launch_bounds__(Depthwise::kThreads)
    depthwise_kernel(const Conv conv, const Divisor by_width, const Divisor by_height) {
  using D = Depthwise;
  using Element = typename Config::Element;
  using Octet = Run<Element, 8>;
  // A weight has each channel's taps together, and this has each tap's channels together.
  __shared__ __attribute__((aligned(16))) uint16_t weights[D::kMostTaps][D::kChannels];
  const int slabs = ceil_div(conv.groups, D::kChannels), first = blockIdx.x % slabs * D::kChannels;
  const int own = threadIdx.x % D::kChannels, filter = smaller(first + own, conv.groups - 1);
  for (int tap = threadIdx.x / D::kChannels; tap < conv.taps(); tap += D::kThreads / D::kChannels)
    weights[tap][own] = *conv.weight.at(filter, tap / conv.across.taps, tap % conv.across.taps);
  __syncthreads();

  const int channel = first + threadIdx.x % 8 * 8;
  const int first_pixel = blockIdx.x / slabs * D::kPixels + threadIdx.x / 8;
  if (channel >= conv.groups) return;
  int images[D::kPixelsEach], rows[D::kPixelsEach], columns[D::kPixelsEach];
  GEMMERY_UNROLL
  for (int p = 0; p < D::kPixelsEach; ++p) {
    const int pixel = smaller(first_pixel + p * D::kPixelsAtOnce, conv.pixels() - 1);
    const int line = by_width.divide(pixel);
    images[p] = by_height.divide(line);
    rows[p] = line - images[p] * conv.down.outputs, columns[p] = pixel - line * conv.across.outputs;
  }
  float sums[D::kPixelsEach * 8] = {};
  for (int i = 0, tap = 0; i < conv.down.taps; ++i)
    for (int j = 0; j < conv.across.taps; ++j, ++tap) {
      Octet inputs[D::kPixelsEach] = {};
      GEMMERY_UNROLL
      for (int p = 0; p < D::kPixelsEach; ++p) {
        const int y = conv.down.start(rows[p]) + i * conv.down.dilation;
        const int x = conv.across.start(columns[p]) + j * conv.across.dilation;
        const auto* const from =
            reinterpret_cast<const Octet*>(conv.x.at(images[p], y, x) + channel);
        if (conv.down.contains(y) & conv.across.contains(x)) inputs[p] = *from;
      }
      const Octet weight = *reinterpret_cast<const Octet*>(weights[tap] + channel - first);
      GEMMERY_UNROLL
      for (int k = 0; k < D::kPixelsEach * 8; ++k) sums[k] += inputs[k / 8][k % 8] * weight[k % 8];
    }

  if (conv.bias) {
    GEMMERY_UNROLL
    for (int k = 0; k < D::kPixelsEach * 8; ++k)
      sums[k] += widen(Element{}, conv.bias[channel + k % 8]);
  }
  ops::Activation::apply<D::kPixelsEach * 8>(conv.activation, sums);
  GEMMERY_UNROLL
  for (int p = 0; p < D::kPixelsEach; ++p) {
    if (first_pixel + p * D::kPixelsAtOnce >= conv.pixels()) break;
    const auto in = [&](const Images& tensor) -> Octet& {
      return *reinterpret_cast<Octet*>(tensor.at(images[p], rows[p], columns[p]) + channel);
    };
    if (conv.residual.data) {
      const Octet residual = in(conv.residual);
      GEMMERY_UNROLL
      for (int k = 0; k < 8; ++k) sums[8 * p + k] += residual[k];
    }
    in(conv.out) = Octet::rounded(sums + 8 * p);
  }
}

template <class Config>
Status launch_depthwise(const Conv& conv, void* stream) {
  return gpu::launch(depthwise_kernel<Config>,
                     {unsigned(Depthwise::blocks(conv)), Depthwise::kThreads, stream}, conv,
                     Divisor::of(conv.across.outputs), Divisor::of(conv.down.outputs));
}

}  // namespace gemmery::tile_conv
