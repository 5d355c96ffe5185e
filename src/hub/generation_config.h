// What a model's generation_config.json asks for, with the defaults of transformers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "hub/side_files.h"

namespace weft {

inline constexpr const char* generation_config_name = "generation_config.json";

struct GenerationConfig {
  bool samples = false;
  double temperature = 1;
  int64_t top_k = 50;
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;
  std::optional<int64_t> max_new_tokens;
  std::optional<int64_t> max_length;  ///< Includes the prompt.
  std::vector<int64_t> end_tokens;
  std::vector<std::string> ignored_fields;  ///< Ignored fields that affect transformers' output.
};

/// Refuses a malformed field by name. A model without the file gets the defaults.
GenerationConfig read_generation_config(const SideFiles& files);

/// Returns the ids under `key` in the text of a config.json. Only the tokenizer's `special_tokens`
/// count, because a model that was trained with a new tokenizer still has the old one's ids in its
/// config. Refuses a malformed field by name.
std::vector<int64_t> special_ids_of_config(const std::string& config, const std::string& key,
                                           const std::vector<int32_t>& special_tokens);

}  // namespace weft
