// A convolution as its kernels see it, and the plain sum that defines one output.
#pragma once

#include "common/operands.hpp"
#include "ops/activations.hpp"

namespace gemmery {

// How the window moves down an image, or across it.
struct WindowAxis {
  int size, outputs, taps, stride, padding, dilation;

  GEMMERY_HOST_DEVICE int start(int output) const { return output * stride - padding; }
  GEMMERY_HOST_DEVICE bool contains(int at) const { return unsigned(at) < unsigned(size); }
  // The length that the windows of `count` neighbouring outputs cover.
  GEMMERY_HOST_DEVICE int64_t reach(int count = 1) const {
    return int64_t(count - 1) * stride + (taps - 1) * dilation + 1;
  }
};

// Images with contiguous channels. A weight is one too, with an image for each output channel.
struct Images {
  uint16_t* data;
  int64_t image_stride, row_stride, pixel_stride;

  // An axis of one element gets the stride that it would have in a dense tensor.
  template <class Tensor>
  static Images of(const Tensor& t) {
    int64_t strides[4] = {0, 0, 0, 1};
    for (int i = 2; i >= 0; --i)
      strides[i] = t.extent[i] > 1 ? t.stride[i] : t.extent[i + 1] * strides[i + 1];
    return {const_cast<uint16_t*>(t.data), strides[0], strides[1], strides[2]};
  }

  GEMMERY_HOST_DEVICE uint16_t* at(int image, int y, int x) const {
    return data + image * image_stride + y * row_stride + x * pixel_stride;
  }

  bool rows_aligned() const {
    return (reinterpret_cast<uintptr_t>(data) % 16 | image_stride % 8 | row_stride % 8) == 0;
  }

  // Whether every pixel starts on 16 bytes.
  bool aligned() const { return rows_aligned() && pixel_stride % 8 == 0; }
};

struct Conv {
  int batch, groups;
  int inputs, outputs;  // the channels of one group
  int activation;
  WindowAxis down, across;
  Images x, weight, residual, out;
  const uint16_t* bias;  // It and the residual's data are null if the call lacks them.

  template <class Arguments>
  Status read(const Arguments& a) {
    constexpr int64_t kMost = 1 << 30;
    if (unsigned(a.activation) > GEMMERY_GELU_TANH)
      return fail(GEMMERY_INVALID, "activation: %d is no gemmery_activation", a.activation);
    const double sizes[] = {double(a.height + 2 * a.padding_h + a.extra_h),
                            double(a.width + 2 * a.padding_w + a.extra_w),
                            double(a.batch) * a.out.extent[1] * a.out.extent[2],
                            double(a.kernel_h) * a.kernel_w * a.in_channels,
                            double(a.out_channels)};
    const char* const names[] = {"padded rows", "padded columns", "output pixels",
                                 "taps times input channels", "output channels"};
    for (int i = 0; i < 5; ++i)
      if (sizes[i] > kMost)
        return fail(GEMMERY_UNSUPPORTED, "extent: there are %.0f %s, and the most is %ld", sizes[i],
                    names[i], kMost);
    batch = a.batch, groups = a.groups, activation = a.activation;
    inputs = a.in_channels / groups, outputs = a.out_channels / groups;
    down = axis(a.height, a.out.extent[1], a.kernel_h, a.stride_h, a.padding_h, a.dilation_h);
    across = axis(a.width, a.out.extent[2], a.kernel_w, a.stride_w, a.padding_w, a.dilation_w);
    x = Images::of(a.x), weight = Images::of(a.weight), out = Images::of(a.out);
    residual = Images::of(a.residual), bias = a.bias.data;
    return GEMMERY_OK;
  }

  GEMMERY_HOST_DEVICE int pixels() const { return batch * down.outputs * across.outputs; }
  GEMMERY_HOST_DEVICE int taps() const { return down.taps * across.taps; }
  GEMMERY_HOST_DEVICE int channels() const { return groups * outputs; }
  double products() const { return double(pixels()) * channels() * taps() * inputs; }

  // The fewest bytes that pass through memory.
  double bytes() const {
    const double read = smaller(double(batch) * down.size * across.size, double(pixels()) * taps());
    return 2 * (read * groups * inputs + (pixels() + double(taps()) * inputs) * channels());
  }

  // Views the output or the residual as a matrix with a row for each pixel, and a group's columns.
  Status as_matrix(const Images& images, Lines<uint16_t>& matrix) const {
    const int64_t pitch = across.outputs > 1 ? images.pixel_stride
                          : down.outputs > 1 ? images.row_stride
                                             : images.image_stride;
    matrix = {images.data, pixels(), outputs, pitch};
    const bool has_even_rows = down.outputs == 1 || images.row_stride == across.outputs * pitch;
    const bool has_even_images =
        batch == 1 || images.image_stride == down.outputs * across.outputs * pitch;
    if (!images.data || (has_even_rows && has_even_images)) return GEMMERY_OK;
    return fail(GEMMERY_UNSUPPORTED, "strides: this kernel needs evenly spaced output pixels");
  }

  // One output with its bias, before the activation.
  template <class Element>
  GEMMERY_DEVICE float sum(int image, int row, int column, int channel) const {
    const int first = channel / outputs * inputs;
    float total = 0;
    for (int i = 0, y = down.start(row); i < down.taps && total == total; ++i, y += down.dilation)
      for (int j = 0, at = across.start(column); j < across.taps; ++j, at += across.dilation) {
        const bool inside = down.contains(y) && across.contains(at);
        const uint16_t *const from = x.at(image, y, at) + first, *const by =
                                                                     weight.at(channel, i, j);
        for (int c = 0; c < inputs; ++c)
          total += widen(Element{}, inside ? from[c] : uint16_t(0)) * widen(Element{}, by[c]);
      }
    return bias ? total + widen(Element{}, bias[channel]) : total;
  }

 private:
  // A stride or a dilation that has no effect becomes 1.
  static WindowAxis axis(int size, int outputs, int taps, int stride, int padding, int dilation) {
    return {size, outputs, taps, outputs > 1 ? stride : 1, padding, taps > 1 ? dilation : 1};
  }
};

}  // namespace gemmery
