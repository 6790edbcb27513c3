// Serves a host function that takes no stream. Its source is compiled so that the default stream is
// the thread's own, which, unlike the legacy one, can be captured in a graph.
#pragma once

#include "common/existing/gpu.hpp"

namespace gemmery::existing {

inline Status order_after(gpu::Stream earlier, gpu::Stream later) {
  GEMMERY_RUNTIME(Event_t) event;
  GEMMERY_TRY_GPU(EventCreateWithFlags(&event, GEMMERY_RUNTIME(EventDisableTiming)));
  auto error = GEMMERY_RUNTIME(EventRecord)(event, earlier);
  if (!error) error = GEMMERY_RUNTIME(StreamWaitEvent)(later, event, 0);
  (void)GEMMERY_RUNTIME(EventDestroy)(event);
  return gpu::status_of(error);
}

template <class Entry, class... Values>
Status call_on_default_stream(Entry entry, void* stream, Values... values) {
  const auto callers = static_cast<gpu::Stream>(stream), own = GEMMERY_RUNTIME(StreamPerThread);
  GEMMERY_TRY(order_after(callers, own));
  const Status status = call(entry, values...);
  // The streams join after a refusal too, since a capture cannot end while a stream is still forked
  // from it.
  GEMMERY_TRY(order_after(own, callers));
  return status;
}

}  // namespace gemmery::existing
