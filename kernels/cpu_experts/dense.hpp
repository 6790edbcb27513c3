// An expert's product with 16-bit weights, by the GEMM's blocks.
#pragma once

#include <omp.h>

#include "common/cpu/product/blocks.hpp"
#include "common/cpu/product/unpacked.hpp"
#include "cpu_experts/operands.hpp"

namespace gemmery::cpu_experts {

template <class C>
class DenseProduct {
  static constexpr int kMostUnpackedRows = 8;

  struct Tiles : C, cpu_product::UsualMicroTile<typename C::Element> {
    static constexpr int kBs = 1;
    static constexpr bool kRowMajorA = true, kRowMajorB = C::kTransposed;
  };
  struct FewRows : Tiles {
    static constexpr int kMicroM = 4, kMicroVectors = cpu::kLanes == 16 ? 4 : 2;
    static constexpr int kBlockN = C::kTransposed ? 2048 : C::kBlockN;  // for long runs of a line
  };

  struct Source {
    int64_t m, n, k;
    cpu_product::StoredLines a, b[1];
    float* results;
    int64_t stride;

    void store(int64_t row, int64_t column, const cpu::Floats (&sums)[1]) const {
      memcpy(results + row * stride + column, sums, sizeof sums);
    }
  };

  using Packing = cpu_product::Blocks<Tiles, Source>;
  using Direct = cpu_product::UnpackedBlocks<FewRows, Source>;

 public:
  static constexpr int64_t kThreadBytes = larger(Packing::kMostBytes, Direct::kMostBytes);
  static int64_t shared_bytes(int, int) { return 0; }

  // Every thread calls this, and it returns once all have ended.
  static void multiply(const Operands& o) {
    const ExpertWeights& w = o.weights;
    const auto* const matrix = reinterpret_cast<const uint16_t*>(w.line(o.expert, 0));
    const Source source = {
        o.count,   w.rows,    w.depth, {o.rows, w.depth}, {{matrix, w.line_bytes / 2}},
        o.results, o.stride()};
    o.count <= kMostUnpackedRows ? share_out<Direct>(source, o.own)
                                 : share_out<Packing>(source, o.own);
  }

 private:
  template <class Blocks>
  static void share_out(const Source& source, char* workspace) {
    const Blocks blocks(source, omp_get_num_threads());
#pragma omp for schedule(dynamic)
    for (int64_t block = 0; block < blocks.count(); ++block) blocks.compute_block(block, workspace);
  }
};

}  // namespace gemmery::cpu_experts
