// What the exported C functions need of the CPU: a check of its instructions, and timed runs.
#pragma once

#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#if GEMMERY_CPU_LEVEL >= 6
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "common/kernel.hpp"

// OpenMP 5's call that ends idle worker threads. The symbol is weak, since a library may use no
// OpenMP.
#ifdef _OPENMP
#include <omp.h>
#pragma weak omp_pause_resource_all
#endif

namespace gemmery {

// A forked child has none of its parent's threads, and libgomp would wait for them for ever. So
// they end before each fork, and both processes start new ones when they next need them.
#ifdef _OPENMP
__attribute__((constructor)) static void end_threads_before_forks() {
  if (omp_pause_resource_all)
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
}
#endif

// GEMMERY_CPU_LEVEL is the x86-64 level that the kernels were built for, where 5 adds AVX512-BF16
// and 6 adds AMX. A release compiles this check for the baseline, so that it runs on any processor.
inline Status check_platform() {
#if GEMMERY_CPU_LEVEL >= 3
  bool able = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
              __builtin_cpu_supports("bmi2");
  if (GEMMERY_CPU_LEVEL >= 4)
    able = able && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  if (GEMMERY_CPU_LEVEL >= 5) able = able && __builtin_cpu_supports("avx512bf16");
#if GEMMERY_CPU_LEVEL >= 6
  // Linux lets a process use AMX once it has asked, and refuses where the processor has none.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  static const bool permitted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  able = able && permitted;
#endif
  constexpr const char* kNames[] = {"v3", "v4", "v4-bf16", "v4-amx"};
  if (!able)
    return fail(GEMMERY_DEVICE_ERROR, "isa: this library needs an x86-64-%s processor",
                kNames[GEMMERY_CPU_LEVEL - 3]);
#endif
  return GEMMERY_OK;
}

// With `milliseconds`, runs several times and gives the mean.
inline Status run_on_host_operands(const Kernel& kernel, Call call, float* milliseconds = nullptr) {
  constexpr int kTimedRuns = 3;
  Plan plan;
  GEMMERY_TRY(kernel.plan(call, plan));
  call.workspace_bytes = plan.workspace_bytes;
  call.workspace = malloc(plan.workspace_bytes);
  if (plan.workspace_bytes && !call.workspace)
    return fail(GEMMERY_DEVICE_ERROR, "memory: no room for a workspace of %lu bytes",
                plan.workspace_bytes);
  Status status = kernel.run(call);
  if (milliseconds) {
    timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < kTimedRuns && !status; ++i) status = kernel.run(call);
    clock_gettime(CLOCK_MONOTONIC, &end);
    *milliseconds =
        ((end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6) / kTimedRuns;
  }
  free(call.workspace);
  return status;
}

}  // namespace gemmery
