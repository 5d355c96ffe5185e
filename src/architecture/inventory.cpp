#include "architecture/inventory.h"

#include <cmath>
#include <numeric>

#include "architecture/tuning.h"

namespace weft {
namespace {

/// Makes modules, and lists their tensors in the order in which it made them.
class Inventory {
 public:
  explicit Inventory(const ModelConfig& config) : config_(config), names_(config.names) {}

  EmbeddingModules embedding() {
    return {.tokens = table(names_.token_embedding, config_.vocabulary, config_.padding_token),
            .positions = table(names_.position_embedding, config_.max_positions),
            .token_types = table(names_.token_type_embedding, config_.token_types),
            .norm = norm(names_.embedding_norm, config_.hidden)};
  }

  BlockModules block(int64_t layer) {
    prefix_ = block_module(config_, layer, "");
    const auto norm_if = [&](bool exists, const std::string& name) {
      return exists ? norm(name, config_.hidden) : Module{};
    };
    const bool post_norm = config_.post_norm;
    return {.layer = layer,
            .attention = {.input_norm = norm_if(!post_norm, names_.attention_norm),
                          .branch = config_.layers[layer].has_delta_net ? delta_net() : attention(),
                          .output_norm = norm(names_.attention_output_norm, config_.hidden),
                          .sum_norm = norm_if(post_norm, names_.attention_norm)},
            .feed_forward = {.input_norm = norm_if(!post_norm, names_.mlp_norm),
                             .branch = feed_forward(layer),
                             .output_norm = norm(names_.mlp_output_norm, config_.hidden),
                             .sum_norm = norm_if(post_norm, names_.mlp_norm)}};
  }

  HeadModules head() {
    prefix_.clear();
    const int64_t hidden = config_.hidden;
    if (config_.task == ModelTask::classify) {
      return {.dense = linear(names_.pooler, hidden, hidden, {.bias = true}),
              .norm = norm(names_.final_norm, hidden),
              .logits = linear(names_.classifier, hidden, std::ssize(config_.classes),
                               {.bias = !names_.pooler.empty()})};
    }
    const bool masked = config_.task == ModelTask::masked;
    HeadModules head{.dense = linear(names_.head_dense, hidden, hidden, {.bias = true}),
                     .norm = norm(masked ? names_.head_norm : names_.final_norm, hidden),
                     .logits = config_.tied_embeddings ? Inventory(config_).embedding().tokens
                                                       : table(names_.head, config_.vocabulary)};
    if (masked) head.logits.bias = bias(names_.head_bias, config_.vocabulary);
    return head;
  }

  std::vector<Module> take_block_matrices() { return std::move(block_matrices_); }
  std::vector<TensorSpec> take() { return std::move(tensors_); }

 private:
  struct Options {
    bool bias = false;
    bool transposed = false;
    bool ends_branch = false;  ///< Whether its output is added to the residual stream.
    bool stays_fp32 = false;
    bool skips_fp8 = false;
    std::vector<int64_t> fuses;  ///< See FusedOutputs::widths.
  };

  AttentionModules attention() {
    AttentionModules modules = config_.latent.kv_rank > 0 ? latent_inputs() : attention_inputs();
    modules.sinks = loose_vector(names_.sinks, config_.heads, ParameterRole::vector,
                                 {.deviation = config_.initializer_range});
    modules.out = linear(names_.attention_out, config_.heads * config_.value_size(), config_.hidden,
                         {.bias = config_.attention_out_bias,
                          .transposed = config_.transposed_matrices,
                          .ends_branch = true});
    return modules;
  }

  AttentionModules delta_net() {
    const DeltaNetConfig& net = config_.delta_net;
    const std::string& prefix = names_.delta_net;
    // Qwen3-Next has only two matrices, which hold everything of one key head after another.
    const bool by_head = names_.delta_in.size() == 2;
    const auto widths =
        by_head ? std::vector{net.channels() + net.values(), 2 * net.value_heads}
                : std::vector{net.channels(), net.values(), net.value_heads, net.value_heads};
    const int64_t head_values = net.values() / net.key_heads;
    const Options qkv{
        .fuses = by_head ? std::vector{net.key_size, net.key_size, head_values, head_values}
                         : std::vector{net.keys(), net.keys(), net.values()}};
    DeltaNetModules modules;
    for (size_t part = 0; part < widths.size(); ++part) {
      modules.in.push_back(linear(prefix + names_.delta_in[part], config_.hidden, widths[part],
                                  part == 0 ? qkv : Options{}));
    }
    // The taps decay like a matrix but are none, so they have the role of the other tables.
    modules.conv = {declare({.tensor = {prefix + "conv1d.weight", {net.channels(), 1, net.taps}},
                             .role = ParameterRole::embedding,
                             .init = {.deviation = config_.initializer_range},
                             .stays_fp32 = true})};
    modules.log_rates = loose_vector(prefix + "A_log", net.value_heads, ParameterRole::vector,
                                     {.deviation = 1, .least = 0.01F, .most = 16});
    modules.decay_biases =
        loose_vector(prefix + "dt_bias", net.value_heads, ParameterRole::vector, {.constant = 1});
    modules.norm = loose_vector(prefix + "norm.weight", net.value_size, ParameterRole::vector,
                                {.constant = 1});
    modules.norm.epsilon = config_.norm_epsilon;
    return {
        .delta_net = std::move(modules),
        .out = linear(prefix + "out_proj", net.values(), config_.hidden, {.ends_branch = true})};
  }

  AttentionModules attention_inputs() {
    const int64_t queries = config_.heads * config_.head_size;
    const int64_t keys = config_.kv_heads * config_.head_size;
    const auto widths = names_.qkv.size() == 1
                            ? std::vector{queries + 2 * keys}
                            : std::vector{(config_.gated_attention ? 2 : 1) * queries, keys, keys};
    Options options{.bias = config_.qkv_bias, .transposed = config_.transposed_matrices};
    if (config_.qkv_by_head) {
      options.fuses.assign(3, config_.head_size);
    } else if (widths.size() == 1) {
      options.fuses = {queries, keys, keys};
    }
    AttentionModules modules;
    for (size_t part = 0; part < widths.size(); ++part) {
      modules.qkv.push_back(linear(names_.qkv.at(part), config_.hidden, widths[part], options));
    }
    const bool spans_heads = config_.qk_norm_spans_heads;
    modules.query_norm = norm(names_.query_norm, spans_heads ? queries : config_.head_size);
    modules.key_norm = norm(names_.key_norm, spans_heads ? keys : config_.head_size);
    return modules;
  }

  AttentionModules latent_inputs() {
    const auto latent = [&](const TensorNames::Latent& names, int64_t rank, int64_t beside,
                            const std::vector<int64_t>& head_widths) {
      const int64_t head_outputs = std::reduce(head_widths.begin(), head_widths.end());
      LatentModules modules{.down = linear(names.down, config_.hidden, rank + beside,
                                           {.bias = config_.qkv_bias, .skips_fp8 = true}),
                            .norm = norm(names.norm, rank),
                            .up = linear(names.up, rank > 0 ? rank : config_.hidden,
                                         config_.heads * head_outputs, {.fuses = head_widths})};
      modules.norm.epsilon = config_.latent.norm_epsilon;
      return modules;
    };
    const int64_t shared = config_.rotary_size();
    return {.latent_query =
                latent(names_.latent_query, config_.latent.query_rank, 0, {config_.head_size}),
            .latent_kv = latent(names_.latent_kv, config_.latent.kv_rank, shared,
                                {config_.head_size - shared, config_.value_size()})};
  }

  FeedForwardModules feed_forward(int64_t layer) {
    if (!config_.layers[layer].has_experts) {
      return {.mlp = mlp(names_.mlp_in, names_.mlp_out, config_.mlp_width,
                         config_.transposed_matrices)};
    }
    const MoeConfig& moe = config_.moe;
    FeedForwardModules modules{
        .router = linear(names_.router, config_.hidden, moe.experts, {.stays_fp32 = true}),
        .balancing_bias =
            loose_vector(names_.balancing_bias, moe.experts, ParameterRole::buffer, {})};
    if (moe.router_bias) {
      modules.router.bias =
          loose_vector(names_.router + ".bias", moe.experts, ParameterRole::vector,
                       {.deviation = config_.initializer_range})
              .weight;
    }
    for (int64_t expert = 0; expert < moe.experts; ++expert) {
      prefix_ = expert_module(config_, layer, expert, "");
      modules.experts.push_back(mlp(names_.expert_in, names_.expert_out, moe.expert_width, false));
    }
    prefix_ = block_module(config_, layer, "");
    if (moe.shared_width > 0) {
      modules.mlp = mlp(names_.shared_in, names_.shared_out, moe.shared_width, false);
      modules.shared_gate = linear(names_.shared_gate, config_.hidden, 1, {.stays_fp32 = true});
    }
    return modules;
  }

  MlpModules mlp(const std::vector<std::string>& in, const std::string& out, int64_t width,
                 bool transposed) {
    Options options{.bias = config_.mlp_bias, .transposed = transposed};
    MlpModules modules;
    const bool is_fused = config_.activation.gated && in.size() == 1;
    for (const std::string& name : in) {
      modules.in.push_back(linear(name, config_.hidden, is_fused ? 2 * width : width, options));
    }
    options.ends_branch = true;
    modules.out = linear(out, width, config_.hidden, options);
    return modules;
  }

  // For an empty name, these return an absent module.
  Module loose_vector(const std::string& name, int64_t size, ParameterRole role, const Init& init) {
    if (name.empty()) return {};
    return {declare({.tensor = {name, {size}}, .role = role, .init = init, .stays_fp32 = true})};
  }

  Module table(const std::string& name, int64_t rows, int64_t zero_row = -1) {
    if (name.empty()) return {};
    return {declare({.tensor = {name + ".weight", {rows, config_.hidden}},
                     .role = ParameterRole::embedding,
                     .init = {.deviation = config_.initializer_range, .zero_row = zero_row}})};
  }

  Module norm(const std::string& name, int64_t width) {
    if (name.empty()) return {};
    Module module{declare({.tensor = {name + ".weight", {width}},
                           .role = ParameterRole::vector,
                           .init = {.constant = config_.zero_centred_norms ? 0.0F : 1.0F},
                           .stays_fp32 = true})};
    module.epsilon = config_.norm_epsilon;
    module.zero_centred = config_.zero_centred_norms;
    if (config_.norm == NormKind::layer) module.bias = bias(name, width, /*stays_fp32=*/true);
    return module;
  }

  Module linear(const std::string& name, int64_t in, int64_t out, const Options& options) {
    if (name.empty()) return {};
    float deviation = config_.initializer_range;
    if (options.ends_branch && config_.scaled_init) {
      deviation /= std::sqrt(2 * static_cast<float>(config_.layers.size()));
    }
    Module module{
        .weight = declare(
            {.tensor = {name + ".weight",
                        options.transposed ? std::vector{in, out} : std::vector{out, in}},
             .role = prefix_.empty() ? ParameterRole::embedding : ParameterRole::hidden_matrix,
             .init = {.deviation = deviation},
             .stays_fp32 = options.stays_fp32,
             .skips_fp8 = options.skips_fp8,
             .fused = {options.fuses, options.transposed}}),
        .transposed = options.transposed};
    if (options.bias) module.bias = bias(name, out);
    if (!prefix_.empty() && !options.stays_fp32) block_matrices_.push_back(module);
    return module;
  }

  TensorSpec bias(const std::string& module, int64_t size, bool stays_fp32 = false) {
    return declare({.tensor = {module + ".bias", {size}},
                    .role = ParameterRole::vector,
                    .stays_fp32 = stays_fp32});
  }

  TensorSpec declare(TensorSpec spec) {
    spec.tensor.name.insert(0, prefix_);
    spec.frozen = config_.frozen.contains(spec.tensor.name);
    return tensors_.emplace_back(std::move(spec));
  }

  const ModelConfig& config_;
  const TensorNames& names_;
  std::string prefix_;  ///< The name of the current block or expert. Empty outside the blocks.
  std::vector<TensorSpec> tensors_;
  std::vector<Module> block_matrices_;
};

}  // namespace

EmbeddingModules embedding_modules(const ModelConfig& config) {
  return Inventory(config).embedding();
}

BlockModules block_modules(const ModelConfig& config, int64_t layer) {
  return Inventory(config).block(layer);
}

HeadModules head_modules(const ModelConfig& config) { return Inventory(config).head(); }

std::vector<TensorSpec> tensor_specs(const ModelConfig& config) {
  Inventory inventory(config);
  inventory.embedding();
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) inventory.block(layer);
  inventory.head();
  std::vector<TensorSpec> tensors = inventory.take();
  const AdapterConfig& adapters = config.adapters;
  for (const Module& matrix : inventory.take_block_matrices()) {
    const std::string module = parent_of(matrix.weight.tensor.name);
    if (!adapters.modules.contains(module)) continue;
    // A has the variance of PEFT's uniform draw. B is zero, so a new adapter changes nothing.
    const float deviation = 1 / std::sqrt(3 * static_cast<float>(matrix.inputs()));
    tensors.push_back({.tensor = adapters.a_of(module), .init = {.deviation = deviation}});
    tensors.push_back({.tensor = adapters.b_of(module)});
  }
  return tensors;
}

std::vector<Module> block_matrices(const ModelConfig& config) {
  Inventory inventory(config);
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) inventory.block(layer);
  return inventory.take_block_matrices();
}

std::vector<NamedTensor> named_tensors(const ModelConfig& config) {
  std::vector<NamedTensor> tensors;
  for (TensorSpec& spec : tensor_specs(config)) tensors.push_back(std::move(spec.tensor));
  return tensors;
}

int64_t parameter_count(const ModelConfig& config) {
  int64_t count = 0;
  for (const TensorSpec& spec : tensor_specs(config)) {
    if (spec.role != ParameterRole::buffer) count += spec.tensor.size();
  }
  return count;
}

int64_t head_weights_per_token(const ModelConfig& config) {
  if (config.task == ModelTask::classify) return 0;
  return config.hidden *
         (config.vocabulary + (config.task == ModelTask::masked ? config.hidden : 0));
}

int64_t attention_weights_per_token(const ModelConfig& config, const LayerConfig& layer) {
  if (const DeltaNetConfig& net = config.delta_net; layer.has_delta_net) {
    return config.hidden * (net.channels() + 2 * (net.values() + net.value_heads));
  }
  const LatentConfig& latent = config.latent;
  const int64_t queries = config.heads * config.head_size;
  if (latent.kv_rank == 0) {
    return config.hidden *
           ((config.gated_attention ? 3 : 2) * queries + 2 * config.kv_heads * config.head_size);
  }
  const int64_t values = config.heads * latent.value_size;
  const int64_t own_keys = queries - config.heads * config.rotary_size();
  return config.hidden * (latent.query_rank + latent.kv_rank + config.rotary_size() + values) +
         (latent.query_rank > 0 ? latent.query_rank : config.hidden) * queries +
         latent.kv_rank * (own_keys + values);
}

int64_t block_weights_per_token(const ModelConfig& config, const LayerConfig& layer) {
  const MoeConfig& moe = config.moe;
  const int64_t mlp_matrices = config.activation.gated ? 3 : 2;
  const int64_t feed_forward =
      layer.has_experts
          ? moe.experts + mlp_matrices * (moe.top_k * moe.expert_width + moe.shared_width)
          : mlp_matrices * config.mlp_width;
  return attention_weights_per_token(config, layer) + config.hidden * feed_forward;
}

double flops_per_token(const ModelConfig& config, int64_t length) {
  const int64_t scores = (config.bidirectional ? 2 : 1) * length * config.heads *
                         (config.head_size + config.value_size()) / 2;
  // A token reads, erases and writes the state of a Gated DeltaNet.
  const int64_t state_uses = 3 * config.delta_net.key_size * config.delta_net.values();
  double flops = 6 * static_cast<double>(head_weights_per_token(config));
  int64_t index = 0;
  for (const LayerConfig& layer : config.layers) {
    const int64_t passes = index++ < config.skipped.layers ? 2 : 6;
    flops += static_cast<double>(6 * block_weights_per_token(config, layer) +
                                 passes * (layer.has_delta_net ? state_uses : scores));
  }
  return flops - config.skipped.flops_per_token;
}

}  // namespace weft
