#include "kernels/fused_cross_entropy.h"

#include <algorithm>
#include <cmath>

#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;

namespace {

constexpr int64_t depth = 40;
constexpr float gradient_scale = 1e-7F;

struct Case {
  int64_t rows;
  int64_t classes;
  double level = 0;  ///< Is added to every logit.
  double peak = 0;   ///< Is added to the last class's logit in every third row.
  float z_coefficient = 0;
};

struct Inputs {
  HostMatrix x;
  HostMatrix weights;
  HostMatrix labels;
};

Inputs inputs_for(const Case& test) {
  Inputs in{coarse(test.rows, depth, 1, 1), coarse(round_up(test.classes, 64), depth, 2, 1),
            matrix_of(1, test.rows, [&](int64_t, int64_t row) {
              return static_cast<double>(row % 7 == 5 ? -1 : row * 37 % test.classes);
            })};
  for (int64_t row = 0; row < test.rows; ++row) {
    in.x(row, 0) = test.level;
    in.x(row, 1) = row % 3 == 0 ? test.peak : 0;
  }
  for (int64_t col = 0; col < in.weights.rows; ++col) {
    in.weights(col, 0) = 1;
    in.weights(col, 1) = col == test.classes - 1 ? 1 : 0;
  }
  std::fill(in.weights.values.begin() + test.classes * depth, in.weights.values.end(), 0);
  return in;
}

struct Outputs {
  HostMatrix losses;
  HostMatrix z_terms;
  HostMatrix gradient;  ///< Without the gradient's scale.
};

Outputs in_double_precision(const Case& test, const Inputs& in) {
  Outputs out{{1, test.rows}, {1, test.rows}, {test.rows, in.weights.rows}};
  for (int64_t row = 0; row < test.rows; ++row) {
    const auto label = static_cast<int64_t>(in.labels(0, row));
    if (label < 0) continue;
    const HostMatrix logits = matrix_of(1, test.classes, [&](int64_t, int64_t col) {
      double dot = 0;
      for (int64_t k = 0; k < depth; ++k) dot += in.x(row, k) * in.weights(col, k);
      return rounded(DType::bf16, dot);
    });
    const double largest = std::ranges::max(logits.values);
    double sum = 0;
    for (const double logit : logits.values) sum += std::exp(logit - largest);
    const double log_sum = largest + std::log(sum);
    out.losses(0, row) = log_sum - logits(0, label);
    out.z_terms(0, row) = log_sum * log_sum;
    for (int64_t col = 0; col < test.classes; ++col) {
      out.gradient(row, col) =
          std::exp(logits(0, col) - log_sum) * (1 + 2 * test.z_coefficient * log_sum);
    }
    out.gradient(row, label) -= 1;
  }
  return out;
}

}  // namespace

TEST_CASE("Fused cross-entropy matches double precision, wherever the logits lie", "[gemm][loss]") {
  const Case test = GENERATE(
      Case{1, 3}, Case{401, 1000}, Case{50, 40'000},
      Case{.rows = 50, .classes = 300, .level = -200},
      Case{.rows = 50, .classes = 300, .level = 200}, Case{.rows = 401, .classes = 20, .peak = 70},
      Case{.rows = 401, .classes = 300, .peak = 300},
      Case{.rows = 50, .classes = 4, .level = 16'384, .peak = 56},
      Case{.rows = 50, .classes = 300, .level = -100, .z_coefficient = 0.01F});
  CAPTURE(test.rows, test.classes, test.level, test.peak, test.z_coefficient);
  const Inputs in = inputs_for(test);
  const DeviceMatrix x(DType::bf16, in.x, Spacing::strided);
  const DeviceMatrix weights(DType::bf16, in.weights);
  const DeviceMatrix labels(DType::i32, in.labels);
  const DeviceMatrix logits(DType::bf16, test.rows, weights.rows, Spacing::strided);
  const DeviceMatrix losses(DType::fp32, 1, test.rows);
  const DeviceMatrix z_terms(DType::fp32, 1, test.rows);
  const DeviceMatrix larger_block(DType::bf16, test.rows + 3, weights.rows);
  const kernels::FusedCrossEntropy fused(stream(), larger_block);
  if (!fused.suits(x, weights, logits)) {
    WARN("skipped: this needs a Hopper GPU");
    return;
  }
  const HostMatrix factors =
      download(fused.run(x, weights, {logits, 0, test.classes, labels},
                         {{}, losses, gradient_scale, test.z_coefficient, z_terms}));
  const HostMatrix values = logits.download();
  const HostMatrix gradient = matrix_of(values.rows, values.cols, [&](int64_t row, int64_t col) {
    return values(row, col) * factors(0, row) / gradient_scale;
  });

  const Outputs expected = in_double_precision(test, in);
  CHECK(worst_error(losses.download(), expected.losses) <= 1e-5);
  CHECK(worst_error(z_terms.download(), expected.z_terms) <= 1e-5);
  CHECK(worst_error(gradient, expected.gradient, 1e-4) <= tolerance(DType::bf16));
}
