#include "architecture/inventory.h"

#include <cmath>

namespace weft {
namespace {

class Inventory {
 public:
  explicit Inventory(const ModelConfig& config) : config_(config) {}

  void add_table(const std::string& module, int64_t rows) {
    add_matrix(module, {rows, config_.hidden});
  }

  void add_norm(const std::string& module, int64_t width) {
    add_vector(module + ".weight", width);
    tensors_.back().init.constant = 1;
    if (config_.norm == NormKind::layer) add_vector(module + ".bias", width);
  }

  void add_block(size_t layer) {
    const std::string block = block_module(config_, static_cast<int64_t>(layer), "");
    const TensorNames& names = config_.names;
    if (!config_.post_norm) add_norm(block + names.attention_norm, config_.hidden);
    add_attention(block);
    add_norm(block + (config_.post_norm ? names.attention_norm : names.mlp_norm), config_.hidden);
    if (config_.layers[layer].has_experts) {
      add_experts(block);
    } else {
      add_mlp(block, names.mlp_in, names.mlp_out, config_.mlp_width, config_.transposed_matrices);
    }
    if (config_.post_norm) add_norm(block + names.mlp_norm, config_.hidden);
  }

  void add_language_head() {
    const TensorNames& names = config_.names;
    const bool masked = config_.task == ModelTask::masked;
    if (masked) {
      add_linear(names.head_dense, config_.hidden, config_.hidden, true, false);
      add_norm(names.head_norm, config_.hidden);
    }
    if (!config_.tied_embeddings) add_table(names.head, config_.vocabulary);
    if (masked) add_vector(names.head_bias + ".bias", config_.vocabulary);
  }

  void add_classifier() {
    const TensorNames& names = config_.names;
    const bool pools = !names.pooler.empty();
    if (pools) add_linear(names.pooler, config_.hidden, config_.hidden, true, false);
    add_linear(names.classifier, config_.hidden, std::ssize(config_.classes), pools, false);
  }

  std::vector<TensorSpec> take() { return std::move(tensors_); }

 private:
  void add_matrix(const std::string& module, std::vector<int64_t> shape) {
    const bool in_block = module.starts_with(config_.names.block);
    tensors_.push_back({{module + ".weight", std::move(shape)},
                        in_block ? ParameterRole::hidden_matrix : ParameterRole::embedding,
                        {.deviation = config_.initializer_range}});
    Init& init = tensors_.back().init;
    const TensorNames& names = config_.names;
    if (module == names.token_embedding) init.zero_row = config_.padding_token;
    for (const std::string& out :
         {names.attention_out, names.mlp_out, names.expert_out, names.shared_out}) {
      if (!config_.scaled_init || out.empty() || !module.ends_with("." + out)) continue;
      init.deviation /= std::sqrt(2 * static_cast<float>(config_.layers.size()));
      break;
    }
  }

  void add_vector(const std::string& name, int64_t size) {
    tensors_.push_back({{name, {size}}, ParameterRole::vector});
  }

  void add_linear(const std::string& module, int64_t in, int64_t out, bool bias, bool transposed) {
    add_matrix(module, transposed ? std::vector{in, out} : std::vector{out, in});
    if (bias) add_vector(module + ".bias", out);
  }

  void add_attention(const std::string& block) {
    const TensorNames& names = config_.names;
    const int64_t queries = config_.heads * config_.head_size;
    const int64_t keys = config_.kv_heads * config_.head_size;
    const auto widths =
        names.qkv.size() == 1 ? std::vector{queries + 2 * keys} : std::vector{queries, keys, keys};
    for (size_t part = 0; part < widths.size(); ++part) {
      add_linear(block + names.qkv.at(part), config_.hidden, widths[part], config_.qkv_bias,
                 config_.transposed_matrices);
    }
    if (config_.qk_norm) {
      add_norm(block + names.query_norm, config_.head_size);
      add_norm(block + names.key_norm, config_.head_size);
    }
    add_linear(block + names.attention_out, queries, config_.hidden, config_.attention_out_bias,
               config_.transposed_matrices);
  }

  void add_mlp(const std::string& prefix, const std::vector<std::string>& in,
               const std::string& out, int64_t width, bool transposed = false) {
    for (const std::string& name : in) {
      add_linear(prefix + name, config_.hidden, width, config_.mlp_bias, transposed);
    }
    add_linear(prefix + out, width, config_.hidden, config_.mlp_bias, transposed);
  }

  void add_experts(const std::string& block) {
    const TensorNames& names = config_.names;
    const MoeConfig& moe = config_.moe;
    add_table(block + names.router, moe.experts);
    for (int64_t expert = 0; expert < moe.experts; ++expert) {
      add_mlp(fmt::format("{}{}{}.", block, names.expert, expert), names.expert_in,
              names.expert_out, moe.expert_width);
    }
    if (moe.shared_width > 0) add_mlp(block, names.shared_in, names.shared_out, moe.shared_width);
  }

  const ModelConfig& config_;
  std::vector<TensorSpec> tensors_;
};

}  // namespace

std::vector<TensorSpec> tensor_specs(const ModelConfig& config) {
  Inventory inventory(config);
  inventory.add_table(config.names.token_embedding, config.vocabulary);
  if (config.learned_positions) {
    inventory.add_table(config.names.position_embedding, config.max_positions);
  }
  if (config.token_types > 0) {
    inventory.add_table(config.names.token_type_embedding, config.token_types);
  }
  if (config.post_norm) inventory.add_norm(config.names.embedding_norm, config.hidden);
  for (size_t layer = 0; layer < config.layers.size(); ++layer) inventory.add_block(layer);
  if (!config.post_norm) inventory.add_norm(config.names.final_norm, config.hidden);
  if (config.task == ModelTask::classify) {
    inventory.add_classifier();
  } else {
    inventory.add_language_head();
  }
  return inventory.take();
}

std::vector<NamedTensor> named_tensors(const ModelConfig& config) {
  std::vector<NamedTensor> tensors;
  for (TensorSpec& spec : tensor_specs(config)) tensors.push_back(std::move(spec.tensor));
  return tensors;
}

int64_t parameter_count(const ModelConfig& config) {
  int64_t count = 0;
  for (const NamedTensor& tensor : named_tensors(config)) count += tensor.size();
  return count;
}

int64_t head_weights_per_token(const ModelConfig& config) {
  if (config.task == ModelTask::classify) return 0;
  return config.hidden *
         (config.vocabulary + (config.task == ModelTask::masked ? config.hidden : 0));
}

int64_t block_weights_per_token(const ModelConfig& config, const LayerConfig& layer) {
  const MoeConfig& moe = config.moe;
  const int64_t mlp_matrices = config.activation.gated ? 3 : 2;
  const int64_t feed_forward =
      layer.has_experts
          ? moe.experts + mlp_matrices * (moe.top_k * moe.expert_width + moe.shared_width)
          : mlp_matrices * config.mlp_width;
  return config.hidden * (2 * (config.heads + config.kv_heads) * config.head_size + feed_forward);
}

double flops_per_token(const ModelConfig& config, int64_t length) {
  const int64_t scores = (config.bidirectional ? 2 : 1) * length * config.heads * config.head_size;
  auto weights = static_cast<double>(head_weights_per_token(config));
  for (const LayerConfig& layer : config.layers) {
    weights += static_cast<double>(block_weights_per_token(config, layer) + scores);
  }
  return 6 * weights;
}

}  // namespace weft
