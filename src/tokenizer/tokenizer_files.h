// A tokenizer as the files that describe it, so that a checkpoint can carry it.
#pragma once

#include <map>
#include <string>

namespace weft {

/// Maps a file's name, such as tokenizer_config.json, to its content.
using TokenizerFiles = std::map<std::string, std::string>;

/// `location` is a folder with tokenizer.json, that file, or "bytes". The result holds the
/// tokenizer's files from that folder, but not config.json. An EOS token that only config.json
/// names is copied into tokenizer_config.json. The files of "bytes" also load in transformers.
TokenizerFiles read_tokenizer_files(const std::string& location);

}  // namespace weft
