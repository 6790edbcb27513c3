// The kernels before and after the products: one sorts the slots by expert, and one sums each
// token's partials.
//
// Atomics decide the order of an expert's slots. That changes no result, since a slot's sums do not
// depend on its place in a tile.
#pragma once

#include "common/gpu/launch.hpp"
#include "hopper_experts/schedule.cuh"

namespace gemmery::hopper_experts {

constexpr int kSortThreads = 512, kCopyThreads = 256, kCombineThreads = 128;
constexpr int kMostExperts = 4096;  // for which the counts fit a block's usual shared memory

// Each block sorts a stretch of the slots. If there are several, `count_slots` runs first.
struct Sorting {
  int blocks, slots_each;
  int* counts;  // for each block and expert

  static int shared_bytes(int experts) { return 8 * (experts + kSortThreads / 32); }

  // Calls visit(slot, token, expert) for the thread's slots.
  template <class Element, class Visit>
  __device__ __forceinline__ void for_each_slot(const Experts<Element>& call, Visit visit) const {
    constexpr int kBatch = 4;  // of loads that are in flight together
    const int end = smaller<int>(call.slots(), (blockIdx.x + 1) * slots_each);
    for (int first = blockIdx.x * slots_each + threadIdx.x; first < end;
         first += kBatch * kSortThreads) {
      int tokens[kBatch], experts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned slot = smaller(first + i * kSortThreads, end - 1);
        tokens[i] = slot / call.top_k;
        experts[i] = call.expert(tokens[i], slot - tokens[i] * call.top_k);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (first + i * kSortThreads < end) visit(first + i * kSortThreads, tokens[i], experts[i]);
    }
  }

  template <class Element>
  __device__ __forceinline__ void count_own(const Experts<Element>& call, int* own) const {
    for (int expert = threadIdx.x; expert < call.experts; expert += kSortThreads) own[expert] = 0;
    __syncthreads();
    gpu::wait_for_previous_grid();
    for_each_slot(call, [&](int, int, int expert) {
      if (expert >= 0) atomicAdd(own + expert, 1);
    });
    __syncthreads();
  }
};

template <class C>
__global__ void __launch_bounds__(kSortThreads)
    count_slots(const __grid_constant__ Experts<typename C::Element> call, const Sorting sorting) {
  extern __shared__ __align__(1024) char shared_bytes[];
  int* const own = reinterpret_cast<int*>(shared_bytes);
  gpu::launch_next_grid();
  sorting.count_own(call, own);
  for (int expert = threadIdx.x; expert < call.experts; expert += kSortThreads)
    sorting.counts[blockIdx.x * call.experts + expert] = own[expert];
}

// The sums of both values over the block's earlier threads.
__device__ __forceinline__ int2 sums_before(int2 own, int2* of_warps) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int2 sum = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int from = larger(lane - distance, 0);
    const int x = __shfl_sync(~0u, sum.x, from), y = __shfl_sync(~0u, sum.y, from);
    if (lane >= distance) sum.x += x, sum.y += y;
  }
  if (lane == 31) of_warps[warp] = sum;
  __syncthreads();
#pragma unroll
  for (int other = 0; other < kSortThreads / 32; ++other)
    if (other < warp) sum.x += of_warps[other].x, sum.y += of_warps[other].y;
  return {sum.x - own.x, sum.y - own.y};
}

template <class C>
__global__ void __launch_bounds__(kSortThreads)
    sort_slots(const __grid_constant__ Experts<typename C::Element> call, const Sorting sorting,
               const Routes routes) {
  extern __shared__ __align__(1024) char shared_bytes[];
  int2* const of_warps = reinterpret_cast<int2*>(shared_bytes);
  int* const totals = reinterpret_cast<int*>(of_warps + kSortThreads / 32);
  int* const cursors = totals + call.experts;  // the position of this block's next slot
  const unsigned each = (call.experts + kSortThreads - 1) / kSortThreads;
  const int first = threadIdx.x * each, end = smaller<int>(first + each, call.experts);
  gpu::launch_next_grid();
  if (sorting.blocks == 1)
    sorting.count_own(call, totals);
  else
    gpu::wait_for_previous_grid();

  const auto runs_of = [](unsigned count) { return int((count + C::kColumns - 1) / C::kColumns); };
  int2 own = {0, 0};  // slots and runs
  for (int expert = first; expert < end; ++expert) {
    int total = 0, earlier = 0;
    if (sorting.blocks == 1) {
      total = totals[expert];
    } else {
#pragma unroll 16
      for (int block = 0; block < sorting.blocks; ++block) {
        const int count = sorting.counts[block * call.experts + expert];
        total += count, earlier += block < blockIdx.x ? count : 0;
      }
    }
    totals[expert] = total, cursors[expert] = earlier;
    own.x += total, own.y += runs_of(total);
  }

  int2 next = sums_before(own, of_warps);
  for (int expert = first; expert < end; ++expert) {
    const ExpertRuns entry = {expert, next.x, totals[expert], next.y};
    cursors[expert] += next.x;
    next.x += entry.count, next.y += runs_of(entry.count);
    for (int run = entry.first_run + blockIdx.x; run < next.y; run += sorting.blocks)
      routes.runs[run] = entry, routes.finished_columns[run] = 0;
  }
  if (blockIdx.x == 0 && threadIdx.x == kSortThreads - 1)
    *routes.run_count = next.y, *routes.tickets = 0;
  __syncthreads();

  sorting.for_each_slot(call, [&](int slot, int token, int expert) {
    const int position = expert < 0 ? expert : atomicAdd(cursors + expert, 1);
    routes.position_of_slot[slot] = position;
    if (position >= 0) routes.token_at[position] = token;
  });
}

// One token's slots need no sorting, so one warp makes each a run of its own.
template <class C>
__global__ void __launch_bounds__(32)
    list_slots(const __grid_constant__ Experts<typename C::Element> call, const Routes routes) {
  const int slot = threadIdx.x;
  gpu::launch_next_grid();
  gpu::wait_for_previous_grid();
  const int expert = slot < call.top_k ? call.expert(0, slot) : call.kSkipped;
  const unsigned used = __ballot_sync(~0u, expert >= 0);
  const int run = __popc(used & ((1u << slot) - 1));
  if (slot == 0) *routes.run_count = __popc(used), *routes.tickets = 0;
  if (slot < call.top_k) routes.position_of_slot[slot] = expert < 0 ? expert : run;
  if (expert < 0) return;
  routes.runs[run] = {expert, run, 1, run};
  routes.token_at[run] = routes.finished_columns[run] = 0;
}

// Copies the tokens into the planes of the first product's input. A block has one run's lines of
// one step. That pays where many tiles read each line.
template <class C>
__global__ void __launch_bounds__(kCopyThreads)
    copy_tokens(const __grid_constant__ Parameters<typename C::Element> p) {
  constexpr int kUnits = C::kDepth / 8, kAtOnce = kCopyThreads / kUnits;
  constexpr int kPasses = (C::kColumns + kAtOnce - 1) / kAtOnce;
  gpu::launch_next_grid();
  gpu::wait_for_previous_grid();
  const int run = blockIdx.x / p.schedule.steps[kGateUp];
  if (run >= *p.routes.run_count) return;
  const ExpertRuns own = p.routes.runs[run];
  const auto [start, count] = stretch_of<C::kColumns>(own, run - own.first_run);
  const int unit = blockIdx.x % p.schedule.steps[kGateUp] * kUnits + threadIdx.x % kUnits;
  const int first = own.first_position + start;
  uint4 features[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int line = smaller<int>(pass * kAtOnce + threadIdx.x / kUnits, count - 1);
    const auto* const token =
        reinterpret_cast<const uint4*>(p.call.x.at(p.routes.token_at[first + line]));
    features[pass] = unit * 8 < p.call.hidden ? token[unit] : uint4{};
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass)
    if (const int line = pass * kAtOnce + threadIdx.x / kUnits; line < count)
      reinterpret_cast<uint4*>(p.input_at(kGateUp, unit / 8, first + line))[(unit ^ line) % 8] =
          features[pass];
}

// A thread sums eight features of one token, over its slots in order. The products' kernel lets
// this one start only after the sorting has ended, so the positions are read before the wait.
template <class C>
__global__ void __launch_bounds__(kCombineThreads)
    combine_partials(const __grid_constant__ Parameters<typename C::Element> p,
                     const Divisor by_blocks_of_a_token) {
  using Unit = Run<typename C::Element, 8>;
  constexpr int kBatch = 8;  // of loads that are in flight together
  const auto& call = p.call;
  gpu::launch_next_grid();
  const int token = by_blocks_of_a_token.divide(blockIdx.x);
  const int blocks = (p.partial_stride / 8 + kCombineThreads - 1) / kCombineThreads;
  const int unit = (blockIdx.x - token * blocks) * kCombineThreads + threadIdx.x;
  if (feature_of_unit(unit) >= call.hidden) return;
  float sums[8] = {};
  for (int first = 0; first < call.top_k; first += kBatch) {
    int positions[kBatch];
    float weights[kBatch];
    Unit partials[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      positions[i] = call.kSkipped;
      if (first + i >= call.top_k) continue;
      positions[i] = p.routes.position_of_slot[token * call.top_k + first + i];
      weights[i] = call.weight(token, first + i);
    }
    gpu::wait_for_previous_grid();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint16_t* const row = p.partials + int64_t(positions[i]) * p.partial_stride;
      partials[i] = positions[i] >= 0 ? reinterpret_cast<const Unit*>(row)[unit] : Unit{};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (positions[i] == call.kSkipped) continue;
      const float weight = positions[i] < 0 ? not_a_number() : weights[i];
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += weight * partials[i][j];
    }
  }
  *reinterpret_cast<Unit*>(call.out.at(token, feature_of_unit(unit))) = Unit::rounded(sums);
}

}  // namespace gemmery::hopper_experts
