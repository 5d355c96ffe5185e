// The vendor's matrix product, without the checks and counting of kernels::gemm.
#pragma once

#include "kernels/fp8.h"
#include "kernels/gemm.h"

namespace weft::kernels {

/// Repeats a product on matrices that lie a fixed number of elements apart.
struct Batch {
  int64_t count = 1;
  int64_t a_step = 0;
  int64_t b_step = 0;
  int64_t out_step = 0;  ///< The addend's too.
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

/// Vendors' fastest kernels want each row to start so.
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

  /// On the compute stream. No dimension is 0.
  virtual void multiply(const Gemm& product, const Batch& batch) = 0;
  /// Also writes the product's tanh GELU, or does nothing and returns false.
  virtual bool multiply_with_gelu(const Gemm& /*product*/, const Tensor& /*activated*/) {
    return false;
  }

  virtual bool takes_fp8() const = 0;
  virtual void multiply_fp8(const Fp8Gemm& product) = 0;
};

/// The host's or cuBLASLt, as the linker chose.
std::unique_ptr<Multiplier> open_multiplier(Device& device);

}  // namespace weft::kernels
