// An fp32 number is exactly the sum of three bf16 numbers, so tensor cores can multiply a bf16
// matrix by fp32 weights. That is several times faster than a GEMM in fp32.
#include "kernels/mixed_gemm.h"

#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/portable/launch.h"

namespace weft::kernels {
namespace {

using namespace portable;

constexpr int terms = 3;

struct Split {
  Matrix<float> weights;
  Matrix<Bf16> stacked;
  int64_t rows;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    Floats<W> rest = load<W>(weights.at(row, col));
    for (int term = 0; term < terms; ++term) {
      store(stacked.at(term * rows + row, col), rest);
      each_element<W>([&](int i) { rest[i] -= to_float(to_bf16(rest[i])); });
    }
  }
};

Buffer split(Stream& stream, const Tensor& weights) {
  Buffer stacked = stream.allocate(DType::bf16, terms * weights.rows, weights.cols);
  const Launch launch(stream, "split_weights", {bytes_of({weights, stacked})});
  if (launch.dry()) return stacked;
  for_each_pack<wide<float>>(stream, "split_weights", {weights.rows, weights.cols},
                             aligned<wide<float>>({weights, stacked}),
                             Split{weights, stacked, weights.rows});
  return stacked;
}

}  // namespace

void mixed_gemm(Stream& stream, const Tensor& x, const Tensor& weights, const Tensor& bias,
                const Tensor& out) {
  expect(weights.dtype == DType::fp32 && out.dtype == DType::fp32, "weights and a result in fp32");
  if (x.dtype != DType::bf16 || !stream.device().options().gpu) {
    Buffer widened;
    if (x.dtype != DType::fp32) {
      widened = stream.allocate(DType::fp32, x.rows, x.cols);
      copy(stream, x, widened);
    }
    return gemm(stream, {.a = x.dtype == DType::fp32 ? x : Tensor(widened),
                         .b = weights,
                         .transpose_b = true,
                         .bias = bias,
                         .out = out});
  }
  const Buffer products = stream.allocate(DType::fp32, x.rows, terms * out.cols);
  gemm(stream, {.a = x, .b = split(stream, weights), .transpose_b = true, .out = products});
  const auto term = [&](int index) { return products.col_range(index * out.cols, out.cols); };
  add(stream, term(2), term(1));
  add_branch(stream, {.branch = term(1), .bias = bias, .residual = term(0), .out = out});
}

}  // namespace weft::kernels
