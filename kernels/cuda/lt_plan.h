// A product as cuBLASLt takes it. That is column-major, so it computes out' = b' a', whose first
// factor is our `b`.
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
  Tensor before_gelu;  ///< Optional: this takes the product, and `product.out` its GELU.
  Tensor a_scale;      ///< These two for fp8.
  Tensor b_scale;
};

/// All that the choice of a kernel may depend on in one matrix.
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

/// Has at most `most_candidates`, and none if cuBLASLt has no kernel.
Plan make_plan(cublasLtHandle_t handle, const Call& call, int most_candidates);

/// A plan serves every call of one Problem, once it is told where that call's vectors lie.
void set_addresses(const Operation& operation, const Call& call);

}  // namespace weft::kernels::lt
