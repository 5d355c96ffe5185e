#include "model/layers/weight_gradients.h"

#include <utility>

#include "kernels/gemm.h"
#include "kernels/grouped_gemm.h"

namespace weft {

void WeightGradients::add(const Parameter& weight, Operand x, Operand d_out) {
  if (!weight.spec.trains()) return;
  const Tensor offsets = x.sorted.offsets;
  Product product{&weight, std::move(x), std::move(d_out), offsets};
  if (!defers_ || !defers_(weight)) return run(product);
  for (Operand* operand : {&product.x, &product.d_out, &product.offsets}) {
    const Tensor borrowed = operand->rows;
    if (!borrowed || operand->row_storage) continue;
    *operand = compute_.allocate(borrowed.dtype, borrowed.rows, borrowed.cols);
    compute_.transfer(borrowed, operand->rows);
  }
  deferred_.push_back(std::move(product));
}

void WeightGradients::run_deferred() {
  for (Product& product : deferred_) run(std::exchange(product, {}));
  deferred_.clear();
}

void WeightGradients::run(const Product& product) const {
  const auto& [weight, x, d_out, offsets] = product;
  const Tensor& sums = weight->gradient;
  expect(static_cast<bool>(sums), "a weight's gradient to be complete before it is reduced");
  const Tensor earlier = std::exchange(weight->gradient_is_unset, false) ? Tensor{} : sums;
  if (offsets) {
    kernels::add_grouped_weight_gradient(compute_, offsets.rows, x, d_out, sums);
  } else if (x.scale) {
    kernels::gemm_fp8(compute_,
                      {d_out.columns, d_out.scale, x.columns, x.scale, {}, earlier, sums});
  } else {
    kernels::gemm(
        compute_,
        {.a = d_out.rows, .transpose_a = true, .b = x.rows, .addend = earlier, .out = sums});
  }
}

}  // namespace weft
