// transformers does not use tokenizer.json as it is: tokenizer_config.json, special_tokens_map.json
// and added_tokens.json, the side files, add tokens and override some of its steps. These functions
// make the same changes to `spec`, the parsed tokenizer.json, as transformers 5 does.
#pragma once

#include <vector>

#include "tokenizer/files.h"
#include "tokenizer/spec.h"

namespace weft::tokenizing {

/// Returns an empty object for an absent file. `origin` is for messages.
Json parse_file(const TokenizerFiles& files, const std::string& name, const std::string& origin);

/// Merges the side files into one object with the keys of tokenizer_config.json.
Json side_settings(const TokenizerFiles& files, const std::string& origin);

/// The text of the token with a role such as "eos_token", or an empty string.
std::string token_with_role(const Json& settings, const char* role);

void add_side_tokens(Json& spec, const Json& settings);

/// Applies settings such as do_lower_case and add_prefix_space.
void override_steps(Json& spec, const Json& settings);

/// The settings that may give other ids in some version of transformers. Call it after
/// override_steps(). `adds_bos` and `adds_eos` say what the template does.
std::vector<std::string> unfollowed_settings(const Json& spec, const Json& settings, bool adds_bos,
                                             bool adds_eos);

}  // namespace weft::tokenizing
