// Threads claim blocks of queries, the longest first. Where those are too few, the keys are split.
#pragma once

#include "common/cpu/threads.hpp"
#include "common/options.hpp"
#include "cpu_attention/block.hpp"

namespace gemmery::cpu_attention {

template <class C, class Arguments>
class CpuAttention {
  using Accumulators = typename Block<C>::Accumulators;

 public:
  static constexpr bool kTakesMasks = true;

  static Status plan(const Arguments& arguments, const Call& call, Plan& plan) {
    CpuAttention attention;
    GEMMERY_TRY(attention.prepare(arguments, call, cpu::kAnyWorkspace));
    plan.workspace_bytes = attention.workspace_.bytes();
    plan.cost = attention.cycles_;
    return GEMMERY_OK;
  }

  static Status run(const Arguments& arguments, const Call& call) {
    CpuAttention attention;
    GEMMERY_TRY(attention.prepare(arguments, call, call.workspace_bytes));
    GEMMERY_TRY(attention.call_.check_indices());
    char* workspace = nullptr;
    GEMMERY_TRY(attention.workspace_.locate(call, workspace));
#pragma omp parallel num_threads(attention.threads_)
    attention.work(
        reinterpret_cast<Block<C>*>(workspace + attention.blocks_offset_)[omp_get_thread_num()],
        reinterpret_cast<Accumulators*>(workspace));
    return GEMMERY_OK;
  }

 private:
  // Neither the cost nor the splits depend on the threads, so the results' bits do not.
  Status prepare(const Arguments& arguments, const Call& call, uint64_t room) {
    constexpr double kCyclesForAThread = 1 << 14;  // With less, waking one does not pay.
    constexpr int kRowsLikePacking = 12;           // Packing a block takes about as long as these.
    GEMMERY_TRY(call_.read<C>(arguments));
    typename C::Options options;
    GEMMERY_TRY(options.read(call));
    rows_ = int64_t(call_.q_len) * call_.group();
    streams_ = int64_t(arguments.batch) * call_.kv_heads;
    const int64_t whole_tiles = ceil_div(rows_, C::kBlockQ);

    const double keys = typical_keys() + C::kBlockK / 2;
    const double rows = round_up(rows_, kTileRows) + kRowsLikePacking * whole_tiles;
    const double cycles = streams_ * rows * keys * call_.head_dim / kLanes;
    threads_ = smaller<double>(omp_get_max_threads(), 1 + cycles / kCyclesForAThread);
    splits_ = options.splits ? options.splits : choose_splits(streams_ * whole_tiles);
    // Where the threads still outnumber the tasks, the blocks of queries are cut smaller.
    const int64_t share = ceil_div(rows_, ceil_div(threads_, streams_ * splits_));
    tile_rows_ =
        smaller<int64_t>(round_up(larger<int64_t>(share, kRowsLikePacking), kTileRows), C::kBlockQ);
    tiles_ = ceil_div(rows_, tile_rows_);
    threads_ = smaller<int64_t>(threads_, streams_ * tiles_ * splits_);
    cycles_ = 1000 + cycles;
    if (splits_ > 1) workspace_.add(streams_ * rows_ * splits_ * sizeof(Accumulators));
    blocks_offset_ = cpu::add_thread_parts(workspace_, room, threads_, sizeof(Block<C>));
    return GEMMERY_OK;
  }

  // Plans do not read the offsets, so they take packed sequences to be equal.
  int64_t mean_queries() const { return call_.q_len / (call_.cu_seqlens_q ? call_.batch : 1); }
  int64_t most_keys() const {
    const int64_t held = call_.capacity / (call_.cu_seqlens_k ? call_.batch : 1);
    return smaller(held, mean_queries() + call_.left + call_.right);
  }
  int64_t typical_keys() const {
    const int64_t hidden = call_.causal ? (mean_queries() - 1) / 2 : 0;
    return smaller(larger<int64_t>(most_keys() - hidden, 0), int64_t(1) + call_.left + call_.right);
  }

  // Chooses enough splits for a large processor, as long as a split's keys far outweigh the
  // combining of its rows.
  int choose_splits(int64_t tasks) const {
    constexpr int kWantedTasks = 64;
    const int64_t least_keys = smaller<int64_t>(128 * round_up(rows_, kTileRows), 2048);
    return smaller(ceil_div(kWantedTasks, tasks), larger<int64_t>(most_keys() / least_keys, 1));
  }

  // A stream is one KV head of a sequence, or of all the sequences if they are packed.
  void work(Block<C>& block, Accumulators* partials) const {
#pragma omp for schedule(dynamic)
    for (int64_t index = 0; index < streams_ * tiles_ * splits_; ++index) {
      const int64_t stream = index / splits_ / tiles_, split = index % splits_;
      int64_t first = (tiles_ - 1 - index / splits_ % tiles_) * tile_rows_;
      for (const int64_t end = smaller(first + tile_rows_, rows_); first < end;) {
        const Rows rows = rows_from(stream, first, end);
        const Accumulators* const accumulators = block.attend(call_, rows, split, splits_);
        for (int i = 0; i < rows.count; ++i, ++first) {
          if (splits_ == 1)
            store(stream, first, accumulators[i]);
          else
            partials[(stream * rows_ + first) * splits_ + split] = accumulators[i];
        }
      }
    }
    if (splits_ == 1) return;
#pragma omp for
    for (int64_t row = 0; row < streams_ * rows_; ++row) {
      Accumulators* const accumulators = partials + row * splits_;
      for (int split = 1; split < splits_; ++split)
        accumulators->add(accumulators[split], logit_scale_log2(call_));
      store(row / rows_, row % rows_, *accumulators);
    }
  }

  // A stream's rows from `first`, up to `end` or to the end of the first one's sequence.
  Rows rows_from(int64_t stream, int64_t first, int64_t end) const {
    int index = stream / call_.kv_heads;
    if (call_.cu_seqlens_q) {  // Finds the last sequence that starts at or before the row.
      for (int after = call_.batch + 1; after - index > 1;) {
        const int middle = (index + after) / 2;
        (call_.cu_seqlens_q[middle] <= first / call_.group() ? index : after) = middle;
      }
    }
    const Sequence s = call_.sequence(index);
    const int64_t within = first - int64_t(s.q_first) * call_.group();
    const int64_t count = smaller(end - first, int64_t(s.q_count) * call_.group() - within);
    return {index, s, int(stream % call_.kv_heads), within, int(count)};
  }

  // A row with no key may hold NaN, so it is set to zero rather than multiplied by zero.
  void store(int64_t stream, int64_t row, const Accumulators& accumulators) const {
    const int outer = stream / call_.kv_heads, token = row / call_.group();
    const int head = stream % call_.kv_heads * call_.group() + row % call_.group();
    float total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += accumulators.weights[lane];
    float factor = 1 / total, lse = -INFINITY;
    if (total != 0 && (call_.lse.data || call_.sinks))
      lse = accumulators.largest * logit_scale(call_) + logf(total);
    if (call_.sinks) {
      const float sink = call_.sinks[head], lead = sink - lse;
      factor /= 1 + expf(lead);
      lse = total == 0 ? sink : (lead > 0 ? sink : lse) + log1pf(expf(-fabsf(lead)));
    }
    uint16_t* const to = call_.out.at(outer, token, head);
    for (int i = 0; i * kLanes < call_.head_dim; ++i)
      cpu::store_floats<typename C::Element>(
          to + i * kLanes, call_.head_dim - i * kLanes,
          total == 0 ? Floats{} : accumulators.values[i] * factor);
    if (call_.lse.data) *call_.lse.at(outer, head, token) = lse;
  }

  Attention call_;
  WorkspaceLayout workspace_;
  uint64_t blocks_offset_ = 0;
  int64_t streams_, rows_, tiles_;  // The last two are those of one stream.
  int tile_rows_, threads_, splits_;
  float cycles_;
};

}  // namespace gemmery::cpu_attention
