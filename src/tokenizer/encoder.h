#pragma once

#include <array>

#include "tokenizer/pre_tokenizer.h"
#include "tokenizer/tokenizer.h"

namespace weft::tokenizing {

/// Turns text into ids. One thread's, as it remembers recent words.
class Encoder {
 public:
  static constexpr size_t corpus_cache_words = 1 << 16;

  /// `cache_words` is a power of two.
  explicit Encoder(Tokenizer tokenizer, size_t cache_words = corpus_cache_words);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  /// Appends them, without the template.
  void encode(std::string_view text, std::vector<int32_t>& ids, Place place = Place::start);
  /// Without the BOS that the template adds, should the text spell one out too.
  std::vector<int32_t> encode_bare(std::string_view text);
  /// See Tokenizer::encode_prompt().
  std::vector<int32_t> encode_prompt(std::string_view text);

  /// A place near the end of `text` where it can be cut without changing its ids, or 0. The text
  /// after the cut is Place::continued. The last character may be incomplete.
  size_t find_cut(std::string_view text);

 private:
  /// One cache line.
  struct alignas(64) CachedWord {
    uint8_t size = 0;
    uint8_t count = 0;
    std::array<char, 26> text{};
    std::array<int32_t, 9> ids{};
  };

  void encode_words(std::string_view text, Place place, std::vector<int32_t>& ids);
  void encode_word(std::string_view word, std::vector<int32_t>& ids);
  bool can_cut(std::string_view text, size_t at);

  Tokenizer tokenizer_;
  Words words_;
  std::vector<CachedWord> cache_;
};

}  // namespace weft::tokenizing
