#pragma once

#include <array>

#include "tokenizer/pre_tokenizer.h"
#include "tokenizer/tokenizer.h"

namespace weft::tokenizing {

/// Turns text into ids. It caches recent words, so each thread needs its own.
class Encoder {
 public:
  /// `cache_words` is a power of two.
  explicit Encoder(Tokenizer tokenizer, size_t cache_words = 1 << 16);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  /// Appends the ids of `text`, without the template's special tokens.
  void encode(std::string_view text, std::vector<int32_t>& ids, Place place = Place::start);
  /// Returns the ids without the template's BOS, even if the text itself starts with that token.
  std::vector<int32_t> encode_bare(std::string_view text, Place place = Place::start);
  /// See Tokenizer::encode_prompt().
  std::vector<int32_t> encode_prompt(std::string_view text);

  /// Returns an offset near the end at which `text` can be split without changing its ids, or 0.
  /// Encode the rest as Place::continued. The last character of `text` may be incomplete.
  size_t find_split(std::string_view text);

 private:
  /// An entry fills exactly one cache line.
  struct alignas(64) CachedWord {
    uint8_t size = 0;
    uint8_t count = 0;
    std::array<char, 26> text{};
    std::array<int32_t, 9> ids{};
  };

  void encode_words(std::string_view text, Place place, std::vector<int32_t>& ids);
  void encode_word(std::string_view word, std::vector<int32_t>& ids);
  bool can_split(std::string_view text, size_t at);

  Tokenizer tokenizer_;
  Words words_;
  std::vector<CachedWord> cache_;
};

}  // namespace weft::tokenizing
