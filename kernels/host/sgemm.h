#pragma once

#include "kernels/host/wide_sgemm.h"

namespace weft::host {

/// Makes the BLAS library single-threaded, because weft splits each GEMM among its own threads.
void prepare_blas();

/// A single-threaded fp32 GEMM. It takes no bias, and the addend must be absent or `out` itself.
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
