#include "tokenizer/token_spans.h"

#include <algorithm>

#include "tokenizer/parts.h"

namespace weft::tokenizing {
namespace {

struct TokenCut {
  size_t whole = 0;           ///< The tokens that lie wholly before the cut.
  bool splits_token = false;  ///< Whether the next one starts before it too.
};

/// Compares `ids` with `head`, which is the encoding of their text up to the cut. The two may part
/// some tokens before the cut, as GPT-2 splits a run of newlines according to what follows it.
TokenCut cut_after(std::span<const int32_t> head, std::span<const int32_t> ids,
                   const Tokenizer& tokenizer) {
  const auto same = static_cast<size_t>(std::ranges::mismatch(head, ids).in1 - head.begin());
  if (same == head.size()) return {same};
  // A decoder may strip a space from its first token, so both sides start with a shared one.
  const size_t first = same > 0 ? same - 1 : 0;
  const std::string wanted = tokenizer.decode(head.subspan(first));
  TokenCut cut{same, true};
  // A token may hold a part of a character, and so fail to match where a later one does.
  constexpr size_t character_bytes = 4;
  for (size_t count = same + 1; count <= std::min(ids.size(), cut.whole + character_bytes);
       ++count) {
    const std::string text = tokenizer.decode(ids.subspan(first, count - first));
    if (text == wanted) return {count};
    if (wanted.starts_with(text)) cut.whole = count;
  }
  return cut;
}

}  // namespace

std::vector<bool> tokens_in_spans(std::string_view text, std::span<const int32_t> ids,
                                  std::span<const size_t> bounds, Encoder& encoder) {
  const Tokenizer& tokenizer = encoder.tokenizer();
  size_t from_byte = 0;
  size_t from_token = 0;
  const auto cut_at = [&](size_t byte) {
    const std::string_view part = text.substr(from_byte, byte - from_byte);
    std::vector<int32_t> head;
    encoder.encode(part, head, from_byte == 0 ? Place::start : Place::inside);
    TokenCut cut = cut_after(head, ids.subspan(from_token), tokenizer);
    cut.whole += from_token;
    // Encoding starts afresh at an added token, so the next cut need not go back beyond one.
    if (!cut.splits_token && !head.empty() && ids[cut.whole - 1] == head.back()) {
      const std::string& last = tokenizer.parts().spellings.at(head.back());
      const auto added = tokenizer.parts().added_as_written.find_first(last);
      if (added && added->id == head.back() && part.ends_with(last)) {
        from_byte = byte - last.size();
        from_token = cut.whole - 1;
      }
    }
    return cut;
  };
  std::vector<bool> inside(ids.size());
  for (size_t span = 0; span + 1 < bounds.size(); span += 2) {
    const size_t first = cut_at(bounds[span]).whole;
    const TokenCut end = cut_at(bounds[span + 1]);
    const size_t last = std::min(ids.size(), end.whole + (end.splits_token ? 1 : 0));
    for (size_t token = first; token < last; ++token) inside[token] = true;
  }
  return inside;
}

}  // namespace weft::tokenizing
