// Shares a GEMM's tiles out among the workers of a persistent grid.
#pragma once

#include "common/divisor.hpp"

namespace gemmery {

// A range of one tile's K steps.
struct Work {
  int tile, row, column;
  int split;
  int first_step, end_step;
  int member = 0;  // of a batch, or of the groups
};

// First come the units: each of the first `unit_tiles` tiles, cut into `splits` ranges of K.
// The other tiles are streamed: their steps are laid end to end and cut evenly among
// `stream_workers`, so that the last wave has no idle workers.
struct TileSchedule {
  int rows, columns, steps;
  int band;  // tile rows that are walked together, so that a wave's operands stay in L2
  int workers;
  int unit_tiles, splits;
  int stream_workers, stream_share, stream_longer;  // the first `longer` take one step more
  int members = 1;                                  // of a batch: each has rows x columns tiles
  int split_share, split_longer;                    // likewise for the steps of a split tile
  bool clustered;  // each unit has a worker, and those of one tile are neighbours
  // What a worker divides by. `split` and `stream` work them out from the fields above.
  Divisor by_band_tiles, by_band, by_last_band, by_unit_run, by_steps, by_member_tiles;

  GEMMERY_HOST_DEVICE int units() const { return unit_tiles * splits; }

  GEMMERY_HOST_DEVICE int stream_start(int worker) const {
    return worker * stream_share + smaller(worker, stream_longer);
  }

  // Finds a tile's row and column. Without `kHasDivisors`, only `rows`, `columns` and `band` need
  // be set.
  template <bool kHasDivisors = false>
  GEMMERY_HOST_DEVICE void place(int tile, int& row, int& column) const {
    const unsigned band_tiles = band * columns;
    const unsigned index = kHasDivisors ? by_band_tiles.divide(tile) : tile / band_tiles;
    const unsigned within = tile - index * band_tiles;
    const int height = smaller<int>(band, rows - index * band);
    if constexpr (kHasDivisors) {
      const int in_whole_band = by_band.divide(within), in_last_band = by_last_band.divide(within);
      column = height == band ? in_whole_band : in_last_band;
    } else {
      column = within / height;
    }
    row = index * band + within - column * height;
    if (index % 2) column = columns - 1 - column;  // turn back over what is still cached
  }

  template <bool kBatched>
  GEMMERY_HOST_DEVICE void place(Work& work) const {
    if constexpr (kBatched) work.member = by_member_tiles.divide(work.tile);
    place<true>(work.tile - (kBatched ? work.member * rows * columns : 0), work.row, work.column);
  }

  // Cuts every tile into `split_count` units.
  void split(int split_count, int available) {
    unit_tiles = rows * columns * members;
    splits = split_count;
    split_share = steps / splits, split_longer = steps % splits;
    workers = smaller(available, units());
    stream_workers = stream_share = stream_longer = 0;
    clustered = false;
    by_band_tiles = Divisor::of(band * columns);
    by_band = Divisor::of(band);
    by_last_band = Divisor::of(rows % larger(band, 1));
    by_unit_run = Divisor::of(unit_tiles);
    by_steps = Divisor::of(steps);
    by_member_tiles = Divisor::of(rows * columns);
  }

  // Like `split`, for a grid in which one cluster takes each tile.
  void split_in_clusters(int split_count) {
    split(split_count, INT32_MAX);
    clustered = splits > 1;
    by_unit_run = Divisor::of(splits);
  }

  // Streams the tiles of the last, partial wave, with about `sharers` workers to each at most.
  void stream(int sharers, int available) {
    split(1, available);
    const int left_over = unit_tiles % available;
    if (left_over == 0) return;
    unit_tiles -= left_over;
    stream_workers = smaller(available, left_over * smaller(sharers, steps));
    stream_share = left_over * steps / stream_workers;
    stream_longer = left_over * steps % stream_workers;
    workers = larger(workers, stream_workers);
  }
};

// Gives one worker its pieces of work from a schedule.
template <bool kBatched = false>
class WorkQueue {
 public:
  GEMMERY_HOST_DEVICE WorkQueue(const TileSchedule& schedule, int worker)
      : schedule_(schedule), worker_(worker), unit_(worker) {
    stream_end_ = worker < schedule.stream_workers ? schedule.stream_start(worker + 1) : 0;
  }

  GEMMERY_HOST_DEVICE bool exhausted() const {
    return unit_ >= schedule_.units() && stream_end_ <= schedule_.stream_start(worker_);
  }

  GEMMERY_HOST_DEVICE bool next(Work& work) {
    const TileSchedule& s = schedule_;
    if (unit_ < s.units()) {
      const int run = s.splits > 1 ? s.by_unit_run.divide(unit_) : 0;
      const int split = s.clustered ? unit_ - run * s.splits : run;
      const int first = split * s.split_share + smaller(split, s.split_longer);
      const int end = first + s.split_share + (split < s.split_longer);
      work = {s.clustered ? run : unit_ - run * s.unit_tiles, 0, 0, split, first, end};
      unit_ += s.workers;
    } else if (stream_end_ > s.stream_start(worker_)) {
      // Stream-K's tiles go backwards: a worker hands over its share of a later tile before it
      // waits for the shares of an earlier one, and it waits only for lower-numbered workers, which
      // started first.
      const int tile = s.by_steps.divide(stream_end_ - 1), origin = tile * s.steps;
      const int start = larger(s.stream_start(worker_), origin);
      work = {s.unit_tiles + tile, 0, 0, 0, start - origin, stream_end_ - origin};
      stream_end_ = start;
    } else {
      return false;
    }
    s.place<kBatched>(work);
    return true;
  }

 private:
  const TileSchedule& schedule_;
  int worker_, unit_, stream_end_;
};

}  // namespace gemmery
