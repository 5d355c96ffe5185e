#include "kernels/gemm.h"

#include <cmath>
#include <numbers>

#include "kernels/mixed_gemm.h"
#include "kernels/sharing.h"
#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;

namespace {

enum class Addend { none, apart, in_place };

struct Case {
  int64_t rows;
  int64_t cols;
  int64_t depth;
  DType factors;
  DType result;
  bool transpose_a = false;
  bool transpose_b = false;
  bool bias = false;
  Addend addend = Addend::none;
  Spacing spacing = Spacing::dense;
};

HostMatrix stored(const HostMatrix& matrix, bool transpose) {
  if (!transpose) return matrix;
  return matrix_of(matrix.cols, matrix.rows,
                   [&](int64_t row, int64_t col) { return matrix(col, row); });
}

void add_product(const HostMatrix& a, const HostMatrix& b, HostMatrix& sums) {
  for (int64_t row = 0; row < a.rows; ++row) {
    for (int64_t term = 0; term < a.cols; ++term) {
      for (int64_t col = 0; col < b.cols; ++col) sums(row, col) += a(row, term) * b(term, col);
    }
  }
}

/// Returns an operand scaled so that the results stay near 1 for any K. Over a long sum, fp32
/// rounding error grows by an amount that depends on the order. For a large K the operands are
/// therefore quantised, so that their sums are exact in fp32 but not in bf16.
HostMatrix random_factor(const Case& c, int64_t rows, int64_t cols, uint64_t seed) {
  const double scale = std::pow(static_cast<double>(c.depth + 1), -0.25);
  HostMatrix factor = random_matrix(c.factors, rows, cols, seed, scale);
  if (c.depth <= 1024) return factor;
  for (double& value : factor.values) value = std::round(value * 256) / 256;
  return factor;
}

void check_gemm(const Case& c, int calls = 1) {
  CAPTURE(c.rows, c.cols, c.depth, c.factors, c.result, c.transpose_a, c.transpose_b, c.bias,
          c.addend, c.spacing);
  const HostMatrix a = random_factor(c, c.rows, c.depth, 1);
  const HostMatrix b = random_factor(c, c.depth, c.cols, 2);
  const HostMatrix bias = random_matrix(c.result, 1, c.cols, 3);
  const HostMatrix addend = random_matrix(c.result, c.rows, c.cols, 4);
  HostMatrix expected = matrix_of(c.rows, c.cols, [&](int64_t row, int64_t col) {
    return (c.bias ? bias(0, col) : 0) + (c.addend != Addend::none ? addend(row, col) : 0);
  });
  add_product(a, b, expected);

  const DeviceMatrix device_a(c.factors, stored(a, c.transpose_a), c.spacing);
  const DeviceMatrix device_b(c.factors, stored(b, c.transpose_b), c.spacing);
  const DeviceMatrix device_bias(c.result, bias, c.spacing);
  const DeviceMatrix device_addend(c.result, addend);
  for (int call = 0; call < calls; ++call) {
    const DeviceMatrix out = c.addend == Addend::in_place
                                 ? DeviceMatrix(c.result, addend, c.spacing)
                                 : DeviceMatrix(c.result, c.rows, c.cols, c.spacing);
    const Tensor addends[] = {{}, device_addend, out};
    kernels::gemm(stream(), {.a = device_a,
                             .transpose_a = c.transpose_a,
                             .b = device_b,
                             .transpose_b = c.transpose_b,
                             .bias = c.bias ? Tensor(device_bias) : Tensor{},
                             .addend = addends[static_cast<int>(c.addend)],
                             .out = out});
    CHECK(worst_error(out.download(), expected) <= tolerance(c.result));
  }
}

const std::vector<std::pair<DType, DType>> type_pairs = {{DType::fp32, DType::fp32},
                                                         {DType::bf16, DType::bf16},
                                                         {DType::bf16, DType::fp32},
                                                         {DType::fp16, DType::fp16},
                                                         {DType::fp16, DType::fp32}};

}  // namespace

TEST_CASE("gemm matches double precision in every form", "[gemm]") {
  const auto [factors, result] = GENERATE(from_range(type_pairs));
  const Addend addend = GENERATE(Addend::none, Addend::apart, Addend::in_place);
  for (int form = 0; form < 8; ++form) {
    const auto check = [&, in = factors, out = result](int64_t rows, int64_t cols, int64_t depth,
                                                       Spacing spacing) {
      check_gemm({rows, cols, depth, in, out, (form & 1) != 0, (form & 2) != 0, (form & 4) != 0,
                  addend, spacing});
    };
    check(37, 19, 23, Spacing::misaligned);
    check(40, 24, 32, Spacing::strided);
    check(1, 5, 1, Spacing::dense);
    check(3, 1, 7, Spacing::dense);
    check(4, 3, 0, Spacing::strided);
  }
}

TEST_CASE("gemm shares large products among tiles and threads", "[gemm]") {
  const auto [factors, result] = GENERATE(from_range(type_pairs));
  check_gemm({1100, 24, 520, factors, result, false, true, true, Addend::apart});
  check_gemm({17, 1101, 515, factors, result, true, false, true, Addend::in_place});
}

TEST_CASE("gemm sums a long, narrow weight gradient in fp32", "[gemm]") {
  const DType result = GENERATE(DType::fp32, DType::bf16);
  check_gemm({32, 48, 16384, DType::bf16, result, true, false, false, Addend::in_place});
}

// On a GPU in non-deterministic mode, these repeated calls try every candidate of the autotuner.
TEST_CASE("every kernel that tuning tries gives the product", "[gemm][.tuning]") {
  check_gemm({256, 264, 16384, DType::bf16, DType::fp32, true, false, false, Addend::in_place}, 10);
  check_gemm({2048, 768, 768, DType::bf16, DType::bf16, false, true, true, Addend::apart}, 10);
}

TEST_CASE("A GEMM with a pass writes the product and its GELU", "[gemm]") {
  const DType dtype = GENERATE(DType::fp32, DType::bf16, DType::fp16);
  const int64_t cols = GENERATE(136, 19);
  const bool transpose_b = GENERATE(false, true);
  CAPTURE(dtype, cols, transpose_b);
  const HostMatrix a = random_matrix(dtype, 75, 32, 1);
  const HostMatrix b = random_matrix(dtype, 32, cols, 2, 0.5);
  const HostMatrix bias = random_matrix(dtype, 1, cols, 3);
  HostMatrix sums = matrix_of(a.rows, cols, [&](int64_t, int64_t col) { return bias(0, col); });
  add_product(a, b, sums);
  const HostMatrix gelu = matrix_of(a.rows, cols, [&](int64_t row, int64_t col) {
    const double x = sums(row, col);
    return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  });

  const DeviceMatrix device_a(dtype, a);
  const DeviceMatrix device_b(dtype, stored(b, transpose_b));
  const DeviceMatrix device_bias(dtype, bias);
  const DeviceMatrix out(dtype, a.rows, cols, Spacing::strided);
  const DeviceMatrix activated(dtype, a.rows, cols);
  kernels::gemm(
      stream(),
      {.a = device_a, .b = device_b, .transpose_b = transpose_b, .bias = device_bias, .out = out},
      {.activation = {ActivationKind::gelu_tanh}, .activated = activated});
  CHECK(worst_error(out.download(), sums) <= tolerance(dtype));
  // The tolerance is doubled because values are rounded both before and after the GELU.
  CHECK(worst_error(activated.download(), gelu) <= 2 * tolerance(dtype));
}

TEST_CASE("mixed_gemm keeps every bit of its fp32 weights", "[gemm]") {
  const DType dtype = GENERATE(DType::fp32, DType::bf16, DType::fp16);
  const int64_t cols = GENERATE(1, 7, 64);
  const int64_t depth = GENERATE(13, 128);
  CAPTURE(dtype, cols, depth);
  const HostMatrix x = random_matrix(dtype, 33, depth, 1);
  const HostMatrix weights = random_matrix(DType::fp32, depth, cols, 2, 0.25);
  const HostMatrix bias = random_matrix(DType::fp32, 1, cols, 3);
  HostMatrix sums = matrix_of(x.rows, cols, [&](int64_t, int64_t col) { return bias(0, col); });
  add_product(x, weights, sums);
  const DeviceMatrix out(DType::fp32, x.rows, cols);
  kernels::mixed_gemm(stream(), DeviceMatrix(dtype, x),
                      DeviceMatrix(DType::fp32, stored(weights, true)),
                      DeviceMatrix(DType::fp32, bias), out);
  CHECK(worst_error(out.download(), sums) <= tolerance(DType::fp32));
}

TEST_CASE("gemm refuses shapes that do not multiply", "[gemm]") {
  const DeviceMatrix wide(DType::fp32, 2, 3);
  const DeviceMatrix square(DType::fp32, 2, 2);
  CHECK_THROWS_AS(kernels::gemm(stream(), {.a = wide, .b = wide, .out = square}), Error);
}

TEST_CASE("A GEMM leaves SMs to a collective for as long as that runs", "[gemm]") {
  kernels::Sharing& sharing = kernels::sharing_of(device());
  Stream& link = device().stream(Stream::Role::activations);
  const auto next = [&](const GemmShape& shape) {
    const auto [rows, multiprocessors] = sharing.next_piece("gemm", shape);
    sharing.note_kernel("gemm", {.flops = 2 * rows * shape.cols * shape.depth});
    return std::pair(rows, multiprocessors);
  };
  using Piece = std::pair<int64_t, int>;
  const GemmShape longer{8192, 8192, 7168};   // 1.3 ms
  const GemmShape shorter{8192, 8192, 1024};  // 0.2 ms
  sharing.describe({132, 730e12, 2.8e12, true});
  CHECK(next(longer) == Piece(8192, 0));

  sharing.expect_call(link, 24, 340e-6);
  CHECK(next(shorter) == Piece(8192, 108));
  CHECK(next(longer) == Piece(768, 108));  // This is two waves of 108 tiles.
  CHECK(next(longer) == Piece(8192, 0));

  sharing.expect_call(link, 24, 340e-6);
  stream().wait(link);
  CHECK(next(shorter) == Piece(8192, 0));

  // Once the short call has ended, the long one still needs room.
  sharing.expect_call(link, 24, 340e-6);
  sharing.expect_call(device().stream(Stream::Role::state), 4, 1);
  CHECK(next(longer) == Piece(2048, 104));
  CHECK(next(longer) == Piece(8192, 128));
  sharing = {};
}

TEST_CASE("A GEMM that is cut beside a collective is the same", "[gemm]") {
  kernels::Sharing& sharing = kernels::sharing_of(device());
  for (const bool transpose_a : {false, true}) {
    // On so slow and small a GPU, even this GEMM outlasts the call.
    sharing.describe({32, 1e9, 1e12, true});
    sharing.expect_call(device().stream(Stream::Role::state), 8, 12e-3);
    CHECK(sharing.next_piece("gemm", {24'576, 64, 8}).rows == 3072);
    // These are the forms of a weight gradient and of a layer's output.
    transpose_a
        ? check_gemm(
              {24'576, 64, 8, DType::bf16, DType::fp32, true, false, false, Addend::in_place})
        : check_gemm({24'576, 64, 8, DType::bf16, DType::bf16, false, false, true, Addend::apart});
    sharing = {};
  }
}
