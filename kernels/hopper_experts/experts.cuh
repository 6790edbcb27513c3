// The persistent kernel of both products, and the host's plan and launch of the whole layer.
#pragma once

#include "common/nvidia/tensor_map.cuh"
#include "common/options.hpp"
#include "hopper_experts/consumer.cuh"
#include "hopper_experts/producers.cuh"
#include "hopper_experts/routing.cuh"

namespace gemmery::hopper_experts {

template <class B>
__device__ __forceinline__ void set_up(const WeightMaps& maps, SharedMemory<B> shared) {
  if constexpr (!B::kPacked)
    for (const CUtensorMap& map : maps.of_product) ptx::prefetch_tensor_map(&map);
  for (int stage = 0; stage < B::kStages; ++stage) {
    ptx::barrier_init<1 + B::kGatherThreads>(shared.full(stage));
    ptx::barrier_init<B::kConsumerWarps>(shared.empty(stage));
  }
  for (int place = 0; place < kQueuedTiles; ++place) {
    ptx::barrier_init<1>(shared.announced(place));
    ptx::barrier_init<B::kConsumerWarps + B::kGatherWarps>(shared.finished(place));
    ptx::barrier_init<1>(shared.vacant(place));
  }
  ptx::fence_barrier_init();
}

// Keeps memory busy while the slots are sorted, by prefetching the start of the first slots'
// gate_up lines into L2. The kernel that writes the ids may still be running. Then this fetches the
// wrong experts' weights, which only costs time.
template <class B>
__device__ __forceinline__ void prefetch_weights(const Parameters<typename B::Element>& p) {
  const ExpertWeights& weights = p.call.gate_up;
  const unsigned lines = B::kPacked       ? weights.rows / packed::kTileRows
                         : B::kTransposed ? weights.depth
                                          : weights.rows;
  const int64_t length =
      B::kPacked ? weights.line_bytes : 2 * int64_t(B::kTransposed ? weights.rows : weights.depth);
  const unsigned piece = threadIdx.x * gridDim.x + blockIdx.x,
                 slot = piece / lines % p.call.slots();
  const int64_t offset = int64_t(piece / lines / p.call.slots()) * p.prefetched_bytes;
  const int expert = p.call.expert(slot / p.call.top_k, slot % p.call.top_k);
  if (expert >= 0 && offset < length)
    ptx::bulk_prefetch(weights.line(expert, piece % lines) + offset,
                       smaller<int64_t>(p.prefetched_bytes, length - offset));
}

// The consumer warpgroups come first, and then the producers'.
template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kResidentBlocks)
    experts_kernel(const __grid_constant__ Parameters<typename B::Element> parameters,
                   const __grid_constant__ WeightMaps maps) {
  extern __shared__ __align__(1024) char shared_bytes[];
  const SharedMemory<B> shared(shared_bytes);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp == B::kConsumerWarps && ptx::elect_one()) set_up(maps, shared);
  if (threadIdx.x < kPrefetchThreads && parameters.prefetched_bytes)
    prefetch_weights<B>(parameters);
  __syncthreads();
  gpu::wait_for_previous_grid();
  gpu::launch_next_grid();

  if (const int role = warp - B::kConsumerWarps; role >= 0) {
    if constexpr (B::kConsumerRegisters > 0) ptx::shrink_registers<B::kProducerRegisters>();
    Producers<B> producers(parameters, maps, shared);
    if (role < B::kGatherWarps)
      producers.load_tokens(threadIdx.x % B::kGatherThreads);
    else if (role < B::kGatherWarps + 2 && ptx::elect_one())
      role == B::kGatherWarps ? producers.schedule_and_load_weights() : producers.report_tiles();
  } else {
    if constexpr (B::kConsumerRegisters > 0) ptx::grow_registers<B::kConsumerRegisters>();
    Consumer<B>(parameters, shared, warp).run();
  }
}

template <class Config, class Arguments>
class HopperExperts {
  using B = Block<Config>;
  using Element = typename B::Element;

 public:
  static Status plan(const Arguments& arguments, const Call& call, Plan& plan) {
    HopperExperts layer;
    GEMMERY_TRY(layer.prepare(arguments, call));
    plan.workspace_bytes = layer.lay_out(nullptr).bytes();
    plan.cost = layer.microseconds();
    plan.check_indices = check_indices;
    return GEMMERY_OK;
  }

  static Status run(const Arguments& arguments, const Call& call) {
    HopperExperts layer;
    GEMMERY_TRY(layer.prepare(arguments, call));
    char* workspace;
    GEMMERY_TRY(layer.lay_out(nullptr).locate(call, workspace));
    layer.lay_out(workspace);
    return layer.launch(call.stream);
  }

 private:
  static Status check_indices(const Call& call) {
    Arguments arguments;
    Experts<Element> experts;
    GEMMERY_TRY(arguments.read(call));
    GEMMERY_TRY(experts.template read<B>(arguments));
    return experts.check_indices();
  }

  template <class Given>
  static Status check_addressable(const Given& tensor, const char* name) {
    bool fits = tensor.in_whole_runs(8);
    for (int64_t stride : tensor.stride) fits &= stride < int64_t(1) << 39;
    if (fits) return GEMMERY_OK;
    return fail(GEMMERY_UNSUPPORTED,
                "alignment: %s needs an address and strides that are multiples of 16 bytes", name);
  }

  Status prepare(const Arguments& a, const Call& call) {
    constexpr int kSlotsOfASorter = 2048, kMostSorters = 64;
    Experts<Element>& c = p_.call;
    GEMMERY_TRY(c.template read<B>(a));
    GEMMERY_TRY(options_.read(call));
    if (c.hidden % 8 || c.intermediate % 8)
      return fail(GEMMERY_UNSUPPORTED,
                  "shape: hidden is %d and intermediate is %d, and both must be multiples of 8",
                  c.hidden, c.intermediate);
    if (c.experts > kMostExperts)
      return fail(GEMMERY_UNSUPPORTED, "experts: there are %d, and the most is %d", c.experts,
                  kMostExperts);
    if (double(c.tokens) * a.x.stride[0] > 0x1p35)
      return fail(GEMMERY_UNSUPPORTED, "strides: x spans more than 64 GiB");
    GEMMERY_TRY(check_addressable(a.x, "x"));
    GEMMERY_TRY(check_addressable(a.out, "out"));
    if constexpr (!B::kPacked) {
      GEMMERY_TRY(check_addressable(a.gate_up, "gate_up"));
      GEMMERY_TRY(check_addressable(a.down, "down"));
    }

    Schedule& s = p_.schedule;
    s.steps[kGateUp] = ceil_div(c.hidden, B::kDepth);
    s.steps[kDown] = ceil_div(c.intermediate, B::kDepth);
    p_.planes = s.steps[kDown] * B::kSlabs;
    p_.partial_stride = round_up(c.hidden, 128);
    p_.evict_first = options_.evict_first;
    s.columns[kGateUp] = ceil_div(p_.planes, B::kConsumers);
    s.columns[kDown] = ceil_div(c.hidden, 2 * B::kRows);
    s.band = options_.order;
    most_runs_ = lists_slots() ? c.top_k : smaller(c.experts, c.slots()) + c.slots() / B::kColumns;
    s.most_gate_up_tiles = smaller<int64_t>(int64_t(most_runs_) * s.columns[kGateUp], INT32_MAX);
    if (larger(most_tiles(), c.tokens * blocks_of_a_token()) > INT32_MAX)
      return fail(GEMMERY_UNSUPPORTED, "tiles: %ld are too many", most_tiles());
    sorting_.blocks = smaller<int64_t>(ceil_div(c.slots(), kSlotsOfASorter), kMostSorters);
    // With many slots, their experts' turn would come too late for the prefetch to be of use.
    const int prefetched = options_.lookahead * 1024 / (kPrefetchThreads * B::kResidentBlocks);
    p_.prefetched_bytes = sorting_.blocks == 1 ? prefetched / 128 * 128 : 0;
    sorting_.slots_each = ceil_div(c.slots(), sorting_.blocks);
    return GEMMERY_OK;
  }

  int64_t most_tiles() const {
    return int64_t(most_runs_) * (p_.schedule.columns[kGateUp] + p_.schedule.columns[kDown]);
  }

  int64_t blocks_of_a_token() const { return ceil_div(p_.partial_stride / 8, kCombineThreads); }

  WorkspaceLayout lay_out(char* base) {
    WorkspaceLayout layout;
    const auto place = [&](auto*& array, int64_t count) {
      array =
          decltype(+array)(reinterpret_cast<uintptr_t>(base) + layout.add(count * sizeof *array));
    };
    const int64_t slots = p_.call.slots();
    Routes& routes = p_.routes;
    place(p_.inputs[kDown], slots * p_.planes * kLineBytes);
    p_.inputs[kGateUp] = nullptr;
    if (options_.copy_tokens)
      place(p_.inputs[kGateUp], slots * p_.schedule.steps[kGateUp] * B::kDepth * 2);
    place(p_.partials, slots * p_.partial_stride);
    place(routes.position_of_slot, slots), place(routes.token_at, slots);
    place(routes.runs, most_runs_), place(routes.finished_columns, most_runs_);
    place(routes.run_count, 1), place(routes.tickets, 1);
    place(sorting_.counts, sorting_.blocks > 1 ? sorting_.blocks * p_.call.experts : 0);
    return layout;
  }

  // A rough time for uniform routes. The products are bound by memory, by L2 or by the tensor
  // cores.
  float microseconds() const {
    constexpr double kMemory = 3.1e6, kL2 = 7e6, kOneSm = 7e4, kFlops = 7.5e8;  // a microsecond
    const Experts<Element>& c = p_.call;
    const double used = c.experts * -expm1(-double(c.slots()) / c.experts), each = c.slots() / used;
    const double runs = larger(1.0, (each + 2 * sqrt(each)) / B::kColumns + 0.25);
    const double weights = 3.0 * c.hidden * c.intermediate * used;
    const double weight_bytes = double(B::kPieceBytes) / (64 * B::kDepth);
    const double through_l2 = weights * (weight_bytes * runs + each / B::kRows);
    const double columns = larger(each + 4, runs * (B::kPacked ? 48 : 32));
    const double flops = 2 * weights * columns * (options_.copy_tokens ? 1 : 1.06);
    const double last_tile = 2.0 * B::kRows * c.intermediate * weight_bytes;
    const double slot_bytes = 2.0 * c.hidden * c.slots() * (1 + options_.copy_tokens);
    return 6 + 3 * options_.copy_tokens + slot_bytes / kMemory + last_tile / kOneSm / 4 +
           larger(larger(weights * weight_bytes / kMemory, through_l2 / kL2), flops / kFlops);
  }

  // The axes are the contiguous one, the other of a matrix, and the experts.
  Status encode_map(CUtensorMap& map, const ExpertWeights& weights) const {
    const int length = B::kTransposed ? weights.rows : weights.depth;
    const cuuint64_t extents[] = {cuuint64_t(length),
                                  cuuint64_t(weights.rows + weights.depth - length),
                                  cuuint64_t(p_.call.experts)};
    const cuuint64_t strides[] = {cuuint64_t(weights.line_bytes), cuuint64_t(weights.expert_bytes)};
    const cuuint32_t box[] = {kLine, 64, 1};
    return nvidia::encode_tensor_map(map, weights.data, 2, 3, extents, strides, box);
  }

  bool lists_slots() const { return p_.call.tokens == 1 && p_.call.top_k <= 32; }

  Status launch_routing(void* stream) const {
    if (lists_slots())
      return gpu::launch(list_slots<B>, {1, 32, stream, options_.pdl != 0}, p_.call, p_.routes);
    gpu::Launch sort = {unsigned(sorting_.blocks), kSortThreads, stream, options_.pdl != 0,
                        unsigned(Sorting::shared_bytes(p_.call.experts))};
    if (sorting_.blocks > 1) {
      GEMMERY_TRY(gpu::launch(count_slots<B>, sort, p_.call, sorting_));
      sort.overlap_previous = true;
    }
    return gpu::launch(sort_slots<B>, sort, p_.call, sorting_, p_.routes);
  }

  Status launch(void* stream) {
    static gpu::PerContext prepared;
    gpu::Context context;
    int done;
    GEMMERY_TRY(gpu::find_context(stream, context));
    GEMMERY_TRY(prepared.get(context, done, [](const gpu::Context& context, int& value) {
      value = 1;
      return gpu::allow_shared_memory(reinterpret_cast<const void*>(experts_kernel<B>),
                                      context.device, B::kSharedBytes);
    }));
    WeightMaps maps = {};
    if constexpr (!B::kPacked) {
      GEMMERY_TRY(encode_map(maps.of_product[kGateUp], p_.call.gate_up));
      GEMMERY_TRY(encode_map(maps.of_product[kDown], p_.call.down));
    }

    GEMMERY_TRY(launch_routing(stream));
    if (options_.copy_tokens) {
      const unsigned copiers = most_runs_ * p_.schedule.steps[kGateUp];
      GEMMERY_TRY(gpu::launch(copy_tokens<B>, {copiers, kCopyThreads, stream, true}, p_));
    }
    const unsigned blocks = smaller<int64_t>(most_tiles(), context.sms * B::kResidentBlocks);
    GEMMERY_TRY(gpu::launch(experts_kernel<B>, {blocks, B::kThreads, stream, true, B::kSharedBytes},
                            p_, maps));
    return gpu::launch(
        combine_partials<B>,
        {unsigned(p_.call.tokens * blocks_of_a_token()), kCombineThreads, stream, true}, p_,
        Divisor::of(blocks_of_a_token()));
  }

  typename Config::Options options_;
  Parameters<Element> p_;
  Sorting sorting_;
  int most_runs_;
};

}  // namespace gemmery::hopper_experts
