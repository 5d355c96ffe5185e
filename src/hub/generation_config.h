// Reads a model's generation_config.json, with the defaults of transformers, and keeps its EOS, BOS
// and pad ids consistent with the model's training.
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

/// The first end token in the text of a config.json, if the tokenizer in `files` names none.
std::optional<int32_t> end_token_of_config(const SideFiles& files, const std::string& config);

/// Call it when `files` have another tokenizer than `before`. It drops each EOS, BOS and pad id
/// that now means another token. If no EOS id is left, it writes the new tokenizer's.
void drop_ids_of_former_tokenizer(SideFiles& files, const SideFiles& before);

/// Adds the EOS token of training to those at which the model stops. `eos` is the run's data.eos,
/// which may be empty, and `config` is the text of the model's config.json.
void add_end_token(SideFiles& files, const std::string& eos, const std::string& config);

}  // namespace weft
