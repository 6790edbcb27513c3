// Wrappers of PTX instructions, one function for each. Shared memory is addressed by 32-bit
// offsets. The wgmma instructions themselves depend on the tile's shape, so each kernel's header
// generates its own.
#pragma once

#include "common/elements.hpp"

#define GEMMERY_PTX __device__ __forceinline__

namespace gemmery::ptx {

// Threads and grids

GEMMERY_PTX bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

GEMMERY_PTX void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
GEMMERY_PTX void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

template <int kRegisters>
GEMMERY_PTX void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
GEMMERY_PTX void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

GEMMERY_PTX uint32_t sm_index() {
  uint32_t index;
  asm("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

template <int kNanoseconds>
GEMMERY_PTX void sleep() {
  asm volatile("nanosleep.u32 %0;" ::"n"(kNanoseconds));
}

// Named barriers. Barrier 0 is that of __syncthreads, and the threads that only arrive count too.

template <int kThreads>
GEMMERY_PTX void named_barrier_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
GEMMERY_PTX void named_barrier_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// mbarriers

template <int kArrivals>
GEMMERY_PTX void barrier_init(uint32_t barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "n"(kArrivals) : "memory");
}

GEMMERY_PTX void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

GEMMERY_PTX void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

GEMMERY_PTX void barrier_arrive_in_block(uint32_t barrier, uint32_t rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

GEMMERY_PTX void barrier_arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

GEMMERY_PTX void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// TMA. Coordinates are (along a line, line), and then the matrix of a batch.

GEMMERY_PTX void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

GEMMERY_PTX void tma_prefetch(const void* map, int2 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(at.x),
               "r"(at.y)
               : "memory");
}

GEMMERY_PTX void tma_prefetch(const void* map, int3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map),
               "r"(at.x), "r"(at.y), "r"(at.z)
               : "memory");
}

GEMMERY_PTX void tma_prefetch(const void* map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
               : "memory");
}

// evict_unchanged is what a load without a hint does. evict_normal is not: with it, operands that
// several blocks share arrive up to 1.5 times more slowly.
GEMMERY_PTX uint64_t eviction_policy(bool evict_first) {
  uint64_t first, unchanged;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(unchanged));
  return evict_first ? first : unchanged;
}

GEMMERY_PTX void tma_load(uint32_t to, const void* map, int2 at, uint32_t barrier,
                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(barrier), "l"(policy)
      : "memory");
}

GEMMERY_PTX void tma_load(uint32_t to, const void* map, int3 at, uint32_t barrier,
                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy)
      : "memory");
}

GEMMERY_PTX void tma_load(uint32_t to, const void* map, int4 at, uint32_t barrier,
                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "l"(policy)
      : "memory");
}

// Of five coordinates, `along` is the first.
GEMMERY_PTX void tma_load(uint32_t to, const void* map, int along, int4 at, uint32_t barrier,
                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(map), "r"(along), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "l"(policy)
      : "memory");
}

// bulk_load and bulk_prefetch need no tensor map. Addresses and sizes are multiples of 16 bytes.
GEMMERY_PTX void bulk_load(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier,
                           uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

GEMMERY_PTX void bulk_prefetch(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

GEMMERY_PTX void tma_multicast(uint32_t to, const void* map, int2 at, uint32_t barrier,
                               uint16_t blocks, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(barrier), "h"(blocks), "l"(policy)
      : "memory");
}

GEMMERY_PTX void tma_multicast(uint32_t to, const void* map, int3 at, uint32_t barrier,
                               uint16_t blocks, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(blocks), "l"(policy)
      : "memory");
}

GEMMERY_PTX void tma_store(const void* map, int2 at, uint32_t from, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], "
      "%4;" ::"l"(map),
      "r"(at.x), "r"(at.y), "r"(from), "l"(policy)
      : "memory");
}

GEMMERY_PTX void tma_store(const void* map, int3 at, uint32_t from, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], "
      "[%4], %5;" ::"l"(map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(from), "l"(policy)
      : "memory");
}

GEMMERY_PTX void tma_store(const void* map, int4 at, uint32_t from, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3, %4}],"
      " [%5], %6;" ::"l"(map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from), "l"(policy)
      : "memory");
}

GEMMERY_PTX void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's stores still read shared memory.
template <int kPending>
GEMMERY_PTX void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

GEMMERY_PTX void fence_shared_for_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Makes the writes that this thread has acquired visible to its later TMA loads.
GEMMERY_PTX void fence_global_for_tma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Points a two-dimensional map in global memory at another matrix.
GEMMERY_PTX void retarget_tensor_map(void* map, const void* data, uint32_t length, uint32_t lines,
                                     uint64_t stride_bytes, uint32_t box_lines) {
  asm volatile(
      "tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;\n"
      "tensormap.replace.tile.global_dim.global.b1024.b32 [%0], 0, %2;\n"
      "tensormap.replace.tile.global_dim.global.b1024.b32 [%0], 1, %3;\n"
      "tensormap.replace.tile.global_stride.global.b1024.b64 [%0], 0, %4;\n"
      "tensormap.replace.tile.box_dim.global.b1024.b32 [%0], 1, %5;" ::"l"(map),
      "l"(data), "r"(length), "r"(lines), "l"(stride_bytes), "r"(box_lines)
      : "memory");
}

GEMMERY_PTX void release_tensor_maps() {
  asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
}

// Each block that uses a map from global memory needs this, even in a later kernel.
GEMMERY_PTX void acquire_tensor_map(const void* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

// mma.sync

// Adds the product of a 16-row A and an 8-column B, over 32 bytes of K.
template <class Element>
GEMMERY_PTX void mma(float* d, const uint32_t* a, const uint32_t* b) {
#define GEMMERY_MMA(shape, type)                                                      \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Element::kDtype == GEMMERY_FP16) GEMMERY_MMA("m16n8k16", "f16");
  if constexpr (Element::kDtype == GEMMERY_BF16) GEMMERY_MMA("m16n8k16", "bf16");
  if constexpr (Element::kDtype == GEMMERY_E4M3) GEMMERY_MMA("m16n8k32", "e4m3");
  if constexpr (Element::kDtype == GEMMERY_E5M2) GEMMERY_MMA("m16n8k32", "e5m2");
#undef GEMMERY_MMA
}

// wgmma

GEMMERY_PTX void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GEMMERY_PTX void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
GEMMERY_PTX void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of an accumulator above the wait for it.
GEMMERY_PTX void pin(float& accumulator) { asm volatile("" : "+f"(accumulator)::"memory"); }
GEMMERY_PTX void pin(uint32_t& operand) { asm volatile("" : "+r"(operand)::"memory"); }

// Shared memory

template <bool kTranspose>
GEMMERY_PTX void store_matrices(uint32_t to, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  if constexpr (kTranspose)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                 "r"(a), "r"(b), "r"(c), "r"(d)
                 : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                 "r"(a), "r"(b), "r"(c), "r"(d)
                 : "memory");
}

template <bool kTranspose>
GEMMERY_PTX void load_matrices(uint32_t from, uint32_t (&r)[4]) {
  if constexpr (kTranspose)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(from)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(from)
                 : "memory");
}

GEMMERY_PTX uint16_t load_shared(uint32_t from) {
  uint16_t value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=h"(value) : "r"(from) : "memory");
  return value;
}

GEMMERY_PTX float load_shared_float(uint32_t from) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
  return value;
}

GEMMERY_PTX void store_shared(uint32_t to, uint16_t value) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(to), "h"(value) : "memory");
}

// The whole cluster sees the value before anything that this thread does next.
GEMMERY_PTX void publish_in_block(uint32_t to, uint32_t rank, uint16_t value) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
      "st.shared::cluster.u16 [remote], %2; }" ::"r"(to),
      "r"(rank), "h"(value)
      : "memory");
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
}

GEMMERY_PTX uint32_t address_in_block(uint32_t address, uint32_t rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// Writes to another block of the cluster, whose barrier counts the bytes as they land.
GEMMERY_PTX void send_to_block(uint32_t to, float4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(to),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
      : "memory");
}

GEMMERY_PTX float4 load_shared_quad(uint32_t from) {
  float4 value;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(from)
               : "memory");
  return value;
}

// Copies by ordinary threads

template <int kBytes>
GEMMERY_PTX void copy_async(uint32_t to, const void* from) {
  if constexpr (kBytes == 16)  // the only size that may bypass L1
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(kBytes)
                 : "memory");
}

enum CopyRoute { kThroughL1, kPastL1 };

// Copies `bytes`, which is at most 16, and fills the rest of the 16 with zeros.
template <CopyRoute kRoute>
GEMMERY_PTX void copy_async_padded(uint32_t to, const void* from, int bytes) {
  if constexpr (kRoute == kThroughL1)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  else
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(bytes)
                 : "memory");
}

GEMMERY_PTX void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
GEMMERY_PTX void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

GEMMERY_PTX void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Global memory

GEMMERY_PTX void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// As load_streaming, where a warp reads half a line at a time: L2 fetches the whole line at once.
GEMMERY_PTX void load_streaming_line(const void* from, uint32_t (&to)[4], uint64_t policy) {
  asm volatile(
      "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
      : "l"(from), "l"(policy)
      : "memory");
}

// For data that is read once, and so should displace nothing in L1.
GEMMERY_PTX void load_streaming(const void* from, uint32_t (&to)[4], uint64_t policy) {
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from), "l"(policy)
               : "memory");
}

GEMMERY_PTX void store_release(uint64_t* to, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

GEMMERY_PTX void add_releasing(uint64_t* to, uint64_t value) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

GEMMERY_PTX uint64_t load_acquire(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

GEMMERY_PTX void add_atomically(float4* to, float4 value) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x),
               "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

}  // namespace gemmery::ptx
