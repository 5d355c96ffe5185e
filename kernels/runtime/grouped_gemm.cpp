#include "kernels/grouped_gemm.h"

#include <string>
#include <vector>

#include "kernels/elementwise.h"
#include "kernels/runtime/grouped_kernels.h"
#include "kernels/runtime/state.h"

namespace weft::kernels {
namespace {

using grouped::Product;

void check_grouped_shapes(const GroupedCall& call) {
  const auto is = [&](const Tensor& matrix, int64_t rows, int64_t cols, bool transposed) {
    return transposed ? matrix.rows == cols && matrix.cols == rows
                      : matrix.rows == rows && matrix.cols == cols;
  };
  const int64_t stacked = call.experts() * call.out();
  if (call.accumulates()) {
    const int64_t terms = call.fp8() ? call.a.cols : call.a.rows;
    expect(is(call.a, terms, call.out(), call.fp8()) && is(call.b, terms, call.in(), call.fp8()) &&
               call.d.rows == stacked && call.d.dtype == DType::fp32,
           "rows that multiply to stacked fp32 weight gradients");
  } else {
    expect(is(call.b, stacked, call.in(), call.fp8() && call.product == Product::input_gradient) &&
               call.d.rows == call.a.rows &&
               call.d.dtype == (call.fp8() ? DType::bf16 : call.a.dtype),
           "stacked matrices whose shapes multiply");
  }
  const DType a_format = call.product == Product::forward ? DType::fp8 : DType::fp8_wide;
  expect(call.fp8() ? call.a.dtype == a_format && call.b.dtype == DType::fp8 && call.b_scale
                    : call.a.dtype == call.b.dtype,
         "factors of one type, but for gradients in the wide fp8");
}

void multiply_one_expert(Stream& stream, const GroupedCall& call, int64_t expert, int64_t first,
                         int64_t rows) {
  const int64_t stacked = expert * call.out();
  Gemm part;
  if (call.accumulates()) {
    const auto terms = [&](const Tensor& all) {
      return call.fp8() ? all.col_range(transposed_start(expert, first), round_up(rows, fp8_unit))
                        : all.row_range(first, rows);
    };
    const Tensor sums = call.d.row_range(stacked, call.out());
    part = {
        .a = terms(call.a), .transpose_a = true, .b = terms(call.b), .addend = sums, .out = sums};
  } else {
    const bool forward = call.product == Product::forward;
    part = {.a = call.a.row_range(first, rows),
            .b = call.fp8() && !forward ? call.b.col_range(stacked, call.out())
                                        : call.b.row_range(stacked, call.out()),
            .transpose_b = forward,
            .out = call.d.row_range(first, rows)};
  }
  if (!call.fp8()) return gemm(stream, part);
  gemm_fp8(stream, {part.a, call.a_scale, part.b, call.b_scale, {}, part.addend, part.out});
}

void loop_over_experts(Stream& stream, const GroupedCall& call) {
  std::vector<int32_t> offsets(call.offsets.size());
  stream.transfer(call.offsets.flat(),
                  Tensor::over(offsets.data(), DType::i32, 1, call.offsets.size()));
  stream.synchronize();
  bool& is_looping = stream.device().state().grouped.is_looping;
  is_looping = true;
  for (int64_t expert = 0; expert < call.experts(); ++expert) {
    const int64_t rows = offsets[expert + 1] - offsets[expert];
    if (rows > 0) multiply_one_expert(stream, call, expert, offsets[expert], rows);
  }
  is_looping = false;
}

GroupedCall checked_call(Product product, const Tensor& offsets, const Factor& a, const Factor& b,
                         const Tensor& d) {
  const bool fp8 = static_cast<bool>(a.scale);
  const GroupedCall call{product,
                         offsets,
                         fp8 && product == Product::weight_gradient ? a.columns : a.rows,
                         a.scale,
                         fp8 && product != Product::forward ? b.columns : b.rows,
                         b.scale,
                         d};
  check_grouped_shapes(call);
  return call;
}

void multiply_grouped(Stream& stream, std::string label, std::vector<GroupedCall> calls,
                      bool overwrites = false) {
  expect(stream.role() == Stream::Role::compute, "kernels on the compute stream");
  const Tensor out = calls.front().d;
  std::erase_if(calls, [](const GroupedCall& call) { return call.rows() == 0; });
  if (calls.empty()) return fill(stream, 0, overwrites ? out : Tensor{});
  const GroupedCall& first = calls.front();
  // Taken whether or not the kernel runs, so that any build's dry run plans for it.
  const bool gpu = stream.device().options().gpu;
  const Buffer scratch =
      gpu ? stream.allocate(DType::u8, 1, grouped::scratch_bytes(first.experts())) : Buffer{};
  if (first.fp8()) label += "_fp8";
  if (first.pass) label += "_activation";
  Cost cost{.bytes = out.bytes() * (first.accumulates() && !overwrites ? 2 : 1) +
                     first.pass.fused_bytes()};
  for (const GroupedCall& call : calls) {
    cost.bytes += call.a.bytes() + call.b.bytes();
    cost.flops += call.flops();
  }
  const Launch launch(stream, label, cost);
  if (launch.dry() || (gpu && launch_grouped(stream, calls, scratch, overwrites))) return;
  if (overwrites) fill(stream, 0, out);
  for (const GroupedCall& call : calls) loop_over_experts(stream, call);
}

void multiply_rows(Stream& stream, std::string label, GroupedCall call,
                   const ActivationPass& pass) {
  expect(!pass || pass.fits(call.d), "an activation of the product's shape");
  call.pass = pass;
  if (pass && !fuses_pass(stream.device(), call)) call.pass = {};
  multiply_grouped(stream, std::move(label), {call});
  if (!call.pass) run_pass(stream, pass, call.d);
}

}  // namespace

void grouped_forward(Stream& stream, const Tensor& offsets, const Factor& x, const Factor& weights,
                     const Tensor& out, const ActivationPass& pass) {
  multiply_rows(stream, "grouped_forward", checked_call(Product::forward, offsets, x, weights, out),
                pass);
}

void grouped_input_gradient(Stream& stream, const Tensor& offsets, const Factor& d_out,
                            const Factor& weights, const Tensor& d_x, const ActivationPass& pass) {
  multiply_rows(stream, "grouped_input_gradient",
                checked_call(Product::input_gradient, offsets, d_out, weights, d_x), pass);
}

void add_grouped_weight_gradients(Stream& stream, std::initializer_list<GradientTerm> terms,
                                  const Tensor& d_weights, bool overwrites) {
  std::vector<GroupedCall> calls;
  calls.reserve(terms.size());
  for (const auto& [offsets, x, d_out] : terms) {
    calls.push_back(checked_call(Product::weight_gradient, offsets, d_out, x, d_weights));
  }
  expect((calls.size() == 1 || calls.size() == 2) &&
             calls.front().experts() == calls.back().experts() &&
             calls.front().a.dtype == calls.back().a.dtype,
         "one or two weight gradients of one type, for the same experts");
  multiply_grouped(stream, "grouped_weight_gradient", std::move(calls), overwrites);
}

}  // namespace weft::kernels
