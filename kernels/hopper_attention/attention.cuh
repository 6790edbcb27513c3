// The persistent kernel, and the host's plan and launch of it.
#pragma once

#include "common/nvidia/tensor_map.cuh"
#include "common/options.hpp"
#include "hopper_attention/consumer.cuh"
#include "hopper_attention/producer.cuh"
#include "hopper_attention/schedule.cuh"

namespace gemmery::hopper_attention {

// The consumer warpgroups come first, and then the producer's warp.
template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_kernel(const __grid_constant__ Parameters parameters,
                     const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char shared_bytes[];
  const SharedMemory<C> shared{shared_bytes};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp == 0 && ptx::elect_one()) shared.init_barriers();
  if (warp == 1 && ptx::elect_one()) {
    ptx::prefetch_tensor_map(&maps.k);
    ptx::prefetch_tensor_map(&maps.q);
    ptx::prefetch_tensor_map(&maps.v);
  }
  if (parameters.schedule.splits > 1) gpu::launch_next_grid();
  __syncthreads();

  if (warp >= 4 * C::kConsumers) {
    if constexpr (C::kConsumers > 1) ptx::shrink_registers<C::kProducerRegisters>();
    if (warp == 4 * C::kConsumers) Producer<C>(parameters, maps, shared).run();
  } else {
    if constexpr (C::kConsumers > 1) ptx::grow_registers<C::kConsumerRegisters>();
    Consumer<C>(parameters, shared, warp / 4).run();
  }
}

// The counter is cleared by a kernel and not by a memset, so that the main kernel's start can
// overlap it.
template <class C>
__global__ void clear_counter(uint32_t* counter) {
  gpu::launch_next_grid();
  *counter = 0;
}

template <class C, class Arguments>
class HopperAttention {
 public:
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
    if (scheduler_.is_dynamic) counter_offset_ = workspace_.add(sizeof(uint32_t));
    if (schedule.splits > 1) {
      values_offset_ = workspace_.add(rows() * schedule.splits * C::kHeadDim * sizeof(float));
      statistics_offset_ = workspace_.add(rows() * schedule.splits * sizeof(float2));
    }
    return GEMMERY_OK;
  }

  int64_t rows() const {
    return int64_t(parameters_.call.batch) * parameters_.call.q_len * parameters_.call.heads;
  }

  template <class Given>
  static Status check_addressable(const Given& tensor, const char* name) {
    bool fits = tensor.in_whole_runs(8);
    for (int64_t stride : tensor.stride) fits &= stride < int64_t(1) << 39;
    if (fits || tensor.empty()) return GEMMERY_OK;
    return fail(GEMMERY_UNSUPPORTED,
                "alignment: %s needs an address and strides that are multiples of 16 bytes", name);
  }

  // The axes are (head_dim, heads, tokens, sequences or pages). Loads beyond them give zeros.
  static Status encode_map(CUtensorMap& map, const HeadVectors<const uint16_t>& tensor, int heads,
                           int tokens, int outer, int box_heads, int box_tokens) {
    const auto bytes = [](int64_t stride, int extent) -> cuuint64_t {
      return 2 * (extent > 1 ? stride : C::kHeadDim);
    };
    const cuuint64_t extents[] = {C::kHeadDim, cuuint64_t(heads), cuuint64_t(tokens),
                                  cuuint64_t(outer)};
    const cuuint64_t strides[] = {bytes(tensor.head_stride, heads),
                                  bytes(tensor.token_stride, tokens),
                                  bytes(tensor.outer_stride, outer)};
    const cuuint32_t box[] = {kSlabColumns, cuuint32_t(box_heads), cuuint32_t(box_tokens), 1};
    return nvidia::encode_tensor_map(map, tensor.data, 2, 4, extents, strides, box);
  }

  Status encode_maps(TensorMaps& maps) const {
    const Attention& a = parameters_.call;
    const Schedule& s = parameters_.schedule;
    GEMMERY_TRY(encode_map(maps.q, a.q, a.heads, a.q_len, a.batch, s.packed_heads, s.tokens));
    maps.k = maps.v = maps.q;  // Without keys, their maps are only prefetched.
    if (!a.capacity) return GEMMERY_OK;
    GEMMERY_TRY(encode_map(maps.k, a.k, a.kv_heads, a.page_size, a.pages, 1, s.box_keys));
    return encode_map(maps.v, a.v, a.kv_heads, a.page_size, a.pages, 1, s.box_keys);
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
    GEMMERY_TRY(encode_maps(maps));
    char* workspace;
    GEMMERY_TRY(workspace_.locate(call, workspace));
    Schedule& schedule = parameters_.schedule;
    parameters_.partials = {reinterpret_cast<float*>(workspace + values_offset_),
                            reinterpret_cast<float2*>(workspace + statistics_offset_)};
    if (scheduler_.is_dynamic) {
      schedule.taken = reinterpret_cast<uint32_t*>(workspace + counter_offset_);
      GEMMERY_TRY(gpu::launch(clear_counter<C>, {1, 1, call.stream}, schedule.taken));
    }
    const unsigned blocks = smaller(schedule.count, context.sms);
    GEMMERY_TRY(
        gpu::launch(attention_kernel<C>,
                    {blocks, C::kThreads, call.stream, scheduler_.is_dynamic, C::kSharedBytes},
                    parameters_, maps));
    if (schedule.splits == 1) return GEMMERY_OK;
    return gpu::launch(combine_splits<C>, {unsigned(rows()), C::kHeadDim / 2, call.stream, true},
                       parameters_);
  }

  Parameters parameters_;
  Scheduler<C> scheduler_;
  WorkspaceLayout workspace_;
  uint64_t counter_offset_ = 0, values_offset_ = 0, statistics_offset_ = 0;
};

}  // namespace gemmery::hopper_attention
