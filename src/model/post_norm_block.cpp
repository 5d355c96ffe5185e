#include "model/post_norm_block.h"

#include <utility>

#include "kernels/elementwise.h"

namespace weft {

struct PostNormBlock::Activations final : Saved {
  Buffer input;
  SelfAttention::Saved attention;
  Buffer attention_sum;
  NormLayer::Saved attention_norm;
  std::unique_ptr<FeedForward::Saved> mlp;
  Buffer mlp_sum;
  NormLayer::Saved mlp_norm;  ///< Its `out` is the block's, which backward does not need.
};

PostNormBlock::PostNormBlock(const ModelContext& context, ParameterTable& table, int64_t layer,
                             const Tensor& rotary_table)
    : context_(context),
      attention_(context, table, layer, rotary_table),
      attention_norm_(context, table,
                      block_module(context.config, layer, context.config.names.attention_norm),
                      context.config.hidden),
      mlp_(context, table, layer,
           {context.config.names.mlp_in, context.config.names.mlp_out, context.config.mlp_width,
            context.config.residual_dropout}),
      mlp_norm_(context, table, block_module(context.config, layer, context.config.names.mlp_norm),
                context.config.hidden) {}

std::unique_ptr<PostNormBlock::Activations> PostNormBlock::activations(const MicroBatch& batch,
                                                                       Buffer input) const {
  auto kept = std::make_unique<Activations>();
  kept->input = std::move(input);
  {
    const Region region(context_.compute.device(), "attention");
    kept->attention = attention_.forward(batch, kept->input);
    kept->attention_sum = attention_.add_to(batch, kept->attention, kept->input);
    kept->attention_norm = attention_norm_.forward(kept->attention_sum);
  }
  const Region region(context_.compute.device(), "mlp");
  kept->mlp = mlp_.forward(batch, kept->attention_norm.out, nullptr);
  kept->mlp_sum = mlp_.add_to(batch, *kept->mlp, kept->attention_norm.out);
  kept->mlp_norm = mlp_norm_.forward(kept->mlp_sum);
  return kept;
}

Unit::Result PostNormBlock::forward(const MicroBatch& batch, Buffer input) const {
  std::unique_ptr<Activations> kept = activations(batch, std::move(input));
  Buffer output = std::exchange(kept->mlp_norm.out, {});
  if (context_.recompute == Recompute::full) {
    auto least = std::make_unique<Activations>();
    least->input = std::move(kept->input);
    kept = std::move(least);
  } else if (context_.recompute == Recompute::selective) {
    kept->attention_norm = {};
  }
  return {std::move(output), std::move(kept)};
}

Buffer PostNormBlock::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                               Buffer d_output) const {
  if (context_.recompute == Recompute::full) {
    saved = activations(replay_of(batch), std::move(static_cast<Activations&>(*saved).input));
  }
  auto& kept = static_cast<Activations&>(*saved);
  Stream& compute = context_.compute;

  Buffer d_middle;
  {
    const Region region(compute.device(), "mlp backward");
    mlp_norm_.backward(kept.mlp_sum, kept.mlp_norm, d_output);
    kept.mlp_norm = {};
    kept.mlp_sum = {};
    if (!kept.attention_norm.out) kept.attention_norm = attention_norm_.forward(kept.attention_sum);
    d_middle = mlp_.backward(batch, std::move(kept.mlp), kept.attention_norm.out, d_output);
    kernels::add_column_sums(compute, d_output, mlp_.unsummed_bias());
    kernels::add(compute, d_output, d_middle);
  }
  const Region region(compute.device(), "attention backward");
  attention_norm_.backward(kept.attention_sum, kept.attention_norm, d_middle);
  Buffer d_input = attention_.backward(batch, std::move(kept.attention), kept.input, d_middle);
  kernels::add_column_sums(compute, d_middle, attention_.unsummed_bias());
  kernels::add(compute, d_middle, d_input);
  return d_input;
}

}  // namespace weft
