// What a model's generation_config.json asks for, with the defaults of transformers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "hub/model_files.h"

namespace weft {

struct GenerationConfig {
  bool samples = false;
  double temperature = 1;
  int64_t top_k = 50;
  double top_p = 1;
  double repetition_penalty = 1;
  std::optional<int64_t> max_new_tokens;
  std::optional<int64_t> max_length;  ///< With the prompt.
  std::vector<int64_t> end_tokens;
  std::vector<std::string> ignored_fields;  ///< Those that would change transformers' text.
};

/// Refuses a malformed field by name. A model without the file gets the defaults.
GenerationConfig read_generation_config(const ModelFiles& model);

/// eos_token_id of the model's config.json, which may be one id or a list.
std::vector<int64_t> end_tokens_of_config(const ModelFiles& model);

}  // namespace weft
