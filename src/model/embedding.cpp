#include "model/embedding.h"

#include <utility>

#include "kernels/embedding.h"
#include "kernels/pointwise.h"
#include "model/layers/branch.h"
#include "model/layers/margin.h"
#include "model/layers/sequence_parallel.h"

namespace weft {
namespace {

struct SavedForNorm final : Unit::Saved {
  Buffer sum;
  NormLayer::Saved norm;
};

Parameter* declare_table(const ModelContext& context, ParameterTable& table, const Module& module) {
  return module ? declare_residual_term(context, table, module.weight) : nullptr;
}

}  // namespace

Embedding::Embedding(const ModelContext& context, ParameterTable& table,
                     const EmbeddingModules& modules)
    : context_(context),
      ids_(vocabulary_shard(context.config, context.mesh)),
      tokens_(table.declare(vocabulary_matrix(context.config, context.mesh, modules.tokens))),
      positions_(declare_table(context, table, modules.positions)),
      token_types_(declare_table(context, table, modules.token_types)),
      norm_(optional_layer<NormLayer>(context, table, modules.norm)),
      dropout_(context.config.embedding_dropout, 0, DropoutSite::Place::embedding) {}

Unit::Result Embedding::forward(const MicroBatch& batch, Buffer /*input*/) const {
  Stream& compute = context_.compute;
  const Region region(compute.device(), "embedding");
  Buffer partial = context_.allocate(context_.rows.all_rows, context_.config.hidden);
  kernels::embed(compute, {batch.tokens, ids_.first}, tokens_.value.row_range(0, ids_.count), {},
                 partial);
  Buffer output = context_.convert(context_.residual_dtype,
                                   reduce_scatter_rows(context_, std::move(partial)).take());
  scale(output);
  if (positions_ != nullptr) {
    kernels::embed(compute, {own_token_rows(context_, batch).positions}, positions_->value, output,
                   output);
  }
  if (token_types_ != nullptr) {
    kernels::embed(compute, {batch.token_types}, token_types_->value, output, output);
  }
  std::unique_ptr<SavedForNorm> kept;
  if (norm_) {
    kept = std::make_unique<SavedForNorm>();
    kept->norm = norm_->forward_in_stream(output);
    kept->sum = std::exchange(output, std::exchange(kept->norm.out, {}));
  }
  drop_out(batch, output);
  return {std::move(output), std::move(kept)};
}

Buffer Embedding::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                           Buffer d_output) const {
  Stream& compute = context_.compute;
  const Region region(compute.device(), "embedding backward");
  d_output = change_margin(context_, std::move(d_output), 0);
  drop_out(batch, d_output);
  if (norm_) {
    const auto& kept = static_cast<SavedForNorm&>(*saved);
    d_output = norm_->backward(kept.sum, kept.norm, std::move(d_output));
  }
  scale(d_output);
  Pending<Operand> d_all = gather_rows(context_, d_output);
  if (gradient_of(positions_)) {
    kernels::embed_backward(compute, {own_token_rows(context_, batch).positions}, -1, d_output,
                            positions_->gradient);
  }
  if (gradient_of(token_types_)) {
    kernels::embed_backward(compute, {batch.token_types}, -1, d_output, token_types_->gradient);
  }
  const Tensor& d_tokens = d_all.get().rows;
  if (tokens_.gradient) {
    kernels::embed_backward(compute, {batch.tokens, ids_.first}, context_.config.padding_token,
                            d_tokens, tokens_.gradient.row_range(0, ids_.count));
  }
  return {};
}

void Embedding::scale(const Tensor& rows) const {
  const float factor = context_.config.embedding_scale;
  if (factor == 1) return;
  expect(positions_ == nullptr && token_types_ == nullptr, "only tokens in a scaled embedding");
  kernels::scale(context_.compute, rows, factor, rows);
}

void Embedding::drop_out(const MicroBatch& batch, const Tensor& rows) const {
  const Dropout mask = dropout_.mask(context_, batch);
  if (mask.rate == 0) return;
  kernels::add_branch(
      context_.compute,
      {.branch = rows, .dropout = mask, .rows = own_token_rows(context_, batch), .out = rows});
}

}  // namespace weft
