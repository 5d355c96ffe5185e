// A GEMM with a pass must give what the GEMM and a separate activation kernel give, which other
// tests compare with double precision.
#include "kernels/activation_pass.h"

#include <numeric>

#include "kernels/gemm.h"
#include "kernels/grouped_gemm.h"
#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;

namespace {

enum class Kind { forward, backward, recomputing, with_bias_gradient, with_dots };

struct Case {
  DType dtype;
  Activation activation;
  Kind kind;
  std::vector<int64_t> counts;  ///< The rows of each expert. A single count is a dense GEMM.
  int64_t width;
  int64_t depth;
  bool transpose_weights;
};

struct Results {
  std::vector<HostMatrix> rounded;
  std::vector<HostMatrix> sums;
};

Results run(const Case& test, bool is_fused) {
  const auto& [dtype, activation, kind, counts, width, depth, transpose] = test;
  const int64_t experts = std::ssize(counts);
  HostMatrix starts(1, experts + 1);
  std::partial_sum(counts.begin(), counts.end(), starts.values.begin() + 1);
  const auto rows = static_cast<int64_t>(starts.values.back());
  const int64_t all_rows = rows + (experts > 1 ? 3 : 0);
  const int64_t expanded = width * (activation.gated ? 2 : 1);
  const int64_t cols = kind == Kind::forward ? expanded : width;

  const DeviceMatrix offsets(DType::i32, starts);
  const DeviceMatrix x(dtype, coarse(all_rows, depth, 1, 1), Spacing::strided);
  const DeviceMatrix weights(
      dtype, coarse(experts * (transpose ? cols : depth), transpose ? depth : cols, 2, 0.5));
  const DeviceMatrix bias(dtype, coarse(1, cols, 3, 2));
  const DeviceMatrix out(dtype, all_rows, cols, Spacing::strided);
  const DeviceMatrix activated(dtype, rows, width, Spacing::strided);
  const DeviceMatrix input(dtype, coarse(rows, expanded, 4, 8), Spacing::strided);
  const DeviceMatrix d_bias(DType::fp32, coarse(1, expanded, 5, 1));
  const DeviceMatrix dots(DType::fp32, rows, 1, Spacing::strided);

  kernels::ActivationPass pass{.activation = activation,
                               .recomputes = kind == Kind::recomputing || kind == Kind::with_dots};
  if (kind == Kind::forward) pass.activated = activated;
  if (kind != Kind::forward) pass.input = input;
  if (kind == Kind::with_bias_gradient) pass.d_bias = d_bias;
  if (kind == Kind::with_dots) pass.dots = dots;
  const kernels::ActivationPass fused = is_fused ? pass : kernels::ActivationPass{};
  if (experts == 1) {
    kernels::gemm(stream(),
                  {.a = x, .b = weights, .transpose_b = transpose, .bias = bias, .out = out},
                  fused);
  } else {
    (transpose ? kernels::grouped_forward : kernels::grouped_input_gradient)(stream(), offsets, x,
                                                                             weights, out, fused);
  }
  if (!is_fused) kernels::run_pass(stream(), pass, out);

  Results results{{activated.download(), input.download()}, {d_bias.download(), dots.download()}};
  if (kind == Kind::forward || pass.recomputes) results.rounded.push_back(out.download());
  return results;
}

void check(const Case& test) {
  CAPTURE(test.dtype, test.activation.kind, test.activation.gated, test.kind, test.counts,
          test.width, test.depth, test.transpose_weights);
  const Results fused = run(test, true);
  const Results separate = run(test, false);
  for (size_t index = 0; index < fused.rounded.size(); ++index) {
    CAPTURE(index);
    // The two kernels may contract their arithmetic differently, and so round to neighbours.
    CHECK(worst_error(fused.rounded[index], separate.rounded[index]) <= 2 * tolerance(test.dtype));
  }
  for (size_t index = 0; index < fused.sums.size(); ++index) {
    CAPTURE(index);
    // These are sums of thousands of terms of about ten, in another order.
    CHECK(worst_error(fused.sums[index], separate.sums[index], 1000) <= 1e-5);
  }
}

constexpr std::array all_kinds{Kind::forward, Kind::backward, Kind::recomputing,
                               Kind::with_bias_gradient, Kind::with_dots};

}  // namespace

TEST_CASE("A GEMM runs every activation on its result, in both directions", "[gemm][pass]") {
  using enum ActivationKind;
  const DType dtype = GENERATE(DType::bf16, DType::fp16);
  for (const ActivationKind function : {gelu_tanh, gelu_erf, silu, relu, clamped_swiglu}) {
    for (const bool gated : {false, true}) {
      if (function == clamped_swiglu && !gated) continue;
      for (const Kind kind : all_kinds) {
        check({dtype, {function, gated}, kind, {37}, 136, 72, kind == Kind::forward});
      }
    }
  }
}

TEST_CASE("A pass covers exactly its rows, whatever their number", "[gemm][pass]") {
  const bool gated = GENERATE(false, true);
  const bool transpose = GENERATE(false, true);
  std::vector<int64_t> every_width{0, 1, 193, 0, 401};
  for (int64_t rows = 16; rows <= 192; rows += 16) every_width.push_back(rows - rows / 16 % 2 * 5);
  for (const Kind kind : all_kinds) {
    const Activation activation{ActivationKind::silu, gated};
    check({DType::bf16, activation, kind, {1}, 8, 8, transpose});
    check({DType::bf16, activation, kind, {401}, 136, 40, transpose});
    check({DType::bf16, activation, kind, every_width, 24, 72, transpose});
    check({DType::bf16, activation, kind, {9, 30}, 13, 7, transpose});
  }
}

TEST_CASE("A pass is right when each thread block takes many tiles", "[gemm][pass]") {
  if (!built_for_gpu()) {
    WARN("skipped: this needs a GPU");
    return;
  }
  // Each of these experts is a tile of its own, and there are more than a block lists in advance.
  const std::vector<int64_t> counts(700, 2);
  const Activation activation{ActivationKind::silu, true};
  check({DType::bf16, activation, Kind::forward, counts, 8, 136, true});
  check({DType::bf16, activation, Kind::with_dots, counts, 8, 136, false});
  check({DType::bf16, activation, Kind::forward, {3000}, 648, 72, true});
  check(
      {DType::bf16, {ActivationKind::gelu_tanh}, Kind::with_bias_gradient, {13000}, 8, 328, false});
}
