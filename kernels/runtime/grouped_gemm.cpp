#include "kernels/grouped_gemm.h"

#include "kernels/cuda/grouped/problem.h"
#include "kernels/gpu_sheets.h"
#include "kernels/portable/routing_shapes.h"
#include "kernels/runtime/state.h"
#include "kernels/warnings.h"

namespace weft::kernels {
namespace {

using grouped::Product;

/// One of problem.h's products, with each factor in the orientation that it takes.
struct Call {
  Product product;
  Tensor offsets;
  Tensor a;
  Tensor a_scale;
  Tensor b;
  Tensor b_scale;
  Tensor d;

  int64_t experts() const { return portable::experts_of(offsets); }
  bool fp8() const { return static_cast<bool>(a_scale); }
  bool accumulates() const { return product == Product::weight_gradient; }
  /// The sides of one expert's weights.
  int64_t out() const {
    return accumulates() ? d.rows / experts() : product == Product::forward ? d.cols : a.cols;
  }
  int64_t in() const { return product == Product::forward ? a.cols : d.cols; }
  int64_t flops() const { return 2 * rows() * out() * in(); }
  /// In a transpose, this leaves out most of the room between experts.
  int64_t rows() const {
    return accumulates() && fp8() ? a.cols - (experts() - 1) * expert_spacing : a.rows;
  }
};

void check_shapes(const Call& call) {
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

void multiply_one_expert(Stream& stream, const Call& call, int64_t expert, int64_t first,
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

void loop_over_experts(Stream& stream, const Call& call) {
  std::vector<int32_t> offsets(call.offsets.size());
  stream.transfer(call.offsets.flat(),
                  Tensor::over(offsets.data(), DType::i32, 1, call.offsets.size()));
  stream.synchronize();
  for (int64_t expert = 0; expert < call.experts(); ++expert) {
    const int64_t rows = offsets[expert + 1] - offsets[expert];
    if (rows > 0) multiply_one_expert(stream, call, expert, offsets[expert], rows);
  }
}

bool suits_grouped_kernel(const Call& call) {
  const auto suits = [](const Tensor& matrix) {
    return matrix.cols > 0 && matrix.cols % 8 == 0 && on_16_bytes(matrix);
  };
  return call.a.dtype != DType::fp32 && suits(call.a) && suits(call.b) && suits(call.d);
}

const char* why_no_grouped_kernel(Device& device) {
  if (!is_hopper(device.state().backend->capability())) return "a GPU of compute capability 9";
  if (!WEFT_GROUPED_GEMM) return "a build with CUTLASS";
  return "a precision of at most 16 bits, and widths that are multiples of 8";
}

/// Returns whether this build and this GPU have the kernel.
template <Product product>
bool launch_grouped_kernel([[maybe_unused]] Stream& stream, [[maybe_unused]] const Call& call,
                           [[maybe_unused]] const Tensor& scratch) {
  if constexpr (WEFT_GROUPED_GEMM) {
    using grouped::Format;
    Device::State& state = stream.device().state();
    const Backend& backend = *state.backend;
    if (!is_hopper(backend.capability())) return false;
    const int blocks =
        state.sharing.blocks_for(call.flops() / (call.fp8() ? 2 : 1), backend.multiprocessors());
    const grouped::Problem problem{.offsets = call.offsets.as<int32_t>(),
                                   .experts = narrow(call.experts()),
                                   .out = narrow(call.out()),
                                   .in = narrow(call.in()),
                                   .a = {call.a.data, call.a.stride, call.a_scale.as<float>()},
                                   .b = {call.b.data, call.b.stride, call.b_scale.as<float>()},
                                   .d = {call.d.data, call.d.stride},
                                   .spacing = expert_spacing,
                                   .scratch = scratch.data,
                                   .blocks = std::min(blocks, grouped::most_blocks) / 2 * 2,
                                   .gpu = backend.gpu_number(),
                                   .stream = stream.native()};
    const auto launch = call.fp8()                    ? grouped::launch<product, Format::fp8>
                        : call.a.dtype == DType::bf16 ? grouped::launch<product, Format::bf16>
                                                      : grouped::launch<product, Format::fp16>;
    if (const char* fault = launch(problem)) {
      fail("CUTLASS could not multiply the experts' rows: {}", fault);
    }
  }
  return WEFT_GROUPED_GEMM;
}

template <Product product>
void multiply(Stream& stream, std::string label, const Tensor& offsets, const Factor& a,
              const Factor& b, const Tensor& d) {
  const bool fp8 = static_cast<bool>(a.scale);
  const Call call{product,
                  offsets,
                  fp8 && product == Product::weight_gradient ? a.columns : a.rows,
                  a.scale,
                  fp8 && product != Product::forward ? b.columns : b.rows,
                  b.scale,
                  d};
  check_shapes(call);
  expect(stream.role() == Stream::Role::compute, "kernels on the compute stream");
  if (call.rows() == 0) return;
  // Taken whether or not the kernel runs, so that any build's dry run plans for it.
  const bool gpu = stream.device().options().gpu;
  const Buffer scratch =
      gpu ? stream.allocate(DType::u8, 1, grouped::scratch_bytes(call.experts())) : Buffer{};
  if (fp8) label += "_fp8";
  const Launch launch(
      stream, label,
      {.bytes = call.a.bytes() + call.b.bytes() + d.bytes() * (call.accumulates() ? 2 : 1),
       .flops = call.flops()});
  if (launch.dry()) return;
  if (suits_grouped_kernel(call) && launch_grouped_kernel<product>(stream, call, scratch)) return;
  if (gpu) {
    warn_once(
        stream.device(),
        fmt::format(
            "the experts are multiplied one by one, which is slow. The grouped GEMM needs {}.",
            why_no_grouped_kernel(stream.device())));
  }
  loop_over_experts(stream, call);
}

}  // namespace

void grouped_forward(Stream& stream, const Tensor& offsets, const Factor& x, const Factor& weights,
                     const Tensor& out) {
  multiply<Product::forward>(stream, "grouped_forward", offsets, x, weights, out);
}

void grouped_input_gradient(Stream& stream, const Tensor& offsets, const Factor& d_out,
                            const Factor& weights, const Tensor& d_x) {
  multiply<Product::input_gradient>(stream, "grouped_input_gradient", offsets, d_out, weights, d_x);
}

void add_grouped_weight_gradient(Stream& stream, const Tensor& offsets, const Factor& x,
                                 const Factor& d_out, const Tensor& d_weights) {
  multiply<Product::weight_gradient>(stream, "grouped_weight_gradient", offsets, d_out, x,
                                     d_weights);
}

void add_grouped_weight_gradients(Stream& stream, const GradientTerm& first,
                                  const GradientTerm& second, const Tensor& d_weights) {
  for (const GradientTerm* term : {&first, &second}) {
    add_grouped_weight_gradient(stream, term->offsets, term->x, term->d_out, d_weights);
  }
}

}  // namespace weft::kernels
