#include "model/moe/mixture_of_experts.h"

#include <utility>

namespace weft {
namespace {

struct SavedMixture final : Branch::Saved {
  SavedMixture(const ModelContext& context, Router::Saved chosen)
      : routing(std::move(chosen)), dispatch(context, routing.choices) {}
  SavedMixture(Router::Saved chosen, Dispatch plan)
      : routing(std::move(chosen)), dispatch(std::move(plan)) {}

  /// A recomputation reuses the routing, because routing again could flip a near tie.
  std::unique_ptr<Saved> take_for_replay() override {
    routing.logits = {};
    return std::make_unique<SavedMixture>(std::move(routing), std::move(dispatch));
  }

  Router::Saved routing;
  Dispatch dispatch;
  Experts::Saved experts;
  PendingRows results;
  std::unique_ptr<Saved> shared;
};

}  // namespace

MixtureOfExperts::MixtureOfExperts(const ModelContext& context, ParameterTable& table,
                                   int64_t layer, const FeedForwardModules& modules)
    : context_(context),
      router_(context, table, layer, modules.router),
      experts_(context, table, modules.experts) {
  if (modules.mlp.out) shared_.emplace(context, table, modules.mlp);
}

std::unique_ptr<Branch::Saved> MixtureOfExperts::forward(const MicroBatch& batch,
                                                         const kernels::Values& values,
                                                         std::unique_ptr<Saved> replayed) const {
  const auto& input = std::get<Tensor>(values);
  std::unique_ptr<Saved> saved = std::move(replayed);
  if (!saved) saved = std::make_unique<SavedMixture>(context_, router_.forward(batch, input));
  auto& kept = static_cast<SavedMixture&>(*saved);
  PendingRows arriving = kept.dispatch.send_rows(input);
  if (shared_) kept.shared = shared_->forward(batch, input, nullptr);
  kept.results = experts_.forward(batch, kept.dispatch, arriving.take(), kept.experts);
  return saved;
}

Buffer MixtureOfExperts::finish(const MicroBatch& batch, Saved& saved,
                                const Epilogue& epilogue) const {
  auto& kept = static_cast<SavedMixture&>(saved);
  // The bias belongs to the shared experts, so it is added to their output. So is the residual,
  // unless dropout has to be applied first, or the residual is wider than the experts' results.
  const bool adds_late =
      epilogue.dropout.rate != 0 || epilogue.result_type(context_) != context_.dtype;
  const Epilogue early{.bias = epilogue.bias, .residual = adds_late ? Tensor{} : epilogue.residual};
  Buffer out = shared_ ? shared_->finish(batch, *kept.shared, early)
                       : context_.allocate(context_.rows.own_rows, context_.config.hidden);
  kernels::combine(context_.compute, kept.dispatch.results(kept.results.get(), kept.routing.gates),
                   shared_ ? out : early.residual, out);
  if (!adds_late) return out;
  const Epilogue late{
      .dropout = epilogue.dropout, .rows = epilogue.rows, .residual = epilogue.residual};
  return late.apply(context_, std::move(out));
}

Buffer MixtureOfExperts::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                                  const kernels::Values& values, Operand d_output) const {
  const auto& input = std::get<Tensor>(values);
  Stream& compute = context_.compute;
  auto& kept = static_cast<SavedMixture&>(*saved);
  const Dispatch& dispatch = kept.dispatch;
  const Tensor& gates = kept.routing.gates;

  const Buffer d_gates = compute.allocate(DType::fp32, gates.rows, gates.cols);
  Buffer results = kept.results.take();
  kernels::combine_backward(compute, dispatch.results(results, gates), d_output.rows,
                            results.row_range(0, gates.size()), d_gates);
  PendingRows d_results = dispatch.send(std::move(results));

  Buffer d_input;
  if (shared_) d_input = shared_->backward(batch, std::move(kept.shared), input, d_output);
  d_output = {};
  d_input = router_.backward(batch, kept.routing, input, d_gates, std::move(d_input));

  auto& [sorted, expanded] = kept.experts;
  Operand d_expanded =
      experts_.backward_to_expanded(dispatch, std::move(expanded), d_results.take());
  if (!sorted) sorted = {dispatch.send_rows(input).take(), dispatch.expert_rows()};
  PendingRows d_slots =
      experts_.backward_to_input(dispatch, std::move(sorted), std::move(d_expanded));
  kernels::combine(compute, dispatch.results(d_slots.get()), d_input, d_input);
  return d_input;
}

}  // namespace weft
