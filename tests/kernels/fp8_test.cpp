#include "kernels/fp8.h"

#include <algorithm>
#include <cmath>

#include "kernels/elementwise.h"
#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;

namespace {

/// A reference implementation of an fp8 format, independent of the kernels' conversions.
struct Format {
  DType dtype;
  int fraction_bits;
  int bias;
  double largest;
  double scale_step;

  double decode(int byte) const {
    const int magnitude = byte & 0x7f;
    const int field = std::max(magnitude >> fraction_bits, 1);
    const double value =
        std::ldexp(magnitude - ((field - 1) << fraction_bits), field - bias - fraction_bits);
    return value > largest ? NAN : byte > 0x7f ? -value : value;
  }

  double round(double value) const {
    const int exponent = value == 0 ? 0 : std::max(std::ilogb(value), 1 - bias);
    return std::ldexp(std::nearbyint(std::ldexp(value, fraction_bits - exponent)),
                      exponent - fraction_bits);
  }

  /// Returns the smallest power of `scale_step` that brings all of `x` into the format's range.
  double scale_for(const HostMatrix& x) const {
    double most = 0;
    for (const double value : x.values) most = std::max(most, std::abs(value));
    double scale = 0x1p-120;
    while (most / scale > largest) scale *= scale_step;
    return scale;
  }
};

constexpr Format e4m3{DType::fp8, 3, 7, 448, 4};
constexpr Format e5m2{DType::fp8_wide, 2, 15, 57344, 256};

HostMatrix transposed(const HostMatrix& x) {
  return matrix_of(x.cols, x.rows, [&](int64_t row, int64_t col) { return x(col, row); });
}

class Cast {
 public:
  Cast(const Format& format, const kernels::Values& values, double guess = 1)
      : format_(format),
        shape_(kernels::shape_of(values)),
        rows_(DType::u8, shape_.rows, shape_.cols, Spacing::strided),
        columns_(DType::u8, shape_.cols, shape_.rows),
        scale_(DType::fp32, 1, 1),
        guess_(stream(), static_cast<float>(guess)) {
    factor.rows = rows_;
    factor.columns = columns_;
    factor.rows.dtype = factor.columns.dtype = format.dtype;
    factor.scale = scale_;
    if (!std::holds_alternative<kernels::Normalized>(values)) {
      kernels::cast_to_fp8(stream(), values, guess_, factor);
      return;
    }
    for (Tensor kernels::Factor::*other : {&kernels::Factor::columns, &kernels::Factor::rows}) {
      kernels::Factor one_way = factor;
      one_way.*other = {};
      kernels::fill(stream(), 0, scale_);
      kernels::cast_to_fp8(stream(), values, guess_, one_way);
    }
  }

  double scale() const { return scale_.download()(0, 0); }
  double next_guess() const { return download(guess_.now())(0, 0); }

  /// Returns the dequantised values, and checks that the row-major and transposed outputs agree.
  HostMatrix values() const {
    HostMatrix bytes = rows_.download();
    CHECK(transposed(columns_.download()) == bytes);
    const double by = scale();
    for (double& byte : bytes.values) byte = by * format_.decode(static_cast<int>(byte));
    return bytes;
  }

  kernels::Factor factor;

 private:
  Format format_;
  Tensor shape_;
  DeviceMatrix rows_;
  DeviceMatrix columns_;
  DeviceMatrix scale_;
  kernels::ScaleGuess guess_;
};

HostMatrix cast_by_definition(const Format& format, HostMatrix x) {
  const double scale = format.scale_for(x);
  for (double& value : x.values) value = scale * format.round(value / scale);
  return x;
}

/// Checks a fused cast against `written`, the bf16 output of the corresponding unfused kernel.
void check_near(const Format& format, const kernels::Values& values, const HostMatrix& written) {
  const double scale = format.scale_for(written);
  const double half_step = std::ldexp(1, -format.fraction_bits - 1);
  const double least_normal = std::ldexp(scale, 1 - format.bias);
  const HostMatrix guessed = Cast(format, values, 1 / scale).values();
  CHECK(worst_error(guessed, written, least_normal) <= half_step + tolerance(DType::bf16));
  const Cast repaired(format, values, 0x1p-100);
  CHECK(repaired.scale() == scale);
  CHECK(repaired.values() == guessed);
}

struct Sum {
  DType dtype;
  bool has_bias;
  bool has_addend;
};

/// Returns the worst error of an fp8 GEMM. All inputs are multiples of 1 / `parts` in [-1, 1],
/// except that the two operands are scaled by powers of two that nearly cancel.
double product_error(const Format& a_format, const Format& b_format, int parts, const Sum& sum) {
  constexpr int64_t rows = 48;
  constexpr int64_t cols = 80;
  constexpr int64_t depth = 48;
  const auto draw = [&](int64_t height, int64_t width, uint64_t seed, double scale) {
    HostMatrix x = random_matrix(DType::bf16, height, width, seed, parts);
    for (double& value : x.values) value = std::round(value) / parts * scale;
    return x;
  };
  const HostMatrix a = draw(rows, depth, 1, 0x1p-12);
  const HostMatrix b = draw(cols, depth, 2, 0x1p14);
  const HostMatrix bias = draw(1, cols, 3, sum.has_bias ? 1 : 0);
  const HostMatrix addend = draw(rows, cols, 4, 1);
  const HostMatrix expected = matrix_of(rows, cols, [&](int64_t row, int64_t col) {
    double total = bias(0, col) + (sum.has_addend ? addend(row, col) : 0);
    for (int64_t term = 0; term < depth; ++term) total += a(row, term) * b(col, term);
    return total;
  });

  const Cast cast_a(a_format, DeviceMatrix(DType::bf16, a));
  const Cast cast_b(b_format, DeviceMatrix(DType::bf16, b));
  const DeviceMatrix device_bias(sum.dtype, bias);
  const DeviceMatrix out(sum.dtype, addend, Spacing::strided);
  kernels::gemm_fp8(stream(), {cast_a.factor.rows, cast_a.factor.scale, cast_b.factor.rows,
                               cast_b.factor.scale, sum.has_bias ? Tensor(device_bias) : Tensor{},
                               sum.has_addend ? Tensor(out) : Tensor{}, out});
  return worst_error(out.download(), expected);
}

}  // namespace

TEST_CASE("a cast to fp8 rounds to nearest even, whatever scale was guessed") {
  for (const Format& format : {e4m3, e5m2}) {
    for (const Shape shape : {Shape{16, 16}, Shape{144, 272}}) {
      for (const double size : {0x1p-40, 1.75, 1.76, 0x1p60}) {
        CAPTURE(format.dtype, shape.rows, shape.cols, size);
        // The values span 40 binades, so that some become subnormal or zero in both formats.
        const HostMatrix draws = random_matrix(DType::bf16, shape.rows, shape.cols, 1);
        HostMatrix x = matrix_of(shape.rows, shape.cols, [&](int64_t row, int64_t col) {
          return rounded(DType::bf16,
                         std::ldexp(size * draws(row, col), -static_cast<int>((row + col) % 40)));
        });
        x(shape.rows - 1, shape.cols - 3) = rounded(DType::bf16, -size);
        const DeviceMatrix values(DType::bf16, x, Spacing::strided);
        const double scale = format.scale_for(x);
        for (const double guess : {1 / scale, 0x1p100, 0x1p-100}) {
          const Cast cast(format, values, guess);
          CHECK(cast.scale() == scale);
          CHECK(cast.next_guess() == 1 / scale);
          CHECK(cast.values() == cast_by_definition(format, x));
        }
      }
    }
  }
}

TEST_CASE("a cast to fp8 keeps zeros, and hides no infinity or NaN") {
  for (const Format& format : {e4m3, e5m2}) {
    HostMatrix x(16, 32);
    CHECK(Cast(format, DeviceMatrix(DType::bf16, x)).values() == x);
    for (const double fault : {HUGE_VAL, -HUGE_VAL, double{NAN}}) {
      x(3, 17) = fault;
      CHECK(std::isnan(Cast(format, DeviceMatrix(DType::bf16, x)).values()(3, 17)));
    }
  }
}

TEST_CASE("one guess serves casts of any size, one after another") {
  kernels::ScaleGuess guess(stream());
  const DeviceMatrix bytes(DType::u8, 16, 16);
  const DeviceMatrix scale(DType::fp32, 1, 1);
  kernels::Factor out(Tensor::over(bytes.data, DType::fp8, 16, 16));
  out.scale = scale;
  for (const double size : {0x1p20, 0x1p20, 1.0, 0x1p-20, 0x1p-20, 0x1p30, 0.0, 1.0}) {
    const HostMatrix x(16, 16, size);
    kernels::cast_to_fp8(stream(), DeviceMatrix(DType::bf16, x), guess, out);
    CHECK(scale.download()(0, 0) == e4m3.scale_for(x));
    CHECK(e4m3.decode(static_cast<int>(bytes.download()(5, 7))) * e4m3.scale_for(x) == size);
  }
}

TEST_CASE("a norm is computed on its way to fp8") {
  // These widths make a team part of a warp, several warps, and a block whose registers cannot hold
  // the row.
  const auto [rows, cols] =
      GENERATE(table<int64_t, int64_t>({{144, 160}, {1104, 1056}, {16, 16400}}));
  const DType dtype = GENERATE(DType::bf16, DType::fp32);
  const DeviceMatrix x(dtype, random_matrix(dtype, rows, cols, 1, 3), Spacing::strided);
  const DeviceMatrix weight(DType::fp32, random_matrix(DType::fp32, 1, cols, 2));
  const DeviceMatrix bias(DType::fp32, random_matrix(DType::fp32, 1, cols, 3));
  for (const kernels::Norm& norm : {kernels::Norm{NormKind::layer, 1e-5F, weight, bias},
                                    kernels::Norm{NormKind::rms, 1e-5F, weight}}) {
    const DeviceMatrix out(DType::bf16, rows, cols);
    const DeviceMatrix expected(DType::fp32, rows, 2);
    kernels::norm_forward(stream(), norm, x, out, expected);
    const DeviceMatrix statistics(DType::fp32, rows, 2);
    const DeviceMatrix scale(DType::fp32, 1, 1);
    check_near(e4m3, kernels::Normalized{norm, x, statistics, scale}, out.download());
    CHECK(worst_error(statistics.download(), expected.download()) <= tolerance(DType::fp32));
  }
}

TEST_CASE("a gradient is rotated on its way to fp8") {
  const int64_t head_size = GENERATE(16, 80, 128);
  constexpr int64_t rows = 144;
  const DeviceTokenRows places({.sample_rows = 48}, rows);
  const DeviceMatrix table(DType::fp32, random_matrix(DType::fp32, 48, head_size, 1));
  const DeviceMatrix x(DType::bf16, random_matrix(DType::bf16, rows, 5 * head_size, 2));
  const DeviceMatrix rotated(DType::bf16, x.download());
  kernels::rotate(stream(), kernels::Rotation::backward, table, places.positions,
                  rotated.col_range(0, 4 * head_size));
  check_near(e5m2, kernels::RotaryGradient{table, places.positions, x, 4 * head_size},
             rotated.download());
}

TEST_CASE("an activation is computed on its way to fp8") {
  constexpr int64_t rows = 144;
  constexpr int64_t cols = 160;
  const DeviceMatrix x(DType::bf16, random_matrix(DType::bf16, rows, cols, 1, 3), Spacing::strided);
  for (const Activation activation :
       {Activation{ActivationKind::silu, true}, Activation{ActivationKind::gelu_tanh, false}}) {
    const int64_t width = activation.gated ? cols / 2 : cols;
    const DeviceMatrix out(DType::bf16, rows, width);
    kernels::activation_forward(stream(), activation, x, out);
    check_near(e4m3, kernels::Activated{activation, x}, out.download());

    const DeviceMatrix d_out(DType::bf16, random_matrix(DType::bf16, rows, width, 4, 0x1p-20));
    const DeviceMatrix d_x(DType::bf16, x.download());
    kernels::activation_backward(stream(), activation, d_x, d_out, {});
    check_near(e5m2, kernels::ActivationGradient{activation, x, d_out}, d_x.download());
  }
}

TEST_CASE("fp8 products") {
  if (!kernels::can_multiply_fp8(device())) {
    WARN("skipped: this GPU has no fp8");
    return;
  }
  for (const auto& [a, b] : {std::pair{e4m3, e4m3}, {e5m2, e4m3}, {e4m3, e5m2}}) {
    CAPTURE(a.dtype, b.dtype);
    // Multiples of 1/8 up to 1 are exact in both formats, and the sums of their products fit the
    // tensor cores' reduced-precision accumulators.
    CHECK(product_error(a, b, 8, {DType::bf16, true, false}) <= tolerance(DType::bf16));
    CHECK(product_error(a, b, 8, {DType::bf16, false, true}) <= tolerance(DType::bf16));
    CHECK(product_error(a, b, 8, {DType::fp32, false, true}) <= tolerance(DType::fp32));
    // cuBLASLt rounds between adding the addend and the bias, so this case uses integers, whose
    // sums are exact in bf16 in any order.
    CHECK(product_error(a, b, 1, {DType::bf16, true, true}) == 0);
  }
}
