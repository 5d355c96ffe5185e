#include "model/moe/router.h"

#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/routing.h"
#include "model/layers/shards.h"

namespace weft {

Router::Router(const ModelContext& context, ParameterTable& table, int64_t layer,
               const Module& module)
    : context_(context),
      layer_(layer),
      weight_(table.declare(replicated(module.weight, context.mesh))) {}

Buffer Router::logits(const Tensor& input) const {
  Buffer out = context_.compute.allocate(DType::fp32, input.rows, weight_.spec.rows);
  const Buffer widened = context_.copy_as(DType::fp32, input);
  kernels::gemm(
      context_.compute,
      {.a = widened ? widened : input, .b = weight_.value, .transpose_b = true, .out = out});
  if (const Tensor& forced = context_.router_logits) {
    kernels::copy(context_.compute, forced.row_range(0, out.rows), out);
  }
  return out;
}

Router::Saved Router::forward(const MicroBatch& batch, const Tensor& input) const {
  Stream& compute = context_.compute;
  const MoeConfig& moe = context_.config.moe;
  Saved saved{.logits = logits(input),
              .choices = compute.allocate(DType::i32, input.rows, moe.top_k),
              .gates = compute.allocate(DType::fp32, input.rows, moe.top_k)};
  kernels::choose_experts(compute, {saved.logits, moe.renormalizes},
                          batch.tokens.col_range(context_.rows.first_own_row, input.rows),
                          saved.choices, saved.gates);
  if (batch.expert_loads) {
    kernels::add_choice_counts(compute, saved.choices, own_sample_rows(context_, batch),
                               batch.expert_loads.row_range(layer_, 1));
  }
  return saved;
}

Buffer Router::count_by_sample(const MicroBatch& batch, const Tensor& choices) const {
  Stream& compute = context_.compute;
  Buffer counts = compute.allocate(DType::i32, batch.places.starts.size() - 1, weight_.spec.rows);
  kernels::fill(compute, 0, counts);
  kernels::add_choice_counts(compute, choices, own_sample_rows(context_, batch), counts);
  if (context_.sample_ranks.size() > 1) {
    context_.link.wait(compute);
    context_.sample_ranks.all_reduce(context_.link, counts);
    compute.wait(context_.link);
  }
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
  const Buffer d_logits = context_.allocate(input.rows, weight_.spec.rows);
  kernels::router_backward(compute,
                           {replayed ? replayed : saved.logits, context_.config.moe.renormalizes},
                           saved.choices, d_gates,
                           {.counts = counts,
                            .rows = own_sample_rows(context_, batch),
                            .balance_scale = batch.scales.balance,
                            .z_scale = batch.scales.z,
                            .balance_sum = counts ? balance_sum : Tensor{}},
                           d_logits);
  context_.weight_gradients.add(weight_, input, d_logits);

  const Buffer rounded = context_.copy_as(input.dtype, weight_.value);
  const Tensor addend = d_input;
  if (!d_input) d_input = context_.allocate(input.rows, input.cols);
  kernels::gemm(compute, {.a = d_logits,
                          .b = rounded ? Tensor(rounded) : weight_.value,
                          .addend = addend,
                          .out = d_input});
  return d_input;
}

}  // namespace weft
