#pragma once

#include <bitset>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/counts.h"

namespace weft::tokenizing {

/// Finds added tokens, which are split out of the text before BPE or WordPiece sees it.
class AddedTokens {
 public:
  struct Token {
    int32_t id = 0;
    bool takes_spaces_before = false;
    bool takes_spaces_after = false;
  };

  struct Found {
    size_t begin = 0;
    size_t end = 0;
    int32_t id = 0;
  };

  void add(std::string_view content, const Token& token);
  /// Returns the leftmost match, and the longest one if several start there.
  std::optional<Found> find_first(std::string_view text) const;

 private:
  std::bitset<256> first_bytes_;
  /// The edges of a trie, from (node, byte) to node. Node 0 is the root.
  std::unordered_map<uint64_t, size_t> edges_;
  std::vector<std::optional<Token>> nodes_{1};
};

}  // namespace weft::tokenizing
