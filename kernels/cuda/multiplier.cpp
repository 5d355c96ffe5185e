#include "kernels/runtime/multiplier.h"

#include <algorithm>
#include <array>
#include <map>

#include "kernels/cuda/lt_plan.h"
#include "kernels/elementwise.h"
#include "kernels/gpu_sheets.h"
#include "kernels/runtime/state.h"

namespace weft::kernels {
namespace {

using namespace lt;

// This is as many kernels as cuBLASLt's heuristic offers. On an H100 the fastest is often among the
// last four.
constexpr int most_candidates = 8;
// Smaller GEMMs are not tuned, because they take about as long as a launch with any kernel. A thin
// one, such as an adapter's, has few FLOPs and takes the time of its bytes.
constexpr int64_t least_tuned_flops = int64_t{1} << 31;
constexpr int64_t least_tuned_bytes = int64_t{8} << 20;
// The plan cache is bounded because data-dependent shapes would otherwise grow it without limit.
constexpr size_t most_plans = 4096;

/// Whether cuBLASLt might round the result to 16 bits before it adds the bias, as it can with
/// unaligned sizes or addresses. Initialising the output with the bias avoids that extra rounding,
/// but not if there is an addend, whose sum with the bias would be rounded instead.
bool rounds_before_bias(const Gemm& product) {
  const auto regular = [](const Tensor& matrix) {
    return on_16_bytes(matrix) && matrix.cols % 8 == 0;
  };
  return product.bias && !product.addend && product.out.dtype != DType::fp32 &&
         !std::ranges::all_of(std::array{product.a, product.b, product.bias, product.out}, regular);
}

class LtMultiplier : public Multiplier {
 public:
  explicit LtMultiplier(Device& device)
      : device_(device),
        workspace_(device.state().backend->allocate(Space::device, workspace_bytes)) {
    cublasLtHandle_t created = nullptr;
    check(cublasLtCreate(&created), "start");
    handle_.reset(created);
  }

  void limit_to(int multiprocessors) override { multiprocessors_ = multiprocessors; }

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

  bool takes_fp8() const override { return has_fp8(device_.state().backend->capability()); }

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

  /// Runs the GEMM, or returns false if cuBLASLt has no kernel for it.
  bool run(Call call) {
    call.multiprocessors = multiprocessors_;
    const Gemm& product = call.product;
    Plan& plan = plan_for(call);
    if (plan.candidates.empty()) return false;
    set_addresses(plan.operation, call);
    const float alpha = call.batch.product_scale;
    const float beta = product.addend ? call.batch.addend_scale : 0;
    const void* addend = product.addend ? product.addend.data : product.out.data;
    const auto launch = [&](int candidate) {
      check(cublasLtMatmul(handle_.get(), plan.operation.get(), &alpha, product.b.data,
                           plan.b.get(), product.a.data, plan.a.get(), &beta, addend,
                           plan.addend.get(), product.out.data, plan.out.get(),
                           &plan.candidates[candidate].algo, workspace_.get(), workspace_bytes,
                           static_cast<cudaStream_t>(device_.compute().native())),
            "multiply");
    };
    // A plan may have been tuned before a DeterministicScope began.
    device_.options().deterministic ? launch(0) : plan.tuner.run(*device_.state().backend, launch);
    return true;
  }

  /// Writes the bias plus any addend to the output, and returns the GEMM that accumulates onto it.
  Gemm start_from_bias(Gemm product) {
    if (!product.addend) fill(device_.compute(), 0, product.out);
    add_branch(device_.compute(), {.branch = product.addend ? product.addend : product.out,
                                   .bias = std::exchange(product.bias, {}),
                                   .out = product.out});
    product.addend = product.out;
    return product;
  }

  Plan& plan_for(const Call& call) {
    const Problem problem = problem_of(call);
    // The shapes of single experts change with the routing. They are not worth tuning, and must
    // not push the tuned plans out.
    const bool varies = device_.state().grouped.is_looping;
    std::map<Problem, Plan>& plans = varies ? varying_plans_ : plans_;
    if (const auto found = plans.find(problem); found != plans.end()) return found->second;
    if (plans.size() == most_plans) plans.clear();
    const int64_t flops = 2 * problem.count * call.product.out.size() * depth_of(call.product);
    const Gemm& product = call.product;
    const int64_t bytes = product.a.bytes() + product.b.bytes() + product.out.bytes();
    const bool tuned = !varies && !device_.options().deterministic &&
                       (flops >= least_tuned_flops || bytes >= least_tuned_bytes);
    return plans.emplace(problem, make_plan(handle_.get(), call, tuned ? most_candidates : 1))
        .first->second;
  }

  Device& device_;
  Arena::Slab workspace_;
  cuda::Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  int multiprocessors_ = 0;
  std::map<Problem, Plan> plans_;
  std::map<Problem, Plan> varying_plans_;
};

}  // namespace

std::unique_ptr<Multiplier> open_multiplier(Device& device) {
  return std::make_unique<LtMultiplier>(device);
}

}  // namespace weft::kernels
