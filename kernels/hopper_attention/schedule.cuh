// The host's division of a call into work, and its estimate of the time.
#pragma once

#include "hopper_attention/layout.cuh"

namespace gemmery::hopper_attention {

constexpr int kMostSplits = 256;  // that the scheduler chooses by itself

template <class C>
class Scheduler {
 public:
  Schedule schedule = {};
  bool is_dynamic;  // whether the work is uneven enough for blocks to claim it as they go
  float nanoseconds;

  // If `splits` is 0, the scheduler takes the number with the lowest estimated time.
  Status plan(const Attention& call, int sms, int splits) {
    const int64_t rows = int64_t(call.batch) * call.heads * call.q_len;
    if (double(call.batch) * call.heads * call.q_len > INT32_MAX || rows * splits > INT32_MAX)
      return fail(GEMMERY_UNSUPPORTED, "shape: it has more than 2^31 rows of queries");
    Schedule& s = schedule;
    pack_heads(call);
    s.streams = call.batch * (call.heads / s.packed_heads);
    s.section_streams = call.causal ? streams_in_l2(call) : 1;
    s.keys_are_read_once = s.tiles == 1 && s.packed_heads == call.group();
    s.by_page_size = Divisor::of(call.page_size);
    s.box_keys = C::kTileK;
    if (C::kCache == Cache::kPaged)
      while (call.page_size % s.box_keys || C::kTileK % s.box_keys) s.box_keys -= 8;

    s.splits = larger(splits, 1);
    nanoseconds = estimate(call, sms, s.splits);
    for (int waves = 1; waves <= kMostSplitWaves && !splits; ++waves) {
      const int filling = smaller<int64_t>(waves * sms / (s.streams * s.tiles), kMostSplits);
      const int blocks = ceil_div(call.capacity, C::kTileK);
      if (filling < 2 || blocks < 2) continue;
      const int tried = ceil_div(blocks, ceil_div(blocks, filling));  // No split is empty.
      if (const float time = estimate(call, sms, tried); time < nanoseconds)
        nanoseconds = time, s.splits = tried;
    }
    s.count = s.streams * s.tiles * s.splits;
    is_dynamic = s.count > sms && (call.lengths || (call.causal && s.tiles > 1));
    return GEMMERY_OK;
  }

 private:
  static constexpr int kMostSplitWaves = 4;
  static constexpr double kSectionBytes = 24 << 20;  // about half of L2
  // The rates are rough, and a release's dispatch corrects them by the measured times.
  static constexpr double kFlopsOfAnSm = 5000, kBytesOfAnSm = 50, kBytesOfMemory = 3000;  // per ns
  static constexpr double kLaunch = 3000, kStartOfWork = 1500, kCombining = 2000;         // in ns

  // The divisor of the group that gives the fewest tiles, and among those the fewest key loads.
  void pack_heads(const Attention& call) {
    int64_t fewest = INT64_MAX;
    for (int heads = smaller(call.group(), kRows); heads > 0; --heads) {
      if (call.group() % heads) continue;
      const int tokens = smaller<int>(kRows / heads, ceil_div(call.q_len, C::kConsumers));
      const int64_t tiles = ceil_div(call.q_len, C::kConsumers * tokens);
      if (tiles * (call.group() / heads) >= fewest) continue;
      fewest = tiles * (call.group() / heads);
      schedule.packed_heads = heads, schedule.tokens = tokens, schedule.tiles = tiles;
    }
    schedule.by_packed_heads = Divisor::of(schedule.packed_heads);
  }

  static double bytes_of_a_kv_head(const Attention& call) {
    return 4. * C::kHeadDim * larger(call.capacity, 1);
  }

  // The sections are about equal, since a short last one would end on long tiles.
  int streams_in_l2(const Attention& call) const {
    const int64_t kv_heads = larger(kSectionBytes / bytes_of_a_kv_head(call), 1.);
    const int64_t most = kv_heads * (call.group() / schedule.packed_heads);
    return ceil_div(schedule.streams, ceil_div(schedule.streams, most));
  }

  float estimate(const Attention& call, int sms, int splits) const {
    const double block = 4. * C::kHeadDim * C::kTileK *
                         larger(C::kConsumers * kRows / kFlopsOfAnSm, 1 / kBytesOfAnSm);
    const auto time_of = [&](int keys) {
      return kStartOfWork + block * ceil_div(ceil_div(keys, C::kTileK), splits);
    };
    const int64_t count = int64_t(schedule.streams) * schedule.tiles * splits;
    const int typical =
        call.visible((call.q_len + C::kConsumers * schedule.tokens) / 2, call.capacity);
    const double waves = typical < call.capacity ? double(count) / sms : ceil_div(count, sms);
    const double computing = larger(waves * time_of(typical), time_of(call.capacity));
    const double reading = bytes_of_a_kv_head(call) * call.batch * call.kv_heads / kBytesOfMemory;
    const double partials = 8. * C::kHeadDim * call.batch * call.heads * call.q_len * splits;
    return kLaunch + larger(computing, reading + kStartOfWork) +
           (splits > 1 ? kCombining + partials / kBytesOfMemory : 0);
  }
};

}  // namespace gemmery::hopper_attention
