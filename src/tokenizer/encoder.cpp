#include "tokenizer/encoder.h"

#include "io/utf8.h"
#include "tokenizer/parts.h"

namespace weft::tokenizing {
namespace {

/// The bytes on each side of a trial split, far more than any token or regex looks ahead.
constexpr size_t split_context = 512;
constexpr int max_split_tries = 64;

/// Appends the ids of added tokens, and calls encode_plain(text, place) for the text between them.
template <class EncodePlain>
void encode_around(const AddedTokens& added, std::string_view text, Place place,
                   std::vector<int32_t>& ids, const EncodePlain& encode_plain) {
  while (const auto found = added.find_first(text)) {
    if (found->begin > 0) encode_plain(text.substr(0, found->begin), place);
    ids.push_back(found->id);
    text.remove_prefix(found->end);
    place = Place::inside;
  }
  if (!text.empty()) encode_plain(text, place);
}

bool is_blank(char byte) { return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t'; }

}  // namespace

Encoder::Encoder(Tokenizer tokenizer, size_t cache_words)
    : tokenizer_(std::move(tokenizer)), cache_(cache_words) {}

void Encoder::encode(std::string_view text, std::vector<int32_t>& ids, Place place) {
  const Tokenizer::Parts& parts = tokenizer_.parts();
  if (parts.is_bytes) {
    const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
    ids.insert(ids.end(), bytes, bytes + text.size());
    return;
  }
  const auto encode_normalized = [&](std::string_view plain, Place where) {
    encode_words(plain, where, ids);
  };
  encode_around(parts.added_as_written, text, place, ids, [&](std::string_view plain, Place where) {
    std::string normalized;
    if (parts.normalizer.changes_text()) plain = normalized = parts.normalizer.apply(plain, where);
    encode_around(parts.added_when_normalized, plain, where, ids, encode_normalized);
  });
}

std::vector<int32_t> Encoder::encode_bare(std::string_view text, Place place) {
  const std::vector<int32_t>& before = tokenizer_.parts().templates.before;
  std::vector<int32_t> ids;
  encode(text, ids, place);
  ids.erase(ids.begin(), std::ranges::mismatch(ids, before).in1);
  return ids;
}

std::vector<int32_t> Encoder::encode_prompt(std::string_view text) {
  const std::vector<int32_t>& before = tokenizer_.parts().templates.before;
  std::vector<int32_t> ids = encode_bare(text);
  ids.insert(ids.begin(), before.begin(), before.end());
  return ids;
}

void Encoder::encode_words(std::string_view text, Place place, std::vector<int32_t>& ids) {
  const Tokenizer::Parts& parts = tokenizer_.parts();
  parts.pre_tokenizer.split(text, place, words_);
  for (std::string_view word : words_.list) {
    while (!word.empty()) {
      const size_t size = parts.model->independent_prefix(word);
      encode_word(word.substr(0, size), ids);
      word.remove_prefix(size);
    }
  }
}

void Encoder::encode_word(std::string_view word, std::vector<int32_t>& ids) {
  CachedWord& cached = cache_[TextHash()(word) & (cache_.size() - 1)];
  if (word == std::string_view(cached.text.data(), cached.size)) {
    for (size_t i = 0; i < cached.count; ++i) ids.push_back(cached.ids[i]);
    return;
  }
  const size_t start = ids.size();
  tokenizer_.parts().model->encode(word, ids);
  const size_t count = ids.size() - start;
  if (word.size() > cached.text.size() || count > cached.ids.size()) return;
  cached.size = word.size();
  cached.count = count;
  std::copy(word.begin(), word.end(), cached.text.begin());
  std::copy_n(ids.data() + start, count, cached.ids.begin());
}

size_t Encoder::find_split(std::string_view text) {
  if (text.size() <= 2 * split_context) return 0;
  if (tokenizer_.takes_any_bytes()) return text.size() - split_context;
  int tries = 0;
  for (size_t at = text.size() - split_context - 1; at > split_context && tries < max_split_tries;
       --at) {
    const bool word_ends = !is_blank(text[at - 1]) && is_blank(text[at]);
    const bool line_starts = text[at - 1] == '\n' && !is_blank(text[at]);
    if (!word_ends && !line_starts) continue;
    if (can_split(text, at)) return at;
    ++tries;
  }
  return 0;
}

/// Whether a split changes the ids depends on the regexes and merges, so both ways are compared.
bool Encoder::can_split(std::string_view text, size_t at) {
  const size_t begin = character_start(text, at - split_context);
  const size_t end = character_start(text, at + split_context);
  if (end <= at || find_invalid_utf8(text.substr(begin, end - begin)) != text.npos) return false;
  std::vector<int32_t> whole;
  std::vector<int32_t> halves;
  encode(text.substr(begin, end - begin), whole);
  encode(text.substr(begin, at - begin), halves);
  encode(text.substr(at, end - at), halves, Place::continued);
  return whole == halves;
}

}  // namespace weft::tokenizing
