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
  /// In latent attention, these take the place of `qkv`. Queries without a latent have only `up`.
  struct Latent {
    std::string down;
    std::string norm;
    std::string up;
  } latent_query, latent_kv;
  std::string sinks;  ///< A tensor's whole name: one more logit for each head's softmax.
  std::string attention_out;
  std::string delta_net;  ///< The prefix of a Gated DeltaNet's modules.
  /// Its projections to QKV, Z, the strengths and the decays. If there are only two, each holds two
  /// of those, one key head after another.
  std::vector<std::string> delta_in;
  std::string mlp_norm;
  /// Norms of the branches' outputs, before those join the residual stream.
  std::string attention_output_norm;
  std::string mlp_output_norm;
  /// The gate and up projections, or one name if they lie side by side or there is no gate.
  std::vector<std::string> mlp_in;
  std::string mlp_out;
  /// In a block with experts, these take the place of `mlp_in` and `mlp_out`.
  std::string router;
  std::string balancing_bias;  ///< A tensor's whole name. It makes the router score by sigmoid.
  std::string expert;          ///< An expert's modules are prefixed with this, its index and a dot.
  std::vector<std::string> expert_in;
  std::string expert_out;
  std::vector<std::string> shared_in;
  std::string shared_out;
  std::string shared_gate;  ///< Its sigmoid scales the shared experts' output.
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
  std::string prediction;     ///< A module for multi-token prediction, which weft leaves out.
  /// If this is the text model of a multimodal one, the latter's files have these in place of the
  /// trunk's prefix, and before the head's name.
  std::string multimodal_trunk;
  std::string multimodal_head;
};

struct RotaryConfig {
  /// The angle per position of each pair of a head, scaling included. Empty without RoPE. If there
  /// are too few for the whole head, they turn its start or, in latent attention, its end.
  std::vector<float> frequencies;
  float amplitude = 1;                  ///< Multiplies cosines and sines.
  int64_t original_length = 0;          ///< The context before scaling, for the next two fields.
  std::vector<float> long_frequencies;  ///< LongRoPE's, for sequences beyond the original length.
  /// Queries are scaled by 1 + query_growth * ln(1 + floor(position / original_length)).
  float query_growth = 0;
  bool interleaved = false;  ///< Whether neighbours form the pairs, instead of the two halves.
};

/// Which of the model's RotaryConfigs a layer uses.
enum class Rope { main, local, none };

struct LayerConfig {
  int64_t window = 0;  ///< 0 is no sliding window.
  float attention_scale = 1;
  bool has_experts = false;
  Rope rope = Rope::main;
  bool has_delta_net = false;  ///< In place of attention.
};

/// Experts have the model's activation and `mlp_bias`. Their matrices and the router's are always
/// [out, in].
struct MoeConfig {
  int64_t experts = 0;  ///< 0 if no layer has any.
  int64_t top_k = 0;
  int64_t expert_width = 0;
  int64_t shared_width = 0;     ///< The width of the MLP that every token passes, or 0 without one.
  bool renormalizes = false;    ///< The chosen gates are scaled to sum to 1.
  double balance_loss = 0.001;  ///< The default of moe.balance-loss.
  bool router_bias = false;
  /// These three go with a balancing bias. See kernels/sigmoid_routing.h.
  int64_t groups = 1;
  int64_t top_groups = 1;
  float gate_scale = 1;
  /// Whether published files stack the experts as [experts, in, out], with gate and up columns
  /// alternating. Import and export convert them.
  bool stacked_on_disk = false;
};

/// Multi-head latent attention, whose keys and values come from one short vector for each token.
struct LatentConfig {
  int64_t query_rank = 0;  ///< 0 if queries come straight from the input.
  int64_t kv_rank = 0;     ///< 0 in any other kind of attention.
  int64_t value_size = 0;
  float norm_epsilon = 0;
};

/// The work of the backward pass that frozen weights make needless.
struct SkippedWork {
  bool embedding = false;  ///< Whether the embedding has no backward pass.
  int64_t layers = 0;      ///< This many blocks after it have none either.
  /// The FLOPs that the weights' products save, less those that adapters add.
  double flops_per_token = 0;
};

/// See model/attention/delta_net.h.
struct DeltaNetConfig {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  int64_t taps = 0;  ///< Of the convolution.

  int64_t keys() const { return key_heads * key_size; }
  int64_t values() const { return value_heads * value_size; }
  int64_t channels() const { return 2 * keys() + values(); }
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
  LatentConfig latent;
  DeltaNetConfig delta_net;
  /// Layers that predict further tokens. Files may hold them after the others, and weft omits them.
  int64_t prediction_layers = 0;

  ModelTask task = ModelTask::causal;
  std::vector<std::string> classes;  ///< For classification: their names, by number.
  /// Whether every token attends to its whole sample. A classifier then reads the first token
  /// instead of the last.
  bool bidirectional = false;
  /// As in BERT, norms follow the embeddings and each residual sum, and there is no final one. For
  /// a norm between a branch and the sum, see TensorNames::attention_output_norm.
  bool post_norm = false;
  bool parallel_branches = false;  ///< Whether the MLP reads the block's input, as attention does.
  int64_t token_types = 0;         ///< 0 if the model has no embeddings for them.

  NormKind norm = NormKind::rms;  ///< LayerNorm has a bias.
  float norm_epsilon = 0;
  bool zero_centred_norms = false;   ///< Whether norms multiply by 1 + weight.
  bool qk_norm_spans_heads = false;  ///< Otherwise each head is normalised alone.
  Activation activation;
  bool learned_positions = false;
  RotaryConfig rotary;
  RotaryConfig local_rotary;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool tied_embeddings = false;
  /// The blocks' matrices are [in, out], as GPT-2 stores them.
  bool transposed_matrices = false;
  /// Whether a fused QKV matrix holds Q, K and V of one head after another, as GPT-NeoX's does.
  bool qkv_by_head = false;
  /// Whether each head's query is followed by the logits of a sigmoid gate on the head's output.
  bool gated_attention = false;

  float embedding_scale = 1;
  float branch_scale = 1;  ///< Multiplies what each branch adds to the residual stream.
  float logit_scale = 1;
  /// Limits, where 0 is none. A soft cap c turns x into c * tanh(x / c).
  float attention_cap = 0;
  float logit_cap = 0;
  float qkv_clip = 0;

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

  /// The size of one head of V, and of attention's output.
  int64_t value_size() const { return latent.kv_rank > 0 ? latent.value_size : head_size; }
  /// The number of elements in a head that `rotary` turns.
  int64_t rotary_size() const { return 2 * std::ssize(rotary.frequencies); }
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
