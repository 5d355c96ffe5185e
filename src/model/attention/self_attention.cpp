#include "model/attention/self_attention.h"

#include <utility>

#include "kernels/pointwise.h"
#include "model/layers/margin.h"

namespace weft {
namespace {

using kernels::Qkv;
using kernels::Rotation;

std::vector<InputProjection::Outputs> qkv_outputs(const ModelConfig& config,
                                                  const std::vector<Module>& qkv,
                                                  const HeadShard& heads) {
  const bool fused = qkv.size() == 1;
  const auto append = [&](InputProjection::Outputs& outputs, int64_t part) {
    const Module* module = &qkv[fused ? 0 : part];
    const int64_t first = part == 0 ? heads.first_head : heads.first_kv_head;
    const int64_t count = part == 0 ? heads.heads : heads.kv_heads;
    if (config.qkv_by_head) {
      for (int64_t head = first; head < first + count; ++head) {
        outputs.shards.push_back({module, head_range(3 * head + part, 1, config.head_size)});
      }
      return;
    }
    // In a matrix that is fused on disk, the heads of K and V are numbered after those of Q.
    const int64_t before = fused && part > 0 ? config.heads + (part - 1) * config.kv_heads : 0;
    outputs.shards.push_back({module, head_range(before + first, count, config.head_size)});
  };
  std::vector<InputProjection::Outputs> outputs(1);
  if (config.gated_attention) {
    // On disk each head's query is followed by its gate.
    for (const int64_t part : {1, 0}) {
      for (int64_t head = heads.first_head; head < heads.first_head + heads.heads; ++head) {
        outputs[0].shards.push_back({qkv.data(), head_range(2 * head + part, 1, config.head_size)});
      }
    }
  } else {
    append(outputs[0], 0);
  }
  if (heads.kv_replicas > 1)
    outputs.push_back({.replication = {.tensor_ranks = heads.kv_replicas}});
  append(outputs.back(), 1);
  append(outputs.back(), 2);
  return outputs;
}

std::optional<QkNorm> optional_qk_norm(const ModelContext& context, ParameterTable& table,
                                       const AttentionModules& modules, const HeadShard& heads) {
  if (!modules.query_norm) return std::nullopt;
  return QkNorm(context, table, modules, heads);
}

}  // namespace

/// RoPE is applied in place to the last copy of Q and K.
struct SelfAttention::SavedAttention final : Saved {
  Buffer qkv;
  QkNorm::Saved norm;
  Buffer clipped;
  AttentionOutput::Saved out;
};

SelfAttention::SelfAttention(const ModelContext& context, ParameterTable& table, int64_t layer,
                             const AttentionModules& modules, const RopeTables& rope_tables)
    : context_(context),
      heads_(context.config.heads, context.config.kv_heads, context.mesh.layout().tensor,
             context.mesh.tensor_rank()),
      rope_(context, rope_tables, layer),
      in_(context, table, qkv_outputs(context.config, modules.qkv, heads_), {},
          margin_width(context)),
      norm_(optional_qk_norm(context, table, modules, heads_)),
      out_(context, table, layer, modules, heads_) {}

std::unique_ptr<Branch::Saved> SelfAttention::forward(const MicroBatch& batch,
                                                      const kernels::Values& input,
                                                      std::unique_ptr<Saved> /*replayed*/) const {
  auto saved = std::make_unique<SavedAttention>();
  SavedAttention& kept = *saved;
  kept.qkv = in_.forward(input);
  if (norm_) kept.norm = norm_->forward(split(kept.qkv));
  if (const float limit = context_.config.qkv_clip; limit != 0) {
    kept.clipped = context_.allocate(kept.qkv.rows, kept.qkv.cols);
    for (const auto part : {&Qkv::q, &Qkv::k, &Qkv::v}) {
      kernels::clip(context_.compute, normalised(kept).*part, limit, split(kept.clipped).*part);
    }
  }
  const Qkv parts = attention_input(kept);
  rope_.rotate(batch, Rotation::forward, parts.q, parts.k);
  kept.out = out_.attend(batch, parts, gates(kept.qkv));
  return saved;
}

Buffer SelfAttention::finish(const MicroBatch& batch, Saved& saved,
                             const Epilogue& epilogue) const {
  return out_.project(batch, static_cast<SavedAttention&>(saved).out, epilogue);
}

Buffer SelfAttention::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                               const kernels::Values& input, Operand d_output) const {
  auto& kept = static_cast<SavedAttention&>(*saved);
  Operand d_qkv =
      offer_margin(allocate_with_zero_padding(context_, kept.qkv.cols, margin_of(kept.qkv)));
  Buffer d_attended =
      out_.project_backward(kept.out, std::move(d_output), gates(kept.qkv), gates(d_qkv.rows));
  Pending<Operand> gathered = in_.gather_again(input);
  const Qkv d_parts = split(d_qkv.rows);
  out_.attend_backward(batch, kept.out, attention_input(kept), std::move(d_attended), d_parts);

  // QK-norm, clipping and biases need the gradient in 16 bits. Without them, the fp8 cast can fuse
  // RoPE.
  const OperandSource& source = in_.linear().gradient_source();
  const kernels::RotaryGradient rotated{rope_.plain_table(), batch.places.positions, d_qkv.rows,
                                        d_parts.q.cols + d_parts.k.cols};
  if (rotated.table && !norm_ && !kept.clipped && !kept.out.gated && !context_.config.qkv_bias &&
      source.fuses(rotated)) {
    saved.reset();
    d_qkv = source.make(rotated, Along::both);
    return in_.backward(input, std::move(gathered), d_qkv);
  }
  rope_.rotate(batch, Rotation::backward, d_parts.q, d_parts.k);
  if (kept.clipped) {
    for (const auto part : {&Qkv::q, &Qkv::k, &Qkv::v}) {
      kernels::clip_backward(context_.compute, normalised(kept).*part, context_.config.qkv_clip,
                             d_parts.*part);
    }
  }
  if (norm_) norm_->backward(split(kept.qkv), kept.norm, d_parts);
  saved.reset();
  in_.add_bias_gradient(d_qkv.rows);
  d_qkv = source.take(std::move(d_qkv), Along::both);
  return in_.backward(input, std::move(gathered), d_qkv);
}

Tensor SelfAttention::gates(const Tensor& qkv) const {
  if (!context_.config.gated_attention) return {};
  return token_rows(context_, qkv).col_range(0, heads_.heads * context_.config.head_size);
}

Qkv SelfAttention::split(const Tensor& qkv) const {
  const int64_t first = gates(qkv).cols;
  return split_qkv(token_rows(context_, qkv).col_range(first, qkv.cols - first), heads_,
                   context_.config);
}

Qkv SelfAttention::normalised(const SavedAttention& kept) const {
  const Qkv projected = split(kept.qkv);
  return norm_ ? Qkv{kept.norm.query.out, kept.norm.key.out, projected.v} : projected;
}

Qkv SelfAttention::attention_input(const SavedAttention& kept) const {
  return kept.clipped ? split(kept.clipped) : normalised(kept);
}

}  // namespace weft
