// Every step of every tile is done exactly once, and stream-K's waits cannot form a cycle.
#include <set>
#include <tuple>
#include <vector>

#include "common/tile_schedule.hpp"

bool is_sound(const gemmery::TileSchedule& s) {
  std::set<std::tuple<int, int, int>> done;
  for (int worker = 0; worker < s.workers; ++worker) {
    gemmery::WorkQueue queue(s, worker);
    if (queue.exhausted()) return false;  // the kernel assumes a first piece of work
    int handed_over = 0;
    bool waited = false;
    for (gemmery::Work w; !queue.exhausted();) {
      if (!queue.next(w) || w.first_step >= w.end_step || w.end_step > s.steps) return false;
      if (w.row < 0 || w.row >= s.rows || w.column < 0 || w.column >= s.columns) return false;
      for (int step = w.first_step; step < w.end_step; ++step)
        if (!done.insert({w.row, w.column, step}).second) return false;
      if (s.clustered && w.tile * s.splits + w.split != worker) return false;
      if (s.splits > 1) continue;
      if (w.end_step < s.steps && (waited || ++handed_over > 1)) return false;
      waited |= w.end_step == s.steps && w.first_step > 0;
    }
    if (gemmery::Work w; queue.next(w)) return false;
  }
  return int(done.size()) == s.rows * s.columns * s.steps;
}

// A rounded reciprocal errs most just below a multiple, at the largest dividends.
bool divides_exactly(uint32_t divisor) {
  const uint32_t most = INT32_MAX, multiple = most / divisor * divisor;
  for (uint32_t dividend : {0u, divisor - 1, divisor, multiple - 1, multiple, most})
    if (gemmery::Divisor::of(divisor).divide(dividend) != int(dividend / divisor)) return false;
  return true;
}

int main() {
  for (uint64_t divisor = 1; divisor <= INT32_MAX; divisor += 1 + divisor / 4096)
    if (!divides_exactly(divisor)) return printf("wrong quotient by %lu\n", divisor), 1;
  int checked = 0;
  for (int rows : {1, 2, 5, 17})
    for (int columns : {1, 3, 16})
      for (int steps : {1, 2, 7, 33})
        for (int band : {1, 4, 16})
          for (int workers : {1, 7, 66, 132})
            for (int factor : {1, 2, 5})
              for (int way : {0, 1, 2}) {
                if (factor > steps) continue;
                gemmery::TileSchedule s = {rows, columns, steps, gemmery::smaller(band, rows)};
                if (way == 0) s.split(factor, workers);
                if (way == 1) s.stream(factor, workers);
                if (way == 2) s.split_in_clusters(factor);
                if (!is_sound(s))
                  return printf("%d %d %d %d %d %d\n", rows, columns, steps, band, workers, factor);
                ++checked;
              }
  printf("%d schedules are sound\n", checked);
}
