// Elementwise kernels, sums and random numbers.
#include "kernels/elementwise.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;

namespace {

double total_of(const Tensor& x, bool squares, double start = 0) {
  const DeviceMatrix total(DType::fp64, HostMatrix(1, 1, start));
  (squares ? kernels::add_sum_of_squares : kernels::add_sum)(stream(), x, total);
  return total.download()(0, 0);
}

HostMatrix dropped_ones(DType dtype, int64_t rows, int64_t cols, const Dropout& dropout,
                        const EvenRows& even, Spacing spacing = Spacing::dense) {
  const DeviceMatrix x(dtype, HostMatrix(rows, cols, 1), spacing);
  const DeviceTokenRows places(even, rows);
  kernels::add_branch(stream(), {.branch = x, .dropout = dropout, .rows = places, .out = x});
  return x.download();
}

double mean_of(const HostMatrix& x, const std::function<double(size_t)>& term) {
  double sum = 0;
  for (size_t i = 0; i < x.values.size(); ++i) sum += term(i);
  return sum / static_cast<double>(x.values.size());
}

}  // namespace

TEST_CASE("fill, copy and add") {
  for_each_layout({{1, 1}, {7, 45}, {300, 272}}, [](DType dtype, Spacing spacing, Shape shape) {
    const auto [rows, cols] = shape;
    const DeviceMatrix out(dtype, rows, cols, spacing);
    kernels::fill(stream(), 0.3F, out);
    CHECK(out.download() == HostMatrix(rows, cols, rounded(dtype, 0.3F)));

    const HostMatrix a = random_matrix(DType::fp32, rows, cols, 1);
    const HostMatrix b = random_matrix(dtype, rows, cols, 2);
    const DeviceMatrix full(DType::fp32, a, spacing);
    kernels::copy(stream(), full, out);
    HostMatrix expected = a;
    for (double& value : expected.values) value = rounded(dtype, value);
    CHECK(out.download() == expected);

    const DeviceMatrix term(dtype, b);
    kernels::add(stream(), term, out);
    kernels::add(stream(), term, full);
    CHECK(worst_error(out.download(), expected + b) <= tolerance(dtype));
    CHECK(worst_error(full.download(), a + b) <= tolerance(DType::fp32));

    kernels::copy(stream(), term, out);
    kernels::copy(stream(), term, full);
    CHECK(out.download() == b);
    CHECK(full.download() == b);
  });
}

TEST_CASE("any type can be cleared, and an empty tensor is left alone") {
  for (const DType dtype : {DType::fp64, DType::i32, DType::u8}) {
    const DeviceMatrix out(dtype, 5, 37, Spacing::misaligned);
    kernels::fill(stream(), 0, out);
    kernels::fill(stream(), 1, out.row_range(2, 0));
    CHECK(out.download() == HostMatrix(5, 37));
    CHECK_THROWS_AS(kernels::fill(stream(), 1, out), Error);
  }
}

TEST_CASE("conversions round to nearest even over the whole range") {
  // Covers every bf16 bit pattern, with low bits at and next to the rounding ties of bf16 and fp16.
  const std::vector<uint32_t> low_bits{0, 0xfff, 0x1000, 0x1001, 0x3000, 0x8000, 0x8001, 0xf000};
  const HostMatrix x = matrix_of(8, 65536, [&](int64_t row, int64_t col) {
    return std::bit_cast<float>(static_cast<uint32_t>(col) << 16 | low_bits[row]);
  });
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    const DeviceMatrix full(DType::fp32, x);
    const DeviceMatrix half(dtype, x.rows, x.cols);
    kernels::copy(stream(), full, half);
    kernels::copy(stream(), half, full);
    HostMatrix expected = x;
    for (double& value : expected.values) value = rounded(dtype, value);
    CHECK(worst_error(half.download(), expected) == 0);
    CHECK(worst_error(full.download(), expected) == 0);
  }
}

TEST_CASE("add_branch adds bias, drops and adds the residual") {
  for_each_layout({{3, 5}, {37, 83}, {260, 256}}, [](DType dtype, Spacing spacing, Shape shape) {
    const auto [rows, cols] = shape;
    const HostMatrix branch = random_matrix(dtype, rows, cols, 1);
    const HostMatrix bias = random_matrix(dtype, 1, cols, 2);
    const HostMatrix residual = random_matrix(dtype, rows, cols, 3);
    for (const float rate : {0.0F, 0.25F}) {
      const Dropout dropout{.rate = rate, .seed = 7};
      const HostMatrix mask = dropped_ones(DType::fp32, rows, cols, dropout, {});
      const DeviceMatrix out(dtype, branch, spacing);
      kernels::add_branch(stream(), {.branch = out,
                                     .bias = DeviceMatrix(rate == 0 ? DType::fp32 : dtype, bias),
                                     .residual = DeviceMatrix(dtype, residual),
                                     .dropout = dropout,
                                     .out = out});
      const HostMatrix expected = matrix_of(rows, cols, [&](int64_t r, int64_t c) {
        const bool kept = rate == 0 || mask(r, c) != 0;
        return residual(r, c) + (kept ? (branch(r, c) + bias(0, c)) / (1.0 - rate) : 0);
      });
      CHECK(worst_error(out.download(), expected) <= tolerance(dtype));
    }
  });
}

TEST_CASE("add_branch adds to an fp32 residual, and rounds its gradient") {
  for_each_layout({{3, 5}, {37, 83}, {260, 256}}, [](DType dtype, Spacing spacing, Shape shape) {
    const auto [rows, cols] = shape;
    const HostMatrix branch = random_matrix(dtype, rows, cols, 1);
    const HostMatrix residual = random_matrix(DType::fp32, rows, cols, 3);
    const DeviceMatrix sum(DType::fp32, residual, spacing);
    kernels::add_branch(stream(),
                        {.branch = DeviceMatrix(dtype, branch), .residual = sum, .out = sum});
    const HostMatrix wide = sum.download();
    CHECK(worst_error(wide, branch + residual) <= tolerance(DType::fp32));

    const Dropout dropout{.rate = 0.5F, .seed = 7};
    const HostMatrix mask = dropped_ones(DType::fp32, rows, cols, dropout, {});
    const DeviceMatrix out(dtype, rows, cols, spacing);
    kernels::add_branch(stream(), {.branch = sum, .dropout = dropout, .out = out});
    CHECK(out.download() == matrix_of(rows, cols, [&](int64_t r, int64_t c) {
            return rounded(dtype, wide(r, c) * mask(r, c));
          }));
  });
}

TEST_CASE("dropout masks depend on the token and on nothing of the layout") {
  const Dropout dropout{.rate = 0.5F, .seed = 3, .step = 9, .site = 4};
  const HostMatrix whole = dropped_ones(DType::fp32, 4 * 12, 75, dropout, {.sample_rows = 12});
  // `part` covers the second halves of samples 1 to 3, starting from the fifth of those rows.
  const EvenRows part{.first_sample = 1, .first_position = 6, .sample_rows = 6, .first_row = 4};
  for_each_layout({{13, 75}}, [&](DType dtype, Spacing spacing, Shape shape) {
    CHECK(dropped_ones(dtype, shape.rows, shape.cols, dropout, part, spacing) ==
          matrix_of(shape.rows, shape.cols, [&](int64_t r, int64_t c) {
            return whole((1 + (r + 4) / 6) * 12 + 6 + (r + 4) % 6, c);
          }));
  });
}

TEST_CASE("dropout masks have their rate and are independent") {
  const Dropout base{.rate = 0.1F, .seed = 1, .step = 1, .site = 1};
  const auto mask_of = [](const Dropout& dropout, EvenRows places = {.sample_rows = 64}) {
    return dropped_ones(DType::fp32, 512, 512, dropout, places);
  };
  const HostMatrix mask = mask_of(base);
  CHECK(mean_of(mask, [&](size_t i) { return mask.values[i] == 0; }) == Approx(0.1).margin(0.003));
  const auto check_independent = [&](const HostMatrix& other, size_t shift = 0) {
    CHECK(mean_of(mask, [&](size_t i) {
            return mask.values[i] == 0 && other.values[(i + shift) % other.values.size()] == 0;
          }) == Approx(0.01).margin(0.001));
  };
  for (const size_t shift : {1, 2, 4, 8, 512, 512 * 64}) check_independent(mask, shift);
  check_independent(mask_of({0.1F, 1 + (uint64_t{1} << 32), 1, 1}));
  check_independent(mask_of({0.1F, 1, 2, 1}));
  check_independent(mask_of({0.1F, 1, 1, 2}));
}

TEST_CASE("fill_normal draws from the normal distribution") {
  const DeviceMatrix out(DType::fp32, 1000, 1000);
  kernels::fill_normal(stream(), {.seed = 5, .deviation = 2, .index_stride = 1000}, out);
  const HostMatrix x = out.download();
  for (const double z : {-3.0, -2.0, -1.0, -0.3, 0.0, 0.5, 1.5, 3.5}) {
    const double share = std::erfc(-z / std::sqrt(2.0)) / 2;
    CHECK(mean_of(x, [&](size_t i) { return x.values[i] < 2 * z; }) ==
          Approx(share).margin(4e-3 * std::sqrt(share * (1 - share))));
  }
  for (const size_t shift : {1, 2, 4, 64}) {
    const auto product = [&](size_t i) { return x.values[i] * x.values[(i + shift) % 1000000]; };
    CHECK(mean_of(x, product) == Approx(0).margin(0.016));
    CHECK(mean_of(x, [&](size_t i) { return product(i) * product(i); }) == Approx(16).margin(0.3));
  }
}

TEST_CASE("fill_normal gives a slice the whole tensor's numbers") {
  constexpr int64_t start = (int64_t{1} << 34) - 999;
  const auto draw = [](uint64_t purpose, int64_t first, int64_t rows, int64_t cols) {
    const DeviceMatrix out(DType::fp32, rows, cols,
                           cols == 203 ? Spacing::dense : Spacing::misaligned);
    kernels::fill_normal(stream(), {1, purpose, 0.02F, start + first, 203}, out);
    return out.download();
  };
  const HostMatrix whole = draw(8, 0, 40, 203);
  for (const int64_t cols : {1, 67, 190}) {
    CHECK(draw(8, 3 * 203 + 11, 30, cols) ==
          matrix_of(30, cols, [&](int64_t r, int64_t c) { return whole(r + 3, c + 11); }));
  }
  CHECK_FALSE(draw(9, 0, 40, 203) == whole);
}

TEST_CASE("add_column_sums") {
  for_each_layout(
      {{1, 3}, {131, 77}, {9001, 32}, {40, 2064}}, [](DType dtype, Spacing spacing, Shape shape) {
        const HostMatrix x = random_matrix(dtype, shape.rows, shape.cols, 1);
        const HostMatrix start = random_matrix(DType::fp32, 1, shape.cols, 2);
        const DeviceMatrix sums(DType::fp32, start);
        kernels::add_column_sums(stream(), DeviceMatrix(dtype, x, spacing), sums);
        CHECK(worst_error(sums.download(), start + column_sums(x), std::sqrt(shape.rows)) < 2e-6);
      });
}

TEST_CASE("sums and sums of squares") {
  for (const Spacing spacing : {Spacing::dense, Spacing::strided, Spacing::misaligned}) {
    for (const Shape shape : {Shape{1, 1}, Shape{5000, 7}, Shape{3, 70001}}) {
      const HostMatrix x = random_matrix(DType::fp32, shape.rows, shape.cols, 1);
      const DeviceMatrix tensor(DType::fp32, x, spacing);
      const std::vector<double>& v = x.values;
      CHECK(total_of(tensor, false, 2) ==
            Approx(std::accumulate(v.begin(), v.end(), 2.0)).epsilon(1e-10));
      CHECK(total_of(tensor, true) ==
            Approx(std::inner_product(v.begin(), v.end(), v.begin(), 0.0)).epsilon(1e-10));
    }
  }
}

TEST_CASE("a sum of squares stays accurate, never overflows and keeps inf and NaN") {
  const Buffer x = stream().allocate(DType::fp32, 1, 20'000'003);
  kernels::fill(stream(), 0.1F, x);
  CHECK(total_of(x, true) == Approx(20'000'003 * double{0.1F} * 0.1F).epsilon(1e-10));
  for (const int64_t place : {int64_t{12345}, x.cols - 1}) {
    kernels::fill(stream(), 0x1p100F, x.col_range(place, 1));
    CHECK(total_of(x, true) == Approx(0x1p200));
    kernels::fill(stream(), -HUGE_VALF, x.col_range(place, 1));
    CHECK(std::isinf(total_of(x, true)));
    kernels::fill(stream(), NAN, x.col_range(place, 1));
    CHECK(std::isnan(total_of(x, true)));
    kernels::fill(stream(), 0, x.col_range(place, 1));
  }
}
