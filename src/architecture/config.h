// One transformer serves every family. A family only fills in these fields and names the tensors.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "architecture/adapter_config.h"
#include "architecture/task.h"
#include "kernels/activation.h"
#include "kernels/norm.h"

namespace weft {

/// Module names as they are on disk, without ".weight" or ".bias". The names inside a block are
/// prefixed with `block`, the layer's index and a dot. An empty name means that the model lacks the
/// module, so naming an optional one, such as `query_norm`, adds it to the model.
struct TensorNames {
  /// Its first part, such as "model.", is taken as the prefix of all names outside the head.
  std::string token_embedding;
  std::string position_embedding;
  std::string token_type_embedding;
  std::string embedding_norm;
  std::string block;
  /// This and `mlp_norm` come before their branch or, with `post_norm`, after the residual sum.
  std::string attention_norm;
  /// One name if Q, K and V lie side by side in one tensor; otherwise three.
  std::vector<std::string> qkv;
  std::string query_norm;
  std::string key_norm;
  std::string attention_out;
  std::string mlp_norm;
  /// Norms of the branches' outputs, before those join the residual stream.
  std::string attention_output_norm;
  std::string mlp_output_norm;
  /// The gate and up projections, or only the up projection.
  std::vector<std::string> mlp_in;
  std::string mlp_out;
  /// In a block with experts, these take the place of `mlp_in` and `mlp_out`.
  std::string router;
  std::string expert;  ///< An expert's modules are prefixed with this, its index and a dot.
  std::vector<std::string> expert_in;
  std::string expert_out;
  std::vector<std::string> shared_in;
  std::string shared_out;
  std::string final_norm;
  std::string head;
  /// The masked task has a dense layer and a norm before `head`. `head_bias` names the module that
  /// holds the bias of the logits.
  std::string head_dense;
  std::string head_norm;
  std::string head_bias;
  /// For classification. The classifier has a bias if there is a pooler before it.
  std::string pooler;
  std::string classifier;
  std::string next_sentence;  ///< A head that pre-trained files carry, and no task uses.
};

struct RotaryConfig {
  /// The angle per position of each pair of a head, scaling included. Empty without RoPE.
  std::vector<float> frequencies;
  float amplitude = 1;  ///< Multiplies cosines and sines.
};

struct LayerConfig {
  int64_t window = 0;  ///< 0 is no sliding window.
  float attention_scale = 1;
  bool has_experts = false;
};

/// Experts have the model's activation and `mlp_bias`. Their matrices and the router's are always
/// [out, in], and the router has no bias.
struct MoeConfig {
  int64_t experts = 0;  ///< 0 if no layer has any.
  int64_t top_k = 0;
  int64_t expert_width = 0;
  int64_t shared_width = 0;     ///< The width of the MLP that every token passes, or 0 without one.
  bool renormalizes = false;    ///< The chosen gates are scaled to sum to 1.
  double balance_loss = 0.001;  ///< The default of moe.balance-loss.
};

/// The work of the backward pass that frozen weights make needless.
struct SkippedWork {
  bool embedding = false;  ///< Whether the embedding has no backward pass.
  int64_t layers = 0;      ///< This many blocks after it have none either.
  /// The FLOPs that the weights' products save, less those that adapters add.
  double flops_per_token = 0;
};

struct ModelConfig {
  std::string family;  ///< config.json's model_type.
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t mlp_width = 0;
  int64_t max_positions = 0;
  std::vector<LayerConfig> layers;
  MoeConfig moe;

  ModelTask task = ModelTask::causal;
  std::vector<std::string> classes;  ///< For classification: their names, by number.
  /// Whether every token attends to its whole sample. A classifier then reads the first token
  /// instead of the last.
  bool bidirectional = false;
  /// As in BERT, norms follow the embeddings and each residual sum, and there is no final one. For
  /// a norm between a branch and the sum, see TensorNames::attention_output_norm.
  bool post_norm = false;
  int64_t token_types = 0;  ///< 0 if the model has no embeddings for them.

  NormKind norm = NormKind::rms;  ///< LayerNorm has a bias.
  float norm_epsilon = 0;
  Activation activation;
  bool learned_positions = false;
  RotaryConfig rotary;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool tied_embeddings = false;
  /// The blocks' matrices are [in, out], as GPT-2 stores them.
  bool transposed_matrices = false;

  float embedding_dropout = 0;
  float attention_dropout = 0;
  float residual_dropout = 0;
  float classifier_dropout = 0;

  float initializer_range = 0.02F;
  /// Whether the projections into the residual stream are initialised with a deviation divided by
  /// sqrt(2 * layers).
  bool scaled_init = false;
  int64_t padding_token = -1;  ///< Its embedding starts at zero, and gets no gradient from lookups.

  TensorNames names;

  // These three follow from the deck. See architecture/tuning.h.
  std::set<std::string> frozen;  ///< The names of the tensors that are not trained.
  AdapterConfig adapters;
  SkippedWork skipped;
};

/// The full name of one of a block's modules.
inline std::string block_module(const ModelConfig& config, int64_t layer,
                                const std::string& module) {
  return config.names.block + std::to_string(layer) + "." + module;
}

inline std::string expert_module(const ModelConfig& config, int64_t layer, int64_t expert,
                                 const std::string& module) {
  return block_module(config, layer, config.names.expert + std::to_string(expert) + "." + module);
}

}  // namespace weft
