#include "kernels/grouped_gemm.h"

#include "kernels/cuda/grouped/problem.h"
#include "kernels/portable/routing_shapes.h"
#include "kernels/runtime/state.h"

namespace weft::kernels {
namespace {

using grouped::Product;

/// The matrices of a layer's forward pass, or the gradients that stand in their places.
struct Layer {
  Tensor offsets;
  Tensor x;
  Tensor weights;
  Tensor out;
};

Gemm product_of(Product product, const Tensor& x, const Tensor& weights, const Tensor& out) {
  if (product == Product::forward) return {.a = x, .b = weights, .transpose_b = true, .out = out};
  if (product == Product::input_gradient) return {.a = out, .b = weights, .out = x};
  return {.a = out, .transpose_a = true, .b = x, .addend = weights, .out = weights};
}

void loop_over_experts(Stream& stream, Product product, const Layer& layer) {
  const auto& [device_offsets, x, weights, out] = layer;
  std::vector<int32_t> offsets(device_offsets.size());
  stream.transfer(device_offsets.flat(),
                  Tensor::over(offsets.data(), DType::i32, 1, device_offsets.size()));
  stream.synchronize();
  for (int64_t expert = 0; expert + 1 < device_offsets.size(); ++expert) {
    const int64_t first = offsets[expert];
    const int64_t rows = offsets[expert + 1] - first;
    if (rows == 0) continue;
    gemm(stream,
         product_of(product, x.row_range(first, rows),
                    weights.row_range(expert * out.cols, out.cols), out.row_range(first, rows)));
  }
}

bool suits_grouped_kernel(const Layer& layer) {
  const auto suits = [](const Tensor& matrix) {
    return matrix.cols > 0 && matrix.cols % 8 == 0 && on_16_bytes(matrix);
  };
  return layer.x.dtype != DType::fp32 && suits(layer.x) && suits(layer.weights) && suits(layer.out);
}

/// Returns whether this build and this GPU have the kernel.
template <Product product>
bool launch_grouped_kernel([[maybe_unused]] Stream& stream, [[maybe_unused]] const Layer& layer,
                           [[maybe_unused]] const Tensor& scratch) {
  if constexpr (WEFT_GROUPED_GEMM) {
    const int gpu = stream.device().state().backend->gpu_number();
    if (!grouped::runs_on(gpu)) return false;
    const Gemm all = product_of(product, layer.x, layer.weights, layer.out);
    const grouped::Problem problem{.offsets = layer.offsets.as<int32_t>(),
                                   .experts = narrow(layer.offsets.size() - 1),
                                   .out = narrow(layer.out.cols),
                                   .in = narrow(layer.x.cols),
                                   .a = {all.a.data, all.a.stride},
                                   .b = {all.b.data, all.b.stride},
                                   .d = {all.out.data, all.out.stride},
                                   .scratch = scratch.data,
                                   .gpu = gpu,
                                   .stream = stream.native()};
    const char* fault = layer.x.dtype == DType::bf16
                            ? grouped::launch<product, grouped::Format::bf16>(problem)
                            : grouped::launch<product, grouped::Format::fp16>(problem);
    if (fault != nullptr) fail("CUTLASS could not multiply the experts' rows: {}", fault);
  }
  return WEFT_GROUPED_GEMM;
}

template <Product product>
void multiply(Stream& stream, const char* label, const Layer& layer) {
  const auto& [offsets, x, weights, out] = layer;
  const int64_t experts = portable::experts_of(offsets);
  constexpr bool accumulates = product == Product::weight_gradient;
  expect(x.rows == out.rows && weights.rows == experts * out.cols && weights.cols == x.cols,
         "stacked matrices whose shapes multiply");
  expect(x.dtype == out.dtype && weights.dtype == (accumulates ? DType::fp32 : x.dtype),
         "rows and weights of one type, and fp32 weight gradients");
  expect(stream.role() == Stream::Role::compute, "kernels on the compute stream");
  if (x.rows == 0) return;
  // Taken whether or not the kernel runs, so that any build's dry run plans for it.
  const bool gpu = stream.device().options().gpu;
  const Buffer scratch =
      gpu ? stream.allocate(DType::u8, 1, grouped::scratch_bytes(experts)) : Buffer{};
  const Launch launch(stream, label,
                      {.bytes = x.bytes() + weights.bytes() * (accumulates ? 2 : 1) + out.bytes(),
                       .flops = 2 * out.size() * x.cols});
  if (launch.dry()) return;
  if (suits_grouped_kernel(layer) && launch_grouped_kernel<product>(stream, layer, scratch)) return;
  loop_over_experts(stream, product, layer);
}

}  // namespace

void grouped_forward(Stream& stream, const Tensor& offsets, const Tensor& x, const Tensor& weights,
                     const Tensor& out) {
  multiply<Product::forward>(stream, "grouped_forward", {offsets, x, weights, out});
}

void grouped_input_gradient(Stream& stream, const Tensor& offsets, const Tensor& d_out,
                            const Tensor& weights, const Tensor& d_x) {
  multiply<Product::input_gradient>(stream, "grouped_input_gradient",
                                    {offsets, d_x, weights, d_out});
}

void add_grouped_weight_gradient(Stream& stream, const Tensor& offsets, const Tensor& x,
                                 const Tensor& d_out, const Tensor& d_weights) {
  multiply<Product::weight_gradient>(stream, "grouped_weight_gradient",
                                     {offsets, x, d_weights, d_out});
}

}  // namespace weft::kernels
