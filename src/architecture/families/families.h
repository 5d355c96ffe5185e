// Reads a Hugging Face config.json, with the defaults of transformers.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "architecture/config.h"

namespace weft {

/// Refuses, by name, each field that is malformed or asks for arithmetic that weft lacks.
ModelConfig model_config(const nlohmann::json& config);

/// The key under which a text model's config keeps the rest of the multimodal one that it is from.
inline constexpr const char* multimodal_key = "multimodal_config";

/// Returns the text model's part of a multimodal config, and any other config as it is.
nlohmann::json text_model_config(nlohmann::json config);
/// The inverse, for a config that has `multimodal_key`.
nlohmann::json multimodal_config(nlohmann::json text);

/// Applies each KEY=VALUE to `config`. VALUE is parsed as JSON, or else taken as a string. A KEY
/// such as rope_scaling.factor reaches into an object. A KEY that neither `config` nor its family
/// knows is refused.
void apply_overrides(nlohmann::json& config, const std::vector<std::string>& overrides);

/// Keeps the first `count` layers, if there are more.
void keep_first_layers(nlohmann::json& config, int64_t count);

/// Returns the same model's config, written so that transformers 4 and 5 read it the same way.
nlohmann::json portable_config(const nlohmann::json& config);

/// Returns the config of `dense` with `moe.experts` experts in place of each MLP, and renormalised
/// gates. The result is a Mixtral or a Qwen3-MoE if one of those can express it, and otherwise has
/// weft's own model type.
nlohmann::json config_with_experts(const nlohmann::json& dense, const MoeConfig& moe);

/// The class names that `architectures` uses for a family's models.
struct ClassNames {
  std::string headless;
  std::string with_head;  ///< For the config's task.
  bool in_transformers = true;
  bool has_head_class = true;  ///< Whether transformers, if it has the family, has `with_head`.
};
ClassNames class_names(const ModelConfig& config);

/// The task of the model's head over the vocabulary: causal or masked.
ModelTask language_task(const ModelConfig& config);

/// Makes `architectures` name a class for `task`, unless it already does. Refuses a task that the
/// family cannot learn.
void set_task(nlohmann::json& config, ModelTask task);

/// Refuses a config that asks for a head or a loss that weft lacks.
void require_trainable_head(const nlohmann::json& config);

/// Whether two configs of one model name different tasks or classes.
bool differ_in_head(const nlohmann::json& config, const nlohmann::json& other);

}  // namespace weft
