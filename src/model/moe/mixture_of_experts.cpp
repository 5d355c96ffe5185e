#include "model/moe/mixture_of_experts.h"

#include <utility>

#include "kernels/gate_gradients.h"
#include "kernels/routing.h"

namespace weft {
namespace {

struct SavedMixture final : Branch::Saved {
  /// A recomputation reuses the routing, because routing again could flip a near tie.
  std::unique_ptr<Saved> take_for_replay() override {
    auto replayed = std::make_unique<SavedMixture>();
    routing.logits = {};
    replayed->routing = std::move(routing);
    pass->drop_activations();
    replayed->pass = std::move(pass);
    return replayed;
  }

  Router::Saved routing;
  std::unique_ptr<ExpertPass> pass;
  std::unique_ptr<Saved> shared;
};

}  // namespace

MixtureOfExperts::MixtureOfExperts(const ModelContext& context, ParameterTable& table,
                                   int64_t layer, const FeedForwardModules& modules)
    : context_(context),
      layer_(layer),
      router_(context, table, layer, modules),
      experts_(context, table, modules.experts),
      shared_(shared_experts(context, table, modules)) {
  if (context.dispatch_ranks.size() > 1) rounds_ = prepare_rounds(context, experts_);
}

std::unique_ptr<Branch::Saved> MixtureOfExperts::forward(const MicroBatch& batch,
                                                         const kernels::Values& values,
                                                         std::unique_ptr<Saved> replayed) const {
  const auto& input = std::get<Tensor>(values);
  std::unique_ptr<Saved> saved = std::move(replayed);
  if (!saved) saved = std::make_unique<SavedMixture>();
  auto& kept = static_cast<SavedMixture&>(*saved);
  if (!kept.pass) {
    kept.routing = router_.forward(batch, input);
    const Tensor& choices = kept.routing.choices;
    kept.pass = rounds_ ? start_dispatched_pass(context_, experts_, *rounds_, choices)
                        : start_local_pass(context_, experts_, layer_, choices);
  }
  kept.pass->forward(batch, input, [&] {
    if (shared_) kept.shared = shared_->forward(batch, input, nullptr);
  });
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
  Buffer& results = kept.pass->results();
  kernels::combine(
      context_.compute,
      {kept.pass->slots(), kept.routing.gates, results, context_.mesh.layout().expert_tensor},
      shared_ ? out : early.residual, out);
  if (experts_.gives_dots()) results = {};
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
  const Tensor& slots = kept.pass->slots();
  const Tensor& gates = kept.routing.gates;
  const int parts = context_.mesh.layout().expert_tensor;
  const bool has_dots = experts_.gives_dots();

  const Buffer d_gates = compute.allocate(DType::fp32, gates.rows, gates.cols);
  Buffer d_results = std::move(kept.pass->results());
  if (has_dots) {
    if (!d_results) d_results = context_.allocate(gates.size(), input.cols);
    kernels::spread_by_gates(compute, slots, gates, d_output.rows,
                             d_results.row_range(0, gates.size()));
  } else {
    kernels::combine_backward(compute, {slots, gates, d_results, parts}, d_output.rows,
                              d_results.row_range(0, gates.size()), d_gates);
  }

  Buffer d_input;
  const auto add_router_gradient = [&] {
    d_input = router_.backward(batch, kept.routing, input, d_gates, std::move(d_input));
  };
  const ExpertPass::Gradients returned =
      kept.pass->backward(batch, input, std::move(d_results), [&] {
        if (shared_) d_input = shared_->backward(batch, std::move(kept.shared), input, d_output);
        d_output = {};
        if (!has_dots) add_router_gradient();
      });
  if (has_dots) {
    kernels::gate_gradients(compute, slots, gates, returned.dots, d_gates);
    add_router_gradient();
  }
  kernels::combine(compute, {slots, {}, returned.d_slots.col_range(0, input.cols), parts}, d_input,
                   d_input);
  return d_input;
}

}  // namespace weft
