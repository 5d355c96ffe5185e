// weft's own fp32 GEMM for processors with AVX-512, on which OpenBLAS is a fifth slower than the
// MKL that PyTorch uses. docs/performance.md has the measurements.
#pragma once

#include "kernels/host/threads.h"
#include "kernels/runtime/multiplier.h"

namespace weft::host {

/// A single-threaded GEMM, with the scratch memory into which it packs its operands.
class WideSgemm {
 public:
  static bool runs_here();

  /// Accepts the same arguments as Sgemm. Every element is accumulated in the same order, wherever
  /// it lies in `out`.
  void operator()(const kernels::Gemm& product);

 private:
  Scratch a_;
  Scratch b_;
};

}  // namespace weft::host
