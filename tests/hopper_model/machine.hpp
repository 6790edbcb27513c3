// The parts of a modelled Hopper. Whatever is asynchronous happens as late as the PTX manual
// allows, and its destination is NaN until then, so a missing wait gives a wrong result.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#define MODEL_RUNTIME
#include "include/model.hpp"

namespace model {

constexpr int kLanes = 32;

[[noreturn]] void fault(const std::string& cause);

// An instruction's operands, in the order of its text.
class Operands {
 public:
  Operands(const Operand* given, const std::vector<int>& order) : given_(given), order_(order) {}

  int size() const { return order_.size(); }

  uint64_t operator[](int i) const {
    const Operand& o = given_[order_[i]];
    return o.bytes == 4   ? *place<uint32_t>(i)
           : o.bytes == 8 ? *place<uint64_t>(i)
                          : *place<uint16_t>(i);
  }

  template <class T>
  T* place(int i) const {
    return static_cast<T*>(given_[order_[i]].address);
  }

 private:
  const Operand* given_;
  const std::vector<int>& order_;
};

using Action = std::function<void(const Operands&)>;

// The text of one `asm` statement.
struct Text : std::string {
  bool has(const char* part) const { return find(part) != npos; }
  int number_after(const char* part) const {
    return strtol(&(*this)[find(part) + strlen(part)], 0, 0);
  }
};

// Each gives nothing for an instruction that is not its own.
Action decode_copy(const Text&);
Action decode_wgmma(const Text&);

// Work that is committed in groups, and done only when something waits for its group.
class Groups {
 public:
  void add(std::function<void()> work) { open_.push_back(std::move(work)); }
  void commit() { committed_.push_back(std::exchange(open_, {})); }

  void wait(size_t pending) {
    for (; committed_.size() > pending; committed_.pop_front())
      for (const auto& work : committed_.front()) work();
  }

  bool idle() const {
    for (const auto& group : committed_)
      if (!group.empty()) return false;
    return open_.empty();
  }

 private:
  std::vector<std::function<void()>> open_;
  std::deque<std::vector<std::function<void()>>> committed_;
};

struct Mbarrier {
  int arrivals, pending;
  int64_t bytes = 0;
  bool parity = false;
  std::vector<std::function<void()>> in_flight;
};

// Threads that wait for each other.
struct Meeting {
  unsigned arrived = 0, round = 0;

  // The last to arrive runs `last`, and then all go on.
  void join(unsigned count, bool waits = true, const std::function<void()>& last = nullptr);
};

struct Warp {
  Meeting meeting;
  const void* offered[kLanes];
  Groups products;
};

struct Block {
  unsigned rank;
  char* shared;
  size_t shared_bytes;
  unsigned running;  // threads
  Meeting named_barriers[16];
  std::map<uint32_t, Mbarrier> mbarriers;
};

struct Thread {
  Block* block;
  Warp* warp;
  unsigned index;
  bool done = false;
  const std::function<bool()>* awaited = nullptr;
  Groups copies, stores;
  unsigned cluster_round;
};

extern Thread* thread;  // the one that runs

// A shared address names its block in the cluster.
constexpr int kRankShift = 24;
inline uint32_t in_block(uint32_t address, unsigned rank) {
  return address % (1 << kRankShift) | rank << kRankShift;
}
Block& block_of(uint32_t address);

inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

void wait_until(const std::function<bool()>&);
// Every other warp gets a turn, so those that this thread has just released get ahead of it.
void give_way();
void arrive_in_cluster();
void wait_for_cluster();

// Every lane of the warp offers something, and `act` runs once with them all.
template <class T, class Act>
void as_warp(const T& offer, Act act) {
  Warp& warp = *thread->warp;
  warp.offered[thread->index % kLanes] = &offer;
  warp.meeting.join(kLanes, true, [&] { act(reinterpret_cast<const T* const*>(warp.offered)); });
}

void run_grid(unsigned blocks, unsigned threads, unsigned cluster, size_t shared_bytes,
              const std::function<void()>& body);

}  // namespace model
