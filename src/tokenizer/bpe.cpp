#include <array>
#include <bitset>

#include "tokenizer/byte_alphabet.h"
#include "tokenizer/merges.h"
#include "tokenizer/spec.h"
#include "tokenizer/word_model.h"

namespace weft::tokenizing {
namespace {

constexpr int32_t absent = -1;

std::pair<std::string_view, std::string_view> sides_of(const Json& merge) {
  if (!merge.is_string()) {
    if (merge.size() != 2) refuse("the merge {} does not have two sides", merge.dump());
    return {merge.at(0).get_ref<const std::string&>(), merge.at(1).get_ref<const std::string&>()};
  }
  const std::string_view text = merge.get_ref<const std::string&>();
  const size_t space = text.find(' ');
  if (space == text.npos) refuse("the merge {} does not have two sides", merge.dump());
  return {text.substr(0, space), text.substr(space + 1)};
}

/// Byte-pair encoding. Its initial symbols are bytes with `byte_level`, and characters otherwise.
class Bpe : public WordModel {
 public:
  Bpe(const Json& spec, const Vocabulary& vocabulary, bool byte_level)
      : vocabulary_(vocabulary),
        byte_level_(byte_level),
        byte_fallback_(value_or(spec, "byte_fallback", false)),
        fuse_unknown_(value_or(spec, "fuse_unk", false)),
        ignore_merges_(value_or(spec, "ignore_merges", false)) {
    if (value_or(spec, "dropout", 0.0) != 0) refuse_component("BPE option", "dropout");
    for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      if (!value_or<std::string>(spec, affix, "").empty()) refuse_component("BPE option", affix);
    }
    if (has(spec, "unk_token")) unknown_ = required(spec.at("unk_token").get<std::string>());
    for (int byte = 0; byte < 256; ++byte) {
      const std::string symbol(1, static_cast<char>(byte));
      byte_ids_[byte] = id_of(byte_level ? spell_bytes(symbol) : symbol);
      fallback_ids_[byte] = id_of(fmt::format("<0x{:02X}>", byte));
    }
    read_merges(spec.at("merges"));
  }

  /// The prefix ends before a space mark that no merge can join to the text before it. Llama 2 has
  /// no pre-tokenizer, so without this each document would be one word.
  size_t independent_prefix(std::string_view word) const override {
    if (byte_level_ || ignore_merges_) return word.size();
    for (size_t at = 1; (at = word.find(space_mark, at)) != word.npos; ++at) {
      if (!joins_space_[static_cast<unsigned char>(word[at - 1])]) return at;
    }
    return word.size();
  }

  void encode(std::string_view word, std::vector<int32_t>& ids) const override {
    if (ignore_merges_) {
      const int32_t whole = byte_level_ ? id_of(spell_bytes(word)) : id_of(word);
      if (whole != absent) return ids.push_back(whole);
    }
    const size_t start = ids.size();
    append_symbols(word, ids);
    merges_.apply(ids, start);
  }

 private:
  static constexpr std::string_view space_mark = "\u2581";

  int32_t id_of(std::string_view token) const {
    return find_token(vocabulary_, token).value_or(absent);
  }

  int32_t required(std::string_view token) const {
    const int32_t id = id_of(token);
    if (id == absent) refuse("the model uses the token `{}`, which its vocab lacks", token);
    return id;
  }

  void read_merges(const Json& merges) {
    std::vector<Merges::Rule> rules;
    std::string joined;
    if (id_of(space_mark) == absent) joins_space_.set();
    for (const Json& merge : merges.get_ref<const Json::array_t&>()) {
      if (merge.is_string() && merge.get_ref<const std::string&>().starts_with("#version"))
        continue;
      const auto [left, right] = sides_of(merge);
      joined.assign(left).append(right);
      rules.push_back({required(left), required(right), required(joined)});
      if (left.empty() || !right.starts_with(space_mark)) continue;
      joins_space_.set(static_cast<unsigned char>(left.back()));
      // A byte-fallback or unknown token is not spelt like its text, so it can stand for any byte.
      if (left.back() == '>' || rules.back().left == unknown_) joins_space_.set();
    }
    if (unknown_ == absent) joins_space_.set();
    merges_ = Merges(std::move(rules));
  }

  void append_symbols(std::string_view word, std::vector<int32_t>& ids) const {
    bool unknown_waits = false;
    for (size_t at = 0, size = 0; at < word.size(); at += size) {
      size = byte_level_ ? 1 : character_size(word[at]);
      const std::string_view symbol = word.substr(at, size);
      const int32_t id = size == 1 ? byte_ids_[static_cast<uint8_t>(word[at])] : id_of(symbol);
      if (id != absent) {
        if (std::exchange(unknown_waits, false)) ids.push_back(unknown_);
        ids.push_back(id);
      } else if (!append_fallback(symbol, ids) && unknown_ != absent) {
        if (std::exchange(unknown_waits, true) && !fuse_unknown_) ids.push_back(unknown_);
      }
    }
    if (unknown_waits) ids.push_back(unknown_);
  }

  bool append_fallback(std::string_view symbol, std::vector<int32_t>& ids) const {
    if (!byte_fallback_) return false;
    const std::string bytes = byte_level_ ? spell_bytes(symbol) : std::string(symbol);
    const auto lacks = [this](unsigned char byte) { return fallback_ids_[byte] == absent; };
    if (std::any_of(bytes.begin(), bytes.end(), lacks)) return false;
    for (unsigned char byte : bytes) ids.push_back(fallback_ids_[byte]);
    return true;
  }

  const Vocabulary& vocabulary_;
  bool byte_level_;
  bool byte_fallback_;
  bool fuse_unknown_;
  bool ignore_merges_;
  int32_t unknown_ = absent;
  std::array<int32_t, 256> byte_ids_{};
  std::array<int32_t, 256> fallback_ids_{};
  /// For each byte, whether a merge may join a following space mark to it.
  std::bitset<256> joins_space_;
  Merges merges_;
};

}  // namespace

std::unique_ptr<WordModel> make_bpe(const Json& spec, const Vocabulary& vocabulary,
                                    bool byte_level) {
  return std::make_unique<Bpe>(spec, vocabulary, byte_level);
}

}  // namespace weft::tokenizing
