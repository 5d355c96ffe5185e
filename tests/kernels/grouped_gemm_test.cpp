#include "kernels/grouped_gemm.h"

#include <cmath>

#include "kernels/elementwise.h"
#include "kernels/sharing.h"
#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;

namespace {

/// The inputs of one layer of experts. Three unused rows of NaN follow the experts' rows, to catch
/// reads past the last offset.
struct Layer {
  Layer(DType dtype, const std::vector<int64_t>& counts, int64_t out, int64_t in, int parts = 32)
      : dtype(dtype), experts(std::ssize(counts)), offsets(1, experts + 1) {
    for (int64_t expert = 0; expert < experts; ++expert) {
      owners.insert(owners.end(), counts[expert], expert);
      offsets(0, expert + 1) = static_cast<double>(owners.size());
    }
    const int64_t used = std::ssize(owners);
    x = coarse(used + 3, in, 1, parts);
    d_out = coarse(used + 3, out, 2, parts);
    weights = coarse(experts * out, in, 3, parts);
    std::fill_n(&x(used, 0), 3 * in, NAN);
    std::fill_n(&d_out(used, 0), 3 * out, NAN);
  }

  /// Returns multiples of 1 / `parts`, whose products sum exactly in fp32 in any order, so that
  /// results can be compared for equality.
  static HostMatrix coarse(int64_t rows, int64_t cols, uint64_t seed, int parts) {
    HostMatrix matrix = random_matrix(DType::fp32, rows, cols, seed, parts);
    for (double& value : matrix.values) value = std::round(value) / parts;
    return matrix;
  }

  DType dtype;
  int64_t experts;
  HostMatrix offsets;
  std::vector<int64_t> owners;
  HostMatrix x{0, 0};
  HostMatrix d_out{0, 0};
  HostMatrix weights{0, 0};
};

struct Products {
  HostMatrix out;
  HostMatrix d_x;
  HostMatrix d_weights;  ///< The gradient, accumulated onto a copy of the weights.
};

Products by_definition(const Layer& layer) {
  const int64_t width = layer.d_out.cols;
  const auto zeros = [](const HostMatrix& like) {
    return matrix_of(like.rows, like.cols, [&](int64_t r, int64_t c) { return like(r, c) * 0; });
  };
  Products sums{zeros(layer.d_out), zeros(layer.x), layer.weights};
  for (int64_t row = 0; row < std::ssize(layer.owners); ++row) {
    for (int64_t o = 0; o < width; ++o) {
      const int64_t stacked = layer.owners[row] * width + o;
      for (int64_t i = 0; i < layer.x.cols; ++i) {
        sums.out(row, o) += layer.x(row, i) * layer.weights(stacked, i);
        sums.d_x(row, i) += layer.d_out(row, o) * layer.weights(stacked, i);
        sums.d_weights(stacked, i) += layer.d_out(row, o) * layer.x(row, i);
      }
    }
  }
  for (double& value : sums.out.values) value = rounded(layer.dtype, value);
  for (double& value : sums.d_x.values) value = rounded(layer.dtype, value);
  return sums;
}

Products on_device(const Layer& layer, Spacing spacing) {
  const DeviceMatrix offsets(DType::i32, layer.offsets);
  const DeviceMatrix x(layer.dtype, layer.x, spacing);
  const DeviceMatrix d_out(layer.dtype, layer.d_out, spacing);
  const DeviceMatrix weights(layer.dtype, layer.weights, spacing);
  const DeviceMatrix out(layer.dtype, d_out.rows, d_out.cols, spacing);
  const DeviceMatrix d_x(layer.dtype, x.rows, x.cols, spacing);
  const DeviceMatrix d_weights(DType::fp32, layer.weights, spacing);
  kernels::grouped_forward(stream(), offsets, x, weights, out);
  kernels::grouped_input_gradient(stream(), offsets, d_out, weights, d_x);
  kernels::add_grouped_weight_gradients(stream(), {{offsets, x, d_out}}, d_weights);
  return {out.download(), d_x.download(), d_weights.download()};
}

/// A row-major and a transposed fp8 cast, whose outputs are initialised with NaN.
struct Fp8Factor : kernels::Factor {
  Fp8Factor(DType format, const HostMatrix& values, const Tensor& offsets = {})
      : row_bytes(DType::u8, HostMatrix(values.rows, values.cols, 0x7f)),
        column_bytes(DType::u8,
                     HostMatrix(values.cols,
                                offsets ? kernels::transposed_start(offsets.size() - 1, values.rows)
                                        : values.rows,
                                0x7f)),
        scale_value(DType::fp32, 1, 1) {
    rows = row_bytes;
    columns = column_bytes;
    rows.dtype = columns.dtype = format;
    scale = scale_value;
    kernels::ScaleGuess guess(stream());
    kernels::cast_to_fp8(stream(), DeviceMatrix(DType::bf16, values), guess, *this, offsets);
    // Downloading checks that the cast wrote nothing outside its outputs.
    row_bytes.download();
    column_bytes.download();
  }

  DeviceMatrix row_bytes;
  DeviceMatrix column_bytes;
  DeviceMatrix scale_value;
};

Products in_fp8(Layer layer) {
  // An infinity in an unused row makes the scale NaN if the cast wrongly includes that row.
  layer.x.values.back() = layer.d_out.values.back() = HUGE_VAL;
  const DeviceMatrix offsets(DType::i32, layer.offsets);
  const Fp8Factor x(DType::fp8, layer.x, offsets);
  const Fp8Factor d_out(DType::fp8_wide, layer.d_out, offsets);
  const Fp8Factor weights(DType::fp8, layer.weights);
  const DeviceMatrix out(DType::bf16, layer.d_out.rows, layer.d_out.cols);
  const DeviceMatrix d_x(DType::bf16, layer.x.rows, layer.x.cols);
  const DeviceMatrix d_weights(DType::fp32, layer.weights);
  kernels::grouped_forward(stream(), offsets, x, weights, out);
  kernels::grouped_input_gradient(stream(), offsets, d_out, weights, d_x);
  kernels::add_grouped_weight_gradients(stream(), {{offsets, x, d_out}}, d_weights);
  return {out.download(), d_x.download(), d_weights.download()};
}

/// Runs `check` with each of a GPU's kernels preferred in turn. A CPU has only the loop.
void with_each_kernel(const std::function<void()>& check) {
  using enum kernels::GroupedKernel;
  for (const kernels::GroupedKernel kernel : {cutlass, wgmma, mma}) {
    if (kernel != cutlass && !built_for_gpu()) continue;
    CAPTURE(static_cast<int>(kernel));
    kernels::prefer_grouped_kernel(device(), kernel);
    check();
  }
  kernels::prefer_grouped_kernel(device(), fastest);
}

void check_equal(const Products& actual, const Products& expected) {
  CHECK(worst_error(actual.out, expected.out) == 0);
  CHECK(worst_error(actual.d_x, expected.d_x) == 0);
  CHECK(worst_error(actual.d_weights, expected.d_weights) == 0);
}

}  // namespace

TEST_CASE("Each expert multiplies its own rows, be they none or all", "[experts]") {
  const std::vector<std::vector<int64_t>> routings{
      {5}, {0, 0}, {0, 1, 0, 70, 9, 0}, {0, 0, 131, 0}};
  for_each_layout({{1, 1}, {7, 13}, {8, 8}, {40, 72}},
                  [&](DType dtype, Spacing spacing, Shape shape) {
                    for (const std::vector<int64_t>& counts : routings) {
                      CAPTURE(counts);
                      const Layer layer(dtype, counts, shape.rows, shape.cols);
                      const Products expected = by_definition(layer);
                      with_each_kernel([&] { check_equal(on_device(layer, spacing), expected); });
                    }
                  });
}

TEST_CASE("The grouped kernel and the loop agree over many tiles and experts", "[experts]") {
  std::vector<int64_t> counts(70);
  for (int64_t expert = 2; expert < 69; ++expert) counts[expert] = expert % 4 * (expert % 13);
  counts[33] = 601;
  const Layer layer(DType::bf16, counts, 264, 280);
  const Products looped = on_device(layer, Spacing::misaligned);
  with_each_kernel([&] { check_equal(on_device(layer, Spacing::dense), looped); });
  check_equal(looped, by_definition(layer));
}

TEST_CASE("Each expert multiplies its own rows in fp8", "[experts]") {
  if (!kernels::can_multiply_fp8(device())) {
    WARN("skipped: this GPU has no fp8");
    return;
  }
  const std::vector<int64_t> counts = GENERATE(values<std::vector<int64_t>>(
      {{5}, {0, 0}, {0, 1, 0, 70, 9, 0}, {127, 1, 128, 0, 129, 16, 401, 15}}));
  const auto [out, in] = GENERATE(table<int64_t, int64_t>({{16, 16}, {272, 144}}));
  CAPTURE(counts, out, in);
  // Multiples of 1/4 are exact in both formats, and the sums of their products fit the tensor
  // cores' reduced-precision accumulators.
  const Layer layer(DType::bf16, counts, out, in, 4);
  const Products expected = by_definition(layer);
  with_each_kernel([&] { check_equal(in_fp8(layer), expected); });
}

TEST_CASE("Experts beyond a thread block's count find their rows", "[experts]") {
  std::vector<int64_t> counts(300);
  for (int64_t expert = 0; expert < 299; ++expert) counts[expert] = expert % 7 * (expert % 3);
  const Layer layer(DType::fp16, counts, 8, 16);
  const Products expected = by_definition(layer);
  with_each_kernel([&] { check_equal(on_device(layer, Spacing::strided), expected); });
}

TEST_CASE("Two micro-batches add or store their weight gradients in one call", "[experts]") {
  const DType dtype = GENERATE(DType::bf16, DType::fp16, DType::fp8);
  if (dtype == DType::fp8 && !kernels::can_multiply_fp8(device())) return;
  // An expert has rows in both, in either or in neither. The second's values are larger, so that in
  // fp8 the two have different scales.
  const DType wide = dtype == DType::fp8 ? DType::bf16 : dtype;
  const Layer first(wide, {130, 0, 64, 0, 7}, 144, 48, 4);
  Layer second(wide, {3, 200, 0, 0, 129}, 144, 48, 4);
  for (double& value : second.x.values) value *= 16;
  const HostMatrix earlier = first.weights + second.weights;
  const HostMatrix added = by_definition(first).d_weights + by_definition(second).d_weights;
  const bool overwrites = GENERATE(false, true);
  const HostMatrix expected = matrix_of(added.rows, added.cols, [&](int64_t row, int64_t col) {
    return added(row, col) - (overwrites ? earlier(row, col) : 0);
  });

  with_each_kernel([&] {
    const DeviceMatrix sums(DType::fp32,
                            overwrites ? HostMatrix(added.rows, added.cols, NAN) : earlier);
    const DeviceMatrix one(DType::i32, first.offsets);
    const DeviceMatrix other(DType::i32, second.offsets);
    if (dtype == DType::fp8) {
      kernels::add_grouped_weight_gradients(
          stream(),
          {{one, Fp8Factor(DType::fp8, first.x, one), Fp8Factor(DType::fp8_wide, first.d_out, one)},
           {other, Fp8Factor(DType::fp8, second.x, other),
            Fp8Factor(DType::fp8_wide, second.d_out, other)}},
          sums, overwrites);
    } else {
      kernels::add_grouped_weight_gradients(
          stream(),
          {{one, DeviceMatrix(dtype, first.x), DeviceMatrix(dtype, first.d_out)},
           {other, DeviceMatrix(dtype, second.x), DeviceMatrix(dtype, second.d_out)}},
          sums, overwrites);
    }
    CHECK(worst_error(sums.download(), expected) == 0);
  });
}

TEST_CASE("A grouped product leaves SMs to a collective, and is the same", "[experts]") {
  kernels::Sharing sharing;
  constexpr int64_t tera = 1'000'000'000'000;
  CHECK(sharing.blocks_for(tera, 132) == 132);
  sharing.expect_collectives(true);
  CHECK(sharing.blocks_for(tera, 132) == 4 * 132);
  const kernels::Sharing::Gpu h100{132, 730e12, 2.8e12};
  sharing.describe(h100);
  sharing.leave_room(32, 40'000'000);
  for (const int blocks : {100, 132}) {
    sharing.note_kernel("grouped_forward", {.flops = tera / 10});
    CHECK(sharing.blocks_for(tera / 10, 132) == blocks);
  }

  // Only a GPU multiplies enough here to launch several waves of blocks.
  const int64_t rows = built_for_gpu() ? 16384 : 16;
  const int64_t width = built_for_gpu() ? 4096 : 16;
  const HostMatrix starts = matrix_of(1, 3, [&](int64_t, int64_t e) { return e * e * rows / 4; });
  const DeviceMatrix offsets(DType::i32, starts);
  const Buffer x = stream().allocate(DType::bf16, rows, width);
  const Buffer weights = stream().allocate(DType::bf16, 2 * width, width);
  const Buffer out = stream().allocate(DType::bf16, rows, width);
  kernels::fill(stream(), 1, x);
  kernels::fill(stream(), 1, weights);
  for (const bool leaves_room : {false, true}) {
    kernels::fill(stream(), 0, out);
    kernels::sharing_of(device()).expect_collectives(true);
    if (built_for_gpu()) kernels::start_sharing(device(), h100);
    kernels::sharing_of(device()).leave_room(32, leaves_room ? tera / 1000 : 0);
    kernels::grouped_forward(stream(), offsets, x, weights, out);
    kernels::sharing_of(device()) = {};
    const DeviceMatrix sums(DType::fp32, HostMatrix(1, width));
    kernels::add_column_sums(stream(), out, sums);
    CHECK(sums.download() == HostMatrix(1, width, static_cast<double>(rows * width)));
  }
}

TEST_CASE("A dry device counts a grouped product without reading its offsets", "[experts]") {
  Device dry({.dry = true, .gpu = true});
  Stream& compute = dry.compute();
  const Buffer offsets = compute.allocate(DType::i32, 1, 5);
  const Buffer x = compute.allocate(DType::bf16, 100, 16);
  const Buffer weights = compute.allocate(DType::bf16, 96, 16);
  kernels::grouped_forward(compute, offsets, x, weights, compute.allocate(DType::bf16, 100, 24));
  const std::vector<ProfileEntry> entries = dry.profile().take();
  REQUIRE(entries.size() == 1);
  CHECK(entries[0].cost.flops == int64_t{2} * 100 * 24 * 16);
}
