#pragma once

#include <forward_list>
#include <functional>
#include <string>
#include <vector>

#include "tokenizer/normalizer.h"
#include "tokenizer/pattern.h"

namespace weft::tokenizing {

/// The words of one text. Kept between calls for its memory.
struct Words {
  std::vector<std::string_view> list;
  std::vector<std::string_view> previous;    ///< The list before the current step.
  std::forward_list<std::string> rewritten;  ///< Holds the words that a step changed.
  std::vector<Match> matches;
};

/// Cuts text into the words that no token may span.
class PreTokenizer {
 public:
  /// Appends a word's parts to `words.list`.
  using Step = std::function<void(std::string_view word, Place place, Words& words)>;

  PreTokenizer() = default;
  explicit PreTokenizer(const nlohmann::json& spec);

  /// The vocabulary spells bytes. The words stay as they are, and the model looks bytes up.
  bool byte_level() const { return byte_level_; }
  void split(std::string_view text, Place place, Words& words) const;

 private:
  void add_step(const nlohmann::json& spec, const std::string& type);

  std::vector<Step> steps_;
  bool byte_level_ = false;
};

/// Metaspace's "always", "first" or "never", also from files that predate the field.
std::string prepend_scheme(const nlohmann::json& spec);

}  // namespace weft::tokenizing
