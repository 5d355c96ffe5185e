// Strict loading for the commands that take a model as it is, and so cannot replace its head.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "hub/model_files.h"
#include "hub/strict_weights.h"

namespace weft {

/// The model's config, with the task that keeps all of its weights. Refuses a model without any.
nlohmann::json config_of_weights(const ModelFiles& model);

/// `model` must have weights, and outlive the result. If they do not fit `config`, and its
/// config.json names a head that weft lacks, the refusal says so.
StrictWeights whole_weights(const ModelFiles& model, const ModelConfig& config);

}  // namespace weft
