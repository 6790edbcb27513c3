// Reads a call as a plain 16-bit GEMM: all that a family with no variants needs.
#pragma once

#include "common/job.hpp"

namespace gemmery {

using Matrix = Lines<uint16_t>;

struct Gemm {
  int64_t m, n, k;  // k is 0 where alpha is: as in BLAS, A and B are then not read
  Matrix a, b, c;
  float alpha, beta;

  bool empty() const { return m == 0 || n == 0; }
};

// Config gives Element, kRowMajorA and kRowMajorB, as a generated header's `Variant` does.
template <class Config>
Status read_gemm(const Call& call, Gemm& gemm) {
  Job<PlainGemm<typename Config::Element, Config::kRowMajorA, Config::kRowMajorB>> job;
  GEMMERY_TRY(job.read(call));
  const auto& p = job.whole;
  gemm = {p.m, p.n, p.k, p.a[0], p.b[0], p.c, job.scalars.alpha, job.scalars.beta};
  return GEMMERY_OK;
}

}  // namespace gemmery
