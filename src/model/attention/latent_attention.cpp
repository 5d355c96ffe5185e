#include "model/attention/latent_attention.h"

#include <utility>

#include "kernels/elementwise.h"
#include "model/layers/sequence_parallel.h"

namespace weft {
namespace {

/// On disk each head's key is followed by its value. Here all keys come before all values.
std::vector<OutputShard> keys_then_values(const ModelConfig& config, const Module& module,
                                          const HeadShard& heads) {
  const int64_t key_size = config.head_size - config.rotary_size();
  const int64_t value_size = config.value_size();
  std::vector<OutputShard> shards(2 * heads.heads);
  for (int64_t head = 0; head < heads.heads; ++head) {
    const int64_t first = (heads.first_head + head) * (key_size + value_size);
    shards[head] = {&module, {first, key_size, key_size}};
    shards[heads.heads + head] = {&module, {first + key_size, value_size, value_size}};
  }
  return shards;
}

Buffer backward_from_16_bits(const InputProjection& projection, const Tensor& input, Buffer d_out) {
  return projection.backward(
      input, projection.linear().gradient_source().take(std::move(d_out), Along::both));
}

}  // namespace

struct LatentAttention::SavedLatent final : Saved {
  Buffer query_latent;
  NormLayer::Saved query_norm;
  Buffer queries;
  Buffer kv_latent;  ///< The shared key follows the latent in each row.
  NormLayer::Saved kv_norm;
  Buffer kv;
  Buffer keys;
  AttentionOutput::Saved out;
};

LatentAttention::LatentAttention(const ModelContext& context, ParameterTable& table, int64_t layer,
                                 const AttentionModules& modules, const RopeTables& rope_tables)
    : context_(context),
      heads_(context.config.heads, context.config.heads, context.mesh.layout().tensor,
             context.mesh.tensor_rank()),
      rope_(context, rope_tables, layer),
      query_down_(optional_layer<DenseLayer>(context, table, modules.latent_query.down)),
      query_norm_(optional_layer<NormLayer>(context, table, modules.latent_query.norm)),
      query_up_(context, table,
                {{.shards = {{&modules.latent_query.up, head_range(heads_.first_head, heads_.heads,
                                                                   context.config.head_size)}}}}),
      kv_down_(context, table, modules.latent_kv.down),
      kv_norm_(context, table, modules.latent_kv.norm),
      kv_up_(context, table,
             {{.shards = keys_then_values(context.config, modules.latent_kv.up, heads_)}}),
      out_(context, table, layer, modules, heads_) {}

std::unique_ptr<Branch::Saved> LatentAttention::forward(const MicroBatch& batch,
                                                        const kernels::Values& values,
                                                        std::unique_ptr<Saved> /*replayed*/) const {
  const auto& input = std::get<Tensor>(values);
  const ModelConfig& config = context_.config;
  auto saved = std::make_unique<SavedLatent>();
  SavedLatent& kept = *saved;

  kept.kv_latent = kv_down_.forward(input);
  Buffer own_shared = context_.allocate(input.rows, config.rotary_size());
  kernels::copy(context_.compute, kept.kv_latent.col_range(config.latent.kv_rank, own_shared.cols),
                own_shared);
  Pending<Operand> shared = gather_rows(context_, std::move(own_shared));
  kept.kv_norm = kv_norm_.forward(kept.kv_latent.col_range(0, config.latent.kv_rank));
  if (query_down_) {
    kept.query_latent = query_down_->forward(input);
    kept.query_norm = query_norm_->forward(kept.query_latent);
  }
  kept.queries = query_up_.forward(query_down_ ? Tensor(kept.query_norm.out) : input);
  kept.kv = kv_up_.forward(Tensor(kept.kv_norm.out));

  const Tensor shared_key = token_rows(context_, shared.get().rows);
  rope_.rotate(batch, kernels::Rotation::forward, token_rows(context_, kept.queries), shared_key);
  kept.keys = context_.allocate(shared_key.rows, kept.queries.cols);
  kernels::join_heads(context_.compute, {own_keys(kept.kv), shared_key, kept.keys});
  kept.out = out_.attend(batch, attention_input(kept));
  return saved;
}

Buffer LatentAttention::finish(const MicroBatch& batch, Saved& saved,
                               const Epilogue& epilogue) const {
  return out_.project(batch, static_cast<SavedLatent&>(saved).out, epilogue);
}

Buffer LatentAttention::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                                 const kernels::Values& values, Operand d_output) const {
  const auto& input = std::get<Tensor>(values);
  Stream& compute = context_.compute;
  auto& kept = static_cast<SavedLatent&>(*saved);
  const int64_t rank = context_.config.latent.kv_rank;
  const int64_t shared_size = context_.config.rotary_size();

  Buffer d_queries = allocate_with_zero_padding(context_, kept.queries.cols);
  Buffer d_kv = allocate_with_zero_padding(context_, kept.kv.cols);
  Buffer d_shared = allocate_with_zero_padding(context_, shared_size);
  Buffer d_keys = context_.allocate(kept.keys.rows, kept.keys.cols);
  out_.attend_backward(batch, kept.out, attention_input(kept),
                       out_.project_backward(kept.out, std::move(d_output)),
                       {token_rows(context_, d_queries), d_keys, head_values(d_kv)});
  kernels::join_heads_backward(compute, {own_keys(d_kv), token_rows(context_, d_shared), d_keys});
  rope_.rotate(batch, kernels::Rotation::backward, token_rows(context_, d_queries),
               token_rows(context_, d_shared));
  for (Buffer* used : {&d_keys, &kept.queries, &kept.kv, &kept.keys}) *used = {};
  kept.out = {};
  PendingRows d_own_shared = reduce_scatter_rows(context_, std::move(d_shared));

  const Buffer d_latent = context_.allocate(input.rows, rank + shared_size);
  const Buffer d_normed = backward_from_16_bits(kv_up_, kept.kv_norm.out, std::move(d_kv));
  kv_norm_.backward_into(kept.kv_latent.col_range(0, rank), kept.kv_norm,
                         {.d_out = d_normed, .d_x = d_latent.col_range(0, rank)});
  kernels::copy(compute, d_own_shared.get(), d_latent.col_range(rank, shared_size));

  Buffer d_input = backward_from_16_bits(
      query_up_, query_down_ ? Tensor(kept.query_norm.out) : input, std::move(d_queries));
  if (query_down_) {
    d_input = query_norm_->backward(kept.query_latent, kept.query_norm, std::move(d_input));
    d_input = query_down_->backward(input, d_input);
  }
  kernels::add(compute, kv_down_.backward(input, d_latent), d_input);
  return d_input;
}

Tensor LatentAttention::own_keys(const Tensor& kv) const {
  const int64_t values = heads_.heads * context_.config.value_size();
  return token_rows(context_, kv).col_range(0, kv.cols - values);
}

Tensor LatentAttention::head_values(const Tensor& kv) const {
  const int64_t values = heads_.heads * context_.config.value_size();
  return token_rows(context_, kv).col_range(kv.cols - values, values);
}

kernels::Qkv LatentAttention::attention_input(const SavedLatent& kept) const {
  return {token_rows(context_, kept.queries), kept.keys, head_values(kept.kv)};
}

}  // namespace weft
