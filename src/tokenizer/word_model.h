// The tokenizer's model, which turns one word into tokens: byte-pair encoding or WordPiece.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "tokenizer/vocabulary.h"

namespace weft::tokenizing {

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
