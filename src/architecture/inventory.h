// Declares each tensor of a model once: its name, shape, role and initialisation. The layers shard
// these declarations into parameters, and import, export and checkpoints use the same ones whole.
#pragma once

#include <optional>
#include <vector>

#include "architecture/config.h"
#include "memory/parameter.h"

namespace weft {

/// A linear layer, a norm or an embedding table, as a torch.nn.Module would hold it. A module that
/// the model lacks converts to false.
struct Module {
  TensorSpec weight;
  std::optional<TensorSpec> bias;
  bool transposed = false;    ///< Whether the weight is [in, out] instead of [out, in].
  float epsilon = 0;          ///< Of a norm.
  bool zero_centred = false;  ///< Whether a norm multiplies by 1 + weight.

  explicit operator bool() const { return !weight.tensor.name.empty(); }
  int64_t inputs() const { return transposed ? weight.tensor.rows() : weight.tensor.cols(); }
  int64_t outputs() const { return transposed ? weight.tensor.cols() : weight.tensor.rows(); }
};

struct EmbeddingModules {
  Module tokens;
  Module positions;
  Module token_types;
  Module norm;
};

struct LatentModules {
  Module down;
  Module norm;
  Module up;
};

struct DeltaNetModules {
  std::vector<Module> in;  ///< See TensorNames::delta_in.
  Module conv;
  Module log_rates;
  Module decay_biases;
  Module norm;
};

struct AttentionModules {
  std::vector<Module> qkv;  ///< Three, or one if they are fused on disk.
  Module query_norm;
  Module key_norm;
  LatentModules latent_query;  ///< In latent attention, these two take the place of `qkv`.
  LatentModules latent_kv;
  Module sinks;
  DeltaNetModules delta_net;  ///< It takes the place of all of the above.
  Module out;
};

struct MlpModules {
  std::vector<Module> in;  ///< The gate and up projections, or one if they are fused or ungated.
  Module out;
};

struct FeedForwardModules {
  Module router;
  Module balancing_bias;
  std::vector<MlpModules> experts;
  MlpModules mlp;  ///< The dense MLP or, beside a router, any shared experts.
  Module shared_gate;
};

/// A branch of the residual stream, and the norms around it. See model/block.h.
template <class Branch>
struct SublayerModules {
  Module input_norm;
  Branch branch;
  Module output_norm;
  Module sum_norm;
};

struct BlockModules {
  int64_t layer = 0;
  SublayerModules<AttentionModules> attention;
  SublayerModules<FeedForwardModules> feed_forward;
};

struct HeadModules {
  Module dense;  ///< The masked task's transform, or a classifier's pooler.
  Module norm;
  Module logits;  ///< Of the vocabulary or of the classes.
};

EmbeddingModules embedding_modules(const ModelConfig& config);
BlockModules block_modules(const ModelConfig& config, int64_t layer);
HeadModules head_modules(const ModelConfig& config);

/// The tensors of all those modules in order of use, as `save_pretrained` writes them. A tied head
/// is left out, and the factors of any adapters come last.
std::vector<TensorSpec> tensor_specs(const ModelConfig& config);
std::vector<NamedTensor> named_tensors(const ModelConfig& config);

/// The linear modules of all blocks, without the routers. These can have adapters.
std::vector<Module> block_matrices(const ModelConfig& config);

/// Leaves out buffers, as transformers does.
int64_t parameter_count(const ModelConfig& config);

/// Counts the matrix weights of a block that one token is multiplied by.
int64_t block_weights_per_token(const ModelConfig& config, const LayerConfig& layer);
int64_t attention_weights_per_token(const ModelConfig& config, const LayerConfig& layer);

/// Counts the same for the head. It is 0 for a classifier, which sees only one token per sample.
int64_t head_weights_per_token(const ModelConfig& config);

/// Counts the FLOPs of training: 6 for each matrix weight that a token is multiplied by, plus
/// attention over `length` tokens, less what frozen weights skip.
double flops_per_token(const ModelConfig& config, int64_t length);

}  // namespace weft
