// mbarriers, and the asynchronous copies: TMA with and without a tensor map, and cp.async.
#include "machine.hpp"
#include "tensor_map.hpp"

namespace model {
namespace {

using In = const Operands&;

Mbarrier& mbarrier(uint32_t address) {
  auto& known = block_of(address).mbarriers;
  const auto found = known.find(address);
  if (found == known.end()) fault("an mbarrier was never initialised");
  return found->second;
}

void end_phase_if_complete(Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.arrivals, barrier.parity ^= 1;
}

void arrive(Mbarrier& barrier, int64_t expected_bytes = 0) {
  barrier.bytes += expected_bytes;
  if (--barrier.pending < 0) fault("an mbarrier got too many arrivals");
  const bool parity = barrier.parity;
  end_phase_if_complete(barrier);
  if (barrier.parity != parity) give_way();
}

// Copies land only now, when someone waits for them.
bool has_completed(Mbarrier& barrier, bool parity) {
  if (barrier.parity == parity && !barrier.in_flight.empty()) {
    for (const auto& land : std::exchange(barrier.in_flight, {})) land();
    end_phase_if_complete(barrier);
  }
  return barrier.parity != parity;
}

void start_load(uint32_t to, int bytes, uint32_t barrier_address, std::function<void()> copy) {
  Mbarrier& barrier = mbarrier(barrier_address);
  memset(in_shared(to, bytes), 0xff, bytes);
  barrier.in_flight.push_back([=, &barrier] { copy(), barrier.bytes -= bytes; });
}

// Its operands start at `first`: the map, and then the coordinates.
struct Box {
  Box(In o, int first, int rank) : map(**o.place<TensorMap*>(first)) {
    if (rank != map.rank) fault("a tensor map has another rank than its instruction");
    for (int i = 0; i < rank; ++i) origin[i] = o[first + 1 + i];
  }

  // Loads beyond the tensor give zeros, and stores there are dropped.
  void move(uint32_t address, bool loads) const {
    if (address % 128) fault("a box does not start on 128 bytes");
    const int size = map.element_bytes;
    Box walk = *this;
    for (int line = 0; line < map.box_bytes() / map.line_bytes(); ++line, walk.next_pixel()) {
      char* start = map.data;
      bool inside = true;
      for (int axis = 1, rest = line; axis < map.kRank; rest /= map.box[axis++]) {
        const int64_t at = walk.origin[axis] + (map.is_im2col ? tap[axis] : rest % map.box[axis]);
        inside &= at >= 0 && at < map.extents[axis];
        start += at * map.strides[axis];
      }
      for (int x = 0; x < map.line_bytes(); x += 16, address += 16) {
        char* const here = in_shared(map.swizzles ? swizzled(address) : address, 16);
        const int64_t along = int64_t(origin[0]) * size + x;
        if (along % 16) fault("a box's lines do not start on 16 bytes in global memory");
        const int64_t bytes =
            inside && along >= 0 ? std::min<int64_t>(map.extents[0] * size - along, 16) : 0;
        if (loads) memset(here, 0, 16);
        if (bytes > 0) memcpy(loads ? here : start + along, loads ? start + along : here, bytes);
      }
    }
  }

  // In im2col mode, a window's corner moves within the map's bounds, and then to the next image.
  void next_pixel() {
    for (int axis = 1; map.is_im2col && axis < map.rank; ++axis) {
      const bool is_image = axis == map.rank - 1;
      origin[axis] += is_image ? 1 : map.steps[axis - 1];
      if (is_image || origin[axis] < map.extents[axis] + map.upper[axis - 1]) return;
      origin[axis] = map.lower[axis - 1];
    }
  }

  TensorMap map;
  int origin[TensorMap::kRank] = {}, tap[TensorMap::kRank] = {};
};

Action decode_tensor_copy(const Text& text) {
  const int rank = text.number_after("bulk.tensor.");
  if (text.has("d.global.shared::cta"))
    return [=](In o) {
      thread->stores.add([box = Box(o, 0, rank), from = o[1 + rank]] { box.move(from, false); });
    };
  const int offsets = text.has("im2col") ? rank - 2 : 0;
  return [=, multicasts = text.has("multicast")](In o) {
    Box box(o, 1, rank);
    if (box.map.is_im2col != (offsets > 0)) fault("a tensor map has another mode than its load");
    for (int i = 0; i < offsets; ++i)
      if ((box.tap[1 + i] = o[3 + rank + i]) >> (rank == 4 ? 8 : 5)) fault("a tap is too far");
    const unsigned blocks = multicasts ? o[3 + rank + offsets] : 1 << thread->block->rank;
    for (unsigned block = 0; blocks >> block; ++block)
      if (const uint32_t to = in_block(o[0], block); blocks >> block & 1)
        start_load(to, box.map.box_bytes(), in_block(o[2 + rank], block),
                   [=] { box.move(to, true); });
  };
}

void load_bytes(In o) {
  if ((o[0] | o[1] | o[2]) % 16) fault("a bulk copy is not in multiples of 16 bytes");
  start_load(o[0], o[2], o[3],
             [to = in_shared(o[0], o[2]), from = *o.place<char*>(1), bytes = o[2]] {
               memcpy(to, from, bytes);
             });
}

// It touches both ends, which must lie in the operand.
void prefetch_bytes(In o) {
  if ((o[0] | o[1]) % 16) fault("a bulk prefetch is not in multiples of 16 bytes");
  if (const volatile char* const from = *o.place<char*>(0); o[1]) from[0], from[o[1] - 1];
}

void copy_async(In o) {
  const size_t bytes = o.size() > 2 ? o[2] : 16;
  if (o[1] % bytes) fault("cp.async's source is misaligned");
  void* const to = memset(in_shared(o[0], bytes), 0xff, bytes);
  thread->copies.add([=, from = *o.place<char*>(1)] { memcpy(to, from, bytes); });
}

// Its third operand is how many of the 16 bytes are copied. The rest become zeros.
void copy_async_padded(In o) {
  if (o[1] % 16) fault("cp.async's source is misaligned");
  void* const to = memset(in_shared(o[0], 16), 0xff, 16);
  thread->copies.add(
      [to, from = *o.place<char*>(1), bytes = o[2]] { memcpy(memset(to, 0, 16), from, bytes); });
}

// The thread's copies so far land, and it arrives, only when someone waits for the barrier.
void arrive_after_copies(In o) {
  Mbarrier& barrier = mbarrier(o[0]);
  thread->copies.commit();
  barrier.in_flight.push_back([copies = std::exchange(thread->copies, {}), &barrier]() mutable {
    copies.wait(0);
    if (--barrier.pending < 0) fault("an mbarrier got too many arrivals");
  });
}

Action decode_mbarrier(const Text& text) {
  if (text.has("mbarrier.init"))
    return
        [](In o) { in_shared(o[0], 8), thread->block->mbarriers[o[0]] = {int(o[1]), int(o[1])}; };
  if (text.has("mapa.") && !text.has("mbarrier"))
    return [](In o) { *o.place<uint32_t>(0) = in_block(o[1], o[2]); };
  if (text.has("st.async"))
    return [](In o) {
      if (block_of(o[0]).running == 0) fault("a block writes the memory of one that has ended");
      const std::vector<uint32_t> values = {uint32_t(o[1]), uint32_t(o[2]), uint32_t(o[3]),
                                            uint32_t(o[4])};
      char* const to = in_shared(o[0], 16);
      start_load(o[0], 16, o[5], [=] { memcpy(to, values.data(), 16); });
    };
  if (text.has("mapa.")) return [](In o) { arrive(mbarrier(in_block(o[0], o[1]))); };
  if (text.has("arrive.expect_tx")) return [](In o) { arrive(mbarrier(o[0]), o[1]); };
  if (text.has("mbarrier.arrive.shared")) return [](In o) { arrive(mbarrier(o[0])); };
  if (text.has("try_wait.parity"))
    return [](In o) {
      wait_until(
          [&barrier = mbarrier(o[0]), parity = o[1]] { return has_completed(barrier, parity); });
    };
  return nullptr;
}

}  // namespace

Action decode_copy(const Text& text) {
  if (text.has("cp.async.bulk.tensor")) return decode_tensor_copy(text);
  if (text.has("tensormap.replace"))  // The five of retarget_tensor_map, which each name the map.
    return [](In o) {
      TensorMap& map = **o.place<TensorMap*>(0);
      map.data = *o.place<char*>(1);
      map.extents[0] = o[3], map.extents[1] = o[5], map.strides[1] = o[7], map.box[1] = o[9];
    };
  if (text.has("cp.async.bulk.prefetch.L2")) return prefetch_bytes;
  if (text.has("cp.async.bulk.shared")) return load_bytes;
  if (text.has("cp.async.bulk.commit_group")) return [](In) { thread->stores.commit(); };
  if (text.has("cp.async.bulk.wait_group")) return [](In o) { thread->stores.wait(o[0]); };
  if (text.has("cp.async.commit_group")) return [](In) { thread->copies.commit(); };
  if (text.has("cp.async.wait_group")) return [](In o) { thread->copies.wait(o[0]); };
  if (text.has("cp.async.mbarrier.arrive.noinc")) return arrive_after_copies;
  if (text.has("cp.async.c") && text.has(", 16, %2")) return copy_async_padded;
  if (text.has("cp.async.cg") || text.has("cp.async.ca")) return copy_async;
  return decode_mbarrier(text);
}

}  // namespace model
