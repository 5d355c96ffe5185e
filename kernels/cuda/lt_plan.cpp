#include "kernels/cuda/lt_plan.h"

#include <algorithm>

namespace weft::kernels::lt {
namespace {

using Preference = cuda::Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

Shape shape_of(const Tensor& matrix, int64_t step) {
  const auto address = reinterpret_cast<uintptr_t>(matrix.data) | 16;
  return {matrix.dtype, matrix.rows,
          matrix.cols,  std::max(matrix.stride, matrix.cols),
          step,         static_cast<uint32_t>(address & -address)};
}

template <class Value>
void set(const Layout& layout, cublasLtMatrixLayoutAttribute_t name, Value value) {
  check(cublasLtMatrixLayoutSetAttribute(layout.get(), name, &value, sizeof value),
        "describe a matrix");
}

template <class Value>
void set(const Operation& operation, cublasLtMatmulDescAttributes_t name, Value value) {
  check(cublasLtMatmulDescSetAttribute(operation.get(), name, &value, sizeof value),
        "describe a product");
}

template <class Value>
void set(const Preference& preference, cublasLtMatmulPreferenceAttributes_t name, Value value) {
  check(cublasLtMatmulPreferenceSetAttribute(preference.get(), name, &value, sizeof value),
        "take a preference");
}

cudaDataType cuda_type(DType dtype) {
  switch (dtype) {
    case DType::bf16:
      return CUDA_R_16BF;
    case DType::fp16:
      return CUDA_R_16F;
    case DType::fp8:
      return CUDA_R_8F_E4M3;
    case DType::fp8_wide:
      return CUDA_R_8F_E5M2;
    default:
      return CUDA_R_32F;
  }
}

Layout layout_of(const Shape& shape, int64_t count) {
  cublasLtMatrixLayout_t created = nullptr;
  check(cublasLtMatrixLayoutCreate(&created, cuda_type(shape.dtype), shape.cols, shape.rows,
                                   shape.stride),
        "describe a matrix");
  Layout layout(created);
  if (count > 1) {
    set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, narrow<int32_t>(count));
    set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, shape.step);
  }
  return layout;
}

Operation operation_of(const Call& call) {
  const Gemm& product = call.product;
  cublasLtMatmulDesc_t created = nullptr;
  check(cublasLtMatmulDescCreate(&created, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describe a product");
  Operation operation(created);
  set(operation, CUBLASLT_MATMUL_DESC_TRANSA, product.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(operation, CUBLASLT_MATMUL_DESC_TRANSB, product.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (call.before_gelu) {
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_GELU_AUX_BIAS);
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, shape_of(call.before_gelu, 0).stride);
  } else if (product.bias) {
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  }
  // Fast accumulation keeps fewer bits than fp32, but more than a bf16 activation holds. Gradient
  // GEMMs, which have an E5M2 operand, do not use it.
  if (product.a.dtype == DType::fp8 && product.b.dtype == DType::fp8) {
    set(operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  }
  if (call.multiprocessors > 0) {
    set(operation, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, int32_t{call.multiprocessors});
  }
  set_addresses(operation, call);
  return operation;
}

Preference preference_for(const Problem& problem) {
  cublasLtMatmulPreference_t created = nullptr;
  check(cublasLtMatmulPreferenceCreate(&created), "take a preference");
  Preference preference(created);
  set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_bytes});
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.b.alignment);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.a.alignment);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.addend.alignment);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
      std::min(problem.out.alignment, problem.bias.alignment));
  // The other reduction schemes would round the partial sums of a split-K GEMM to 16 bits.
  if (problem.out.dtype != DType::fp32) {
    set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }
  return preference;
}

}  // namespace

void check(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("cuBLASLt could not {}: {}", action, cublasLtGetStatusString(status));
}

Problem problem_of(const Call& call) {
  const Gemm& product = call.product;
  const Batch& batch = call.batch;
  return {.a = shape_of(product.a, batch.a_step),
          .b = shape_of(product.b, batch.b_step),
          .bias = shape_of(product.bias, 0),
          .addend = shape_of(product.addend ? product.addend : product.out, batch.out_step),
          .out = shape_of(product.out, batch.out_step),
          .before_gelu = shape_of(call.before_gelu, 0),
          .transpose_a = product.transpose_a,
          .transpose_b = product.transpose_b,
          .adds = static_cast<bool>(product.addend),
          .count = batch.count,
          .multiprocessors = call.multiprocessors};
}

void set_addresses(const Operation& operation, const Call& call) {
  if (call.product.bias) set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, call.product.bias.data);
  if (call.before_gelu) {
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, call.before_gelu.data);
  }
  if (call.a_scale) {
    set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, call.b_scale.data);
    set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, call.a_scale.data);
  }
}

Plan make_plan(cublasLtHandle_t handle, const Call& call, int most_candidates) {
  const Problem problem = problem_of(call);
  Plan plan{.operation = operation_of(call),
            .a = layout_of(problem.a, problem.count),
            .b = layout_of(problem.b, problem.count),
            .addend = layout_of(problem.addend, problem.count),
            .out = layout_of(problem.out, problem.count)};
  plan.candidates.resize(most_candidates);
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle, plan.operation.get(), plan.b.get(), plan.a.get(), plan.addend.get(), plan.out.get(),
      preference_for(problem).get(), most_candidates, plan.candidates.data(), &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "choose a kernel");
  plan.candidates.resize(found);
  plan.tuner = Tuner(found);
  return plan;
}

}  // namespace weft::kernels::lt
