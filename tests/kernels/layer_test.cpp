// Tests of the kernels of a transformer block: norms, activations and RoPE.
#include <cmath>
#include <numbers>

#include "kernels/activation.h"
#include "kernels/norm.h"
#include "kernels/rotary.h"
#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;

namespace {

struct NormReference {
  HostMatrix out;
  HostMatrix statistics;
  HostMatrix d_x;
  HostMatrix d_weight;
  HostMatrix d_bias;
};

NormReference reference_norm(NormKind kind, double epsilon, const HostMatrix& weight,
                             const HostMatrix& bias, const HostMatrix& x, const HostMatrix& d_out) {
  const int64_t size = weight.cols;
  const int64_t runs = x.rows * x.cols / size;
  const double centred = kind == NormKind::layer ? 1 : 0;
  NormReference result{x, {runs, 2}, x, {1, size}, {1, size}};
  const auto mean_of = [&](const auto& term) {
    double sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += term(i);
    return sum / static_cast<double>(size);
  };
  for (int64_t run = 0; run < runs; ++run) {
    const double* in = &x.values[run * size];
    const double* d_y = &d_out.values[run * size];
    const double mean = centred * mean_of([&](int64_t i) { return in[i]; });
    const double scale =
        1 /
        std::sqrt(mean_of([&](int64_t i) { return (in[i] - mean) * (in[i] - mean); }) + epsilon);
    const auto unit = [&](int64_t i) { return (in[i] - mean) * scale; };
    const double a = centred * mean_of([&](int64_t i) { return d_y[i] * weight(0, i); });
    const double b = mean_of([&](int64_t i) { return d_y[i] * weight(0, i) * unit(i); });
    result.statistics(run, 0) = mean;
    result.statistics(run, 1) = scale;
    for (int64_t i = 0; i < size; ++i) {
      result.out.values[run * size + i] = unit(i) * weight(0, i) + bias(0, i);
      result.d_x.values[run * size + i] = scale * (d_y[i] * weight(0, i) - a - b * unit(i));
      result.d_weight(0, i) += d_y[i] * unit(i);
      result.d_bias(0, i) += d_y[i];
    }
  }
  return result;
}

/// With `extras` there is a bias and a residual, and the gradient is computed in place.
void check_norm(NormKind kind, bool extras, DType dtype, Spacing spacing, Shape shape,
                int64_t size) {
  CAPTURE(kind, extras, size);
  const auto [rows, cols] = shape;
  const HostMatrix x = random_matrix(dtype, rows, cols, 1, 3);
  const HostMatrix d_out = random_matrix(dtype, rows, cols, 2);
  const HostMatrix residual = random_matrix(dtype, rows, cols, 3, extras ? 1 : 0);
  const HostMatrix weight = random_matrix(DType::fp32, 1, size, 4);
  const HostMatrix bias = random_matrix(DType::fp32, 1, size, 5, extras ? 1 : 0);
  const NormReference expected = reference_norm(kind, 0.125, weight, bias, x, d_out);

  const DeviceMatrix weights(DType::fp32, weight);
  const DeviceMatrix biases(DType::fp32, bias);
  const auto optional = [&](const Tensor& tensor) { return extras ? tensor : Tensor{}; };
  const kernels::Norm norm{kind, 0.125F, weights, optional(biases)};
  const DeviceMatrix in(dtype, x, spacing);
  const DeviceMatrix out(dtype, rows, cols, spacing);
  const DeviceMatrix statistics(DType::fp32, rows * cols / size, 2);
  kernels::norm_forward(stream(), norm, in, out, statistics);
  CHECK(worst_error(out.download(), expected.out) <= tolerance(dtype));
  CHECK(worst_error(statistics.download(), expected.statistics) <= tolerance(DType::fp32));

  const DeviceMatrix gradient(dtype, d_out, spacing);
  const DeviceMatrix& d_x = extras ? gradient : out;
  const DeviceMatrix d_residual(dtype, residual);
  const DeviceMatrix d_weight(DType::fp32, weight);
  const DeviceMatrix d_bias(DType::fp32, bias);
  const DeviceMatrix residual_sums(DType::fp32, weight);
  const bool sums_residual = extras && size == cols;
  kernels::norm_backward(stream(), norm,
                         {in, statistics, gradient, optional(d_residual), d_x, d_weight,
                          optional(d_bias), sums_residual ? Tensor(residual_sums) : Tensor{}});
  const double typical_sum = std::sqrt(statistics.rows);
  CHECK(worst_error(d_x.download(), expected.d_x + residual) <= tolerance(dtype));
  CHECK(worst_error(d_weight.download(), weight + expected.d_weight, typical_sum) < 3e-6);
  if (extras) CHECK(worst_error(d_bias.download(), bias + expected.d_bias, typical_sum) < 3e-6);
  if (!sums_residual) return;
  CHECK(worst_error(residual_sums.download(), weight + column_sums(residual), typical_sum) < 3e-6);

  // Without a bias, the residual's sums take the bias's place in the buffer of partial sums.
  kernels::norm_backward(stream(), norm,
                         {in, statistics, gradient, d_residual, d_x, d_weight, {}, residual_sums});
  CHECK(worst_error(residual_sums.download(), weight + column_sums(residual + residual),
                    2 * typical_sum) < 3e-6);
}

void check_norm_of_fp32(DType dtype, Spacing spacing, Shape shape) {
  const auto [rows, cols] = shape;
  const HostMatrix x = random_matrix(DType::fp32, rows, cols, 1, 3);
  const HostMatrix d_out = random_matrix(dtype, rows, cols, 2);
  const HostMatrix residual = random_matrix(DType::fp32, rows, cols, 3);
  const HostMatrix weight = random_matrix(DType::fp32, 1, cols, 4);
  const NormReference expected =
      reference_norm(NormKind::layer, 0.125, weight, {1, cols}, x, d_out);

  const DeviceMatrix weights(DType::fp32, weight);
  const kernels::Norm norm{NormKind::layer, 0.125F, weights};
  const DeviceMatrix in(DType::fp32, x, spacing);
  const DeviceMatrix out(dtype, rows, cols, spacing);
  const DeviceMatrix statistics(DType::fp32, rows, 2);
  kernels::norm_forward(stream(), norm, in, out, statistics);
  CHECK(worst_error(out.download(), expected.out) <= tolerance(dtype));

  const DeviceMatrix d_x(DType::fp32, residual, spacing);
  const DeviceMatrix d_weight(DType::fp32, HostMatrix(1, cols));
  const DeviceMatrix residual_sums(DType::fp32, HostMatrix(1, cols));
  kernels::norm_backward(
      stream(), norm,
      {in, statistics, DeviceMatrix(dtype, d_out, spacing), d_x, d_x, d_weight, {}, residual_sums});
  CHECK(worst_error(d_x.download(), expected.d_x + residual) <= tolerance(DType::fp32));
  CHECK(worst_error(d_weight.download(), expected.d_weight, std::sqrt(rows)) < 3e-6);
  CHECK(worst_error(residual_sums.download(), column_sums(residual), std::sqrt(rows)) < 3e-6);
}

double reference_activation(ActivationKind kind, double x) {
  using std::numbers::pi;
  if (kind == ActivationKind::gelu_tanh) {
    return x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x)));
  }
  if (kind == ActivationKind::gelu_erf) return x / 2 * (1 + std::erf(x / std::sqrt(2.0)));
  return kind == ActivationKind::silu ? x / (1 + std::exp(-x)) : std::max(x, 0.0);
}

void check_activation(Activation activation, DType dtype, Spacing spacing, const HostMatrix& x) {
  CAPTURE(activation.kind, activation.gated);
  const int64_t cols = x.cols / (activation.gated ? 2 : 1);
  const HostMatrix d_out = random_matrix(dtype, x.rows, cols, 2);
  HostMatrix expected(x.rows, cols);
  HostMatrix d_x = x;
  for (int64_t r = 0; r < x.rows; ++r) {
    for (int64_t c = 0; c < cols; ++c) {
      const auto f = [&](double step) {
        return reference_activation(activation.kind, x(r, c) + step);
      };
      const double up = activation.gated ? x(r, cols + c) : 1;
      const double step = std::min(1e-5, std::abs(x(r, c)));  // Avoids ReLU's kink at 0.
      expected(r, c) = f(0) * up;
      d_x(r, c) = d_out(r, c) * up * (f(step) - f(-step)) / (2 * step);
      if (activation.gated) d_x(r, cols + c) = d_out(r, c) * f(0);
    }
  }
  const double floor = activation.gated ? 6 : 1;  // Errors grow in proportion to `up`.
  const DeviceMatrix in(dtype, x, spacing);
  const DeviceMatrix out(dtype, x.rows, cols, spacing);
  kernels::activation_forward(stream(), activation, in, out);
  CHECK(worst_error(out.download(), expected, floor) <= tolerance(dtype));

  const DeviceMatrix gradient(dtype, d_out, spacing);
  kernels::activation_backward(stream(), activation, in, gradient, {});
  CHECK(worst_error(in.download(), d_x, floor) <= tolerance(dtype));

  const DeviceMatrix again(dtype, x, spacing);
  const HostMatrix start(1, x.cols, 0.5);
  const DeviceMatrix d_bias(DType::fp32, start);
  kernels::activation_backward(stream(), activation, again, gradient, d_bias, gradient);
  CHECK(worst_error(gradient.download(), expected, floor) <= tolerance(dtype));
  CHECK(worst_error(again.download(), d_x, floor) <= tolerance(dtype));
  CHECK(worst_error(d_bias.download(), start + column_sums(d_x), floor * std::sqrt(x.rows)) < 3e-6);
}

constexpr ActivationKind activation_kinds[] = {ActivationKind::gelu_tanh, ActivationKind::gelu_erf,
                                               ActivationKind::silu, ActivationKind::relu};

}  // namespace

TEST_CASE("norms of whole rows") {
  // On a GPU these widths need part of a warp, one warp, several warps, a whole block, and more
  // than a block's registers hold.
  for_each_layout({{1, 1}, {19, 37}, {67, 48}, {35, 768}, {18, 2576}, {9, 8192}, {2, 16400}},
                  [](DType dtype, Spacing spacing, Shape shape) {
                    const bool extras = spacing == Spacing::strided;
                    check_norm(NormKind::layer, !extras, dtype, spacing, shape, shape.cols);
                    check_norm(NormKind::rms, extras, dtype, spacing, shape, shape.cols);
                  });
}

TEST_CASE("norms of heads") {
  for_each_layout({{23, 3 * 4}, {45, 3 * 64}, {201, 3 * 128}},
                  [](DType dtype, Spacing spacing, Shape shape) {
                    check_norm(NormKind::rms, false, dtype, spacing, shape, shape.cols / 3);
                    check_norm(NormKind::layer, true, dtype, spacing, shape, shape.cols / 3);
                  });
}

TEST_CASE("norms of more rows than a GPU takes at once") {
  check_norm(NormKind::layer, true, DType::bf16, Spacing::dense, {9001, 272}, 272);
}

TEST_CASE("a layer norm does not lose a small variance beside a large mean") {
  const HostMatrix x =
      matrix_of(1, 512, [](int64_t, int64_t c) { return c % 2 == 0 ? 4095 : 4097; });
  const DeviceMatrix weight(DType::fp32, HostMatrix(1, 512, 1));
  const DeviceMatrix out(DType::fp32, 1, 512);
  kernels::norm_forward(stream(), {NormKind::layer, 0, weight}, DeviceMatrix(DType::fp32, x), out,
                        DeviceMatrix(DType::fp32, 1, 2));
  CHECK(worst_error(out.download(), x + HostMatrix(1, 512, -4096)) < 1e-6);
}

TEST_CASE("activations") {
  for_each_layout({{1, 2}, {13, 70}, {70, 160}}, [](DType dtype, Spacing spacing, Shape shape) {
    const HostMatrix x = random_matrix(dtype, shape.rows, shape.cols, 1, 6);
    for (const ActivationKind kind : activation_kinds) {
      for (const bool gated : {false, true}) check_activation({kind, gated}, dtype, spacing, x);
    }
  });
  check_activation({ActivationKind::gelu_tanh}, DType::bf16, Spacing::dense,
                   random_matrix(DType::bf16, 403, 3072, 1, 6));
}

TEST_CASE("activations stay finite far from 0, and pass a NaN on") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (const ActivationKind kind : activation_kinds) {
      check_activation({kind}, dtype, Spacing::dense, random_matrix(dtype, 8, 64, 1, 300));
      const DeviceMatrix unwritten(dtype, 1, 32);
      const DeviceMatrix out(dtype, HostMatrix(1, 32));
      kernels::activation_forward(stream(), {kind}, unwritten, out);
      CHECK(worst_error(out.download(), HostMatrix(1, 32, NAN)) == 0);
    }
  }
}

TEST_CASE("a norm takes an fp32 residual stream and gives the working precision") {
  for_each_layout({{5, 37}, {70, 768}, {9, 4096}, {3, 8208}}, check_norm_of_fp32);
}

TEST_CASE("rotate") {
  for_each_layout({{5, 3 * 2}, {29, 3 * 20}, {29, 3 * 64}, {300, 3 * 128}}, [](DType dtype,
                                                                               Spacing spacing,
                                                                               Shape shape) {
    const int64_t size = shape.cols / 3;
    const int64_t half = size / 2;
    const DeviceTokenRows rows({.first_position = 5, .sample_rows = 11, .first_row = 3},
                               shape.rows);
    const HostMatrix table = random_matrix(DType::fp32, 16, size, 1);
    const HostMatrix x = random_matrix(dtype, shape.rows, shape.cols, 2);
    for (const double sign : {1, -1}) {
      const DeviceMatrix heads(dtype, x, spacing);
      kernels::rotate(stream(), sign > 0 ? kernels::Rotation::forward : kernels::Rotation::backward,
                      DeviceMatrix(DType::fp32, table), rows.positions, heads);
      const HostMatrix expected = matrix_of(x.rows, x.cols, [&](int64_t r, int64_t c) {
        const int64_t position = 5 + (3 + r) % 11;
        const double partner = c % size < half ? -x(r, c + half) : x(r, c - half);
        return x(r, c) * table(position, c % half) +
               sign * partner * table(position, half + c % half);
      });
      CHECK(worst_error(heads.download(), expected) <= tolerance(dtype));
    }
  });
}
