// weft's own fp32 product, for processors with AVX-512. There, OpenBLAS is a fifth slower than
// PyTorch's MKL; docs/performance.md has the figures.
#pragma once

#include "kernels/host/threads.h"
#include "kernels/runtime/multiplier.h"

namespace weft::host {

/// One thread's product and the memory that it packs factors into.
class WideSgemm {
 public:
  static bool runs_here();

  /// Takes what Sgemm takes. An element's sum has one order, wherever it lies in `out`.
  void operator()(const kernels::Gemm& product);

 private:
  Scratch a_;
  Scratch b_;
};

}  // namespace weft::host
