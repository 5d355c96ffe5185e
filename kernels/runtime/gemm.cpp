#include "kernels/gemm.h"

#include <algorithm>
#include <utility>

#include "kernels/dry_listener.h"
#include "kernels/elementwise.h"
#include "kernels/runtime/own_gemm.h"
#include "kernels/runtime/state.h"
#include "kernels/scaled_gemm.h"

namespace weft::kernels {
namespace {

void check_shapes(const Gemm& product) {
  const auto& [a, transpose_a, b, transpose_b, bias, addend, out] = product;
  expect((transpose_a ? a.cols : a.rows) == out.rows &&
             (transpose_b ? b.rows : b.cols) == out.cols &&
             (transpose_b ? b.cols : b.rows) == depth_of(product),
         "matrices whose shapes multiply");
  expect(!bias || (bias.dtype == out.dtype && bias.rows == 1 && bias.cols == out.cols),
         "a bias like a row of the product");
  expect(
      !addend || (addend.dtype == out.dtype && addend.rows == out.rows && addend.cols == out.cols),
      "an addend like the product");
}

void check_types(const Gemm& product) {
  const DType type = product.a.dtype;
  expect(type == DType::fp32 || type == DType::bf16 || type == DType::fp16, "matrices of floats");
  expect(product.b.dtype == type && (product.out.dtype == type || product.out.dtype == DType::fp32),
         "factors of one type, and a product of that type or fp32");
}

void check_types(const Fp8Gemm& product) {
  const auto [narrower, wider] = std::minmax(product.a.dtype, product.b.dtype);
  expect(narrower == DType::fp8 && (wider == DType::fp8 || wider == DType::fp8_wide) &&
             product.a_scale && product.b_scale,
         "scaled fp8 factors, of which at most one is wide");
  expect(product.out.dtype == DType::bf16 || (product.out.dtype == DType::fp32 && !product.bias),
         "an fp8 product in bf16, or in fp32 without a bias");
}

/// Handles a GEMM with K = 0, as for an expert without tokens: the result is just bias + addend.
void write_empty_product(Stream& stream, const Gemm& product) {
  if (!product.addend) fill(stream, 0, product.out);
  if (product.bias || (product.addend && product.addend.data != product.out.data)) {
    add_branch(stream, {.branch = product.addend ? product.addend : product.out,
                        .bias = product.bias,
                        .out = product.out});
  }
}

Cost cost_of(const Gemm& product) {
  return {
      .bytes = product.a.bytes() + product.b.bytes() + product.addend.bytes() + product.out.bytes(),
      .flops = 2 * product.out.size() * depth_of(product)};
}

void report_shape(Stream& stream, const Gemm& product) {
  if (DryListener* listener = listener_of(stream.device())) {
    listener->expect_shape(GemmShape{product.out.rows, product.out.cols, depth_of(product)});
  }
}

/// Whether cuBLASLt's GELU epilogue applies. Tanh GELU is the only activation that cuBLASLt can
/// fuse while also keeping the pre-activation.
bool suits_gelu_epilogue(const Gemm& product, const ActivationPass& pass) {
  const Tensor& out = product.out;
  const Tensor& activated = pass.activated;
  const Activation activation = pass.activation;
  return activated && activation.kind == ActivationKind::gelu_tanh && !activation.gated &&
         product.bias && !product.addend && cost_of(product).flops > 0 &&
         out.dtype != DType::fp32 && activated.dtype == out.dtype && activated.rows == out.rows &&
         activated.cols == out.cols && out.cols % 8 == 0 && on_16_bytes(out) &&
         on_16_bytes(activated) && on_16_bytes(product.bias);
}

Gemm rows_of(Gemm product, int64_t first, int64_t count) {
  product.a =
      product.transpose_a ? product.a.col_range(first, count) : product.a.row_range(first, count);
  if (product.addend) product.addend = product.addend.row_range(first, count);
  product.out = product.out.row_range(first, count);
  return product;
}

hopper::RowProduct row_product(const Gemm& product, const ActivationPass& pass) {
  return {product.a, product.b, product.transpose_b, {}, product.bias, product.out, pass};
}

/// A range of a GEMM's rows, and the SMs that it may take, where 0 means all.
struct GemmPiece {
  Gemm product;
  ActivationPass pass;
  int64_t first_row;
  int multiprocessors;
};

/// Calls `multiply(multiplier, piece)` for each piece that kernels/sharing.h cuts the GEMM into.
template <class Multiply>
void launch_in_pieces(Stream& stream, std::string_view kernel, const Gemm& product,
                      const ActivationPass& pass, const Multiply& multiply) {
  Device::State& state = stream.device().state();
  // On a GPU, the number of SMs can change the order of a sum.
  const bool may_share = !(state.options.gpu && state.options.deterministic);
  for (int64_t first = 0; first < product.out.rows;) {
    const GemmShape rest{product.out.rows - first, product.out.cols, depth_of(product)};
    const Sharing::Piece next =
        may_share ? state.sharing.next_piece(kernel, rest) : Sharing::Piece{rest.rows};
    const GemmPiece piece{rows_of(product, first, next.rows), pass.row_range(first, next.rows),
                          first, next.multiprocessors};
    Cost cost = cost_of(piece.product);
    cost.bytes += piece.pass.fused_bytes();
    report_shape(stream, piece.product);
    if (const Launch launch(stream, kernel, cost); !launch.dry()) {
      state.multiplier->limit_to(next.multiprocessors);
      multiply(*state.multiplier, piece);
      state.multiplier->limit_to(0);
    }
    first += next.rows;
  }
}

/// Runs the GEMM and its pass as one kernel, or else does nothing and returns false.
bool fuse(Stream& stream, const Gemm& product, const ActivationPass& pass) {
  Device& device = stream.device();
  if (!product.transpose_a && !product.addend &&
      suits_own_gemm(device, row_product(product, pass))) {
    launch_in_pieces(
        stream, "gemm_activation", product, pass, [&](Multiplier&, const GemmPiece& piece) {
          run_own_gemm(stream, row_product(piece.product, piece.pass), piece.multiprocessors);
        });
    return true;
  }
  if (!device.options().gpu || !suits_gelu_epilogue(product, pass)) return false;
  launch_in_pieces(stream, "gemm_activation", product, pass,
                   [&](Multiplier& multiplier, const GemmPiece& piece) {
                     if (multiplier.multiply_with_gelu(piece.product, piece.pass.activated)) return;
                     multiplier.multiply(piece.product, {});
                     run_pass(stream, piece.pass, piece.product.out);
                   });
  return true;
}

}  // namespace

void gemm(Stream& stream, const Gemm& product, const ActivationPass& pass) {
  check_shapes(product);
  check_types(product);
  expect(stream.role() == Stream::Role::compute, "kernels on the compute stream");
  if (product.out.size() == 0) return;
  expect(!pass || (pass.rows() == product.out.rows && pass.fits(product.out)),
         "an activation of the product's shape");
  if (pass && fuse(stream, product, pass)) return;
  if (depth_of(product) == 0) {
    write_empty_product(stream, product);
  } else {
    launch_in_pieces(stream, "gemm", product, {},
                     [](Multiplier& multiplier, const GemmPiece& piece) {
                       multiplier.multiply(piece.product, {});
                     });
  }
  run_pass(stream, pass, product.out);
}

void multiply_to_exponentials(Stream& stream, const Tensor& x, const Tensor& weights,
                              const Tensor& out, const Exponentials& exponentials) {
  const Gemm product{.a = x, .b = weights, .transpose_b = true, .out = out};
  check_shapes(product);
  int blocks = 0;
  launch_in_pieces(stream, "gemm_exponentials", product, {},
                   [&](Multiplier&, const GemmPiece& piece) {
                     hopper::RowProduct first = row_product(piece.product, {});
                     first.exponentials = exponentials.row_range(piece.first_row, first.out.rows);
                     blocks = piece.multiprocessors;
                     run_own_gemm(stream, first, blocks);
                   });
  // This run almost never has a row to multiply.
  const Launch launch(stream, "redo_exponentials", {});
  if (launch.dry()) return;
  hopper::RowProduct second = row_product(product, {});
  second.exponentials = exponentials;
  second.offsets = std::exchange(second.exponentials.redone, {});
  run_own_gemm(stream, second, blocks);
}

void scaled_gemm(Stream& stream, const Gemm& product, float scale) {
  check_shapes(product);
  check_types(product);
  expect(!product.bias && !product.addend, "a scaled product with nothing to add");
  if (product.out.size() == 0 || depth_of(product) == 0) return gemm(stream, product);
  launch_in_pieces(stream, "gemm", product, {},
                   [&](Multiplier& multiplier, const GemmPiece& piece) {
                     multiplier.multiply(piece.product, {.product_scale = scale});
                   });
}

bool can_multiply_fp8(Device& device) {
  return device.dry() || device.state().multiplier->takes_fp8();
}

void gemm_fp8(Stream& stream, const Fp8Gemm& product) {
  check_shapes(without_scales(product));
  check_types(product);
  launch_in_pieces(stream, "gemm_fp8", without_scales(product), {},
                   [&](Multiplier& multiplier, const GemmPiece& piece) {
                     const Gemm& rows = piece.product;
                     multiplier.multiply_fp8({rows.a, product.a_scale, rows.b, product.b_scale,
                                              rows.bias, rows.addend, rows.out});
                   });
}

}  // namespace weft::kernels
