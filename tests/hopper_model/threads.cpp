// Runs a grid, one cluster after another. A warp runs alone until it must wait, so one that lacks a
// barrier always gets ahead of the others. Launches take the warps in opposite orders by turns.
#include "fibers.hpp"
// The fibers come first.
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "machine.hpp"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace model {

Thread* thread;

namespace {

constexpr unsigned kLargestCluster = 8, kMostThreads = kLargestCluster * 512;
constexpr uint32_t kReservedBytes = 1024, kSharedRoom = 256 << 10;

Fiber fibers[kMostThreads];
std::vector<Thread> threads;
std::vector<Block> blocks;
Meeting cluster_barrier;
unsigned passes;  // over all the warps
const std::function<void()>* body;

void suspend() { fibers[thread - threads.data()].suspend(); }

// A cluster's barrier does not wait for threads that have ended.
unsigned running_threads() {
  unsigned count = 0;
  for (const Block& block : blocks) count += block.running;
  return count;
}

void run_thread_forever() {
  for (;; suspend()) {
    (*body)();
    if (!thread->stores.idle() || !thread->warp->products.idle())
      fault("a thread ended while its stores or products still read shared memory");
    thread->done = true, --thread->block->running;
    if (cluster_barrier.arrived && cluster_barrier.arrived == running_threads())
      cluster_barrier.arrived = 0, ++cluster_barrier.round;
  }
}

// It ends at a page that cannot be touched, and starts as NaN.
char* fresh_shared_memory(unsigned rank, size_t bytes) {
  static char* const rooms = static_cast<char*>(
      mmap(0, 2 * kSharedRoom * kLargestCluster, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  char* const room = rooms + 2 * kSharedRoom * rank;
  mprotect(room, kSharedRoom, PROT_READ | PROT_WRITE);
  return static_cast<char*>(memset(room + (kSharedRoom - bytes) / 16 * 16, 0xff, bytes));
}

// Whether any of its threads could run.
bool run_warp(unsigned first_block, const Warp& warp, Thread* first) {
  for (bool any = false;; any = true) {
    bool moved = false;
    for (thread = first; thread < threads.data() + threads.size() && thread->warp == &warp;
         ++thread) {
      if (thread->done || (thread->awaited && !(*thread->awaited)())) continue;
      threadIdx.x = thread->index, blockIdx.x = first_block + thread->block->rank;
      fibers[thread - threads.data()].resume(run_thread_forever);
      moved = true;
    }
    if (!moved) return any;
  }
}

void run_cluster(unsigned first_block, unsigned size, size_t shared_bytes, bool backwards) {
  const unsigned warps_each = (blockDim.x + kLanes - 1) / kLanes;
  std::vector<Warp> warps(size * warps_each);
  blocks.assign(size, {}), threads.assign(size * blockDim.x, {});
  for (unsigned rank = 0; rank < size; ++rank) {
    blocks[rank] = {rank, fresh_shared_memory(rank, shared_bytes), shared_bytes, blockDim.x};
    for (unsigned i = 0; i < blockDim.x; ++i) {
      Thread& each = threads[rank * blockDim.x + i];
      each.block = &blocks[rank], each.warp = &warps[rank * warps_each + i / kLanes],
      each.index = i;
    }
  }
  for (bool moved = true; std::exchange(moved, false); ++passes) {
    for (unsigned turn = 0; turn < warps.size(); ++turn) {
      const unsigned i = backwards ? warps.size() - 1 - turn : turn;
      moved |= run_warp(first_block, warps[i],
                        &threads[i / warps_each * blockDim.x + i % warps_each * kLanes]);
    }
  }
  for (const Thread& each : threads)
    if (!each.done) fault("deadlock: thread " + std::to_string(each.index) + " waits for ever");
  for (const Block& block : blocks)
    for (const auto& [address, barrier] : block.mbarriers)
      if (!barrier.in_flight.empty()) fault("a block ended with a load in flight");
}

}  // namespace

void fault(const std::string& cause) {
  fprintf(stderr, "model: %s, in block %u\n", cause.c_str(), blockIdx.x);
  abort();
}

void run_grid(unsigned count, unsigned block_threads, unsigned cluster, size_t shared_bytes,
              const std::function<void()>& each_thread) {
  static bool backwards;
  if (cluster * block_threads > kMostThreads) fault("the cluster is too large");
  gridDim = count, blockDim = block_threads, body = &each_thread;
  backwards ^= shared_bytes > 0;  // The helper kernels have no shared memory, and take no turn.
  for (unsigned first = 0; first < count; first += cluster)
    run_cluster(first, cluster, shared_bytes, backwards);
}

void wait_until(const std::function<bool()>& condition) {
  if (condition()) return;
  thread->awaited = &condition;
  suspend();
  thread->awaited = nullptr;
}

void give_way() {
  wait_until([now = passes] { return passes != now; });
}

void Meeting::join(unsigned count, bool waits, const std::function<void()>& last) {
  if (++arrived == count) {
    if (last) last();
    arrived = 0, ++round;
    if (!waits) give_way();
  } else if (waits) {
    wait_until([this, joined = round] { return round != joined; });
  }
}

void arrive_in_cluster() {
  thread->cluster_round = cluster_barrier.round;
  cluster_barrier.join(running_threads(), false);
}

void wait_for_cluster() {
  wait_until([joined = thread->cluster_round] { return cluster_barrier.round != joined; });
}

void sync_block() { thread->block->named_barriers[0].join(blockDim.x); }

uint32_t shuffle(uint32_t value, int lane) {
  uint32_t result;
  const struct Offer {
    uint32_t value, lane, *result;
  } offer = {value, uint32_t(lane), &result};
  as_warp(offer, [](const Offer* const* all) {
    for (int i = 0; i < kLanes; ++i) *all[i]->result = all[all[i]->lane % kLanes]->value;
  });
  return result;
}

uint32_t ballot(bool value) {
  uint32_t votes = value;
  as_warp(&votes, [](uint32_t* const* const* all) {
    uint32_t joined = 0;
    for (int i = 0; i < kLanes; ++i) joined |= **all[i] << i;
    for (int i = 0; i < kLanes; ++i) **all[i] = joined;
  });
  return votes;
}

char* shared() { return thread->block->shared; }

uint32_t shared_address(const void* at) {
  return in_block(static_cast<const char*>(at) - shared() + kReservedBytes, thread->block->rank);
}

Block& block_of(uint32_t address) { return blocks.at(address >> kRankShift); }

char* in_shared(uint32_t address, size_t bytes) {
  const Block& block = block_of(address);
  const size_t offset = in_block(address, 0) - kReservedBytes;
  if (offset + bytes > block.shared_bytes) fault("an address is outside shared memory");
  if (bytes && address % std::min<size_t>(bytes, 16)) fault("a shared address is misaligned");
  return block.shared + offset;
}

}  // namespace model
