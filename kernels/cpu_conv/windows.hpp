// One group of a convolution, as the operands and the epilogue of a product.
#pragma once

#include "common/conv.hpp"
#include "common/cpu/product/lines.hpp"
#include "common/divisor.hpp"

namespace gemmery::cpu_conv {

using namespace gemmery::cpu_product;

// Adds the bias, activates, adds the residual, and stores `count` channels if they fill no vector.
template <class Element>
__attribute__((always_inline)) inline void finish(const Conv& conv, int image, int row, int column,
                                                  int channel, int count, Floats value) {
  if (conv.bias) value += load_floats<Element>(conv.bias + channel, count);
  if (conv.activation) value = activate<ops::Activation>(conv.activation, value);
  if (conv.residual.data)
    value += load_floats<Element>(conv.residual.at(image, row, column) + channel, count);
  store_floats<Element>(conv.out.at(image, row, column) + channel, count, value);
}

// A line is all that one window covers of a group's channels, and is gathered when it is read. A
// weight's lines are the windows of a convolution whose window is the whole filter.
struct Windows {
  static constexpr int pitch = 0;

  Images images;
  WindowAxis down, across;
  int channels;
  Divisor by_width = Divisor::of(across.outputs), by_height = Divisor::of(down.outputs);

  void place(int line, int& image, int& row, int& column) const {
    const int rows = by_width.divide(line);
    image = by_height.divide(rows);
    row = rows - image * down.outputs, column = line - rows * across.outputs;
  }

  const uint16_t* read(int64_t line, int first, int count, uint16_t* scratch) const {
    int image, row, column;
    place(line, image, row, column);
    const int left = across.start(column), width = across.taps * channels;
    const bool is_one_run = across.dilation == 1 && images.pixel_stride == channels && left >= 0 &&
                            left + across.taps <= across.size;
    const int run = is_one_run ? width : channels;
    int i = first / width, j = (first - i * width) / run, skipped = first - i * width - j * run;
    for (int done = 0; done < count; skipped = 0) {
      const int y = down.start(row) + i * down.dilation, x = left + j * across.dilation;
      const int length = smaller(run - skipped, count - done);
      const uint16_t* const from = images.at(image, y, x) + skipped;
      if (!down.contains(y) || !across.contains(x))
        memset(scratch + done, 0, 2 * length);
      else if (length == count)
        return from;
      else
        memcpy(scratch + done, from, 2 * length);
      done += length;
      if (++j * run == width) j = 0, ++i;
    }
    return scratch;
  }
};

template <class Element>
struct Group {
  const Conv& conv;
  int first_output;
  int64_t m, n, k;
  Windows a, b[1];

  Group(const Conv& conv, int index)
      : conv(conv),
        first_output(index * conv.outputs),
        m(conv.pixels()),
        n(conv.outputs),
        k(conv.taps() * conv.inputs),
        a{conv.x, conv.down, conv.across, conv.inputs},
        b{{conv.weight, whole(conv.down.taps), whole(conv.across.taps), conv.inputs}} {
    a.images.data += index * conv.inputs;
    b[0].images.data += first_output * conv.weight.image_stride;
  }

  __attribute__((always_inline)) void store(int64_t line, int64_t output,
                                            const Floats (&sums)[1]) const {
    int image, row, column;
    a.place(line, image, row, column);
    finish<Element>(conv, image, row, column, first_output + output, n - output, sums[0]);
  }

  static WindowAxis whole(int taps) { return {taps, 1, taps, 1, 0, 1}; }
};

}  // namespace gemmery::cpu_conv
