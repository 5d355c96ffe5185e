// What a model consists of, whatever the layout.
#pragma once

#include <vector>

#include "architecture/config.h"
#include "memory/parameter.h"

namespace weft {

/// Every trained tensor in order of use, as `save_pretrained` writes it. A tied head is left out.
std::vector<TensorSpec> tensor_specs(const ModelConfig& config);
std::vector<NamedTensor> named_tensors(const ModelConfig& config);

int64_t parameter_count(const ModelConfig& config);

/// The matrix weights of a block that a token meets.
int64_t block_weights_per_token(const ModelConfig& config, const LayerConfig& layer);

/// The matrix weights of the head that every token meets. A classifier's meet only one in a sample.
int64_t head_weights_per_token(const ModelConfig& config);

/// For training: 6 for each matrix weight that a token meets, plus attention over `length` tokens.
double flops_per_token(const ModelConfig& config, int64_t length);

}  // namespace weft
