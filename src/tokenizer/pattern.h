#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace weft::tokenizing {

struct Match {
  size_t begin = 0;
  size_t end = 0;
};

/// A fixed string, or a regular expression in the tokenizers library's dialect.
class Pattern {
 public:
  static Pattern literal(std::string text);
  static Pattern regex(const std::string& expression);
  /// `spec` is {"String": ...} or {"Regex": ...}.
  static Pattern from_json(const nlohmann::json& spec);

  /// Sets `matches` to all non-overlapping matches, from left to right.
  void find_all(std::string_view text, std::vector<Match>& matches) const;
  std::string replace_all(std::string_view text, std::string_view replacement) const;

 private:
  struct Regex;

  std::string literal_;
  std::shared_ptr<const Regex> regex_;
};

}  // namespace weft::tokenizing
