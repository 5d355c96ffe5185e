#include "model/attention/self_attention.h"

#include <utility>

#include "kernels/elementwise.h"
#include "model/keep_policy.h"

namespace weft {
namespace {

using kernels::Qkv;
using kernels::Rotation;

ShardRange head_features(const ModelConfig& config, int64_t first_head, int64_t heads) {
  return {first_head * config.head_size, heads * config.head_size, heads * config.head_size};
}

std::vector<InputProjection::Outputs> qkv_outputs(const ModelConfig& config,
                                                  const std::vector<Module>& qkv,
                                                  const HeadShard& heads) {
  // In a matrix that is fused on disk, the heads of K and V are numbered after those of Q.
  const bool fused = qkv.size() == 1;
  const auto shard = [&](size_t part, int64_t heads_before, int64_t first_head, int64_t count) {
    return OutputShard{&qkv[fused ? 0 : part],
                       head_features(config, (fused ? heads_before : 0) + first_head, count)};
  };
  const OutputShard q = shard(0, 0, heads.first_head, heads.heads);
  const OutputShard k = shard(1, config.heads, heads.first_kv_head, heads.kv_heads);
  const OutputShard v =
      shard(2, config.heads + config.kv_heads, heads.first_kv_head, heads.kv_heads);
  if (heads.kv_replicas == 1) return {{.shards = {q, k, v}}};
  return {{.shards = {q}}, {.shards = {k, v}, .replication = {.tensor_ranks = heads.kv_replicas}}};
}

}  // namespace

struct SelfAttention::SavedAttention final : Saved {
  Buffer qkv;  ///< RoPE is applied in place, unless QK-norm makes copies of Q and K.
  NormLayer::Saved query_norm;
  NormLayer::Saved key_norm;
  ContextAttention::Saved attention;
  Buffer attended;
  Operand projected;  ///< `attended` as the operand of the output projection's weight gradient.
};

SelfAttention::SelfAttention(const ModelContext& context, ParameterTable& table, int64_t layer,
                             const AttentionModules& modules, const Tensor& rotary_table)
    : context_(context),
      heads_(context.config.heads, context.config.kv_heads, context.mesh.layout().tensor,
             context.mesh.tensor_rank()),
      rotary_table_(rotary_table),
      in_(context, table, qkv_outputs(context.config, modules.qkv, heads_)),
      query_norm_(optional_layer<NormLayer>(context, table, modules.query_norm)),
      key_norm_(optional_layer<NormLayer>(context, table, modules.key_norm)),
      attention_(context, heads_, layer),
      out_(context, table, modules.out,
           head_features(context.config, heads_.first_head, heads_.heads)) {}

std::unique_ptr<Branch::Saved> SelfAttention::forward(const MicroBatch& batch,
                                                      const kernels::Values& input,
                                                      std::unique_ptr<Saved> /*replayed*/) const {
  auto saved = std::make_unique<SavedAttention>();
  SavedAttention& kept = *saved;
  kept.qkv = in_.forward(input);
  if (query_norm_ && key_norm_) {
    kept.query_norm = query_norm_->forward(split(kept.qkv).q);
    kept.key_norm = key_norm_->forward(split(kept.qkv).k);
    rotate(batch, Rotation::forward, kept.query_norm.out);
    rotate(batch, Rotation::forward, kept.key_norm.out);
  } else {
    rotate(batch, Rotation::forward, queries_and_keys(kept.qkv));
  }
  kept.attended = allocate_with_zero_padding(heads_.heads * context_.config.head_size);
  kept.attention = attention_.forward(batch, attention_input(kept), token_rows(kept.attended));
  return saved;
}

Buffer SelfAttention::finish(const MicroBatch& batch, Saved& saved,
                             const Epilogue& epilogue) const {
  auto& kept = static_cast<SavedAttention&>(saved);
  const bool is_kept = keep_policy(context_, batch).attention_cast && out_.linear().trains();
  kept.projected = out_.linear().input_source().make(kept.attended, along_for_input(is_kept));
  out_.linear().prepare_input(kept.projected);
  Buffer sum = out_.forward(kept.projected, epilogue);
  kept.projected.keep_if(is_kept);
  return sum;
}

Buffer SelfAttention::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                               const kernels::Values& input, Operand d_output) const {
  auto& kept = static_cast<SavedAttention&>(*saved);
  Operand d_qkv = allocate_with_zero_padding(kept.qkv.cols);
  const Linear& last = out_.linear();
  if (!kept.projected && last.trains())
    kept.projected = last.input_source().make(kept.attended, Along::columns);
  Operand d_out = out_.gradient(std::move(d_output));
  last.prepare_gradient(d_out);
  add_weight_gradient_soon(context_, last, std::move(kept.projected), d_out);
  Buffer d_attended = context_.allocate(kept.attended.rows, kept.attended.cols);
  last.input_gradient(d_out, d_attended);
  d_out = {};

  Pending<Operand> gathered = in_.gather_again(input);
  const Qkv d_parts = split(d_qkv.rows);
  attention_.backward(batch, kept.attention, attention_input(kept), token_rows(kept.attended),
                      token_rows(d_attended), d_parts);
  d_attended = {};

  // QK-norm and biases need the gradient in 16 bits. Without them, the fp8 cast can fuse RoPE.
  const OperandSource& source = in_.linear().gradient_source();
  const kernels::RotaryGradient rotated{rotary_table_, batch.places.positions, d_qkv.rows,
                                        queries_and_keys(d_qkv.rows).cols};
  if (rotary_table_ && !query_norm_ && !context_.config.qkv_bias && source.fuses(rotated)) {
    saved.reset();
    d_qkv = source.make(rotated, Along::both);
    return in_.backward(input, std::move(gathered), d_qkv);
  }
  rotate(batch, Rotation::backward, queries_and_keys(d_qkv.rows));
  if (query_norm_ && key_norm_) {
    query_norm_->backward_into(split(kept.qkv).q, kept.query_norm,
                               {.d_out = d_parts.q, .d_x = d_parts.q});
    key_norm_->backward_into(split(kept.qkv).k, kept.key_norm,
                             {.d_out = d_parts.k, .d_x = d_parts.k});
  }
  saved.reset();
  in_.add_bias_gradient(d_qkv.rows);
  d_qkv = source.take(std::move(d_qkv), Along::both);
  return in_.backward(input, std::move(gathered), d_qkv);
}

Qkv SelfAttention::split(const Tensor& qkv) const {
  return split_qkv(token_rows(qkv), heads_, context_.config.head_size);
}

Qkv SelfAttention::attention_input(const SavedAttention& kept) const {
  const Qkv projected = split(kept.qkv);
  return query_norm_ ? Qkv{kept.query_norm.out, kept.key_norm.out, projected.v} : projected;
}

Tensor SelfAttention::queries_and_keys(const Tensor& qkv) const {
  return token_rows(qkv).col_range(0, (heads_.heads + heads_.kv_heads) * context_.config.head_size);
}

void SelfAttention::rotate(const MicroBatch& batch, Rotation direction, const Tensor& heads) const {
  if (!rotary_table_) return;
  kernels::rotate(context_.compute, direction, rotary_table_,
                  batch.places.positions.col_range(0, heads.rows), heads);
}

// Attention does not write the padding rows, but the GEMMs on either side of it read them.
Buffer SelfAttention::allocate_with_zero_padding(int64_t cols) const {
  const RowLayout& rows = context_.rows;
  Buffer buffer = context_.allocate(rows.all_rows, cols);
  kernels::fill(context_.compute, 0,
                buffer.row_range(rows.token_rows, rows.all_rows - rows.token_rows));
  return buffer;
}

}  // namespace weft
