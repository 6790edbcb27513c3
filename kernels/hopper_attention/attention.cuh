// The persistent kernel, and the host's plan and launch of it.
#pragma once

#include "common/nvidia/tensor_map.cuh"
#include "common/options.hpp"
#include "hopper_attention/combine.cuh"
#include "hopper_attention/consumer.cuh"
#include "hopper_attention/producer.cuh"
#include "hopper_attention/schedule.cuh"

namespace gemmery::hopper_attention {

// The consumer warpgroups come first, and then the producers' warps.
template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_kernel(const __grid_constant__ Parameters parameters,
                     const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char shared_bytes[];
  const SharedMemory<C> shared{shared_bytes};
  const int warp = uniform(threadIdx.x / 32), producer = warp - 4 * C::kConsumers;
  if (warp == 0 && ptx::elect_one()) shared.init_barriers();
  if (warp == 1 && ptx::elect_one()) {
    ptx::prefetch_tensor_map(&maps.k);
    ptx::prefetch_tensor_map(&maps.q);
    ptx::prefetch_tensor_map(&maps.v);
  }
  gpu::launch_next_grid();
  __syncthreads();

  if (producer >= 0) {
    if constexpr (C::kConsumers > 1) ptx::shrink_registers<C::kProducerRegisters>();
    gpu::wait_for_previous_grid();
    if (producer == 2) {
      const QueryLoader<C> loader(parameters, maps.q, shared);
      if (parameters.schedule.shares)
        loader.template run<EqualShares<C>>();
      else
        loader.template run<WholeTiles<C>>();
    } else if (producer < 2) {
      KeyLoader<C>(parameters, producer == kKeys ? maps.k : maps.v, shared, Ring(producer)).run();
    }
  } else {
    if constexpr (C::kConsumers > 1) ptx::grow_registers<C::kConsumerRegisters>();
    if constexpr (C::kCache == Cache::kContiguous) prefetch_first_keys<C>(parameters);
    Consumer<C>(parameters, shared, warp / 4).run();
  }
}

template <class C, class Arguments>
class HopperAttention {
 public:
  static constexpr bool kTakesMasks = true;

  static Status plan(const Arguments& arguments, const Call& call, Plan& plan) {
    HopperAttention attention;
    GEMMERY_TRY(attention.prepare(arguments, call));
    plan.workspace_bytes = attention.workspace_.bytes();
    plan.cost = attention.scheduler_.nanoseconds;
    plan.check_indices = check_indices;
    return GEMMERY_OK;
  }

  static Status run(const Arguments& arguments, const Call& call) {
    HopperAttention attention;
    GEMMERY_TRY(attention.prepare(arguments, call));
    return attention.launch(call);
  }

 private:
  static Status check_indices(const Call& call) {
    Arguments arguments;
    Attention attention;
    GEMMERY_TRY(arguments.read(call));
    GEMMERY_TRY(attention.read<C>(arguments));
    return attention.check_indices();
  }

  // The work is divided for the whole device, so the workspace and the results' bits are the same
  // in every context. Only the grid follows the context's SMs.
  Status prepare(const Arguments& a, const Call& call) {
    Attention& attention = parameters_.call;
    GEMMERY_TRY(attention.read<C>(a));
    typename C::Options options;
    GEMMERY_TRY(options.read(call));
    GEMMERY_TRY(check_addressable(a.q, "q"));
    GEMMERY_TRY(check_addressable(a.k, "k"));
    GEMMERY_TRY(check_addressable(a.v, "v"));
    GEMMERY_TRY(check_addressable(a.out, "out"));
    if (C::kCache == Cache::kPaged && attention.page_size % 8)
      return fail(GEMMERY_UNSUPPORTED, "page_size: it is %d, and must be a multiple of 8",
                  attention.page_size);
    int device_sms;
    GEMMERY_TRY(gpu::count_multiprocessors(device_sms));
    GEMMERY_TRY(scheduler_.plan(attention, device_sms, options.splits));

    const Schedule& schedule = parameters_.schedule = scheduler_.schedule;
    parameters_.scales = scales_of(attention);
    if (scheduler_.is_dynamic) claims_offset_ = workspace_.add(sizeof *schedule.claims);
    if (schedule.shares) {
      values_offset_ = workspace_.add(scheduler_.rows_of_slots() * C::kHeadDim * sizeof(float));
      statistics_offset_ = workspace_.add(scheduler_.rows_of_slots() * sizeof(float2));
      cuts_offset_ = workspace_.add(schedule.shares * schedule.abreast * sizeof(CutTile));
    }
    return GEMMERY_OK;
  }

  template <class Given>
  static Status check_addressable(const Given& tensor, const char* name) {
    bool fits = tensor.in_whole_runs(8);
    for (int64_t stride : tensor.stride) fits &= stride < int64_t(1) << 39;
    if (fits || tensor.empty()) return GEMMERY_OK;
    return fail(GEMMERY_UNSUPPORTED,
                "alignment: %s needs an address and strides that are multiples of 16 bytes", name);
  }

  // An axis of one element may have any stride, which TMA might refuse.
  static cuuint64_t bytes_of(int64_t stride, int extent) {
    return 2 * (extent > 1 ? stride : C::kHeadDim);
  }

  // The axes are (head_dim, heads, tokens, sequences). Loads beyond them give zeros.
  Status encode_queries(CUtensorMap& map) const {
    const Attention& a = parameters_.call;
    const Schedule& s = parameters_.schedule;
    const unsigned outer = a.cu_seqlens_q ? 1 : a.batch;
    const cuuint64_t extents[] = {unsigned(a.head_dim), unsigned(a.heads), unsigned(a.q_len),
                                  outer};
    const cuuint64_t strides[] = {bytes_of(a.q.head_stride, a.heads),
                                  bytes_of(a.q.token_stride, a.q_len),
                                  bytes_of(a.q.outer_stride, outer)};
    const cuuint32_t box[] = {kSlabColumns, unsigned(s.packed_heads), unsigned(s.tokens), 1};
    return nvidia::encode_tensor_map(map, a.q.data, 2, 4, extents, strides, box);
  }

  // The axes are (head_dim, heads, a box's tokens, its first token, sequences or pages): see
  // KeyLoader. Without keys every load gives zeros, so any address serves.
  Status encode_keys(CUtensorMap& map, const HeadVectors<const uint16_t>& tensor) const {
    const Attention& a = parameters_.call;
    const unsigned heads = a.capacity ? a.kv_heads : 1, tokens = a.capacity ? a.page_size : 1;
    const unsigned outer = a.capacity ? a.pages : 1, box_keys = parameters_.schedule.box_keys;
    const cuuint64_t extents[] = {unsigned(a.head_dim), heads, box_keys, tokens, outer};
    const cuuint64_t strides[] = {
        bytes_of(tensor.head_stride, heads), bytes_of(tensor.token_stride, tokens),
        bytes_of(tensor.token_stride, tokens), bytes_of(tensor.outer_stride, outer)};
    const cuuint32_t box[] = {kSlabColumns, 1, box_keys, 1, 1};
    return nvidia::encode_tensor_map(map, a.capacity ? tensor.data : a.q.data, 2, 5, extents,
                                     strides, box);
  }

  Status launch(const Call& call) {
    static gpu::PerContext prepared;
    gpu::Context context;
    int done;
    GEMMERY_TRY(gpu::find_context(call.stream, context));
    GEMMERY_TRY(prepared.get(context, done, [](const gpu::Context& context, int& value) {
      value = 1;
      return gpu::allow_shared_memory(reinterpret_cast<const void*>(attention_kernel<C>),
                                      context.device, C::kSharedBytes);
    }));
    TensorMaps maps;
    GEMMERY_TRY(encode_queries(maps.q));
    GEMMERY_TRY(encode_keys(maps.k, parameters_.call.k));
    GEMMERY_TRY(encode_keys(maps.v, parameters_.call.v));
    char* workspace;
    GEMMERY_TRY(workspace_.locate(call, workspace));
    Schedule& schedule = parameters_.schedule;
    parameters_.partials = {reinterpret_cast<float*>(workspace + values_offset_),
                            reinterpret_cast<float2*>(workspace + statistics_offset_),
                            reinterpret_cast<CutTile*>(workspace + cuts_offset_)};
    if (scheduler_.is_dynamic)
      schedule.claims = reinterpret_cast<unsigned long long*>(workspace + claims_offset_);
    const unsigned blocks = schedule.shares ? schedule.shares * schedule.abreast
                                            : smaller<int64_t>(scheduler_.most_tiles, context.sms);
    GEMMERY_TRY(gpu::launch(attention_kernel<C>,
                            {blocks, C::kThreads, call.stream, true, C::kSharedBytes}, parameters_,
                            maps));
    if (!schedule.shares) return GEMMERY_OK;
    using Grid = CombineGrid<C>;
    return gpu::launch(
        combine_pieces<C>,
        {blocks * Grid::blocks_of_a_tile(schedule), Grid::kThreads, call.stream, true},
        parameters_);
  }

  Parameters parameters_;
  Scheduler<C> scheduler_;
  WorkspaceLayout workspace_;
  uint64_t claims_offset_ = 0, values_offset_ = 0, statistics_offset_ = 0, cuts_offset_ = 0;
};

}  // namespace gemmery::hopper_attention
