#include "model/moe/mixture_of_experts.h"

#include "kernels/elementwise.h"

namespace weft {
namespace {

struct Activations final : FeedForward::Saved {
  Activations(const ModelContext& context, Router::Saved chosen)
      : routing(std::move(chosen)), dispatch(context, routing.choices) {}
  Activations(Router::Saved chosen, Dispatch plan)
      : routing(std::move(chosen)), dispatch(std::move(plan)) {}

  /// A replay that routed again could flip a near tie.
  std::unique_ptr<Saved> take_for_replay() override {
    routing.logits = {};
    return std::make_unique<Activations>(std::move(routing), std::move(dispatch));
  }

  Router::Saved routing;
  Dispatch dispatch;
  Experts::Saved experts;
  DispatchBuffer results;
  std::unique_ptr<Saved> shared;
};

}  // namespace

MixtureOfExperts::MixtureOfExperts(const ModelContext& context, ParameterTable& table,
                                   int64_t layer)
    : context_(context),
      router_(context, table, layer),
      experts_(context, table, layer),
      dropout_(context.config.residual_dropout, layer, DropoutSite::Place::mlp_out) {
  const ModelConfig& config = context.config;
  if (config.moe.shared_width == 0) return;
  shared_.emplace(
      context, table, layer,
      Mlp::Shape{config.names.shared_in, config.names.shared_out, config.moe.shared_width});
}

std::unique_ptr<FeedForward::Saved> MixtureOfExperts::forward(
    const MicroBatch& batch, const kernels::Values& values, std::unique_ptr<Saved> replayed) const {
  const auto& input = std::get<Tensor>(values);
  std::unique_ptr<Saved> saved = std::move(replayed);
  if (!saved) saved = std::make_unique<Activations>(context_, router_.forward(batch, input));
  auto& kept = static_cast<Activations&>(*saved);
  DispatchBuffer arriving = kept.dispatch.send_rows(input);
  if (shared_) kept.shared = shared_->forward(batch, input, nullptr);
  kept.results = experts_.forward(batch, kept.dispatch, arriving.take(), kept.experts);
  return saved;
}

Buffer MixtureOfExperts::add_to(const MicroBatch& batch, Saved& saved,
                                const Tensor& residual) const {
  auto& kept = static_cast<Activations&>(saved);
  const Dropout mask = dropout_.mask(context_, batch);
  // Without dropout, the residual joins the first term of the sum and costs no pass of its own.
  const Tensor early = mask.rate == 0 ? residual : Tensor{};
  Buffer out = shared_ ? shared_->add_to(batch, *kept.shared, early)
                       : context_.allocate(residual.rows, residual.cols);
  kernels::combine(context_.compute, kept.dispatch.results(kept.results.rows(), kept.routing.gates),
                   shared_ ? out : early, out);
  if (early) return out;
  kernels::add_branch(context_.compute, {.branch = out,
                                         .residual = residual,
                                         .dropout = mask,
                                         .rows = own_token_rows(context_, batch),
                                         .out = out});
  return out;
}

Buffer MixtureOfExperts::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                                  const kernels::Values& values, const Tensor& d_sum) const {
  const auto& input = std::get<Tensor>(values);
  Stream& compute = context_.compute;
  auto& kept = static_cast<Activations&>(*saved);
  const Dispatch& dispatch = kept.dispatch;
  const Tensor& gates = kept.routing.gates;
  const Buffer masked = dropout_backward(context_, batch, dropout_, d_sum);
  const Tensor& d_branch = masked ? masked : d_sum;

  const Buffer d_gates = compute.allocate(DType::fp32, gates.rows, gates.cols);
  Buffer results = kept.results.take();
  kernels::combine_backward(compute, dispatch.results(results, gates), d_branch,
                            results.row_range(0, gates.size()), d_gates);
  DispatchBuffer d_results = dispatch.send(std::move(results));

  Buffer d_input;
  if (shared_) d_input = shared_->backward(batch, std::move(kept.shared), input, d_branch);
  if (shared_ && masked) kernels::add_column_sums(compute, masked, shared_->unsummed_bias());
  d_input = router_.backward(batch, kept.routing, input, d_gates, std::move(d_input));

  auto& [sorted, expanded] = kept.experts;
  Operand d_expanded =
      experts_.backward_to_expanded(dispatch, std::move(expanded), d_results.take());
  if (!sorted) sorted = {dispatch.send_rows(input).take(), dispatch.expert_rows()};
  DispatchBuffer d_slots =
      experts_.backward_to_input(dispatch, std::move(sorted), std::move(d_expanded));
  kernels::combine(compute, dispatch.results(d_slots.rows()), d_input, d_input);
  return d_input;
}

Tensor MixtureOfExperts::unsummed_bias() const {
  return shared_ && !dropout_.drops() ? shared_->unsummed_bias() : Tensor{};
}

}  // namespace weft
