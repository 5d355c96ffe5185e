// Keeps the EOS, BOS and pad ids in generation_config.json consistent with the model's training.
#pragma once

#include <cstdint>
#include <optional>

#include "hub/side_files.h"

namespace weft {

/// The first end token in the text of a config.json, if the tokenizer in `files` names none.
std::optional<int32_t> end_token_of_config(const SideFiles& files, const std::string& config);

/// Call it when `files` have another tokenizer than `before`. It drops each EOS, BOS and pad id
/// that now means another token. If no EOS id is left, it writes the new tokenizer's.
void drop_ids_of_former_tokenizer(SideFiles& files, const SideFiles& before);

/// Adds the EOS token of training to those at which the model stops. `eos` is the run's data.eos,
/// which may be empty, and `config` is the text of the model's config.json.
void add_end_token(SideFiles& files, const std::string& eos, const std::string& config);

}  // namespace weft
