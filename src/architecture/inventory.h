// A model's tensors and sizes, independent of the parallel layout.
#pragma once

#include <vector>

#include "architecture/config.h"
#include "memory/parameter.h"

namespace weft {

/// Every trained tensor in order of use, as `save_pretrained` writes it. A tied head is left out.
std::vector<TensorSpec> tensor_specs(const ModelConfig& config);
std::vector<NamedTensor> named_tensors(const ModelConfig& config);

int64_t parameter_count(const ModelConfig& config);

/// Counts the matrix weights of a block that one token is multiplied by.
int64_t block_weights_per_token(const ModelConfig& config, const LayerConfig& layer);

/// Counts the same for the head. It is 0 for a classifier, which sees only one token per sample.
int64_t head_weights_per_token(const ModelConfig& config);

/// Counts the FLOPs of training: 6 for each matrix weight that a token is multiplied by, plus
/// attention over `length` tokens.
double flops_per_token(const ModelConfig& config, int64_t length);

}  // namespace weft
