#include "model/block.h"

namespace weft {

struct Block::Activations final : Saved {
  Buffer input;
  NormLayer::Saved attention_norm;
  SelfAttention::Saved attention;
  Buffer middle;
  NormLayer::Saved mlp_norm;
  Mlp::Saved mlp;
};

Block::Block(const ModelContext& context, ParameterTable& table, int64_t layer,
             const Tensor& rotary_table)
    : context_(context),
      attention_norm_(context, table,
                      block_module(context.config, layer, context.config.names.attention_norm),
                      context.config.hidden),
      attention_(context, table, layer, rotary_table),
      mlp_norm_(context, table, block_module(context.config, layer, context.config.names.mlp_norm),
                context.config.hidden),
      mlp_(context, table, layer) {}

std::unique_ptr<Block::Activations> Block::activations(const MicroBatch& batch,
                                                       Buffer input) const {
  auto kept = std::make_unique<Activations>();
  kept->input = std::move(input);
  {
    const Region region(context_.compute.device(), "attention");
    kept->attention_norm = attention_norm_.forward(kept->input);
    kept->attention = attention_.forward(batch, kept->attention_norm.out);
    kept->middle = attention_.add_to(batch, kept->attention, kept->input);
  }
  const Region region(context_.compute.device(), "mlp");
  kept->mlp_norm = mlp_norm_.forward(kept->middle);
  kept->mlp = mlp_.forward(kept->mlp_norm.out);
  return kept;
}

Unit::Result Block::forward(const MicroBatch& batch, Buffer input) const {
  std::unique_ptr<Activations> kept = activations(batch, std::move(input));
  const Region region(context_.compute.device(), "mlp");
  Buffer output = mlp_.add_to(batch, kept->mlp, kept->middle);

  if (context_.recompute == Recompute::full) {
    auto input_only = std::make_unique<Activations>();
    input_only->input = std::move(kept->input);
    kept = std::move(input_only);
  } else if (context_.recompute == Recompute::selective) {
    // What comes back without a matrix product or a collective.
    kept->attention_norm = {};
    kept->mlp_norm = {};
    kept->mlp.activated = {};
  }
  return {std::move(output), std::move(kept)};
}

Buffer Block::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                       Buffer d_output) const {
  if (context_.recompute == Recompute::full) {
    saved = activations(batch, std::move(static_cast<Activations&>(*saved).input));
  }
  auto& kept = static_cast<Activations&>(*saved);

  Buffer d_middle;
  {
    const Region region(context_.compute.device(), "mlp backward");
    if (!kept.mlp_norm.out) kept.mlp_norm = mlp_norm_.forward(kept.middle);
    d_middle = mlp_.backward(batch, std::move(kept.mlp), kept.mlp_norm.out, d_output);
    mlp_norm_.backward(kept.middle, kept.mlp_norm, d_middle, d_output);
  }
  const Region region(context_.compute.device(), "attention backward");
  if (!kept.attention_norm.out) kept.attention_norm = attention_norm_.forward(kept.input);
  Buffer d_input =
      attention_.backward(batch, std::move(kept.attention), kept.attention_norm.out, d_middle);
  attention_norm_.backward(kept.input, kept.attention_norm, d_input, d_middle);
  return d_input;
}

}  // namespace weft
