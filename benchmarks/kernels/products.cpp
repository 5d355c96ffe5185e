// Prints the time and the TFLOP/s of an MLP's GEMMs in bf16 on a GPU, with the activation function
// inside them and after them, and those of the experts' other GEMMs.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "benchmarks/kernels/timing.h"
#include "kernels/gemm.h"
#include "kernels/grouped_gemm.h"

namespace {

using namespace weft;
using kernels::ActivationPass;

struct Mlp {
  const char* name;
  int64_t rows;
  int64_t hidden;
  int64_t width;
  int64_t experts = 1;
  Activation activation{ActivationKind::silu, true};
};

Buffer random_offsets(Stream& stream, const Mlp& mlp) {
  std::mt19937 bits(1);
  std::vector<int32_t> offsets(mlp.experts + 1);
  for (int64_t row = 0; row < mlp.rows; ++row) ++offsets[1 + bits() % mlp.experts];
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  Buffer on_device = stream.allocate(DType::i32, 1, mlp.experts + 1);
  stream.transfer(Tensor::over(offsets.data(), DType::i32, 1, on_device.cols), on_device);
  stream.synchronize();
  return on_device;
}

void report(Stream& stream, const Mlp& mlp) {
  const int64_t parts = mlp.activation.gated ? 2 : 1;
  const Buffer offsets = random_offsets(stream, mlp);
  const Buffer x = random_rows(stream, mlp.rows, mlp.hidden);
  const Buffer first = random_rows(stream, mlp.experts * parts * mlp.width, mlp.hidden, 0.02F);
  const Buffer last = random_rows(stream, mlp.experts * mlp.hidden, mlp.width, 0.02F);
  const Buffer expanded = random_rows(stream, mlp.rows, parts * mlp.width);
  const Buffer activated = random_rows(stream, mlp.rows, mlp.width);
  const Buffer out = random_rows(stream, mlp.rows, mlp.hidden);

  const auto print = [&](std::string_view what, int64_t products, const auto& work) {
    const double seconds = seconds_of(stream, work);
    const auto flops = static_cast<double>(2 * products * mlp.rows * mlp.hidden * mlp.width);
    fmt::print("  {} {:.0f} us {:.0f}", what, 1e6 * seconds, 1e-12 * flops / seconds);
  };
  const auto multiply = [&](const Tensor& a, const Tensor& b, bool transpose, const Tensor& to,
                            const ActivationPass& pass = {}) {
    if (mlp.experts == 1)
      return kernels::gemm(stream, {.a = a, .b = b, .transpose_b = transpose, .out = to}, pass);
    (transpose ? kernels::grouped_forward : kernels::grouped_input_gradient)(stream, offsets, a, b,
                                                                             to, pass);
  };
  fmt::print("{:<14}", mlp.name);
  const ActivationPass forward{.activation = mlp.activation, .activated = activated};
  print("forward", parts, [&] { multiply(x, first, true, expanded, forward); });
  const ActivationPass backward{.activation = mlp.activation, .input = expanded};
  print("backward", 1, [&] { multiply(x, last, false, activated, backward); });
  if (mlp.experts > 1) {
    kernels::copy(stream, random_rows(stream, expanded.rows, expanded.cols), expanded);
    kernels::copy(stream, random_rows(stream, activated.rows, activated.cols), activated);
    print("output", 1, [&] { multiply(activated, last, true, out); });
    print("input", parts, [&] { multiply(expanded, first, false, out); });
    const Buffer sums = stream.allocate(DType::fp32, first.rows, first.cols);
    const kernels::GradientTerm term{offsets, x, expanded};
    print("set", parts, [&] { kernels::add_grouped_weight_gradients(stream, {term}, sums, true); });
    print("add", parts, [&] { kernels::add_grouped_weight_gradients(stream, {term}, sums); });
    print("add two", 2 * parts, [&] {
      kernels::add_grouped_weight_gradients(stream, {term, term}, sums);
    });
  }
  fmt::print("\n");
}

}  // namespace

int main() {
  try {
    if (!built_for_gpu()) refuse("product_speed needs a CUDA build");
    Device device;
    device.arena(Space::device).reserve(int64_t{16} << 30);
    for (const Mlp& mlp :
         {Mlp{"Llama 3 8B", 4096, 4096, 14336}, Mlp{"Llama 3.2 1B", 16384, 2048, 8192},
          Mlp{"GPT-2 124M", 65536, 768, 3072, 1, {ActivationKind::gelu_tanh}},
          Mlp{"128 experts", 65536, 2048, 768, 128}, Mlp{"16 experts", 32768, 7168, 2048, 16}}) {
      report(device.compute(), mlp);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
