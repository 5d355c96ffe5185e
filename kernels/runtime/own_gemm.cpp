#include "kernels/runtime/own_gemm.h"

#include <algorithm>

#include "kernels/dry_listener.h"
#include "kernels/elementwise.h"
#include "kernels/gpu_sheets.h"
#include "kernels/runtime/state.h"

namespace weft::kernels {
namespace {

bool runs_on_hopper(Device& device) {
  if (!device.options().gpu) return false;
  if (!device.dry()) return is_hopper(device.state().backend->capability());
  const DryListener* listener = listener_of(device);
  return listener != nullptr && listener->simulates_hopper();
}

[[maybe_unused]] hopper::Grid grid_of(Stream& stream, int blocks) {
  return {blocks > 0 ? blocks : stream.device().state().backend->multiprocessors(),
          stream.native()};
}

[[maybe_unused]] void check_launch(const char* fault) {
  if (fault != nullptr) fail("CUDA could not multiply two matrices: {}", fault);
}

}  // namespace

bool suits_own_gemm(Device& device, const hopper::RowProduct& product) {
  const ActivationPass& pass = product.pass;
  const DType dtype = product.x.dtype;
  const auto suits = [&](const Tensor& matrix) {
    return !matrix || (matrix.dtype == dtype && matrix.size() > 0 && matrix.cols % 8 == 0 &&
                       on_16_bytes(matrix));
  };
  const bool sums_with_atomics = pass.dots || pass.d_bias;
  return runs_on_hopper(device) && dtype != DType::fp32 && product.x && product.out &&
         std::ranges::all_of(
             std::array{product.x, product.weights, product.out, pass.activated, pass.input},
             suits) &&
         on_16_bytes(pass.d_bias) && !(pass.d_bias && pass.activation.gated) &&
         !(sums_with_atomics && device.options().deterministic);
}

void run_own_gemm(Stream& stream, const hopper::RowProduct& product, [[maybe_unused]] int blocks) {
  fill(stream, 0, product.pass.dots);
  if constexpr (WEFT_HAS_CUDA) {
    check_launch(hopper::multiply_rows(product, grid_of(stream, blocks)));
  }
}

void run_own_gemm([[maybe_unused]] Stream& stream,
                  [[maybe_unused]] std::span<const hopper::SortedTerm> terms,
                  [[maybe_unused]] const Tensor& d_weights, [[maybe_unused]] bool overwrites,
                  [[maybe_unused]] int blocks) {
  if constexpr (WEFT_HAS_CUDA) {
    check_launch(
        hopper::add_weight_gradients(terms, d_weights, overwrites, grid_of(stream, blocks)));
  }
}

}  // namespace weft::kernels
