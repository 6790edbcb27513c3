// A kernel has one copy of each constant array and static variable, so the calls that write them
// take turns.
#pragma once

#include <pthread.h>

#include "common/existing/calling.hpp"
#ifdef GEMMERY_GPU
#include "common/gpu/launch.hpp"
#endif

namespace gemmery::existing {

// The build gives each kernel its own copy of this, as it does of the arrays.
inline pthread_mutex_t constants_mutex = PTHREAD_MUTEX_INITIALIZER;

// A small lock guard, which spares each kernel the time that <mutex> takes to compile.
struct Lock {
  Lock() { pthread_mutex_lock(&constants_mutex); }
  ~Lock() { pthread_mutex_unlock(&constants_mutex); }
};

#ifndef GEMMERY_GPU

inline Status copy_to_symbol(Symbol symbol, const void* data, int64_t bytes, void*) {
  memcpy(symbol.address, data, bytes);
  return GEMMERY_OK;
}

template <class Work>
Status in_turn(void*, Work work) {
  const Lock lock;
  return work();
}

#else

inline Status copy_to_symbol(Symbol symbol, const void* data, int64_t bytes, void* stream) {
  return gpu::status_of(GEMMERY_RUNTIME(MemcpyToSymbolAsync)(
      static_cast<const void*>(symbol.address), data, bytes, 0,
      GEMMERY_RUNTIME(MemcpyDeviceToDevice), static_cast<gpu::Stream>(stream)));
}

// Events order the calls, but a graph is launched without the mutex, perhaps while another thread
// is half way through queueing a call. This lock on the device covers that.
__device__ unsigned constants_are_held;

__global__ void hold_constants(bool is_taking) {
  if (is_taking)
    while (atomicCAS(&constants_are_held, 0u, 1u)) continue;
  else
    atomicCAS(&constants_are_held, 1u, 0u);
}

// The end of a context's last call.
class LastCall {
 public:
  static LastCall& in(uint64_t context) {
    static LastCall* first = nullptr;
    LastCall** link = &first;
    while (*link && (*link)->context_ != context) link = &(*link)->next_;
    if (!*link) *link = new LastCall, (*link)->context_ = context;
    return **link;
  }

  Status wait(gpu::Stream stream) {
    const unsigned kPlain = GEMMERY_RUNTIME(EventDisableTiming);
    if (!ended_) GEMMERY_TRY_GPU(EventCreateWithFlags(&ended_, kPlain));
    if (!captured_) GEMMERY_TRY_GPU(EventCreateWithFlags(&captured_, kPlain));
    GEMMERY_RUNTIME(StreamCaptureStatus) status;
    unsigned long long capture = 0;
    GEMMERY_TRY_GPU(StreamGetCaptureInfo(stream, &status, &capture));
    is_capturing_ = status == GEMMERY_RUNTIME(StreamCaptureStatusActive);
    if (!is_capturing_) {
      GEMMERY_TRY_GPU(StreamWaitEvent(stream, ended_, 0));
    } else if (has_captured_ && capture == capture_) {  // perhaps on another branch of the graph
      GEMMERY_TRY_GPU(StreamWaitEvent(stream, captured_, 0));
    } else {
      capture_ = capture, has_captured_ = false;
#ifndef __HIP__  // Most versions of HIP cannot capture a wait for work outside the graph.
      GEMMERY_TRY_GPU(StreamWaitEvent(stream, ended_, cudaEventWaitExternal));
#endif
    }
    return GEMMERY_OK;
  }

  Status record(gpu::Stream stream) {
    if (!is_capturing_) return gpu::status_of(GEMMERY_RUNTIME(EventRecord)(ended_, stream));
#ifndef __HIP__
    GEMMERY_TRY_GPU(EventRecordWithFlags(ended_, stream, cudaEventRecordExternal));
#endif
    GEMMERY_TRY_GPU(EventRecord(captured_, stream));
    has_captured_ = true;
    return GEMMERY_OK;
  }

 private:
  uint64_t context_ = 0;
  LastCall* next_ = nullptr;
  // The events are never destroyed, since a graph may outlive anything else.
  GEMMERY_RUNTIME(Event_t) ended_ = nullptr, captured_ = nullptr;
  unsigned long long capture_ = 0;  // the id of the capture that `captured_` belongs to
  bool is_capturing_ = false, has_captured_ = false;
};

template <class Work>
Status in_turn(void* stream, Work work) {
  gpu::Context context;
  GEMMERY_TRY(gpu::find_context(stream, context));
  const Lock lock;
  LastCall& last = LastCall::in(context.id);
  GEMMERY_TRY(last.wait(static_cast<gpu::Stream>(stream)));
  GEMMERY_TRY(gpu::launch(hold_constants, {1, 1, stream}, true));
  const Status status = work();  // The turn must end after a refusal too.
  GEMMERY_TRY(gpu::launch(hold_constants, {1, 1, stream}, false));
  GEMMERY_TRY(last.record(static_cast<gpu::Stream>(stream)));
  return status;
}

#endif

}  // namespace gemmery::existing
