// Groups that are narrower than a vector, depthwise ones among them. A vector holds the outputs of
// several groups, and a shuffle brings each lane the inputs of its own.
#pragma once

#include "cpu_conv/windows.hpp"

namespace gemmery::cpu_conv {

template <class Element>
class NarrowGroups {
  static constexpr int kPixels = 8;  // of a row, which share each vector of weights

 public:
  static bool suits(const Conv& conv) {
    return conv.groups > 1 && larger(conv.inputs, conv.outputs) <= kLanes;
  }

  explicit NarrowGroups(const Conv& conv)
      : conv_(conv),
        groups_(larger(kLanes / larger(conv.inputs, conv.outputs), 1)),
        depth_(conv.taps() * conv.inputs) {
    for (int lane = 0; lane < groups_ * conv.outputs && lane < kLanes; ++lane)
      first_inputs_[lane] = lane / conv.outputs * conv.inputs;
  }

  int vectors() const { return ceil_div(conv_.groups, groups_); }
  int64_t weight_bytes() const { return int64_t(vectors()) * depth_ * sizeof(Floats); }
  float estimate_cycles() const { return 1000 + 2.f * conv_.pixels() * vectors() * depth_; }

  void pack_weights(int vector, Floats* packed) const {
    Floats* to = packed + int64_t(vector) * depth_;
    const int first = vector * groups_ * conv_.outputs, count = groups_in(vector) * conv_.outputs;
    for (int i = 0; i < conv_.down.taps; ++i)
      for (int j = 0; j < conv_.across.taps; ++j)
        for (int c = 0; c < conv_.inputs; ++c, ++to)
          for (int lane = 0; lane < kLanes; ++lane)
            (*to)[lane] =
                lane < count ? widen(Element{}, conv_.weight.at(first + lane, i, j)[c]) : 0;
  }

  void compute_row(int image, int row, const Floats* packed) const {
    for (int column = 0; column < conv_.across.outputs; column += kPixels)
      for (int vector = 0; vector < vectors(); ++vector) {
        const Floats* const weights = packed + int64_t(vector) * depth_;
        if (conv_.inputs == 1 && conv_.outputs == 1)
          compute<true>(image, row, column, vector, weights);
        else
          compute<false>(image, row, column, vector, weights);
      }
  }

 private:
  int groups_in(int vector) const { return smaller(groups_, conv_.groups - vector * groups_); }

  static Floats shuffled(Floats values, Words lanes) {
#ifdef __clang__
    Floats result;
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = values[lanes[lane]];
    return result;
#else
    return __builtin_shuffle(values, lanes);
#endif
  }

  template <bool kDepthwise>
  void compute(int image, int row, int column, int vector, const Floats* weights) const {
    const Conv& conv = conv_;
    const WindowAxis across = conv.across;
    const int first = vector * groups_ * conv.inputs, left = conv.groups * conv.inputs - first;
    const int64_t step = across.stride * conv.x.pixel_stride;
    Floats sums[kPixels] = {};
    for (int i = 0, y = conv.down.start(row); i < conv.down.taps; ++i, y += conv.down.dilation)
      for (int j = 0, x = across.start(column); j < across.taps; ++j, x += across.dilation) {
        const uint16_t* const from = conv.x.at(image, y, x) + first;
        const int64_t last = x + int64_t(kPixels - 1) * across.stride;
        Floats pixels[kPixels];
        if (conv.down.contains(y) && x >= 0 && last < across.size && left >= kLanes)
          unrolled<1, kPixels>(
              [&](int, int p) { pixels[p] = load_floats<Element>(from + p * step, kLanes); });
        else
          unrolled<1, kPixels>([&](int, int p) {
            const bool inside = conv.down.contains(y) && column + p < across.outputs &&
                                across.contains(x + p * across.stride);
            pixels[p] = inside ? load_floats<Element>(from + p * step, left) : Floats{};
          });
        for (int c = 0; c < (kDepthwise ? 1 : conv.inputs); ++c, ++weights)
          unrolled<1, kPixels>([&](int, int p) {
            sums[p] += *weights * (kDepthwise ? pixels[p] : shuffled(pixels[p], first_inputs_ + c));
          });
      }
    unrolled<1, kPixels>([&](int, int p) {
      if (column + p < across.outputs)
        finish<Element>(conv, image, row, column + p, vector * groups_ * conv.outputs,
                        groups_in(vector) * conv.outputs, sums[p]);
    });
  }

  const Conv& conv_;
  int groups_, depth_;  // the groups in a vector, and the products in an output
  Words first_inputs_ = {};
};

}  // namespace gemmery::cpu_conv
