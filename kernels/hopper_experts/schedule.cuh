// The order of the tiles. One persistent kernel computes both products, so that memory never idles
// between them.
//
// The slots are sorted by expert, and each expert's are cut into even runs. A tile is one run times
// some rows of one weight. Blocks take numbered tickets, and the first product's tiles have the
// lowest. So a tile of the second waits only for tiles that running blocks hold, and the kernel
// ends however few of its blocks are resident.
#pragma once

#include "common/experts.hpp"
#include "common/tile_schedule.hpp"

namespace gemmery::hopper_experts {

constexpr int kRunUnit = 16;  // Every run but an expert's last has a multiple of this many slots.
enum Product { kGateUp, kDown };

// What the routing kernel notes for each run: all about its expert.
struct alignas(16) ExpertRuns {
  int expert, first_position, count, first_run;
};

struct alignas(16) Tile {
  int count;  // of its slots; 0 says that no tile is left
  int first_position, expert, column;
  int product, run, steps;
  int is_only_run;
};

// A run's slots, among its expert's.
struct Stretch {
  int start, count;
};

template <int kWidth>
__device__ __forceinline__ Stretch stretch_of(const ExpertRuns& own, int index) {
  const unsigned runs = (own.count + kWidth - 1) / kWidth;
  const unsigned units = (own.count + kRunUnit - 1) / kRunUnit;
  const int share = units / runs, longer = units - share * runs;
  const int start = (index * share + smaller(index, longer)) * kRunUnit;
  return {start, smaller((share + (index < longer)) * kRunUnit, own.count - start)};
}

// The sorted slots and the kernels' counters, all in the workspace.
struct Routes {
  int* position_of_slot;  // or kSkipped or kOutOfRange
  int* token_at;          // for each position
  ExpertRuns* runs;
  uint64_t* finished_columns;  // of each run's first product
  int* run_count;
  uint32_t* tickets;  // that have been taken
};

struct Schedule {
  int columns[2], steps[2];  // for each product
  int band;                  // runs of one expert that are walked together
  int most_gate_up_tiles;

  // Finds a ticket's tile, of at most kWidth slots.
  template <int kWidth>
  __device__ Tile tile_of(unsigned ticket, int run_count, const ExpertRuns* table) const {
    const unsigned gate_up_tiles = run_count * columns[kGateUp];
    const int product = ticket < gate_up_tiles ? kGateUp : kDown;
    const unsigned index = ticket - product * gate_up_tiles;
    if (index >= run_count * columns[product]) return {};

    const ExpertRuns own = table[index / columns[product]];
    TileSchedule order;
    order.rows = (own.count + kWidth - 1) / kWidth, order.columns = columns[product];
    order.band = smaller(band, order.rows);
    int row, column;
    order.place(index - own.first_run * order.columns, row, column);
    const auto [start, count] = stretch_of<kWidth>(own, row);
    return {count,   own.first_position + start, own.expert,     column,
            product, own.first_run + row,        steps[product], order.rows == 1};
  }
};

template <class Element>
struct Parameters {
  Schedule schedule;
  Routes routes;
  // Each product's input, as a stage holds it: a plane for each 64 features, with a swizzled line
  // for each position. The first product's is null if it gathers the tokens itself.
  char* inputs[2];
  int planes;  // of the second product's input
  // The second product's results, by position. `feature_of_unit` has their order.
  uint16_t* partials;
  int partial_stride;
  int prefetched_bytes;  // by each of the threads that do
  bool evict_first;
  Experts<Element> call;

  __device__ char* input_at(int product, int plane, int position) const {
    return inputs[product] + (int64_t(plane) * call.slots() + position) * 128;
  }

  __device__ const ExpertWeights& weights_of(int product) const {
    return product == kDown ? call.down : call.gate_up;
  }

  // A share is one consumer warpgroup's part of a weight: two blocks of 64 rows. This gives a
  // block's first row, which may lie beyond the weight.
  __device__ int first_row(int product, int share, int block) const {
    if (product == kDown || call.interleaved) return (2 * share + block) * 64;
    return share * 64 < call.intermediate ? block * call.intermediate + share * 64
                                          : call.gate_up.rows;
  }
};

// A warp stores its 16 rows of both blocks side by side. This gives the first output feature of a
// unit of eight partials.
GEMMERY_HOST_DEVICE int feature_of_unit(int unit) {
  return unit / 16 * 128 + unit / 2 % 2 * 64 + unit / 4 % 4 * 16 + unit % 2 * 8;
}

}  // namespace gemmery::hopper_experts
