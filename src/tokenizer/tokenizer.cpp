#include "tokenizer/tokenizer.h"

#include "io/text_file.h"
#include "io/utf8.h"
#include "tokenizer/encoder.h"
#include "tokenizer/parts.h"

namespace weft {

using namespace tokenizing;

Tokenizer Tokenizer::load(const std::string& location) {
  return Tokenizer(read_tokenizer_files(location), location);
}

Tokenizer::Tokenizer(const TokenizerFiles& files, const std::string& origin)
    : parts_(std::make_shared<Parts>(files, origin)) {}

std::vector<int32_t> Tokenizer::encode_prompt(std::string_view text) const {
  if (!takes_any_bytes()) require_utf8(text, "the prompt", 1);
  return Encoder(*this, 1).encode_prompt(text);
}

Encoding Tokenizer::apply_template(std::span<const int32_t> first,
                                   std::optional<std::span<const int32_t>> second) const {
  Encoding result;
  for (const TemplateItem& item : second ? parts_->templates.pair : parts_->templates.single) {
    std::span<const int32_t> ids(&item.id, 1);
    if (item.kind == TemplateItem::first_text) ids = first;
    if (item.kind == TemplateItem::second_text) ids = second.value_or(first);
    result.ids.insert(result.ids.end(), ids.begin(), ids.end());
    result.types.resize(result.ids.size(), item.type);
  }
  return result;
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  Decoder::Tokens tokens;
  for (int32_t id : ids) {
    if (has_token(id)) tokens.push_back(parts_->spellings[id]);
  }
  return parts_->decoder.apply(std::move(tokens));
}

bool Tokenizer::has_token(int32_t id) const {
  return id >= 0 && id < size() && !parts_->spellings[id].empty();
}

const std::string& Tokenizer::note() const { return parts_->note; }
int64_t Tokenizer::size() const { return std::ssize(parts_->spellings); }
bool Tokenizer::takes_any_bytes() const { return parts_->is_bytes; }
std::vector<int32_t> Tokenizer::special_tokens() const { return parts_->special_ids; }

std::optional<int32_t> Tokenizer::find(std::string_view token) const {
  if (const auto id = find_token(parts_->added, token)) return id;
  return find_token(parts_->vocabulary, token);
}

std::optional<int32_t> Tokenizer::end_token(const std::string& choice) const {
  if (choice.empty() && takes_any_bytes()) return 0;
  if (choice.empty()) return parts_->end_token.empty() ? std::nullopt : find(parts_->end_token);

  // Digits always mean an id, even though most vocabularies also have a token with that text.
  if (const auto number = as_number<uint32_t>(choice)) {
    if (*number <= INT32_MAX && (*number < size() || takes_any_bytes())) return *number;
    refuse("the end token {} is outside the tokenizer's {} tokens.", choice, size());
  }
  if (const auto id = find(choice)) return id;
  const std::vector<int32_t> ids = Encoder(*this, 1).encode_bare(as_valid_utf8(choice));
  if (ids.size() == 1 && decode(ids) == choice) return ids[0];
  refuse("the end token `{}` is not a token of the tokenizer. Give its exact text, or its id.",
         choice);
}

std::optional<int32_t> Tokenizer::mask_token() const {
  return find(parts_->mask_token.empty() ? "[MASK]" : parts_->mask_token);
}

TextStream::TextStream(Tokenizer tokenizer, std::span<const int32_t> prompt)
    : tokenizer_(std::move(tokenizer)),
      ids_(prompt.begin(), prompt.end()),
      returned_(ids_.size()) {}

std::string TextStream::push(int32_t id) {
  ids_.push_back(id);
  return take(false);
}

std::string TextStream::finish() { return take(true); }

std::string TextStream::take(bool even_if_incomplete) {
  // A token's text depends on those before it: a decoder strips the space from the first.
  const std::string before = tokenizer_.decode(std::span(ids_).first(returned_));
  const std::string after = tokenizer_.decode(ids_);
  if (after == before || (after.ends_with(replacement_character) && !even_if_incomplete)) return "";
  std::string text = after.starts_with(before)
                         ? after.substr(before.size())
                         : tokenizer_.decode(std::span(ids_).subspan(returned_));
  ids_.erase(ids_.begin(), ids_.begin() + static_cast<int64_t>(returned_));
  returned_ = ids_.size();
  return text;
}

}  // namespace weft
