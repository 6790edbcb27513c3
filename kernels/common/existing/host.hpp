// Runs an existing function on the cpu.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "common/existing/calling.hpp"

namespace gemmery::existing {

// On the cpu, `num_sms` is the number of threads.
inline Status count_sms(void*, int64_t& count) {
#ifdef _OPENMP
  count = omp_get_max_threads();
#else
  count = 1;
#endif
  return GEMMERY_OK;
}

template <class Entry, class... Values>
Status call(Entry entry, Values... values) {
  return entry(values...);
}

template <class Reduction, class T>
Status reduce(const void* from, T* to, Partials shape, void*) {
  for (int64_t result = 0; result < shape.outer * shape.inner; ++result)
    to[result] = T(reduce_parts<Reduction>(static_cast<const T*>(from), shape, result, 0, 1));
  return GEMMERY_OK;
}

}  // namespace gemmery::existing
