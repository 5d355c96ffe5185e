#include "model/layers/weight_gradients.h"

#include <utility>

#include "kernels/gemm.h"
#include "kernels/grouped_gemm.h"

namespace weft {
namespace {

int64_t operand_bytes(const WeightGradients::Products& products) {
  int64_t bytes = 0;
  for (const auto& [weight, x, d_out, offsets] : products) {
    bytes += x.rows.bytes() + x.columns.bytes() + d_out.rows.bytes() + d_out.columns.bytes();
  }
  return bytes;
}

}  // namespace

void WeightGradients::add(const Parameter& weight, Operand x, Operand d_out) {
  if (!weight.spec.trains()) return;
  const ExpertRows sorted = x.sorted;
  Product product{&weight, std::move(x), std::move(d_out), sorted.offsets};
  if (collected_ == nullptr) return run(product);
  own(product.x, sorted);
  own(product.d_out, sorted);
  collected_->push_back(std::move(product));
}

void WeightGradients::own(Operand& operand, const ExpertRows& sorted) const {
  const Tensor borrowed = operand.rows;
  if (!borrowed || operand.row_storage) return;
  Arena& arena = sorted.offsets ? *sorted.arena : compute_.device().arena(Space::device);
  operand = {arena.allocate(borrowed.dtype, borrowed.rows, borrowed.cols), sorted};
  compute_.transfer(borrowed, operand.rows);
}

void WeightGradients::pack(Product& product) const {
  own(product.offsets, product.x.sorted);
  product.x.keep_if(true);
  product.d_out.keep_if(true);
}

void WeightGradients::collect(Products& products, const std::function<void()>& work) {
  collected_ = &products;
  try {
    work();
  } catch (...) {
    collected_ = nullptr;
    throw;
  }
  collected_ = nullptr;
}

void WeightGradients::run(const Products& products) const {
  for (const Product& product : products) run(product);
}

void WeightGradients::run_in_pairs(Products products, bool may_wait) {
  const auto term = [](const Product& product) {
    return kernels::GradientTerm{product.offsets.rows, product.x, product.d_out};
  };
  for (Product& product : products) {
    const Parameter* weight = product.weight;
    if (const auto earlier = unpaired_.extract(weight)) {
      kernels::add_grouped_weight_gradients(compute_, {term(earlier.mapped()), term(product)},
                                            weight->gradient,
                                            std::exchange(weight->gradient_is_unset, false));
    } else if (may_wait && product.offsets) {
      pack(product);
      unpaired_.emplace(weight, std::move(product));
    } else {
      run(product);
    }
  }
}

void WeightGradients::postpone(Products products) {
  if (products.empty()) return;
  for (Product& product : products) pack(product);
  postponed_bytes_ += operand_bytes(products);
  postponed_.push_back(std::move(products));
}

WeightGradients::Products WeightGradients::run_oldest() {
  if (postponed_.empty()) return {};
  Products products = std::move(postponed_.front());
  postponed_.pop_front();
  postponed_bytes_ -= operand_bytes(products);
  run(products);
  return products;
}

void WeightGradients::run_postponed() {
  while (has_postponed()) run_oldest();
}

void WeightGradients::run(const Product& product) const {
  const auto& [weight, x, d_out, offsets] = product;
  const Tensor& sums = weight->gradient;
  expect(static_cast<bool>(sums), "a weight's gradient to be complete before it is reduced");
  const Tensor earlier = std::exchange(weight->gradient_is_unset, false) ? Tensor{} : sums;
  if (offsets) {
    kernels::add_grouped_weight_gradients(compute_, {kernels::GradientTerm{offsets.rows, x, d_out}},
                                          sums, /*overwrites=*/!earlier);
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
