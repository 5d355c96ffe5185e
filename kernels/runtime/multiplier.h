// The back end's GEMM, without the argument checks and profiling that kernels::gemm adds.
#pragma once

#include "kernels/fp8.h"
#include "kernels/gemm.h"

namespace weft::kernels {

/// Describes a strided batched GEMM. Each step is the number of elements between consecutive
/// matrices.
struct Batch {
  int64_t count = 1;
  int64_t a_step = 0;
  int64_t b_step = 0;
  int64_t out_step = 0;  ///< Also applies to the addend.
  /// The factors on op(a) op(b) and on the addend. With a bias, both must be 1.
  float product_scale = 1;
  float addend_scale = 1;
};

inline int64_t depth_of(const Gemm& product) {
  return product.transpose_a ? product.a.rows : product.a.cols;
}

inline Gemm without_scales(const Fp8Gemm& product) {
  return {.a = product.a,
          .b = product.b,
          .transpose_b = true,
          .bias = product.bias,
          .addend = product.addend,
          .out = product.out};
}

/// Whether every row is 16-byte aligned, as the vendors' fastest kernels require.
inline bool on_16_bytes(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
         tensor.stride * size_of(tensor.dtype) % 16 == 0;
}

class Multiplier {
 public:
  Multiplier() = default;
  Multiplier(const Multiplier&) = delete;
  Multiplier& operator=(const Multiplier&) = delete;
  virtual ~Multiplier() = default;

  /// Asks later GEMMs to take only this many SMs, or all of them if it is 0.
  virtual void limit_to(int /*multiprocessors*/) {}

  /// Runs the GEMM on the compute stream. No dimension may be 0.
  virtual void multiply(const Gemm& product, const Batch& batch) = 0;
  /// Runs the GEMM and also writes its tanh GELU. If there is no fused kernel, does nothing and
  /// returns false.
  virtual bool multiply_with_gelu(const Gemm& /*product*/, const Tensor& /*activated*/) {
    return false;
  }

  virtual bool takes_fp8() const = 0;
  virtual void multiply_fp8(const Fp8Gemm& product) = 0;
};

/// Returns the CPU or the cuBLASLt implementation, whichever was linked.
std::unique_ptr<Multiplier> open_multiplier(Device& device);

}  // namespace weft::kernels
