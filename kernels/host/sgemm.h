#pragma once

#include "kernels/host/wide_sgemm.h"

namespace weft::host {

/// Makes the BLAS library single-threaded, since weft's own threads share out each product.
void prepare_blas();

/// One thread's fp32 products. They have no bias, and their addend is `out` or none.
class Sgemm {
 public:
  enum class Method { blas, avx512 };
  static Method fastest() { return WideSgemm::runs_here() ? Method::avx512 : Method::blas; }

  explicit Sgemm(Method method = fastest()) : method_(method) {}

  void operator()(const kernels::Gemm& product);

 private:
  Method method_;
  WideSgemm wide_;
};

}  // namespace weft::host
