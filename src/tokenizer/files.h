// Reads facts from a tokenizer's files without building a Tokenizer, because an export also carries
// tokenizers that weft cannot run.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace weft {

/// Maps a file's name, such as tokenizer_config.json, to its content.
using TokenizerFiles = std::map<std::string, std::string>;

/// data.score: which turns of a conversation the loss covers.
enum class ScoredTurns { assistant, last, all };

/// Whether they hold tokenizer.json, or the vocabulary files that older folders have instead.
bool has_vocabulary(const TokenizerFiles& files);
/// Returns the file that would hold the vocabulary, given a tokenizer's folder or that file itself.
std::filesystem::path main_tokenizer_file(const std::filesystem::path& location);

/// `location` is a tokenizer's folder, its tokenizer.json, or "bytes". The result holds the
/// tokenizer's files from that folder, but not config.json. An EOS token that only config.json
/// names is copied into tokenizer_config.json. The files of "bytes" also load in transformers.
TokenizerFiles read_tokenizer_files(const std::string& location);

}  // namespace weft

namespace weft::tokenizing {

inline constexpr std::array file_names = {"tokenizer.json",
                                          "tokenizer_config.json",
                                          "special_tokens_map.json",
                                          "added_tokens.json",
                                          "vocab.json",
                                          "merges.txt",
                                          "vocab.txt",
                                          "tokenizer.model",
                                          "chat_template.jinja"};

/// transformers makes a special token of any eos_token, so an ordinary token goes under this key.
inline constexpr const char* ordinary_end_key = "weft_eos";

struct ListedToken {
  std::string text;
  bool special = false;
};

/// The tokens by the ids that the files give them. It lists nothing after a malformed entry.
std::map<int64_t, ListedToken> listed_tokens(const TokenizerFiles& files);

/// The tokenizer.json of the built-in `bytes` tokenizer.
std::string bytes_tokenizer_json();

/// The EOS token that the files beside tokenizer.json name, or an empty string.
std::string named_end_token(const TokenizerFiles& files, const std::string& origin);

}  // namespace weft::tokenizing
