// Describes a GEMM to cuBLASLt. cuBLASLt is column-major, so it computes out^T = b^T a^T, and its
// first operand is our `b`.
#pragma once

#include <cublasLt.h>

#include <compare>
#include <vector>

#include "kernels/cuda_check.h"
#include "kernels/runtime/multiplier.h"
#include "kernels/runtime/tuner.h"

namespace weft::kernels::lt {

constexpr size_t workspace_bytes = size_t{32} << 20;

void check(cublasStatus_t status, const char* action);

struct Call {
  Gemm product;
  Batch batch;
  /// Optional. If present, it receives the GEMM's result, and `product.out` receives the GELU of
  /// that.
  Tensor before_gelu;
  Tensor a_scale;  ///< The two scales are used only in fp8.
  Tensor b_scale;
  int multiprocessors = 0;  ///< The SMs that the kernel may take, where 0 means all.
};

/// Every property of one matrix that can affect the choice of kernel.
struct Shape {
  DType dtype = DType::fp32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;
  int64_t step = 0;
  uint32_t alignment = 0;

  auto operator<=>(const Shape&) const = default;  // NOLINT(modernize-use-nullptr)
};

struct Problem {
  Shape a;
  Shape b;
  Shape bias;
  Shape addend;
  Shape out;
  Shape before_gelu;
  bool transpose_a = false;
  bool transpose_b = false;
  bool adds = false;
  int64_t count = 1;
  int multiprocessors = 0;

  auto operator<=>(const Problem&) const = default;  // NOLINT(modernize-use-nullptr)
};

Problem problem_of(const Call& call);

using Layout = cuda::Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Operation = cuda::Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;

struct Plan {
  Operation operation;
  Layout a;
  Layout b;
  Layout addend;
  Layout out;
  std::vector<cublasLtMatmulHeuristicResult_t> candidates;
  Tuner tuner;
};

/// Returns a plan with up to `most_candidates` kernels, or with none if cuBLASLt does not support
/// the call.
Plan make_plan(cublasLtHandle_t handle, const Call& call, int most_candidates);

/// Sets the pointers to a call's bias, pre-GELU output and scales, so that one plan can serve every
/// call with the same Problem.
void set_addresses(const Operation& operation, const Call& call);

}  // namespace weft::kernels::lt
