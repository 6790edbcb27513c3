// The host side. A convolution is a linear layer whose A is read through a window, and its groups
// are a batch. The schedule, split-K, the consumers and the epilogue are the GEMM's.
#pragma once

#include "common/gpu/padded_images.hpp"
#include "common/nvidia/sm90_gemm/gemm.cuh"
#include "hopper_conv/window_loader.cuh"

namespace gemmery::hopper_conv {

template <class Config, class Given>
class HopperConv : HopperGemm<Config, WindowLayout<Config>> {
  using L = WindowLayout<Config>;
  using Gemm = HopperGemm<Config, L>;
  using Gemm::arguments_, Gemm::job, Gemm::options_, Gemm::workers_, Gemm::workspace_;
  static constexpr bool kHasGroups = L::kBatching == kBatched;

 public:
  static Status plan(const Given& given, const Call& call, Plan& plan) {
    HopperConv conv;
    GEMMERY_TRY(conv.prepare(given, call, nullptr));
    conv.assign_work(conv.workers_.on_device);
    plan.workspace_bytes = conv.workspace_.bytes();
    plan.cost = conv.estimate();
    return GEMMERY_OK;
  }

  static Status run(const Given& given, const Call& call) {
    HopperConv conv;
    GEMMERY_TRY(conv.prepare(given, call, call.stream));
    conv.assign_work(conv.workers_.in_context);
    return conv.launch(call);
  }

 private:
  Status prepare(const Given& given, const Call& call, void* stream) {
    GEMMERY_TRY(conv_.read(given));
    GEMMERY_TRY(options_.read(call));
    if (kHasGroups != (conv_.groups > 1))
      return fail(GEMMERY_UNSUPPORTED, "groups: this kernel is for %s",
                  kHasGroups ? "several" : "one");
    if (kHasGroups && conv_.inputs < 8)
      return fail(GEMMERY_UNSUPPORTED, "groups: this kernel needs 8 input channels in each");
    Problem<L>& p = job().whole;
    GEMMERY_TRY(conv_.as_matrix(conv_.out, p.c));
    GEMMERY_TRY(conv_.as_matrix(conv_.residual, p.d[kResidual]));
    p.d[kBias] = {const_cast<uint16_t*>(conv_.bias), 1, conv_.outputs, 0};
    p.m = conv_.pixels(), p.n = conv_.outputs;
    job().members = conv_.groups, job().c_step = kHasGroups ? p.n : 0;
    job().scalars = {1, 0, 1, conv_.activation};
    arguments_.c_by_tma = this->as_batch(p.c, job().c_step).addressable() && p.n % 8 == 0;

    bytes_ = conv_.bytes();
    GEMMERY_TRY(merges_taps() ? merge_taps() : align_pixels());
    split_images();
    GEMMERY_TRY(L::Tma::check(conv_.down));
    GEMMERY_TRY(L::Tma::check(conv_.across));
    const int64_t depth = conv_.taps() * round_up(conv_.inputs, kLine);
    if (depth > kLargestExtent) return fail(GEMMERY_UNSUPPORTED, "extent: there are too many taps");
    p.k = depth;
    this->multiplies_ = true, this->reduction_ = reduction_named(options_.reduction);
    GEMMERY_TRY(count_workers<L>(stream, job().streaming, workers_));
    return this->plan_tiles();
  }

  Status pad_weight(int channels) {
    return weight_.plan(conv_.weight, gpu::padding_of_weight(conv_, channels), workspace_);
  }

  Status align_pixels() {
    const int channels = round_up(conv_.inputs, 8);
    const Images& weight = conv_.weight;
    if (!conv_.x.aligned() || (kHasGroups && channels != conv_.inputs))
      GEMMERY_TRY(x_.plan(conv_.x, gpu::padding_of_x(conv_, channels), workspace_));
    const bool has_even_taps = weight.row_stride == conv_.across.taps * weight.pixel_stride;
    return weight.aligned() && has_even_taps ? GEMMERY_OK : pad_weight(channels);
  }

  bool merges_taps() const {
    return !kHasGroups && conv_.inputs <= kLine / 2 && conv_.across.taps > 1 &&
           conv_.across.dilation == 1;
  }

  // A few channels would fill little of a step. But a row of the window is contiguous, so it can
  // count as one wide pixel, in an image whose pixels overlap. The padding must then be in memory.
  Status merge_taps() {
    Conv& c = conv_;
    const WindowAxis across = c.across;
    const auto are_whole = [&](const Images& images) {
      return images.rows_aligned() && images.pixel_stride == c.inputs;
    };
    const int width = across.reach(across.outputs);
    int channels = c.inputs;
    if (across.padding || width > across.size || across.stride * int64_t(channels) % 8 ||
        !are_whole(c.x) || !are_whole(c.weight)) {
      channels = round_up(c.inputs, across.stride % 2 ? 8 : 4);
      gpu::Padding padding = gpu::padding_of_x(c, channels);
      padding.left = across.padding, padding.padded_width = width;
      GEMMERY_TRY(x_.plan(c.x, padding, workspace_));
      if (channels != c.inputs || !are_whole(c.weight)) GEMMERY_TRY(pad_weight(channels));
    }
    c.inputs = across.taps * channels;
    c.across = {across.outputs, across.outputs, 1, 1, 0, 1};
    c.x.pixel_stride *= across.stride, c.weight.pixel_stride = c.weight.row_stride;
    return GEMMERY_OK;
  }

  // Patches have a stride that TMA cannot take, so each row of them counts as an image of its own.
  void split_images() {
    WindowAxis& down = conv_.down;
    Images& x = conv_.x;
    const int64_t step = down.stride * x.row_stride;
    if (down.stride <= L::Tma::kLargestStride || down.padding ||
        down.reach(down.outputs) > down.size ||
        (conv_.batch > 1 && x.image_stride != down.outputs * step))
      return;
    conv_.batch *= down.outputs, x.image_stride = step;
    down = {int(down.reach()), 1, down.taps, 1, 0, down.dilation};
  }

  // The GEMM's estimate is given the K with which its operands would have this many bytes. TMA is
  // slow on pixels that overlap.
  float estimate() {
    constexpr float kOverlappingStep = L::Pixels::kMatrixBytes / kLineBytes * 5e-3f;
    const TileSchedule& s = this->schedule();
    Problem<L> p = job().whole;
    p.k = larger((bytes_ / 2 / conv_.groups - double(p.m) * p.n) / (double(p.m) + p.n), 1.0);
    const float steps = float(s.rows) * s.columns * s.members * s.steps / s.workers;
    const bool overlaps = conv_.x.pixel_stride < conv_.inputs;
    return estimate_microseconds<L>(p, s, this->partial_bytes()) +
           overlaps * steps * kOverlappingStep + x_.estimate_microseconds() +
           weight_.estimate_microseconds();
  }

  template <class Tile, class Encode>
  static Status encode_slices(OperandMaps& maps, int lines, Encode encode) {
    GEMMERY_TRY(encode(maps.slice, Tile::kSliceLines));
    maps.last_slice = maps.slice;
    const int rest = Tile::last_slice_lines(lines);
    return rest == Tile::kSliceLines ? GEMMERY_OK : encode(maps.last_slice, rest);
  }

  Status encode_maps(WindowMaps& maps) {
    const Conv& c = conv_;
    const Problem<L>& p = job().whole;
    const auto of_pixels = [&](CUtensorMap& map, int lines) {
      return L::Tma::encode(map, c, round_up(c.inputs, 8), lines);
    };
    const auto of_filters = [&](CUtensorMap& map, cuuint32_t lines) {
      const cuuint64_t extents[] = {cuuint64_t(c.inputs), cuuint64_t(c.taps()),
                                    cuuint64_t(c.channels())};
      const cuuint64_t strides[] = {cuuint64_t(2 * c.weight.pixel_stride),
                                    cuuint64_t(2 * c.weight.image_stride)};
      const cuuint32_t box[] = {kLine, 1, lines};
      return nvidia::encode_tensor_map(map, c.weight.data, 2, 3, extents, strides, box);
    };
    OperandMaps &pixels = L::kSwap ? maps.right : maps.left,
                &filters = L::kSwap ? maps.left : maps.right;
    GEMMERY_TRY(encode_slices<typename L::Pixels>(pixels, p.m, of_pixels));
    GEMMERY_TRY(encode_slices<typename L::Filters>(filters, p.n, of_filters));
    maps.down = c.down, maps.across = c.across;
    maps.by_width = Divisor::of(c.across.outputs), maps.by_height = Divisor::of(c.down.outputs);
    maps.by_taps = Divisor::of(c.taps()), maps.by_taps_across = Divisor::of(c.across.taps);
    maps.c = filters.slice;  // It is prefetched, so it must be valid.
    if (!arguments_.c_by_tma) return GEMMERY_OK;
    return encode_map(maps.c, this->as_batch(p.c, job().c_step), L::kChunkLines,
                      2 * L::kChunkLength);
  }

  Status launch(const Call& call) {
    char* workspace = nullptr;
    GEMMERY_TRY(workspace_.locate(call, workspace));
    GEMMERY_TRY(weight_.run(conv_.weight, workspace, call.stream, options_.pdl));
    GEMMERY_TRY(x_.run(conv_.x, workspace, call.stream, options_.pdl));
    if (x_.bytes() || weight_.bytes()) options_.pdl = true;  // The copies hand over early.
    WindowMaps maps = {};
    GEMMERY_TRY(encode_maps(maps));
    return this->launch_kernel(call, maps, workspace);
  }

  Conv conv_;  // as TMA sees it, once `prepare` is done
  double bytes_;
  gpu::PaddedImages<L> x_, weight_;
};

}  // namespace gemmery::hopper_conv
