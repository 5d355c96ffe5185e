// Older folders have no tokenizer.json, but vocab.json with merges.txt, or vocab.txt. The class
// that tokenizer_config.json names then implies the tokenizer's other steps.
#pragma once

#include "tokenizer/files.h"
#include "tokenizer/spec.h"

namespace weft::tokenizing {

/// Returns tokenizer.json, or else what transformers would build from the vocabulary files.
Json tokenizer_spec(const TokenizerFiles& files, const std::string& origin);

}  // namespace weft::tokenizing
