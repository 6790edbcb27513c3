// Runs the host function that prepares for an existing kernel, such as one that fills a table.
#pragma once

#include <pthread.h>

#include "common/existing/calling.hpp"
#ifdef GEMMERY_GPU
#include "common/existing/capture.hpp"
#include "common/gpu/context.hpp"
#endif

// This has no namespace, since any word that is not Gemmery's may be a macro where it is called.
template <class Result, class... Parameters, class... Values>
long gemmery_call_set_up(Result (*function)(Parameters...), Values... values) {
  using namespace gemmery::existing;
  static_assert(sizeof...(Parameters) == sizeof...(Values),
                "kernel.setup lists more or fewer arguments than the function takes");
  if constexpr (sizeof...(Parameters) == sizeof...(Values)) {
    static_assert(((std::is_pointer_v<Parameters> == std::is_pointer_v<Values>) && ...),
                  "kernel.setup passes a tensor for a number, or a number for a pointer");
    return HostFunction<Success::kByType, decltype(function)>{function,
                                                              Success::kByType}(values...);
  } else {
    return GEMMERY_INVALID;
  }
}

namespace gemmery::existing {

// A C function's result is a code of its own, and a C++ one's is already a status.
inline Status status_of_set_up(long result, bool is_c) {
  if (!result) return GEMMERY_OK;
  if (is_c) return fail(GEMMERY_UNSUPPORTED, "status: the set-up function returned %ld", result);
  char cause[sizeof last_error];
  strcpy(cause, last_error);
  const char* const entry = strstr(cause, "the entry ");
  return fail(Status(result), "status: the set-up function %s", entry ? entry + 10 : cause);
}

#ifndef GEMMERY_GPU

// Runs it for the first call, and again whenever the numbers change. The caller holds the turn.
template <class Function, class... Numbers>
Status set_up_for(Function function, Numbers... numbers) {
  static long double last[sizeof...(Numbers) + 1];
  const long double now[] = {1, static_cast<long double>(numbers)...};
  bool is_ready = true;
  for (size_t i = 0; i <= sizeof...(Numbers); ++i) is_ready &= last[i] == now[i];
  if (is_ready) return GEMMERY_OK;
  last[0] = 0;
  GEMMERY_TRY(function(numbers...));
  memcpy(last, now, sizeof now);
  return GEMMERY_OK;
}

#else

// Runs it once in each context, and waits for what it queued on the default stream.
template <class Function>
Status set_up_once(Function function, void* stream) {
  struct Ready {
    uint64_t context;
    Ready* next;
  };
  static Ready* first = nullptr;
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  gpu::Context context;
  GEMMERY_TRY(gpu::find_context(stream, context));
  const auto run = [&]() -> Status {
    for (const Ready* each = first; each; each = each->next)
      if (each->context == context.id) return GEMMERY_OK;
    const RelaxedCapture relaxed;
    GEMMERY_TRY(function());
    GEMMERY_TRY_GPU(StreamSynchronize(nullptr));
    first = new Ready{context.id, first};
    return GEMMERY_OK;
  };
  pthread_mutex_lock(&mutex);
  const Status status = run();
  pthread_mutex_unlock(&mutex);
  return status;
}

#endif

}  // namespace gemmery::existing
