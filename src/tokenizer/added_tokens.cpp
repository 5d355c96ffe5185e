#include "tokenizer/added_tokens.h"

#include "io/utf8.h"
#include "tokenizer/unicode.h"

namespace weft::tokenizing {
namespace {

uint64_t edge(size_t node, char byte) { return node << 8 | static_cast<unsigned char>(byte); }

bool is_space_at(std::string_view text, size_t at) {
  return unicode::is_space(next_character(text, at));
}

AddedTokens::Found with_its_spaces(std::string_view text, size_t begin, size_t end,
                                   const AddedTokens::Token& token) {
  while (token.takes_spaces_before && begin > 0 &&
         is_space_at(text, character_start(text, begin - 1))) {
    begin = character_start(text, begin - 1);
  }
  while (token.takes_spaces_after && end < text.size() && is_space_at(text, end)) {
    end += character_size(text[end]);
  }
  return {begin, end, token.id};
}

}  // namespace

void AddedTokens::add(std::string_view content, const Token& token) {
  if (content.empty()) return;
  first_bytes_.set(static_cast<unsigned char>(content[0]));
  size_t node = 0;
  for (char byte : content) {
    const auto [entry, is_new] = edges_.try_emplace(edge(node, byte), nodes_.size());
    if (is_new) nodes_.emplace_back();
    node = entry->second;
  }
  if (!nodes_[node]) nodes_[node] = token;
}

std::optional<AddedTokens::Found> AddedTokens::find_first(std::string_view text) const {
  if (edges_.empty()) return {};
  for (size_t begin = 0; begin < text.size(); ++begin) {
    if (!first_bytes_[static_cast<unsigned char>(text[begin])]) continue;
    const Token* longest = nullptr;
    size_t end = 0;
    for (size_t at = begin, node = 0; at < text.size(); ++at) {
      const auto entry = edges_.find(edge(node, text[at]));
      if (entry == edges_.end()) break;
      node = entry->second;
      if (!nodes_[node]) continue;
      longest = &*nodes_[node];
      end = at + 1;
    }
    if (longest != nullptr) return with_its_spaces(text, begin, end, *longest);
  }
  return {};
}

}  // namespace weft::tokenizing
