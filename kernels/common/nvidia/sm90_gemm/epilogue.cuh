// Moves one warp's accumulators to C: stmatrix into the warp's own staging buffers, then TMA.
//
// All the blocks finish a tile at about the same time, and L2 cannot take that burst. So a warp
// only rounds its results and holds them in spare registers, and stores a chunk after each of the
// next tile's first steps, while the tensor cores are busy again.
#pragma once

#include "common/nvidia/sm90_gemm/layers.cuh"

namespace gemmery::sm90_gemm {

template <class L>
class Epilogue {
  using Element = typename L::Output;
  using Chunk = Chunks<L>;
  using Rounded = typename Chunk::Packed;
  static constexpr int kChunksAcross = Chunk::kAcross, kChunks = Chunk::kCount;
  static constexpr int kFirstHeld = kChunks - L::kHeldChunks, kSquares = Chunk::kSquares;

 public:
  __device__ Epilogue(const TensorMaps& maps, const Arguments<L>& arguments, SharedMemory<L> shared,
                      int warp)
      : maps_(maps),
        arguments_(arguments),
        staging_(shared.staging(warp)),
        loaded_(shared.chunk_loaded(warp)) {
    // A cluster's partial sums arrive in this barrier's first phase.
    if constexpr (L::kReducesInCluster) fetches_ = arguments.schedule.clustered;
  }

  // Prefetches the Ds that `accept` will need. (row, column) is the warp's first accumulator. For a
  // layer, each `accept` has one `expect` before it, and no other tile has any.
  __device__ __forceinline__ void expect(int member, int row, int column) {
    const auto& problem = arguments_.problem(member);
    if constexpr (L::kLayer == kLinear) {
      if constexpr (Bias<L>::kLoadsEarly)
        bias_.load(problem, row, column);
      else
        Bias<L>::prefetch(problem, row, column);
      if (const Residual<L> residual(problem, row, column, staging_); residual.present()) {
        if (stages_residual_early()) residual.start();
        residual.prefetch();
      }
    } else {
      prefetch_ds(problem, row, column);
    }
  }

  // Takes a finished tile. The previous tile's held chunks must all be stored. After a streamed
  // input's time-out, the results are NaN.
  //
  // A rehearsal stores a tile that lies outside C, while the first operands are still on their way.
  // TMA drops it, but the code is then in the instruction cache when the real tile needs it.
  __device__ __forceinline__ void accept(typename L::Accumulators& accumulators, int member,
                                         int row, int column, bool timed_out, bool last,
                                         bool rehearsal) {
    if (!rehearsal) apply_operations(accumulators, member, row, column, timed_out);
    if constexpr (L::kStagesOutput) {
      row_ = row, column_ = column;
      send_or_hold(accumulators, L::kRehearses && last);
    }
  }

  __device__ bool holding() const { return next_held_ != L::kHeldChunks; }

  __device__ __forceinline__ void store_held_chunk() {
    if constexpr (L::kHeldChunks > 0) {
      const uint32_t buffer = claim_buffer();
#pragma unroll
      for (int i = 0; i < L::kHeldChunks; ++i)  // registers take only constant indices
        if (i == next_held_) stage(held_[i], buffer);
      send(kFirstHeld + next_held_++);
    }
  }

  // Shows the compiler that the held registers are free, which it cannot tell from the counter.
  __device__ __forceinline__ void forget_held() {
#pragma unroll
    for (Rounded& chunk : held_)
#pragma unroll
      for (int i = 0; i < 4 * kSquares; ++i) chunk[i / 4][i % 4] = 0;
  }

  __device__ void wait_for_stores() const {
    ptx::tma_store_wait_read<0>();
    __syncwarp();
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ const CUtensorMap* map() const { return &arguments_.maps(maps_, member_).c; }
  __device__ bool by_tma() const { return L::kBatching == kGrouped || arguments_.c_by_tma; }

  // Until the warp's first store its staging buffers are free, and a short kernel has only one
  // tile.
  __device__ bool stages_residual_early() const { return Bias<L>::kLoadsEarly && member_ < 0; }

  // Everything but the store through the staging buffers.
  __device__ __forceinline__ void apply_operations(typename L::Accumulators& accumulators,
                                                   int member, int row, int column,
                                                   bool timed_out) {
    const auto& problem = arguments_.problem(member);
    const Scalars& scalars = arguments_.job.scalars;
    const float factor = timed_out ? not_a_number() : common_factor(problem, scalars);
    if (factor != 1) scale(accumulators, factor);
    if constexpr (L::kLayer != kNoLayer) {
      apply_layer(accumulators, problem, row, column);
    } else if constexpr (L::kStagesDs) {
      wait_for_stores();
      fuse_through_staging(accumulators, problem, scalars.op_scale, row, column, staging_);
    } else if constexpr (L::kFuses) {
      fuse_in_place(accumulators, problem, scalars.op_scale, row, column);
    }
    if constexpr (L::kStagesOutput) {
      if (L::kBatching == kGrouped && member != member_)
        ptx::acquire_tensor_map(&arguments_.maps(maps_, member).c);
      member_ = member, row_ = row, column_ = column;
      if (scalars.beta != 0) add_old_output(accumulators);
    } else {
      store_directly(accumulators, problem, scalars.beta, row, column);
    }
  }

  __device__ __forceinline__ void apply_layer(typename L::Accumulators& accumulators,
                                              const Problem<L>& problem, int row, int column) {
    const Residual<L> residual(problem, row, column, staging_);
    if (residual.present() && !stages_residual_early()) {
      wait_for_stores();
      residual.start();
    }
    if constexpr (L::kScalesLines) scale_lines(accumulators, problem, row, column);
    if (L::kLayer == kLinear && problem.d[kBias].data) {
      if constexpr (!Bias<L>::kLoadsEarly) bias_.load(problem, row, column);
      bias_.add_to(accumulators);
    }
    if (const int activation = arguments_.job.scalars.activation)
      activate<L>(accumulators, activation);
    if (residual.present()) residual.add_to(accumulators);
    if constexpr (L::kLayer == kGated) multiply_gates_by_ups<L>(accumulators);
  }

  // No steps follow the last tile, so holding its chunks would only delay them.
  __device__ __forceinline__ void send_or_hold(typename L::Accumulators& accumulators, bool last) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk < kFirstHeld) {
        Rounded rounded;
        round(accumulators, chunk, rounded);
        stage(rounded, claim_buffer());
        send(chunk);
      } else {
        round(accumulators, chunk, held_[chunk - kFirstHeld]);
        if (last) stage(held_[chunk - kFirstHeld], claim_buffer()), send(chunk);
      }
    }
    next_held_ = last ? L::kHeldChunks : 0;
  }

  __device__ int2 origin(unsigned chunk) const { return Chunk::origin(row_, column_, chunk); }

  __device__ __forceinline__ static void scale(typename L::Accumulators& accumulators,
                                               float factor) {
#pragma unroll
    for (auto& block : accumulators)
#pragma unroll
      for (float& accumulator : block) accumulator *= factor;
  }

  __device__ __forceinline__ static void round(const typename L::Accumulators& accumulators,
                                               int chunk, Rounded& to) {
    const float* from = accumulators[chunk / kChunksAcross] + Chunk::first_column(chunk) / 2;
#pragma unroll
    for (int i = 0; i < 4 * kSquares; ++i)
      to[i / 4][i % 4] = pack(Element{}, from[2 * i], from[2 * i + 1]);
  }

  __device__ uint32_t claim_buffer() {
    buffer_ = (buffer_ + 1) % L::kStagingBuffers;
    ptx::tma_store_wait_read<L::kStagingBuffers - 1>();
    __syncwarp();
    return staging_ + buffer_ * L::kChunkBytes;
  }

  __device__ __forceinline__ static void stage(const Rounded& from, uint32_t buffer) {
#pragma unroll
    for (int i = 0; i < kSquares; ++i)
      ptx::store_matrices<L::kSwap>(buffer + Chunk::square_offset(i), from[i][0], from[i][1],
                                    from[i][2], from[i][3]);
  }

  __device__ __forceinline__ void send(int chunk) const {
    const uint32_t buffer = staging_ + buffer_ * L::kChunkBytes;
    const int2 at = origin(chunk);
    ptx::fence_shared_for_tma();
    __syncwarp();
    if (!by_tma()) {
      for_each_element<4>(at, [&](uint16_t* c, uint32_t offset, bool inside) {
        const uint16_t value = ptx::load_shared(buffer + offset);
        if (inside) *c = value;
      });
    } else if (ptx::elect_one()) {
      ptx::tma_store(map(), tma_coordinates<L>(at.x, at.y, member_), buffer,
                     ptx::eviction_policy(arguments_.cache.evict_output));
      ptx::tma_store_commit();
    }
    __syncwarp();
  }

  // For a C that TMA cannot address: the lanes walk the chunk's lines side by side.
  template <int kUnroll, class Visit>
  __device__ __forceinline__ void for_each_element(int2 at, Visit visit) const {
    constexpr int kLanesAcross = L::kChunkLength % 32 ? 16 : 32;
    const auto c = arguments_.problem(member_).c;
    const int lines = smaller(L::kChunkLines, int(c.lines) - at.y);
    const int x = lane() % kLanesAcross, room = int(c.length) - at.x - x;
    uint16_t* element = c.data + (at.y + lane() / kLanesAcross) * c.pitch + at.x + x;
#pragma unroll kUnroll
    for (int first = 0; first < L::kChunkLines; first += 32 / kLanesAcross) {
      const int line = first + lane() / kLanesAcross;
#pragma unroll
      for (int along = 0; along < L::kChunkLength; along += kLanesAcross)
        visit(element + along, Chunk::offset_of(line, x + along), line < lines && along < room);
      element += 32 / kLanesAcross * c.pitch;
    }
  }

  __device__ __forceinline__ void fetch(int chunk) {
    const int2 at = origin(chunk);
    ptx::fence_shared_for_tma();
    wait_for_stores();
    if (by_tma()) {
      if (ptx::elect_one()) {
        ptx::barrier_arrive_expecting(loaded_, L::kChunkBytes);
        ptx::tma_load(staging_, map(), tma_coordinates<L>(at.x, at.y, member_), loaded_,
                      ptx::eviction_policy(false));
      }
      ptx::barrier_wait(loaded_, fetches_++ % 2);
    } else {
      for_each_element<1>(at, [&](uint16_t* c, uint32_t offset, bool inside) {
        ptx::store_shared(staging_ + offset, inside ? *c : 0);
      });
    }
    __syncwarp();
  }

  __device__ __forceinline__ void add_old_output(typename L::Accumulators& accumulators) {
#pragma unroll 1
    for (int fetched = 0; fetched < kChunks; ++fetched) {
      fetch(fetched);
      Rounded old;
#pragma unroll
      for (int i = 0; i < kSquares; ++i)
        ptx::load_matrices<L::kSwap>(staging_ + Chunk::square_offset(i), old[i]);
      Chunk::for_each_accumulator(accumulators, fetched, [&](float& accumulator, int i, bool own) {
        if (own) accumulator += arguments_.job.scalars.beta * Chunk::element(old[i / 8], i % 8);
      });
    }
  }

  const TensorMaps& maps_;
  const Arguments<L>& arguments_;
  uint32_t staging_, loaded_;
  uint32_t buffer_ = 0, fetches_ = 0;
  int member_ = -1, row_ = 0, column_ = 0;
  unsigned next_held_ = L::kHeldChunks;
  Rounded held_[larger(L::kHeldChunks, 1)];
  Bias<L> bias_;
};

}  // namespace gemmery::sm90_gemm
