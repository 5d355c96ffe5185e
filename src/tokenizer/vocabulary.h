#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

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

}  // namespace weft::tokenizing
