// Reads a Hugging Face config.json, with the defaults of transformers.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "model/config.h"

namespace weft {

/// Refuses, by name, each field that is malformed or asks for arithmetic that weft lacks.
ModelConfig model_config(const nlohmann::json& config);

/// Lays each KEY=VALUE over `config`. VALUE is JSON, or else a string; a KEY such as
/// rope_scaling.factor reaches into an object. A KEY that neither `config` nor its family knows is
/// refused.
void apply_overrides(nlohmann::json& config, const std::vector<std::string>& overrides);

/// Keeps the first `count` layers, if there are more.
void keep_first_layers(nlohmann::json& config, int64_t count);

/// The same model, spelt so that transformers 4 and 5 read it alike.
nlohmann::json portable_config(const nlohmann::json& config);

/// The model `dense` with `moe.experts` experts in place of each MLP, and renormalised gates: a
/// Mixtral or a Qwen3-MoE if one can express it, or else of weft's own type.
nlohmann::json config_with_experts(const nlohmann::json& dense, const MoeConfig& moe);

/// What `architectures` calls a family's models.
struct ClassNames {
  std::string headless;
  std::string causal;
  bool in_transformers = true;
};
ClassNames class_names(const ModelConfig& config);

}  // namespace weft
