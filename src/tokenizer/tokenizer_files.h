// A tokenizer as the files that describe it, so that a checkpoint can carry it.
#pragma once

#include <map>
#include <string>

namespace weft {

/// File name (tokenizer.json, tokenizer_config.json, ...) to content.
using TokenizerFiles = std::map<std::string, std::string>;

/// `location` is a folder with tokenizer.json, that file, or "bytes". The result has the
/// tokenizer's files that lie there, and no config.json: an end token that only it names is copied
/// into tokenizer_config.json. "bytes" gives files that transformers loads too.
TokenizerFiles read_tokenizer_files(const std::string& location);

}  // namespace weft
