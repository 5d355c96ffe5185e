#include "model/moe/router.h"

#include <utility>

#include "kernels/elementwise.h"
#include "kernels/routing.h"
#include "model/layers/sequence_parallel.h"
#include "model/layers/shards.h"

namespace weft {

Router::Router(const ModelContext& context, ParameterTable& table, int64_t layer,
               const FeedForwardModules& modules)
    : context_(context), layer_(layer), scorer_(context, table, modules.router) {
  if (!modules.balancing_bias) return;
  balancing_bias_ = &table.declare(replicated(modules.balancing_bias.weight, context.mesh));
}

Buffer Router::logits(const Tensor& input) const {
  Buffer out = scorer_.forward(input);
  if (const Tensor& forced = context_.router_logits) {
    kernels::copy(context_.compute, forced.row_range(0, out.rows), out);
  }
  return out;
}

kernels::SigmoidRouter Router::by_sigmoid(const Tensor& logits) const {
  const MoeConfig& moe = context_.config.moe;
  return {logits,         balancing_bias_->value, moe.groups,
          moe.top_groups, moe.renormalizes,       moe.gate_scale};
}

Router::Saved Router::forward(const MicroBatch& batch, const Tensor& input) const {
  Stream& compute = context_.compute;
  const MoeConfig& moe = context_.config.moe;
  Saved saved{.logits = logits(input),
              .choices = compute.allocate(DType::i32, input.rows, moe.top_k),
              .gates = compute.allocate(DType::fp32, input.rows, moe.top_k)};
  const Tensor tokens = batch.tokens.col_range(context_.rows.first_own_row, input.rows);
  if (balancing_bias_ != nullptr) {
    kernels::choose_experts(compute, by_sigmoid(saved.logits), tokens, saved.choices, saved.gates);
  } else {
    kernels::choose_experts(compute, kernels::Router{saved.logits, moe.renormalizes}, tokens,
                            saved.choices, saved.gates);
  }
  if (batch.expert_loads) {
    kernels::add_choice_counts(compute, saved.choices, own_sample_rows(context_, batch),
                               batch.expert_loads.row_range(layer_, 1));
  }
  return saved;
}

Buffer Router::count_by_sample(const MicroBatch& batch, const Tensor& choices) const {
  Stream& compute = context_.compute;
  Buffer counts = compute.allocate(DType::i32, batch.places.starts.size() - 1, scorer_.outputs());
  kernels::fill(compute, 0, counts);
  kernels::add_choice_counts(compute, choices, own_sample_rows(context_, batch), counts);
  all_reduce_now(context_, context_.sample_ranks, counts);
  return counts;
}

Buffer Router::backward(const MicroBatch& batch, const Saved& saved, const Tensor& input,
                        const Tensor& d_gates, Buffer d_input) const {
  Stream& compute = context_.compute;
  const Buffer replayed = saved.logits ? Buffer() : logits(input);
  const Buffer counts =
      batch.scales.balance != 0 ? count_by_sample(batch, saved.choices) : Buffer();
  const Tensor balance_sum = batch.sum("balance_loss");
  // Only the choice of experts is sensitive to rounding, so the gradients use the working
  // precision.
  const Buffer d_logits = context_.allocate(input.rows, scorer_.outputs());
  const Tensor& scored = replayed ? replayed : saved.logits;
  const kernels::RouterLosses losses{.counts = counts,
                                     .rows = own_sample_rows(context_, batch),
                                     .balance_scale = batch.scales.balance,
                                     .z_scale = batch.scales.z,
                                     .balance_sum = counts ? balance_sum : Tensor{}};
  if (balancing_bias_ != nullptr) {
    kernels::router_backward(compute, by_sigmoid(scored), saved.choices, d_gates, losses, d_logits);
  } else {
    kernels::router_backward(compute, kernels::Router{scored, context_.config.moe.renormalizes},
                             saved.choices, d_gates, losses, d_logits);
  }
  return scorer_.backward(input, d_logits, std::move(d_input));
}

}  // namespace weft
