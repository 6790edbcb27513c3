// Lets a generated header check that the source has left each parameter's macro alone.
#pragma once

#define GEMMERY_QUOTED(...) #__VA_ARGS__
#define GEMMERY_TEXT(...) GEMMERY_QUOTED(__VA_ARGS__)

// This has no namespace, since any word that is not Gemmery's may be a macro where it is called.
constexpr bool gemmery_is_same_text(const char* a, const char* b) {
  return *a == *b && (!*a || gemmery_is_same_text(a + 1, b + 1));
}

#ifdef __NVCC__
#pragma nv_diag_suppress 20168
#endif

// In place of a kernel that does not fit the GPU, ptxas assembles this one.
#if defined(GEMMERY_DECLINED) && defined(__CUDACC__) && !defined(__HIP__)
template <int>
__global__ void gemmery_nothing() {}
template __global__ void gemmery_nothing<0>();
#endif
