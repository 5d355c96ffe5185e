#pragma once

#include "kernels/cpu_vectors.h"
#include "kernels/host/threads.h"
#include "kernels/runtime/multiplier.h"

namespace weft::host {

/// Makes the BLAS library single-threaded, because weft splits each GEMM among its own threads.
void prepare_blas();

/// The memory into which weft's own GEMMs pack their operands.
struct PackedOperands {
  Scratch a;
  Scratch b;
};

// weft has its own GEMMs for x86-64 because OpenBLAS is slower than the MKL that PyTorch uses. They
// accumulate every element in the same order, wherever it lies in `out` and with either width.
void sgemm_avx2(const kernels::Gemm& product, PackedOperands& scratch);
void sgemm_avx512(const kernels::Gemm& product, PackedOperands& scratch);

/// A single-threaded fp32 GEMM. It takes no bias, and the addend must be absent or `out` itself.
class Sgemm {
 public:
  /// With `baseline`, it calls the BLAS library.
  explicit Sgemm(CpuVectors vectors = cpu_vectors()) : vectors_(vectors) {}

  void operator()(const kernels::Gemm& product);

 private:
  CpuVectors vectors_;
  PackedOperands scratch_;
};

}  // namespace weft::host
