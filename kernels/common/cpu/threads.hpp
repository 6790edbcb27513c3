// Gives each OpenMP thread its own part of a workspace.
#pragma once

#include <omp.h>

#include "common/kernel.hpp"

namespace gemmery::cpu {

constexpr uint64_t kAnyWorkspace = UINT64_MAX;  // the room that a plan may assume

// Adds a workspace's last region, with a part for each thread, and gives its offset. OpenMP may
// offer more threads than it did for the plan, so `threads` is lowered until the whole fits `room`.
inline uint64_t add_thread_parts(WorkspaceLayout& workspace, uint64_t room, int& threads,
                                 uint64_t bytes_each) {
  for (;; --threads) {
    WorkspaceLayout tried = workspace;
    const uint64_t offset = tried.add(threads * bytes_each);
    if (threads == 1 || tried.bytes() <= room) return workspace = tried, offset;
  }
}

}  // namespace gemmery::cpu
