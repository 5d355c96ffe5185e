// cuBLASLt is column-major, so it computes out' = b' a', whose first factor is our `b`.
#include "kernels/runtime/multiplier.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <compare>
#include <map>

#include "kernels/cuda/check.h"
#include "kernels/elementwise.h"
#include "kernels/runtime/state.h"
#include "kernels/runtime/tuner.h"

namespace weft::kernels {
namespace {

constexpr size_t workspace_bytes = size_t{32} << 20;
// All that the heuristic offers. On an H100 the fastest is often among its last four.
constexpr int most_candidates = 8;
// Smaller products take about as long as a launch, whichever kernel runs.
constexpr int64_t least_tuned_flops = int64_t{1} << 31;
// Shapes that depend on the data would otherwise fill the cache without end.
constexpr size_t most_plans = 4096;

void check(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("cuBLASLt could not {}: {}", action, cublasLtGetStatusString(status));
}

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

Shape shape_of(const Tensor& matrix, int64_t step) {
  const auto address = reinterpret_cast<uintptr_t>(matrix.data) | 16;
  return {matrix.dtype, matrix.rows,
          matrix.cols,  std::max(matrix.stride, matrix.cols),
          step,         static_cast<uint32_t>(address & -address)};
}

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

struct Call {
  Gemm product;
  Batch batch;
  Tensor before_gelu;  ///< Optional: this takes the product, and `product.out` its GELU.
  Tensor a_scale;      ///< These two for fp8.
  Tensor b_scale;
};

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
          .count = batch.count};
}

using Layout = cuda::Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Operation = cuda::Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Preference = cuda::Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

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
  // Fast sums keep fewer bits than fp32, though more than a bf16 activation. Gradients do without.
  if (product.a.dtype == DType::fp8 && product.b.dtype == DType::fp8) {
    set(operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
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
  // The other schemes would round the partial sums of a split product to 16 bits.
  if (problem.out.dtype != DType::fp32) {
    set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }
  return preference;
}

/// With odd sizes or addresses, cuBLASLt may round the product to 16 bits and then add the bias.
/// Starting from the bias avoids that, unless there is an addend to round with it.
bool rounds_before_bias(const Gemm& product) {
  const auto regular = [](const Tensor& matrix) {
    return on_16_bytes(matrix) && matrix.cols % 8 == 0;
  };
  return product.bias && !product.addend && product.out.dtype != DType::fp32 &&
         !std::ranges::all_of(std::array{product.a, product.b, product.bias, product.out}, regular);
}

struct Plan {
  Operation operation;
  Layout a;
  Layout b;
  Layout addend;
  Layout out;
  std::vector<cublasLtMatmulHeuristicResult_t> candidates;
  Tuner tuner;
};

class LtMultiplier : public Multiplier {
 public:
  explicit LtMultiplier(Device& device)
      : device_(device),
        workspace_(device.state().backend->allocate(Space::device, workspace_bytes)) {
    cublasLtHandle_t created = nullptr;
    check(cublasLtCreate(&created), "start");
    handle_.reset(created);
  }

  void multiply(const Gemm& product, const Batch& batch) override {
    if (!rounds_before_bias(product) && run({product, batch})) return;
    if (product.bias && batch.count == 1 && run({start_from_bias(product), batch})) return;
    fail_for(product);
  }

  bool multiply_with_gelu(const Gemm& product, const Tensor& activated) override {
    Call call{.product = product, .before_gelu = product.out};
    call.product.out = activated;
    return run(call);
  }

  bool takes_fp8() const override {
    const auto attribute = [&](cudaDeviceAttr name) {
      int value = 0;
      cuda::check(cudaDeviceGetAttribute(&value, name, device_.state().backend->gpu_number()),
                  "describe the GPU");
      return value;
    };
    return std::pair(attribute(cudaDevAttrComputeCapabilityMajor),
                     attribute(cudaDevAttrComputeCapabilityMinor)) >= std::pair(8, 9);
  }

  void multiply_fp8(const Fp8Gemm& product) override {
    const Call call{
        .product = without_scales(product), .a_scale = product.a_scale, .b_scale = product.b_scale};
    if (!run(call)) fail_for(call.product);
  }

 private:
  [[noreturn]] void fail_for(const Gemm& product) const {
    fail("cuBLASLt has no kernel for a {} product of {} x {} x {} on {}", name_of(product.a.dtype),
         product.out.rows, product.out.cols, depth_of(product), device_.name());
  }

  /// Returns whether there is a kernel.
  bool run(const Call& call) {
    const Gemm& product = call.product;
    Plan& plan = plan_for(call);
    if (plan.candidates.empty()) return false;
    set_addresses(plan.operation, call);
    const float alpha = 1;
    const float beta = product.addend ? 1 : 0;
    const void* addend = product.addend ? product.addend.data : product.out.data;
    plan.tuner.run(*device_.state().backend, [&](int candidate) {
      check(cublasLtMatmul(handle_.get(), plan.operation.get(), &alpha, product.b.data,
                           plan.b.get(), product.a.data, plan.a.get(), &beta, addend,
                           plan.addend.get(), product.out.data, plan.out.get(),
                           &plan.candidates[candidate].algo, workspace_.get(), workspace_bytes,
                           static_cast<cudaStream_t>(device_.compute().native())),
            "multiply");
    });
    return true;
  }

  /// Writes the bias to the output, and returns the product that is then left to add.
  Gemm start_from_bias(Gemm product) {
    if (!product.addend) fill(device_.compute(), 0, product.out);
    add_branch(device_.compute(), {.branch = product.addend ? product.addend : product.out,
                                   .bias = std::exchange(product.bias, {}),
                                   .out = product.out});
    product.addend = product.out;
    return product;
  }

  Plan& plan_for(const Call& call) {
    const Gemm& product = call.product;
    const Batch& batch = call.batch;
    const Problem problem = problem_of(call);
    if (const auto found = plans_.find(problem); found != plans_.end()) return found->second;
    if (plans_.size() == most_plans) plans_.clear();
    Plan plan{.operation = operation_of(call),
              .a = layout_of(problem.a, batch.count),
              .b = layout_of(problem.b, batch.count),
              .addend = layout_of(problem.addend, batch.count),
              .out = layout_of(problem.out, batch.count)};
    const int64_t flops = 2 * batch.count * product.out.size() * depth_of(product);
    const bool tuned = !device_.options().deterministic && flops >= least_tuned_flops;
    find_candidates(plan, preference_for(problem), tuned ? most_candidates : 1);
    return plans_.emplace(problem, std::move(plan)).first->second;
  }

  void find_candidates(Plan& plan, const Preference& preference, int most) const {
    plan.candidates.resize(most);
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_.get(), plan.operation.get(), plan.b.get(), plan.a.get(), plan.addend.get(),
        plan.out.get(), preference.get(), most, plan.candidates.data(), &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "choose a kernel");
    plan.candidates.resize(found);
    plan.tuner = Tuner(found);
  }

  Device& device_;
  Arena::Slab workspace_;
  cuda::Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::map<Problem, Plan> plans_;
};

}  // namespace

std::unique_ptr<Multiplier> open_multiplier(Device& device) {
  return std::make_unique<LtMultiplier>(device);
}

}  // namespace weft::kernels
