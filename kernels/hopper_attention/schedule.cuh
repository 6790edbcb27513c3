// The host's choice of a schedule, and its estimate of the time. It knows only the tensors' shapes,
// so it takes caches to be full and packed sequences to be equal.
#pragma once

#include "hopper_attention/layout.cuh"

namespace gemmery::hopper_attention {

template <class C>
class Scheduler {
 public:
  Schedule schedule = {};
  int64_t most_tiles;
  bool is_dynamic;  // whether whole tiles are uneven enough for blocks to claim them as they go
  float nanoseconds;

  // `splits` is the number of pieces in each tile. If it is 0, the faster schedule is taken.
  Status plan(const Attention& call, int sms, int splits) {
    if (double(call.cu_seqlens_q ? 1 : call.batch) * call.heads * call.q_len > INT32_MAX)
      return fail(GEMMERY_UNSUPPORTED, "shape: it has more than 2^31 rows of queries");
    Schedule& s = schedule;
    queries_ = call.cu_seqlens_q ? ceil_div(call.q_len, call.batch) : call.q_len;
    keys_ = call.cu_seqlens_k ? ceil_div(call.capacity, call.batch) : call.capacity;
    pack_heads(call);
    divide_keys(call);
    s.is_ragged = C::kCache != Cache::kNone || call.cu_seqlens_q;
    s.keys_are_read_once = tiles_ == 1 && s.packed_heads == call.group() && !call.cu_seqlens_k;
    if (s.keys_are_read_once && s.span == call.capacity)
      s.prefetched_keys = kPrefetchedBytes / (4 * call.head_dim);
    // Tiles that see all the later keys are equal, and gain nothing from sections.
    s.section_tiles = call.right == call.kNoLimit ? 0 : kSectionWaves * sms;
    s.section_keys = kSectionBytes / (4 * call.head_dim) * (call.group() / s.packed_heads);
    most_tiles = count(call);
    if (call.cu_seqlens_q)
      most_tiles =
          smaller<int64_t>(call.q_len / tile_tokens() + call.batch + 1, call.q_len) * s.packs;
    const bool is_unmasked = call.left == call.kNoLimit && call.right == call.kNoLimit;
    is_dynamic = most_tiles > sms && (s.is_ragged || (tiles_ > 1 && !is_unmasked));
    nanoseconds = time_of_whole_tiles(call, sms);
    return splits == 1 ? GEMMERY_OK : consider_shares(call, sms, splits);
  }

  int64_t rows_of_slots() const {
    return int64_t(2) * schedule.shares * schedule.abreast * tile_tokens() * schedule.packed_heads;
  }

 private:
  static constexpr int kMostAbreast = 8;
  static constexpr int kPrefetchedBytes = 16 << 10;  // by a block; more delays its own first keys
  static constexpr double kSectionWaves = 4, kSectionBytes = 20 << 20;  // under half of L2
  // The rates are rough, and a release's dispatch corrects them by the measured times.
  static constexpr double kFlopsOfAnSm = 6500, kBytesOfMemory = 3000;  // per ns
  static constexpr double kLaunch = 4000, kCombining = 2000;           // in ns
  static constexpr double kStartOfWork = 800 * C::kConsumers;

  int tile_tokens() const { return C::kConsumers * schedule.tokens; }
  int64_t count(const Attention& call) const { return tiles_ * call.batch * schedule.packs; }
  int64_t blocks_of(int keys) const {
    return larger<int64_t>(ceil_div(smaller(keys, schedule.span), C::kTileK), 1);
  }

  // The divisor of the group that gives the fewest tiles, and among those the fewest key loads.
  void pack_heads(const Attention& call) {
    Schedule& s = schedule;
    int64_t fewest = INT64_MAX;
    for (int heads = smaller(call.group(), kRows); heads > 0; --heads) {
      if (call.group() % heads) continue;
      const int tokens = smaller<int>(kRows / heads, ceil_div(call.q_len, C::kConsumers));
      const int64_t tiles = ceil_div(queries_, C::kConsumers * tokens);
      if (tiles * (call.group() / heads) >= fewest) continue;
      fewest = tiles * (call.group() / heads);
      s.packed_heads = heads, s.tokens = tokens, tiles_ = tiles;
    }
    s.packs = call.heads / s.packed_heads;
    s.by_packed_heads = Divisor::of(s.packed_heads), s.by_packs = Divisor::of(s.packs);
    s.by_tile_tokens = Divisor::of(tile_tokens()), s.by_group = Divisor::of(call.group());
  }

  void divide_keys(const Attention& call) {
    Schedule& s = schedule;
    s.span = smaller<int64_t>(int64_t(call.left) + call.right + tile_tokens(), call.capacity);
    s.box_keys = C::kTileK;
    if (C::kCache == Cache::kPaged)
      while (call.page_size % s.box_keys || C::kTileK % s.box_keys) s.box_keys -= 8;
    s.by_box_keys = Divisor::of(s.box_keys), s.by_page_size = Divisor::of(call.page_size);
  }

  Status consider_shares(const Attention& call, int sms, int splits) {
    Schedule& s = schedule;
    // As many packs go abreast as leave few SMs idle.
    s.abreast = kMostAbreast;
    while (s.packs % s.abreast || sms % s.abreast > sms / 32) --s.abreast;
    const int64_t units = most_tiles / s.abreast * (splits ? splits : blocks_of(call.capacity));
    const int64_t shares = splits ? units : smaller<int64_t>(sms / s.abreast, units);
    if (units > INT32_MAX / 2 || shares * s.abreast > INT32_MAX / (2 * kRows * C::kConsumers))
      return splits ? fail(GEMMERY_UNSUPPORTED, "splits: this call has too many tiles to split")
                    : GEMMERY_OK;
    const float time = time_of_shares(call, shares);
    // A cache may be far from full, and then its causal tiles are too uneven for shares.
    const bool may_share = !s.is_ragged || tiles_ == 1 || count(call) < sms;
    if (!splits && (time >= nanoseconds || !may_share)) return GEMMERY_OK;
    s.shares = shares, s.splits = splits;
    s.by_shares = Divisor::of(shares), s.by_abreast = Divisor::of(s.abreast);
    is_dynamic = false, nanoseconds = time;
    return GEMMERY_OK;
  }

  // The tensor cores bound it, or for small heads the exponentials, or else one consumer's steps.
  static double time_of_a_block() {
    const double units = C::kConsumers * 4. * larger(+C::kHeadDim, 80) / kFlopsOfAnSm;
    return kRows * C::kTileK * larger(units, (C::kHeadDim + 136) / 1550.);
  }

  double time_of_reading(const Attention& call) const {
    const double keys = smaller<double>(keys_, double(schedule.span) + queries_);
    return 4. * call.head_dim * call.batch *
           (call.kv_heads * keys + double(call.heads) * queries_) / kBytesOfMemory;
  }

  float time_of_whole_tiles(const Attention& call, int sms) const {
    const auto time_of = [&](int keys) {
      return kStartOfWork + time_of_a_block() * blocks_of(keys);
    };
    const double longest = time_of(keys_);
    const int samples = smaller<int64_t>(tiles_, 16);
    double typical = 0;
    for (int i = 0; i < samples; ++i) {
      const int later_tokens = (2 * i + 1) * tiles_ / (2 * samples) * tile_tokens();
      typical += time_of(keys_ - larger(later_tokens - call.right, 0));
    }
    typical /= samples;
    const double waves =
        typical < 0.99 * longest ? double(count(call)) / sms : ceil_div(count(call), sms);
    // Uneven lengths leave some SMs idle at the end.
    const double idling = call.lengths && call.batch > 1 ? longest / 2 : 0;
    return kLaunch + larger(larger(waves * typical, longest), time_of_reading(call)) + idling;
  }

  float time_of_shares(const Attention& call, int64_t shares) const {
    const int64_t tiles = count(call) / schedule.abreast;
    const double computing = time_of_a_block() * ceil_div(tiles * blocks_of(keys_), shares) +
                             kStartOfWork * ceil_div(tiles, shares);
    const double pieces = double(shares + smaller(shares, tiles)) * schedule.abreast;
    const double rows = smaller(queries_, tile_tokens()) * schedule.packed_heads;
    return kLaunch + larger(computing, time_of_reading(call)) + kCombining +
           8 * C::kHeadDim * pieces * rows / kBytesOfMemory;
  }

  int queries_, keys_;  // of a typical sequence
  int64_t tiles_;       // of one of its packs
};

}  // namespace gemmery::hopper_attention
