// Keeps the token ids in a model's generation_config.json true to how the model is trained.
#pragma once

#include "hub/side_files.h"

namespace weft {

/// `files` have another tokenizer than `before` had. Drops each end, start and pad id that now
/// means another token; if no end id is left, the new tokenizer's takes their place.
void drop_ids_of_former_tokenizer(SideFiles& files, const SideFiles& before);

/// Adds the token that `eos` names, as data.eos does, to those at which the model stops. `config`
/// is the text of its config.json.
void add_end_token(SideFiles& files, const std::string& eos, const std::string& config);

}  // namespace weft
