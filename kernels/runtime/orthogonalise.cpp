#include "kernels/orthogonalise.h"

#include <algorithm>
#include <utility>

#include "kernels/elementwise.h"
#include "kernels/runtime/state.h"

namespace weft::kernels {
namespace {

// Each iteration maps a singular value s to linear * s + cubic * s^3 + quintic * s^5.
constexpr int newton_schulz_iterations = 5;
constexpr float linear_coefficient = 3.4445F;
constexpr float cubic_coefficient = -4.7750F;
constexpr float quintic_coefficient = 2.0315F;

/// Runs one GEMM for each matrix of the stacks in `product`.
void multiply_stacks(Stream& stream, Gemm product, int64_t count, float product_scale = 1,
                     float addend_scale = 1) {
  const int64_t bytes =
      product.a.bytes() + product.b.bytes() + product.addend.bytes() + product.out.bytes();
  for (Tensor* stack : {&product.a, &product.b, &product.addend, &product.out}) {
    stack->rows /= count;
  }
  const Launch launch(stream, "gemm_muon",
                      {bytes, 2 * count * product.out.size() * depth_of(product)});
  if (launch.dry()) return;
  stream.device().state().multiplier->multiply(product, {.count = count,
                                                         .a_step = product.a.size(),
                                                         .b_step = product.b.size(),
                                                         .out_step = product.out.size(),
                                                         .product_scale = product_scale,
                                                         .addend_scale = addend_scale});
}

}  // namespace

void orthogonalise(Stream& stream, const Tensor& stack, int64_t count) {
  if (stack.size() == 0) return;
  normalise_matrices(stream, stack, count);
  // The Gram matrix is taken along the shorter side. It is symmetric, so a tall matrix needs no
  // transposed copy, and is multiplied from the right instead.
  const bool is_tall = stack.rows / count > stack.cols;
  const int64_t side = std::min(stack.rows / count, stack.cols);
  const Buffer gram = stream.allocate(DType::bf16, count * side, side);
  const Buffer polynomial = stream.allocate(DType::bf16, count * side, side);
  const Buffer spare = stream.allocate(DType::bf16, stack.rows, stack.cols);
  Tensor x = stack;
  Tensor next = spare;
  for (int iteration = 0; iteration < newton_schulz_iterations; ++iteration) {
    multiply_stacks(stream,
                    {.a = x, .transpose_a = is_tall, .b = x, .transpose_b = !is_tall, .out = gram},
                    count);
    multiply_stacks(stream,
                    {.a = gram, .b = gram, .transpose_b = true, .addend = gram, .out = polynomial},
                    count, quintic_coefficient, cubic_coefficient);
    const Tensor& factor = polynomial;
    multiply_stacks(stream,
                    {.a = is_tall ? x : factor,
                     .b = is_tall ? factor : x,
                     .transpose_b = is_tall,
                     .addend = x,
                     .out = next},
                    count, 1, linear_coefficient);
    std::swap(x, next);
  }
  if (x.data != stack.data) copy(stream, x, stack);
}

}  // namespace weft::kernels
