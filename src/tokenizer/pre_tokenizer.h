#pragma once

#include <forward_list>
#include <functional>
#include <string>
#include <vector>

#include "tokenizer/normalizer.h"
#include "tokenizer/pattern.h"

namespace weft::tokenizing {

/// The words of one text. Callers reuse it between calls to avoid allocations.
struct Words {
  std::vector<std::string_view> list;
  std::vector<std::string_view> previous;    ///< The list before the current step.
  std::forward_list<std::string> rewritten;  ///< Holds the words that a step changed.
  std::vector<Match> matches;
};

/// Splits text into words. No token spans two words.
class PreTokenizer {
 public:
  /// Appends a word's parts to `words.list`.
  using Step = std::function<void(std::string_view word, Place place, Words& words)>;

  PreTokenizer() = default;
  explicit PreTokenizer(const nlohmann::json& spec);

  /// Whether the vocabulary is byte-level. Words are not rewritten; the model looks their bytes up.
  bool byte_level() const { return byte_level_; }
  void split(std::string_view text, Place place, Words& words) const;

 private:
  void add_step(const nlohmann::json& spec, const std::string& type);

  std::vector<Step> steps_;
  bool byte_level_ = false;
};

/// Returns Metaspace's "always", "first" or "never", also for files that predate that field.
std::string prepend_scheme(const nlohmann::json& spec);

}  // namespace weft::tokenizing
