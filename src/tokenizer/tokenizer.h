// Runs a tokenizer.json, and gives the same ids as the Hugging Face tokenizers library.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/counts.h"
#include "tokenizer/files.h"

namespace weft {

struct Encoding {
  std::vector<int32_t> ids;
  std::vector<int32_t> types;
};

/// A Tokenizer is cheap to copy, and safe to use from several threads.
class Tokenizer {
 public:
  /// `location` is a folder with tokenizer.json, that file itself, or "bytes".
  static Tokenizer load(const std::string& location);
  /// `origin` says in messages where the files came from.
  explicit Tokenizer(const TokenizerFiles& files, const std::string& origin = "the model");

  /// Encodes text that will be continued: with one BOS if the template has one, and with no EOS.
  /// `text` must be UTF-8, unless takes_any_bytes() is true.
  std::vector<int32_t> encode_prompt(std::string_view text) const;
  /// Puts the template around the ids of one text, or of two.
  Encoding apply_template(std::span<const int32_t> first,
                          std::optional<std::span<const int32_t>> second = {}) const;
  /// Special tokens are kept; bytes that are not UTF-8 become U+FFFD; unknown ids give nothing.
  std::string decode(std::span<const int32_t> ids) const;

  /// Names the settings of the side files that weft does not follow. It is usually empty.
  const std::string& note() const;
  int64_t size() const;  ///< The highest id + 1.
  bool has_token(int32_t id) const;
  bool takes_any_bytes() const;
  std::optional<int32_t> find(std::string_view token) const;
  /// `choice` is a token's text or id, from data.eos or --eos. If empty, the tokenizer's EOS is
  /// used.
  std::optional<int32_t> end_token(const std::string& choice = "") const;
  std::optional<int32_t> mask_token() const;
  std::vector<int32_t> special_tokens() const;

  struct Parts;
  const Parts& parts() const { return *parts_; }

 private:
  std::shared_ptr<const Parts> parts_;
};

/// Decodes a token at a time, holding back what a later token may still change.
class TextStream {
 public:
  /// The prompt's own text is not returned.
  explicit TextStream(Tokenizer tokenizer, std::span<const int32_t> prompt = {});

  std::string push(int32_t id);  ///< Returns the text that this token completes.
  std::string finish();          ///< Returns the text that was held back.

 private:
  std::string take(bool even_if_incomplete);

  Tokenizer tokenizer_;
  std::vector<int32_t> ids_;  ///< The tokens last returned, as context, and then those held back.
  size_t returned_ = 0;
};

}  // namespace weft
