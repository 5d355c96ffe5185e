#include "model/block.h"

#include "model/layers/mlp.h"
#include "model/moe/mixture_of_experts.h"

namespace weft {
namespace {

std::unique_ptr<FeedForward> make_feed_forward(const ModelContext& context, ParameterTable& table,
                                               int64_t layer) {
  const ModelConfig& config = context.config;
  if (config.layers[layer].has_experts) {
    return std::make_unique<MixtureOfExperts>(context, table, layer);
  }
  return std::make_unique<Mlp>(context, table, layer,
                               Mlp::Shape{config.names.mlp_in, config.names.mlp_out,
                                          config.mlp_width, config.residual_dropout});
}

/// In fp8 a norm's output is only ever cast, unless its rows must first be gathered.
NormLayer::Saved normalize_for_projection(const ModelContext& context, const NormLayer& norm,
                                          const Tensor& x) {
  return context.fp8 && context.tensor_ranks.size() == 1 ? norm.defer(x) : norm.forward(x);
}

void drop_output(NormLayer::Saved& norm) {
  if (norm.out) norm = {};
}

}  // namespace

struct Block::Activations final : Saved {
  Buffer input;
  NormLayer::Saved attention_norm;
  SelfAttention::Saved attention;
  Buffer middle;
  NormLayer::Saved mlp_norm;
  std::unique_ptr<FeedForward::Saved> mlp;
};

Block::Block(const ModelContext& context, ParameterTable& table, int64_t layer,
             const Tensor& rotary_table)
    : context_(context),
      has_experts_(context.config.layers[layer].has_experts),
      attention_norm_(context, table,
                      block_module(context.config, layer, context.config.names.attention_norm),
                      context.config.hidden),
      attention_(context, table, layer, rotary_table),
      mlp_norm_(context, table, block_module(context.config, layer, context.config.names.mlp_norm),
                context.config.hidden),
      mlp_(make_feed_forward(context, table, layer)) {}

std::unique_ptr<Block::Activations> Block::activations(
    const MicroBatch& batch, Buffer input, std::unique_ptr<FeedForward::Saved> replayed) const {
  auto kept = std::make_unique<Activations>();
  kept->input = std::move(input);
  {
    const Region region(context_.compute.device(), "attention");
    kept->attention_norm = normalize_for_projection(context_, attention_norm_, kept->input);
    kept->attention =
        attention_.forward(batch, attention_norm_.output(kept->input, kept->attention_norm));
    kept->middle = attention_.add_to(batch, kept->attention, kept->input);
  }
  const Region region(context_.compute.device(), "mlp");
  kept->mlp_norm = has_experts_ ? mlp_norm_.forward(kept->middle)
                                : normalize_for_projection(context_, mlp_norm_, kept->middle);
  kept->mlp =
      mlp_->forward(batch, mlp_norm_.output(kept->middle, kept->mlp_norm), std::move(replayed));
  return kept;
}

Unit::Result Block::forward(const MicroBatch& batch, Buffer input) const {
  std::unique_ptr<Activations> kept = activations(batch, std::move(input), nullptr);
  const Region region(context_.compute.device(), "mlp");
  Buffer output = mlp_->add_to(batch, *kept->mlp, kept->middle);

  if (context_.recompute == Recompute::full) {
    auto least = std::make_unique<Activations>();
    least->input = std::move(kept->input);
    least->mlp = kept->mlp->take_for_replay();
    kept = std::move(least);
  } else if (context_.recompute == Recompute::selective) {
    // What comes back without a matrix product or a collective.
    drop_output(kept->attention_norm);
    drop_output(kept->mlp_norm);
  }
  return {std::move(output), std::move(kept)};
}

Buffer Block::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                       Buffer d_output) const {
  if (context_.recompute == Recompute::full) {
    auto& least = static_cast<Activations&>(*saved);
    saved = activations(replay_of(batch), std::move(least.input), std::move(least.mlp));
  }
  auto& kept = static_cast<Activations&>(*saved);

  Buffer d_middle;
  {
    const Region region(context_.compute.device(), "mlp backward");
    d_middle = mlp_->backward(batch, std::move(kept.mlp),
                              mlp_norm_.output(kept.middle, kept.mlp_norm), d_output);
    mlp_norm_.backward(kept.middle, kept.mlp_norm, d_middle, d_output, mlp_->unsummed_bias());
  }
  const Region region(context_.compute.device(), "attention backward");
  Buffer d_input =
      attention_.backward(batch, std::move(kept.attention),
                          attention_norm_.output(kept.input, kept.attention_norm), d_middle);
  attention_norm_.backward(kept.input, kept.attention_norm, d_input, d_middle,
                           attention_.unsummed_bias());
  return d_input;
}

}  // namespace weft
