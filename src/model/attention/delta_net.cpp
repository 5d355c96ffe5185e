#include "model/attention/delta_net.h"

#include <utility>

#include "kernels/elementwise.h"
#include "kernels/gates.h"
#include "model/attention/kv_cache.h"

namespace weft {
namespace {

DeltaNetConfig delta_shard(const ModelContext& context) {
  DeltaNetConfig shard = context.config.delta_net;
  shard.key_heads /= context.mesh.layout().tensor;
  shard.value_heads /= context.mesh.layout().tensor;
  return shard;
}

/// Returns this rank's part of `all` features, which follow `before` others.
ShardRange even_part(const ModelContext& context, int64_t all, int64_t before = 0) {
  ShardRange range = shard_range(all, context.mesh);
  range.first += before;
  return range;
}

/// For a module whose outputs are all of Q, then all of K, and then all of V.
std::vector<OutputShard> channel_shards(const ModelContext& context, const Module& module) {
  const DeltaNetConfig& net = context.config.delta_net;
  return {{&module, even_part(context, net.keys())},
          {&module, even_part(context, net.keys(), net.keys())},
          {&module, even_part(context, net.values(), 2 * net.keys())}};
}

/// The strengths and the decays are each padded, so that the matrix suits any GEMM.
std::vector<OutputShard> delta_inputs(const ModelContext& context, const std::vector<Module>& in) {
  const DeltaNetConfig& net = context.config.delta_net;
  const int64_t heads = delta_shard(context).value_heads;
  const int64_t padding = round_up(heads, operand_alignment(context)) - heads;
  std::vector<OutputShard> shards;
  if (in.size() == 4) {
    shards = channel_shards(context, in[0]);
    shards.push_back({&in[1], even_part(context, net.values())});
    for (const Module* gate : {&in[2], &in[3]}) {
      shards.push_back({gate, even_part(context, net.value_heads)});
      shards.back().shard.padded += padding;
    }
    return shards;
  }
  // Qwen3-Next's two matrices hold everything of one key head after another.
  const ShardRange own = even_part(context, net.key_heads);
  const auto gather = [&](const Module& module, int64_t offset, int64_t size) {
    for (int64_t head = own.first; head < own.first + own.count; ++head) {
      shards.push_back({&module, {head * module.outputs() / net.key_heads + offset, size, size}});
    }
  };
  const int64_t group = net.value_heads / net.key_heads;
  const int64_t values = group * net.value_size;
  gather(in[0], 0, net.key_size);
  gather(in[0], net.key_size, net.key_size);
  gather(in[0], 2 * net.key_size, values);
  gather(in[0], 2 * net.key_size + values, values);
  for (const int64_t offset : {int64_t{0}, group}) {
    gather(in[1], offset, group);
    shards.back().shard.padded += padding;
  }
  return shards;
}

Parameter& declare_by_head(const ModelContext& context, ParameterTable& table,
                           const Module& module) {
  return table.declare(
      sharded_vector(module.weight, even_part(context, context.config.delta_net.value_heads)));
}

}  // namespace

struct DeltaNet::SavedDeltaNet final : Saved {
  Buffer projected;
  Buffer convolved;
  Buffer mixed;
  NormLayer::Saved norm;
  Buffer gated;
  Operand cast;
};

DeltaNet::DeltaNet(const ModelContext& context, ParameterTable& table, int64_t layer,
                   const AttentionModules& modules)
    : context_(context),
      layer_(layer),
      shard_(delta_shard(context)),
      in_(context, table, {{.shards = delta_inputs(context, modules.delta_net.in)}}),
      conv_(table.declare(column_parallel_matrix(channel_shards(context, modules.delta_net.conv)))),
      log_rates_(declare_by_head(context, table, modules.delta_net.log_rates)),
      decay_biases_(declare_by_head(context, table, modules.delta_net.decay_biases)),
      norm_(context, table, modules.delta_net.norm),
      out_(context, table, modules.out, even_part(context, context.config.delta_net.values())) {
  expect(context.context_ranks.size() == 1, "whole sequences for a Gated DeltaNet");
}

std::unique_ptr<Branch::Saved> DeltaNet::forward(const MicroBatch& batch,
                                                 const kernels::Values& input,
                                                 std::unique_ptr<Saved> /*replayed*/) const {
  Stream& compute = context_.compute;
  KvCache* cache = context_.kv_cache;
  auto saved = std::make_unique<SavedDeltaNet>();
  SavedDeltaNet& kept = *saved;
  kept.projected = in_.forward(input);
  const Columns parts = columns(kept.projected);
  const kernels::GatedDelta delta = rule(batch);

  kept.convolved = context_.allocate(parts.qkv.rows, parts.qkv.cols);
  kernels::causal_conv_forward(
      compute, {conv_.value, delta.positions, cache != nullptr ? cache->history(layer_) : Tensor{}},
      parts.qkv, kept.convolved);
  if (cache != nullptr) cache->extend_history(layer_, parts.qkv);
  kept.mixed = context_.allocate(parts.z.rows, parts.z.cols);
  const Buffer activated = activate(kept.convolved);
  kernels::gated_delta_forward(compute, delta, rule_rows(activated, parts), kept.mixed,
                               cache != nullptr ? cache->state(layer_) : Tensor{});
  kept.norm = norm_.forward(kept.mixed);
  kept.gated = allocate_with_zero_padding(context_, parts.z.cols);
  kernels::gate_elements(compute, kernels::Gate::silu, parts.z, kept.norm.out,
                         token_rows(context_, kept.gated));
  return saved;
}

Buffer DeltaNet::finish(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const {
  auto& kept = static_cast<SavedDeltaNet&>(saved);
  return out_.forward(batch, kept.gated, kept.cast, epilogue);
}

Buffer DeltaNet::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                          const kernels::Values& input, Operand d_output) const {
  Stream& compute = context_.compute;
  auto& kept = static_cast<SavedDeltaNet&>(*saved);
  Buffer d_gated = out_.backward(kept.gated, std::move(kept.cast), std::move(d_output));
  kept.gated = {};
  Pending<Operand> gathered = in_.gather_again(input);
  Operand d_projected = allocate_with_zero_padding(context_, kept.projected.cols);
  const Columns parts = columns(kept.projected);
  const Columns d_parts = columns(d_projected.rows);
  const int64_t gates = parts.qkv.cols + parts.z.cols;
  kernels::fill(compute, 0, d_projected.rows.col_range(gates, kept.projected.cols - gates));

  const Tensor d_mixed = token_rows(context_, d_gated);
  kernels::gate_elements_backward(compute, kernels::Gate::silu, parts.z, kept.norm.out, d_mixed,
                                  d_parts.z);
  norm_.backward_into(kept.mixed, kept.norm, {.d_out = d_mixed, .d_x = d_mixed});
  kept.norm = {};
  kept.mixed = {};

  const kernels::GatedDelta delta = rule(batch);
  Buffer activated = activate(kept.convolved);
  kernels::gated_delta_backward(compute, delta, rule_rows(activated, parts), d_mixed,
                                rule_rows(d_parts.qkv, d_parts), log_rates_.gradient,
                                decay_biases_.gradient);
  activated = {};
  d_gated = {};
  kernels::activation_backward(compute, {context_.config.activation.kind}, kept.convolved,
                               d_parts.qkv, {});
  kernels::causal_conv_backward(compute, {conv_.value, delta.positions}, parts.qkv,
                                /*d_out=*/kept.convolved, d_parts.qkv, conv_.gradient);
  saved.reset();
  d_projected = in_.linear().gradient_source().take(std::move(d_projected), Along::both);
  return in_.backward(input, std::move(gathered), d_projected);
}

DeltaNet::Columns DeltaNet::columns(const Tensor& projected) const {
  const Tensor rows = token_rows(context_, projected);
  const int64_t gates = shard_.channels() + shard_.values();
  return {rows.col_range(0, shard_.channels()), rows.col_range(shard_.channels(), shard_.values()),
          rows.col_range(gates, shard_.value_heads),
          rows.col_range((gates + rows.cols) / 2, shard_.value_heads)};
}

kernels::DeltaRows DeltaNet::rule_rows(const Tensor& qkv, const Columns& gates) const {
  const int64_t keys = shard_.keys();
  return {qkv.col_range(0, keys), qkv.col_range(keys, keys),
          qkv.col_range(2 * keys, shard_.values()), gates.strengths, gates.decays};
}

kernels::GatedDelta DeltaNet::rule(const MicroBatch& batch) const {
  const RowLayout& rows = context_.rows;
  return {.samples = rows.samples,
          .length = rows.sample_rows,
          .key_heads = shard_.key_heads,
          .value_heads = shard_.value_heads,
          .key_size = shard_.key_size,
          .value_size = shard_.value_size,
          .positions = batch.places.positions.col_range(0, rows.token_rows),
          .log_rates = log_rates_.value,
          .decay_biases = decay_biases_.value};
}

Buffer DeltaNet::activate(const Tensor& convolved) const {
  Buffer activated = context_.allocate(convolved.rows, convolved.cols);
  kernels::activation_forward(context_.compute, {context_.config.activation.kind}, convolved,
                              activated);
  return activated;
}

}  // namespace weft
