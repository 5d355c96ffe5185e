#include "model/attention/qk_norm.h"

#include "kernels/runs.h"
#include "kernels/sharded_norm.h"
#include "model/layers/sequence_parallel.h"

namespace weft {
namespace {

kernels::ShardedNorm sharded_norm(const ModelContext& context, const Parameter& weight) {
  return {context.config.norm_epsilon, weight.value,
          weight.spec.cols * context.tensor_ranks.size()};
}

Tensor as_column(const Tensor& sums, int64_t row) {
  return sums.row_range(row, 1).reshaped(sums.cols, 1);
}

}  // namespace

QkNorm::QkNorm(const ModelContext& context, ParameterTable& table, const AttentionModules& modules,
               const HeadShard& heads)
    : context_(context) {
  const ModelConfig& config = context.config;
  if (!config.qk_norm_spans_heads || context.tensor_ranks.size() == 1) {
    query_.emplace(context, table, modules.query_norm);
    key_.emplace(context, table, modules.key_norm);
    return;
  }
  expect(config.norm == NormKind::rms && !config.zero_centred_norms, "plain RMSNorm across heads");
  query_shard_ = &table.declare(sharded_vector(
      modules.query_norm.weight, head_range(heads.first_head, heads.heads, config.head_size)));
  key_shard_ = &table.declare(sharded_vector(
      modules.key_norm.weight, head_range(heads.first_kv_head, heads.kv_heads, config.head_size),
      {.tensor_ranks = heads.kv_replicas}));
}

QkNorm::Saved QkNorm::forward(const kernels::Qkv& in) const {
  if (query_) return {query_->forward(in.q), key_->forward(in.k)};
  Stream& compute = context_.compute;
  Saved saved{.query = {.out = context_.allocate(in.q.rows, in.q.cols)},
              .key = {.out = context_.allocate(in.k.rows, in.k.cols)},
              .sharded_statistics = compute.allocate(DType::fp32, 2, in.q.rows)};
  const Tensor& sums = saved.sharded_statistics;
  kernels::dot_runs(compute, in.q, in.q, {}, as_column(sums, 0));
  kernels::dot_runs(compute, in.k, in.k, {}, as_column(sums, 1));
  all_reduce_now(context_, context_.tensor_ranks, sums);
  kernels::sharded_norm_forward(compute, sharded_norm(context_, *query_shard_), in.q,
                                as_column(sums, 0), saved.query.out);
  kernels::sharded_norm_forward(compute, sharded_norm(context_, *key_shard_), in.k,
                                as_column(sums, 1), saved.key.out);
  return saved;
}

void QkNorm::backward(const kernels::Qkv& in, const Saved& saved,
                      const kernels::Qkv& gradients) const {
  if (query_) {
    query_->backward_into(in.q, saved.query, {.d_out = gradients.q, .d_x = gradients.q});
    key_->backward_into(in.k, saved.key, {.d_out = gradients.k, .d_x = gradients.k});
    return;
  }
  Stream& compute = context_.compute;
  const Buffer dots = compute.allocate(DType::fp32, 2, in.q.rows);
  kernels::dot_runs(compute, in.q, gradients.q, query_shard_->value, as_column(dots, 0));
  kernels::dot_runs(compute, in.k, gradients.k, key_shard_->value, as_column(dots, 1));
  all_reduce_now(context_, context_.tensor_ranks, dots);
  kernels::sharded_norm_backward(compute, sharded_norm(context_, *query_shard_), in.q,
                                 as_column(saved.sharded_statistics, 0), as_column(dots, 0),
                                 gradients.q, query_shard_->gradient);
  kernels::sharded_norm_backward(compute, sharded_norm(context_, *key_shard_), in.k,
                                 as_column(saved.sharded_statistics, 1), as_column(dots, 1),
                                 gradients.k, key_shard_->gradient);
}

}  // namespace weft
