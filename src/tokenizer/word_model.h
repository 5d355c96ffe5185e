// The tokenizer's model, which turns one word into tokens: byte-pair encoding or WordPiece.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/counts.h"

namespace weft::tokenizing {

struct TextHash {
  using is_transparent = void;
  size_t operator()(std::string_view text) const { return std::hash<std::string_view>()(text); }
};

using Vocabulary = std::unordered_map<std::string, int32_t, TextHash, std::equal_to<>>;

inline std::optional<int32_t> find_token(const Vocabulary& vocabulary, std::string_view token) {
  const auto entry = vocabulary.find(token);
  if (entry == vocabulary.end()) return {};
  return entry->second;
}

class WordModel {
 public:
  virtual ~WordModel() = default;

  /// The length of a prefix that can be encoded on its own. Short prefixes can be cached.
  virtual size_t independent_prefix(std::string_view word) const { return word.size(); }
  virtual void encode(std::string_view word, std::vector<int32_t>& ids) const = 0;
};

/// Both keep a reference to `vocabulary`.
std::unique_ptr<WordModel> make_bpe(const nlohmann::json& spec, const Vocabulary& vocabulary,
                                    bool byte_level);
std::unique_ptr<WordModel> make_word_piece(const nlohmann::json& spec,
                                           const Vocabulary& vocabulary);

}  // namespace weft::tokenizing
