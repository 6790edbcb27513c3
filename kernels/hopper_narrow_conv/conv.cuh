// The persistent kernel, and the host's planning of it.
#pragma once

#include <math.h>

#include "common/gpu/padded_images.hpp"
#include "common/nvidia/tensor_map.cuh"
#include "common/options.hpp"
#include "hopper_narrow_conv/warp.cuh"

namespace gemmery::hopper_narrow_conv {

// A block keeps to one slab, so it lays its weights out once. Its first thread drives TMA.
template <class Config>
__global__ void __launch_bounds__(32 * kMostWarps, kLeastBlocks)
    conv_kernel(const __grid_constant__ Patches p, const __grid_constant__ PatchMaps maps) {
  extern __shared__ __align__(1024) char shared[];
  const uint32_t base = __cvta_generic_to_shared(shared), barriers = base + p.barriers_offset();
  const int worker = blockIdx.x / p.slabs, first_octet = blockIdx.x % p.slabs * p.warps;
  const int first_channel = 8 * first_input(p.conv, first_octet);
  const auto tile_at = [&](int index) {
    const int line = p.by_tiles_across.divide(index), image = p.by_tiles_down.divide(line);
    return Tile{image, (line - image * p.tiles_down) * Config::kRows,
                (index - line * p.tiles_across) * kTileWidth};
  };
  const auto load = [&](int index, int stage) {
    if (index >= p.tiles) return;
    const Tile tile = tile_at(index);
    const int4 at = {first_channel, p.across.start(tile.column), p.conv.down.start(tile.row),
                     tile.image};
    ptx::barrier_arrive_expecting(barriers + 8 * stage, p.patch_bytes);
    ptx::tma_load(base + stage * p.stage_bytes, &maps.x, at, barriers + 8 * stage,
                  ptx::eviction_policy(false));
  };

  const bool drives = threadIdx.x == 0;
  if (drives) {
    ptx::prefetch_tensor_map(&maps.x);
    ptx::prefetch_tensor_map(&maps.out);
    for (int stage = 0; stage < kMostStages; ++stage) ptx::barrier_init<1>(barriers + 8 * stage);
    ptx::fence_barrier_init();
  }
  Warp<Config> warp(p, shared, first_octet, threadIdx.x / 32);
  gpu::wait_for_previous_grid();
  for (int stage = 0; drives && stage < p.stages; ++stage) load(worker + stage * p.workers, stage);
  warp.set_up();
  __syncthreads();

  int stage = 0;
  uint32_t phase = 0, buffer = 0;
#pragma unroll 1
  for (int index = worker; index < p.tiles; index += p.workers, buffer ^= 1) {
    if (index + p.workers >= p.tiles) gpu::launch_next_grid();
    const Tile tile = tile_at(index);
    const uint32_t staging = base + p.staging_offset() + buffer * p.staging_bytes;
    typename Warp<Config>::Accumulators sums;
    ptx::barrier_wait(barriers + 8 * stage, phase);
    warp.multiply(sums, base + stage * p.stage_bytes);
    warp.finish(sums, tile, staging);
    if (drives) ptx::tma_store_wait_read<0>();  // The next tile takes the other buffer.
    __syncthreads();
    if (drives) {
      load(index + p.stages * p.workers, stage);
      if (p.out_by_tma)
        ptx::tma_store(&maps.out, int4{8 * first_octet, tile.column, tile.row, tile.image}, staging,
                       ptx::eviction_policy(false));
      ptx::tma_store_commit();
    }
    __syncwarp();
    if (++stage == p.stages) stage = 0, phase ^= 1;
  }
  if (drives) ptx::tma_store_wait_read<0>();
}

template <class Config, class Given>
class NarrowConv {
  static constexpr int kMostSharedBytes = 227 << 10, kLargestBox = 256;
  static constexpr int kMostDepth = 9;  // 64 channels, which need not start an octet

 public:
  static Status plan(const Given& given, const Call& call, Plan& plan) {
    NarrowConv conv;
    GEMMERY_TRY(conv.prepare(given, call, nullptr));
    int sms;
    GEMMERY_TRY(gpu::count_multiprocessors(sms));
    plan.workspace_bytes = conv.workspace_.bytes();
    plan.cost = conv.estimate(sms);
    return GEMMERY_OK;
  }

  static Status run(const Given& given, const Call& call) {
    NarrowConv conv;
    GEMMERY_TRY(conv.prepare(given, call, call.stream));
    return conv.launch(call);
  }

 private:
  static Status allow_shared_memory(const gpu::Context& context, int& allowed) {
    const void* const kernel = reinterpret_cast<const void*>(conv_kernel<Config>);
    return gpu::allow_shared_memory(kernel, context.device, allowed = kMostSharedBytes);
  }

  Status prepare(const Given& given, const Call& call, void* stream) {
    const Conv& conv = p_.conv;
    GEMMERY_TRY(p_.conv.read(given));
    GEMMERY_TRY(options_.read(call));
    GEMMERY_TRY(plan_input());
    GEMMERY_TRY(plan_products());
    GEMMERY_TRY(plan_slabs());
    p_.tiles_across = ceil_div(conv.across.outputs, kTileWidth);
    p_.tiles_down = ceil_div(conv.down.outputs, Config::kRows);
    p_.tiles = conv.batch * p_.tiles_down * p_.tiles_across;
    p_.out_by_tma = conv.out.aligned() && conv.channels() % 8 == 0;

    static gpu::PerContext allowed;
    int bytes;
    GEMMERY_TRY(gpu::find_context(stream, context_));
    return allowed.get(context_, bytes, allow_shared_memory);
  }

  // With an even stride, two pixels of up to 4 channels can share an octet, which halves the work.
  Status plan_input() {
    const Conv& conv = p_.conv;
    const WindowAxis& across = p_.across = conv.across;
    x_ = conv.x, channels_ = conv.groups * conv.inputs;
    p_.paired =
        conv.groups == 1 && channels_ <= 4 && across.stride % 2 == 0 && across.dilation == 1;
    if (!conv.down.size || !across.size)
      return fail(GEMMERY_UNSUPPORTED, "shape: this kernel takes no empty image");
    gpu::Padding padding = {conv.batch, conv.down.size, across.size,
                            1,          channels_,      int(round_up(channels_, 8)),
                            0,          across.size};
    if (!p_.paired && x_.aligned()) return GEMMERY_OK;
    if (p_.paired) {
      padding.padded_channels = 4, padding.left = across.padding;
      padding.padded_width = round_up(across.reach(across.outputs), 2);
      p_.across = {
          padding.padded_width / 2, across.outputs, (across.taps + 1) / 2, across.stride / 2, 0, 1};
    }
    GEMMERY_TRY(copy_.plan(x_, padding, workspace_));
    channels_ = x_.pixel_stride = round_up(channels_, 8);
    return GEMMERY_OK;
  }

  int octets() const { return ceil_div(p_.conv.channels(), 8); }

  Status plan_products() {
    const Conv& conv = p_.conv;
    // The octets' inputs repeat after as many octets as a group has outputs.
    for (int octet = 0; octet < smaller(octets(), conv.outputs); ++octet) {
      const int last_group = smaller(8 * octet + 7, conv.channels() - 1) / conv.outputs;
      const int end = ceil_div((last_group + 1) * conv.inputs, 8);
      p_.depth = larger(p_.depth, end - first_input(conv, octet));
      if (p_.depth > kMostDepth)
        return fail(GEMMERY_UNSUPPORTED, "channels: this kernel takes up to 64 inputs in a group");
    }
    if (larger(conv.down.reach(Config::kRows), p_.across.reach(kTileWidth)) > kLargestBox)
      return fail(GEMMERY_UNSUPPORTED, "window: a patch has at most %d rows and columns",
                  kLargestBox);
    p_.diagonal = conv.inputs == conv.outputs && conv.inputs <= 2 && !p_.paired;
    p_.in_octets = conv.inputs % 8 == 0 && conv.outputs % 8 == 0 && conv.weight.aligned();
    p_.slid_taps = slides(conv.down) ? conv.down.taps : 1;
    p_.chunks = conv.down.taps / p_.slid_taps * p_.across.taps * p_.depth;
    return GEMMERY_OK;
  }

  // Takes the widest even slabs that fit in shared memory.
  Status plan_slabs() {
    const Conv& conv = p_.conv;
    p_.stages = options_.stages;
    for (int most = options_.warps; most > 0; --most) {
      p_.slabs = ceil_div(octets(), most), p_.warps = ceil_div(octets(), p_.slabs);
      int span = 0;
      for (int slab = 0; slab < smaller(p_.slabs, conv.outputs); ++slab) {
        const int first = slab * p_.warps, last = smaller(first + p_.warps, octets()) - 1;
        span = larger(span, first_input(conv, last) + p_.depth - first_input(conv, first));
      }
      // ldmatrix has no bank conflicts if the lines are swizzled, or an odd number of octets long.
      p_.pitch = (span == 8 ? span : span | 1) * kOctetBytes;
      p_.row_bytes = p_.across.reach(kTileWidth) * p_.pitch;
      p_.patch_bytes = conv.down.reach(Config::kRows) * p_.row_bytes;
      p_.stage_bytes = round_up(p_.patch_bytes, 1024);
      p_.staging_bytes = round_up(Config::kRows * kTileWidth * p_.warps * kOctetBytes, 1024);
      if (p_.pitch / 2 <= kLargestBox && p_.shared_bytes() <= kMostSharedBytes) return GEMMERY_OK;
    }
    return fail(GEMMERY_UNSUPPORTED, "window: its patches do not fit in shared memory");
  }

  int blocks_on_an_sm() const {
    constexpr int kWarps = round_up(kMostWarps * kLeastBlocks, 4), kReserved = 1024;
    return smaller(kWarps / p_.warps,
                   (kMostSharedBytes + kReserved) / (p_.shared_bytes() + kReserved));
  }

  int workers(int sms) const {
    return larger(smaller(p_.tiles, sms * blocks_on_an_sm() / p_.slabs), 1);
  }

  // The rates were fitted to times on Hopper, in microseconds.
  float estimate(int sms) const {
    constexpr float kMemoryRate = 3.2e6, kCopyRate = 33e3, kFullWarps = 6.5, kTileLatency = 0.85;
    const float resident = ceil_div(p_.slabs * workers(sms), sms);
    const float rounds = ceil_div(p_.tiles, workers(sms)), tiles = resident * rounds;  // of an SM
    const int reads = p_.slid_taps > 1 ? p_.conv.down.reach(Config::kRows) : Config::kRows;
    const float pair = 0.34e-3f * Config::kRows * p_.slid_taps + 4.3e-3f * reads;
    const float limits[] = {float(p_.conv.bytes()) / kMemoryRate,
                            tiles * (p_.patch_bytes + p_.staging_bytes) / kCopyRate,
                            rounds * larger(resident * p_.warps, kFullWarps) * p_.pairs() * pair,
                            rounds * kTileLatency};
    float sum = 0;  // A soft maximum, the 4-norm, since limits that are close interfere.
    for (float limit : limits) sum += limit * limit * limit * limit;
    const float set_up = 5 + p_.warp_words() / (p_.in_octets ? 1000.f : 300.f);
    return set_up + sqrtf(sqrtf(sum)) + copy_.estimate_microseconds();
  }

  Status encode(CUtensorMap& map, const Images& images, int channels, int width, int height,
                const cuuint32_t (&box)[4]) const {
    const cuuint64_t extents[] = {cuuint64_t(channels), cuuint64_t(width), cuuint64_t(height),
                                  cuuint64_t(p_.conv.batch)};
    const cuuint64_t strides[] = {cuuint64_t(2 * images.pixel_stride),
                                  cuuint64_t(2 * images.row_stride),
                                  cuuint64_t(2 * images.image_stride)};
    return nvidia::encode_tensor_map(map, images.data, 2, 4, extents, strides, box);
  }

  Status launch(const Call& call) {
    const Conv& conv = p_.conv;
    char* workspace = nullptr;
    GEMMERY_TRY(workspace_.locate(call, workspace));
    GEMMERY_TRY(copy_.run(x_, workspace, call.stream, options_.pdl));
    PatchMaps maps;
    GEMMERY_TRY(encode(maps.x, x_, channels_, p_.across.size, conv.down.size,
                       {cuuint32_t(p_.pitch / 2), cuuint32_t(p_.across.reach(kTileWidth)),
                        cuuint32_t(conv.down.reach(Config::kRows)), 1}));
    maps.out = maps.x;  // It is prefetched, so it must be valid.
    if (p_.out_by_tma)
      GEMMERY_TRY(encode(maps.out, conv.out, conv.channels(), conv.across.outputs,
                         conv.down.outputs,
                         {cuuint32_t(8 * p_.warps), kTileWidth, Config::kRows, 1}));
    p_.workers = workers(context_.sms);
    p_.by_tiles_across = Divisor::of(p_.tiles_across),
    p_.by_tiles_down = Divisor::of(p_.tiles_down);
    p_.by_depth = Divisor::of(p_.depth), p_.by_taps_across = Divisor::of(p_.across.taps);
    p_.by_slid_taps = Divisor::of(p_.slid_taps), p_.by_slots = Divisor::of(p_.slots());
    p_.by_outputs = Divisor::of(conv.outputs);
    const gpu::Launch how = {unsigned(p_.slabs * p_.workers), unsigned(32 * p_.warps), call.stream,
                             options_.pdl || copy_.bytes(), unsigned(p_.shared_bytes())};
    return gpu::launch(conv_kernel<Config>, how, p_, maps);
  }

  typename Config::Options options_;
  Patches p_ = {};
  Images x_;  // as TMA reads it, with `channels_` in a pixel
  int channels_;
  gpu::PaddedImages<Config> copy_;
  gpu::Context context_;
  WorkspaceLayout workspace_;
};

}  // namespace gemmery::hopper_narrow_conv
