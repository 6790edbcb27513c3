// A grouped GEMM's table. A small kernel writes it into the workspace, since the sizes may be known
// only on the device, and the workers of one persistent launch then walk it.
#pragma once

#include "common/divisor.hpp"
#include "common/gpu/launch.hpp"
#include "common/job.hpp"
#include "common/tile_schedule.hpp"

namespace gemmery::gpu {

struct TileShape {
  int m, n, k, band;

  GEMMERY_HOST_DEVICE int64_t count(int rows, int columns) const {
    return int64_t(unsigned(rows + m - 1) / m) * (unsigned(columns + n - 1) / n);
  }
};

template <class V>
struct Group {
  Problem<V> problem;
  int first_tile, end_tile;
  int rows, columns, steps, band;

  GEMMERY_HOST_DEVICE void set(const Problem<V>& p, const TileShape& tile, int first) {
    problem = p;
    rows = unsigned(p.m + tile.m - 1) / tile.m, columns = unsigned(p.n + tile.n - 1) / tile.n;
    steps = unsigned(p.k + tile.k - 1) / tile.k, band = smaller(rows, tile.band);
    first_tile = first, end_tile = first + rows * columns;
  }
};

// An Entry is a Group<V> with what its family adds, which complete(Entry::Template) fills in.
template <class V, class Entry>
class GroupTable {
 public:
  using Template = typename Entry::Template;
  static constexpr int kThreads = 32;

  // As many listed groups as fit in a kernel's 4 KB of parameters.
  struct Page {
    static constexpr int kGroups = smaller<int>(3072 / sizeof(Group<V>), kThreads);
    Group<V> groups[kGroups];
  };

  // `tiles` is exact for listed groups, and an upper bound for packed ones.
  Status plan(const Job<V>& job, const TileShape& tile, WorkspaceLayout& workspace,
              int64_t& tiles) {
    tile_ = tile;
    offset_ = workspace.add(job.members * sizeof(Entry));
    tiles = job.listed ? 0 : (job.members - 1) * tile.count(1, job.whole.n);
    for (int i = 0; i < job.known_count(); ++i) tiles += tile.count(job.known(i).m, job.known(i).n);
    if (tiles <= INT32_MAX / 2) return GEMMERY_OK;
    return fail(GEMMERY_UNSUPPORTED, "tiles: %ld tiles in %d groups are too many", tiles,
                job.members);
  }

  Entry* entries(char* workspace) const { return reinterpret_cast<Entry*>(workspace + offset_); }

  Status write(const Job<V>& job, const Template& shared, char* workspace, void* stream,
               bool overlap) const;

 private:
  TileShape tile_;
  uint64_t offset_;
};

// Fills a matrix with NaN, using every thread of the grid. Only bad input gets here.
template <class Bits>
GEMMERY_DEVICE void fill_with_nan(const Lines<Bits>& matrix) {
  const Lines<char> bytes = matrix.bytes();  // All ones is a NaN in every output type.
  for (int64_t line = blockIdx.x; line < bytes.lines; line += gridDim.x)
    for (int64_t at = threadIdx.x * 2; at < bytes.length; at += blockDim.x * 2)
      *reinterpret_cast<uint16_t*>(bytes.data + line * bytes.pitch + at) = UINT16_MAX;
}

// With a bad end, no row's group is known. The table then has no tile, and the output is all NaN.
template <class V, class Entry>
__global__ void tabulate_packed(Job<V> job, TileShape tile, Divisor by_tile_m,
                                typename Entry::Template shared, Entry* table) {
  launch_next_grid();
  wait_for_previous_grid();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned rows_before = 0;
  bool in_order = true;
#pragma unroll 8
  for (int i = 0, start = 0; i < job.members; ++i) {
    const int end = job.ends[i];
    in_order &= job.can_end(start, end);
    rows_before += (i < index) * by_tile_m.divide(unsigned(end) - start + tile.m - 1);
    start = end;
  }
  if (!in_order) fill_with_nan(job.whole.c);
  if (index >= job.members) return;
  Problem<V> problem = job.member(index);
  if (!in_order) problem.m = rows_before = 0;
  table[index].set(problem, tile, rows_before * tile.count(1, job.whole.n));
  table[index].complete(shared);
}

template <class V, class Entry>
__global__ void tabulate_listed(typename GroupTable<V, Entry>::Page page, int count,
                                typename Entry::Template shared, Entry* table) {
  launch_next_grid();
  wait_for_previous_grid();
  if (int(threadIdx.x) >= count) return;
  static_cast<Group<V>&>(table[threadIdx.x]) = page.groups[threadIdx.x];
  table[threadIdx.x].complete(shared);
}

template <class V, class Entry>
Status GroupTable<V, Entry>::write(const Job<V>& job, const Template& shared, char* workspace,
                                   void* stream, bool overlap) const {
  Launch how = {1, kThreads, stream, overlap};
  if (!job.listed) {
    how.blocks = ceil_div(job.members, kThreads);
    return launch(tabulate_packed<V, Entry>, how, job, tile_, Divisor::of(tile_.m), shared,
                  entries(workspace));
  }
  Page page = {};
  for (int first = 0, tiles = 0; first < job.members; first += Page::kGroups) {
    const int count = smaller(Page::kGroups, job.members - first);
    for (int i = 0; i < count; ++i) {
      page.groups[i].set(job.known(first + i), tile_, tiles);
      tiles = page.groups[i].end_tile;
    }
    GEMMERY_TRY(
        launch(tabulate_listed<V, Entry>, how, page, count, shared, entries(workspace) + first));
  }
  return GEMMERY_OK;
}

// Gives one worker its tiles from the table, as WorkQueue does from a schedule.
template <class Entry>
class GroupQueue {
 public:
  GEMMERY_DEVICE GroupQueue(const Entry* table, int members, int workers, int worker)
      : table_(table), members_(members), workers_(workers), tile_(worker) {}

  GEMMERY_DEVICE bool exhausted() const { return tile_ >= table_[members_ - 1].end_tile; }

  GEMMERY_DEVICE bool next(Work& work) {
    if (exhausted()) return false;
    while (tile_ >= table_[member_].end_tile) ++member_;
    const Entry& group = table_[member_];
    work = {tile_ - group.first_tile, 0, 0, 0, 0, group.steps, member_};
    TileSchedule schedule = {};
    schedule.rows = group.rows, schedule.columns = group.columns, schedule.band = group.band;
    schedule.place(work.tile, work.row, work.column);
    tile_ += workers_;
    return true;
  }

 private:
  const Entry* table_;
  int members_, workers_, tile_, member_ = 0;
};

}  // namespace gemmery::gpu
